"""Nodes with their tensors, as `inspect --nodes` lists them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphcut.analysis.chain import side_of
from graphcut.analysis.scopes import Scopes
from graphcut.errors import NoMatchError, nearest
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.selection import matching
from graphcut.ir.values import UNKNOWN, show_type
from graphcut.plan.linearize import linearize

#: A misspelling is compared with this many names, to stay quick.
_COMPARED = 5_000


@dataclass(frozen=True)
class ListedTensor:
    name: str
    #: The element type and the shape, as text.
    type: str
    bytes: int | None
    #: Whether it is a weight, or follows from weights alone.
    constant: bool


@dataclass(frozen=True)
class ListedNode:
    name: str
    op: str
    scope: str
    #: Those that its bodies read come last.
    inputs: list[ListedTensor]
    outputs: list[ListedTensor]
    #: Whether one tensor is all that later nodes need of those so far, masks and shapes aside.
    cut_point: bool


def list_nodes(model: Model, facts: Facts, patterns: Sequence[str]) -> list[ListedNode]:
    """Return the nodes that any pattern matches, in the order of the file."""
    index, scopes, constant = model.index, Scopes(model.index.nodes), model.constant_nodes()
    chosen = set[int]().union(*(_select(index, scopes, pattern) for pattern in patterns))
    weights, live = set(walk.weight_names(model.graph)), index.dag.live()
    order = [node for node in index.order if not constant[node] and node in live]
    places = linearize(index.dag, order, side_of(model, order), 1)[1:-1]
    cut_points = {order[place - 1] for place in places}

    def tensors(names: Iterable[str]) -> list[ListedTensor]:
        found = []
        for name in dict.fromkeys(filter(None, names)):
            fact, maker = facts.get(name, UNKNOWN), index.dag.producer[index.ids[name]]
            fixed = constant[maker] if maker >= 0 else name in weights
            found.append(ListedTensor(name, show_type(fact.type_proto()), fact.size, fixed))
        return found

    return [
        ListedNode(
            index.label(n),
            index.nodes[n].op_type,
            ".".join(scopes.of[n]),
            tensors([*index.nodes[n].input, *(index.names[v] for v in index.dag.reads[n])]),
            tensors(index.nodes[n].output),
            n in cut_points,
        )
        for n in index.order
        if n in chosen
    ]


def _select(index: Index, scopes: Scopes, pattern: str) -> set[int]:
    """Take a pattern of `--tag`, or a node's name; failing those, an op or a tensor's name."""
    labels = [index.label(node) for node in range(len(index.nodes))]
    named = {pattern, *matching(pattern, labels)}
    if found := scopes.select(pattern) | {n for n, label in enumerate(labels) if label in named}:
        return found
    if pattern and (found := scopes.select(f"op:{pattern}")):
        return found
    values = [index.ids[name] for name in matching(pattern, index.names)]
    dag = index.dag
    if found := {n for v in values for n in (dag.producer[v], *dag.readers[v]) if n >= 0}:
        return found
    hint = "" if ":" in pattern else nearest(pattern, labels[:_COMPARED], "nearest nodes")
    raise NoMatchError(
        f"no node matches '{pattern}'{hint or scopes.hint(pattern)}", pattern=pattern
    )
