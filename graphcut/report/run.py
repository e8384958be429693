"""What `run` prints."""

from __future__ import annotations

from graphcut.api.run import RunResult
from graphcut.errors import some
from graphcut.report.terminal import line, table
from graphcut.units import count


def show(result: RunResult) -> None:
    table(["output", "type"], result.outputs.items())
    for provider in dict.fromkeys(result.providers.values()):
        parts = [part for part, name in result.providers.items() if name == provider]
        line(f"ran {count(len(parts), 'part')} on {provider}: {some(parts)}")
    line(f"wrote {some(result.files)}")
