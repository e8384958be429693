"""What a reference is compared with: a model, or the parts and the parent of a split folder."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphcut.check import signature
from graphcut.errors import GraphError, InputError, some
from graphcut.ir.contract import Stage
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.plan.dag import reach
from graphcut.storage.edits import edited_parts
from graphcut.storage.manifest import Manifest, order_problems, read_manifest
from graphcut.storage.read import read_model


@dataclass(frozen=True)
class Candidate:
    #: Each has models that run one after another.
    pipelines: list[list[Stage]]
    #: What is wrong before anything has run.
    problems: list[str] = field(default_factory=list)
    #: The values to compare at the end of each chain, if not the reference's outputs.
    outputs: list[str] | None = None
    #: Values of the reference that are the candidate's inputs.
    borrowed: list[str] = field(default_factory=list)
    #: The name of the provider to run it on, if not the reference's.
    provider: str | None = None
    #: Inputs and outputs that are numbers of another width. Their values are cast, and compared.
    widths: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model, provider: str | None = None) -> Candidate:
        """Return one model, whatever its signature."""
        return cls([[Stage(model)]], provider=provider)


def stages_of(manifest: Manifest, parts: Sequence[Model]) -> list[Stage]:
    pairs = zip(manifest.parts, parts, strict=True)
    return [Stage(part, entry.name, entry.name in manifest.host_parts()) for entry, part in pairs]


def open_candidate(reference: Model, path: Path) -> Candidate:
    try:
        return _folder(reference, path) if path.is_dir() else against(reference, read_model(path))
    except GraphError as error:
        return Candidate([], [f"the candidate does not load: {error}"])


def open_subgraph(reference: Model, path: Path) -> Candidate:
    """Return a model that was cut from the reference, and has a signature of its own."""
    model = read_model(path)
    own = {value.name for value in reference.inputs}
    borrowed = [value.name for value in model.inputs if value.name not in own]
    return Candidate([[Stage(model)]], outputs=model.output_names, borrowed=borrowed)


def needed_for(reference: Model, names: Sequence[str]) -> Model:
    """Return the reference with `names` as its outputs, and only the nodes that make them."""
    index, edit = reference.index, Rewriter(reference)
    makers = (index.dag.producer[index.ids[name]] for name in names)
    nodes = reach((node for node in makers if node >= 0), index.dag.sources)
    edit.arrange(sorted(nodes))
    edit.set_control_edges([])
    declared = {value.name: value for value in (*reference.graph.input, *reference.graph.output)}
    edit.set_outputs(
        declared.get(name) or pb.ValueInfoProto(name=name) for name in dict.fromkeys(names)
    )
    return edit.finish(pins=())


def against(reference: Model, model: Model, wider: bool = False) -> Candidate:
    """With `wider`, the model may take any size where the reference takes one."""
    problems = signature.differences(reference, model, False, wider)
    every = signature.differences(reference, model, True, wider)
    return Candidate([[Stage(model)]], problems, widths=[p for p in every if p not in problems])


def _folder(reference: Model, folder: Path) -> Candidate:
    manifest = read_manifest(folder)
    parts = [read_model(folder / part.file) for part in manifest.parts]
    inputs = [value.name for value in reference.inputs]
    problems = [
        *signature.name_differences("input", inputs, manifest.inputs),
        *signature.name_differences("output", reference.output_names, manifest.outputs),
        *order_problems(manifest),
    ]
    for entry, part in zip(manifest.parts, parts, strict=True):
        unlisted = [
            *signature.name_differences("input", entry.inputs, [v.name for v in part.feedable]),
            *signature.name_differences("output", entry.outputs, part.output_names),
        ]
        problems += [f"{entry.file} is not as the manifest says: {problem}" for problem in unlisted]
    pipelines = [stages_of(manifest, parts)]
    file = folder / (manifest.parent or "")
    parent = read_model(file) if manifest.parent and file.exists() else None
    edited = edited_parts(folder, manifest, parts, parent) if manifest.parent else []
    if manifest.parent and not parent and not edited:
        raise InputError(f"{file}: No such file or directory")
    if parent and edited:
        problems.append(
            f"{manifest.parent} is stale: the part {some(map(repr, edited))} was changed after the "
            f"split. Run `graphcut merge {shlex.quote(str(folder))}`, or delete {manifest.parent}"
        )
    elif parent:
        problems += [f"parent: {problem}" for problem in signature.differences(reference, parent)]
        pipelines.append([Stage(parent, role="parent")])
    return Candidate(pipelines, problems)
