"""The steps of every command that writes: passes, a staged copy, its check, the rename."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from graphcut.api.context import CommandContext
from graphcut.api.options import PathLike
from graphcut.check.results import Validation
from graphcut.errors import InputError, MismatchError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.passes.pin import Pin
from graphcut.passes.pipeline import Pass, Piece, Work, run_passes
from graphcut.passes.reports import MemoryReport, Pruned, RecomputeReport
from graphcut.storage.read import read_model
from graphcut.storage.staging import check_target, staged_model

if TYPE_CHECKING:
    from graphcut.api.pictures import Flow, Pictures


@dataclass(frozen=True)
class RewriteResult:
    """What `topo`, `prune`, `extract` and `recompute` did."""

    output: Path
    #: Nodes of the main graph, pins aside.
    nodes_before: int
    nodes_after: int
    pins: int
    inputs: list[str]
    outputs: list[str]
    pruned: Pruned | None
    memory: MemoryReport | None
    recomputed: RecomputeReport | None
    validation: Validation
    warnings: list[str]
    _pictures: Pictures | None = field(default=None, repr=False, compare=False)


#: Set by the command line for `--html`, as pictures take work that other callers should not pay.
drawing = ContextVar("drawing", default=False)


def draw(context: CommandContext, result: Model, flows: list[Flow] | None = None) -> Pictures:
    """Return the pictures of a rewritten model or, with `flows`, of a split's joined parts."""
    from graphcut.analysis.survey import modules
    from graphcut.analysis.timeline import build_timeline
    from graphcut.api.pictures import Pictures

    facts = context.probe.sized(result.index.names)
    by_file = not context.options.get("pin", True)
    timelines = {
        name: build_timeline(model, facts, model.index.order if in_file else None)
        for name, model, in_file in (
            ("before", context.reference, by_file),
            ("after", result, by_file or flows is not None),
        )
    }
    return Pictures(timelines, modules(result, facts), flows or [])


def start(context: CommandContext) -> Work:
    """Read a model to edit, and add the user's control edges."""
    model = read_model(context.path)
    if edges := context.options.get("control_edges"):
        model.set_control_edges([*model.control_edges, *((a, b) for a, b in edges)])
        _ = model.index.order
    return Work([Piece(model)], lambda: context.probe, context.warn)


def apply(context: CommandContext, work: Work, passes: Sequence[Pass]) -> None:
    dump_dir, pin = context.options.get("dump_dir"), context.options.get("pin", True)
    if work.model.control_edges or (work.model.pins and not pin):
        passes = [*passes, Pin(pin)]
    run_passes(work, passes, None if dump_dir is None else Path(dump_dir))


def check(context: CommandContext, staged: Path, is_subgraph: bool = False) -> Validation:
    """Validate what was staged, unless that is off. Raises if it differs."""
    if not context.options.get("validate", True):
        return Validation("skipped")
    from graphcut.check.candidate import open_candidate, open_subgraph
    from graphcut.check.validate import validate

    candidate = (open_subgraph if is_subgraph else open_candidate)(context.reference, staged)
    samples = context.samples
    if context.used("probe") and context.probe.too_large and samples.chosen_by_user:
        samples = samples.small()
        context.warn("the result was checked at smaller dimensions")
    result = validate(context.runtime, samples, candidate, context.tolerance, may_shrink=True)
    if result.status == "mismatch":
        lines = result.failures()
        raise MismatchError(
            "\n".join(["the result failed its check, and was not written", *lines[:3]])
        )
    for warning in result.warnings:
        context.warn(warning)
    return result


def default_output(model: PathLike, suffix: str) -> Path:
    return Path(f"{Path(model).stem}{suffix}")


def is_input(context: CommandContext, target: Path) -> bool:
    return target.exists() and context.path.exists() and os.path.samefile(target, context.path)


def rewrite(
    context: CommandContext,
    passes: Sequence[Pass],
    output: PathLike | None,
    suffix: str,
    is_subgraph: bool = False,
) -> RewriteResult:
    target = default_output(context.path, f".{suffix}.onnx") if output is None else Path(output)
    work = start(context)
    check_target(target)
    nodes_before = len(work.model.graph.node)
    apply(context, work, passes)
    model: Model = work.model
    pictures = draw(context, model) if drawing.get() else None
    with staged_model(model, target, context.options.get("storage", "keep")) as staged:
        validation = check(context, staged.path, is_subgraph)
        if validation.status == "unchecked" and is_input(context, target):
            taken = {path.stem for path in target.parent.iterdir()}
            target = target.with_stem(walk.fresh(f"{target.stem}.unchecked", taken))
            context.warn(f"an unchecked result never replaces its input, so it is in {target}")
        staged.commit(target)
    return RewriteResult(
        output=target,
        nodes_before=nodes_before,
        nodes_after=len(model.graph.node),
        pins=len(model.pins),
        inputs=[value.name for value in model.inputs],
        outputs=model.output_names,
        pruned=work.pruned,
        memory=work.memory[0] if work.memory else None,
        recomputed=work.recomputed,
        validation=validation,
        warnings=context.warnings,
        _pictures=pictures,
    )


def check_effort(effort: float) -> float:
    if not 0 < effort <= 1e6:
        raise InputError("--effort is a number above 0; 1 is the default")
    return effort


def memory_passes(context: CommandContext, mem_efficient: bool, effort: float) -> list[Pass]:
    if not mem_efficient:
        return []
    from graphcut.passes.reorder import Reorder

    return [Reorder(context.options.get("pin", True), check_effort(effort))]
