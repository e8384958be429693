"""The order in which onnxruntime runs a model, its peak, and the best order that a search finds."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from graphcut.analysis.footprint import Footprint, footprint
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.pins import ScalarPin, SlicePin
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter, permuted
from graphcut.ir.values import UNKNOWN, ValueFacts
from graphcut.plan.dag import stable_order
from graphcut.plan.liveness import peak
from graphcut.plan.order.schedule import Schedule, schedule
from graphcut.plan.order.steer import DepthFirstOrder

_T = pb.TensorProto
#: The element types that onnxruntime's `Size` takes. Strings are left out, as CUDA claims such a
#: node and then cannot be given its input.
PINNABLE = frozenset(range(_T.FLOAT, _T.UINT64 + 1)) - {_T.STRING}
#: The element types that a device's `Slice` and `Flatten` are known to take.
_SLICEABLE = _T.FLOAT, _T.FLOAT16, _T.INT32
#: Returns the pin for a value, if it can have one.
PinRule = Callable[[str, ValueFacts], str | None]


def pinned_nodes(model: Model) -> list[int]:
    nodes = (model.index.dag.producer[model.index.ids[name]] for name in model.pins)
    return [node for node in nodes if node >= 0]


def pin_for(index: Index, node: int, facts: Mapping[str, ValueFacts], rule: PinRule) -> str | None:
    """Return an output of `node` that a pin can read."""
    names = (index.names[value] for value in index.dag.writes[node])
    return next(filter(None, (rule(name, facts.get(name, UNKNOWN)) for name in names)), None)


def pin_on(name: str, fact: ValueFacts) -> str | None:
    """The rule for the CPU and CUDA. The CPU has no `Size` of float16."""
    if fact.element == _T.FLOAT16 and fact.dims:
        return SlicePin(name)
    return str(name) if fact.element in PINNABLE else None


def slice_pin_on(on_host: Container[str], name: str, fact: ValueFacts) -> str | None:
    """The rule for a device with no `Size`, where each kind of pin copies the other side's values."""
    if name in on_host:
        return str(name) if fact.element in PINNABLE - {_T.FLOAT16} else None
    if fact.element not in _SLICEABLE or fact.dims is None:
        return None
    return SlicePin(name) if fact.dims else ScalarPin(name)


def no_pin(_name: str, _fact: ValueFacts) -> None:
    """The rule for a provider that has no pin."""


def default_order(model: Model) -> list[int]:
    """Return the order in which onnxruntime runs the graph as written."""
    return DepthFirstOrder(model.index.dag).order(pinned_nodes(model))


def in_default_order(model: Model) -> Model:
    """Return the graph as onnxruntime would run it if it fused nothing."""
    edit = Rewriter(permuted(model, default_order(model)))
    edit.set_control_edges([])
    return edit.finish(model.pins)


def valid_default_order(model: Model) -> list[int]:
    """Return the order nearest to that one which also obeys the control edges."""
    return stable_order(model.index.dag.preds, default_order(model))


def default_peak(model: Model, facts: Facts, order: Sequence[int] | None = None) -> int:
    """Return the estimated peak of `order`, or else of onnxruntime's."""
    order = default_order(model) if order is None else order
    return peak(footprint(model, facts).problem(), order)


def best_order(model: Model, buffers: Footprint, effort: float) -> Schedule:
    """Return the best schedule found for the graph as written."""
    best = schedule(buffers.problem(), [model.index.order, valid_default_order(model)], effort)
    # The search's own bound takes guessed sizes, and the order within bodies, as given.
    return (
        replace(best, bound=buffers.bound(best.order))
        if buffers.unknown or buffers.bodies
        else best
    )
