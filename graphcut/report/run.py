"""What `run` prints."""

from __future__ import annotations

from graphcut.api.run import RunResult
from graphcut.errors import some
from graphcut.report.terminal import line, show_cpu_nodes, show_device, table
from graphcut.units import count


def headline(result: RunResult) -> str:
    return f"wrote {some(result.files, 2)}: {some(result.outputs, 4)}"


def show(result: RunResult) -> None:
    table(["output", "type"], result.outputs.items())
    for provider in dict.fromkeys(result.providers.values()):
        parts = [part for part, name in result.providers.items() if name == provider]
        where = show_device(provider, result.devices[parts[0]])
        if len(result.providers) == 1:
            line(f"ran on {where}")
        else:
            line(f"ran {count(len(parts), 'part')} on {where}: {some(parts)}")
    if set(result.providers.values()) != {"cpu"}:
        line(show_cpu_nodes([node for nodes in result.cpu_nodes.values() for node in nodes]))
    if kept := result.kept_on_device:
        line(f"{count(len(kept), 'value')} stayed on the device between parts: {some(kept, 4)}")
    line(f"wrote {some(result.files)}")
