"""The steps of every command that writes: passes, a staged copy, its check, the rename."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from graphcut.api.context import CommandContext
from graphcut.api.held import HeldModel, in_memory, model_of, release
from graphcut.api.options import PathLike
from graphcut.check.results import Validation
from graphcut.errors import CheckError, InputError, MismatchError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.pins import body_pins
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.memory.report import FitReport
from graphcut.passes.pipeline import Dump, Pass, report_of, run_passes
from graphcut.passes.reports import MemoryReport, Merged, Pruned, RecomputeReport, Specialized
from graphcut.storage.companions import companions, copied_into
from graphcut.storage.guard import check_output, same_file
from graphcut.storage.manifest import MANIFEST
from graphcut.storage.staging import staged_model
from graphcut.units import count

if TYPE_CHECKING:
    from graphcut.api.pictures import Flow, Pictures
    from graphcut.api.split import SplitResult

R = TypeVar("R", "RewriteResult", "SplitResult")
#: A search with more effort would run for months.
_MOST_EFFORT = 1e6


@dataclass(frozen=True)
class RewriteResult:
    """What a command that writes one model did."""

    #: None if the model was given in memory, and nothing was written.
    output: Path | None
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
    _model: HeldModel | None = field(default=None, repr=False, compare=False)
    specialized: Specialized | None = None
    merged: Merged | None = None
    fit: FitReport | None = None

    @property
    def model(self) -> pb.ModelProto:
        """The result with its weights. One that was written is read at first use."""
        return model_of(self._model)


def draw(
    context: CommandContext, result: Model, parts: Sequence[Model] = (), flows: Sequence[Flow] = ()
) -> Pictures:
    """Return the pictures of a rewritten model, or of a split's joined `parts`."""
    from graphcut.analysis.survey import modules
    from graphcut.analysis.timeline import build_timeline
    from graphcut.api.pictures import Pictures
    from graphcut.measure.timeline import measure_in_turn

    # What only a page needs must not add to the command's warnings.
    probe, original = replace(context.probe, warn=lambda _: None), context.reference
    by_file = not context.settings.pin
    # Parts leave out what crosses between them, so they cannot be set against the original.
    drawn = {"parts": result} if parts else {"before": original, "after": result}
    lines = {}
    for name, model in drawn.items() if context.settings.validate and not by_file else ():
        if line := measure_in_turn(probe, parts or [model], probe.sized(model))[1]:
            lines[name] = line
    if len(lines) < len(drawn):
        lines = {
            name: build_timeline(
                model, probe.sized(model), model.index.order if by_file or parts else None
            )
            for name, model in drawn.items()
        }
    return Pictures(
        lines,
        modules(result, probe.sized(result)),
        list(flows),
        probe.dims,
        context.assumed(probe.dims),
        len(result.graph.node),
        result.weight_bytes(),
    )


def _outline(result: Model) -> Pictures:
    """Return the pictures of a model that may not run on the reference's inputs."""
    from graphcut.analysis.infer import symbolic_facts
    from graphcut.analysis.survey import modules
    from graphcut.api.pictures import Pictures

    found = modules(result, symbolic_facts(result))
    return Pictures(modules=found, nodes=len(result.graph.node), weight_bytes=result.weight_bytes())


def start(context: CommandContext) -> Model:
    """Return the model to rewrite, with the user's control edges."""
    model = context.model_to_rewrite()
    if edges := context.settings.control_edges:
        edit = Rewriter(model)
        edit.set_control_edges([*model.control_edges, *((a, b) for a, b in edges)])
        model = edit.finish()
        _ = model.index.order
    return model


def pin_passes(context: CommandContext) -> list[Pass]:
    """Return the last pass of a command: it holds control edges by pins, or removes pins."""
    model, pin = context.reference, context.settings.pin
    ordered = bool(model.control_edges or context.settings.control_edges)
    if not ordered and (pin or not (model.pins or body_pins(model.proto))):
        return []
    from graphcut.passes.pin import Pin

    return [Pin(pin)]


def warn_if_unpinned(context: CommandContext, ordered: bool) -> None:
    if ordered and not context.settings.pin:
        context.warn("without pins, onnxruntime will not obey the control edges")


def dump(context: CommandContext, done: int = 0) -> Dump | None:
    folder = context.settings.dump_dir
    return None if folder is None else Dump(Path(folder), context.path, done)


