"""A graph as chunking sees it: its data nodes in order, without constants and shape arithmetic."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache, cached_property

from graphcut.analysis.costs import operation_count
from graphcut.analysis.footprint import Footprint
from graphcut.analysis.tilings import tilings_of
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.ops import is_random, op_of
from graphcut.ir.ops.tiling import Tiling
from graphcut.ir.stored import packed_bytes
from graphcut.ir.values import UNKNOWN, ValueFacts
from graphcut.plan.dag import Dag
from graphcut.plan.liveness import build_problem, last_users, simulate


class Dataflow:
    """One graph or body. `proved` holds for all inputs, and `sized` for those planned for."""

    def __init__(
        self,
        buffers: Footprint,
        order: Sequence[int],
        proved: Facts,
        sized: Facts,
        opset: int,
        weights: Collection[str],
        device: str = "",
    ) -> None:
        """`weights` are the constant values that the graph holds or captures.

        `device` names the provider, unless it is the CPU's. Its kernels need none of the CPU's scratch.
        """
        self.device = device
        self.index = index = buffers.index
        self.proved, self.sized, self.opset = proved, sized, opset
        #: What is proved of a value, and its size as planned. The search asks for each many times.
        self.fact, self.shape = cache(self._fact), cache(self._shape)
        self.bytes, self.elements = cache(self._bytes), cache(self._elements)
        #: All nodes, in the order that is planned for.
        self.full_order = order
        self.constant = {index.ids[name] for name in weights if name in index.ids}
        #: For each result of shape arithmetic, the values whose shapes it follows from.
        self.roots: dict[int, frozenset[int]] = {}
        self.order = [node for node in order if self._is_data(node)]
        self.place = {node: at for at, node in enumerate(self.order)}
        reads: list[Sequence[int]] = [()] * len(index.nodes)
        #: For each value, the nodes that need its shape, with the operand that carries it.
        self.shape_readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        #: For each node, those that write the values whose shapes it needs.
        self.shape_sources: dict[int, set[int]] = defaultdict(set)
        for node in self.order:
            reads[node] = [v for v in index.dag.reads[node] if self.is_data(v)]
            for value in index.dag.reads[node]:
                for root in self.roots.get(value, ()):
                    self.shape_readers[root].append((node, value))
                    self.shape_sources[node].add(index.dag.producer[root])
        for value in index.dag.outputs:
            for root in self.roots.get(value, ()):
                self.shape_readers[root].append((-1, value))
        self.dag = Dag(
            reads, index.dag.writes, index.dag.values, index.dag.outputs, index.dag.control
        )
        self.returned = set(index.dag.outputs)
        aliases = {node: value for node, value in buffers.aliases.items() if value in reads[node]}
        #: For each view, the value whose buffer it shares.
        self.owners: dict[int, int] = {}
        for node in self.order:
            if (source := aliases.get(node)) is not None:
                self.owners[index.dag.writes[node][0]] = self.owners.get(source, source)
        size = [n if self.is_data(value) else 0 for value, n in enumerate(buffers.size)]
        scratch = {n: s for n in self.order if not device and (s := self._kernel_scratch(n))}
        #: Bodies do not count: each is planned as a graph of its own.
        self.problem = build_problem(self.dag, size, aliases, buffers.in_place, (), scratch)
        self.freed_by = last_users(self.problem, self.order)
        steps = list(simulate(self.problem, self.order, self.freed_by))
        #: The bytes in use while each data node runs, and at each place between two.
        self.during = [during for during, _ in steps]
        self.live = [0, *(after for _, after in steps)]
        self._tilings: dict[int, list[Tiling]] = {}

    def _is_data(self, number: int) -> bool:
        """Classify a node whose sources have been classified."""
        dag, node = self.index.dag, self.index.nodes[number]
        reads, writes = dag.reads[number], dag.writes[number]
        if number in dag.ordered or number in self.index.bodies or is_random(node):
            return True
        op, results = op_of(node), [self.fact(value) for value in writes]
        if self.constant.issuperset(reads) and (op.constant or op.tile or op.evaluates):
            self.constant.update(writes)
            return False
        if any(fact.content is None for fact in results) or not (
            op.reads_shape or not any(map(self.is_data, reads))
        ):
            return True
        sources = (frozenset([v]) if self.is_data(v) else self.roots.get(v, ()) for v in reads)
        roots = frozenset[int]().union(*sources)
        for value, fact in zip(writes, results, strict=True):
            self.roots[value] = frozenset() if fact.exact else roots
        return False

    def is_data(self, value: int) -> bool:
        return value not in self.constant and value not in self.roots

    def _fact(self, value: int) -> ValueFacts:
        return self.proved.get(self.index.names[value], UNKNOWN)

    def _shape(self, value: int) -> tuple[int, ...] | None:
        return self.sized.get(self.index.names[value], UNKNOWN).shape

    def _bytes(self, value: int) -> int:
        return self.sized.get(self.index.names[value], UNKNOWN).size or 0

    def _elements(self, value: int) -> int:
        return math.prod(self.shape(value) or ())

    def input(self, node: int, position: int) -> int:
        return self.index.ids[self.index.nodes[node].input[position]]

    def output(self, node: int, position: int) -> int:
        return self.index.ids[self.index.nodes[node].output[position]]

    def _kernel_scratch(self, number: int) -> int:
        node = self.index.nodes[number]
        if walk.is_op(node, "Conv") and len(self.shape(data := self.input(number, 0)) or ()) == 4:
            # It runs in a blocked layout, and its input is held twice while it is copied to that.
            return max(self.bytes(data) - self.bytes(self.output(number, 0)), 0)
        if (rule := op_of(node).scratch) is None:
            return 0
        shapes = [self.sized.get(name, UNKNOWN).shape or () for name in node.input]
        element = self.sized.get(walk.first_output(node), UNKNOWN).element
        return packed_bytes(element, rule(node, shapes)) or 0

    @cached_property
    def graph_inputs(self) -> list[int]:
        """The tensors that the graph is given or captures."""
        given = (v for v, writer in enumerate(self.dag.producer) if writer < 0)
        return [value for value in given if self.is_data(value) and self.fact(value).dims]

    @cached_property
    def time(self) -> dict[int, float]:
        return {node: operation_count(self.index.nodes[node], self.sized) for node in self.order}

    @cached_property
    def total_time(self) -> float:
        return sum(self.time.values()) or 1

    def tilings(self, node: int) -> list[Tiling]:
        if node not in self._tilings:
            free = node in self.place and node not in self.dag.ordered
            proto = self.index.nodes[node]
            found = tilings_of(proto, self.proved, self.opset, True, self.device) if free else []
            self._tilings[node] = [tiling for tiling in found if self._useful(node, tiling)]
        return self._tilings[node]

    def _useful(self, node: int, tiling: Tiling) -> bool:
        """Say whether the axis is long at the sizes planned for, and cuts no layer's weights."""
        inputs = {self.input(node, at): axis for at, axis in tiling.inputs.items()}
        outputs = {self.output(node, at): axis for at, axis in tiling.outputs.items()}
        if op_of(self.index.nodes[node]).cost and not self.constant.isdisjoint(inputs):
            return False
        if not inputs and tiling.target is None:
            return False
        if tiling.guarded:
            old, new = (self.shape(value) for value in (*inputs, *outputs))
            if (
                not old
                or not new
                or new[tiling.outputs[0]] != old[tiling.inputs[0]] * tiling.halo.up
            ):
                return False
        return all(
            (shape := self.shape(value)) and shape[axis] > 1 and self.fact(value).dims
            for value, axis in (*inputs.items(), *outputs.items())
        )
