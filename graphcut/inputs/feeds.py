"""The user's own inputs: `.npz` files, `test_data_set` folders and mappings."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphcut.errors import InputError, nearest, some
from graphcut.ir.arrays import dtype_of
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of, show_type, type_name
from graphcut.ort.adapt import NARROW
from graphcut.ort.sessions import Values
from graphcut.storage.staging import staged_file

Feed = str | os.PathLike[str] | Mapping[str, Any]


def load_feeds(
    feeds: Feed | Sequence[Feed],
    required: Sequence[pb.ValueInfoProto],
    feedable: Sequence[pb.ValueInfoProto],
) -> list[Values]:
    """Return one set of inputs for each source, checked against the model's."""
    samples = []
    for source in [feeds] if isinstance(feeds, str | os.PathLike | Mapping) else feeds:
        found: list[tuple[object, Mapping[str, Any]]]
        if isinstance(source, Mapping):
            found = [("feeds", source)]
        elif (path := Path(source)).is_dir():
            folders = sorted(path.glob("test_data_set*/")) or [path]
            found = [(folder, _test_data_set(folder, required)) for folder in folders]
        else:
            found = [(path, _npz(path))]
        for origin, values in found:
            try:
                samples.append(_checked(values, required, feedable))
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None
    return samples


def save_npz(path: Path, values: Mapping[str, Any]) -> None:
    """Write tensors as an .npz that loads without pickle."""
    if others := [name for name, value in values.items() if not isinstance(value, np.ndarray)]:
        raise InputError(f"an .npz holds only tensors, and {some(map(repr, others))} is not one")
    # `numpy.savez` takes names as keywords, so it would trip over a tensor called `file`.
    with staged_file(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in values.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)


def _npz(path: Path) -> Values:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is no .npz file\nsave inputs by name with numpy.savez")
        with np.load(path) as archive:
            return dict(archive)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are not safe to load\n"
                "save strings with .astype(str), and sequences as a test_data_set folder"
            ) from None
        raise InputError(f"{path} is damaged: {error}") from None


def _test_data_set(folder: Path, required: Sequence[pb.ValueInfoProto]) -> Values:
    files = {
        int(match[1]): file
        for file in folder.iterdir()
        if (match := re.fullmatch(r"input_(\d+)\.pb", file.name))
    }
    if not files and required:
        raise InputError(f"{folder} holds no input_0.pb and no test_data_set folder")
    import onnx
    from onnx import numpy_helper

    names = {value.name for value in required}
    values: Values = {}
    for number, file in sorted(files.items()):
        declared = required[number] if number < len(required) else pb.ValueInfoProto(name=file.stem)
        try:
            data = file.read_bytes()
            match declared.type.WhichOneof("value"):
                case "sequence_type":
                    values[declared.name] = numpy_helper.to_list(
                        onnx.SequenceProto.FromString(data)
                    )
                case "optional_type":
                    values[declared.name] = numpy_helper.to_optional(
                        onnx.OptionalProto.FromString(data)
                    )
                case "map_type":
                    values[declared.name] = numpy_helper.to_dict(onnx.MapProto.FromString(data))
                case _:
                    tensor = pb.TensorProto.FromString(data)
                    by_name = tensor.name in names or (tensor.name and number >= len(required))
                    name = tensor.name if by_name else declared.name
                    values[name] = numpy_helper.to_array(tensor, str(folder))
        except (
            OSError,
            DecodeError,
            ValueError,
            TypeError,
            KeyError,
            onnx.checker.ValidationError,
        ) as error:
            raise InputError(f"{file} cannot be read: {error}") from None
    return values


def _checked(
    values: Mapping[str, Any],
    required: Sequence[pb.ValueInfoProto],
    feedable: Sequence[pb.ValueInfoProto],
) -> Values:
    declared = {value.name: value.type for value in feedable}
    for name in values:
        if name not in declared:
            listed = f"\nits inputs: {some(value.name for value in required)}"
            raise InputError(f"the model has no input '{name}'{nearest(name, declared) or listed}")
    if missing := [
        f"'{v.name}' ({show_type(v.type)})"
        for v in required
        if v.name not in values and not v.type.HasField("optional_type")
    ]:
        raise InputError(f"no value for the input {some(missing)}")
    return {
        name: _tensor(name, value, declared[name])
        if declared[name].HasField("tensor_type")
        else value
        for name, value in values.items()
    }


def _tensor(name: str, value: Any, declared: pb.TypeProto) -> Any:
    fact = facts_of(declared)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"the input '{name}' has rows of different lengths") from None
    dtype = dtype_of(fact.element)
    if fact.element == pb.TensorProto.STRING and array.dtype.kind in "USO":
        array = (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
    elif fact.element in NARROW and array.dtype in (dtype, f"V{dtype.itemsize}", np.float32):
        # An .npz forgets the name of a narrow type, and keeps its bytes.
        array = (array if array.dtype == np.float32 else array.view(dtype)).astype(dtype)
    elif array.dtype.newbyteorder("=") == dtype:
        array = array.astype(dtype, copy=False)
    else:
        array = _cast(name, array, dtype, type_name(fact.element))
    if fact.element in NARROW:
        array = array.astype(np.float32)
    if not array.ndim and fact.dims and set(fact.dims) == {1}:  # a number for a `float[1]`
        array = array.reshape(fact.shape or ())
    if fact.dims is not None and (
        len(fact.dims) != array.ndim
        or any(
            isinstance(dim, int) and dim != size
            for dim, size in zip(fact.dims, array.shape, strict=True)
        )
    ):
        raise InputError(
            f"the input '{name}' has shape {list(array.shape)}, and the model takes {show_type(declared)}"
        )
    return array


def _cast(name: str, array: Any, dtype: np.dtype[Any], wanted: str) -> Any:
    """Convert numbers to the model's type. Floats may be rounded; no other value may change."""
    problem = f"the input '{name}' has type {array.dtype}, and the model takes {wanted}"
    if array.dtype.kind not in "biuf" or wanted == "string":
        raise InputError(problem)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        back = result.astype(array.dtype) if dtype.kind != "c" else result.real
        if array.dtype.kind == "f" and "int" not in wanted and wanted != "bool":
            lost = np.isfinite(array) & ~np.isfinite(back)
        else:  # a negative number survives the way to an unsigned type and back
            lost = (back != array) | (result != array)
    if lost.any():
        raise InputError(f"{problem}, which cannot hold its value {array[lost].flat[0]}")
    return result
