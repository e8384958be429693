"""Keeping QDQ groups whole: the DequantizeLinear nodes before an op, and the QuantizeLinear after.

A provider fuses a group only if one part holds all of it, so a cut belongs between Q and DQ,
where the tensor is also smallest.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.plan.dag import Dag
from graphcut.plan.partition.labels import COPIED


class QdqGroups:
    """The groups of a sorted model. Nodes that are `copied` or `fixed` do not follow an op."""

    def __init__(self, model: Model, copied: Sequence[bool], fixed: Container[int] = ()) -> None:
        self._index = index = model.index
        dag = index.dag
        movable = [not (copied[n] or n in fixed or n in dag.ordered) for n in range(len(dag))]
        roles = [
            op_of(node).quantisation if movable[number] else None
            for number, node in enumerate(index.nodes)
        ]
        self._dequantisers = {n for n, role in enumerate(roles) if role == "dequantise"}
        #: The DQ nodes that only serve their readers, and so need no place of their own.
        self.floating = {
            node
            for node in self._dequantisers
            if dag.succs[node] and set(dag.writes[node]).isdisjoint(dag.outputs)
        }
        #: For each node of a group but its op, the node that it stays with.
        self.leader: dict[int, int] = {}
        for node, role in enumerate(roles):
            if role and (source := self._source(node)) >= 0 and not copied[source]:
                self.leader[node] = source
                if role == "quantise" and movable[source] and self._is_fused_activation(source):
                    self.leader[source] = self._source(source)
        # The Q of a model's input has no op before it, and goes with the first one after it.
        for node in reversed(range(len(dag))):
            if roles[node] and node not in self.leader and dag.succs[node]:
                reader = dag.succs[node][0]
                while roles[reader] and dag.succs[reader]:
                    reader = dag.succs[reader][0]
                if not roles[reader]:
                    self.leader[node] = reader

    def _source(self, node: int) -> int:
        dag = self._index.dag
        return dag.producer[dag.reads[node][0]] if dag.reads[node] else -1

    def _is_fused_activation(self, node: int) -> bool:
        """Whether this is the Relu or Clip that a quantiser left between an op and its Q."""
        index, op = self._index, self._source(node)
        return (
            walk.is_op(index.nodes[node], "Relu", "Clip")
            and op >= 0
            and op not in self._dequantisers
            and len(index.dag.succs[op]) == 1
            and not self._dequantisers.isdisjoint(index.dag.sources[op])
        )

    def follow(self, why: Mapping[int, str]) -> dict[int, str]:
        """Return `why` each node is on the host, with the rest of those nodes' groups."""
        found = dict(why)
        for node in sorted(self.leader, key=lambda node: (self.leader[node] < node, node)):
            if (leader := self.leader[node]) in found:
                found.setdefault(node, f"it is in the QDQ group of {self._index.label(leader)}")
        return found

    def bypassed(self) -> Dag:
        """Return the graph to plan on, in which the readers of a DQ read its quantised input."""
        dag = self._index.dag
        instead: dict[int, Sequence[int]] = {}
        reads = []
        for node, values in enumerate(dag.reads):
            read = tuple(dict.fromkeys(v for value in values for v in instead.get(value, [value])))
            if node in self._dequantisers:
                instead |= dict.fromkeys(dag.writes[node], read)
            reads.append(() if node in self.floating else read)
        return replace(dag, reads=reads)

    def regroup(self, part_of: Sequence[int]) -> list[int]:
        """Move each Q to the part of its op, and each DQ to the parts of its readers.

        A DQ with readers in several parts becomes COPIED.
        """
        dag, parts = self._index.dag, list(part_of)
        for node, leader in sorted(self.leader.items()):
            if leader < node and node not in self._dequantisers and self._may_join(node, parts):
                parts[node] = parts[leader]
        for node in sorted(self._dequantisers, reverse=True):
            readers = {parts[reader] for reader in dag.succs[node]}
            if node not in self.floating:
                readers.add(parts[node])
            parts[node] = min(readers) if len(readers) == 1 else COPIED
        return parts

    def _may_join(self, node: int, parts: Sequence[int]) -> bool:
        """Whether a Q has all its inputs by its op's part. A scale may be computed later."""
        leader, sources = self.leader[node], self._index.dag.sources[node]
        is_quantiser = op_of(self._index.nodes[node]).quantisation == "quantise"
        return is_quantiser and all(parts[source] <= parts[leader] for source in sources)
