"""`graphcut split`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack, get_args

from graphcut.api import rewrite
from graphcut.api.job import Job, open_job
from graphcut.api.options import PathLike, WriteOptions
from graphcut.errors import InputError
from graphcut.model.kinds import Kind
from graphcut.model.manifest import PARENT, Manifest, PartEntry, file_stems
from graphcut.model.results import Validation
from graphcut.model.staging import owned_files, staged_folder
from graphcut.model.tags import TagSpec
from graphcut.passes.by_tags import ByTags, OnCycle
from graphcut.passes.cut import Cut
from graphcut.passes.parent import build_parent
from graphcut.passes.pipeline import Piece, Work
from graphcut.passes.prune import Prune
from graphcut.passes.reports import MemoryReport, Pruned
from graphcut.passes.sort import Sort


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
    memory: MemoryReport | None


@dataclass(frozen=True)
class SplitResult:
    #: None after a dry run.
    output: Path | None
    parts: list[Part]
    parent: str | None
    dims: dict[str, int]
    pruned: Pruned | None
    validation: Validation
    warnings: list[str]


def split(
    model: PathLike,
    output: PathLike | None = None,
    *,
    tags: TagSpec = True,
    depth: int | None = None,
    on_cycle: OnCycle = "runs",
    prune: bool = False,
    mem_efficient: bool = False,
    effort: float = 1.0,
    parent: bool = True,
    dry_run: bool = False,
    **options: Unpack[WriteOptions],
) -> SplitResult:
    """Cut a model into parts, and write them with a parent and a manifest into a folder."""
    if on_cycle not in get_args(OnCycle):
        raise InputError(f"--on-cycle is runs, absorb or error, not '{on_cycle}'")
    if dry_run:
        options = options | {"validate": False, "dump_dir": None}
    target = rewrite.default_output(model, "_split") if output is None else Path(output)
    with open_job(model, options, WriteOptions) as job:
        work = rewrite.start(job)
        if not dry_run and any(
            rewrite.is_input(job, target / name) for name in owned_files(target)
        ):
            raise InputError(f"{model} belongs to the split in {target}; choose another -o")
        reorder = rewrite.memory_passes(job, mem_efficient and not dry_run, effort)
        cut = Cut(ByTags(tags, depth, on_cycle))
        rewrite.apply(job, work, [*([Prune()] if prune else []), Sort(), cut, *reorder])
        manifest = _manifest(work, parent)
        parts = describe_parts(job, manifest, work.pieces, work.memory)
        validation = Validation("skipped")
        for finished in (job.reference, work.whole):
            if finished:
                finished.forget()
        if not dry_run:
            models = [piece.model for piece in work.pieces]
            models += [build_parent(work, options.get("pin", True))] if manifest.parent else []
            with staged_folder(manifest, models, target, options.get("storage", "keep")) as staged:
                validation = rewrite.check(job, staged.path)
                staged.commit()
        return SplitResult(
            None if dry_run else target,
            parts,
            manifest.parent,
            job.probe.dims,
            work.pruned,
            validation,
            job.warnings,
        )


def _manifest(work: Work, parent: bool) -> Manifest:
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
    return Manifest(inputs, work.whole.output_names, PARENT if parent else None, entries)


def describe_parts(
    job: Job, manifest: Manifest, pieces: list[Piece], memory: list[MemoryReport]
) -> list[Part]:
    made = {name for entry in manifest.parts for name in entry.outputs if name not in entry.inputs}
    crossing = made.intersection(name for entry in manifest.parts for name in entry.inputs)
    kinds = job.probe.sized(crossing)
    return [
        Part(
            name=entry.name,
            file=entry.file,
            device=entry.device,
            nodes=len(piece.model.graph.node),
            weight_bytes=piece.model.weight_bytes(),
            inputs=entry.inputs,
            outputs=entry.outputs,
            after=entry.after,
            bytes_in=_total(kinds, crossing.intersection(entry.inputs)),
            bytes_out=_total(kinds, crossing.intersection(entry.outputs)),
            memory=memory[number] if memory else None,
        )
        for number, (entry, piece) in enumerate(zip(manifest.parts, pieces, strict=True))
    ]


def _total(kinds: Mapping[str, Kind], names: Iterable[str]) -> int | None:
    sizes = [kinds[name].size for name in names]
    return None if None in sizes else sum(size or 0 for size in sizes)
