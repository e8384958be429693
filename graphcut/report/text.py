"""Plain lines and JSON. Control characters from a model or a user are escaped."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import shutil
import sys
import textwrap
from typing import Any, TextIO

import click

#: A blank within a figure: before its unit. `safe` has escaped what stands in for it.
_BEFORE_UNIT, _GLUE = re.compile(r"(?<=\d) (?=(?:[KMGT]iB|B|ms|dB)\b)"), "\0"


def safe(text: object) -> str:
    """Return `text` with control characters escaped."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def columns(stream: TextIO) -> int | None:
    """Return the terminal's width, or None for a pipe or a file."""
    return shutil.get_terminal_size().columns if stream.isatty() else None


def wrapped(text: str, width: int | None) -> list[str]:
    """Break a line between words, as a terminal would break it within a number.

    A line that holds a command stays whole, so that it can be pasted.
    """
    if not width or len(text) <= width or ": graphcut " in text:
        return [text]
    lines = textwrap.wrap(
        _BEFORE_UNIT.sub(_GLUE, text),
        width,
        subsequent_indent="    " if text.startswith(" ") else "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_GLUE, " ") for line in lines]


def notice(kind: str, message: str) -> None:
    """Print an error or a warning, with further lines indented."""
    label, width = f"{kind}:", columns(sys.stderr)
    first, *rest = map(safe, message.split("\n"))
    lines = [f"{label} {first}", *(f"{' ' * len(label)} {more}" for more in rest)]
    text = "\n".join(piece for line in lines for piece in wrapped(line, width)).removeprefix(label)
    if not os.environ.get("NO_COLOR"):
        label = click.style(label, fg="red" if kind == "error" else "yellow", bold=True)
    click.echo(label + text, err=True)


def plain(value: Any) -> Any:
    """Return a result as JSON's types. JSON has no infinity or NaN, so those become null."""
    if dataclasses.is_dataclass(value):
        public = (f.name for f in dataclasses.fields(value) if not f.name.startswith("_"))
        return {name: plain(getattr(value, name)) for name in public}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def print_json(content: dict[str, Any], exit_code: int) -> None:
    json.dump({"ok": exit_code == 0, "exit_code": exit_code, **content}, sys.stdout, indent=2)
    print()


def fail(message: str, exit_code: int, as_json: bool) -> int:
    notice("error", message)
    if as_json:
        print_json({"error": message}, exit_code)
    return exit_code
