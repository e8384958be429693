"""What a check's samples covered, and the warnings where agreement on them means little."""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.check.compare import weakness
from graphcut.check.results import Coverage
from graphcut.errors import some
from graphcut.inputs.branches import Branches
from graphcut.inputs.hunt import Findings
from graphcut.inputs.sizes import SAMPLES, Dims
from graphcut.units import count

#: An output with at least this share of infinities and NaNs gets a warning.
_MUCH = 0.1
#: The weaknesses that leave no number to compare.
_VOID = ("empty", "all NaN", "never finite")


def note_samples(coverage: Coverage, found: Findings) -> None:
    coverage.samples += [sample.name for sample in found.samples]
    coverage.given_samples += sum(sample.kind == "given" for sample in found.samples)
    coverage.rejected += found.rejected
    coverage.overflowed += found.overflowed
    coverage.unaffordable += found.unaffordable
    coverage.length_limit = found.limit


def note_branches(coverage: Coverage, reference: Branches, candidates: Sequence[Branches]) -> None:
    """Count the branches of both sides; one that both have under one name counts once."""
    ours = set(reference.labels)
    own = {label for branches in candidates for label in branches.labels} - ours
    missed = reference.unseen()
    theirs = {label for branches in candidates for label in branches.unseen()} - set(missed)
    coverage.branches = len(reference.labels) + len(own)
    coverage.branches_not_run = missed + [f"{label} in the candidate" for label in sorted(theirs)]


def branch_warnings(coverage: Coverage) -> list[str]:
    missed = coverage.branches_not_run
    amount = f"{len(missed):,} of {coverage.branches:,} branches"
    return [f"no sample reached {amount}, which are unchecked: {some(missed, 3)}"] if missed else []


def weaknesses(
    found: Findings, outputs: Sequence[str], earlier: dict[str, str | None]
) -> dict[str, str | None]:
    """Return each output's weakness: the mildest of these samples' and of `earlier` batches'."""
    weak = {name: weakness([s.results[name] for s in found.samples]) for name in outputs}
    for name, before in earlier.items():
        weak[name] = min(weak[name], before, key=lambda reason: (bool(reason), reason in _VOID))
    return weak


def nothing_to_compare(weak: dict[str, str | None]) -> str | None:
    """Say why no output held a number, if none did."""
    if not all(reason in _VOID for reason in weak.values()):
        return None
    reasons = " or ".join(reason for reason in _VOID if reason in weak.values())
    return (
        f"every output of the reference is {reasons} in every sample\npass real inputs with --feeds"
    )


def sample_warnings(found: Findings, weak: dict[str, str | None], dims: list[Dims]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in weak.items():
        share = found.not_finite[name] / max(found.elements[name], 1)
        if not reason and share >= _MUCH:
            reason = f"not finite in {share:.0%} of the elements"
        if reason:
            by_reason.setdefault(reason, []).append(f"'{name}'")
    warnings = [
        f"{some(names, 2)} {'is' if len(names) == 1 else 'are'} {reason}, "
        "so agreement there means little"
        for reason, names in list(by_reason.items())[:5]
    ]
    if found.samples[0].kind == "given":
        return warnings
    if (ordinary := sum(sample.usual for sample in found.samples)) < SAMPLES:
        warnings.append(
            f"the reference ran without error or overflow on only {ordinary} of "
            + count(SAMPLES, "ordinary sample")
        )
    if {size for sizes in dims for size in sizes.values()} == {1}:
        warnings.append("every dynamic dimension was 1, which hides many faults; try --feeds")
    return warnings
