"""The user's own inputs: data sets that are read one sample at a time, and checked."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
from google.protobuf.message import DecodeError

from graphcut import progress
from graphcut.errors import InputError, nearest, some
from graphcut.inputs.datasets import Feeds, Spooled, samples_in, sources
from graphcut.inputs.literals import read_npy
from graphcut.ir.arrays import dtype_of
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of, show_type, type_name
from graphcut.ort.adapt import NARROW
from graphcut.ort.sessions import Values
from graphcut.storage.staging import staged_file
from graphcut.units import count


@dataclass(frozen=True)
class DataSet(Sequence[Values]):
    """Samples that are read whenever they are asked for, so memory does not grow with them."""

    #: The name of each sample, which is its file's if it has one, and how to read it.
    entries: Sequence[tuple[str, Callable[[], Values]]] = ()

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, at: int) -> Values: ...
    @overload
    def __getitem__(self, at: slice) -> DataSet: ...
    def __getitem__(self, at: int | slice) -> Values | DataSet:
        return DataSet(self.entries[at]) if isinstance(at, slice) else self.entries[at][1]()

    def __iter__(self) -> Iterator[Values]:
        return (read() for _, read in self.entries)

    def __add__(self, other: DataSet) -> DataSet:
        return DataSet([*self.entries, *other.entries])

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.entries]

    def scan(self, doing: str) -> Iterator[tuple[str, Values]]:
        """Yield each sample with its name, and show the progress."""
        for done, (name, read) in enumerate(self.entries):
            progress.step(doing, done, len(self))
            yield name, read()

    def map(self, change: Callable[[Values], Values]) -> DataSet:
        """Return the samples as `change` makes them. Its `InputError` gets the sample's name."""

        def changed(name: str, read: Callable[[], Values]) -> Values:
            values = read()
            try:
                return change(values)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

        return DataSet([(name, partial(changed, name, read)) for name, read in self.entries])


def load_feeds(
    feeds: Feeds, required: Sequence[pb.ValueInfoProto], feedable: Sequence[pb.ValueInfoProto]
) -> DataSet:
    """Return the samples of `feeds`. Each is checked against the model's inputs as it is read."""
    if not isinstance(feeds, DataSet):
        found = [
            each
            for source in sources(feeds)
            for each in (
                samples_in(source) if isinstance(source, Path) and source.is_dir() else [source]
            )
        ]
        names = [
            str(source) if isinstance(source, Path) else f"feeds {number}"
            for number, source in enumerate(found, 1)
        ]
        pairs = zip(["feeds"] if isinstance(feeds, Mapping) else names, found, strict=True)
        feeds = DataSet([(name, partial(_read, name, source, required)) for name, source in pairs])
    return feeds.map(lambda values: _checked(values, required, feedable))


def _read(name: str, source: Any, required: Sequence[pb.ValueInfoProto]) -> Values:
    if isinstance(source, Spooled):
        source = source.read()
    elif isinstance(source, Path):
        if source.is_dir():
            return _test_data_set(source, required)
        source = read_npy(source) if source.suffix.lower() == ".npy" else _npz(source)
    if isinstance(source, Mapping):
        return dict(source)
    if len(required) != 1:
        raise InputError(
            f"{name} is one array, and the model takes {count(len(required), 'input')}: "
            f"{some(value.name for value in required)}\nsave inputs by name with numpy.savez"
        )
    return {required[0].name: source}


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
        raise InputError(
            f"{folder} holds no .npz or .npy file, no input_0.pb and no test_data_set folder"
        )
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
