"""The ways in which `fit` trades time for memory, behind one interface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from graphcut.analysis.chunk.region import Region
from graphcut.analysis.chunk.style import Forms
from graphcut.errors import InputError
from graphcut.ir import hidden
from graphcut.ir.hidden import can_hide, with_hidden_shapes
from graphcut.ir.model import Model
from graphcut.passes.memory.chunk.chunker import Chunker
from graphcut.passes.memory.clone import cloned
from graphcut.passes.memory.hide import WORTH_HIDING, hidden_if_lower, may_hide
from graphcut.passes.memory.recompute import Costs, ParetoFront, Recompute
from graphcut.passes.memory.report import SlicedRegion, TradeOff
from graphcut.passes.memory.steer import Measured, steered, try_model
from graphcut.passes.pin import enforced
from graphcut.passes.pipeline import PassContext
from graphcut.plan.chunk.cover import Cover
from graphcut.plan.recompute.repeat import Plan

P = TypeVar("P")
METHODS = ("order", "chunk", "recompute")
#: A search with more effort would run for months.
_MOST_EFFORT = 1e6
#: A measured peak within this factor of the plan's leaves too little to search for an order.
_AS_PLANNED = 1.2
#: The count of operations knows nothing of caches and page faults, from which slices gain. So it
#: may predict this many times the added time that is allowed, and a measurement decides.
_CACHE_CREDIT = 1.75
#: Recomputing gains nothing of the kind, and needs a margin.
_RECOMPUTE_MARGIN = 0.9


@dataclass(frozen=True)
class Goal:
    """The quickest plan within `budget` or, with none, the lowest within `max_slowdown`."""

    budget: int | None = None
    #: With neither, the time of one more forward sweep is allowed, by the estimate.
    max_slowdown: float | None = None


@dataclass(frozen=True)
class Limits:
    """What the user allows."""

    use: frozenset[str]
    #: False writes no pins, for runtimes that follow the file's order.
    pin: bool = True
    effort: float = 1.0
    forms: Forms = field(default_factory=Forms)
    #: For recomputing: the tensor that ends the forward sweep, and where times come from.
    forward_output: str | None = None
    costs: Costs = "count"

    def __post_init__(self) -> None:
        if not 0 < self.effort <= _MOST_EFFORT:
            raise InputError("--effort is a number above 0; 1 is the default")

    @property
    def order(self) -> bool:
        return "order" in self.use and not (self.pin and "Size" in self.forms.forbidden)

    @property
    def hide(self) -> bool:
        """Whether shapes may be hidden, to turn off onnxruntime's buffer pools."""
        return self.pin and not self.forms.forbidden & hidden.OPS


@dataclass(frozen=True)
class Solution:
    trial: Measured
    used: tuple[str, ...] = ()
    #: The estimated share of run time that it adds.
    added_time: float = 0
    regions: Sequence[SlicedRegion] = ()
    copies: int = 0
    #: The estimated peak without fusions, where the plan has one.
    as_written: int | None = None
    #: The measured ratio of run times, once there is one.
    slowdown: float | None = None

    @property
    def peak(self) -> int:
        return self.trial.peak


@dataclass(frozen=True)
class Proposal(Generic[P]):
    estimate: TradeOff
    plan: P


class Method(Protocol[P]):
    def curve(self) -> list[TradeOff]:
        """Return the estimates of its plans, the quickest first."""

    def lowest(self, allowed: float) -> Proposal[P] | None:
        """Return the plan with the lowest peak that should add at most `allowed` of the time."""

    def within(self, limit: float) -> Proposal[P] | None:
        """Return the quickest plan whose estimated peak is within `limit`."""

    def write(self, proposal: Proposal[P]) -> Solution | None:
        """Return the plan as a model, measured where possible; None if it does not load."""


@dataclass(frozen=True)
class ChunkPlan:
    cover: Cover[Region]
    #: The goal for bodies, and the share of their time that they may add to reach it.
    limit: float
    share: float


