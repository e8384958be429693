"""Sizes for the dynamic dimensions of a model's inputs."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphcut.errors import InputError, nearest, some
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import Dim, axis_name, facts_of, innermost

#: How many ordinary samples a check starts with.
SAMPLES = 3
#: The number of the sample, larger than those, at which memory is planned.
PLANNING = SAMPLES
_BATCH = (2, 3, 2, 2)
_LENGTH = (7, 16, 33, 64)
#: Lengths that models demand: of small images, of large ones, and of audio.
_DEMANDED = (64, 96, 128, 224), (224, 256, 224, 224), (4000, 8000, 16000, 16000)
#: Tried last: multiples of all small numbers, a few frames of audio, and large tiles.
_RARE = (60, 120, 180, 120), (840, 840, 840, 840), (512, 512, 1024, 512)
#: Networks that halve an image five times need a multiple of this.
_STRIDE = 32
#: At most this many dimensions get distinct sizes, and are tried both as batch and as length.
_FEW = 8
#: The most elements of one input, unless the model or the user asks for more.
MOST_ELEMENTS = 1 << 24

Dims = dict[str, int]


@dataclass(frozen=True)
class Style:
    """One way to choose sizes. Several are tried, as models have undeclared constraints."""

    distinct: bool = True
    single_batch: bool = False
    #: Lengths for each sample, where the small ones will not do.
    lengths: tuple[int, ...] = _LENGTH
    #: A dimension that is a batch though it looks like a length, or the reverse.
    swapped: str = ""

    @property
    def step(self) -> int:
        """What lengths are taken to be a multiple of."""
        return 1 if self.lengths[0] < _STRIDE else math.gcd(*self.lengths)


class Sizes:
    """The dimensions of a model's inputs, and the sizes to try for them."""

    def __init__(
        self,
        inputs: Sequence[pb.ValueInfoProto],
        fixed: Mapping[str, int],
        shapes: Mapping[str, Sequence[int]],
        demanded: Mapping[str, Mapping[int, int]],
    ) -> None:
        """`fixed` and `shapes` are the caller's; `demanded` has each input's forced axes."""
        self.dims = {value.name: input_dims(value) for value in inputs}
        #: Each dynamic dimension, and whether it is a batch.
        self._symbols: dict[str, bool] = {}
        self._fixed: Dims = {}
        for name, dims in self.dims.items():
            for axis, dim in enumerate(dims):
                if isinstance(dim, str):
                    self._symbols[dim] = self._symbols.get(dim, True) and _is_batch(dims, axis)
                    if size := demanded[name].get(axis) or demanded[name].get(axis - len(dims)):
                        self._fixed[dim] = size
        for name in shapes.keys() & self.dims.keys():
            pairs = zip(self.dims[name], shapes[name], strict=False)
            self._fixed |= {dim: size for dim, size in pairs if isinstance(dim, str)}
            self.dims[name] = tuple(shapes[name])
        self._fixed |= fixed
        self._sums = self._find_sums()
        #: The dimensions that are neither fixed nor follow from others.
        self.free = [n for n in self._symbols if n not in self._fixed and n not in self._sums]

    def _find_sums(self) -> dict[str, list[list[str]]]:
        """Return the dimensions whose names say that they are a sum of products of others."""
        lengths = [
            name
            for name, batch in self._symbols.items()
            if not batch and name.isidentifier() and "total" not in name.lower()
        ]
        past = [name for name in lengths if is_cache(name)]
        new = [name for name in lengths if not is_cache(name)]
        sums = {}
        for name in self._symbols.keys() - self._fixed.keys():
            terms = [[factor.strip() for factor in term.split("*")] for term in name.split("+")]
            if past and new and re.search(r"total|past.*\+", name.lower()):  # a decoder's mask
                sums[name] = [past[:1], new[:1]]
            elif terms != [[name]] and all(
                factor in self._symbols or factor.isdecimal() for term in terms for factor in term
            ):
                sums[name] = terms
        return dict(sorted(sums.items()))

    def is_batch(self, name: str, style: Style) -> bool:
        return self._symbols[name] != (name == style.swapped)

    def candidates(self, sample: int) -> Iterator[tuple[Style, Dims]]:
        """Yield sizes to try for a sample, distinct ones first."""
        tried: list[Dims] = []
        for style in self._styles():
            sizes = self.of(style, sample)
            if sizes not in tried and (not tried or self.largest(sizes) <= MOST_ELEMENTS):
                tried.append(sizes)
                yield style, sizes

    def _styles(self) -> Iterator[Style]:
        usual = (_LENGTH, *_DEMANDED)
        for lengths in usual:
            for single in (False, True):
                if len(self.free) <= _FEW:
                    yield Style(True, single, lengths)
                yield Style(False, single, lengths)
        yield Style(False, False, (2, 3, 4, 2))
        yield from (Style(False, False, lengths) for lengths in _RARE)
        for name in self.free[:_FEW]:
            yield from (Style(False, False, lengths, name) for lengths in usual)
        yield Style(False, True, (1, 1, 1, 1))

    def of(self, style: Style, sample: int) -> Dims:
        sizes: Dims = {}
        taken = set()
        for name in self._symbols:
            batch = self.is_batch(name, style)
            size = (1 if style.single_batch else _BATCH[sample]) if batch else style.lengths[sample]
            while style.distinct and size > 1 and size in taken:
                size += 1 if batch or style.step == 1 else _STRIDE
            sizes[name] = self._fixed.get(name, size)
            if name not in self._sums:
                taken.add(sizes[name])
        return self.changed(sizes, {})

    def changed(self, sizes: Mapping[str, int], changes: Mapping[str, int]) -> Dims:
        """Return `sizes` with `changes`, and with the dimensions that follow from them."""
        sizes = {**sizes, **changes}
        for name, terms in self._sums.items():
            if name not in changes:
                sizes[name] = sum(
                    math.prod(sizes[f] if f in sizes else int(f) for f in term) for term in terms
                )
        return sizes

    def shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else sizes[str(dim)] for dim in self.dims[name])

    def largest(self, sizes: Mapping[str, int]) -> int:
        return max((math.prod(self.shape(name, sizes)) for name in self.dims), default=0)

    def lengths(self, sizes: Mapping[str, int]) -> Dims:
        """Return the sizes of the dimensions that look like lengths."""
        return {name: sizes[name] for name, batch in self._symbols.items() if not batch}


