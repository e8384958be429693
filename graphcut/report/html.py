"""One self-contained page. Plotly draws it, from figures that page.js builds out of this data."""

from __future__ import annotations

import importlib.util
import json
import math
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from graphcut.analysis.survey import Module
from graphcut.analysis.timeline import Timeline
from graphcut.api.bisect_result import BisectResult
from graphcut.api.pictures import Pictures
from graphcut.errors import InputError
from graphcut.report.text import plain
from graphcut.storage.staging import check_writable, write_text

#: The most that a page holds, so that it opens at once whatever the model's size.
_POINTS, _TENSORS, _MODULES, _PARTS = 2000, 8, 500, 200


def check_page(path: Path) -> None:
    """Raise now, before any work, if the page could not be written afterwards."""
    _plotly()
    check_writable(path)
    if path.exists() and (not path.is_file() or path.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{path} exists and is no page; choose another --html")


def _plotly() -> Path:
    package = importlib.util.find_spec("plotly")
    if package is None or package.origin is None:
        raise InputError("--html needs plotly\ninstall graphcut with its html extra")
    return Path(package.origin).with_name("package_data") / "plotly.min.js"


def _timeline(timeline: Timeline) -> dict[str, Any]:
    """Downsample to the peak step of each bucket, with the largest tensors alive at it."""
    sizes = timeline.bytes
    bucket = max(-(-len(sizes) // _POINTS), 1)
    steps = [
        max(range(at, min(at + bucket, len(sizes))), key=sizes.__getitem__)
        for at in range(0, len(sizes), bucket)
    ]
    alive: list[list[int]] = [[] for _ in steps]
    room = list(range(len(steps) + 1))  # union-find: the next point that is not full
    listed: dict[int, int] = {}
    for number, tensor in enumerate(timeline.tensors):
        point = tensor.first // bucket
        while True:
            while room[point] != point:
                room[point] = room[room[point]]
                point = room[point]
            if point == len(steps) or steps[point] > tensor.last:
                break
            if steps[point] >= tensor.first:
                alive[point].append(listed.setdefault(number, len(listed)))
                room[point] += len(alive[point]) == _TENSORS
            point += 1
    return {
        "steps": steps,
        "bytes": [sizes[step] for step in steps],
        "nodes": [timeline.nodes[step] for step in steps],
        "alive": alive,
        "tensors": [[timeline.tensors[n].name, timeline.tensors[n].bytes] for n in listed],
    }


def _largest(modules: list[Module]) -> list[Module]:
    """Return the largest modules. They form a tree, as none is larger than its parent."""
    kept = {m.scope for m in sorted(modules, key=lambda module: -module.nodes)[:_MODULES]}
    return list({module.scope: module for module in modules if module.scope in kept}.values())


def _errors(result: BisectResult) -> dict[str, Any]:
    """Return a bar for each ranked layer, or else each module, worst first. NaN has no value."""
    if result.search:
        bars = [
            {
                "name": layer.node,
                "value": layer.share if math.isfinite(layer.output_error) else math.inf,
                "culprit": place < len(result.culprits),
                "notes": [
                    *([] if layer.snr_db is None else [f"SNR {layer.snr_db:.1f} dB"]),
                    *filter(None, [layer.detail]),
                ],
            }
            for place, layer in enumerate(result.ranking)
        ]
    else:
        bars = [
            {
                "name": module.scope or "(none)",
                "value": module.error,
                "culprit": bool(module.culprits),
                "notes": [f"{module.culprits} of {module.nodes} nodes at fault"],
            }
            for module in sorted(result.modules, key=lambda module: -module.error)[:_MODULES]
        ]
    return {"shares": bool(result.search), "bars": plain(bars)}


def write_page(path: Path, title: str, summary: str, result: Any) -> None:
    """Write the page for a result; `summary` is what the terminal shows of it."""
    pictures: Pictures = getattr(result, "_pictures", None) or Pictures()
    parts = getattr(result, "parts", [])
    shown = {part.name for part in parts[:_PARTS]}
    recomputed = getattr(result, "recomputed", None)
    data = {
        "title": title,
        "summary": summary,
        "timelines": {
            name: _timeline(timeline)
            for name, timeline in pictures.timelines.items()
            if timeline.bytes
        },
        "modules": [asdict(module) for module in _largest(pictures.modules)],
        "allModules": len(pictures.modules),
        "parts": [[p.name, p.device, p.nodes, p.weight_bytes] for p in parts[:_PARTS]],
        "allParts": len(parts),
        "flows": [asdict(flow) for flow in pictures.flows if flow.target in shown],
        "curve": plain(recomputed.curve) if recomputed else [],
        "errors": _errors(result) if isinstance(result, BisectResult) else None,
    }
    files = resources.files(__package__)
    # With every `<` escaped, no name can end the script element that holds it.
    fields = {
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "plotly": _plotly().read_text(encoding="utf-8"),
        "page": files.joinpath("page.js").read_text(encoding="utf-8"),
    }
    write_text(
        path, Template(files.joinpath("page.html").read_text(encoding="utf-8")).substitute(fields)
    )
