"""What each input is for, read from the ops that it reaches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphcut.inputs.uses import Use, Uses, attribute_array
from graphcut.ir.arrays import Array
from graphcut.ir.ops import op_of
from graphcut.ir.ops.operands import Lookup
from graphcut.ir.proto import pb
from graphcut.ir.stored import BITS
from graphcut.ir.values import Dim, element_of, type_name
from graphcut.ir.walk import attribute

#: All inputs together are followed through this many values, and each through at least
#: `_LEAST_STEPS`, so that a model with thousands of inputs takes linear time.
_STEPS, _LEAST_STEPS = 20_000, 24
#: `(1 - mask) * -10000` is an attention bias: a factor this large shows a mask.
_BIAS_FACTOR = 1e3
#: The rows assumed of a table whose size is unknown.
_UNKNOWN_ROWS = 2
#: A constant beyond this stands for infinity, and no length is meant to reach it.
_LONGEST = 1 << 24


class Path(NamedTuple):
    """How a value follows from an input: as `scale * input + offset`."""

    scale: float = 1
    offset: float = 0
    #: A clamp is on the way, so a table after it does not bound the input.
    clamped: bool = False

    def back(self, value: float) -> float:
        """Return the input that gives `value`."""
        return value if self[:2] == (1, 0) else (value - self.offset) / self.scale


class IndexedTable(NamedTuple):
    rows: int | str
    path: Path

    def ends(self, sizes: Mapping[str, int]) -> tuple[float, float]:
        """Return the inputs that pick the first and the last row, the lower first."""
        rows = self.rows if isinstance(self.rows, int) else sizes.get(self.rows, _UNKNOWN_ROWS)
        first, last = self.path.back(0), self.path.back(max(rows - 1, 0))
        return min(first, last), max(first, last)


@dataclass
class Role:
    #: The tables that the input indexes. The reference's bound it; the candidate's do not.
    tables: set[IndexedTable] = field(default_factory=set)
    #: What it is tested to equal, and the thresholds that it is compared with, in order.
    categories: dict[Any, None] = field(default_factory=dict)
    thresholds: dict[float, None] = field(default_factory=dict)
    #: The keys that are looked up in it, if it is a map.
    keys: dict[Any, None] = field(default_factory=dict)
    #: The uses of `Operands.uses`, and `truth` if it is cast to bool.
    uses: set[str] = field(default_factory=set)
    #: Its value may set a size or a number of steps, so an extreme one could run without end.
    sizing: bool = False
    #: The sizes that weights demand of its axes.
    axes: dict[int, int] = field(default_factory=dict)

    def bounds(self, sizes: Mapping[str, int]) -> tuple[float, float] | None:
        """Return the lowest and highest input that is within every table."""
        ends = [table.ends(sizes) for table in self.tables if not table.path.clamped]
        if not ends:
            return None
        low = max(low for low, _ in ends)
        return low, max(low, min(high for _, high in ends))

    def with_candidate(self, other: Role) -> Role:
        """Add the values that a candidate tells apart. The reference alone says what is valid."""
        unbounding = {t._replace(path=t.path._replace(clamped=True)) for t in other.tables}
        return Role(
            self.tables | unbounding,
            self.categories | other.categories,
            self.thresholds | other.thresholds,
            self.keys | other.keys,
            self.uses | (other.uses & {"truth"}),
            self.sizing or other.sizing,
            self.axes,
        )


def find_roles(
    uses: Uses, inputs: Iterable[pb.ValueInfoProto], infer: bool = True
) -> dict[str, Role]:
    """Return each input's role. With `infer`, the size of a computed table is inferred."""
    inputs, sizing = list(inputs), _sizing_values(uses)
    steps = max(_STEPS // max(len(inputs), 1), _LEAST_STEPS)
    roles = {}
    for value in inputs:
        roles[value.name] = role = Role(sizing=value.name in sizing)
        _Follower(uses, role, element_of(value.type), infer).follow(value.name, steps)
        for op, position in uses.readers.get(value.name, ()):
            role.axes |= _demanded_axes(uses, op, position) if infer else {}
    return roles


def _sizing_values(uses: Uses) -> set[str]:
    queue = list(uses.stop_conditions)
    for op in uses.all:
        queue += [op.operand(position) for position in op.traits.sizing]
    seen = {"", *queue}
    for name in filter(None, queue):
        for op in uses.makers.get(name, ()):
            if not op_of(op.node).reads_shape:
                queue += [other for other in op.inputs if other not in seen]
                seen.update(op.inputs)
    return seen


def _demanded_axes(uses: Uses, op: Use, position: int) -> dict[int, int]:
    axis, size, factor = -1, None, 1.0
    if position == 0 and op.node.op_type == "Conv":
        axis, size, factor = 1, uses.extent(op, 1, 1), attribute(op.node, "group", 1)
    elif (
        position == 0
        and op.node.op_type in ("MatMul", "Gemm")
        and not attribute(op.node, "transA", 0)
    ):
        size = uses.extent(op, 1, -1 if attribute(op.node, "transB", 0) else -2)
    elif (
        position in (3, 4) and op.node.op_type == "GroupQueryAttention"
    ):  # a cache has the heads' size
        packed = 0 if op.operand(1) else 2 * attribute(op.node, "kv_num_heads", 0)
        size = uses.extent(op, 0, -1, infer=True)
        factor = 1 / max(attribute(op.node, "num_heads", 0) + packed, 1)
    return {axis: round(size * factor)} if isinstance(size, int) and size else {}


@dataclass
class _Follower:
    """Follows one input for as long as its values can be told from what they became."""

    uses: Uses
    role: Role
    element: int
    infer: bool

    def follow(self, start: str, steps: int) -> None:
        queue, seen = [(start, Path())], {start}
        for name, path in queue:
            for op, position in self.uses.readers.get(name, ()):
                self._note(op, position, path, name == start)
                if onward := self._onward(op, position, path):
                    fresh = [out for out in op.outputs if out not in seen and len(seen) < steps]
                    queue += [(out, onward) for out in fresh]
                    seen.update(fresh)

    def _onward(self, op: Use, position: int, path: Path) -> Path | None:
        kind, passes = op.node.op_type, op.traits.passes
        if kind == "Cast" and attribute(op.node, "to", 0) == pb.TensorProto.BOOL:
            return None
        if passes in ("first", "nearly"):
            return path if position == 0 else None
        if passes == "any":
            return path if (kind, position) != ("Where", 0) else None
        if passes == "clamp":
            return path._replace(clamped=True)
        if passes != "arithmetic":
            return None
        other = -1.0 if kind == "Neg" else self.uses.scalar(op.operand(int(not position)))
        scale, offset = path.scale, path.offset
        if kind in ("Add", "Sub", "Sum"):  # an addend that varies is taken to be small
            if kind == "Sub" and position:
                return path._replace(scale=-scale, offset=(other or 0) - offset) if other else None
            return path._replace(offset=offset + (other or 0) * (-1 if kind == "Sub" else 1))
        if not other or (kind == "Div" and position):
            return None
        factor = 1 / other if kind == "Div" else other
        if (scale, offset) in ((-1, 1), (1, -1)) and abs(factor) >= _BIAS_FACTOR:
            self.role.uses.add("mask")
        scale, offset = scale * factor, offset * factor
        return Path(scale, offset, path.clamped) if 0 < abs(scale) < math.inf else None

    def _note(self, op: Use, position: int, path: Path, direct: bool) -> None:
        """Record what `op` shows of the input."""
        uses, role, kind, traits = self.uses, self.role, op.node.op_type, op.traits
        lookups = [each for each in traits.lookups if each.indices == position]
        for lookup in lookups:
            rows = _rows(uses, op, lookup, self.infer)
            if isinstance(rows, int | str) or (self.infer and op.operand(lookup.table)):
                known = rows if isinstance(rows, int | str) else _UNKNOWN_ROWS
                role.tables.add(IndexedTable(known, path))
        if (kind, position) == ("OneHot", 0) and (depth := uses.scalar(op.operand(1))):
            role.tables.add(IndexedTable(int(depth), path))
        if lookups or position == 0:
            for name in traits.categories if lookups or not traits.lookups else ():
                self._note_constants(role.categories, attribute_array(op.node, name), path)
            for name in traits.thresholds:
                self._note_constants(role.thresholds, attribute_array(op.node, name), path)
            role.categories |= dict.fromkeys(traits.detects)
            role.thresholds |= dict.fromkeys(map(path.back, traits.ties))
        for name in traits.keys:
            role.keys |= (
                {}
                if (keys := attribute_array(op.node, name)) is None
                else dict.fromkeys(keys.tolist())
            )
        if traits.compares:
            found = role.categories if kind == "Equal" else role.thresholds
            for other in (*op.inputs[:position], *op.inputs[position + 1 :]):
                self._note_constants(found, uses.constant(other), path)
                _, source = uses.source(other, lambda each: each.passes == "first")
                if (
                    source
                    and source.node.op_type == "Range"
                    and kind.startswith(("Less", "Greater"))
                ):
                    role.uses.add("length")  # `arange(n) < lengths` makes a mask
        use = traits.uses.get(position)
        if kind == "Cast" and attribute(op.node, "to", 0) == pb.TensorProto.BOOL:
            use = "truth"
            role.categories[path.back(0)] = None
        if use == "mask" and not _is_integer(self.element):  # a float there is a bias
            use = None
        if use and (direct or use not in ("shape", "axes")):
            role.uses.add(use)

    def _note_constants(self, found: dict[Any, None], array: Array | None, path: Path) -> None:
        text = self.element == pb.TensorProto.STRING
        if array is not None and (array.dtype.kind == "O") == text:
            items = dict.fromkeys(array.tolist())
            found.update(items if text else dict.fromkeys(map(path.back, items)))


def _rows(uses: Uses, op: Use, lookup: Lookup, infer: bool = False) -> Dim:
    axis = lookup.axis if isinstance(lookup.axis, int) else attribute(op.node, lookup.axis, 0)
    return uses.extent(op, lookup.table, axis, infer)


def _is_integer(element: int) -> bool:
    return element in BITS and "int" in type_name(element)


class Lengths(NamedTuple):
    #: The rows of tables that have one for each position.
    limits: set[int]
    #: The constants that lengths are compared with or cut to.
    marks: set[int]


def find_lengths(uses: Uses) -> Lengths:
    """Return the lengths at which a model may act otherwise. Which axis is meant is left open."""
    limits: list[Dim] = []
    constants: list[Array | None] = []
    queue: list[str] = []
    for op in uses.all:
        if op_of(op.node).reads_shape or op.traits.counts:
            queue += op.outputs
        if (table := op.traits.position_table) is not None:
            limits.append(uses.extent(op, table, 0))
        constants += [
            uses.constant(op.operand(at)) if isinstance(at, int) else attribute_array(op.node, at)
            for at in op.traits.lengths
        ]
    seen = set(queue)
    for name in queue:
        for op, position in uses.readers.get(name, ()):
            traits = op.traits
            limits += [_rows(uses, op, each) for each in traits.lookups if each.indices == position]
            if op.node.op_type == "Slice" and position in (1, 2):
                axes = uses.constant(op.operand(3))
                limits += [uses.extent(op, 0, int(a)) for a in ([0] if axes is None else axes)]
            if traits.compares:
                constants += map(uses.constant, op.inputs)
            onward = traits.passes in ("any", "clamp") or bool(traits.passes and position == 0)
            # Arithmetic with a tensor, such as `scores / sqrt(width)`, gives no length.
            if traits.passes == "arithmetic":
                onward = all(n in seen or uses.scalar(n) is not None for n in op.inputs)
            if onward:
                queue += [out for out in op.outputs if out not in seen]
                seen.update(op.outputs)
    numbers = {
        abs(number)
        for array in constants
        if array is not None and array.dtype.kind in "iuf" and array.size <= 8
        for number in array.tolist()
    }
    return Lengths(
        {rows for rows in limits if isinstance(rows, int) and rows > 1},
        {int(number) for number in numbers if 2 <= number <= _LONGEST},
    )
