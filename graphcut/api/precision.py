"""`graphcut convert --precision`: the schemes of `passes`, chosen by the search of `check`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from graphcut.api.context import CommandContext
from graphcut.api.options import PathLike, one_of
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.check.comparison import Comparison
from graphcut.check.conversion.heldout import HeldOut
from graphcut.check.conversion.report import PrecisionReport
from graphcut.check.conversion.smallest import calibration_runs, smallest
from graphcut.check.precision import default_cosine
from graphcut.errors import InputError, some
from graphcut.ir.arrays import Array
from graphcut.ir.model import Model
from graphcut.ort.quantiser import quantise_blocks
from graphcut.passes.convert.convert import Convert
from graphcut.passes.convert.precision.schemes import Precision, prepared, schemes, without_loss
from graphcut.passes.pipeline import Outcome, Pass, PassContext
from graphcut.passes.sort import Sort


def with_precision(
    context: CommandContext,
    precision: Precision,
    target: Convert | None,
    output: PathLike | None,
    keep_opset: bool = False,
) -> RewriteResult:
    """Write the smallest model in `precision` that passes. `target` brings it to an opset or ops."""
    one_of("precision", precision, Precision)
    given = context.settings
    if precision == "qdq" and not given.feeds:
        raise InputError(
            "--precision qdq takes its ranges from real inputs\n"
            "pass them with --feeds, or use --precision int8, which needs none"
        )
    limits = given.rtol, given.atol, given.min_cosine, given.min_top1
    if precision != "lossless" and limits.count(None) == len(limits):
        context.settings = replace(given, min_cosine=default_cosine(precision))
    passes: list[Pass] = [
        Sort(),
        *filter(None, [target]),
        _Narrow(context, precision, keep_opset, target),
    ]
    return rewrite(context, passes, output, "converted")


@dataclass(frozen=True)
class _Narrow:
    name: ClassVar[str] = "precision"
    command: CommandContext
    precision: Precision
    keep_opset: bool
    target: Convert | None

    def apply(self, model: Model, context: PassContext) -> Outcome[PrecisionReport]:
        size = model.weight_bytes()
        model, shared = prepared(model, self.precision, context, self.keep_opset)
        model, report = self._narrowed(model, context, size)
        report = replace(report, shared_weights=shared)
        if self.target:  # it must take the new ops too
            again = self.target.apply(model, context)
            if ops := [each.op for each in again.report.replaced]:
                context.warn(f"the target lacks {some(ops)}, so those were spelt with other ops")
            model = again.model
            report = replace(report, weight_bytes_after=model.weight_bytes())
        return Outcome(model, report)

    def _narrowed(
        self, model: Model, context: PassContext, size: int
    ) -> tuple[Model, PrecisionReport]:
        command, precision = self.command, self.precision
        if precision == "lossless":
            model, halved = without_loss(model, context, self.keep_opset)
            return model, PrecisionReport(precision, size, model.weight_bytes(), halved)
        runtime, types = command.runtime, context.probe.types
        comparison = Comparison(
            runtime,
            replace(command.samples, slice_counts=frozenset()),  # as the driver's check has them
            command.tolerance,
            lambda other: types.typed(other, other.index.names),
            context.warn,
        )
        held = HeldOut(comparison, runtime.provider, rounds=precision == "float16")

        def blocks(matrix: Array, bits: int, size: int) -> tuple[Array, Array, Array]:
            return runtime.worker.call(quantise_blocks, matrix, bits, size)

        offered = schemes(model, precision, context, partial(calibration_runs, held), blocks)
        return smallest(held, offered, size, command.settings.validate)
