"""The ways in which `fit` trades time for memory, behind one interface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from graphcut.analysis.chunk.region import Region
from graphcut.analysis.chunk.style import Style
from graphcut.ir.hidden import can_hide, with_hidden_shapes
from graphcut.ir.model import Model
from graphcut.passes.memory.chunk.chunker import Chunker
from graphcut.passes.memory.clone import cloned
from graphcut.passes.memory.hide import WORTH_HIDING, hidden_if_lower, may_hide
from graphcut.passes.memory.recompute import Recompute
from graphcut.passes.memory.report import SlicedRegion
from graphcut.passes.memory.steer import Trial, steered, try_model
from graphcut.passes.pin import enforced
from graphcut.passes.pipeline import PassContext
from graphcut.passes.reports import TradeOff
from graphcut.plan.chunk.cover import Cover
from graphcut.plan.recompute.repeat import Plan

P = TypeVar("P")

#: A measured peak within this factor of the plan's leaves too little to search for an order.
_AS_PLANNED = 1.2
#: The count of operations knows nothing of caches and page faults, from which slices gain. So it
#: may predict this many times the added time that is allowed, and a measurement decides.
_CACHE_CREDIT = 1.75
#: Recomputing gains nothing of the kind, and needs a margin.
_RECOMPUTE_MARGIN = 0.9


@dataclass(frozen=True)
class Limits:
    """What the user allows."""

    order: bool
    hide: bool
    pin: bool
    style: Style
    effort: float


@dataclass(frozen=True)
class Candidate:
    trial: Trial
    used: tuple[str, ...] = ()
    #: The estimated share of run time that it adds.
    added_time: float = 0
    regions: Sequence[SlicedRegion] = ()
    copies: int = 0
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

    def write(self, proposal: Proposal[P]) -> Candidate | None:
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
        return Chunker(self._model, probe, limits.style, limits.order, limits.pin, limits.effort)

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

    def write(self, proposal: Proposal[ChunkPlan]) -> Candidate | None:
        plan = proposal.plan
        chunked = self._chunker.write(plan.cover, plan.limit, plan.share)
        unrolled = any(region.unrolled for region in chunked.regions)
        if not chunked.regions or not (trial := self._trial(chunked.model, chunked.peak, unrolled)):
            return None
        # The footprint of the result cannot size a sequence, so the plan's estimate stands.
        estimated = max(chunked.peak, trial.estimated if unrolled else 0)
        used = ("order", "chunk") if self._limits.order else ("chunk",)
        return Candidate(
            replace(trial, estimated=estimated), used, chunked.added_share, chunked.regions
        )

    def _trial(self, model: Model, planned: int, unrolled: bool) -> Trial | None:
        context, limits = self._context, self._limits
        if not limits.pin:
            return Trial(model, planned, None)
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
        hidden = steered(with_hidden_shapes(model), context, limits.effort / 2)[1]
        ran = bool(hidden.measured) == bool(trial.measured)
        return hidden if ran and hidden.peak < trial.peak * WORTH_HIDING else trial


class Recomputing:
    def __init__(self, model: Model, context: PassContext, limits: Limits) -> None:
        self._model, self._context = model, context
        self._pass = Recompute(pin=limits.pin, effort=limits.effort / 2, hide=limits.hide)

    @cached_property
    def _proposals(self) -> list[Proposal[Plan]]:
        front = self._pass.plans(self._model, self._context)[1]
        return [Proposal(TradeOff(p.peak, p.added_time / front.total_time), p) for p in front.plans]

    def curve(self) -> list[TradeOff]:
        return [proposal.estimate for proposal in self._proposals]

    def lowest(self, allowed: float) -> Proposal[Plan] | None:
        most = allowed * _RECOMPUTE_MARGIN
        quick = (p for p in reversed(self._proposals) if 0 < p.estimate.added_time <= most)
        return next(quick, None)

    def within(self, limit: float) -> Proposal[Plan] | None:
        fitting = (p for p in self._proposals if p.estimate.peak_bytes <= limit)
        return next((p for p in fitting if p.estimate.added_time or p.plan.unpooled), None)

    def copies(self, proposal: Proposal[Plan]) -> int:
        return len(proposal.plan.sequence) - len(self._model.graph.node)

    def plain(self, proposal: Proposal[Plan]) -> Model:
        """Return the plan as a model with no pins and no hidden shapes, to be chunked."""
        return cloned(self._model, proposal.plan.sequence)

    def write(self, proposal: Proposal[Plan]) -> Candidate | None:
        trial = self._pass.written(self._model, self._context, proposal.plan)[1]
        used = ("order", "recompute") if self.copies(proposal) else ("order",)
        return Candidate(trial, used, proposal.estimate.added_time, copies=self.copies(proposal))
