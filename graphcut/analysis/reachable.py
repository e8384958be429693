"""The graphs of a model that may run, with what is known in each, and the branches decided."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphcut.analysis.control_flow import either
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.values import UNKNOWN, ValueFacts


@dataclass(frozen=True)
class Branch:
    """The branch that an If takes."""

    node: str
    #: `then` or `else`.
    branch: str
    #: Those of the branch, and of the bodies within it.
    nodes: int


@dataclass(frozen=True)
class Reached:
    """A graph, body or function. It has facts for each chain of calls that leads to it."""

    index: Index
    facts: list[Facts]
    #: The graph whose values it captures.
    outer: Reached | None

    def __getitem__(self, name: str) -> ValueFacts:
        """Return what holds of a value in every call."""
        return functools.reduce(either, (facts.get(name, UNKNOWN) for facts in self.facts))

    def branch(self, node: int) -> Index | None:
        """Return the branch that an If takes in every call, if there is one."""
        first, *others = (branch_taken(self.index, node, facts) for facts in self.facts)
        return first if all(other is first for other in others) else None


def branch_taken(graph: Index, number: int, facts: Facts) -> Index | None:
    """Return the only branch that an If may take, by its condition or by a traced run."""
    node, bodies = graph.nodes[number], graph.bodies.get(number, [])
    if not (walk.is_op(node, "If") and node.input and len(node.attribute) == len(bodies) == 2):
        return None
    if (condition := facts.get(node.input[0], UNKNOWN)).exact and condition.size == 1:
        then_first = node.attribute[0].name == "then_branch"
        return bodies[any(condition.content or ()) != then_first]
    possible = [b for b, f in zip(bodies, facts.inside(node), strict=False) if f is not None]
    return possible[0] if len(possible) == 1 else None


def branch_name(graph: Index, number: int, branch: Index) -> str:
    """Return `then` or `else`."""
    position = next(at for at, body in enumerate(graph.bodies[number]) if body is branch)
    return graph.nodes[number].attribute[position].name.removesuffix("_branch")


def reachable(model: Model, facts: Facts) -> list[Reached]:
    """Return the main graph and all that it may run, each graph before its bodies."""
    found = {id(model.index): Reached(model.index, [facts], None)}
    queue = [(model.index, facts)]
    unknown, unfollowed = Facts({}), set[int]()
    for graph, known in queue:
        for inner, given, is_body in _inner(model, graph, known):
            if given is None and id(inner) in unfollowed:
                continue
            if given is None:
                unfollowed.add(id(inner))
            outer = found[id(graph)] if is_body else None
            given = unknown if given is None else given
            found.setdefault(id(inner), Reached(inner, [], outer)).facts.append(given)
            queue.append((inner, given))
    return list(found.values())


def _inner(model: Model, graph: Index, facts: Facts) -> Iterator[tuple[Index, Facts | None, bool]]:
    for number in range(len(graph.nodes)) if model.callees else graph.bodies:
        node, bodies = graph.nodes[number], graph.bodies.get(number, [])
        inside: Sequence[Facts | None] = [*facts.inside(node), *[None] * (len(bodies) + 1)]
        if callee := model.callees.get(walk.callee(node)):
            yield callee, inside[0], False
            inside = [None] * len(bodies)
        taken = branch_taken(graph, number, facts) if bodies else None
        for body, known in zip(bodies, inside, strict=False):
            if taken is None or taken is body:
                yield body, known, True
