"""The measured timeline: what a session held at each node of the graph that it ran."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphcut.analysis.footprint import footprint
from graphcut.analysis.timeline import Tensor, Timeline, tensors_of
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.measure.fused import fused_facts, origins_of
from graphcut.measure.observed import Observation
from graphcut.measure.probe import Probe


def measure_in_turn(
    probe: Probe, models: Sequence[Model], facts: Facts
) -> tuple[int | None, Timeline | None]:
    """Run a model, or the parts of a split; return the highest peak and the timeline."""
    peaks, lines = [], []
    for model in models:
        if not (seen := probe.observe(model, run=True)):
            probe.warn("memory was not measured, as onnxruntime does not load the model")
        if not seen or not seen.measured:
            return None, None
        peaks.append(seen.measured.peak)
        lines.append(measured_timeline(model, seen, facts) if seen.in_use else None)
        probe = probe.after(seen.outputs)
    return max(peaks, default=None), _joined(list(filter(None, lines))) if all(lines) else None


def measured_timeline(model: Model, seen: Observation, facts: Facts) -> Timeline:
    """Nodes and tensors have their names in `model`, where they can be traced to it."""
    own, ran = model.index, seen.ran.index
    origins = origins_of(model, ran, facts)
    old_name = {
        name: old
        for node, names in zip(ran.nodes, origins, strict=True)
        for name, old in zip(node.output, names, strict=True)
        if old in own.ids
    }
    labels = []
    for number, node in enumerate(ran.nodes):
        maker = next(
            (own.dag.producer[own.ids[old_name[n]]] for n in node.output if n in old_name), -1
        )
        labels.append(own.label(maker) if maker >= 0 else ran.label(number))
    buffers = footprint(seen.ran, fused_facts(model, seen, origins, facts), optimised=True)
    buffers = replace(buffers, bodies={})  # what they need is an estimate

    def shown(name: str) -> str:
        old = old_name.get(name, name)
        return f"{old} (in another layout)" if old != name and old in ran.ids else old

    tensors = [
        replace(tensor, name=shown(tensor.name))
        for tensor in tensors_of(buffers, range(len(ran.nodes)))
        if tensor.bytes
    ]
    return Timeline(labels, list(seen.in_use), tensors, measured=True)


def _joined(lines: Sequence[Timeline]) -> Timeline:
    nodes: list[str] = []
    tensors: list[Tensor] = []
    for line in lines:
        start = len(nodes)
        tensors += [replace(t, first=t.first + start, last=t.last + start) for t in line.tensors]
        nodes += line.nodes
    tensors.sort(key=lambda tensor: -(tensor.bytes or 0))
    return Timeline(nodes, [size for line in lines for size in line.bytes], tensors, measured=True)
