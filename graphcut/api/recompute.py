"""`graphcut recompute`."""

from __future__ import annotations

from typing import Unpack

from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions, one_of
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.passes.memory.fit import LowerMemory
from graphcut.passes.memory.recompute import Costs
from graphcut.passes.sort import Sort
from graphcut.units import parse_size


def recompute(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    budget: int | str | None = None,
    forward_output: str | None = None,
    costs: Costs = "count",
    effort: float = 1.0,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Compute some values twice, so that the peak of activations fits `budget`.

    Without a budget, take the lowest peak within about one more forward sweep.
    """
    one_of("--costs", costs, Costs)
    size = None if budget is None else parse_size(budget)
    with open_context(model, options, WriteOptions) as context:
        step = LowerMemory.recomputing(size, forward_output, costs, context.settings.pin, effort)
        return rewrite(context, [Sort(), step], output, "recomputed")
