"""The command that shows the fault in a reproducer that `bisect` wrote."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from graphcut.api.options import Settings
from graphcut.api.setup import setup_of
from graphcut.check.bisect_result import Sides
from graphcut.check.reproducer import FILES
from graphcut.ort.providers import AUTO, CPU, Provider


def reproducing_command(
    folder: Path, compared: Sides, pair: tuple[Provider, Provider], settings: Settings
) -> str:
    """Return a command that runs both sides where they ran, with the same libraries and options."""
    start = os.path.join(os.curdir, folder) if str(folder).startswith("-") else folder
    reference, candidate, feeds = (os.path.join(start, file) for file in FILES)
    first, second = pair
    if compared == "providers" and first.name == CPU and not first.environment.python:
        words = ["validate", candidate, "--provider", second.name]
    elif first == second:
        words = ["validate", reference, candidate]
        is_default = second.name == CPU and settings.provider == AUTO
        words += [] if is_default else ["--provider", second.name]
    else:  # `validate` has no way to put two models on two providers
        words = ["bisect", reference, candidate, "--providers", f"{first.name},{second.name}"]
    setup = setup_of(settings)
    flags = {
        "--feeds": [feeds],
        "--python": [setup.environment.python] if setup.environment.python else [],
        "--plugin": setup.environment.plugins,
        "--custom-ops": setup.environment.custom_ops,
        "--provider-option": [f"{key}={value}" for key, value in setup.options.items()],
        "--seed": [str(settings.seed)] if settings.seed else [],
    }
    words += [word for flag, values in flags.items() for value in values for word in (flag, value)]
    return shlex.join(["graphcut", *words, "--rtol", "0", "--atol", "0"])
