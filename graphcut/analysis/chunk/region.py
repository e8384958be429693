"""A region: the members of a stretch of the order, and the loops that compute them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphcut.analysis.chunk.axes import Label, Member, Sliced
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.terms import Source, Term, express
from graphcut.ir import dims as d
from graphcut.ir import walk
from graphcut.ir.dims import Dim
from graphcut.plan.chunk.halo import POINTWISE
from graphcut.plan.chunk.windows import Step, Windows, plan_windows

#: Each reduction that waits for another repeats all before it, so deeper regions never pay.
_MOST_LOOPS = 3


@dataclass(frozen=True)
class Target:
    """The operand that gives a slice's shape, in place of the one that gave the whole's."""

    #: A term for each axis. None stands for the window's length.
    terms: Sequence[Term | None]
    #: That length is the one of this member's output or, without one, is cut from `length`.
    like: Sliced | None = None
    length: Term | None = None
    #: For a guarded tiling, the length of the node's input. Where that is out of proportion with
    #: `length`, the loop makes a single trip.
    guard: Term | None = None


@dataclass(frozen=True)
class LoopPlan:
    #: The members that each trip computes, in order.
    nodes: Sequence[int]
    #: The members for which each trip gives a part of a reduction.
    reductions: Sequence[int]
    #: The tensors that are cut from outside, and those that are joined.
    inputs: Sequence[Sliced]
    results: Sequence[Sliced]
    #: Its steps are `nodes`, then `reductions`.
    windows: Windows
    #: At the sizes planned for.
    units: int


@dataclass(frozen=True)
class Region:
    #: Its places in the order.
    start: int
    end: int
    members: Mapping[int, Member]
    loops: Sequence[LoopPlan]
    #: The other nodes that run before each loop, and after the last.
    whole: Sequence[Sequence[int]]
    targets: Mapping[int, Target]
    #: The shapes that others need of the values that exist only in slices.
    shapes: Mapping[int, Sequence[Term]]


def region_of(flow: Dataflow, axis: Mapping[int, Member], start: int, end: int) -> Region | None:
    """Return the region between two places, unless it cannot be written."""
    span, producer = flow.order[start:end], flow.dag.producer
    members: dict[int, Member] = {}
    for node in span:
        own = axis.get(node)
        # A reduction of a tensor that is whole anyway gains nothing from slices.
        if own and (own.outputs or producer[own.inputs[0][0]] in members):
            members[node] = own
    turns = _turns(flow, span, members)
    if not members or (last := max(turns[node] for node in members)) >= _MOST_LOOPS:
        return None
    made = {tensor[0]: tensor for own in members.values() for tensor in own.outputs.values()}
    inputs = [t for own in members.values() for t in own.inputs.values() if t[0] not in made]
    if any(label.folded for _, label in inputs):
        return None
    sizes = _Sizes(flow, made, [value for value, _ in inputs if turns.get(producer[value], 0) == 0])

    targets = {}
    for node, own in members.items():
        if own.tiling.target is not None:
            if not (target := _target(flow, node, own, sizes)):
                return None
            targets[node] = target

    results, shapes = [], {}
    for value, tensor in made.items():
        readers = flow.dag.readers[value]
        joined = value in flow.returned or not all(reader in members for reader in readers)
        needing = [
            reader
            for reader, operand in flow.shape_readers.get(value, ())
            if reader not in targets or not _only_target(flow, reader, members[reader], operand)
        ]
        inside = any(start <= flow.place.get(reader, -1) < end for reader in needing)
        if inside or (needing and not joined):
            if (terms := sizes.whole_shape(value)) is not None:
                shapes[value] = terms
            elif inside:
                return None
            else:
                joined = True
        if joined:
            results.append(tensor)
    if any(label.folded or not flow.fact(value).element for value, label in results):
        return None

    # A normalisation runs in the loop after the one that gathers its statistics.
    gathered = {
        n: turns[n] - bool(own.outputs) for n, own in members.items() if own.tiling.reduction
    }
    loops = []
    for turn in range(last + 1):
        reductions = [node for node in gathered if gathered[node] == turn]
        loop = _loop(flow, members, targets, reductions, results if turn == last else [])
        if loop is None:
            return None
        loops.append(loop)
    whole: list[list[int]] = [[] for _ in range(last + 2)]
    for node in span:
        if node not in members:
            whole[min(turns[node], last + 1)].append(node)
    return Region(start, end, members, loops, whole, targets, shapes)


def _turns(flow: Dataflow, span: Sequence[int], members: Mapping[int, Member]) -> dict[int, int]:
    """Return how many loops must end before each node runs; `_MOST_LOOPS` stands for all."""
    turns: dict[int, int] = {}
    for node in span:
        own, turn = members.get(node), 0
        for source in flow.dag.preds[node]:
            if (before := turns.get(source)) is not None:
                if source in members and not members[source].outputs:
                    before += 1
                elif source in members and not own:
                    before = _MOST_LOOPS
                turn = max(turn, before)
        for source in flow.shape_sources.get(node, ()):
            if source not in members or not members[source].outputs:
                turn = max(turn, turns.get(source, 0) + (source in members))
        turns[node] = turn + bool(own and own.tiling.reduction and own.outputs)
    return turns


def _only_target(flow: Dataflow, node: int, own: Member, operand: int) -> bool:
    name, names = flow.index.names[operand], flow.index.nodes[node].input
    return all(at == own.tiling.target for at, other in enumerate(names) if other == name)


class _Sizes:
    """The sizes that a region can look up."""

    def __init__(self, flow: Dataflow, made: Mapping[int, Sliced], inputs: Sequence[int]) -> None:
        self._flow, self.made, self._inputs = flow, made, inputs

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


def _target(flow: Dataflow, node: int, own: Member, sizes: _Sizes) -> Target | None:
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
        if axis == label.axis and (data is None or own.tiling.guarded):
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
        length, guard = (
            express(dims[label.axis], sizes.outside(roots, node)) for dims in (new, old)
        )
        return Target(terms, length=length, guard=guard) if length and guard else None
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


def _loop(
    flow: Dataflow,
    members: Mapping[int, Member],
    targets: Mapping[int, Target],
    reductions: Sequence[int],
    results: Sequence[Sliced],
) -> LoopPlan | None:
    """Return the loop that gives `results` and the parts of `reductions`."""
    wanted = {value for value, _ in (*results, *(members[node].inputs[0] for node in reductions))}
    nodes, steps = [], []
    for node, own in reversed(list(members.items())):
        if any(value in wanted for value, _ in own.outputs.values()):
            reads, target = list(own.inputs.values()), targets.get(node)
            reads += [target.like] if target and target.like else []
            wanted.update(value for value, _ in reads)
            for term in filter(None, target.terms if target else ()):
                wanted.update(source.value for source in term.sources if source.windowed)
            nodes.append(node)
            steps.append(Step(reads, list(own.outputs.values()), own.tiling.halo))
    nodes.reverse()
    steps.reverse()
    steps += [Step([members[node].inputs[0]], (), POINTWISE) for node in reductions]
    if not steps:
        return None
    written = {tensor for step in steps for tensor in step.outputs}
    tensors = dict.fromkeys(t for step in steps for t in (*step.inputs, *step.outputs))
    inputs = [tensor for tensor in tensors if tensor not in written]
    windows = plan_windows(steps, {tensor: int(tensor[1].pitch) for tensor in tensors})
    if not windows.exact and any(
        members[node].tiling.may_fail and not written.isdisjoint(members[node].inputs.values())
        for node in nodes
    ):
        return None
    generated = [members[n].outputs[0] for n in nodes if n in targets and targets[n].length]
    lengths: dict[int, int] = {}
    for value, label in (*inputs, *generated):
        length = (flow.shape(value) or ())[label.axis]
        lengths[int(label.pitch)] = int(min(length, lengths.get(int(label.pitch), math.inf)))
    units = windows.units(lengths)
    return LoopPlan(nodes, reductions, inputs, results, windows, units) if units > 1 else None
