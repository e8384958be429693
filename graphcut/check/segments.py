"""Stretches of a model that lie between named values, as models that can run."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from graphcut.analysis.footprint import footprint
from graphcut.ir.carve import Carver
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.plan.dag import ranks, reach
from graphcut.plan.order.schedule import schedule

#: A window ends at this many bytes of activations, over all samples, or this many nodes.
WINDOW_BYTES, _WINDOW_NODES = 128 << 20, 1000


class Segments:
    """`joints` are the values at which a segment starts, besides the model's inputs."""

    def __init__(self, model: Model, joints: Container[str]) -> None:
        self.model, self.index, self._carver = model, model.index, Carver(model)
        dag, names = model.index.dag, model.index.names
        self._rank = ranks(model.index.order)
        self._behind = [
            [dag.producer[v] for v in values if dag.producer[v] >= 0 and names[v] not in joints]
            for values in dag.reads
        ]
        self._joints = joints

    def producer(self, name: str) -> int:
        return self.index.dag.producer[self.index.ids[name]]

    def nodes(self, targets: Iterable[str]) -> list[int]:
        """Return the nodes that compute `targets` from joints."""
        return sorted(reach(map(self.producer, targets), self._behind), key=self._rank.__getitem__)

    def reads(self, nodes: Iterable[int]) -> list[str]:
        """Return the joints and inputs that `nodes` read."""
        dag, names = self.index.dag, self.index.names
        read = dict.fromkeys(value for node in nodes for value in dag.reads[node])
        return [
            names[value]
            for value in read
            if names[value] in self._joints
            or (dag.producer[value] < 0 and not self._carver.is_weight(names[value]))
        ]

    def windows(self, facts: Facts, samples: int) -> list[list[int]]:
        """Return all nodes in runs that fit in memory, in an order that keeps few values waiting."""
        dag = self.index.dag
        problem = footprint(self.model, facts).problem(range(dag.values))
        windows: list[list[int]] = [[]]
        filled = 0
        for node in schedule(problem, [self.index.order], effort=0.02).order:
            size = samples * sum(problem.size[value] for value in dag.writes[node])
            if windows[-1] and (filled + size > WINDOW_BYTES or len(windows[-1]) >= _WINDOW_NODES):
                windows.append([])
                filled = 0
            windows[-1].append(node)
            filled += size
        return windows

    def carved(self, nodes: Sequence[int]) -> Model:
        """Return `nodes` as a model to look at: it has no types and no outputs."""
        outside = (n for n in self._carver.needs(nodes) if not self._carver.is_weight(n))
        return self._carver.carve(nodes, (pb.ValueInfoProto(name=name) for name in outside), ())

    def build(
        self,
        nodes: list[int],
        targets: Collection[str],
        types: Mapping[str, pb.TypeProto],
        isolate: bool = False,
        inputs: Collection[str] | None = None,
    ) -> tuple[Model, dict[str, str]]:
        """Return the model of `nodes`, and the value that each of its inputs stands for.

        With `isolate`, even a joint that the nodes write themselves is read from an input.
        """
        written = {name for node in nodes for name in self.index.nodes[node].output}
        if inputs is None:
            outside = (n for n in self._carver.needs(nodes) if not self._carver.is_weight(n))
            inputs = self.reads(nodes) if isolate else list(outside)
        stand_ins = {n: f"graphcut.given.{n}" for n in inputs if n in written}
        subgraph = self._carver.carve(
            nodes,
            (pb.ValueInfoProto(name=stand_ins.get(n, n), type=types[n]) for n in inputs),
            (pb.ValueInfoProto(name=name) for name in targets),
        )
        edit = Rewriter(subgraph)
        edit.undeclare(subgraph.index.ids)  # a faulty node's shape should differ, not refuse
        for node in subgraph.index.nodes if stand_ins else ():
            edit.redirect(node, stand_ins)
        edit.set_control_edges([])
        subgraph = edit.finish(pins=())
        meanings = {value.name: value.name for value in subgraph.feedable}
        return subgraph, meanings | {stand_in: name for name, stand_in in stand_ins.items()}
