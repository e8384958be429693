"""From the options that say where models run to the `Setup` that a runtime takes."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence

from graphcut.api.options import PathLike, Settings
from graphcut.errors import InputError
from graphcut.ort.finder import Setup
from graphcut.ort.providers import Environment


def setup_of(settings: Settings) -> Setup:
    environment = Environment(
        _interpreter(settings.python) if settings.python is not None else "",
        _libraries("--plugin", settings.plugins),
        _libraries("--custom-ops", settings.custom_ops),
    )
    options = {
        key: str(int(value) if isinstance(value, bool) else value)
        for key, value in settings.provider_options.items()
    }
    return Setup(environment, options)


def _interpreter(name: PathLike) -> str:
    """Return an absolute path. Links are not followed, or a virtual environment would be lost."""
    path = os.path.expanduser(name)
    if found := shutil.which(path):
        return os.path.abspath(found)
    inside = os.path.join(path, "Scripts" if os.name == "nt" else "bin", "python")
    hint = f"\nname its interpreter: {inside}" if shutil.which(inside) else ""
    raise InputError(f"--python: '{os.fspath(name)}' is no executable{hint}")


def _libraries(flag: str, given: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    """Return absolute paths, so that the system loads these files and searches for no others."""
    paths = [given] if isinstance(given, str | os.PathLike) else given
    for path in paths:
        if not os.path.isfile(os.path.expanduser(path)):
            raise InputError(f"{flag}: there is no file '{os.fspath(path)}'")
    return tuple(dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths))
