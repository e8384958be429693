"""What a model is made of: its modules, and its cut points."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from graphcut.analysis.chain import node_weights, side_of
from graphcut.analysis.footprint import footprint
from graphcut.analysis.scopes import Scope, Scopes
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.plan.linearize import CUT_WIDTHS, handed_on, linearize, spans


@dataclass(frozen=True)
class Module:
    """A scope and all within it. A weight counts once in each module that reads it."""

    #: As `--tag` takes it.
    scope: str
    #: The scope that it lies in; empty at the top.
    parent: str
    nodes: int
    weight_bytes: int
    #: All that its nodes allocate, whether or not at the same time.
    activation_bytes: int
    unknown_sizes: int
    #: The part of `weight_bytes` that another module reads first. The rest adds up over modules.
    shared_bytes: int = 0

    @property
    def own_bytes(self) -> int:
        return self.weight_bytes - self.shared_bytes


@dataclass(frozen=True)
class CutPlace:
    #: The last node before the cut.
    after: str
    #: The values that cross, masks and shapes aside.
    tensors: list[str]
    bytes: int | None
    #: The share of the weights that lies before the cut.
    weights_before: float


def modules(model: Model, facts: Facts) -> list[Module]:
    """Return every scope, each before those within it."""
    index = model.index
    buffers = footprint(model, facts)
    problem = buffers.problem()
    sizes = [*buffers.known, *problem.size[index.dag.values :]]
    constant = model.constant_nodes()
    makes, weights = problem.makes, node_weights(model, constant)
    members: dict[Scope, list[int]] = {}
    scopes = Scopes(index.nodes).of
    for node in index.order:
        for depth in range(1, len(scopes[node]) + 1):
            members.setdefault(scopes[node][:depth], []).append(node)
    first_reader: dict[int, Scope] = {}
    for node in sorted(index.order, key=lambda node: (not scopes[node], constant[node])):
        for weight in weights[node]:
            first_reader.setdefault(weight, scopes[node])
    place = {scope: at for at, scope in enumerate(members)}
    found = []
    for scope in sorted(members, key=lambda s: [place[s[: n + 1]] for n in range(len(s))]):
        nodes = members[scope]
        held = {weight: size for node in nodes for weight, size in weights[node].items()}
        made = [sizes[buffer] for node in nodes for buffer in makes[node]]
        found.append(
            Module(
                ".".join(scope),
                ".".join(scope[:-1]),
                len(nodes),
                sum(held.values()),
                sum(filter(None, made)),
                made.count(None),
                sum(size for w, size in held.items() if first_reader[w][: len(scope)] != scope),
            )
        )
    return found


def cut_places(model: Model, facts: Facts, most: int = 3) -> list[CutPlace]:
    """Return the cheapest of the narrowest places near each even share of the weights."""
    index, constant = model.index, model.constant_nodes()
    dag, live = index.dag, index.dag.live()
    order = [node for node in index.order if not constant[node] and node in live]
    buffers, side = footprint(model, facts), side_of(model, order)
    crossing = handed_on(dag, order, buffers.size)
    weights, seen, own = node_weights(model, constant), set[int](), []
    for node in order:
        own.append(sum(size for weight, size in weights[node].items() if weight not in seen) + 1)
        seen.update(weights[node])
    so_far = [0, *itertools.accumulate(own)]
    chosen: dict[int, int] = {}
    for width in (*CUT_WIDTHS, dag.values):
        if chosen and width not in CUT_WIDTHS:  # a cut of any width is a last resort
            break
        places = linearize(dag, order, side, width)[1:-1]
        for share in set(range(1, most + 1)).difference(chosen):
            off = {place: abs(so_far[place] / so_far[-1] * (most + 1) - share) for place in places}
            if near := [place for place in places if off[place] <= 0.5]:
                chosen[share] = min(near, key=lambda place: (crossing[place], off[place]))
    found, lasting = [], spans(dag, order)
    for place in sorted(set(chosen.values())):
        values = [value for value, (first, last) in lasting.items() if first < place <= last]
        known = all(buffers.known[value] is not None for value in values)
        names = [index.names[value] for value in values if value not in side]
        found.append(
            CutPlace(
                index.label(order[place - 1]),
                names,
                crossing[place] if known else None,
                so_far[place] / so_far[-1],
            )
        )
    return found
