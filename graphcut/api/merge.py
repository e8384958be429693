"""`graphcut merge`."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import FolderSource, is_path, on_disk
from graphcut.check.candidate import stages_of
from graphcut.passes.merge.merge import Merge, merged
from graphcut.storage.split_folder import read_split


def merge(
    folder: FolderSource, output: PathLike | None = None, **options: Unpack[WriteOptions]
) -> RewriteResult:
    """Put the parts of a split, as they are now, together into one flat model.

    `folder` may be the result of `split`, whose parts' models may have been edited in place.
    """
    warnings: list[str] = []
    with on_disk(folder, "split") as path:
        split = read_split(path, warnings.append)
        done = merged(split, warnings.append)
        with open_context(path, options, WriteOptions, reference=done.model) as context:
            context.in_memory = not is_path(folder)
            context.warnings[:0] = dict.fromkeys(warnings)
            stages = tuple(stages_of(split.manifest, split.parts))
            result = rewrite(context, [Merge(done.report, stages)], output, "merged")
    return replace(result, nodes_before=sum(len(part.graph.node) for part in split.parts))
