"""`graphcut convert`."""

from __future__ import annotations

import os
import shlex
from typing import Unpack

from graphcut.analysis.op_lists import OpSpec
from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.precision import with_precision
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.api.targets import accelerator, has_tolerance, op_list
from graphcut.errors import InputError
from graphcut.ir.proto import pb
from graphcut.passes.convert.convert import Convert
from graphcut.passes.convert.precision.schemes import Precision
from graphcut.passes.pipeline import Pass
from graphcut.passes.sort import Sort


def convert(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    opset: int | None = None,
    ir_version: int | None = None,
    unsupported: OpSpec | None = None,
    supported: OpSpec | None = None,
    for_provider: str | None = None,
    precision: Precision | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Write a model in another opset, without unwanted ops, or in a smaller type.

    `unsupported`, `supported` and `for_provider` are as for `split`, and exclude each other.
    """
    ways = {"--unsupported": unsupported, "--supported": supported, "--for": for_provider}
    given = {flag: way for flag, way in ways.items() if way is not None}
    if len(given) > 1:
        raise InputError("choose one of --unsupported, --supported and --for")
    has_target = bool(given) or opset is not None or ir_version is not None
    if not has_target and precision is None:
        raise InputError(
            "say what to convert to: --opset, --ir-version, --unsupported, --supported, --for "
            "or --precision"
        )
    if for_provider is not None:
        options["provider"] = accelerator(for_provider, options.get("provider"))
    with open_context(model, options, WriteOptions) as context:
        step = Convert(
            opset,
            ir_version,
            op_list(context, unsupported, supported),
            for_provider is not None,
            has_tolerance(context),
            advice=_split_advice(context.name, given),
        )
        pin = pb.NodeProto(op_type="Size")
        has_pins = context.settings.pin and context.reference.pins
        if has_pins and step.ops and (reason := step.ops.refusal(pin, (), is_call=False)):
            raise InputError(f"the model has pins, and {reason}\nremove them with --no-pin")
        if precision is not None:
            target = step if has_target else None
            return with_precision(context, precision, target, output, keep_opset=opset is not None)
        passes: list[Pass] = [Sort(), step]
        return rewrite(context, passes, output, "converted")


def _split_advice(name: str, given: dict[str, OpSpec]) -> str:
    words = ["graphcut", "split", name, "--lower"]
    for flag, spec in given.items():
        for item in [spec] if isinstance(spec, str | os.PathLike) else spec:
            words += [flag, os.fspath(item)]
    return f"to leave them to the host: {shlex.join(words)}"
