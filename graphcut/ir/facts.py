"""What is known of all values of a model, and how a rewritten model inherits it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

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
    #: Among inherited facts, those of values that are computed in another way now.
    rewritten: Set[str] = frozenset()

    def __getitem__(self, name: str) -> ValueFacts:
        return self.by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self.by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __len__(self) -> int:
        return len(self.by_name)

    def without(self, stale: Set[str], rewritten: Set[str]) -> Facts:
        """Return the facts that an edited model inherits."""
        kept = self.by_name
        if not stale.isdisjoint(kept):
            kept = {name: fact for name, fact in kept.items() if name not in stale}
        inner = {
            name: [facts and facts.without(stale, rewritten) for facts in bodies]
            for name, bodies in self.inner.items()
            if name not in stale
        }
        return replace(self, by_name=kept, inner=inner, rewritten=rewritten)

    def inside(self, node: pb.NodeProto) -> Sequence[Facts | None]:
        return self.inner.get(walk.first_output(node), ())


@dataclass(frozen=True, eq=False)
class FactStore:
    """The facts found so far for one model, by the inputs that they hold for."""

    #: The store of the model that this one was rewritten from.
    source: FactStore | None = None
    own: dict[Hashable, Facts] = field(default_factory=dict)
    #: The names whose facts in `source` do not hold here, and those whose facts need a check.
    stale: set[str] = field(default_factory=set)
    rewritten: set[str] = field(default_factory=set)

    def inherited(self, inputs: Hashable) -> Facts | None:
        stores = [self]
        while stores[-1].source and inputs not in stores[-1].source.own:
            stores.append(stores[-1].source)
        if not (source := stores[-1].source):
            return None
        stale = set[str]().union(*(store.stale for store in stores))
        rewritten = set[str]().union(*(store.rewritten for store in stores))
        return source.own[inputs].without(stale, rewritten)
