"""Removing dead nodes, and what only they used."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.contract import Contract
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.pins import is_body_pin
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.selection import Listed, select_tensors
from graphcut.ir.stored import weight_bytes
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.shown import ROWS, Report, Section
from graphcut.units import count, show_size


@dataclass
class Pruned(Report):
    """What went, by name."""

    key: ClassVar[str] = "pruned"

    nodes: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    weight_bytes: int = 0
    functions: list[str] = field(default_factory=list)
    value_info: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def sections(self) -> Iterator[Section]:
        lists = [
            (self.outputs, "output", ""),
            (self.nodes, "dead node", ""),
            (self.weights, "weight", f" ({show_size(self.weight_bytes)})"),
            (self.functions, "function", ""),
            (self.value_info, "value_info item", ""),
        ]
        lines = [
            f"removed {count(len(names), noun)}{size}: {some(names, ROWS)}"
            for names, noun, size in lists
            if names
        ]
        yield Section("What was removed", lines or ["nothing to prune"])


@dataclass(frozen=True)
class Prune:
    name: ClassVar[str] = "prune"
    #: The only outputs to keep; any tensor may be named.
    outputs: Listed | None = None

    def apply(self, model: Model, context: PassContext) -> Outcome[Pruned]:
        pruned, more = Pruned(), True
        if self.outputs is not None:
            kept = select_tensors(model.index, self.outputs, model.output_names)
            pruned.outputs = [n for n in dict.fromkeys(model.output_names) if n not in kept]
            model = _with_outputs(model, kept, context)
        while more:  # a body's dead nodes may have been the only readers of outer values
            model, more = _remove_dead(model, pruned)
        return Outcome(model, pruned, Contract(subgraph=self.outputs is not None))


def _with_outputs(model: Model, names: list[str], context: PassContext) -> Model:
    if not names:
        raise InputError("--outputs names no tensor")
    known = {value.name: value for value in model.graph.output}
    if inner := [name for name in names if name not in known]:
        known = context.probe.types.interface(model, (), inner)[1] | known
    edit = Rewriter(model)
    edit.set_outputs(known[name] for name in names)
    return edit.finish()


def _remove_dead(model: Model, pruned: Pruned) -> tuple[Model, bool]:
    """Return the model without what is dead now, and whether that may have left more."""
    edit = Rewriter(model)
    index = model.index
    known = walk.functions(model.proto)
    training = _training_names(model.proto)
    live = index.dag.live(index.ids[name] for name in training if name in index.ids)
    trainers = (g.node for t in model.proto.training_info for g in (t.initialization, t.algorithm))
    callers = [*(index.nodes[node] for node in live), *(n for nodes in trainers for n in nodes)]
    used = walk.called(callers, known)
    queue = [(index, live)]
    for function, graph in zip(model.proto.functions, model.function_indexes, strict=True):
        if walk.function_key(function) in used:
            queue.append((graph, graph.dag.live()))
    changed = nested = False
    for graph, alive in queue:
        queue += [
            (b, _live_in_body(b))
            for n, bodies in graph.bodies.items()
            if n in alive
            for b in bodies
        ]
        if _clear(edit, graph, alive, training if graph is index else (), pruned):
            changed, nested = True, nested or graph is not index
    unused = [key for key in known if key not in used]
    pruned.functions += [
        f"{domain}.{name}" + f":{overload}" * bool(overload) for domain, name, overload in unused
    ]
    if not changed and not unused:
        return model, False
    edit.remove_functions(set(unused))
    return edit.finish(), nested


def _live_in_body(body: Index) -> set[int]:
    """A pin lives as long as its tensor."""
    dag = body.dag
    live = dag.live()
    pins = (n for n, node in enumerate(body.nodes) if is_body_pin(node) and dag.reads[n])
    held = [value for n in pins if dag.producer[dag.reads[n][0]] in live for value in dag.writes[n]]
    return dag.live(held) if held else live


def _training_names(proto: pb.ModelProto) -> set[str]:
    """Return the names that the training graphs may take from the main one."""
    names: set[str] = set()
    for info in proto.training_info:
        names.update(name for node in walk.nested(info.algorithm.node) for name in node.input)
        for binding in (*info.initialization_binding, *info.update_binding):
            names.update((binding.key, binding.value))
    return names


def _clear(
    edit: Rewriter, graph: Index, live: set[int], keep: Collection[str], pruned: Pruned
) -> bool:
    """Remove one graph's dead nodes, weights and notes; return whether there were any."""
    owner, dag, names = graph.owner, graph.dag, graph.names
    dead = [node for node in range(len(dag)) if node not in live]
    pruned.nodes += map(graph.label, dead)
    gone = {names[value] for node in dead for value in dag.writes[node]}
    if isinstance(owner, pb.GraphProto):
        needed = {names[v] for node in live for v in dag.reads[node] if dag.producer[v] < 0}
        needed.update(keep, (value.name for value in (*owner.input, *owner.output)))
        idle = {name for name in walk.weight_names(owner) if name not in needed}
        notes = owner.quantization_annotation
        for note in notes:
            if note.tensor_name not in gone and note.tensor_name not in idle:
                idle.difference_update(entry.value for entry in note.quant_parameter_tensor_names)
        gone |= idle
        for name, weight in walk.weights(owner).items():
            if name in idle:
                pruned.weights.append(name)
                pruned.weight_bytes += weight_bytes(weight)
    if not gone and not dead:
        return False
    edit.remove_weights(gone, graph)
    pruned.value_info += [value.name for value in owner.value_info if value.name in gone]
    # Sorting now spares `Sort` a second copy. With bodies, it must first rename what they shadow.
    flat = graph is edit.source.index and not graph.bodies
    edit.arrange([node for node in graph.order if node in live] if flat else sorted(live), graph)
    return True
