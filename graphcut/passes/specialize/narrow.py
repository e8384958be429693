"""Fixing the sizes and values of a model's inputs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from graphcut.analysis.infer import ANONYMOUS
from graphcut.errors import InputError, nearest, some
from graphcut.inputs.datasets import Feeds
from graphcut.inputs.feeds import DataSet, load_feeds
from graphcut.inputs.sizes import MOST_ELEMENTS, check_dims, input_dims
from graphcut.ir import walk
from graphcut.ir.arrays import dtype_of, tensor_of
from graphcut.ir.contract import Contract
from graphcut.ir.model import Model
from graphcut.ir.ops.registry import CONTRIB
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import Dim, ValueFacts, facts_of, innermost, show_type
from graphcut.passes.pipeline import Outcome, PassContext

#: None leaves an axis as it is.
Shape = Sequence[int | None]


@dataclass(frozen=True)
class Narrow:
    name: ClassVar[str] = "narrow"
    dims: Mapping[str, int]
    #: The inputs that were given a shape; an axis that stays dynamic has its name.
    shapes: Mapping[str, tuple[Dim, ...]]
    #: As a session takes them.
    values: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        model: Model,
        dims: Mapping[str, int],
        shapes: Mapping[str, Shape],
        values: Mapping[str, Any],
        warn: Callable[[str], None],
    ) -> Narrow:
        """Check what the user asked for. An input's size holds for all that share the dimension."""
        check_dims(model, dims)
        declared = {name: tensor_input(model, name) for name in (*shapes, *values)}
        sizes = _Sizes(dims)
        for name, shape in shapes.items():
            sizes.take(declared[name], shape, "--shape")
        arrays = {name: _as_array(name, value) for name, value in values.items()}
        for name in sorted(arrays, key=lambda name: not arrays[name].ndim):
            if not arrays[name].ndim:
                arrays[name] = _filled(declared[name], arrays[name], sizes.of(declared[name]))
            sizes.take(declared[name], arrays[name].shape, "--value")
        for dim, found in sizes.clashes.items():
            warn(f"the dimension '{dim}' is given several sizes: {some(sorted(found))}")
        whole = {name: tuple(sizes.of(declared[name])) for name in shapes}
        for tensor in model.graph.initializer:
            if tensor.name in whole.keys() - arrays and not _fits(whole[tensor.name], tensor.dims):
                raise InputError(
                    f"the input '{tensor.name}' has a default of shape {list(tensor.dims)}, "
                    "which --shape cannot change\ngive it a --value instead"
                )
        try:
            fed = load_feeds(arrays, [], model.feedable)[0]
        except InputError as error:
            raise InputError(str(error).replace("feeds", "--value", 1)) from None
        known = {dim for value in model.inputs for dim in input_dims(value)}
        return cls({dim: n for dim, n in sizes.dims.items() if dim in known}, whole, fed)

    @property
    def contract(self) -> Contract:
        sizes = {name: ValueFacts(dims=shape).shape for name, shape in self.shapes.items()}
        whole = {name: shape for name, shape in sizes.items() if shape is not None}
        return Contract(dims=self.dims, shapes=whole, values=self.values)

    def feeds(self, model: Model, given: Feeds) -> DataSet:
        """Return the user's feeds with the fixed values, if they have the fixed sizes."""
        required = [value for value in model.inputs if value.name not in self.values]
        return load_feeds(given, required, model.feedable).map(partial(self._completed, required))

    def _completed(
        self, required: list[pb.ValueInfoProto], values: dict[str, Any]
    ) -> dict[str, Any]:
        for value in required:
            wanted, fed = self.shape_of(value), values.get(value.name)
            if (
                isinstance(fed, np.ndarray)
                and len(wanted) == fed.ndim
                and not _fits(wanted, fed.shape)
            ):
                raise InputError(
                    f"the feeds have '{value.name}' at {list(fed.shape)}, and it is being fixed "
                    f"at [{', '.join(map(str, wanted))}]\ngive feeds of that size, or none"
                )
        return {**values, **self.values}

    def shape_of(self, value: pb.ValueInfoProto) -> tuple[Dim, ...]:
        """Return an input's dimensions, with numbers for those that are fixed."""
        named = (
            self.dims.get(dim, dim) if isinstance(dim, str) else dim for dim in input_dims(value)
        )
        return self.shapes.get(value.name, tuple(named))

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        edit, required = Rewriter(model), {value.name for value in model.inputs}
        graph, inputs = model.graph, []
        edit.remove_weights(self.values.keys())
        for value in map(walk.copied, graph.input):
            if value.name in self.values:
                dtype = dtype_of(value.type.tensor_type.elem_type)
                edit.add_weight(tensor_of(self.values[value.name].astype(dtype), value.name))
                continue
            if value.name in self.shapes or value.name in required:
                set_sizes(value.type, self.shape_of(value))
            inputs.append(value)
        edit.set_inputs(inputs)
        # The declarations are all that is known of a custom op's outputs, so they follow suit.
        custom = (n for n in graph.node if walk.domain(n.domain) not in ("", *CONTRIB))
        written = {name for node in custom for name in node.output}
        declared = [walk.copied(v) for v in (*graph.value_info, *graph.output) if v.name in written]
        for dim in (dim for value in declared for dim in value.type.tensor_type.shape.dim):
            if dim.dim_param in self.dims and dim.dim_param not in ANONYMOUS:
                dim.dim_value = self.dims[dim.dim_param]
        edit.declare(declared)
        return Outcome(edit.finish(), None)


