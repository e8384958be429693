"""The parts of a split, as its manifest lists them and as results describe them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphcut.analysis.chain import part_bytes
from graphcut.api.pictures import total_bytes
from graphcut.ir.model import Model
from graphcut.ir.values import ValueFacts
from graphcut.passes.pipeline import Work
from graphcut.passes.reports import MemoryReport
from graphcut.storage.manifest import PARENT, Manifest, PartEntry, file_stems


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


def manifest_of(work: Work, parent: bool, budget: int | None) -> Manifest:
    assert work.whole
    entries = []
    for piece, stem in zip(work.pieces, file_stems(p.name for p in work.pieces), strict=True):
        inputs = [value.name for value in piece.model.feedable]
        required = {value.name for value in piece.model.inputs}
        optional = [name for name in inputs if name not in required]
        entries.append(
            PartEntry(
                piece.name,
                f"{stem}.onnx",
                inputs,
                piece.model.output_names,
                piece.after,
                optional,
                piece.device,
            )
        )
    inputs = [value.name for value in work.whole.inputs]
    read = set(inputs).union(name for entry in entries for name in entry.inputs)
    unread = [value.name for value in work.whole.feedable if value.name not in read]
    outputs = work.whole.output_names
    return Manifest(inputs, outputs, PARENT if parent else None, entries, [], budget, unread)


def describe_parts(
    facts: Mapping[str, ValueFacts],
    manifest: Manifest,
    models: Sequence[Model],
    estimate: bool,
    memory: Sequence[MemoryReport] = (),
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
            memory=memory[number] if memory else None,
        )
        for number, (entry, model) in enumerate(zip(manifest.parts, models, strict=True))
    ]


def crossing_names(manifest: Manifest) -> set[str]:
    made = {name for entry in manifest.parts for name in entry.outputs if name not in entry.inputs}
    return made.intersection(name for entry in manifest.parts for name in entry.inputs)
