"""`graphcut topo`."""

from __future__ import annotations

from typing import Unpack

from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.passes.pipeline import Pass
from graphcut.passes.prune import Prune
from graphcut.passes.sort import Sort


def topo(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    mem_efficient: bool = False,
    prune: bool = False,
    effort: float = 1.0,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Sort a model's nodes: stably, or with `mem_efficient` for a low peak of memory."""
    with open_context(model, options, WriteOptions) as context:
        passes: list[Pass] = [Prune(), Sort()] if prune else [Sort()]
        if mem_efficient:
            from graphcut.passes.memory.fit import LowerMemory

            passes.append(LowerMemory.ordering(context.settings.pin, effort))
        return rewrite(context, passes, output, "topo")
