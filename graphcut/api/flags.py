"""The arguments with which a suggested command works on the same model, at the same sizes."""

from __future__ import annotations

import shlex

from graphcut.api.context import CommandContext


def size_flags(context: CommandContext) -> list[str]:
    """Return flags for the sizes that the caller gave."""
    if files := context.feed_files:
        return ["--feeds", str(files[0])]
    if not (context.settings.feeds or context.settings.dims):
        return []
    dims, assumed = context.probe.dims, context.assumed(context.probe.dims)
    given = (f"{name}={size}" for name, size in dims.items() if name not in assumed)
    return [word for dim in given for word in ("--dim", dim)]


def fit_command(context: CommandContext) -> str:
    return shlex.join(["graphcut", "fit", context.name, *size_flags(context)])