def set_sizes(proto: pb.TypeProto, dims: Sequence[Dim]) -> None:
    """Write the numbers among `dims` into the type of a tensor, or of those in a sequence."""
    proto = innermost(proto)
    if not proto.HasField("tensor_type"):
        return
    shape = proto.tensor_type.shape
    if not proto.tensor_type.HasField("shape"):
        if dims and not any(isinstance(size, int) for size in dims):
            return
        shape.SetInParent()
        shape.dim.extend(pb.TensorShapeProto.Dimension() for _ in dims)
    for dim, size in zip(shape.dim, dims, strict=True):
        if isinstance(size, int):
            dim.dim_value = size


def tensor_input(model: Model, name: str) -> pb.ValueInfoProto:
    known = {value.name: value for value in model.feedable}
    if name not in known:
        listed = f"\nits inputs: {some(value.name for value in model.inputs)}"
        raise InputError(f"the model has no input '{name}'{nearest(name, known) or listed}")
    if not known[name].type.HasField("tensor_type"):
        raise InputError(
            f"the input '{name}' is {show_type(known[name].type)}, "
            "and only a tensor's shape or value can be fixed"
        )
    return known[name]


def _as_array(name: str, value: Any) -> Any:
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError(f"the value of '{name}' has rows of different lengths") from None


def _filled(value: pb.ValueInfoProto, number: Any, dims: Sequence[Dim]) -> Any:
    """Return a tensor of the input's shape, with one number in every element."""
    shape = [size for size in dims if isinstance(size, int)]
    if facts_of(value.type).dims is None and len(shape) < len(dims):
        return number
    if len(shape) < len(dims):
        raise InputError(
            f"one number is given for '{value.name}', which is {show_type(value.type)}\n"
            "fix its size too, with --dim or --shape, or give a list or an .npy file"
        )
    if math.prod(shape) > MOST_ELEMENTS:
        raise InputError(f"one number fills at most {MOST_ELEMENTS:,} elements of '{value.name}'")
    return np.full(shape, number)


class _Sizes:
    """The sizes that have been given so far, by dimension and by input."""

    def __init__(self, dims: Mapping[str, int]) -> None:
        self._given, self.dims = dims, {dim: int(size) for dim, size in dims.items()}
        self._own: dict[str, Shape] = {}
        #: Dimensions with several sizes. Exporters do give one name to axes that may differ.
        self.clashes: dict[str, set[int]] = {}

    def take(self, value: pb.ValueInfoProto, shape: Shape, flag: str) -> None:
        if not isinstance(shape, list | tuple) or not all(
            size is None or (isinstance(size, numbers.Integral) and 0 <= int(size) < 2**63)
            for size in shape
        ):
            raise InputError(f"the shape of '{value.name}' is not a list of sizes: {shape!r}")
        shape = [None if size is None else int(size) for size in shape]
        declared = facts_of(value.type).dims
        asked = f"{flag} gives '{value.name}' the shape {shape}".replace("None", "?")
        if declared is None and None in shape:
            raise InputError(f"{asked}, and an input of unknown rank needs all its sizes")
        if any(
            size is None and isinstance(dim, int)
            for dim, size in zip(declared or (), shape, strict=False)
        ):
            raise InputError(
                f"{asked}, and it takes {show_type(value.type)}\n"
                "? keeps an axis dynamic, and cannot free one that is fixed"
            )
        for known in (declared, self._own.get(value.name)):
            if known is not None and not _fits(known, shape):
                takes = show_type(value.type) if known is declared else list(known)
                raise InputError(f"{asked}, and it takes {takes}")
        self._own[value.name] = shape
        for dim, size in zip(input_dims(value) if declared else (), shape, strict=False):
            if not isinstance(dim, str) or size is None or dim in ANONYMOUS:
                continue
            if self._given.get(dim, size) != size:
                raise InputError(f"{asked}, and --dim gives {dim}={self._given[dim]}")
            if dim in self.clashes or self.dims.setdefault(dim, size) != size:
                self.clashes.setdefault(dim, {self.dims.pop(dim, size)}).add(size)

    def of(self, value: pb.ValueInfoProto) -> list[Dim]:
        own = self._own.get(value.name)
        if own is not None and None not in own:
            return list(own)
        dims = (self.dims.get(d, d) if isinstance(d, str) else d for d in input_dims(value))
        return [dim if own is None or own[at] is None else own[at] for at, dim in enumerate(dims)]


def _fits(dims: Sequence[Dim], shape: Shape) -> bool:
    return len(dims) == len(shape) and all(
        size in (None, dim) for dim, size in zip(dims, shape, strict=True) if isinstance(dim, int)
    )
