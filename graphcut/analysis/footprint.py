"""The footprint model: the buffers that onnxruntime gives a graph's values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.values import UNKNOWN
from graphcut.plan.dag import reach
from graphcut.plan.liveness import Problem, build_problem, peak
from graphcut.plan.order.bound import lower_bound
from graphcut.plan.order.steer import DepthFirstOrder

#: A lower bound looks at this many of the fullest steps; more rarely raise it.
BOUND_STEPS = 8
#: The ops whose first input is about as large as their result, where either is a sequence.
_KEEP_BYTES = "ConcatFromSequence", "SequenceInsert", "SplitToSequence"


@dataclass(frozen=True)
class Footprint:
    """One graph's values, at the sizes of one set of inputs."""

    index: Index
    #: The bytes that each value takes in a run: 0 for inputs and weights, None if unknown.
    known: list[int | None]
    #: The same, with an unknown size taken to be that of the largest value that it came from.
    size: list[int]
    #: For a node, the value that its output is a view of, and the one that it may overwrite.
    aliases: dict[int, int]
    in_place: dict[int, int]
    #: The nodes that onnxruntime computes when it loads the model (constant folding).
    folded: Collection[int]
    #: For a node with bodies or a call, those that may run.
    bodies: dict[int, list[Footprint]]
    #: Whether it runs in the file's order, and not in onnxruntime's.
    in_file_order: bool = False
    #: The results that Loops gather over all trips, each with the value that it is joined into.
    collected: Mapping[int, int] = field(default_factory=dict)

    def following_file(self) -> Footprint:
        """Return the footprint for a runtime that follows the file's order, in bodies too."""
        bodies = {n: [body.following_file() for body in inner] for n, inner in self.bodies.items()}
        return replace(self, bodies=bodies, in_file_order=True)

    @property
    def unknown(self) -> int:
        """How many sizes are guesses, bodies included."""
        inner = (body.unknown for bodies in self.bodies.values() for body in bodies)
        return self.known.count(None) + sum(inner)

    def scratch(self) -> dict[int, int]:
        """Return what each node's fullest body needs beyond the node's own outputs."""
        return self._beyond_outputs(
            lambda bodies: max(body.default_peak() for body in bodies), self.collected
        )

    def _beyond_outputs(
        self, needs: Callable[[list[Footprint]], int], apart: Collection[int] = ()
    ) -> dict[int, int]:
        """The outputs in `apart` are held besides what a body needs, and not as part of it."""
        writes, size = self.index.dag.writes, self.size
        return {
            node: max(needs(bodies) - sum(size[v] for v in writes[node] if v not in apart), 0)
            for node, bodies in self.bodies.items()
        }

    def problem(self, released: Collection[int] = ()) -> Problem:
        dag = self.index.dag
        return build_problem(dag, self.size, self.aliases, self.in_place, released, self.scratch())

    def default_peak(self) -> int:
        index = self.index
        order = index.order if self.in_file_order else DepthFirstOrder(index.dag).order()
        return peak(self.problem(), order)

    def bound(self, order: Sequence[int]) -> int:
        """Return a peak that no order of the graph and its bodies beats. It rests on no guess."""
        least = self._beyond_outputs(lambda bodies: min(b.bound(b.index.order) for b in bodies))
        known = [size or 0 for size in self.known]
        problem = build_problem(self.index.dag, known, self.aliases, self.in_place, (), least)
        return lower_bound(problem, order, BOUND_STEPS)


def footprint(model: Model, facts: Facts, optimised: bool = False) -> Footprint:
    """Return the footprint of the main graph. In an `optimised` one, folding has been done."""
    return _footprint(model, model.index, facts, set() if optimised else folded_nodes(model))


def folded_nodes(model: Model) -> set[int]:
    """Return the nodes that follow from weights alone, dequantisation and what it feeds aside."""
    index = model.index
    constant = {node for node, fixed in enumerate(model.constant_nodes()) if fixed}
    kept = [node for node in constant if op_of(index.nodes[node]).quantisation == "dequantise"]
    return constant - reach(kept, index.dag.succs, constant.__contains__) if kept else constant


