"""`graphcut recompute`."""

from __future__ import annotations

from typing import Unpack, get_args

from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, check_effort, rewrite
from graphcut.errors import InputError
from graphcut.passes.recompute import Costs, Recompute
from graphcut.passes.sort import Sort
from graphcut.units import parse_size


def recompute(
    model: PathLike,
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
    if costs not in get_args(Costs):
        raise InputError("--costs is count or profile")
    size = None if budget is None else parse_size(budget)
    step = Recompute(size, forward_output, costs, options.get("pin", True), check_effort(effort))
    with open_context(model, options, WriteOptions) as context:
        return rewrite(context, [Sort(), step], output, "recomputed")
