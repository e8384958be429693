"""The values of one input: ordinary ones, or those of a pattern that a trial asks for."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from graphcut.inputs.roles import Role
from graphcut.inputs.sizes import PLANNING
from graphcut.ir import arrays
from graphcut.ir.arrays import Array
from graphcut.ir.proto import pb
from graphcut.ir.values import element_of, type_name
from graphcut.ort.adapt import NARROW

#: `bound` is an input that an op dictates, such as a shape; `mask` is 0 or 1, flags included.
Kind = Literal["text", "bound", "index", "length", "mask", "integer", "float"]
Shape = tuple[int, ...]

_WORDS = np.array(["a", "the", "cut", "Graph", "model", "tensor", "caf\u00e9", "42"], object)
#: An input of at most this many elements is a setting, such as a count or a temperature.
SETTING = 4
#: A float beyond this stands for infinity, as in `Clip(x, 0, FLT_MAX)`.
_LARGEST_THRESHOLD = 1e30
#: How far to either side of a threshold a float goes, as a share of it.
_MARGIN = 1 / 16
_SEQUENCE_ITEMS = 3
#: Names that suggest a factor near 1, the lengths of rows, and the segments of a text.
_FACTOR = "scale|speed|rat(e|io)|temp|alpha|eps|penalty"
_LENGTHS, _SEGMENTS = "len(s|gths?)?$", "type|segment"


class Pattern(NamedTuple):
    """Values that are not the ordinary ones.

    - `among`: the items of `value` in turn.
    - `scaled`, `signed`: normal numbers times `value`; with `signed`, all of its sign.
    - `padded`: a mask with zeros on the side `value`: `left`, `right` or `anywhere`.
    - `rows`: every row of the table in turn.
    - `unnamed`: ordinary values, with no regard to what the input's name suggests.
    - `items`: a sequence of `value` items.
    - `moved`: near the input's default.
    - `absent`: the input is left out.
    """

    kind: Literal[
        "among", "scaled", "signed", "padded", "rows", "unnamed", "items", "moved", "absent"
    ]
    value: Any = None


def kind_of(value: pb.ValueInfoProto, role: Role) -> Kind:
    element = type_name(element_of(value.type))
    if element in ("string", "bool"):
        return "text" if element == "string" else "mask"
    whole, named = "int" in element, "mask" in value.name.lower()
    if whole and role.uses & {"shape", "axes", "last", "total"}:
        return "bound"
    if role.bounds({}) and not (named and role.bounds({}) == (0, 1)):
        return "index"
    if whole and "length" in role.uses:
        return "length"
    if "mask" in role.uses or (named and whole and ("truth" in role.uses or role.tables)):
        return "mask"
    return "integer" if whole else "float"


def has_telling_name(name: str) -> bool:
    """Say whether an input's name may shape its ordinary values."""
    return bool(re.search(f"mask|position|{_FACTOR}|{_LENGTHS}|{_SEGMENTS}", name.lower()))


def counts_positions(name: str, kind: Kind) -> bool:
    """Say whether an input's values depend on the sizes of the inputs."""
    named = kind in ("integer", "index") and re.search(f"position|{_LENGTHS}", name.lower())
    return kind in ("bound", "length") or bool(named)


def dtype_of(proto: pb.TypeProto) -> np.dtype[Any]:
    return arrays.dtype_of(element_of(proto))


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)


def special_values(role: Role, dtype: np.dtype[Any], sizes: Mapping[str, int]) -> list[Any]:
    """Return the values that the models tell apart, and those beside them, where valid."""
    if dtype.kind == "O":
        return list(role.categories)
    ends = sorted(table.ends(sizes) for table in role.tables)
    rows = [row for low, high in ends for row in (high, low, high + 1)]
    if "int" not in dtype.name:
        largest = min(float(np.finfo(dtype).max) if dtype.kind == "f" else 1e4, _LARGEST_THRESHOLD)
        found = [*role.categories, *rows]
        for mark in role.thresholds:
            margin = abs(mark) * _MARGIN or _MARGIN
            near = (mark + margin, mark - margin, mark, 2 * mark)
            found += [number for number in near if abs(number) <= largest]
        low, high = role.bounds(sizes) or (-math.inf, math.inf)
        return [each for each in dict.fromkeys(found) if not (each < low or each > high)]
    equal, marks, rows = (
        [round(number) for number in group if math.isfinite(number)]
        for group in (role.categories, role.thresholds, rows)
    )
    found = [*equal, *rows, *(mark + step for mark in marks for step in (1, 0, -1))]
    found += [number + 1 for number in equal]
    least, most = integer_range(dtype)
    low, high = role.bounds(sizes) or (least, most)
    # An ignored label, such as -100, is outside the table and still valid.
    return [
        number
        for number in dict.fromkeys(found)
        if least <= number <= most and (low <= number <= high or (number < -1 and number in equal))
    ]


