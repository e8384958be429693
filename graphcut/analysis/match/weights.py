"""Telling weights apart and measuring how far they moved, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.arrays import Array, to_array
from graphcut.ir.contents import Contents
from graphcut.ir.proto import pb
from graphcut.ir.stored import BITS, stored
from graphcut.ir.values import type_name
from graphcut.ir.walk import Weight

#: The elements that are in memory at once. A multiple of 8, so that every block starts on a byte.
_BLOCK = 1 << 18
#: A fingerprint reads this many elements at the start, the middle and the end of a large weight.
_SAMPLE = 1024
#: A weight this far from its twin, relative to its length, may be its transpose.
_UNRELATED = 0.5

_T = pb.TensorProto
_LISTED_TYPES = {"int": _T.INT64, "float": _T.FLOAT, "string": _T.STRING}


@dataclass(frozen=True)
class Distance:
    #: The length of the difference over that of the first weight.
    relative: float
    max_abs: float
    #: The elements that differ.
    changed: int
    transposed: bool = False


def constant_value(node: pb.NodeProto) -> Weight | None:
    """Return what a Constant node holds, in whichever of its attributes."""
    if not walk.is_op(node, "Constant") or len(node.attribute) != 1:
        return None
    (attribute,) = node.attribute
    if attribute.name in ("value", "sparse_value"):
        return attribute.t if attribute.name == "value" else attribute.sparse_tensor
    kind, value = attribute.name.removeprefix("value_"), walk.attribute_value(attribute)
    if (element := _LISTED_TYPES.get(kind.removesuffix("s"))) is None or value is None:
        return None
    is_list = isinstance(value, list)
    tensor = _T(data_type=element, dims=[len(value)] if is_list else [])
    field = getattr(tensor, f"{_T.DataType.Name(element).lower()}_data")
    field.extend(value if is_list else [value])
    return tensor


def size_of(weight: Weight) -> int:
    return math.prod(weight.dims)


def element_type(weight: Weight) -> int:
    return weight.data_type if isinstance(weight, _T) else weight.values.data_type


def elements(tensor: pb.TensorProto, start: int = 0, stop: int | None = None) -> Array:
    """Return a range of a tensor's elements, flat. `start` is a multiple of 8."""
    stop = size_of(tensor) if stop is None else min(stop, size_of(tensor))
    if tensor.data_type == _T.STRING:
        return np.array(tensor.string_data[start:stop], object)
    try:
        if (where := stored(tensor)) is None:
            return to_array(tensor).ravel()[start:stop]
        bits = BITS[tensor.data_type]
        first, last = start * bits // 8, min((stop * bits + 7) // 8, where.length)
        data = replace(where, offset=where.offset + first, length=max(last - first, 0)).read()
        return to_array(_T(data_type=tensor.data_type, dims=[stop - start], raw_data=data))
    except (ValueError, TypeError, KeyError):
        raise InputError(
            f"the weight '{walk.text(tensor.name)}' is damaged: its data is not "
            f"{type_name(tensor.data_type)}{list(tensor.dims)}"
        ) from None


def _blocks(tensor: pb.TensorProto) -> Iterator[Array]:
    whole = None if stored(tensor) else elements(tensor)
    for at in range(0, size_of(tensor), _BLOCK):
        yield elements(tensor, at, at + _BLOCK) if whole is None else whole[at : at + _BLOCK]


def _content(array: Array) -> Hashable:
    return tuple(array) if array.dtype == object else array.tobytes()


