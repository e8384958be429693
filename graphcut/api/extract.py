"""`graphcut extract`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from graphcut.api.context import names, open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.passes.extract import Extract
from graphcut.passes.sort import Sort


def extract(
    model: PathLike,
    output: PathLike | None = None,
    *,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Write the part of a model between named tensors; each list defaults to the model's own."""
    with open_context(model, options, WriteOptions) as context:
        passes = Sort(), Extract(names(inputs), names(outputs))
        return rewrite(context, passes, output, "extracted", is_subgraph=True)
