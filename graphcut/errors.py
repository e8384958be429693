"""The errors that graphcut raises on purpose, one for each failing exit code."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class GraphcutError(Exception):
    """Something went wrong in a way that the message explains."""

    exit_code = 2


class MismatchError(GraphcutError):
    """A rewrite failed its check and was not put in place."""

    exit_code = 1


class InputError(GraphcutError):
    """Bad input or usage, or the output could not be written. Nothing changed."""

    exit_code = 2


class GraphError(InputError):
    """The file is a model, but its graph is broken."""


class NoMatchError(InputError):
    """The main graph has no node that matches `pattern`, or no `tensor` of that name or pattern."""

    def __init__(self, message: str, pattern: str = "", tensor: str = "") -> None:
        super().__init__(message)
        self.pattern, self.tensor = pattern, tensor


class CheckError(GraphcutError):
    """The check could not be made: the provider is missing or the reference does not run."""

    exit_code = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        #: What a rewrite would have returned. Its model is written, and not checked.
        self.result = result


def some(names: Iterable[object], limit: int = 6) -> str:
    """Join the first few names for a message, and count the rest."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def nearest(name: str, known: Iterable[str], label: str = "nearest") -> str:
    """Return a second line for a message, with the known names most like `name`, if any."""
    folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), folded, n=3, cutoff=0.5)
    return f"\n{label}: {', '.join(folded[match] for match in close)}" if close else ""
