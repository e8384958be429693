"""`graphcut edit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from graphcut.api.context import as_list, open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.passes.prune import Prune


def edit(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    add_outputs: str | Sequence[str] | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Change what a model takes and returns."""
    with open_context(model, options, WriteOptions) as context:
        outputs = [*context.reference.output_names, *as_list(add_outputs)]
        return rewrite(context, [Prune(outputs)], output, "edited")
