"""ONNX's text serialisations, read and written by onnx itself, which is imported only for them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.proto import pb

#: onnx's format for each suffix. A copy of its registry, which a binary model should not import.
FORMATS = {
    **dict.fromkeys((".onnxtxt", ".onnxtext"), "onnxtxt"),
    **dict.fromkeys((".textproto", ".txtpb", ".prototxt", ".pbtxt"), "textproto"),
    **dict.fromkeys((".json", ".onnxjson"), "json"),
}
#: A text model is parsed whole, in up to 30 times its size of memory.
MAX_TEXT_MODEL = 256 << 20
TOO_LARGE = f"the limit for a model in text is {MAX_TEXT_MODEL >> 20} MiB"
#: Fields that no runtime computes with. A format that drops one gets a warning, not a refusal.
_ANNOTATIONS = frozenset({"doc_string", "metadata_props", "denotation", "quantization_annotation"})
#: A parser quotes the line that it stopped at, which may be the whole file.
_QUOTED_CHARACTERS = 160


def text_format(path: Path) -> str | None:
    return FORMATS.get(path.suffix.lower())


def parse(text: str, form: str) -> pb.ModelProto:
    import onnx

    try:
        with warnings.catch_warnings(action="ignore"):  # that onnxtxt is experimental
            return onnx.load_model_from_string(text, form)
    except RecursionError:
        raise InputError("its bodies are nested too deep: the limit is 31 levels") from None
    except MemoryError:
        raise
    except Exception as error:  # the parsers share no class, and onnx's lets C++ errors through
        raise InputError(f"this is not an ONNX model in {form}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    message = error.args[0] if error.args else ""
    text = message.decode(errors="replace") if isinstance(message, bytes) else str(error)
    lines = [line.strip() for line in text.partition("Available Fields")[0].strip().splitlines()]
    half = _QUOTED_CHARACTERS // 2
    return "\n".join(
        line if len(line) <= _QUOTED_CHARACTERS else f"{line[:half]} ... {line[-half:]}"
        for line in (*lines[:1], *lines[1:][-2:])
    )


def _refusal(path: Path, reason: str) -> InputError:
    return InputError(f"cannot write {path.name}: {reason}\nwrite an .onnx file instead")


def check_size(size: int, path: Path) -> None:
    if size > MAX_TEXT_MODEL:
        raise _refusal(path, f"{TOO_LARGE}, not counting what --external-data moves out")


def serialise(proto: pb.ModelProto, path: Path, warn: Callable[[str], None]) -> bytes:
    """Return the model in the format that `path` names.

    The text is parsed again and compared, as onnx's printers drop what they cannot express.
    """
    import onnx

    form, size = FORMATS[path.suffix.lower()], proto.ByteSize()
    proto.DiscardUnknownFields()
    dropped = ["fields that onnx does not know"] if proto.ByteSize() < size else []
    if form == "onnxtxt" and _simplify_attribute_names(proto):
        dropped.append("punctuation in the names of bodies and constants")
    try:
        text: bytes = onnx.serialization.registry.get(form).serialize_proto(proto)
    except (TypeError, ValueError):
        raise _refusal(path, f"{form} cannot hold the model's text that is not UTF-8") from None
    check_size(len(text), path)
    try:
        again = parse(text.decode(), form)
    except InputError as error:
        detail = str(error).partition(": ")[2]
        raise _refusal(path, f"onnx cannot read back its own {form} of it: {detail}") from None
    lost = _differing_fields(proto, again)
    if essential := lost - _ANNOTATIONS:
        raise _refusal(path, f"{form} cannot hold the model's {some(sorted(essential))}")
    if lost or dropped:
        warn(f"{path.name} leaves out what {form} cannot hold: {some([*sorted(lost), *dropped])}")
    return text


def _simplify_attribute_names(proto: pb.ModelProto) -> bool:
    """Make identifiers of the names of graph and tensor attributes; say whether any changed.

    Nothing refers to these names. onnx prints others in quotes, which its parser then rejects.
    """
    changed = False
    for node in walk.all_nodes(proto):
        for attribute in node.attribute:
            values: list[Any] = [attribute.g, attribute.t, *attribute.graphs, *attribute.tensors]
            for value in values:
                name = re.sub(r"\W|^(?=\d)", "_", walk.text(value.name), flags=re.ASCII)
                if name != value.name:
                    value.name, changed = name, True
    return changed


def _differing_fields(first: pb.ModelProto, second: pb.ModelProto) -> set[str]:
    """Return the names of the fields that differ. An unset scalar equals its default."""
    found = set()
    stack: list[tuple[Any, Any]] = [(first, second)]
    while stack:
        ours, theirs = stack.pop()
        if ours.SerializeToString() == theirs.SerializeToString():
            continue
        same_elements = isinstance(ours, pb.TensorProto) and _same_elements(ours, theirs)
        for field in {field for side in (ours, theirs) for field, _ in side.ListFields()}:
            name = field.name
            a, b = getattr(ours, name), getattr(theirs, name)
            if same_elements and name.endswith(("_data", "data_location")):
                continue
            if field.message_type is None:
                differs = a != b and repr(a) != repr(b)  # NaN equals NaN here
                if field.containing_oneof:
                    differs |= ours.HasField(name) != theirs.HasField(name)
            elif hasattr(a, "DESCRIPTOR"):
                differs = ours.HasField(name) != theirs.HasField(name)
                stack += [] if differs else [(a, b)]
            else:
                differs = len(a) != len(b)
                stack += [] if differs else zip(a, b, strict=True)
            if differs:
                found.add(name)
    return found


def _same_elements(first: pb.TensorProto, second: pb.TensorProto) -> bool:
    """Say whether two inline tensors hold the same numbers, whichever field stores them."""
    import numpy as np
    from onnx.numpy_helper import to_array

    if any(t.data_location or t.data_type == pb.TensorProto.STRING for t in (first, second)):
        return False
    try:
        a, b = to_array(first), to_array(second)
    except (ValueError, TypeError):
        return False
    return a.tobytes() == b.tobytes() or np.array_equal(a, b, equal_nan=True)
