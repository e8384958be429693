"""The ways in which `fit` trades time for memory, behind one interface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from graphcut.analysis.chunk.style import Forms
from graphcut.errors import InputError
from graphcut.ir import hidden
from graphcut.ir.model import Model
from graphcut.measure.process import ProcessCost
from graphcut.passes.memory.clone import cloned
from graphcut.passes.memory.devices import HOST, Device
from graphcut.passes.memory.recompute import Costs, ParetoFront, Recompute
from graphcut.passes.memory.report import MappedWeights, SlicedRegion, TradeOff
from graphcut.passes.memory.steer import Measured
from graphcut.passes.pipeline import PassContext
from graphcut.plan.recompute.repeat import Plan

P = TypeVar("P")
METHODS = ("order", "chunk", "recompute", "weights")
#: A search with more effort would run for months.
_MOST_EFFORT = 1e6
#: The share of the time allowed that a plan of recomputing may take, by its count of operations.
_RECOMPUTE_MARGIN = 0.9


@dataclass(frozen=True)
class Goal:
    """The quickest plan within the limits on memory or, with none, the lowest within `max_slowdown`."""

    #: For the peak of activations.
    budget: int | None = None
    #: With no limit at all, the time of one more forward sweep is allowed, by the estimate.
    max_slowdown: float | None = None
    #: For the private memory of a whole process.
    max_memory: int | None = None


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
    device: Device = HOST
    #: Whether weights are mapped only in the forms that change no kernel.
    packed_only: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.effort <= _MOST_EFFORT:
            raise InputError("--effort is a number above 0; 1 is the default")

    @property
    def order(self) -> bool:
        can_pin = self.device.pins and "Size" not in self.forms.forbidden
        return "order" in self.use and (can_pin or not self.pin)

    @property
    def hide(self) -> bool:
        """Whether shapes may be hidden, to turn off onnxruntime's buffer pools."""
        return self.pin and self.device.hides_shapes and not self.forms.forbidden & hidden.OPS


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
    weights: MappedWeights | None = None
    #: What another process may take beyond the one that is measured.
    varies_by: int = 0
    #: Its process, once that has been measured.
    cost: ProcessCost | None = None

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


class Recomputing:
    def __init__(self, model: Model, context: PassContext, limits: Limits) -> None:
        self._model, self._context = model, context
        effort = limits.effort / len(limits.use - {"order", "weights"})  # slicing takes its share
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
