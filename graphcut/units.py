"""Sizes and counts, as people type and read them."""

from __future__ import annotations

import re
from fractions import Fraction

from graphcut.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Return the bytes in `512MB`, `1.5GiB` or a plain number."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise InputError(f"cannot read the size '{size}'\nwrite it as 512MB, 1.5GiB or plain bytes")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def show_size(size: float | None) -> str:
    """Return `size` bytes in the largest binary unit that fits."""
    if size is None:
        return "unknown"
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            scaled = size / 1024**power
            return f"{scaled:,.{2 if scaled < 10 else 1}f} {unit}"
    return f"{size:.0f} B"


def count(number: int, noun: str) -> str:
    """Return `1 node` or `2 nodes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
