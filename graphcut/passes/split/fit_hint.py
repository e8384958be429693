"""Whether `fit` would let a model be split within a budget that one of its nodes exceeds."""

from __future__ import annotations

from collections.abc import Iterable

from graphcut.analysis.chunk.style import Forms
from graphcut.ir.model import Model
from graphcut.measure.probe import Probe
from graphcut.passes.memory.chunk.chunker import Chunker
from graphcut.units import show_size

#: The estimate of a part leaves this share of the budget for what a session adds.
_HEADROOM = 0.1


def fit_hint(model: Model, probe: Probe, budget: int, command: str) -> str:
    """Return a line for the refusal if, by the estimate, each loop and node would then fit."""
    plans = Chunker(model, probe, Forms(), reorder=False, pin=False, effort=1).plans
    flow, dag = plans.flow, model.index.dag

    def given(nodes: Iterable[int]) -> int:
        """Return the bytes of the weights and inputs that a part with these nodes holds."""
        read = {value for node in nodes for value in dag.reads[node]}
        return sum(flow.bytes(v) for v in read if v in flow.constant or dag.producer[v] < 0)

    alone = max((given([node]) for node in flow.order), default=0)
    for cover in plans.front[1:]:
        looped = (given(span.region.members) for span, _ in cover.chosen if span.region)
        if cover.peak + max(alone, *looped, 0) <= budget * (1 - _HEADROOM):
            size = show_size(cover.peak).replace(" ", "").replace(",", "")
            return f"\nit should fit in slices; split the result of: {command} --budget {size}"
    return ""
