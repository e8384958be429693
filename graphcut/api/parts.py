"""The parts of a split, as its manifest lists them and as results describe them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphcut.analysis.chain import part_bytes
from graphcut.api.held import HeldModel, model_of
from graphcut.api.pictures import total_bytes
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.passes.memory.report import MemoryReport
from graphcut.passes.pipeline import report_of
from graphcut.passes.split.cut import PartModel, Split
from graphcut.storage.manifest import PARENT, Manifest, PartEntry, file_stems
from graphcut.storage.split_folder import signature_of


@dataclass(frozen=True)
class Part:
    name: str
    file: str
    device: str | None
    nodes: int
    weight_bytes: int
    inputs: list[str]
    outputs: list[str]
    after: list[str]
    #: What it takes from other parts and gives to them, at `dims`; None if a size is unknown.
    bytes_in: int | None
    bytes_out: int | None
    #: Weights, inputs and activation peak at `dims`, in a split by size or from `inspect`.
    estimated_bytes: int | None
    memory: MemoryReport | None
    #: The same in a session with default optimisations; None where the part did not run.
    measured_bytes: int | None = None
    _model: HeldModel | None = field(default=None, repr=False, compare=False)

    @property
    def model(self) -> pb.ModelProto:
        """The part with its weights. One that was written is read at first use."""
        return model_of(self._model)


def manifest_of(split: Split, parent: bool, budget: int | None) -> Manifest:
    entries = []
    for part, stem in zip(split.parts, file_stems(p.name for p in split.parts), strict=True):
        inputs = [value.name for value in part.model.feedable]
        required = {value.name for value in part.model.inputs}
        optional = [name for name in inputs if name not in required]
        outputs = part.model.output_names
        entries.append(
            PartEntry(part.name, f"{stem}.onnx", inputs, outputs, part.after, optional, part.device)
        )
    inputs = [value.name for value in split.whole.inputs]
    read = set(inputs).union(name for entry in entries for name in entry.inputs)
    unread = [value.name for value in split.whole.feedable if value.name not in read]
    outputs = split.whole.output_names
    manifest = Manifest(inputs, outputs, PARENT if parent else None, entries, [], budget, unread)
    return replace(manifest, signature=signature_of(split.whole, crossing_names(manifest), unread))


def describe_parts(
    facts: Facts,
    manifest: Manifest,
    models: Sequence[Model],
    estimate: bool,
) -> list[Part]:
    crossing = crossing_names(manifest)
    return [
        Part(
            name=entry.name,
            file=entry.file,
            device=entry.device,
            nodes=len(model.graph.node),
            weight_bytes=model.weight_bytes(),
            inputs=entry.inputs,
            outputs=entry.outputs,
            after=entry.after,
            bytes_in=total_bytes(facts, crossing.intersection(entry.inputs)),
            bytes_out=total_bytes(facts, crossing.intersection(entry.outputs)),
            estimated_bytes=part_bytes(model, facts) if estimate else None,
            memory=None,
        )
        for entry, model in zip(manifest.parts, models, strict=True)
    ]


def with_reports(part: Part, made: PartModel) -> Part:
    """Add what the passes found out about a part."""
    memory = report_of(MemoryReport, made.reports)
    memory = memory and replace(memory, part=part.name)
    return replace(part, memory=memory, measured_bytes=made.measured_bytes)


def crossing_names(manifest: Manifest) -> set[str]:
    made = {name for entry in manifest.parts for name in entry.outputs if name not in entry.inputs}
    return made.intersection(name for entry in manifest.parts for name in entry.inputs)
