"""The driver of every command that writes: passes, a staged copy, its check, the rename."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from graphcut.analysis.faults import fault_warning, passed_on
from graphcut.api.context import CommandContext
from graphcut.api.held import HeldModel, in_memory, model_of, release
from graphcut.api.options import PathLike
from graphcut.api.sources import ModelResult
from graphcut.check.results import Validation
from graphcut.errors import CheckError, MismatchError
from graphcut.ir import walk
from graphcut.ir.contract import EDITS, Contract
from graphcut.ir.model import Model
from graphcut.ir.pins import body_pins
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.pipeline import Dump, Pass, run_passes
from graphcut.shown import Report
from graphcut.storage.companions import companions, copied_into
from graphcut.storage.guard import check_output, same_file
from graphcut.storage.manifest import MANIFEST
from graphcut.storage.staging import StagedFolder, StagedModel, staged_model

if TYPE_CHECKING:
    from graphcut.api.pictures import Pictures
    from graphcut.api.split import SplitResult
    from graphcut.check.conversion.report import PrecisionReport
    from graphcut.passes.convert.report import Converted
    from graphcut.passes.edit.report import Edited
    from graphcut.passes.memory.report import MemoryReport
    from graphcut.passes.merge.report import Merged
    from graphcut.passes.prune import Pruned
    from graphcut.passes.specialize.report import Specialized

R = TypeVar("R", "RewriteResult", "SplitResult")


@dataclass(frozen=True)
class RewriteResult(ModelResult):
    """What a command that writes one model did."""

    #: None if the model was given in memory, and nothing was written.
    output: Path | None
    #: Nodes of the main graph, pins aside.
    nodes_before: int
    nodes_after: int
    pins: int
    inputs: list[str]
    outputs: list[str]
    validation: Validation
    warnings: list[str]
    # Each report, under its key.
    pruned: Pruned | None = None
    memory: MemoryReport | None = None
    recomputed: MemoryReport | None = None
    fit: MemoryReport | None = None
    specialized: Specialized | None = None
    merged: Merged | None = None
    converted: Converted | None = None
    precision: PrecisionReport | None = None
    edited: Edited | None = None
    _pictures: Pictures | None = field(default=None, repr=False, compare=False)
    _model: HeldModel | None = field(default=None, repr=False, compare=False)

    @property
    def model(self) -> pb.ModelProto:
        """The result with its weights. One that was written is read at first use."""
        return model_of(self._model)

    @property
    def _reports(self) -> list[Report]:
        values = (getattr(self, each.name) for each in fields(self))
        return [value for value in values if isinstance(value, Report)]


def rewrite(
    context: CommandContext, passes: Sequence[Pass], output: PathLike | None, suffix: str
) -> RewriteResult:
    target = target_of(context, output, f".{suffix}.onnx")
    check_output(target, "model", "-o", [] if same_file(target, context.path) else [context.path])
    nodes_before = len(context.reference.graph.node)
    passes = [*passes, *pin_passes(context)]
    done = run_passes(start(context), passes, context.for_passes, dump(context))
    while True:
        faults = list(passed_on(done.model, context.settings.validate))
        model, reports, contract, fallback = (
            done.model.unindexed(),
            done.report,
            done.contract,
            done.fallback,
        )
        del done
        if EDITS in walk.metadata(model.proto):
            from graphcut.passes.edit.record import continued

            model = continued(model, contract, context.warn).unindexed()
        with staged_model(model, target, context.settings.storage) as staged:
            validation = check(context, staged.path, contract)
            if validation.status != "mismatch" or not fallback:
                pictures = None
                if context.settings.charts:
                    from graphcut.api.pictures import of_rewrite

                    pictures = of_rewrite(context, model, contract, reports)
                written, (held,) = publish(context, staged, validation, output, model)
                break
        done = fallback(validation.failures()[0])
    if faults:
        context.warn(fault_warning(faults, str(written or context.name)))
    by_key: dict[str, Any] = {report.key: report for report in reports}
    result = RewriteResult(
        output=written,
        nodes_before=nodes_before,
        nodes_after=len(model.graph.node),
        pins=len(model.pins) + body_pins(model.proto),
        inputs=[value.name for value in model.inputs],
        outputs=model.output_names,
        validation=validation,
        warnings=context.warnings,
        _pictures=pictures,
        _model=held,
        **by_key,
    )
    return checked(result)


def target_of(context: CommandContext, output: PathLike | None, suffix: str) -> Path:
    """Return where a result goes. That of a model in memory is only staged."""
    if output is not None:
        return Path(output)
    if context.in_memory:
        return context.weights.folder / f"result{suffix}"
    path = context.path
    return Path(f"{path.resolve().name if path.is_dir() else path.stem}{suffix}")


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


def dump(context: CommandContext, done: int = 0) -> Dump | None:
    folder = context.settings.dump_dir
    return None if folder is None else Dump(Path(folder), context.path, done)


def check(context: CommandContext, staged: Path, contract: Contract) -> Validation:
    """Validate what was staged, unless that is off."""
    if not context.settings.validate:
        return Validation("skipped")
    from graphcut.check.rewrite import check_rewrite

    samples = context.samples
    if context.used("probe") and samples.chosen_by_user and context.probe.too_large(samples.model):
        samples = samples.small()
        context.warn("the result was checked at smaller dimensions")
    return check_rewrite(context.runtime, samples, staged, contract, context.tolerance)


def publish(
    context: CommandContext,
    staged: StagedModel | StagedFolder,
    validation: Validation,
    output: PathLike | None,
    model: Model,
) -> tuple[Path | None, list[HeldModel]]:
    """Put a result in place unless it failed its check; return where it is, and its models."""
    if validation.status == "mismatch":
        lines = ["the result failed its check, and was not written", *validation.failures()[:3]]
        raise MismatchError("\n".join(lines))
    for warning in (*staged.warnings, *validation.warnings):
        context.warn(warning)
    if model.control_edges and not context.settings.pin:
        context.warn("without pins, onnxruntime will not obey the control edges")
    if output is None and context.in_memory:
        return None, list(map(in_memory, staged.models(staged.path)))
    target = staged.target
    if validation.status == "unchecked" and same_file(target, context.path):
        taken = {path.stem for path in target.parent.iterdir()}
        target = target.with_stem(walk.fresh(f"{target.stem}.unchecked", taken))
        context.warn(f"an unchecked result never replaces its input, so it is in {target}")
    files = staged.models(target)
    named = companions([model], context.path / MANIFEST if context.path.is_dir() else context.path)
    release(files)
    with copied_into(files[0].parent, named):
        staged.commit(target)
    return target, list(map(HeldModel, files))


def checked(result: R) -> R:
    """Return a result, or raise it on a `CheckError` if its check could not be made."""
    if result.validation.status == "unchecked":
        raise CheckError("could not check: " + "\n".join(result.validation.problems), result)
    return result
