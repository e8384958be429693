"""`graphcut split`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack, get_args

from graphcut.api import rewrite
from graphcut.api.job import open_job
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.pictures import Pictures, flows_between, total_bytes
from graphcut.errors import InputError
from graphcut.model.chain import part_bytes
from graphcut.model.core import Model
from graphcut.model.join import joined
from graphcut.model.kinds import Kind
from graphcut.model.manifest import PARENT, Manifest, PartEntry, file_stems
from graphcut.model.ops import OpSpec
from graphcut.model.results import Validation
from graphcut.model.staging import owned_files, staged_folder
from graphcut.model.tags import TagSpec
from graphcut.passes.by_size import Balance, BySize
from graphcut.passes.by_support import BySupport
from graphcut.passes.by_tags import ByTags, OnCycle
from graphcut.passes.cut import Chooser, Cut
from graphcut.passes.parent import build_parent
from graphcut.passes.pipeline import Work
from graphcut.passes.prune import Prune
from graphcut.passes.reports import MemoryReport, Placement, Pruned
from graphcut.passes.sort import Sort
from graphcut.units import parse_size, show_size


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


@dataclass(frozen=True)
class SplitResult:
    #: None after a dry run.
    output: Path | None
    parts: list[Part]
    parent: str | None
    dims: dict[str, int]
    #: With `explain`, why each node went where.
    placements: list[Placement]
    pruned: Pruned | None
    validation: Validation
    warnings: list[str]
    _pictures: Pictures | None = field(default=None, repr=False, compare=False)


def split(
    model: PathLike,
    output: PathLike | None = None,
    *,
    tags: TagSpec | None = None,
    depth: int | None = None,
    on_cycle: OnCycle = "runs",
    unsupported: OpSpec | None = None,
    supported: OpSpec | None = None,
    min_nodes: int = 1,
    explain: bool = False,
    parts: int | None = None,
    max_memory: int | str | None = None,
    balance: Balance = "memory",
    prune: bool = False,
    mem_efficient: bool = False,
    effort: float = 1.0,
    parent: bool = True,
    dry_run: bool = False,
    **options: Unpack[WriteOptions],
) -> SplitResult:
    """Cut a model into parts, and write them with a parent and a manifest into a folder.

    The cut follows one of `tags` (the default), `unsupported`, `supported`, `parts` and `max_memory`.
    """
    if sum(way is not None for way in (tags, unsupported, supported, parts, max_memory)) > 1:
        raise InputError(
            "choose one of --tags, --unsupported, --supported, --parts and --max-memory"
        )
    if on_cycle not in get_args(OnCycle) or balance not in get_args(Balance):
        raise InputError("--on-cycle is runs, absorb or error, and --balance is memory or time")
    budget = None if max_memory is None else parse_size(max_memory)
    ops = supported if unsupported is None else unsupported
    chooser: Chooser = ByTags(True if tags is None else tags, depth, on_cycle)
    if ops is not None:
        chooser = BySupport(ops, unsupported is None, min_nodes)
    elif parts is not None or budget is not None:
        chooser = BySize(parts, budget, balance)
    for given, kind, message in (
        (depth is not None or on_cycle != "runs", ByTags, "--depth and --on-cycle go with tags"),
        (min_nodes != 1 or explain, BySupport, "--min-nodes and --explain go with an op list"),
        (balance != "memory", BySize, "--balance goes with --parts or --max-memory"),
    ):
        if given and not isinstance(chooser, kind):
            raise InputError(message)
    if dry_run:
        options = options | {"validate": False, "dump_dir": None}
    target = rewrite.default_output(model, "_split") if output is None else Path(output)
    with open_job(model, options, WriteOptions) as job:
        work = rewrite.start(job)
        if not dry_run and any(
            rewrite.is_input(job, target / name) for name in owned_files(target)
        ):
            raise InputError(f"{model} belongs to the split in {target}; choose another -o")
        if prune and isinstance(chooser, ByTags):
            chooser = replace(chooser, unpruned=job.reference)
        reorder = rewrite.memory_passes(job, mem_efficient and not dry_run, effort)
        rewrite.apply(job, work, [*([Prune()] if prune else []), Sort(), Cut(chooser), *reorder])
        manifest = _manifest(work, parent and budget is None, budget)
        models = [piece.model for piece in work.pieces]
        kinds = job.probe.sized(_crossing(manifest))
        made = describe_parts(kinds, manifest, models, isinstance(chooser, BySize), work.memory)
        pictures = None
        if rewrite.drawing.get():
            pictures = rewrite.draw(job, joined(manifest, models), flows_between(manifest, kinds))
        for part in made:
            if budget and (part.estimated_bytes or 0) > budget:
                needs = show_size(part.estimated_bytes)
                job.warn(
                    f"{part.name} needs {needs} in onnxruntime's own order; try --mem-efficient"
                )
        validation = Validation("skipped")
        for finished in (job.reference, work.whole):
            if finished:
                finished.forget()
        if not dry_run:
            models += [build_parent(work, options.get("pin", True))] if manifest.parent else []
            with staged_folder(manifest, models, target, options.get("storage", "keep")) as staged:
                validation = rewrite.check(job, staged.path)
                staged.commit()
        return SplitResult(
            None if dry_run else target,
            made,
            manifest.parent,
            job.probe.dims,
            work.placements if explain else [],
            work.pruned,
            validation,
            job.warnings,
            pictures,
        )


def _manifest(work: Work, parent: bool, budget: int | None) -> Manifest:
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
    kinds: Mapping[str, Kind],
    manifest: Manifest,
    models: Sequence[Model],
    estimate: bool,
    memory: Sequence[MemoryReport] = (),
) -> list[Part]:
    crossing = _crossing(manifest)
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
            bytes_in=total_bytes(kinds, crossing.intersection(entry.inputs)),
            bytes_out=total_bytes(kinds, crossing.intersection(entry.outputs)),
            estimated_bytes=part_bytes(model, kinds) if estimate else None,
            memory=memory[number] if memory else None,
        )
        for number, (entry, model) in enumerate(zip(manifest.parts, models, strict=True))
    ]


def _crossing(manifest: Manifest) -> set[str]:
    made = {name for entry in manifest.parts for name in entry.outputs if name not in entry.inputs}
    return made.intersection(name for entry in manifest.parts for name in entry.inputs)
