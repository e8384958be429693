"""What `--html` draws, beyond the figures of a result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.survey import Module, modules
from graphcut.analysis.timeline import Timeline, build_timeline
from graphcut.api.context import CommandContext
from graphcut.ir.contract import Contract
from graphcut.ir.model import Model
from graphcut.ir.values import ValueFacts
from graphcut.measure.timeline import measure_in_turn
from graphcut.passes.memory.report import MemoryReport
from graphcut.passes.merge.merge import as_they_run
from graphcut.passes.pipeline import report_of
from graphcut.shown import Report
from graphcut.storage.manifest import Manifest
from graphcut.storage.split_folder import SplitFolder, decoded


@dataclass(frozen=True)
class PartFlow:
    """What goes from one part to another: tensors or, if there are none, a control edge."""

    source: str
    target: str
    tensors: list[str]
    bytes: int | None


@dataclass(frozen=True)
class Pictures:
    timelines: dict[str, Timeline] = field(default_factory=dict)
    modules: list[Module] = field(default_factory=list)
    flows: list[PartFlow] = field(default_factory=list)
    #: The sizes that the figures are for, and those among them that the caller did not give.
    dims: dict[str, int] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)
    #: Those of the model that `modules` are of.
    nodes: int = 0
    weight_bytes: int = 0
    #: The file that `split` can cut those modules out of, if there is one.
    file: str | None = None


def total_bytes(facts: Mapping[str, ValueFacts], names: Iterable[str]) -> int | None:
    sizes = [facts.get(name, ValueFacts()).size for name in names]
    return None if None in sizes else sum(size or 0 for size in sizes)


def flows_between(manifest: Manifest, facts: Mapping[str, ValueFacts]) -> list[PartFlow]:
    flows = []
    maker: dict[str, str] = {}
    for part in manifest.parts:
        taken: dict[str, list[str]] = {}
        for name in filter(maker.__contains__, part.inputs):
            taken.setdefault(maker[name], []).append(name)
        flows += [
            PartFlow(source, part.name, names, total_bytes(facts, names))
            for source, names in taken.items()
        ]
        flows += [PartFlow(source, part.name, [], 0) for source in part.after]
        maker |= dict.fromkeys(part.outputs, part.name)
    return flows


def of_rewrite(
    context: CommandContext, result: Model, contract: Contract, reports: Sequence[Report]
) -> Pictures:
    same_ends = not (contract.subgraph or contract.narrows or contract.subscripts or contract.edits)
    if contract.stages or not same_ends:
        # It cannot be set against the original.
        found = modules(result, symbolic_facts(result))
        return Pictures(
            modules=found, nodes=len(result.graph.node), weight_bytes=result.weight_bytes()
        )
    memory = report_of(MemoryReport, reports)
    known = dict(memory._timelines) if memory and len(memory._timelines) == 2 else None
    return draw(context, result, {"before": context.reference, "after": result}, lines=known)


def of_split(
    context: CommandContext,
    manifest: Manifest,
    parts: Sequence[Model],
    facts: Mapping[str, ValueFacts],
) -> Pictures:
    """Parts leave out what crosses, so the original is not drawn beside them."""
    signature = Model(decoded(manifest.signature or ""))
    whole, parts = as_they_run(SplitFolder(manifest, list(parts), signature))
    pictures = draw(context, whole, {"parts": whole}, parts)
    return replace(pictures, flows=flows_between(manifest, facts), file=context.name)


def draw(
    context: CommandContext,
    result: Model,
    drawn: Mapping[str, Model],
    parts: Sequence[Model] = (),
    lines: dict[str, Timeline] | None = None,
) -> Pictures:
    """Return the pictures of `result`, with a timeline of each of `drawn` unless `lines` has them."""
    # What only a page needs must not add to the command's warnings.
    probe, by_file = replace(context.probe, warn=lambda _: None), not context.settings.pin
    if lines is None:
        lines = {}
        for name, model in drawn.items() if context.settings.validate and not by_file else ():
            if line := measure_in_turn(probe, parts or [model], probe.sized(model))[1]:
                lines[name] = line
    if len(lines) < len(drawn):
        for name, model in drawn.items():
            order = model.index.order if by_file or parts else None
            lines[name] = build_timeline(model, probe.sized(model), order)
    found, assumed = modules(result, probe.sized(result)), context.assumed(probe.dims)
    return Pictures(
        lines, found, [], probe.dims, assumed, len(result.graph.node), result.weight_bytes()
    )