class Chunking:
    def __init__(self, model: Model, context: PassContext, limits: Limits) -> None:
        self._model, self._context, self._limits = model, context, limits

    @cached_property
    def _chunker(self) -> Chunker:
        limits, probe = self._limits, self._context.probe
        return Chunker(self._model, probe, limits.forms, limits.order, limits.pin, limits.effort)

    @property
    def cut_short(self) -> bool:
        return "_chunker" in vars(self) and self._chunker.plans.cut_short

    def curve(self) -> list[TradeOff]:
        plans = self._chunker.plans
        return [TradeOff(cover.peak, plans.added_share(cover)) for cover in plans.front]

    def _proposal(self, plan: ChunkPlan) -> Proposal[ChunkPlan] | None:
        plans = self._chunker.plans
        if not plan.cover.chosen and not plans.flow.index.bodies:
            return None
        return Proposal(TradeOff(plan.cover.peak, plans.added_share(plan.cover)), plan)

    def lowest(self, allowed: float) -> Proposal[ChunkPlan] | None:
        measured = self._limits.pin and self._context.probe.may_measure
        cover = self._chunker.plans.lowest(share := allowed * (_CACHE_CREDIT if measured else 1))
        return self._proposal(ChunkPlan(cover, cover.peak, share))

    def within(self, limit: float) -> Proposal[ChunkPlan] | None:
        plans = self._chunker.plans
        # It is asked only if the original does not fit, whatever the estimate of that says.
        cover = plans.within(limit if plans.flow.index.bodies else min(limit, plans.whole.peak - 1))
        return self._proposal(ChunkPlan(cover, limit, math.inf)) if cover else None

    def write(self, proposal: Proposal[ChunkPlan]) -> Solution | None:
        plan = proposal.plan
        chunked = self._chunker.write(plan.cover, plan.limit, plan.share)
        unrolled = any(region.unrolled for region in chunked.regions)
        if not chunked.regions or not (trial := self._trial(chunked.model, chunked.peak, unrolled)):
            return None
        # The footprint of the result cannot size a sequence, so the plan's estimate stands.
        estimated = max(chunked.peak, trial.estimated if unrolled else 0)
        used = ("order", "chunk") if self._limits.order else ("chunk",)
        return Solution(
            replace(trial, estimated=estimated), used, chunked.added_share, chunked.regions
        )

    def _trial(self, model: Model, planned: int, unrolled: bool) -> Measured | None:
        context, limits = self._context, self._limits
        if not limits.pin:
            return Measured(model, planned, None)
        if not (trial := try_model(enforced(model, context), context)):
            return None
        if trial.peak <= planned * _AS_PLANNED or not (trial.measured or unrolled):
            return trial
        if limits.order:
            trial = steered(model, context, limits.effort / 2)[1]
        if not limits.hide or trial.peak <= planned * _AS_PLANNED:
            return trial
        if not (unrolled and limits.order and may_hide(context) and can_hide(model)):
            return hidden_if_lower(trial, context)
        # Unrolled slices have equal shapes, so an order that suits the pools says little.
        unpooled = steered(with_hidden_shapes(model), context, limits.effort / 2)[1]
        ran = bool(unpooled.measured) == bool(trial.measured)
        return unpooled if ran and unpooled.peak < trial.peak * WORTH_HIDING else trial


class Recomputing:
    def __init__(self, model: Model, context: PassContext, limits: Limits) -> None:
        self._model, self._context = model, context
        effort = limits.effort / len(limits.use - {"order"})  # slicing takes its share
        self._pass = Recompute(limits.forward_output, limits.costs, limits.pin, effort, limits.hide)
        #: Whether the search tries an order alone by itself.
        self._ordered = limits.order

    @cached_property
    def front(self) -> ParetoFront:
        return self._pass.plans(self._model, self._context)

    @cached_property
    def _proposals(self) -> list[Proposal[Plan]]:
        front = self.front
        return [Proposal(TradeOff(p.peak, p.added_time / front.total_time), p) for p in front.plans]

    def curve(self) -> list[TradeOff]:
        return [proposal.estimate for proposal in self._proposals]

    @property
    def one_more_sweep(self) -> float:
        """The share of the time to allow, so that the forward sweep may run once more."""
        return self.front.allowed_time / self.front.total_time / _RECOMPUTE_MARGIN

    def lowest(self, allowed: float) -> Proposal[Plan] | None:
        most = allowed * _RECOMPUTE_MARGIN
        quick = (p for p in reversed(self._proposals) if 0 < p.estimate.added_time <= most)
        return next(quick, None)

    def within(self, limit: float) -> Proposal[Plan] | None:
        fitting = (p for p in self._proposals if p.estimate.peak_bytes <= limit)
        return next(
            (p for p in fitting if p.estimate.added_time or p.plan.unpooled or not self._ordered),
            None,
        )

    def copies(self, proposal: Proposal[Plan]) -> int:
        return len(proposal.plan.sequence) - len(self._model.graph.node)

    def plain(self, proposal: Proposal[Plan]) -> Model:
        """Return the plan as a model with no pins and no hidden shapes, to be chunked."""
        return cloned(self._model, proposal.plan.sequence)

    def write(self, proposal: Proposal[Plan]) -> Solution | None:
        trial = self._pass.written(self._model, self._context, proposal.plan)
        used = ("order", "recompute") if self.copies(proposal) else ("order",)
        added, peak = proposal.estimate.added_time, proposal.estimate.peak_bytes
        return Solution(trial, used, added, copies=self.copies(proposal), as_written=peak)