def _footprint(model: Model, index: Index, facts: Facts, folded: set[int]) -> Footprint:
    dag, names, by_name = index.dag, index.names, facts.by_name
    known: list[int | None] = [0] * dag.values
    aliases, in_place, bodies = {}, {}, {}
    for number, node in enumerate(index.nodes):
        op = op_of(node)
        if op.constant:
            folded.add(number)
        if number in folded or not dag.writes[number]:
            continue
        for value in dag.writes[number]:
            known[value] = by_name.get(names[value], UNKNOWN).size
        if op.view and dag.reads[number]:
            aliases[number] = dag.reads[number][0]
        elif op.in_place is not None and walk.has_input(node, op.in_place):
            in_place[number] = index.ids[node.input[op.in_place]]
        if facts.inner and (inner := model.inside(index, number, facts)):
            bodies[number] = [_footprint(model, *body, set()) for body in inner]
    collected = _size_sequences(index, known, aliases, bodies) if None in known else {}
    size = _guessed(index, facts, known)
    return Footprint(index, known, size, aliases, in_place, folded, bodies, collected=collected)


def _size_sequences(
    index: Index,
    known: list[int | None],
    aliases: dict[int, int],
    bodies: dict[int, list[Footprint]],
) -> dict[int, int]:
    """Fill in the sizes of the sequences that ConcatFromSequence joins; return those of Loops.

    Such a sequence is as large as the joined result. SequenceInsert shares its tensors.
    """
    dag, collected, joined = index.dag, {}, dict[int, int]()
    for number in reversed(index.order):
        node, writes = index.nodes[number], dag.writes[number]
        if walk.is_op(node, "SequenceEmpty") and writes:
            known[writes[0]] = 0
        elif walk.is_op(node, *_KEEP_BYTES) and writes and known[writes[0]] is not None:
            source = index.ids[node.input[0]]
            if known[source] is None:
                known[source], joined[source] = known[writes[0]], joined.get(writes[0], writes[0])
                maker = dag.producer[source]
                if maker in bodies and walk.is_op(index.nodes[maker], "Loop"):
                    collected[source] = joined[source]
                    _leave_to_loop(
                        bodies[maker], list(index.nodes[maker].output).index(node.input[0])
                    )
            if node.op_type == "SequenceInsert":
                aliases[number] = source
    return collected


def _leave_to_loop(bodies: list[Footprint], output: int) -> None:
    """Count nothing for a body's sequence, as the Loop's own result stands for it."""
    for body in bodies:
        for value in body.index.dag.outputs[output + 1 : output + 2]:  # after the condition
            if body.known[value] is None:
                body.known[value] = body.size[value] = 0


def _guessed(index: Index, facts: Facts, known: Sequence[int | None]) -> list[int]:
    dag, size = index.dag, [bytes_ or 0 for bytes_ in known]
    if None not in known:
        return size
    weights = set(walk.weight_names(index.owner))

    def source_size(value: int) -> int:
        name = index.names[value]
        is_input = dag.producer[value] < 0 and name not in weights
        return facts.get(name, UNKNOWN).size or 0 if is_input else size[value]

    for node in index.order:
        for value in dag.writes[node]:
            if known[value] is None:
                size[value] = max(map(source_size, dag.reads[node]), default=0) or 1
    return size


def buffer_pools(index: Index, facts: Facts, static: bool) -> dict[int, Hashable]:
    """Return the pool of each value whose buffer onnxruntime passes on to another of its shape.

    It needs to see that shapes are equal: in a `static` model always, or else from value_info.
    """
    declared = {value.name: value.type.tensor_type for value in index.owner.value_info}
    returned = set(index.dag.outputs)
    pools: dict[int, Hashable] = {}
    for value, name in enumerate(index.names):
        fact, tensor = facts.by_name.get(name, UNKNOWN), declared.get(name)
        shape: tuple[int | str, ...] | None = fact.shape if static else None
        if not static and tensor is not None and tensor.HasField("shape"):
            shape = tuple(dim.dim_param or dim.dim_value for dim in tensor.shape.dim)
        if shape is not None and all(shape) and value not in returned:
            pools[value] = shape, fact.size
    return pools