def is_cache(dim: str) -> bool:
    """Say whether a dimension is named as the length of a decoder's cache, which starts empty."""
    return "past" in dim.lower()


def _is_batch(dims: tuple[Dim, ...], axis: int) -> bool:
    name = str(dims[axis])
    if "batch" in name.lower() or (axis == 0 and (len(dims) > 1 or name == "N")):
        return True
    # A recurrent state is [layers, batch, width].
    layers = dims[0] if len(dims) == 3 and isinstance(dims[2], int) else None
    return isinstance(layers, int) and layers > 1 and name.endswith("_dim1")


def input_dims(value: pb.ValueInfoProto) -> tuple[Dim, ...]:
    """Return the dimensions of the tensors in an input, each a number or a name."""
    proto = innermost(value.type)
    dims = facts_of(proto).dims if proto.HasField("tensor_type") else ()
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


def _sized(model: Model, values: Mapping[str, Any]) -> Iterator[tuple[str, int, str]]:
    for value in model.inputs:
        shape = getattr(values.get(value.name), "shape", ())
        for dim, size in zip(input_dims(value), shape, strict=False):
            if isinstance(dim, str):
                yield dim, size, value.name


def dims_of(model: Model, values: Mapping[str, Any]) -> Dims:
    """Return the size of each dynamic dimension in a set of inputs."""
    return {dim: size for dim, size, _ in _sized(model, values)}


def clashes(model: Model, values: Mapping[str, Any]) -> list[str]:
    """Return a warning for each dimension to which a set of inputs gives several sizes."""
    first = {(dim, size): name for dim, size, name in reversed(list(_sized(model, values)))}
    return [
        f"the feeds give the dimension '{dim}' more than one size: "
        + some(f"{size} in '{name}'" for (d, size), name in sorted(first.items()) if d == dim)
        for dim, count in sorted(Counter(dim for dim, _ in first).items())
        if count > 1
    ]
