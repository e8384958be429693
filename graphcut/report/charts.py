"""The data of each chart that charts.js draws."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphcut.analysis.survey import Module
from graphcut.analysis.timeline import Timeline
from graphcut.api.parts import Part
from graphcut.api.pictures import PartFlow
from graphcut.units import count, show_size

#: The most that a chart holds, so that a page opens at once whatever the model's size.
_POINTS, _TENSORS, _MODULES, PARTS, BARS = 2000, 8, 500, 200, 20
_MEASURES = {"weights": "own_bytes", "activations": "activation_bytes", "nodes": "nodes"}


class Chart(NamedTuple):
    #: The function in charts.js.
    name: str
    data: dict[str, Any]


class Bar(NamedTuple):
    name: str
    #: Not finite for NaN, or for no result.
    value: float
    bad: bool


def _line(name: str, timeline: Timeline) -> dict[str, Any]:
    """Downsample to the peak step of each bucket, with the largest tensors alive at it."""
    sizes = timeline.bytes
    bucket = max(-(-len(sizes) // _POINTS), 1)
    steps = [
        max(range(at, min(at + bucket, len(sizes))), key=sizes.__getitem__)
        for at in range(0, len(sizes), bucket)
    ]
    alive: list[list[int]] = [[] for _ in steps]
    room = list(range(len(steps) + 1))  # union-find: the next point that is not full
    left = [sizes[step] for step in steps]
    listed: dict[int, int] = {}
    for number, tensor in enumerate(timeline.tensors):
        point = tensor.first // bucket
        while True:
            while room[point] != point:
                room[point] = room[room[point]]
                point = room[point]
            if point == len(steps) or steps[point] > tensor.last:
                break
            if steps[point] >= tensor.first and (tensor.bytes or 0) <= left[point]:
                left[point] -= tensor.bytes or 0  # as in `Timeline.alive`
                alive[point].append(listed.setdefault(number, len(listed)))
                room[point] += len(alive[point]) == _TENSORS
            point += 1
    return {
        "name": name,
        "measured": timeline.measured,
        "length": len(sizes),
        "peak": sizes.index(timeline.peak) // bucket,
        "steps": steps,
        "bytes": [sizes[step] for step in steps],
        "nodes": [timeline.nodes[step] for step in steps],
        "alive": alive,
        "tensors": [[timeline.tensors[n].name, timeline.tensors[n].bytes] for n in listed],
    }


def timeline(lines: Mapping[str, Timeline], budget: int | None, marked: Sequence[str]) -> Chart:
    """The first line gets a mark where each tensor in `marked` is made."""
    first = next(iter(lines.values()))
    made = {tensor.name: tensor.first for tensor in first.tensors}
    marks = [(made[name], first.bytes[made[name]]) for name in marked if name in made]
    drawn = [_line(name, line) for name, line in lines.items()]
    return Chart("timeline", {"lines": drawn, "budget": budget, "marks": marks})


def curve(
    plans: Sequence[tuple[int, float]],
    measured: Mapping[str, tuple[int, float]],
    budget: int | None,
) -> Chart:
    """`measured` has the peak and the relative time of the `original` and the `result`."""
    return Chart(
        "curve",
        {
            "plans": [{"bytes": peak, "time": 1 + added} for peak, added in plans],
            "measured": [{"name": n, "bytes": b, "time": t} for n, (b, t) in measured.items()],
            "budget": budget,
        },
    )


def parts(all_parts: Sequence[Part], flows: Sequence[PartFlow]) -> Chart:
    place = {part.name: at for at, part in enumerate(all_parts[:PARTS])}
    boxes = [
        {
            "name": p.name,
            "device": p.device,
            "nodes": p.nodes,
            "weights": p.weight_bytes,
            "taken": p.bytes_in,
        }
        for p in all_parts[:PARTS]
    ]
    arcs = [
        {"from": place[flow.source], "to": place[flow.target], "control": not flow.tensors}
        for flow in flows
        if flow.target in place
    ]
    return Chart("parts", {"parts": boxes, "flows": arcs})


def modules(found: Sequence[Module], totals: Mapping[str, int], file: str | None) -> Chart:
    """Keep the largest modules by each measure. They form a tree, as none exceeds its parent.

    `totals` has the whole model's figure for a measure, nodes with no scope included.
    """
    found = list({module.scope: module for module in found}.values())
    listed: dict[Module, int] = {}
    measures = []
    for name, key in _MEASURES.items():
        value = {module: getattr(module, key) for module in found if getattr(module, key)}
        kept: dict[str, Module] = {}
        for module in sorted(value, key=lambda module: -value[module])[:_MODULES]:
            if not module.parent or module.parent in kept:
                kept[module.scope] = module
        top = sum(size for module, size in value.items() if not module.parent)
        rest = {
            "(smaller modules)": top - sum(value[m] for m in kept.values() if not m.parent),
            "(no scope)": totals.get(name, top) - top,
        }
        unknown = sum(2 * m.unknown_sizes - m.nodes for m in found if not m.parent) > 0
        if kept and not (unknown and name == "activations"):  # most sizes, in a dynamic model
            measures.append(
                {
                    "name": name,
                    "key": key,
                    "all": len(value),
                    "shown": [listed.setdefault(module, len(listed)) for module in kept.values()],
                    "rest": [item for item in rest.items() if item[1] > 0],
                }
            )
    tiles = [
        _tile(module) | {"tag": split_command(module.scope, [module], totals["nodes"], file)}
        for module in listed
    ]
    return Chart("modules", {"modules": tiles, "measures": measures})


def split_command(pattern: str, group: Sequence[Module], nodes: int, file: str | None) -> str:
    """Return the command that cuts modules out of a model of `nodes` nodes, if one would."""
    computes = any(module.activation_bytes or module.unknown_sizes for module in group)
    if not file or not computes or sum(module.nodes for module in group) == nodes:
        return ""
    tag = re.sub(r"\W+", "_", pattern).strip("_") or "module"
    return shlex.join(["graphcut", "split", file, "--tag", f"{tag}={pattern}"])


def _tile(module: Module) -> dict[str, Any]:
    about = [
        f"{module.scope}: {count(module.nodes, 'node')}",
        f"{show_size(module.own_bytes)} of weights",
        f"{show_size(module.shared_bytes)} more shared" * bool(module.shared_bytes),
        f"{show_size(module.activation_bytes)} of activations" * bool(module.activation_bytes),
        f"{count(module.unknown_sizes, 'tensor')} of unknown size" * bool(module.unknown_sizes),
    ]
    return {
        "scope": module.scope,
        "parent": module.parent,
        "about": ", ".join(filter(None, about)),
        **{key: getattr(module, key) for key in _MEASURES.values()},
    }


def errors(bars: Sequence[Bar], axis: str, kinds: tuple[str, str], shares: bool = False) -> Chart:
    """`bars` come worst first. `kinds` names the bad ones and the others."""
    shown = [bar._asdict() for bar in bars[:BARS]]
    return Chart("errors", {"bars": shown, "axis": axis, "kinds": kinds, "shares": shares})
