"""Checking a rewrite by its contract."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from graphcut.check.candidate import Candidate, needed_for, open_candidate, open_subgraph
from graphcut.check.coverage import branch_warnings
from graphcut.check.relation import Subscripted
from graphcut.check.results import Validation
from graphcut.check.tolerance import Tolerance
from graphcut.check.validate import validate
from graphcut.errors import CheckError, InputError
from graphcut.inputs.branches import track_branches
from graphcut.inputs.feeds import DataSet
from graphcut.inputs.generate import Fixed
from graphcut.inputs.reference import Subject
from graphcut.inputs.samples import Samples, TooLargeError
from graphcut.ir.contract import Contract
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ort.sessions import Runtime
from graphcut.storage.read import read_model
from graphcut.units import count

Check = Callable[[Samples, Candidate], Validation]


def check_rewrite(
    runtime: Runtime, samples: Samples, staged: Path, contract: Contract, tolerance: Tolerance
) -> Validation:
    """Compare the model or the split at `staged` with what `contract` makes of the samples' model."""

    def check(samples: Samples, candidate: Candidate) -> Validation:
        return validate(runtime, samples, candidate, tolerance, may_shrink=True)

    if contract.edits:  # the samples are those of `edited_samples`
        from graphcut.check.edited import check_edited, under_new_names, with_scores

        tolerance = under_new_names(tolerance, contract.edits)
        samples = replace(samples, slice_counts=contract.slice_counts)
        candidate = with_scores(open_candidate(samples.model, staged), contract.edits)
        return check_edited(check, samples, candidate)
    original = samples.model
    relation = Subscripted(contract.subscripts) if contract.subscripts else None
    rounded_to = pb.TensorProto.FLOAT16 if contract.rounds_float16 else 0
    samples = replace(
        samples,
        subject=Subject(original, contract.stages, relation, rounded_to=rounded_to),
        dims={name: size for name, size in samples.dims.items() if name not in contract.dims},
        fixed=Fixed(contract.dims, contract.shapes, contract.values),
        slice_counts=contract.slice_counts,
    )
    if contract.subgraph:
        return _check_subgraph(check, samples, open_subgraph(original, staged))
    if not (contract.narrows or relation):
        return check(samples, open_candidate(original, staged))
    result = read_model(staged)
    found = check(samples, Candidate.of(result))
    if found.status == "unchecked" and not found.samples and contract.narrows:
        _refuse_if_only_these_fail(
            runtime, replace(samples, subject=Subject(original), given=DataSet())
        )
    _forget_branches(found, original, result)
    return found


def _check_subgraph(check: Check, samples: Samples, candidate: Candidate) -> Validation:
    """The original may fail in a node that the subgraph leaves out, such as a plugin's."""
    if (found := check(samples, candidate)).status != "unchecked":
        return found
    needed = needed_for(samples.model, [*(candidate.outputs or ()), *candidate.borrowed])
    if unneeded := len(samples.model.graph.node) - len(needed.graph.node):
        found = check(replace(samples, subject=Subject(needed)), candidate)
        if found.ok:
            found.warnings.append(
                "the whole original could not be checked, so it ran without "
                f"{count(unneeded, 'node')} that these outputs do not need"
            )
    return found


def _forget_branches(found: Validation, original: Model, result: Model) -> None:
    """No input that the result accepts can reach a branch that it no longer has."""
    coverage, left = found.coverage, set(track_branches(result).labels)
    found.warnings = [text for text in found.warnings if text not in branch_warnings(coverage)]
    gone = set(track_branches(original).labels) - left
    coverage.branches = len(left)
    coverage.branches_not_run = [label for label in coverage.branches_not_run if label not in gone]
    found.warnings += branch_warnings(coverage)


def _refuse_if_only_these_fail(runtime: Runtime, narrowed: Samples) -> None:
    """Raise if the original runs, though not on any input that the result would accept."""
    generator = narrowed.generator
    try:
        generator.values(next(generator.candidates(0))[1], 0)
    except CheckError:  # the inputs are too large to make, which says nothing of the model
        return
    try:
        narrowed.run(runtime, narrowed.model.output_names)
    except TooLargeError:
        return
    except CheckError as error:
        if replace(narrowed, fixed=Fixed()).style_that_runs(runtime, 0):
            cause = str(error).splitlines()[0].partition(": ")[2]
            raise InputError(
                f"the model cannot take these sizes or values, though it runs on others\n{cause}"
            ) from None
