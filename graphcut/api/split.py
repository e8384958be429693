"""`graphcut split`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack, get_args

from graphcut.analysis.join import joined
from graphcut.analysis.op_lists import OpSpec
from graphcut.analysis.tags import TagSpec
from graphcut.api import rewrite
from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.parts import Part, crossing_names, describe_parts, manifest_of
from graphcut.api.pictures import Pictures, flows_between
from graphcut.check.results import Validation
from graphcut.errors import InputError
from graphcut.passes.prune import Prune
from graphcut.passes.reports import Placement, Pruned
from graphcut.passes.sort import Sort
from graphcut.passes.split.by_size import Balance, BySize
from graphcut.passes.split.by_support import BySupport
from graphcut.passes.split.by_tags import ByTags, OnCycle
from graphcut.passes.split.cut import Chooser, Cut
from graphcut.passes.split.parent import build_parent
from graphcut.storage.staging import owned_files, staged_folder
from graphcut.units import parse_size, show_size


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

    Give one of `tags`, `unsupported`, `supported`, `parts` and `max_memory`; with none, the
    model's own tags are taken.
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
    with open_context(model, options, WriteOptions) as context:
        work = rewrite.start(context)
        if not dry_run and any(
            rewrite.is_input(context, target / name) for name in owned_files(target)
        ):
            raise InputError(f"{model} belongs to the split in {target}; choose another -o")
        if prune and isinstance(chooser, ByTags):
            chooser = replace(chooser, unpruned=context.reference)
        reorder = rewrite.memory_passes(context, mem_efficient and not dry_run, effort)
        rewrite.apply(
            context, work, [*([Prune()] if prune else []), Sort(), Cut(chooser), *reorder]
        )
        manifest = manifest_of(work, parent and budget is None, budget)
        models = [piece.model for piece in work.pieces]
        facts = context.probe.sized(crossing_names(manifest))
        made = describe_parts(facts, manifest, models, isinstance(chooser, BySize), work.memory)
        pictures = None
        if rewrite.drawing.get():
            pictures = rewrite.draw(
                context, joined(manifest, models), flows_between(manifest, facts)
            )
        for part in made:
            if budget and (part.estimated_bytes or 0) > budget:
                needs = show_size(part.estimated_bytes)
                context.warn(
                    f"{part.name} needs {needs} in onnxruntime's own order; try --mem-efficient"
                )
        validation = Validation("skipped")
        for finished in filter(None, (context.reference, work.whole)):
            finished.forget()
        if not dry_run:
            models += [build_parent(work, options.get("pin", True))] if manifest.parent else []
            with staged_folder(manifest, models, target, options.get("storage", "keep")) as staged:
                validation = rewrite.check(context, staged.path)
                staged.commit()
        return SplitResult(
            None if dry_run else target,
            made,
            manifest.parent,
            context.probe.dims,
            work.placements if explain else [],
            work.pruned,
            validation,
            context.warnings,
            pictures,
        )
