"""`graphcut inspect`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from graphcut.analysis import survey
from graphcut.analysis.footprint import best_order, sizes_of
from graphcut.analysis.survey import CutPlace, Module
from graphcut.analysis.timeline import Tensor, Timeline, build_timeline
from graphcut.api.context import CommandContext, open_context
from graphcut.api.options import InputOptions, PathLike
from graphcut.api.parts import Part, describe_parts
from graphcut.api.pictures import Flow, Pictures, flows_between
from graphcut.execute.folder import Folder
from graphcut.ir.proto import pb
from graphcut.ir.values import show_type

_LARGEST, _POINTS = 20, 60


@dataclass(frozen=True)
class PeakBytes:
    """Activations. The first three speak of the graph as written."""

    estimated: int
    #: The estimate for the best order of a quick search.
    best_found: int
    lower_bound: int
    #: In a default session, or for a split the highest of its parts'; None where nothing ran.
    measured: int | None


@dataclass(frozen=True)
class InspectResult:
    """A model or, if `parts` is not empty, a split folder taken as one model."""

    path: Path
    #: The type and shape of each, as text.
    inputs: dict[str, str]
    outputs: dict[str, str]
    nodes: int
    weight_bytes: int
    dims: dict[str, int]
    modules: list[Module]
    dead_nodes: list[str]
    control_edges: list[tuple[str, str]]
    pins: int
    cuts: list[CutPlace]
    peak_bytes: PeakBytes
    #: The provider that `measured` is for.
    provider: str | None
    peak_node: str | None
    alive_at_peak: list[Tensor]
    #: The estimate from start to end, as the highest of each of up to 60 stretches.
    timeline: list[int]
    unknown_sizes: int
    parts: list[Part]
    flows: list[Flow]
    #: Commands that would help, each with a comment that says how.
    suggestions: list[str]
    warnings: list[str]
    _pictures: Pictures | None = field(default=None, repr=False, compare=False)


def inspect(path: PathLike, *, run: bool = True, **options: Unpack[InputOptions]) -> InspectResult:
    """Describe a model or a split folder. Without `run`, onnxruntime is not used."""
    with open_context(
        path, options, InputOptions, Folder(Path(path)) if Path(path).is_dir() else None
    ) as context:
        model, probe = context.reference, context.probe
        probe.may_run = run
        if run:
            _ = context.runtime.provider
        facts = probe.sized(model.index.names)
        parts, flows = [], []
        if context.folder:
            parts = describe_parts(
                facts, context.folder.manifest, context.folder.models, estimate=True
            )
            flows = flows_between(context.folder.manifest, facts)
        seen = [
            probe.observe(m, run=True)
            for m in (context.folder.models if context.folder else [model])
            if run
        ]
        if None in seen:
            context.warn("memory was not measured, as onnxruntime does not load the model")
        peaks = [each.measured.peak for each in seen if each and each.measured]
        measured = max(peaks) if run and len(peaks) == len(seen) else None

        index, sizes = model.index, sizes_of(model.index, facts)
        timeline = build_timeline(model, facts, index.order if parts else None)
        best = best_order(model, facts, effort=0.2)
        peak = PeakBytes(timeline.peak, best.peak, best.bound, measured)
        top = timeline.bytes.index(timeline.peak) if timeline.bytes else None
        live = index.dag.live()
        dead = [index.label(node) for node in index.order if node not in live]
        modules = survey.modules(model, facts)
        stretch = max(-(-len(timeline.bytes) // _POINTS), 1)
        return InspectResult(
            path=context.path,
            inputs=_signature(model.inputs),
            outputs=_signature(model.graph.output),
            nodes=len(index.nodes),
            weight_bytes=model.weight_bytes(),
            dims=probe.dims,
            modules=modules,
            dead_nodes=dead,
            control_edges=model.control_edges,
            pins=len(model.pins),
            cuts=[] if parts else survey.cut_places(model, facts),
            peak_bytes=peak,
            provider=None if measured is None else context.runtime.provider,
            peak_node=None if top is None else timeline.nodes[top],
            alive_at_peak=[] if top is None else timeline.alive(top)[:_LARGEST],
            timeline=[
                max(timeline.bytes[at : at + stretch])
                for at in range(0, len(timeline.bytes), stretch)
            ],
            unknown_sizes=sizes.count(None),
            parts=parts,
            flows=flows,
            suggestions=[] if parts else _suggestions(context, dead, peak, timeline),
            warnings=context.warnings,
            _pictures=Pictures({"as it runs": timeline}, modules, flows),
        )


def _signature(values: Iterable[pb.ValueInfoProto]) -> dict[str, str]:
    return {value.name: show_type(value.type) for value in values}


def _suggestions(
    context: CommandContext, dead: list[str], peak: PeakBytes, timeline: Timeline
) -> list[str]:
    name = shlex.quote(str(context.path))
    found = [f"graphcut prune {name}  # removes the dead nodes"] if dead else []
    if peak.best_found < 0.95 * min(peak.estimated, peak.measured or peak.estimated):
        ratio = peak.estimated / max(peak.best_found, 1)
        found.append(
            f"graphcut topo --mem-efficient {name}  # about {ratio:.1f}x lower, by the estimate"
        )
    if timeline.bytes and 2 * peak.best_found > peak.estimated:
        steps, alive = len(timeline.bytes), timeline.alive(timeline.bytes.index(timeline.peak))
        waiting = (
            t.bytes or 0
            for t in alive
            if t.last - t.first > max(steps // 5, 8) and t.last < steps - 1
        )
        if 2 * sum(waiting) > peak.estimated:
            found.append(
                f"graphcut recompute {name}  # most of the peak waits long for its readers"
            )
    return found
