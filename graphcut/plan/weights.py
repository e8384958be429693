"""Choosing for each weight how a session holds it, by the bytes saved against the time lost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

#: `view` maps a weight as it is. `store` keeps its packed form in the file, and maps that.
Mapping = Literal["view", "store"]

#: The sizes of pieces that are tried. Smaller ones would cost more in nodes than they save.
PIECES = (64 << 20, 16 << 20, 8 << 20, 4 << 20, 2 << 20, 1 << 20)
#: Storing all weights packed counts as this share of the time, as it doubles them in the file.
_FILE_COST = 0.02
#: What a view adds on a short input counts with this weight. Slices are short inputs too.
_SHORT_INPUTS = 0.1
#: The plans of one policy are thinned to about this many.
_MOST_PLANS = 100


@dataclass(frozen=True)
class Weight:
    """Sizes are in bytes, and times are shares of a run."""

    #: What a session holds of it if it is left alone. With 0, it is always mapped.
    private: int
    #: The size of its packed form, which loading makes once more; 0 if that cannot be stored.
    packed: int = 0
    #: What reading it unpacked adds; None if it cannot be read so.
    view_time: float | None = None
    #: What that adds on a short input, where it costs the most.
    short_time: float = 0
    #: What a run then holds of it while its reader runs.
    widened: int = 0
    #: The size of its reader's result, if it can be divided, and what joining that adds.
    joined: int | None = None
    join_time: float = 0
    #: Whether reading it packed makes a run copy that result, even if it is not divided.
    copies_result: bool = False


class Choice(NamedTuple):
    weight: int
    mapping: Mapping
    divided: bool


@dataclass(frozen=True)
class Plan:
    """Weights without a choice stay private."""

    private: int
    #: A divided weight has pieces of at most this size.
    piece: float = math.inf
    #: The largest packed form that loading makes, weight that a run widens, and result that it joins.
    loading: int = 0
    widened: int = 0
    joined: int = 0
    time: float = 0
    #: The part of `time` that is spent again in each slice of the activations.
    per_slice: float = 0
    #: `time`, and charges for the packed forms in the file and for short inputs.
    cost: float = 0
    _ranked: Sequence[Choice] = field(default=(), compare=False, repr=False)
    _taken: int = 0

    @property
    def choices(self) -> Sequence[Choice]:
        return self._ranked[: self._taken]


def plans(weights: Sequence[Weight], may_divide: bool = True) -> Iterator[Plan]:
    """Yield, for each way to treat large weights, plans that map more and more of them."""
    largest = max((max(weight.packed, weight.widened) for weight in weights), default=0)
    yield from _greedy(weights, math.inf, False)
    for piece in (piece for piece in PIECES if piece < largest):
        for divide in (False, True)[: 1 + may_divide]:
            yield from _greedy(weights, piece, divide)


def _greedy(weights: Sequence[Weight], piece: float, divide: bool) -> Iterator[Plan]:
    """Map first the weights that save the most for their cost, as for a fractional knapsack."""
    per_byte = _FILE_COST / (sum(weight.packed for weight in weights) or 1)
    steps = [
        found
        for number, weight in enumerate(weights)
        if (found := _step(number, weight, piece, divide, per_byte))
    ]
    # Costs are rounded, so that of weights which are alike the largest go first.
    steps.sort(
        key=lambda s: (
            float(f"{s[1].cost / s[1].private:.3g}") if s[1].private else -1,
            -s[1].private,
        )
    )
    ranked = [choice for choice, _ in steps]
    plan = Plan(sum(weight.private for weight in weights), piece, _ranked=ranked)
    grain, shown = plan.private / _MOST_PLANS, math.inf
    for _, step in steps:
        if step.private and (plan.private <= shown - grain or step.private > grain):
            shown = plan.private
            yield plan
        plan = replace(
            plan,
            private=plan.private - step.private,
            loading=max(plan.loading, step.loading),
            widened=max(plan.widened, step.widened),
            joined=max(plan.joined, step.joined),
            time=plan.time + step.time,
            per_slice=plan.per_slice + step.per_slice,
            cost=plan.cost + step.cost,
            _taken=plan._taken + 1,
        )
    yield plan


def _step(
    number: int, weight: Weight, piece: float, divide: bool, per_byte: float
) -> tuple[Choice, Plan] | None:
    """Return the cheapest way to map one weight, and its figures; `private` is what it saves."""
    can_divide = divide and weight.joined is not None
    options: list[tuple[Choice, Plan]] = []

    def add(mapping: Mapping, held: int, time: float, charge: float) -> None:
        divided = can_divide and held > piece
        held, time = (int(piece), time + weight.join_time) if divided else (held, time)
        loading, widened = (held, 0) if mapping == "store" else (0, held)
        joined = (weight.joined or 0) * (divided or (mapping == "store" and weight.copies_result))
        per_slice = (weight.view_time or 0) * bool(mapping == "view" and (weight.packed or held))
        figures = Plan(
            weight.private, piece, loading, widened, joined, time, per_slice, time + charge
        )
        options.append((Choice(number, mapping, divided), figures))

    if weight.packed:
        add("store", weight.packed, 0, weight.packed * per_byte)
    if weight.view_time is not None:
        add("view", weight.widened, weight.view_time, weight.short_time * _SHORT_INPUTS)
    return min(options, key=lambda o: (o[1].loading > piece, o[1].cost), default=None)
