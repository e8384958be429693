"""The value of an input as a user types it: a number, a list, a string or an `.npy` file."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from graphcut.errors import InputError
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of, show_type


def read_npy(path: Path) -> Any:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is no .npy file of numbers or strings: {error}") from None


def parse_value(declared: pb.ValueInfoProto, text: str) -> Any:
    """Read `16000`, `false`, `0.5,1`, `[[1,2]]` or `FILE.npy`. A flat list takes the input's rank."""
    fact = facts_of(declared.type)
    if text.lower().endswith(".npy"):
        return read_npy(Path(text))
    if fact.element == pb.TensorProto.STRING:
        return text
    try:
        words = re.sub(r"[^\[\],\s]+", lambda word: json.dumps(_number(word[0])), text)
        array = np.asarray(json.loads(f"[{words}]" if "," in text and "[" not in text else words))
    except (ValueError, RecursionError):
        raise InputError(
            f"cannot read '{text}' as a value of '{declared.name}', which is "
            f"{show_type(declared.type)}\ngive a number, true or false, a list, or an .npy file"
        ) from None
    if array.ndim == 1 and fact.shape is not None and array.size == np.prod(fact.shape):
        return array.reshape(fact.shape)
    return array


def _number(word: str) -> bool | int | float:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    return int(word) if re.fullmatch(r"[-+]?\d+", word) else float(word)
