"""`graphcut prune`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from graphcut.analysis.inside import pointing_inside
from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.passes.prune import Prune
from graphcut.passes.sort import Sort


def prune(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    outputs: str | Sequence[str] | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Remove dead nodes and what only they used. With `outputs`, keep only those."""
    with (
        open_context(model, options, WriteOptions) as context,
        pointing_inside(context.reference, context.name),
    ):
        passes = Prune(outputs), Sort()
        return rewrite(context, passes, output, "pruned")
