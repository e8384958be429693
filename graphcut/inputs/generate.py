"""Seeded inputs that a model accepts and that leave it something to compute."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from graphcut.analysis.shape_math import SMALL
from graphcut.errors import CheckError, InputError, nearest, some
from graphcut.inputs.roles import Role, find_roles
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import Dim, axis_name, facts_of, show_type
from graphcut.ort.adapt import NARROW
from graphcut.ort.sessions import Values

#: How many samples a check uses.
SAMPLES = 3
#: The number of the sample, larger than those, at which memory is planned.
PLANNING = SAMPLES
_BATCH = (2, 3, 4, 2)
_LENGTH = (7, 16, 33, 64)
_MOST_ELEMENTS = 1 << 24
_WORDS = np.array(["a", "the", "cut", "Graph", "model", "tensor", "caf\u00e9", "42"], object)


@dataclass(frozen=True)
class Style:
    """One way to choose sizes. Models hide demands on them, so styles are tried in turn."""

    distinct: bool = True
    single_batch: bool = False
    #: Lengths for each sample, where the small ones will not do.
    lengths: tuple[int, ...] = _LENGTH


_STYLES = [
    Style(distinct, single, lengths)
    for lengths in (_LENGTH, (64, 96, 128, 224), (224, 256, 224, 224), (4000, 8000, 16000, 16000))
    for single in (False, True)
    for distinct in (True, False)
] + [Style(False, False, _BATCH), Style(False, True, (1, 1, 1, 1))]


class Generator:
    def __init__(self, model: Model, fixed: Mapping[str, int], seed: int) -> None:
        self._inputs, self._seed = model.inputs, seed
        self._roles = find_roles(model)
        #: Each dynamic dimension, and whether it is a batch.
        self._symbols: dict[str, bool] = {}
        self._fixed: dict[str, int] = {}
        for value in self._inputs:
            dims = input_dims(value)
            for axis, dim in enumerate(dims):
                if isinstance(dim, str):
                    batch = "batch" in dim.lower() or (axis == 0 and (len(dims) > 1 or dim == "N"))
                    self._symbols[dim] = self._symbols.get(dim, batch) and batch
                    axes = self._roles[value.name].axes
                    if demanded := axes.get(axis) or axes.get(axis - len(dims)):
                        self._fixed[dim] = demanded
        self._fixed |= fixed

    def candidates(self, sample: int) -> Iterator[tuple[Style, dict[str, int]]]:
        """Yield sizes to try for a sample, the most telling first."""
        tried: list[dict[str, int]] = []
        for style in _STYLES:
            sizes = self.sizes(style, sample)
            largest = max((math.prod(self._shape(v, sizes)) for v in self._inputs), default=0)
            if sizes not in tried and (largest <= _MOST_ELEMENTS or not tried):
                tried.append(sizes)
                yield style, sizes

    def sizes(self, style: Style, sample: int) -> dict[str, int]:
        sizes: dict[str, int] = {}
        length, batch = style.lengths[sample], _BATCH[sample]
        for name, is_batch in self._symbols.items():
            size = (1 if style.single_batch else batch) if is_batch else length
            step = 32 if size >= 64 and style.lengths != _LENGTH else 1
            while style.distinct and size > 1 and size in sizes.values():
                size += step
            sizes[name] = self._fixed.get(name, size)
        for name in sizes:
            if name not in self._fixed:
                sizes[name] = self._derived(name, sizes) or sizes[name]
        return sizes

    def _derived(self, name: str, sizes: dict[str, int]) -> int | None:
        """Return the size of a dimension whose name says that it follows from others."""
        lengths = [n for n, batch in self._symbols.items() if not batch and n.isidentifier()]
        past = [n for n in lengths if "past" in n.lower()]
        new = [n for n in lengths if not re.search("past|total", n.lower())]
        if past and new and re.search(r"total|past.*\+", name.lower()):  # a decoder's mask
            return sizes[past[0]] + sizes[new[0]]
        terms = [[factor.strip() for factor in term.split("*")] for term in name.split("+")]
        if terms != [[name]] and all(f in sizes or f.isdecimal() for term in terms for f in term):
            return sum(math.prod(sizes.get(f) or int(f) for f in term) for term in terms)
        return None

    @staticmethod
    def _shape(value: pb.ValueInfoProto, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else sizes[str(dim)] for dim in input_dims(value))

    def values(self, sizes: Mapping[str, int], sample: int, hollow: bool = False) -> Values:
        """Return the inputs. With `hollow`, large tensors have their shape and take no memory."""
        shapes = {value.name: self._shape(value, sizes) for value in self._inputs}
        # What a `lengths` input counts: the dynamic axis that is no batch, or else a second axis.
        lengths = [size for name, size in sizes.items() if not self._symbols[name]]
        length = min(lengths or [shape[1] for shape in shapes.values() if len(shape) > 1] or [3])
        values: Values = {}
        for position, value in enumerate(self._inputs):
            rng = np.random.default_rng([self._seed % 2**64, sample, position])
            draw = _Draw(rng, sample, value.name.lower(), self._roles[value.name], length)
            shape = shapes[value.name]
            try:
                empty = hollow and math.prod(shape) > SMALL
                values[value.name] = (
                    np.broadcast_to(False, shape) if empty else draw.value(value.type, shape)
                )
            except (MemoryError, ValueError, KeyError) as error:
                raise CheckError(
                    f"cannot generate the input '{value.name}' ({show_type(value.type)}): {error}\n"
                    "pass real inputs with --feeds"
                ) from None
        return values


def input_dims(value: pb.ValueInfoProto) -> tuple[Dim, ...]:
    """Return the dimensions of the tensors in an input, each a number or a name."""
    proto = value.type
    while (which := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, which).elem_type
    dims = facts_of(proto).dims if which == "tensor_type" else ()
    return tuple(
        axis_name(value.name, axis) if dim is None else dim
        for axis, dim in enumerate((None, None) if dims is None else dims)
    )


def check_dims(model: Model, fixed: Mapping[str, int]) -> None:
    names = dict.fromkeys(
        d for value in model.inputs for d in input_dims(value) if isinstance(d, str)
    )
    for name, size in fixed.items():
        if name not in names:
            listed = f"\nits dynamic dimensions: {some(names) or 'none'}"
            raise InputError(f"the model has no dimension '{name}'{nearest(name, names) or listed}")
        if not 0 <= size < 2**63:
            raise InputError(f"the dimension '{name}' cannot be {size}")


def dims_of(model: Model, values: Mapping[str, Any]) -> dict[str, int]:
    """Return the size of each dynamic dimension in a set of inputs."""
    return {
        dim: size
        for value in model.inputs
        for dim, size in zip(
            input_dims(value), getattr(values.get(value.name), "shape", ()), strict=False
        )
        if isinstance(dim, str)
    }


@dataclass
class _Draw:
    rng: np.random.Generator
    sample: int
    name: str
    role: Role
    length: int

    def value(self, proto: pb.TypeProto, shape: tuple[int, ...]) -> Any:
        match proto.WhichOneof("value"):
            case "sequence_type":
                return [self.value(proto.sequence_type.elem_type, shape) for _ in range(3)]
            case "optional_type":
                return self.value(proto.optional_type.elem_type, shape)
            case "map_type":
                text = proto.map_type.key_type == pb.TensorProto.STRING
                keys = _WORDS.tolist() if text else list(range(len(_WORDS)))
                items = self.value(proto.map_type.value_type, (len(keys),))
                return dict(zip(keys, items.tolist(), strict=True))
        element = proto.tensor_type.elem_type
        dtype = helper.tensor_dtype_to_np_dtype(element)
        array = np.asarray(self._tensor(dtype, shape)).astype(dtype)
        return array.astype(np.float32) if element in NARROW else array

    def _tensor(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        rng, count = self.rng, math.prod(shape)
        if dtype.kind == "O":
            return _WORDS[rng.integers(len(_WORDS), size=shape)]
        if "mask" in self.name and shape and (self.role.rows or 0) <= 2:
            return self._mask(shape)
        if dtype.kind == "b":  # a flag takes both branches
            return rng.random(shape) < ((1, 0, 0.5, 1)[self.sample] if count == 1 else 0.7)
        if "int" in dtype.name:
            return self._integers(dtype, shape)
        if count <= 4 and re.search("scale|speed|rate|temp|alpha|eps|ratio|penalty", self.name):
            return rng.uniform(0.8, 1.2, shape)
        # One sample is positive, for models that take a root or a logarithm of their input.
        if self.sample == 1 or count == 1:
            return rng.random(shape, np.float32) * 0.9 + 0.1
        return rng.standard_normal(shape, np.float32) * (0.1 if self.sample else 1)

    def _mask(self, shape: tuple[int, ...]) -> Any:
        """All ones, but for some padding at the end of each row after the first."""
        mask = np.ones(shape)
        if self.sample != PLANNING and (len(shape) > 1 or self.sample):
            rows = (
                mask[1:] if len(shape) > 1 and shape[0] > 1 else mask if self.sample else mask[:0]
            )
            rows[..., shape[-1] - shape[-1] // 4 :] = 0
        return mask

    def _integers(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        rng, role, count = self.rng, self.role, math.prod(shape)
        if role.use == "shape":
            return np.array([1] * (count - 1) + [-1] * min(count, 1)).reshape(shape)
        if role.use == "axes":
            return np.arange(count).reshape(shape)
        if len(shape) < 2 and (role.use == "length" or re.search("len(s|gths?)?$", self.name)):
            lengths = rng.integers((self.length + 1) // 2, self.length + 1, count)
            lengths[:1] = self.length
            return lengths.reshape(shape)
        if "position" in self.name and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (role.rows or shape[-1] or 1), shape)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
        if role.rows:
            return rng.integers(0, min(role.rows, high + 1), shape)
        if dtype.itemsize == 1:
            return rng.integers(low, high + 1, shape)
        if count <= 4:  # a count, such as a loop's
            return rng.integers(2, 4, shape)
        return rng.integers(0, 2 if re.search("type|segment", self.name) else 10, shape)