def check(context: CommandContext, staged: Path, is_subgraph: bool = False) -> Validation:
    """Validate what was staged, unless that is off. Raises if it differs."""
    if not context.settings.validate:
        return Validation("skipped")
    from graphcut.check.candidate import needed_for, open_candidate, open_subgraph
    from graphcut.check.validate import validate

    candidate = (open_subgraph if is_subgraph else open_candidate)(context.reference, staged)
    samples = context.samples
    if context.used("probe") and samples.chosen_by_user and context.probe.too_large(samples.model):
        samples = samples.small()
        context.warn("the result was checked at smaller dimensions")
    result = validate(context.runtime, samples, candidate, context.tolerance, may_shrink=True)
    if result.status == "unchecked" and is_subgraph:
        # The reference may fail in a node that the subgraph leaves out, such as a plugin's.
        reference = needed_for(context.reference, [*(candidate.outputs or ()), *candidate.borrowed])
        if unneeded := len(context.reference.graph.node) - len(reference.graph.node):
            samples = samples.for_part(reference)
            result = validate(
                context.runtime, samples, candidate, context.tolerance, may_shrink=True
            )
            if result.status == "match":
                context.warn(
                    "the whole original could not be checked, so it ran without "
                    f"{count(unneeded, 'node')} that these outputs do not need"
                )
    return accepted(context, result)


def accepted(context: CommandContext, result: Validation) -> Validation:
    """Raise if a rewrite failed its check; otherwise pass the check's warnings on."""
    if result.status == "mismatch":
        lines = result.failures()
        raise MismatchError(
            "\n".join(["the result failed its check, and was not written", *lines[:3]])
        )
    for warning in result.warnings:
        context.warn(warning)
    return result


def target_of(context: CommandContext, output: PathLike | None, suffix: str) -> Path:
    """Return where a result goes. That of a model in memory is only staged, beside its copy."""
    if output is not None:
        return Path(output)
    if context.in_memory:
        return context.path.with_name(f"result{suffix}")
    path = context.path
    return Path(f"{path.resolve().name if path.is_dir() else path.stem}{suffix}")


def rewrite(
    context: CommandContext,
    passes: Sequence[Pass],
    output: PathLike | None,
    suffix: str,
    is_subgraph: bool = False,
    own_check: Callable[[Path], Validation] | None = None,
) -> RewriteResult:
    """`own_check` gets the staged file, if the reference will not do as it is."""
    target = target_of(context, output, f".{suffix}.onnx")
    written = output is not None or not context.in_memory
    nodes_before = len(context.reference.graph.node)
    in_place = same_file(target, context.path)
    check_output(target, "model", "-o", [] if in_place else [context.path])
    passes = [*passes, *pin_passes(context)]
    done = run_passes(start(context), passes, context.for_passes, dump(context))
    model, reports = done.model.unindexed(), done.report
    del done
    warn_if_unpinned(context, bool(model.control_edges))
    pictures = None
    if context.settings.pictures:
        pictures = _outline(model) if is_subgraph or own_check else draw(context, model)
    with staged_model(model, target, context.settings.storage) as staged:
        context.warnings += staged.warnings
        if own_check and context.settings.validate:
            validation = own_check(staged.path)
        else:
            validation = check(context, staged.path, is_subgraph)
        if validation.status == "unchecked" and in_place:
            taken = {path.stem for path in target.parent.iterdir()}
            target = target.with_stem(walk.fresh(f"{target.stem}.unchecked", taken))
            context.warn(f"an unchecked result never replaces its input, so it is in {target}")
        if written:
            release([target])
            beside = context.path / MANIFEST if context.path.is_dir() else context.path
            with copied_into(target.parent, companions([model], beside)):
                staged.commit(target)
        held = HeldModel(target) if written else in_memory(staged.path)
    result = RewriteResult(
        output=target if written else None,
        nodes_before=nodes_before,
        nodes_after=len(model.graph.node),
        pins=len(model.pins) + body_pins(model.proto),
        inputs=[value.name for value in model.inputs],
        outputs=model.output_names,
        pruned=report_of(Pruned, reports),
        memory=report_of(MemoryReport, reports),
        recomputed=report_of(RecomputeReport, reports),
        fit=report_of(FitReport, reports),
        specialized=report_of(Specialized, reports),
        validation=validation,
        warnings=context.warnings,
        _pictures=pictures,
        _model=held,
    )
    return checked(result)


def checked(result: R) -> R:
    """Return a result, or raise it on a `CheckError` if its check could not be made."""
    if result.validation.status == "unchecked":
        raise CheckError("could not check: " + "\n".join(result.validation.problems), result)
    return result


def check_effort(effort: float) -> float:
    if not 0 < effort <= _MOST_EFFORT:
        raise InputError("--effort is a number above 0; 1 is the default")
    return effort


def memory_passes(
    context: CommandContext, mem_efficient: bool, effort: float, growth: bool = False
) -> list[Pass]:
    if not mem_efficient:
        return []
    from graphcut.passes.memory.order import Reorder

    return [Reorder(context.settings.pin, check_effort(effort), growth=growth)]