@dataclass
class Draw:
    rng: np.random.Generator
    sample: int
    #: The input's name, in lower case. It suggests ordinary values, and rules none out.
    name: str
    role: Role
    kind: Kind
    sizes: Mapping[str, int]
    #: The length of a sequence, and of a decoder's cache.
    length: int
    past: int
    default: Array | None

    def value(self, proto: pb.TypeProto, shape: Shape, pattern: Pattern | None) -> Any:
        if pattern and pattern.kind == "unnamed":
            self.name, pattern = "", None
        match proto.WhichOneof("value"):
            case "sequence_type":
                items = _SEQUENCE_ITEMS
                if pattern and pattern.kind == "items":
                    items, pattern = pattern.value, None
                inner = proto.sequence_type.elem_type
                return [self.value(inner, shape, pattern) for _ in range(items)]
            case "optional_type":
                return self.value(proto.optional_type.elem_type, shape, pattern)
            case "map_type":
                text = proto.map_type.key_type == pb.TensorProto.STRING
                others = _WORDS.tolist() if text else range(len(_WORDS))
                keys = list(dict.fromkeys([*self.role.keys, *others]))
                values = self.value(proto.map_type.value_type, (len(keys),), pattern)
                return dict(zip(keys, values.tolist(), strict=True))
        dtype = dtype_of(proto)
        drawn = self._patterned(pattern, dtype, shape) if pattern else self._ordinary(dtype, shape)
        with np.errstate(over="ignore"):
            array = np.asarray(drawn).astype(dtype, order="C")
        return array.astype(np.float32) if element_of(proto) in NARROW else array

    def _patterned(self, pattern: Pattern, dtype: np.dtype[Any], shape: Shape) -> Any:
        rng = self.rng
        match pattern.kind:
            case "among":
                items = np.array(pattern.value, dtype if dtype.kind in "Oiu" else None)
                # Shuffled, so that each column of a table of features meets several items.
                return rng.permutation(np.resize(items, math.prod(shape))).reshape(shape)
            case "padded":
                return self._mask(shape, pattern.value)
            case "rows":
                low, high = self.role.bounds(self.sizes) or (0, 0)
                return np.arange(math.prod(shape)).reshape(shape) % int(high - low + 1) + low
            case "moved":
                assert self.default is not None
                noise = rng.uniform(0.25, 0.75, shape)
                if self.kind == "float":  # keeps the sign, as of a variance
                    return np.where(self.default == 0, noise, self.default * (1 + noise))
                if self.kind == "text":
                    return self._ordinary(dtype, shape)
                return self.default == 0 if self.kind == "mask" else self.default + 1
        numbers = rng.standard_normal(shape, np.float32)
        if pattern.kind == "signed":
            numbers = np.abs(numbers) + np.float32(0.5)
        numbers = numbers * np.float32(pattern.value)
        return np.clip(np.rint(numbers), *integer_range(dtype)) if "int" in dtype.name else numbers

    def _ordinary(self, dtype: np.dtype[Any], shape: Shape) -> Any:
        rng, count = self.rng, math.prod(shape)
        if self.kind == "text":
            words = np.array(list(self.role.categories), object) if self.role.categories else _WORDS
            return words[rng.integers(len(words), size=shape)]
        if self.kind == "bound":
            return self._bound(shape)
        if self.kind == "index":
            return self._indices(dtype, shape)
        if self.kind == "mask" and count == 1:  # a flag takes both branches
            return rng.random(shape) < (1, 0, 0.5, 1)[self._turn]
        if self.kind == "mask" or (self.kind == "integer" and "mask" in self.name and shape):
            padded = dtype.kind != "b" or "mask" in self.name
            side = ("right", "right", "left", "")[self._turn] if padded else "anywhere"
            return self._mask(shape, side, full_first=True)
        if self.kind != "float":
            return self._integers(dtype, shape)
        if count <= SETTING and re.search(_FACTOR, self.name):
            return rng.uniform(0.8, 1.2, shape)
        # One sample is positive, for models that take a root or a logarithm of their input.
        if self._turn == 1 or count == 1:
            return rng.random(shape, np.float32) * 0.9 + 0.1
        return rng.standard_normal(shape, np.float32) * (0.1 if self._turn else 1)

    @property
    def _turn(self) -> int:
        """Samples after the ordinary ones and the planner's are drawn like the first."""
        return self.sample if self.sample <= PLANNING else 0

    def _mask(self, shape: Shape, side: str, full_first: bool = False) -> Array:
        """Return ones, with padding of a random length on one side of each row."""
        if side == "anywhere" or not shape:
            return np.asarray(self.rng.random(shape) < 0.7)
        width = shape[-1]
        most = width // 2 if side else 0
        padding = self.rng.integers(min(most, 1), most + 1, (*shape[:-1], 1))
        if full_first and (len(padding) > 1 or not self._turn):
            padding[:1] = 0
        mask = np.arange(width) < width - padding
        return mask[..., ::-1] if side == "left" else mask

    def _bound(self, shape: Shape) -> Array:
        count, uses = math.prod(shape), self.role.uses
        if "shape" in uses:
            return np.array([1] * (count - 1) + [-1] * min(count, 1)).reshape(shape)
        if "axes" in uses:
            return np.arange(count).reshape(shape)
        if (
            len(shape) > 1 and shape[-1] > 1
        ):  # contiguous ones, as fused attention takes their sum for the length
            return np.ones(shape)
        summed = len(shape) > 1 and "mask" in self.name
        return np.full(shape, 1 if summed else self.past + self.length - ("last" in uses))

    def _indices(self, dtype: np.dtype[Any], shape: Shape) -> Array:
        low, high = self.role.bounds(self.sizes) or (0, 0)
        if "int" not in dtype.name and any(abs(t.path.scale) > 1 for t in self.role.tables):
            return self.rng.uniform(low, high, shape)
        least, most = integer_range(dtype) if "int" in dtype.name else (low, high)
        low = math.ceil(max(low, least))
        high = max(math.floor(min(high, most)), low)
        if "position" in self.name and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (high - low + 1) + low, shape)
        indices = self.rng.integers(low, high + 1, math.prod(shape))
        ends = [high, low][:: -1 if self._turn % 2 else 1][: indices.size // 2]
        indices[: len(ends)] = ends  # at the start, where a mask is least likely to hide them
        return indices.reshape(shape)

    def _integers(self, dtype: np.dtype[Any], shape: Shape) -> Array:
        rng, count = self.rng, math.prod(shape)
        if self.kind == "length" or (len(shape) < 2 and re.search(_LENGTHS, self.name)):
            lengths = rng.integers((self.length + 1) // 2, self.length + 1, count)
            lengths[:1] = self.length
            return lengths.reshape(shape)
        if "position" in self.name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        least, most = integer_range(dtype)
        known = [int(c) for c in self.role.categories if least <= c <= most and c == int(c)]
        if known and "truth" not in self.role.uses and count == 1:  # such as a sample rate
            return np.full(shape, known[self._turn % PLANNING % len(known)], dtype)
        if dtype.itemsize == 1 and not self.role.sizing:
            return rng.integers(least, most + 1, shape)
        if len(known) > 1 and self._turn != 1:
            return rng.choice(np.array(known, dtype), shape)
        if count <= SETTING:  # a count, such as a loop's
            return rng.integers(2, 4, shape)
        return rng.integers(0, 2 if re.search(_SEGMENTS, self.name) else 10, shape)
