"""What `--html` draws, beyond the figures of a result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from graphcut.analysis.survey import Module
from graphcut.analysis.timeline import Timeline
from graphcut.ir.values import ValueFacts
from graphcut.storage.manifest import Manifest


@dataclass(frozen=True)
class Flow:
    """What goes from one part to another: tensors or, if there are none, a control edge."""

    source: str
    target: str
    tensors: list[str]
    bytes: int | None


@dataclass(frozen=True)
class Pictures:
    timelines: dict[str, Timeline] = field(default_factory=dict)
    modules: list[Module] = field(default_factory=list)
    flows: list[Flow] = field(default_factory=list)
    #: The sizes that the figures are for, and those among them that the caller did not give.
    dims: dict[str, int] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)
    #: Those of the model that `modules` are of.
    nodes: int = 0
    weight_bytes: int = 0


def total_bytes(facts: Mapping[str, ValueFacts], names: Iterable[str]) -> int | None:
    sizes = [facts.get(name, ValueFacts()).size for name in names]
    return None if None in sizes else sum(size or 0 for size in sizes)


def flows_between(manifest: Manifest, facts: Mapping[str, ValueFacts]) -> list[Flow]:
    flows = []
    maker: dict[str, str] = {}
    for part in manifest.parts:
        taken: dict[str, list[str]] = {}
        for name in filter(maker.__contains__, part.inputs):
            taken.setdefault(maker[name], []).append(name)
        flows += [
            Flow(source, part.name, names, total_bytes(facts, names))
            for source, names in taken.items()
        ]
        flows += [Flow(source, part.name, [], 0) for source in part.after]
        maker |= dict.fromkeys(part.outputs, part.name)
    return flows
