"""Whole commands to suggest, made from the one that the user typed."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from itertools import count

import click

#: Flags that name a side output, which a suggested command must not overwrite.
_SIDE_OUTPUTS = ("--html", "--junit", "--save-sample", "--reproducer", "--repair")


def typed() -> list[str]:
    """Return the words of the command that is running; none if Python called graphcut."""
    context = click.get_current_context(silent=True)
    return list(context.obj or ()) if context else []


def again(*flags: str, command: str = "", without: Collection[str] = ()) -> str:
    """Return the typed command, or another with its arguments, with `flags` added.

    `without` are flags with a value to leave out. In Python, only `flags` are returned.
    """
    if not (words := typed()):
        return shlex.join(flags)
    dropped, kept = {*_SIDE_OUTPUTS, *without}, []
    rest = iter(words[1:])
    for word in rest:
        if word == "--":
            flags = (*flags, word, *rest)
        elif word in dropped:
            next(rest, None)
        elif word.partition("=")[0] not in dropped:
            kept.append(word)
    return shlex.join(["graphcut", command or words[0], *kept, *flags])


def unused_name(stem: str, suffix: str) -> str:
    """Return a file name for a suggested command, so that following it replaces nothing."""
    names = (f"{stem}{number if number > 1 else ''}{suffix}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def split_comment(suggestion: str) -> tuple[str, str]:
    """Return a command and the comment after it. A name in either may hold a `#`."""
    for mark in re.finditer("  # ", suggestion):
        with suppress(ValueError):  # the mark is inside quotes
            shlex.split(suggestion[: mark.start()])
            return suggestion[: mark.start()], suggestion[mark.end() :]
    return suggestion, ""
