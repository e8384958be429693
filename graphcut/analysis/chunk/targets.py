"""Shape operands for slices: what a Reshape, Expand or Resize gets in place of the whole's shape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphcut.analysis.chunk.axes import Label, Member, Sliced
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.terms import Source, Term, express
from graphcut.ir import dims as d
from graphcut.ir import walk
from graphcut.ir.dims import Dim


@dataclass(frozen=True)
class Target:
    """The operand that gives a slice's shape, in place of the one that gave the whole's."""

    #: A term for each axis. None stands for the window's length.
    terms: Sequence[Term | None]
    #: That length is taken from this member's output or, failing that, from the whole `length`.
    like: Sliced | None = None
    length: Term | None = None
    #: It is right only for inputs whose lengths differ from the planned ones by whole units.
    phased: bool = False

    @property
    def shape_reads(self) -> list[int]:
        """The members' outputs that it takes a size from."""
        sources = (source for term in filter(None, self.terms) for source in term.sources)
        return [source.value for source in sources if source.windowed]


class KnownSizes:
    """The sizes that a region can look up."""

    def __init__(
        self, flow: Dataflow, made: Mapping[int, Sliced], inputs: Sequence[Sliced]
    ) -> None:
        """`inputs` are those that exist before the region starts."""
        self._flow, self.made, self._inputs = flow, made, [value for value, _ in inputs]
        self.sliced = [*inputs, *made.values()]

    def of(self, value: int, label: Label | None = None) -> Iterator[tuple[Dim, Source]]:
        """Yield the sizes of a whole value or, with `label`, those that its window shares."""
        for axis, dim in enumerate(self._flow.fact(value).dims or ()):
            if label is None or axis != label.axis:
                yield dim, Source(value, axis, label is not None)

    def outside(self, values: Iterable[int], before: int) -> Iterator[tuple[Dim, Source]]:
        """Yield the sizes of the whole ones of `values` and the inputs that precede a node."""
        flow = self._flow
        for value in (*values, *self._inputs, *flow.graph_inputs):
            earlier = flow.place.get(flow.dag.producer[value], -1) < flow.place[before]
            if value not in self.made and earlier:
                yield from self.of(value)

    def whole_shape(self, value: int) -> list[Term] | None:
        dims, writer = self._flow.fact(value).dims or (), self._flow.dag.producer[value]
        terms = [express(dim, self.outside((), writer)) for dim in dims]
        return None if None in terms else list(filter(None, terms))


def target_of(flow: Dataflow, node: int, own: Member, sizes: KnownSizes) -> Target | None:
    proto, (result, label) = flow.index.nodes[node], own.outputs[0]
    assert own.tiling.target is not None
    roots = sorted(flow.roots.get(flow.input(node, own.tiling.target), ()))
    data = own.inputs.get(0)
    old = (flow.fact(flow.input(node, 0)).dims or ()) if own.tiling.target else ()
    new = flow.fact(result).dims or ()
    reshapes, expands = walk.is_op(proto, "Reshape"), walk.is_op(proto, "Expand")

    def known() -> Iterator[tuple[Dim, Source]]:
        for tensor in filter(None, (data, *map(sizes.made.get, roots))):
            yield from sizes.of(*tensor)
        yield from sizes.outside(roots, node)

    terms: list[Term | None] = []
    for axis, dim in enumerate(new):
        source = axis + len(old) - len(new) if expands else axis
        same = 0 <= source < len(old) and old[source] == dim
        was_sliced = data is not None and data[1].axis == source
        if axis == label.axis and data is None:
            terms.append(None)
        elif axis == label.axis and reshapes:
            terms.append(Term(0) if same and was_sliced else _reshaped_length(flow, node, own))
        elif axis == label.axis and not expands:
            terms.append(Term(own.tiling.halo.up, (Source(flow.input(node, 0), axis, True),)))
        elif expands and same:
            terms.append(Term(1))
        elif reshapes and same and not was_sliced and not isinstance(dim, int):
            terms.append(Term(0))
        elif dim != 0 and (term := express(dim, known())):
            terms.append(term)
        else:
            return None
    if own.tiling.guarded:
        # The scale holds at the planned size, and stays if both lengths move with the inputs.
        moves = any(
            other.pitch == label.pitch
            and not other.folded
            and (flow.fact(value).dims or ())[other.axis] == new[label.axis]
            for value, other in sizes.sliced
            if flow.place.get(flow.dag.producer[value], -1) < flow.place[node]
        )
        if not moves and (length := express(new[label.axis], sizes.outside(roots, node))):
            return Target(terms, length=length, phased=True)
        return Target(terms, phased=True) if moves else None
    if data:
        return Target(terms)
    for value, other in filter(None, map(sizes.made.get, roots)):
        as_long = (flow.fact(value).dims or ())[other.axis] == new[label.axis]
        if as_long and other == label._replace(axis=other.axis):
            return Target(terms, like=(value, other))
    whole = express(new[label.axis], sizes.outside(roots, node))
    return whole and Target(terms, length=whole)


def _reshaped_length(flow: Dataflow, node: int, own: Member) -> Term:
    """Return a Reshape's size along the sliced axis. -1 needs no node, but fails on empty tensors."""
    (source, old), (result, new) = own.inputs[0], own.outputs[0]
    others = [dim for axis, dim in enumerate(flow.fact(result).dims or ()) if axis != new.axis]
    given = flow.fact(flow.input(node, 1)).content or ()
    if all(d.at_least(dim, 1) for dim in others) or given[new.axis : new.axis + 1] == (-1,):
        return Term(-1)
    window, halo = (Source(source, old.axis, True),), own.tiling.halo
    if isinstance(times := d.quotient([new.outer, new.inner], [old.outer, old.inner]), int):
        return Term(times * halo.up, window, halo.stride)
    over = d.quotient([old.outer, old.inner], [new.outer, new.inner])
    return Term(1, window, over) if isinstance(over, int) else Term(-1)
