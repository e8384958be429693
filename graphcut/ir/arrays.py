"""Tensors as numpy arrays. The common cases are handled here, as `import onnx` takes a second."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from graphcut.ir.proto import pb
from graphcut.ir.values import ELEMENT_TYPES

Array = npt.NDArray[Any]
_T = pb.TensorProto
_DTYPES: dict[int, np.dtype[Any]] = {
    element: np.dtype(name)
    for element, name in {
        _T.FLOAT: "float32",
        _T.DOUBLE: "float64",
        _T.FLOAT16: "float16",
        _T.BOOL: "bool",
        _T.INT8: "int8",
        _T.INT16: "int16",
        _T.INT32: "int32",
        _T.INT64: "int64",
        _T.UINT8: "uint8",
        _T.UINT16: "uint16",
        _T.UINT32: "uint32",
        _T.UINT64: "uint64",
    }.items()
}
#: The fields that list a type's elements as they are.
_FIELDS: dict[int, str] = {_T.FLOAT: "float_data", _T.INT32: "int32_data", _T.INT64: "int64_data"}


def dtype_of(element: int) -> np.dtype[Any]:
    if element in _DTYPES:
        return _DTYPES[element]
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(element)


def to_array(tensor: pb.TensorProto) -> npt.NDArray[Any]:
    """Return the elements of a tensor that holds them itself."""
    element = tensor.data_type
    if element in _DTYPES and tensor.HasField("raw_data"):
        stored = np.frombuffer(tensor.raw_data, _DTYPES[element].newbyteorder("<"))
        return stored.astype(_DTYPES[element], copy=False).reshape(tensor.dims)
    if element in _FIELDS:
        return np.array(getattr(tensor, _FIELDS[element]), _DTYPES[element]).reshape(tensor.dims)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def to_tensor(array: npt.NDArray[Any], element: int) -> pb.TensorProto:
    """Return a tensor of a type that numpy has."""
    data = array.astype(_DTYPES[element].newbyteorder("<")).tobytes()
    return pb.TensorProto(data_type=element, dims=array.shape, raw_data=data)


def tensor_of(array: npt.NDArray[Any], name: str = "") -> pb.TensorProto:
    """Return an array of any type as a tensor. Only the rarer types need the onnx package."""
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1:
        tensor = to_tensor(array, ELEMENT_TYPES[array.dtype.name])
    else:
        from onnx import numpy_helper

        tensor = numpy_helper.from_array(array)
    if name:
        tensor.name = name
    return tensor
