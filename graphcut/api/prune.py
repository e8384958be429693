"""`graphcut prune`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from graphcut.api.context import names, open_job
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.passes.prune import Prune
from graphcut.passes.sort import Sort


def prune(
    model: PathLike,
    output: PathLike | None = None,
    *,
    outputs: str | Sequence[str] | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Remove dead nodes and what only they used. With `outputs`, keep only those."""
    with open_job(model, options, WriteOptions) as job:
        passes = Prune(names(outputs)), Sort()
        return rewrite(job, passes, output, "pruned", is_piece=outputs is not None)