def fingerprint(weight: Weight) -> int:
    """Return a number that equal weights share, however they are stored. It reads only samples."""
    if not isinstance(weight, _T):
        return hash((*weight.dims, fingerprint(weight.values), fingerprint(weight.indices)))
    size = size_of(weight)
    if size <= 3 * _SAMPLE:
        parts = [elements(weight)]
    else:
        starts = (at // 8 * 8 for at in (0, size // 2, size - _SAMPLE))
        parts = [elements(weight, at, at + _SAMPLE) for at in starts]
    return hash((weight.data_type, *weight.dims, *map(_content, parts)))


def likeness(weight: Weight) -> Hashable | None:
    """Return what a weight keeps when it is transposed, reshaped or rounded to float16."""
    size = size_of(weight)
    if not isinstance(weight, _T) or not size or not _is_real(weight):
        return None
    ends = elements(weight, 0, 1)[0], elements(weight, (size - 1) // 8 * 8)[-1]
    with np.errstate(all="ignore"):
        return size, np.array(ends).astype(np.float32).astype(np.float16).tobytes()


def is_equal(one: Weight, other: Weight) -> bool:
    """Whether two weights have the same type, shape and bits. It reads all of them."""
    if list(one.dims) != list(other.dims):
        return False
    if isinstance(one, _T) and isinstance(other, _T):
        if stored(one) and stored(other):  # no need to decode them
            contents = Contents()
            return contents.number(one) == contents.number(other)
        pairs = zip(_blocks(one), _blocks(other), strict=True)
        return one.data_type == other.data_type and all(
            _content(ours) == _content(theirs) for ours, theirs in pairs
        )
    if isinstance(one, _T) or isinstance(other, _T):
        return False
    return is_equal(one.values, other.values) and is_equal(one.indices, other.indices)


def _is_real(tensor: pb.TensorProto) -> bool:
    return tensor.data_type not in (_T.STRING, _T.COMPLEX64, _T.COMPLEX128)


def _is_integer(tensor: pb.TensorProto) -> bool:
    return "int" in type_name(tensor.data_type)


def distance(one: Weight, other: Weight) -> Distance | None:
    """Return how far `other` is from `one`, if their elements correspond."""
    if not (isinstance(one, _T) and isinstance(other, _T) and _is_real(one) and _is_real(other)):
        return None
    if _is_integer(one) != _is_integer(other):  # quantised elements mean nothing without a scale
        return None
    ours, theirs = ([size for size in tensor.dims if size != 1] for tensor in (one, other))
    found = []
    if ours == theirs:
        found.append(_measure(zip(_blocks(one), _blocks(other), strict=True)))
    if len(ours) == 2 and ours == theirs[::-1] and all(d.relative > _UNRELATED for d in found):
        turned = replace(_measure(_transposed(one, other, *ours)), transposed=True)
        found += [turned] if not found or turned.relative <= _UNRELATED else []
    return found[-1] if found else None


def _transposed(
    one: pb.TensorProto, other: pb.TensorProto, rows: int, columns: int
) -> Iterator[tuple[Array, Array]]:
    """Yield rows of `one` with the same columns of `other`, which is mapped if it is on disk."""
    where, dtype = stored(other), elements(other, 0, 1).dtype
    if where and BITS[other.data_type] >= 8:
        whole: Array = np.memmap(where.file, dtype, "r", where.offset, (columns, rows))
    else:
        whole = elements(other).reshape(columns, rows)
    step = max(8, _BLOCK // columns // 8 * 8)
    for at in range(0, rows if columns else 0, step):
        yield elements(one, at * columns, (at + step) * columns), whole[:, at : at + step].T.ravel()


def _measure(blocks: Iterable[tuple[Array, Array]]) -> Distance:
    squared_error = squared_length = largest = 0.0
    changed = 0
    with np.errstate(all="ignore"):
        for one, other in blocks:
            ours, theirs = one.astype(np.float64), other.astype(np.float64)
            differs = one != other if one.dtype == other.dtype else ours != theirs
            if not (finite := np.isfinite(ours)).all():
                differs &= ~(np.isnan(ours) & np.isnan(theirs))
            error = np.where(differs, np.abs(ours - theirs), 0)
            error[np.isnan(error)] = math.inf
            changed += int(np.count_nonzero(differs))
            squared_error += float(error @ error)
            squared_length += float(np.square(ours).sum(where=finite))
            largest = max(largest, float(error.max(initial=0)))
    if not squared_error:
        return Distance(0.0, largest, changed)
    relative = math.sqrt(squared_error / squared_length) if squared_length else math.inf
    return Distance(relative, largest, changed)
