"""`graphcut merge`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite, target_of
from graphcut.api.sources import ModelSource, is_path, on_disk
from graphcut.check.candidate import stages_of
from graphcut.errors import InputError
from graphcut.passes.merge.links import NamedModel
from graphcut.passes.merge.merge import Merge, merged
from graphcut.storage.guard import check_output
from graphcut.storage.manifest import file_stems
from graphcut.storage.split_folder import read_split

Connections = Mapping[str, str] | Iterable[tuple[str, str]]


def merge(
    folder: ModelSource | Sequence[ModelSource],
    output: PathLike | None = None,
    *,
    connect: Connections | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Put the parts of a split, as they are now, or a list of separate models into one model.

    `folder` may be the result of `split`, whose parts' models may have been edited in place.
    In a list, outputs feed inputs of the same name, and those that `connect` pairs them with.
    """
    sources: list[Any] = list(folder) if isinstance(folder, list | tuple) else [folder]
    if len(sources) > 1:
        return _merge_models(sources, output, _pairs(connect), options)
    if connect:
        raise InputError("--connect joins separate models; name two or more")
    if not sources:
        raise InputError("there is no model to merge")
    return _merge_parts(sources[0], output, options)


def _pairs(connect: Connections | None) -> list[tuple[str, str]]:
    pairs = list(connect.items() if isinstance(connect, Mapping) else connect or ())
    for pair in pairs:
        if not isinstance(pair, list | tuple) or list(map(type, pair)) != [str, str]:
            raise InputError("connect maps the names of outputs to the names of inputs")
    return pairs


def _merge_parts(
    source: ModelSource, output: PathLike | None, options: WriteOptions
) -> RewriteResult:
    warnings: list[str] = []
    with on_disk(source, "split") as path:
        if path.is_file():
            raise InputError(
                f"{path} is a file; give the folder that `split` wrote, or two or more models "
                "(in Python, as a list)"
            )
        split = read_split(path, warnings.append)
        done = merged(split, warnings.append)
        with open_context(path, options, WriteOptions, reference=done.model) as context:
            context.in_memory = not is_path(source)
            context.warnings[:0] = dict.fromkeys(warnings)
            step = Merge(done.report, tuple(stages_of(split.manifest, split.parts)))
            result = rewrite(context, [step], output, "merged")
    return replace(result, nodes_before=sum(len(part.graph.node) for part in split.parts))


def _merge_models(
    sources: Sequence[ModelSource],
    output: PathLike | None,
    connect: list[tuple[str, str]],
    options: WriteOptions,
) -> RewriteResult:
    from graphcut.passes.merge.models import joined

    with ExitStack() as stack:
        own = [
            stack.enter_context(open_context(s, {}, WriteOptions, may_run=False)) for s in sources
        ]
        labels = [
            f"model{number}" if each.in_memory else each.name for number, each in enumerate(own, 1)
        ]
        pairs = zip(own, labels, strict=True)
        names = file_stems(label if each.in_memory else each.path.stem for each, label in pairs)
        members = list(map(NamedModel, names, labels, (each.reference for each in own)))
        done = joined(members, connect, [each.for_passes for each in own])
        context = stack.enter_context(
            open_context(own[0].path, options, WriteOptions, reference=done.model)
        )
        context.in_memory = any(each.in_memory for each in own)
        context.warnings[:0] = dict.fromkeys(text for each in own for text in each.warnings)
        target = target_of(context, output, ".merged.onnx")
        check_output(target, "model", "-o", [each.path for each in own])
        result = rewrite(context, [Merge(done.report, done.contract.stages)], output, "merged")
    return replace(result, nodes_before=sum(len(member.model.graph.node) for member in members))
