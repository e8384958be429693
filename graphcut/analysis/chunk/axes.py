"""Following one axis through a graph, from a seed node as far as it runs."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.ir import dims as d
from graphcut.ir import walk
from graphcut.ir.dims import Dim
from graphcut.ir.ops.tiling import Tiling
from graphcut.plan.chunk.halo import POINTWISE
from graphcut.plan.dag import reach

#: An axis is followed for this many data nodes on either side of its seed.
_RADIUS = 500


class Label(NamedTuple):
    """How a tensor is sliced."""

    axis: int
    #: The length of one element, in ticks: see `plan/chunk/windows.py`.
    pitch: Fraction | int
    #: After a reshape, the axis may stand for (outer, the sliced one, inner), folded into one.
    outer: Dim = 1
    inner: Dim = 1

    @property
    def folded(self) -> bool:
        return self.outer != 1 or self.inner != 1


#: A value, sliced in one way.
Sliced = tuple[int, Label]


@dataclass(frozen=True)
class Member:
    """A node that is computed in slices. Its tensors are listed by position."""

    tiling: Tiling
    inputs: Mapping[int, Sliced]
    outputs: Mapping[int, Sliced]


def member(flow: Dataflow, node: int, tiling: Tiling, like: Label, is_input: bool) -> Member:
    """Return the node under `tiling`, with one of its inputs or outputs sliced as `like`."""
    scale = Fraction(tiling.halo.stride, tiling.halo.up)
    pitches = (like.pitch, like.pitch * scale) if is_input else (like.pitch / scale, like.pitch)
    inputs, outputs = (
        {at: (value(node, at), like._replace(axis=axis, pitch=pitch)) for at, axis in axes.items()}
        for value, axes, pitch in zip(
            (flow.input, flow.output), (tiling.inputs, tiling.outputs), pitches, strict=True
        )
    )
    return Member(tiling, inputs, outputs)


def _through(flow: Dataflow, node: int, tensor: Sliced, is_input: bool) -> Member | None:
    """Return the way to slice a node that reads or writes `tensor` as it is sliced."""
    value, label = tensor
    proto = flow.index.nodes[node]
    names = proto.input if is_input else proto.output
    positions = [at for at, name in enumerate(names) if name == flow.index.names[value]]
    reshapes = walk.is_op(proto, "Flatten", "Reshape")
    for tiling in flow.tilings(node) if positions else ():
        axes = tiling.inputs if is_input else tiling.outputs
        plain = tiling.halo == POINTWISE and tiling.target is None and not reshapes
        if all(axes.get(at) == label.axis for at in positions) and (plain or not label.folded):
            return member(flow, node, tiling, label, is_input)
    if not reshapes or positions != [0] or node not in flow.place or flow.opset < 5:
        return None
    other = flow.output(node, 0) if is_input else flow.input(node, 0)
    if (folded := _regrouped(label, flow.fact(value).dims, flow.fact(other).dims)) is None:
        return None
    source, result = (tensor, (other, folded)) if is_input else ((other, folded), tensor)
    target = 1 if proto.op_type == "Reshape" else None
    tiling = Tiling({0: source[1].axis}, {0: result[1].axis}, target=target)
    return Member(tiling, {0: source}, {0: result})


def _regrouped(
    label: Label, old: tuple[Dim, ...] | None, new: tuple[Dim, ...] | None
) -> Label | None:
    """Return the label after a reshape, if the sliced axis falls wholly within one new axis."""
    if old is None or new is None:
        return None
    before, after = (*old[: label.axis], label.outer), (label.inner, *old[label.axis + 1 :])
    for axis, dim in enumerate(new):
        outer, inner = d.quotient(before, new[:axis]), d.quotient(after, new[axis + 1 :])
        if outer is not None and inner is not None and dim != 1:
            return Label(axis, label.pitch, outer, inner)
    return None


def follow(flow: Dataflow, seed: int, tiling: Tiling) -> dict[int, Member]:
    """Return the largest set of nodes around `seed` that can share a loop, with whole pitches."""
    dag, place = flow.dag, flow.place

    def near(node: int) -> bool:
        return node in place and abs(place[node] - place[seed]) <= _RADIUS

    members = {seed: member(flow, seed, tiling, Label(0, Fraction(1)), False)}
    # What a member needs is labelled before what it feeds, so the nodes nearest the seed win.
    queue: deque[tuple[int, Sliced, bool]] = deque()
    node, new = seed, members.get(seed)
    while True:
        if new:
            members[node] = new
            queue.extendleft((dag.producer[t[0]], t, False) for t in new.inputs.values())
            queue.extend((r, t, True) for t in new.outputs.values() for r in dag.readers[t[0]])
        if not queue:
            break
        node, tensor, is_input = queue.popleft()
        new = _through(flow, node, tensor, is_input) if node not in members and near(node) else None

    def clashes() -> list[tuple[int, int]]:
        """Return the edges on which a member's output is needed whole, or sliced otherwise."""
        return [
            (writer, reader)
            for writer, own in members.items()
            for tensor in own.outputs.values()
            for reader in dag.readers[tensor[0]]
            if not _reads_slices(flow, reader, members.get(reader), tensor)
        ]

    later = reach([seed], dag.succs, near)
    for node in reach([r for writer, r in clashes() if writer in later], dag.succs, near):
        members.pop(node, None)
    feeding = reach(members, dag.preds, near)
    for node in reach([writer for writer, r in clashes() if r in feeding], dag.preds, near):
        members.pop(node, None)
    return _whole_pitches(members)


def _reads_slices(flow: Dataflow, node: int, own: Member | None, tensor: Sliced) -> bool:
    name = flow.index.names[tensor[0]]
    positions = (at for at, other in enumerate(flow.index.nodes[node].input) if other == name)
    return own is not None and all(own.inputs.get(at) == tensor for at in positions)


def _whole_pitches(members: Mapping[int, Member]) -> dict[int, Member]:
    tensors = [t for own in members.values() for t in (*own.inputs.values(), *own.outputs.values())]
    factor = math.lcm(*(label.pitch.denominator for _, label in tensors))
    new = {t: (t[0], t[1]._replace(pitch=int(t[1].pitch * factor))) for t in tensors}
    return {
        node: replace(
            own,
            inputs={at: new[tensor] for at, tensor in own.inputs.items()},
            outputs={at: new[tensor] for at, tensor in own.outputs.items()},
        )
        for node, own in members.items()
    }
