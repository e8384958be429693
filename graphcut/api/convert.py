"""`graphcut convert`."""

from __future__ import annotations

from typing import Unpack

from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.passes.pipeline import Pass
from graphcut.passes.sort import Sort


def convert(
    model: ModelSource,
    output: PathLike | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Write a model with another opset, without unwanted ops, or in a smaller type."""
    with open_context(model, options, WriteOptions) as context:
        passes: list[Pass] = [Sort()]
        return rewrite(context, passes, output, "converted")
