"""What a comparison found. These classes are public, and their fields are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from graphcut.shown import Result

Status = Literal["match", "mismatch", "unchecked", "skipped"]
EXIT_CODES: dict[Status, int] = {"match": 0, "skipped": 0, "mismatch": 1, "unchecked": 3}


@dataclass(frozen=True)
class OutputCheck:
    """One value of one model, over all samples."""

    name: str
    #: `model`, `parent` or `part NAME`.
    subject: str
    #: Whether the sessions had onnxruntime's default optimisations.
    optimised: bool
    ok: bool
    elements: int
    share_out_of_tolerance: float
    max_abs_error: float
    max_rel_error: float
    #: The index of the largest absolute error.
    where: list[int | str] | None
    cosine: float | None
    #: Why the values could not be compared element by element.
    problem: str | None
    #: The name of the first sample in which it differs.
    sample: str | None = None
    #: The share of rows whose largest element is the reference's, or of labels that are equal.
    top1: float | None = None
    #: What decided `ok`: `elements`, `cosine`, `top1`. Empty where the values are identical.
    judged_by: list[str] = field(default_factory=list)
    #: The limits that it was judged by: `min_cosine`, `min_top1`, and the `rtol` and `atol` that
    #: held for its worst element.
    tolerance: dict[str, float] = field(default_factory=dict)

    def failure(self) -> str:
        figures = {
            "elements": f"{self.share_out_of_tolerance:.2%} out of tolerance",
            "cosine": f"cosine {self.cosine or 0:.6f}",
            "top1": f"top-1 agreement {self.top1 or 0:.2%}",
        }
        judged = [figures[measure] for measure in self.judged_by or ["elements"]]
        largest = f"largest error {self.max_abs_error:.3g} at {self.where}"
        limits = ", ".join(f"{name} {limit:g}" for name, limit in self.tolerance.items())
        how = self.problem or ", ".join([*judged, largest]) + f" (tolerance: {limits})" * bool(
            limits
        )
        level = " with default optimisations" * self.optimised
        sample = f", first in the sample '{self.sample}'" if self.sample else ""
        return f"'{self.name}' of {self.subject} differs{level}{sample}: {how}"


@dataclass(frozen=True)
class Conversion:
    """A candidate of lower precision, by the figures of its worst output on ordinary inputs."""

    #: `quantised`, `float16` or `bfloat16`.
    kind: str
    cosine: float | None
    top1: float | None


@dataclass
class Coverage:
    """What the samples tried, and what they did not."""

    #: The name of each sample that was compared, in the order of `Validation.dims`.
    samples: list[str] = field(default_factory=list)
    #: How many of them were compared with default optimisations too.
    optimised_samples: int = 0
    #: Samples that give no verdict, as the reference rejects them or overflows on them.
    rejected: list[str] = field(default_factory=list)
    overflowed: list[str] = field(default_factory=list)
    #: Samples that would have taken too long, or too much memory.
    unaffordable: list[str] = field(default_factory=list)
    #: The rows of the reference's position table, if it has one.
    length_limit: int | None = None
    #: The branches of `If` nodes in both models, and those that no sample is known to have run.
    branches: int = 0
    branches_not_run: list[str] = field(default_factory=list)
    #: How many of the samples were the user's own.
    given_samples: int = 0


@dataclass
class FailingSample:
    """The first sample in which the models differ."""

    name: str
    dims: dict[str, int]
    #: The `.npz` that it was saved to, if that was asked for.
    file: Path | None = None
    _feeds: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    #: Whether it is one of the user's own.
    given: bool = False

    @property
    def feeds(self) -> dict[str, Any]:
        """Its inputs by name, as the argument `feeds` takes them."""
        return self._feeds


@dataclass
class Validation(Result, shown_by="validation"):
    status: Status
    #: The provider that ran the candidate, and its device; None if nothing ran.
    provider: str | None = None
    device: str | None = None
    samples: int = 0
    #: The dynamic dimensions of each sample.
    dims: list[dict[str, int]] = field(default_factory=list)
    #: The elements compared with optimisations off.
    elements: int = 0
    #: Whether those were all equal.
    exact: bool = False
    outputs: list[OutputCheck] = field(default_factory=list)
    #: What is wrong besides values, or why nothing could be checked.
    problems: list[str] = field(default_factory=list)
    #: The nodes that the provider left on the CPU, apart from those of host parts.
    cpu_nodes: list[str] = field(default_factory=list)
    #: The largest error that default optimisations alone make in the reference.
    optimisation_error: float | None = None
    #: After a mismatch, the largest error between two sessions of the reference itself.
    reference_self_error: float | None = None
    warnings: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    failing_sample: FailingSample | None = None
    #: Set if a candidate of lower precision fails a default tolerance.
    conversion: Conversion | None = None
    #: Whether a software driver on the CPU stood in for the provider's device.
    software: bool = False
    #: The provider that ran the reference.
    reference_provider: str | None = None
    #: The interpreter that `--python` named, and its onnxruntime.
    python: str | None = None
    onnxruntime: str | None = None
    #: The parts that ran on the CPU because they are the host's.
    host_parts: list[str] = field(default_factory=list)
    #: Whether the reference ran in graphcut's own onnxruntime, and the candidate in another.
    across_runtimes: bool = False
    #: The recorded edits that the reference was mapped through.
    edits: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the check was made and passed."""
        return self.status == "match"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    def failures(self) -> list[str]:
        """Return one line for each thing that differs."""
        return [*self.problems, *(output.failure() for output in self.outputs if not output.ok)]
