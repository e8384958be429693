"""A model as it runs on the planning inputs: with its weighty Ifs replaced by their branches."""

from __future__ import annotations

from dataclasses import dataclass

from graphcut.analysis.footprint import footprint
from graphcut.analysis.reachable import branch_name, branch_taken
from graphcut.ir.inline import inlined
from graphcut.ir.model import Model
from graphcut.measure.probe import Probe

#: A branch is opened if it has this share of the nodes that run, or takes that of the peak.
_SHARE = 0.25


@dataclass(frozen=True)
class Opened:
    #: The model before the If was opened, and the If's number in it.
    model: Model
    node: int
    branch: str
    nodes: int


def opened(model: Model, probe: Probe) -> tuple[Model, list[Opened]]:
    """Return a model for figures only: it is right just for the probe's inputs."""
    found: list[Opened] = []
    while model.index.bodies:
        index, facts = model.index, probe.sized(model)
        taken = {n: b for n in index.bodies if (b := branch_taken(index, n, facts))}
        if not taken:
            break
        buffers = footprint(model, facts)
        sizes = {node: sum(len(g.nodes) for g in body.graphs()) for node, body in taken.items()}
        most_nodes, most_bytes = len(index.nodes) + sum(sizes.values()), buffers.default_peak()
        scratch = buffers.scratch()
        weighty = [
            node
            for node in taken
            if sizes[node] > _SHARE * most_nodes or scratch.get(node, 0) > _SHARE * most_bytes
        ]
        if not weighty:
            break
        found += [Opened(model, n, branch_name(index, n, taken[n]), sizes[n]) for n in weighty]
        model = inlined(model, {(id(index), node): taken[node] for node in weighty})
    return model, found
