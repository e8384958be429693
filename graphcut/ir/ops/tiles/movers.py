"""Tiling rules of the ops that move data."""

from __future__ import annotations

from graphcut.ir import dims as d
from graphcut.ir.ops.registry import CONTRIB
from graphcut.ir.ops.shapes.rule import operand
from graphcut.ir.ops.shapes.standard import OPEN_ENDS
from graphcut.ir.ops.tiles.rule import Tilings, aligned, along, apart_from, integers, rule
from graphcut.ir.ops.tiling import Site, Tiling
from graphcut.ir.walk import attribute
from graphcut.plan.chunk.halo import Halo


@rule("Transpose")
def _transpose(site: Site) -> Tilings:
    order = attribute(site.node, "perm") or reversed(range(site.rank))
    return (Tiling({0: source}, {0: axis}) for axis, source in enumerate(order))


@rule("Flatten Reshape")
def _reshape(site: Site) -> Tilings:
    """An axis runs through if as many elements come before it. It may be split or merged."""
    old, new = site.dims(0), site.results[0].dims or ()
    target = 1 if site.node.op_type == "Reshape" else None
    for axis in (axis for axis, dim in enumerate(new) if dim != 1 and site.opset >= 5):
        for source in (source for source, dim in enumerate(old) if dim != 1):
            if d.quotient(old[:source], new[:axis]) != 1:
                continue
            if isinstance(up := d.quotient(old[source + 1 :], new[axis + 1 :]), int) and up:
                yield Tiling({0: source}, {0: axis}, Halo(up=up), target)
            elif isinstance(down := d.quotient(new[axis + 1 :], old[source + 1 :]), int) and down:
                yield Tiling({0: source}, {0: axis}, Halo(stride=down), target)


@rule("Squeeze")
def _squeeze(site: Site) -> Tilings:
    rank = len(site.dims(0))
    gone = {axis % rank for axis in integers(site, 1, "axes")}
    kept = [axis for axis in range(rank) if gone and axis not in gone]
    return (Tiling({0: source}, {0: axis}) for axis, source in enumerate(kept))


@rule("Unsqueeze")
def _unsqueeze(site: Site) -> Tilings:
    added = {axis % site.rank for axis in integers(site, 1, "axes")}
    kept = [axis for axis in range(site.rank) if axis not in added]
    return (Tiling({0: source}, {0: axis}) for source, axis in enumerate(kept))


@rule("QLinearConcat", CONTRIB)
@rule("Concat")
def _concat(site: Site) -> Tilings:
    count = len(site.given)
    positions = range(count) if site.node.op_type == "Concat" else range(2, count, 3)
    joined = attribute(site.node, "axis", 1) % site.rank
    for axis in range(site.rank):
        if axis != joined:
            yield Tiling(dict.fromkeys(positions, axis), {0: axis})


@rule("Split")
def _split(site: Site) -> Tilings:
    return apart_from(site, [attribute(site.node, "axis", 0) % site.rank])


@rule("Slice")
def _slice(site: Site) -> Tilings:
    node, given = site.node, site.given
    starts, ends = operand(node, given, 1, "starts"), operand(node, given, 2, "ends")
    axes = [axis % site.rank for axis in integers(site, 3, "axes", range(len(starts)))]
    yield from apart_from(site, axes)
    steps = integers(site, 4, "steps", [1] * len(axes))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if not (isinstance(start, int) and isinstance(end, int) and start >= 0 and step > 0):
            continue
        if end < 0 or end >= OPEN_ENDS[0]:  # both ends are at a fixed distance from the borders
            grow = min(end, 0) - start + step - 1
            halo = Halo(step, before=-start, after=start + 1 - step, grow=grow)
            yield Tiling({0: axis}, {0: axis}, halo)


@rule("Pad")
def _pad(site: Site) -> Tilings:
    pads, mode = operand(site.node, site.given, 1, "pads"), attribute(site.node, "mode", "constant")
    axes = [axis % site.rank for axis in integers(site, 3, "axes", range(site.rank))]
    sides = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    for axis in range(site.rank):
        before, after = sides.get(axis, (0, 0))
        if before == after == 0:
            yield Tiling({0: axis}, {0: axis})
        elif isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0:
            reflects = 0 if mode == "constant" else max(before, after)
            halo = Halo(before=before, after=-before, grow=before + after, reflects=reflects)
            if mode != "wrap":
                yield Tiling({0: axis}, {0: axis}, halo)


@rule("Tile")
def _tile(site: Site) -> Tilings:
    repeats = operand(site.node, site.given, 1, "repeats")
    return along(site, (axis for axis, count in enumerate(repeats) if count == 1))


@rule("Expand")
def _expand(site: Site) -> Tilings:
    for axis, dim in enumerate(site.results[0].dims or ()):
        inputs = aligned(site, [0], axis - site.rank)
        if not inputs or site.dims(0)[inputs[0]] == dim:
            yield Tiling(inputs, {0: axis}, target=1)


@rule("ConstantOfShape")
def _constant_of_shape(site: Site) -> Tilings:
    return (Tiling({}, {0: axis}, target=0) for axis in range(site.rank))


@rule("GatherBlockQuantized", CONTRIB)
@rule("Gather")
def _gather(site: Site) -> Tilings:
    plain = site.node.op_type == "Gather"
    first = attribute(site.node, "axis" if plain else "gather_axis", 0) % len(site.dims(0))
    count = len(site.dims(1))
    for axis in range(site.rank):
        if first <= axis < first + count:
            yield Tiling({1: axis - first}, {0: axis}, may_fail=True)
        elif plain:
            yield Tiling({0: axis if axis < first else axis - count + 1}, {0: axis})


@rule("GatherElements")
def _gather_elements(site: Site) -> Tilings:
    gathered = attribute(site.node, "axis", 0) % site.rank
    for axis in range(site.rank):
        if axis == gathered:
            yield Tiling({1: axis}, {0: axis}, may_fail=True)
        elif site.dims(0)[axis] == site.dims(1)[axis]:
            yield Tiling({0: axis, 1: axis}, {0: axis}, may_fail=True)


@rule("OneHot")
def _one_hot(site: Site) -> Tilings:
    classes = attribute(site.node, "axis", -1) % site.rank
    kept = [axis for axis in range(site.rank) if axis != classes]
    return (Tiling({0: source}, {0: axis}) for source, axis in enumerate(kept))


@rule("Trilu")
def _triangle(site: Site) -> Tilings:
    return along(site, range(site.rank - 2))


@rule("DepthToSpace SpaceToDepth")
def _blocks(site: Site) -> Tilings:
    size = attribute(site.node, "blocksize")
    halo = Halo(up=size) if site.node.op_type == "DepthToSpace" else Halo(stride=size)
    yield from along(site, [0])
    yield from (Tiling({0: axis}, {0: axis}, halo) for axis in (2, 3))
