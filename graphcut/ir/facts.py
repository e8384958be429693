"""What is known of all values of a model, and how a rewritten model inherits it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts


@dataclass(frozen=True, eq=False)
class Facts(Mapping[str, ValueFacts]):
    """The types and shapes in one graph, body or call, for one set of inputs or for all."""

    by_name: Mapping[str, ValueFacts]
    #: By a node's first output: the facts in each of its bodies, or in the function that it calls.
    #: None stands for a branch that these inputs do not take.
    inner: Mapping[str, Sequence[Facts | None]] = field(default_factory=dict)
    #: Whether inference found shapes that cannot go together.
    conflict: bool = False
    #: Whether a run has been asked about all that is still unknown.
    traced: bool = False

    def __getitem__(self, name: str) -> ValueFacts:
        return self.by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self.by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __len__(self) -> int:
        return len(self.by_name)

    def inside(self, node: pb.NodeProto) -> Sequence[Facts | None]:
        return self.inner.get(walk.first_output(node), ())


@dataclass(frozen=True, eq=False)
class FactStore:
    """The facts found so far for one model, by the inputs that they hold for."""

    #: The store of the model that this one was rewritten from. A name that both models have
    #: stands for the same value, so only new names need inference.
    source: FactStore | None = None
    own: dict[Hashable, Facts] = field(default_factory=dict)

    def inherited(self, inputs: Hashable) -> Facts | None:
        store = self.source
        while store and inputs not in store.own:
            store = store.source
        return store.own[inputs] if store else None
