"""`graphcut inspect`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from graphcut.analysis import survey
from graphcut.analysis.footprint import footprint
from graphcut.analysis.inside import pointing_inside
from graphcut.analysis.listing import ListedNode, list_nodes
from graphcut.analysis.order import best_order
from graphcut.analysis.reachable import Branch
from graphcut.analysis.survey import CutPlace, Module
from graphcut.analysis.timeline import Tensor, Timeline, build_timeline, highest_of
from graphcut.api.context import as_list, open_context
from graphcut.api.flags import size_flags
from graphcut.api.options import InputOptions
from graphcut.api.parts import Part, describe_parts
from graphcut.api.pictures import PartFlow, Pictures, flows_between
from graphcut.api.sources import FolderSource, ModelSource, is_path, on_disk
from graphcut.errors import some
from graphcut.execute.folder import Folder
from graphcut.ir.pins import body_pins
from graphcut.ir.proto import pb
from graphcut.ir.values import show_type
from graphcut.measure.advisor import Advisor
from graphcut.measure.process import ProcessMemory
from graphcut.measure.process_estimate import measured_or_estimated
from graphcut.measure.taken import opened
from graphcut.measure.timeline import measure_in_turn
from graphcut.passes.merge.merge import as_they_run
from graphcut.passes.suggestions import to_convert, to_edit
from graphcut.shown import Result
from graphcut.storage.guard import same_file
from graphcut.storage.split_folder import read_split

#: How many tensors at the peak, and how many points of the timeline, a result lists.
_LARGEST, _POINTS = 20, 60
#: A quick search is enough to say whether ordering would help.
_EFFORT = 0.2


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
class MeasuredRun:
    """The graph that onnxruntime ran, after its fusions. The fields are as in `InspectResult`."""

    peak_node: str
    alive_at_peak: list[Tensor]
    timeline: list[int]


@dataclass(frozen=True)
class InspectResult(Result, shown_by="inspect"):
    """A model or, if `parts` is not empty, a split folder taken as one model."""

    #: None for a model in memory.
    path: Path | None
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
    flows: list[PartFlow]
    #: Commands that would help, each with a comment that says how.
    suggestions: list[str]
    warnings: list[str]
    _pictures: Pictures | None = field(default=None, repr=False, compare=False)
    #: The nodes in bodies and functions.
    nested_nodes: int = 0
    #: The branches that these inputs take, and whose nodes the figures are of.
    branches: list[Branch] = field(default_factory=list)
    #: Those of `dims` that the caller gave no size.
    assumed_dims: list[str] = field(default_factory=list)
    #: None where nothing ran, and where the figures are of a branch.
    measured_run: MeasuredRun | None = None
    #: The nodes that were asked for.
    listed_nodes: list[ListedNode] = field(default_factory=list)
    #: A whole process with default options. None for a split, off the CPU, and with `nodes`.
    process: ProcessMemory | None = None


def inspect(
    path: ModelSource | FolderSource,
    *,
    run: bool = True,
    nodes: str | Sequence[str] | None = None,
    **options: Unpack[InputOptions],
) -> InspectResult:
    """Describe a model or a split folder. Without `run`, onnxruntime is not used.

    With `nodes`, the nodes that match those patterns are listed, and memory is not measured.
    """
    patterns = as_list(nodes)
    with ExitStack() as stack:
        found = stack.enter_context(on_disk(path))
        warnings: list[str] = []
        split = read_split(found, warnings.append) if found.is_dir() else None
        whole, pieces = as_they_run(split) if split else (None, [])
        folder = Folder(found) if split else None
        context = stack.enter_context(
            open_context(found, options, InputOptions, folder, run, whole)
        )
        written = getattr(path, "output", None)  # a result is known by its file, while that is it
        context.in_memory = not is_path(path) and not (written and same_file(written, found))
        context.warnings += warnings
        if split and split.edited:
            stale = f", so {split.manifest.parent} is stale" * split.has_parent
            context.warn(
                f"the part {some(map(repr, split.edited))} was changed after the split{stale}"
            )
        model, probe = context.reference, context.probe
        if run:
            _ = context.runtime.provider
        facts = probe.sized(model)
        parts, flows = [], []
        if split:
            parts = describe_parts(facts, split.manifest, pieces, estimate=True)
            flows = flows_between(split.manifest, facts)
        measured, ran = None, None
        if run and not patterns:
            measured, ran = measure_in_turn(probe, pieces or [model], facts)

        whole, live = model, model.index.dag.live()
        dead = [model.index.label(node) for node in model.index.order if node not in live]
        model, branches = (model, []) if parts else opened(model, probe)
        facts = probe.sized(model)
        ran = None if branches else ran  # in that, a whole branch is one step
        with pointing_inside(context.reference, context.name):
            listed = list_nodes(model, facts, patterns) if patterns else []
        index, buffers = model.index, footprint(model, facts)
        timeline = build_timeline(model, facts, index.order if parts else None)
        best = best_order(model, buffers, _EFFORT)
        peak = PeakBytes(timeline.peak, best.peak, best.bound, measured)
        top = timeline.bytes.index(timeline.peak) if timeline.bytes else None
        modules = survey.modules(model, facts)
        advisor = Advisor(whole, context.name, size_flags(context), probe)
        suggestions = advisor.to_specialize(branches, peak.estimated)
        process = None
        if not (parts or patterns) and (not run or context.runtime.provider.is_host):
            used = peak.estimated if measured is None else measured
            measuring = probe if run else replace(probe, may_measure=False)
            process = measured_or_estimated(measuring, whole, used)
            suggestions += advisor.to_map(process, used)
        suggestions += advisor.to_fit(model, ran or timeline)
        suggestions += advisor.to_reorder(dead, timeline, peak.best_found, measured)
        suggestions += to_convert(whole, context.name, advisor.size_flags)
        suggestions += to_edit(whole, context.name)
        nested = sum(len(graph.nodes) for graph in whole.graphs() if graph is not whole.index)
        return InspectResult(
            path=None if context.in_memory else context.path,
            inputs=_signature(model.inputs),
            outputs=_signature(model.graph.output),
            nodes=len(whole.graph.node),
            weight_bytes=whole.weight_bytes(),
            dims=probe.dims,
            modules=modules,
            dead_nodes=dead,
            control_edges=whole.control_edges,
            pins=len(whole.pins) + body_pins(whole.proto),
            cuts=[] if parts else survey.cut_places(model, facts),
            peak_bytes=peak,
            provider=None if measured is None else context.runtime.provider.name,
            peak_node=None if top is None else timeline.nodes[top],
            alive_at_peak=[] if top is None else timeline.alive(top)[:_LARGEST],
            timeline=highest_of(timeline.bytes, _POINTS),
            unknown_sizes=buffers.unknown,
            parts=parts,
            flows=flows,
            suggestions=[] if parts else suggestions,
            warnings=context.warnings,
            _pictures=Pictures(
                {"as it runs": ran or timeline},
                modules,
                flows,
                probe.dims,
                context.assumed(probe.dims),
                len(index.nodes),
                model.weight_bytes(),
                None if parts or branches else context.name,
            ),
            nested_nodes=nested - body_pins(whole.proto),
            branches=[Branch(b.model.index.label(b.node), b.branch, b.nodes) for b in branches],
            assumed_dims=context.assumed(probe.dims),
            measured_run=_measured_run(ran) if ran else None,
            listed_nodes=listed,
            process=process,
        )


def _measured_run(ran: Timeline) -> MeasuredRun:
    top = ran.bytes.index(ran.peak)
    return MeasuredRun(ran.nodes[top], ran.alive(top)[:_LARGEST], highest_of(ran.bytes, _POINTS))


def _signature(values: Iterable[pb.ValueInfoProto]) -> dict[str, str]:
    return {value.name: show_type(value.type) for value in values}
