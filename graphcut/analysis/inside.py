"""Telling a user that what they look for lies inside a body or a function, and what to do."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from graphcut.errors import InputError, NoMatchError
from graphcut.ir import walk
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.selection import matching
from graphcut.units import count

#: A body with fewer nodes is not worth a remark, even if it is most of the model.
_BULKY = 8


@contextmanager
def pointing_inside(model: Model, file: str, whole: bool = False) -> Iterator[None]:
    """Add to an error about a missing match where the match lies.

    With `whole`, add to any error that most of the model is inside one node, if it is.
    """
    try:
        yield
    except NoMatchError as error:
        if advice := _advice(model, file, _matcher(error), "tensor" if error.tensor else "node"):
            what = (
                f"tensor '{error.tensor}'" if error.tensor else f"node that matches {error.pattern}"
            )
            raise InputError(f"the main graph has no {what}\n{advice}") from None
        raise
    except InputError as error:
        if whole and (advice := bulk_advice(model, file)):
            raise InputError(f"{str(error).splitlines()[0]}\n{advice}") from None
        raise


def bulk_advice(model: Model, file: str) -> str:
    """Return what to do if one node holds most of the model, or else nothing."""
    if not (model.index.bodies or model.callees):
        return ""
    sizes = [sum(found.values()) for found in _within(model, _nodes).values()]
    most = max(sizes, default=0)
    if most < _BULKY or 2 * most <= len(model.graph.node) + sum(sizes):
        return ""
    return _advice(model, file, _nodes, "")


def specialize_command(name: str, flags: list[str]) -> str:
    return shlex.join(["graphcut", "specialize", name, *flags])


def _nodes(graph: Index) -> int:
    return len(graph.nodes)


def _matcher(error: NoMatchError) -> Callable[[Index], int]:
    from graphcut.analysis.scopes import Scopes

    def tensors(graph: Index) -> int:
        own = graph.ids.keys() - graph.captured
        return error.tensor in own or len(matching(error.tensor, own))

    return tensors if error.tensor else lambda graph: len(Scopes(graph.nodes).select(error.pattern))


def _within(model: Model, matches: Callable[[Index], int]) -> dict[int, dict[str, int]]:
    """Count the matches within each node of the main graph, by the name of the body."""
    index, known = model.index, walk.functions(model.proto)
    in_function = {key: sum(map(matches, own.graphs())) for key, own in model.callees.items()}
    found = {}
    for number, node in enumerate(index.nodes):
        counts = {"": sum(map(in_function.__getitem__, walk.called([node], known)))}
        if bodies := index.bodies.get(number):
            names = (item.name for item in node.attribute for _ in walk.bodies([item]))
            counts = {
                name: sum(map(matches, body.graphs()))
                + sum(in_function[key] for key in walk.called(body.nodes, known))
                for name, body in zip(names, bodies, strict=True)
            }
        if any(counts.values()):
            found[number] = {name: amount for name, amount in counts.items() if amount}
    return found


def _advice(model: Model, file: str, matches: Callable[[Index], int], noun: str) -> str:
    if not (found := _within(model, matches)):
        return ""
    number = max(found, key=lambda node: sum(found[node].values()))
    node, amount = model.index.nodes[number], sum(found[number].values())
    is_call = number not in model.index.bodies
    what = (
        f"{count(amount, f'matching {noun}' if noun else 'node')} {'is' if amount == 1 else 'are'}"
    )
    holder = f"the function {node.op_type}, called by" if is_call else f"the {node.op_type}"
    where = f"{what} inside {holder} '{model.index.label(number)}'"
    if is_call:
        return f"{where}\ninline it first: {specialize_command(file, ['--flatten'])}"
    if not walk.is_op(node, "If"):
        return f"{where}, whose body cannot be cut; take that node as a whole"
    return "\n".join([where, *_branch_commands(model, file, number, found[number])])


def _branch_commands(
    model: Model, file: str, node: int, branches: Mapping[str, Any]
) -> Iterator[str]:
    from graphcut.analysis.selectors import selecting_flags

    names = (name.removesuffix("_branch") for name in sorted(branches))
    found = [f for name in names if (f := selecting_flags(model, node, name)) is not None]
    for flags, start in zip(found, ("pick a branch first", "or the other"), strict=False):
        yield f"{start}: {specialize_command(file, flags)}"
    if not found:
        yield "if sizes or inputs decide the branch, fix them with specialize's --dim or --value"
