"""The small text files that users write: tags files, op lists and manifests."""

from __future__ import annotations

import json
import tomllib
from pathlib import Path
from typing import Any

from graphcut.errors import InputError

#: Far more than any real one, and little enough to parse in seconds.
MAX_TEXT = 64 << 20


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text, whatever its line ends, with no byte-order mark."""
    try:
        if path.stat().st_size > MAX_TEXT:
            raise InputError(f"{path} is too large: the limit for a text file is 64 MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8\nsave it as UTF-8") from None


def read_json(path: Path) -> Any:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content:
                raise InputError(f"{path}: the key '{key}' is given twice")
            content[key] = value
        return content

    try:
        return json.loads(read_text(path), object_pairs_hook=distinct)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: the JSON is nested too deep, or has too long a number") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        where = str(error).replace("end of document", f"line {len(text.splitlines())}")
        raise InputError(f"{path}: not valid TOML: {where}") from None
    except RecursionError:
        raise InputError(f"{path}: the TOML is nested too deep") from None
