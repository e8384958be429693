"""An estimate of a process's private memory, for planning and for where nothing is measured."""

from __future__ import annotations

import math
from dataclasses import replace

from graphcut.ir import mapped, walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.stored import is_external, stored, tensor_bytes
from graphcut.measure.probe import Probe
from graphcut.measure.process import ProcessMemory, process_cost
from graphcut.ort.machine import is_large
from graphcut.storage import prepacked
from graphcut.storage.write import file_bytes

#: What any session takes, and what it adds for each node.
_SESSION, _NODE = 6 << 20, 4 << 10
#: The arena serves the first run, and the memory pattern then takes its block as well.
_ARENA = 2.2
#: Even where the outputs make the peak, other values take this share of it.
_INNER_SHARE = 0.15


def session_bytes(model: Model) -> int:
    return _SESSION + _NODE * sum(1 for _ in walk.all_nodes(model.proto))


def output_bytes(model: Model, facts: Facts) -> int:
    return sum(facts[name].size or 0 for name in set(model.output_names))


def run_bytes(peak: float, outputs: int) -> int:
    """Return what runs with this peak add. Outputs are no part of the memory pattern."""
    return int(min(outputs, peak) + _ARENA * max(peak - outputs, peak * _INNER_SHARE))


def estimated_process(model: Model, peak: int, outputs: int) -> ProcessMemory:
    """Inline weights are held twice while loading. Of external ones, constant operands are copied."""
    tensors = [tensor for tensor, _ in walk.all_tensors(model.proto)]
    inline = sum(tensor_bytes(tensor) for tensor in tensors if not is_external(tensor))
    operands = {
        stored(weights[name]): weights[name]
        for graph, weights in mapped.scopes(model.proto)
        for node in graph.node
        for name in node.input
        if name in weights and is_external(weights[name]) and not op_of(node).lookup
    }
    constant = [tensor for tensor in operands.values() if not mapped.is_marked(tensor)]
    packing = max((tensor_bytes(t) for t in constant if prepacked.has_any(t)), default=0)
    copied = sum(tensor_bytes(tensor) for tensor in constant if not prepacked.has_any(tensor))
    held, run = session_bytes(model) + inline + copied, run_bytes(peak, outputs)
    loading = held + max(inline, packing)
    return ProcessMemory(max(loading, held + run), loading, held, run, measured=False)


def measured_or_estimated(probe: Probe, model: Model, peak: int) -> ProcessMemory:
    """Return what a model takes in a process with default options, with the size of its files."""
    estimate = estimated_process(model, peak, output_bytes(model, probe.sized(model)))
    tensors = (tensor for tensor, _ in walk.all_tensors(model.proto))
    cold = any(mapped.is_marked(tensor) or prepacked.has_any(tensor) for tensor in tensors)
    cost = (
        None
        if is_large(estimate.weights_bytes)
        else process_cost(probe, model, math.inf if cold else 0)
    )
    return replace(cost.memory if cost and cost.memory else estimate, file_bytes=file_bytes(model))
