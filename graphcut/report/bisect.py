"""What `bisect` prints."""

from __future__ import annotations

import math
import shlex

from graphcut.api.bisect_result import BisectResult, Culprit
from graphcut.report import ranking
from graphcut.report.terminal import figure, line, show_cpu_nodes, show_device, table
from graphcut.units import count

#: The most rows of the two tables, so that both fit on a screen; --json has them all.
_CULPRITS, _MODULES = 6, 40


def _row(culprit: Culprit) -> list[str]:
    before = f"with {count(len(culprit.includes), 'node')} before it" if culprit.includes else ""
    note = f"CRASH: {culprit.problem}" if culprit.kind == "crash" else culprit.problem or before
    return [culprit.node, culprit.op, figure(culprit.error), figure(culprit.max_abs_error), note]


def _sides(result: BisectResult) -> str:
    where = show_device(result.provider, result.device, result.python, result.onnxruntime)
    same = result.compared == "models" and result.reference_provider == result.provider
    providers = where if same else result.reference_provider, where
    sides = {
        "models": f"two models on {' and '.join(dict.fromkeys(providers))}",
        "providers": " against ".join(providers[::-1]),
        "optimisations": f"optimisations off and on, on {where}",
    }
    return sides[result.compared]


def summary(result: BisectResult) -> str:
    found = count(len(result.culprits), "culprit") if result.culprits else "no culprit"
    how = "errors accumulated" if result.accumulate else "each on the reference's values"
    return f"{found} among {count(result.nodes, 'node')}, {how} ({_sides(result)})"


def _show_nodes(result: BisectResult) -> None:
    if result.culprits:
        culprits = result.culprits  # with errors accumulated, the first is the one to look at
        if not result.accumulate:
            culprits = sorted(culprits, key=lambda c: -(math.inf if c.error is None else c.error))
        table(["culprit", "op", ">error", ">max abs", ""], map(_row, culprits), _CULPRITS)
        line()
    rows = [
        [m.scope or "(none)", m.nodes, m.culprits, figure(m.error), figure(m.max_abs_error)]
        for m in result.modules
    ]
    table(["scope", ">nodes", ">culprits", ">error", ">max abs"], rows, _MODULES)
    if result.provider != "cpu":
        line(show_cpu_nodes(result.cpu_nodes))
    line(summary(result))


def show(result: BisectResult) -> None:
    if result.search:
        ranking.show(result, result.search, _sides(result))
    else:
        _show_nodes(result)
    if folder := result.reproducer:
        models = (
            ["candidate.onnx"]
            if result.compared == "providers"
            else ["reference.onnx", "candidate.onnx"]
        )
        command = ["graphcut", "validate", *(str(folder / name) for name in models)]
        command += ["--feeds", str(folder / "inputs.npz")]
        command += ["--provider", result.provider] * (result.provider != "cpu")
        command += ["--python", result.python] if result.python else []
        line(f"reproduce with: {shlex.join(command)} --rtol 0 --atol 0")
