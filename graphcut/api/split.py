"""`graphcut split`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from graphcut.analysis.faults import fault_warning, passed_on
from graphcut.analysis.inside import bulk_advice, pointing_inside
from graphcut.analysis.op_lists import OpSpec
from graphcut.analysis.tags import TagSpec
from graphcut.api import rewrite
from graphcut.api.context import CommandContext, open_context
from graphcut.api.flags import fit_command
from graphcut.api.held import HeldModel, model_of
from graphcut.api.options import PathLike, WriteOptions, one_of
from graphcut.api.parts import Part, crossing_names, describe_parts, manifest_of, with_reports
from graphcut.api.pictures import Pictures, of_split
from graphcut.api.sources import ModelSource, SplitSource, save
from graphcut.api.targets import accelerator, has_tolerance, op_list, warn_of_absent
from graphcut.check.results import Validation
from graphcut.errors import InputError
from graphcut.ir.proto import pb
from graphcut.passes.convert.report import Converted
from graphcut.passes.declare import Declare
from graphcut.passes.memory.fit import LowerMemory
from graphcut.passes.pipeline import Pass, report_of, run_passes
from graphcut.passes.prune import Prune, Pruned
from graphcut.passes.sort import Sort
from graphcut.passes.split.by_provider import ConstantWeights
from graphcut.passes.split.by_size import Balance, BySize
from graphcut.passes.split.by_support import BySupport
from graphcut.passes.split.by_tags import ByTags, OnCycle
from graphcut.passes.split.cut import Placement, Splitter, split_model
from graphcut.passes.split.divide import DivideWeights
from graphcut.passes.split.lowering import lowering, suggest_lowering
from graphcut.passes.split.parent import build_parent
from graphcut.storage.guard import owned_files
from graphcut.storage.manifest import MANIFEST, Manifest
from graphcut.storage.read import read_model
from graphcut.storage.staging import staged_folder
from graphcut.storage.write import write_model
from graphcut.units import parse_size


@dataclass(frozen=True)
class SplitResult(SplitSource):
    #: None after a dry run, or if the model was given in memory and nothing was written.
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
    #: The budget for each part, in bytes.
    max_memory: int | None = None
    _manifest: Manifest | None = field(default=None, repr=False, compare=False)
    _parent: HeldModel | None = field(default=None, repr=False, compare=False)
    #: With `lower`, what was replaced before the cut.
    converted: Converted | None = None

    @property
    def model(self) -> pb.ModelProto:
        """The parent with its weights. One that was written is read at first use."""
        return model_of(self._parent)

    def _folder(self, scratch: Path) -> Path:
        assert self._manifest
        held = [part._model for part in self.parts] + [self._parent] * bool(self.parent)
        if not all(held):
            raise InputError("this result has no model: nothing was built")
        files = self._manifest.models()
        now = [each.current() for each in held if each]
        homes = {path.parent if isinstance(path, Path) else None for path in now}
        if len(homes) == 1 and (home := homes.pop()) and (home / MANIFEST).exists():
            return home
        scratch.mkdir()
        for file, model in zip(files, now, strict=True):
            if not isinstance(model, Path):
                save(model, scratch / file)
            elif model.exists():
                write_model(read_model(model, lost_edge=lambda _: None), scratch / file)
        self._manifest.dump(scratch / MANIFEST)
        return scratch


def split(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    tags: TagSpec | None = None,
    depth: int | None = None,
    on_cycle: OnCycle = "runs",
    unsupported: OpSpec | None = None,
    supported: OpSpec | None = None,
    for_provider: str | None = None,
    lower: bool = False,
    min_nodes: int = 1,
    explain: bool = False,
    parts: int | None = None,
    max_memory: int | str | None = None,
    balance: Balance = "memory",
    types: Mapping[str, str] | None = None,
    prune: bool = False,
    mem_efficient: bool = False,
    effort: float = 1.0,
    parent: bool = True,
    shared_data: bool = False,
    dry_run: bool = False,
    **options: Unpack[WriteOptions],
) -> SplitResult:
    """Cut a model into parts, and write them with a parent and a manifest into a folder.

    Give one of `tags`, `for_provider`, `unsupported`, `supported`, `parts` and `max_memory`; with
    none, the model's own tags are taken. `types` states types that cannot be inferred. With
    `lower`, unsupported ops are first spelt with others, and only what is left is cut.
    """
    ways = tags, for_provider, unsupported, supported, parts, max_memory
    if sum(way is not None for way in ways) > 1:
        raise InputError(
            "choose one of --tags, --for, --unsupported, --supported, --parts and --max-memory"
        )
    if for_provider is not None:
        options["provider"] = accelerator(for_provider, options.get("provider"))
    one_of("--on-cycle", on_cycle, OnCycle)
    one_of("--balance", balance, Balance)
    budget = None if max_memory is None else parse_size(max_memory)
    splitter: Splitter = ByTags(True if tags is None else tags, depth, on_cycle)
    if any(way is not None for way in (unsupported, supported, for_provider)):
        splitter = BySupport(None, min_nodes)
    elif parts is not None or budget is not None:
        splitter = BySize(parts, budget, balance)
    for given, kind, message in (
        (depth is not None or on_cycle != "runs", ByTags, "--depth and --on-cycle go with tags"),
        (
            min_nodes != 1 or explain,
            BySupport,
            "--min-nodes and --explain go with --for or an op list",
        ),
        (lower, BySupport, "--lower goes with --for or an op list"),
        (balance != "memory", BySize, "--balance goes with --parts or --max-memory"),
    ):
        if given and not isinstance(splitter, kind):
            raise InputError(message)
    if shared_data and options.get("storage") == "inline":
        raise InputError("--shared-data and --inline exclude each other")
    by_size = isinstance(splitter, BySize)
    if dry_run:
        options = options | {"validate": False, "dump_dir": None}
    with open_context(model, options, WriteOptions) as context:
        settings, passes = context.settings, context.for_passes
        target = rewrite.target_of(context, output, "_split")
        if not dry_run:
            owned_files(target, [context.path])
        reference = context.reference.unindexed()
        if isinstance(splitter, ByTags) and (prune or context.before_renaming):
            splitter = replace(splitter, original=context.before_renaming or reference)
        each_part: list[Pass] = []
        if mem_efficient and not dry_run:
            each_part = [LowerMemory.ordering(settings.pin, effort, whole_process=False)]
        first: list[Pass] = [Prune(), Sort()] if prune else [Sort()]
        first = [Declare(types), *first] if types else first
        first += [ConstantWeights()] if for_provider is not None else []
        if isinstance(splitter, BySupport):
            splitter = replace(splitter, ops=op_list(context, unsupported, supported))
            if lower:
                first.append(lowering(splitter, has_tolerance(context)))
            else:
                warn_of_absent(context, splitter.ops)
        if isinstance(splitter, BySize) and budget is not None:
            splitter = replace(splitter, storage=settings.storage, fit_command=fit_command(context))
            first.append(DivideWeights(budget))
        done = run_passes(rewrite.start(context), first, passes, rewrite.dump(context))
        pruned, converted = report_of(Pruned, done.report), report_of(Converted, done.report)
        if each_part:  # the parts inherit these sizes
            context.probe.sized(done.model)
        each_part += rewrite.pin_passes(context)
        with pointing_inside(context.reference, context.name, whole=True):
            cut = split_model(
                done.model, splitter, each_part, passes, rewrite.dump(context, len(first))
            )
        _warn_if_uncut(context, splitter, len(cut.parts), parts, budget)
        if isinstance(splitter, BySupport) and not lower and len(cut.parts) > 1:
            suggest_lowering(splitter, done.model, len(cut.parts), passes)
        if faults := list(passed_on(done.model, settings.validate)):
            context.warn(fault_warning(faults, context.name))
        contract, diagnose = done.contract, done.fallback if lower else None
        del done, splitter
        manifest = manifest_of(cut, parent and budget is None, budget)
        models = [part.model for part in cut.parts]
        facts = context.probe.sized(cut.whole.unindexed(), crossing_names(manifest))
        described = describe_parts(facts, manifest, models, by_size)
        made = list(map(with_reports, described, cut.parts))
        pictures = of_split(context, manifest, models, facts) if settings.charts else None
        validation, written, held = Validation("skipped"), None, {}
        if not dry_run:
            models += [build_parent(cut, passes, settings.pin)] if manifest.parent else []
            with staged_folder(
                manifest, models, target, "shared" if shared_data else settings.storage
            ) as staged:
                validation = rewrite.check(context, staged.path, contract)
                if diagnose and validation.status == "mismatch":
                    diagnose(validation.failures()[0])  # raises if it finds the cause
                written, files = rewrite.publish(context, staged, validation, output, cut.whole)
            held = dict(zip(manifest.models(), files, strict=True))
        result = SplitResult(
            written,
            [replace(part, _model=held.get(part.file)) for part in made],
            manifest.parent,
            context.probe.dims,
            list(cut.placements) if explain else [],
            pruned,
            validation,
            context.warnings,
            pictures,
            budget,
            manifest,
            held.get(manifest.parent or ""),
            converted,
        )
        return rewrite.checked(result)


def _warn_if_uncut(
    context: CommandContext, splitter: object, made: int, wanted: int | None, budget: int | None
) -> None:
    if advice := bulk_advice(context.reference, context.name):
        context.warn(f"most of the model stays in one piece, as {advice}")
    elif made == 1 and wanted != 1 and not isinstance(splitter, BySupport):
        by_size = "it cannot be cut" if budget is None else "the whole model fits in the budget"
        why = by_size if isinstance(splitter, BySize) else "the tags do not divide the nodes"
        context.warn(f"nothing was cut, so there is one part: {why}")
