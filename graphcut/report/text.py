"""Plain lines and JSON. Control characters from a model or a user are escaped."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
from typing import Any

import click


def safe(text: object) -> str:
    """Return `text` with control characters escaped."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def notice(kind: str, message: str) -> None:
    """Print an error or a warning, with further lines indented."""
    label = f"{kind}:"
    if not os.environ.get("NO_COLOR"):
        label = click.style(label, fg="red" if kind == "error" else "yellow", bold=True)
    indent = "\n" + " " * (len(kind) + 2)
    click.echo(f"{label} {indent.join(map(safe, message.split(chr(10))))}", err=True)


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
