"""Making control edges real: pins that hold onnxruntime to them."""

from __future__ import annotations

import itertools
from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.footprint import pin_for, pinned_nodes, valid_default_order
from graphcut.errors import some
from graphcut.ir.model import Model
from graphcut.passes.pipeline import Work
from graphcut.plan.dag import reach

#: How many nodes are searched for the end of a fusion.
_FUSION = 32


@dataclass(frozen=True)
class Pin:
    name: ClassVar[str] = "pin"
    #: False removes all pins, for runtimes that follow the file's order.
    enabled: bool = True

    def apply(self, work: Work) -> None:
        for piece in work.pieces:
            model = piece.model
            if not self.enabled:
                model.set_pins([])
                if model.control_edges or piece.after:
                    work.warn("without pins, onnxruntime will not obey the control edges")
            elif model.control_edges:
                enforce(model, work)


def enforce(model: Model, work: Work) -> None:
    """Pin the source of each control edge, and each unread node, which could outrank the pins."""
    index = model.index
    dag = index.dag
    sources = {before for before, _ in dag.control}
    pinned = {*pinned_nodes(model), *sources, *dag.leaves()}
    order = [node for node in valid_default_order(model) if node in pinned]
    facts = work.probe.typed([index.names[value] for node in order for value in dag.writes[node]])
    constant = model.constant_nodes(ordered_too=True)
    known = {dag.producer[index.ids[name]]: name for name in model.pins}
    tensors = {node: known.get(node) or pin_for(index, node, facts) for node in order}
    model.set_pins(name for name in tensors.values() if name)
    ran = make_loadable(model, work)
    place = {
        name: at for at, node in enumerate(ran.graph.node if ran else ()) for name in node.output
    }

    def obeyed(before: int, after: int) -> bool:
        if before in reach([after], dag.sources):
            return True
        if not tensors[before] or (constant[after] and not constant[before]):
            return False
        first, second = (_survivor(model, node, place) for node in (before, after))
        # onnxruntime's own order decides, where both nodes can be found in it.
        return constant[before] or not (first and second) or place[first] < place[second]

    edges = zip(dag.control, model.control_edges, strict=True)
    warn_unenforced(work, [names for edge, names in edges if not obeyed(*edge)])


def _survivor(model: Model, node: int, surviving: Container[str]) -> str | None:
    """Return a node's output or, if a fusion takes that in, the fusion's."""
    index = model.index
    queue = [node]
    for near in itertools.islice(queue, _FUSION):
        for value in index.dag.writes[near]:
            if index.names[value] in surviving:
                return index.names[value]
            queue += index.dag.readers[value]
    return None


def make_loadable(model: Model, work: Work) -> Model | None:
    """Move pins out of fusions if one of those overlooks its pin; return the optimised model."""
    seen = work.probe.observe(model)
    if not seen and (plain := work.probe.observe(Model(model.proto), "extended")):
        moved = (_survivor(model, node, plain.ran.index.ids) for node in pinned_nodes(model))
        model.set_pins(dict.fromkeys(filter(None, list(moved))))
        seen = work.probe.observe(model)
    return seen.ran if seen else None


def warn_unenforced(work: Work, edges: list[tuple[str, str]]) -> None:
    if edges:
        work.warn(
            f"pins cannot enforce the control edge {some(f'{a} -> {b}' for a, b in edges)}; "
            "it is stored, and onnxruntime may not obey it"
        )
