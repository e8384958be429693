"""What keeps a peak from falling further."""

from __future__ import annotations

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.tilings import tilings_of
from graphcut.analysis.timeline import Tensor, Timeline
from graphcut.ir.builder import opset_of
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.measure.process import ProcessMemory
from graphcut.passes.memory.report import MemoryReport
from graphcut.passes.respell.respell import RESPELT
from graphcut.plan.dag import reach
from graphcut.units import count, show_size

#: A tensor, or the dead ones together, are in the way if they take this share of the peak.
_SHARE = 0.25


def largest_at_peak(source: Model, line: Timeline) -> Tensor | None:
    """Return the largest of the source's tensors that is whole at the peak."""
    alive = line.alive(line.bytes.index(line.peak)) if line.bytes else []
    return next(
        (t for t in alive if t.bytes and t.name.partition(".recompute")[0] in source.index.ids),
        None,
    )


def in_the_graph(source: Model, line: Timeline, device: str) -> str | None:
    """Name what no method can take from the peak: dead values, an output, or an op with no rule."""
    index, facts, dag = source.index, symbolic_facts(source), source.index.dag
    alive = line.alive(line.bytes.index(line.peak)) if line.bytes else []
    known = [(tensor, index.ids[tensor.name]) for tensor in alive if tensor.name in index.ids]
    unread = [t for t, value in known if not dag.readers[value] and value not in dag.outputs]
    if (dead := sum(tensor.bytes or 0 for tensor in unread)) > _SHARE * line.peak:
        return f"{count(len(unread), 'dead node')} hold {show_size(dead)}; prune removes them"
    if (
        returned := sum(t.bytes or 0 for t, v in known if v in dag.outputs)
    ) > 2 * _SHARE * line.peak:
        return f"the outputs themselves take {show_size(returned)}; specialize --slice keeps a part"
    for tensor, value in known:
        views = reach(dag.readers[value], dag.succs, lambda n: op_of(index.nodes[n]).view)
        for number in (
            dag.producer[value],
            *dag.readers[value],
            *(s for n in views if op_of(index.nodes[n]).view for s in dag.succs[n]),
        ):
            node = index.nodes[number]
            if (tensor.bytes or 0) < _SHARE * line.peak or number < 0 or op_of(node).reads_shape:
                continue
            whole = f"'{tensor.name}' ({show_size(tensor.bytes)}) stays whole"
            what, opset = f"the {node.op_type} '{index.label(number)}'", opset_of(source.proto)
            has_rule = tilings_of(node, facts, opset, True) or node.op_type in RESPELT
            if not has_rule:
                return f"{whole}, as there is no rule to slice {what}"
            if device and not tilings_of(node, facts, opset, True, device):
                return f"{whole}, as slices of {what} would not suit {device}"
    return None


def in_the_process(report: MemoryReport, process: ProcessMemory, unmapped: str | None) -> str:
    """Name the largest part of a process's memory, and what keeps that from falling."""
    held, run = process.weights_bytes, process.run_bytes
    if not report.weights and report.weight_bytes_after > max(run, held * _SHARE):
        why = unmapped or "no form in which they are mapped ran here"
        return f"the weights take {show_size(report.weight_bytes_after)}, and {why}"
    if process.loading_bytes > held + run and process.loading_bytes > held * (1 + _SHARE):
        return f"loading takes {show_size(process.loading_bytes)}, as it copies or packs weights"
    if run > held:
        return f"a run takes {show_size(run)}" + f"; {report.obstacle}" * bool(report.obstacle)
    if report.weights and report.weights.private_bytes > held * _SHARE:
        left = show_size(report.weights.private_bytes)
        why = " within --max-slowdown" * bool(report.max_slowdown)
        return f"the session holds {show_size(held)}, with {left} of weights that cannot be mapped{why}"
    return f"onnxruntime itself takes {show_size(held)} for this graph, and a run {show_size(run)}"
