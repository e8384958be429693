"""Spelling unsupported ops with others before a split, and saying when that would help."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from graphcut.errors import GraphcutError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.passes.pipeline import PassContext
from graphcut.passes.split.by_support import BySupport
from graphcut.units import count

if TYPE_CHECKING:
    from graphcut.passes.convert.convert import Convert


def lowering(splitter: BySupport, approximate: bool) -> Convert:
    from graphcut.passes.convert.convert import Convert  # imports onnx

    asks = splitter.ops is None
    return Convert(ops=splitter.ops, ask_provider=asks, approximate=approximate, may_leave=True)


def suggest_lowering(splitter: BySupport, model: Model, parts: int, context: PassContext) -> None:
    """Plan the split of the lowered model too, and warn if it has fewer parts."""
    quiet = replace(context, warn=lambda _: None)
    with suppress(GraphcutError):
        done = lowering(splitter, approximate=False).apply(model, quiet)
        if not done.report.replaced:
            return
        if (fewer := len(splitter.choose(done.model, quiet).names)) < parts:
            ops = map(op_of, walk.all_nodes(model.proto))
            rounds = any(op.quantisation or op.quantised for op in ops)
            flags = "--lower --min-cosine 0.99" if rounds else "--lower"
            context.warn(
                f"{flags} would spell unsupported ops with others, "
                f"and leave {count(fewer, 'part')} instead of {parts:,}"
            )
