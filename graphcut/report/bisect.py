"""What `bisect` prints."""

from __future__ import annotations

import math

from graphcut.check.bisect_result import BisectResult, Culprit
from graphcut.report import ranking
from graphcut.report.terminal import figure, line, show_cpu_nodes, show_device, table
from graphcut.units import count

#: The most rows of the two tables, so that both fit on a screen; --json has them all.
_CULPRITS, _MODULES = 6, 40


def _row(culprit: Culprit) -> list[str]:
    notes = [f"together with {count(len(culprit.includes), 'other node')}"] * bool(culprit.includes)
    if culprit.reference_node not in (None, culprit.node):
        notes.append(f"the reference calls it {culprit.reference_node}")
    crash = "CRASH: " * (culprit.kind == "crash")
    note = crash + culprit.problem if culprit.problem else "; ".join(notes)
    return [culprit.node, culprit.op, figure(culprit.error), figure(culprit.max_abs_error), note]


def sides(result: BisectResult) -> str:
    where = show_device(result.provider, result.device, result.python, result.onnxruntime)
    same = result.compared == "models" and result.reference_provider == result.provider
    providers = where if same else result.reference_provider, where
    texts = {
        "models": f"two models on {' and '.join(dict.fromkeys(providers))}",
        "providers": " against ".join(providers[::-1]),
        "optimisations": f"optimisations off and on, on {where}",
    }
    return texts[result.compared]


def summary(result: BisectResult) -> str:
    found = count(len(result.culprits), "culprit") if result.culprits else "no culprit"
    how = "errors accumulated" if result.accumulate else "each on the reference's values"
    return f"{found} among {count(result.nodes, 'node')}, {how} ({sides(result)})"


def worst_first(result: BisectResult) -> list[Culprit]:
    if result.accumulate:  # the first is then the one to look at
        return result.culprits
    return sorted(result.culprits, key=lambda c: -(math.inf if c.error is None else c.error))


def show_culprits(result: BisectResult) -> None:
    if culprits := worst_first(result):
        table(
            ["culprit", "op", ">error", ">largest difference", ""], map(_row, culprits), _CULPRITS
        )
        line()


def show_modules(result: BisectResult) -> None:
    rows = [
        [m.scope or "(no scope)", m.nodes, m.culprits, figure(m.error), figure(m.max_abs_error)]
        for m in result.modules
    ]
    table(["scope", ">nodes", ">culprits", ">error", ">largest difference"], rows, _MODULES)


def headline(result: BisectResult) -> str:
    worst = result.culprits if result.search else worst_first(result)
    found = count(len(worst), "culprit") if worst else "no culprit"
    found += f", led by {worst[0].node}" if worst else ""
    return f"{found} ({sides(result)})"


def show(result: BisectResult) -> None:
    if result.search:
        ranking.show(result, result.search, sides(result))
    else:
        show_culprits(result)
        show_modules(result)
        if result.provider != "cpu":
            line(show_cpu_nodes(result.cpu_nodes))
        line(summary(result))
    if command := result.reproduce_with:
        line(f"reproduce with: {command}")
