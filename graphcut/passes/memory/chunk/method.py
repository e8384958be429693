"""Chunking as a method of the memory search."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from graphcut.analysis.chunk.style import Slicing
from graphcut.ir.hidden import can_hide, with_hidden_shapes
from graphcut.ir.model import Model
from graphcut.passes.memory.chunk.chunker import Chunker
from graphcut.passes.memory.hide import WORTH_HIDING, hidden_if_lower, may_hide
from graphcut.passes.memory.methods import Limits, Proposal, Solution
from graphcut.passes.memory.report import TradeOff
from graphcut.passes.memory.steer import Measured, steered, try_model
from graphcut.passes.pin import enforced
from graphcut.passes.pipeline import PassContext
from graphcut.plan.chunk.cover import Cover

#: A measured peak within this factor of the plan's leaves too little to search for an order.
_AS_PLANNED = 1.2


@dataclass(frozen=True)
class ChunkPlan:
    cover: Cover[Slicing]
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
        cover = self._chunker.plans.lowest(allowed)
        return self._proposal(ChunkPlan(cover, cover.peak, allowed))

    def within(self, limit: float) -> Proposal[ChunkPlan] | None:
        plans = self._chunker.plans
        # It is asked only if the original does not fit, whatever the estimate of that says.
        cover = plans.within(limit if plans.flow.index.bodies else min(limit, plans.whole.peak - 1))
        return self._proposal(ChunkPlan(cover, limit, math.inf)) if cover else None

    def write(self, proposal: Proposal[ChunkPlan]) -> Solution | None:
        plan = proposal.plan
        chunked = self._chunker.write(plan.cover, plan.limit, plan.share)
        unrolled = any(region.unrolled for region in chunked.regions)
        # Unless it ran, the fused graph in a new If has no sizes, and so no estimate of its own.
        if len(chunked.model.index.bodies) > len(self._model.index.bodies):
            probe = self._context.probe
            unrolled = unrolled and bool(
                probe.may_measure and probe.provider and probe.provider.reports_memory
            )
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
        # Hiding shapes takes one session, and a search for an order many.
        unpooled = hidden_if_lower(trial, context) if limits.hide and trial.measured else trial
        if unpooled.peak <= planned * _AS_PLANNED:
            return unpooled
        if limits.order:
            trial = steered(model, context, limits.effort / 2)[1]
        if not limits.hide or trial.peak <= planned * _AS_PLANNED:
            return trial
        if not (unrolled and limits.order and may_hide(context) and can_hide(model)):
            return hidden_if_lower(trial, context)
        # Unrolled slices have equal shapes, so an order that suits the pools says little.
        if not context.probe.observe(hidden := with_hidden_shapes(model)):
            return trial  # onnx infers a wrong size for some ops, if their input's is unknown
        unpooled = steered(hidden, context, limits.effort / 2)[1]
        ran = bool(unpooled.measured) == bool(trial.measured)
        return unpooled if ran and unpooled.peak < trial.peak * WORTH_HIDING else trial
