"""What `providers` prints."""

from __future__ import annotations

from graphcut.api.providers import ProvidersResult
from graphcut.report.terminal import line, table


def headline(result: ProvidersResult) -> str:
    working = ", ".join(found.name for found in result.providers if found.works)
    return f"onnxruntime {result.onnxruntime} runs on {working}; auto takes {result.auto}"


def show(result: ProvidersResult) -> None:
    rows = [
        [
            found.name,
            found.device,
            found.source,
            "measured" if found.measures_memory else "estimated",
            "yes" if found.follows_pins else "no",
        ]
        for found in result.providers
        if found.works
    ]
    table(["works", "device", "from", "memory", "pins"], rows, None)
    line()
    rows = [
        [found.name, f"{found.problem}" + f"; it needs {found.needs}" * bool(found.needs)]
        for found in result.providers
        if not found.works
    ]
    table(["does not work", "why"], rows, None)
    line()
    where = f" of {result.python}" if result.python else ""
    line(f"onnxruntime {result.onnxruntime}{where}; auto takes {result.auto}")
