"""Finding the nodes at which two models part.

The reference runs a window of nodes at a time, and a value is kept only while something needs
it. Every value that both models name is compared, with the reference's values as its inputs.
`joints` gives the candidate's values the names of their twins first.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from graphcut import progress
from graphcut.analysis.infer import concrete_facts
from graphcut.check.compare import Difference
from graphcut.check.judge import Judge
from graphcut.check.precision import as_type, is_castable
from graphcut.check.randomness import random_nodes
from graphcut.check.segments import Segments
from graphcut.check.tolerance import Tolerance
from graphcut.errors import CheckError, InputError
from graphcut.inputs.reference import Subject
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts, element_of
from graphcut.ort.assignment import Assignment
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values, parse_type
from graphcut.ort.worker import RunError


@dataclass(frozen=True)
class Finding:
    """How one value of the candidate compares."""

    name: str
    difference: Difference
    #: The sample in which it differs most.
    sample: int = 0
    #: onnxruntime's message, if its nodes did not load or run.
    crash: str | None = None


class Bisection:
    def __init__(
        self,
        runtime: Runtime,
        models: tuple[Model, Model],
        providers: tuple[Provider, Provider],
        feeds: Sequence[Values],
        tolerance: Tolerance,
    ) -> None:
        self._runtime, self._providers, self._feeds = runtime, providers, feeds
        reference, candidate = models
        runtime.pair([reference], [candidate])
        self._facts, self._their_facts = (concrete_facts(model, feeds[0]) for model in models)
        ours, theirs = (
            [name for node in model.index.order for name in model.index.nodes[node].output if name]
            for model in models
        )
        #: The values that nodes of both models write, in the candidate's order.
        self.joints = dict.fromkeys(
            filter(self._comparable, filter(set(ours).__contains__, theirs))
        )
        if not self.joints:
            raise InputError("no tensor of one model has a twin in the other\npair two with --map")
        self.reference, self.candidate = (Segments(model, self.joints) for model in models)
        #: The type of each value of the reference, as far as it has run.
        self.types = {value.name: unshaped(value.type) for value in reference.feedable}
        self._judge = Judge(Subject(reference), [], tolerance)
        #: What each side's provider took and left, in the sessions so far.
        self.assignments = Assignment(), Assignment()
        #: The candidate's random nodes, if each side would draw its own numbers.
        self.unchecked = random_nodes(candidate) if providers[0] != providers[1] else []

    def _comparable(self, name: str) -> bool:
        one, other = self._facts[name].element, self._their_facts[name].element
        return not one or not other or one == other or is_castable(one, other)

    def run(self, wanted: Container[str], accumulate: bool) -> list[Finding]:
        """Compare the joints in `wanted`."""
        windows = self.reference.windows(self._facts, len(self._feeds))
        if drawn := set(self.unchecked):
            joints = (name for name in self.joints if name in wanted)
            wanted = {name for name in joints if drawn.isdisjoint(self.candidate.nodes([name]))}
        targets = self._targets(windows, wanted)
        while targets and not targets[-1]:
            del targets[-1], windows[-1]
        index = self.reference.index
        last_use: dict[str, int] = {}
        for number, (nodes, names) in enumerate(zip(windows, targets, strict=True)):
            read = [index.names[value] for node in nodes for value in index.dag.reads[node]]
            read += self.candidate.reads(self.candidate.nodes(names))
            read += self.reference.reads(self.reference.nodes(names))
            last_use |= dict.fromkeys([*read, *names], number)
        known = [dict(values) for values in self._feeds]
        own: list[Values] = [{} for _ in known]
        findings = []
        for number, (nodes, names) in enumerate(zip(windows, targets, strict=True)):
            progress.step("comparing nodes", number, len(windows))
            written = (name for node in nodes for name in index.nodes[node].output)
            if needed := [name for name in written if name in last_use]:
                try:
                    results = self._run(0, nodes, needed, known, isolate=False)
                except RunError as error:
                    raise CheckError(f"the reference does not run: {error}") from None
                known = [values | new for values, new in zip(known, results, strict=True)]
                del results
            findings += self._compare(names, known, own if accumulate else None)
            for values in (*known, *own):
                for name in [name for name in values if last_use.get(name, -1) <= number]:
                    del values[name]
        return findings

    def _targets(self, windows: list[list[int]], wanted: Container[str]) -> list[list[str]]:
        """Give each joint the first window by which the reference has all that it depends on."""
        window_of = {node: number for number, nodes in enumerate(windows) for node in nodes}
        index = self.candidate.index
        due = [0] * len(index.nodes)
        targets: list[list[str]] = [[] for _ in windows]
        for node in index.order:
            names = [name for name in index.nodes[node].output if name in self.joints]
            own = (window_of[self.reference.producer(name)] for name in names)
            due[node] = max([0, *own, *(due[source] for source in index.dag.sources[node])])
            targets[due[node]] += [name for name in names if name in wanted]
        return targets

    def _run(
        self, side: int, nodes: list[int], names: list[str], known: list[Values], isolate: bool
    ) -> list[Values]:
        segments = self.candidate if side else self.reference
        types = self.types | self.their_types(segments.reads(nodes)) if side else self.types
        if not self._providers[side].is_host:  # it may leave nodes of unknown shape to the CPU
            types = types | {
                n: _shaped(types[n], n, known) for n in segments.reads(nodes) if n in types
            }
        subgraph, meanings = segments.build(nodes, names, types, isolate)
        elements = {value.name: value.type.tensor_type.elem_type for value in subgraph.feedable}
        with self._runtime.open(subgraph, provider=self._providers[side]) as session:
            self.assignments[side].add(session.assignment or Assignment())
            if not side:
                self.types |= {name: parse_type(session.declared[name][0]) for name in names}
            return [
                session.run(
                    {
                        i: as_type(values[n], elements[i])
                        for i, n in meanings.items()
                        if n in values and i in elements
                    },
                    names,
                )
                for values in known
            ]

    def their_types(self, names: list[str]) -> dict[str, pb.TypeProto]:
        """Return the candidate's types, which may be of another width."""
        facts = ((name, self._their_facts.get(name, ValueFacts())) for name in names)
        return {name: ValueFacts(fact.element).type_proto() for name, fact in facts if fact.element}

    def _compare(
        self, names: list[str], known: list[Values], own: list[Values] | None
    ) -> list[Finding]:
        findings = []
        stack = [names] if names else []
        while stack:
            names = stack.pop()
            given = [a | b for a, b in zip(known, own, strict=True)] if own else known
            try:
                actual = self._run(1, self.candidate.nodes(names), names, given, isolate=not own)
            except RunError as error:
                if len(names) > 1:
                    stack += [names[len(names) // 2 :], names[: len(names) // 2]]
                else:
                    findings.append(Finding(names[0], Difference(False), crash=str(error)))
                continue
            found = [self._finding(name, known, actual) for name in names]
            if own:
                for values, new in zip(own, actual, strict=True):
                    values |= new
            elif unequal := [f.name for f in found if f.difference.where is not None]:
                # Cutting alone can change rounding, so judge by a reference cut in the same way.
                try:
                    again = self._run(
                        0, self.reference.nodes(unequal), unequal, known, isolate=True
                    )
                except RunError as error:
                    raise CheckError(f"the reference does not run: {error}") from None
                found = [
                    self._finding(f.name, again, actual) if f.name in again[0] else f for f in found
                ]
            findings += found
        return findings

    def _finding(self, name: str, expected: list[Values], actual: list[Values]) -> Finding:
        element, theirs = element_of(self.types[name]), self._their_facts[name].element
        pairs = zip(expected, actual, strict=True)
        found = [self._judge.inner(name, a[name], b[name], element, theirs) for a, b in pairs]
        worst = max(range(len(found)), key=lambda at: (not found[at].ok, found[at].norm_error))
        return Finding(name, reduce(Difference.merge, found), worst)


def _shaped(proto: pb.TypeProto, name: str, samples: list[Values]) -> pb.TypeProto:
    """Return a tensor's type with the sizes that it has in all samples."""
    values = [sample.get(name) for sample in samples]
    shapes = [value.shape for value in values if isinstance(value, np.ndarray)]
    if len(shapes) < len(samples) or len(set(map(len, shapes))) != 1:
        return proto
    dims = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
    return ValueFacts(proto.tensor_type.elem_type, dims).type_proto()


def unshaped(proto: pb.TypeProto) -> pb.TypeProto:
    return (
        ValueFacts(proto.tensor_type.elem_type).type_proto()
        if proto.HasField("tensor_type")
        else proto
    )
