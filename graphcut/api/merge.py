"""`graphcut merge`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from graphcut.api.context import CommandContext, open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, accepted, rewrite
from graphcut.api.sources import FolderSource, is_path, on_disk
from graphcut.check.results import Validation
from graphcut.errors import MismatchError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.merge.merge import merged
from graphcut.storage.read import read_model
from graphcut.storage.split_folder import SplitFolder, read_split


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
            result = rewrite(
                context, [], output, "merged", own_check=lambda new: _check(context, split, new)
            )
    before = sum(len(part.graph.node) for part in split.parts)
    return replace(result, nodes_before=before, merged=done.report)


def _check(context: CommandContext, split: SplitFolder, staged: Path) -> Validation:
    """Compare the merged model with the parts, run one after another.

    Samples are chosen from one whole model, so the merged one takes the reference's place.
    """
    from graphcut.check.candidate import Candidate
    from graphcut.check.validate import validate

    model, probe = read_model(staged), context.probe
    pairs = zip(split.manifest.parts, split.parts, strict=True)
    chain = [(f"part {entry.name}", _listed(part, entry.outputs)) for entry, part in pairs]
    on_host = frozenset(f"part {name}" for name in split.manifest.host_parts())
    candidate = Candidate([chain], on_host=on_host)
    samples = context.samples.for_part(model)
    found = validate(context.runtime, samples, candidate, context.tolerance, may_shrink=True)
    if (
        found.status == "unchecked"
        and not probe.observe(model, "off")
        and all(probe.observe(part, "off") for part in split.parts)
    ):
        raise MismatchError(
            "each part loads and the merged model does not, so it was not written\n"
            + "\n".join(found.problems[:1])
        )
    return accepted(context, found)


def _listed(part: Model, outputs: Sequence[str]) -> Model:
    """Return a part without the outputs that another tool added."""
    if set(part.output_names) <= set(outputs):
        return part
    edit = Rewriter(part)
    walk.drop(edit.graph.output, lambda value: value.name not in outputs)
    return edit.finish()
