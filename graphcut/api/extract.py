"""`graphcut extract`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Unpack

from graphcut.analysis.inside import pointing_inside
from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.passes.declare import Declare
from graphcut.passes.extract import Extract
from graphcut.passes.pipeline import Pass
from graphcut.passes.sort import Sort


def extract(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    types: Mapping[str, str] | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Write the part of a model between named tensors; each list defaults to the model's own.

    A list holds names and patterns. `types` states types that cannot be inferred.
    """
    with (
        open_context(model, options, WriteOptions) as context,
        pointing_inside(context.reference, context.name),
    ):
        declare: list[Pass] = [Declare(types)] if types else []
        passes: list[Pass] = [Sort(), *declare, Extract(inputs, outputs)]
        return rewrite(context, passes, output, "extracted")
