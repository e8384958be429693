"""`graphcut specialize`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from graphcut.api.context import open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.errors import InputError
from graphcut.inputs.generate import Fixed
from graphcut.inputs.literals import parse_value, read_npy
from graphcut.inputs.reference import Subject
from graphcut.inputs.samples import Samples
from graphcut.ir.model import Model
from graphcut.passes.specialize.narrow import Narrow, Shape, tensor_input
from graphcut.passes.specialize.slice import parse_slices
from graphcut.passes.specialize.specialize import Specialize
from graphcut.units import parse_size


def specialize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    shapes: Mapping[str, Shape] | None = None,
    values: Mapping[str, Any] | None = None,
    slices: str | Sequence[str] | None = None,
    flatten: bool = False,
    fold_limit: int | str | None = None,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Narrow a model to the way that it will be used, and fold what becomes constant.

    `dims` and `shapes` fix sizes. `values` fixes inputs and removes them: each is a number, an
    array or the `Path` of an `.npy` file. `slices` are texts such as `logits[:,-1:]`.
    `fold_limit` is the size that folded constants may take in all.
    """
    texts = [slices] if isinstance(slices, str) else slices or []
    if not all(isinstance(given, Mapping | None) for given in (shapes, values)):
        raise InputError("shapes and values are dicts, by the name of an input")
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise InputError("slices are texts, such as 'logits[:,-1:]'")
    limit = None if fold_limit is None else parse_size(fold_limit)
    # Feeds need not hold the inputs that are fixed, so they are read once those are known.
    with open_context(model, {**options, "feeds": None}, WriteOptions) as context:
        original, dims = context.reference.unindexed(), context.settings.dims
        if original.proto.training_info:
            raise InputError("the model has training_info, whose weights folding would freeze")
        given = {name: _value(original, name, value) for name, value in (values or {}).items()}
        narrow = Narrow.of(original, dims, shapes or {}, given, context.warn)
        step = Specialize(narrow, parse_slices(original, texts), flatten, limit)
        contract = narrow.contract
        feeds = narrow.feeds(original, () if (sources := options.get("feeds")) is None else sources)
        fixed = Fixed(contract.dims, contract.shapes, contract.values)
        samples = Samples(Subject(original), feeds, {}, fixed, context.settings.seed)
        for warning in samples.warnings:
            context.warn(warning)
        return rewrite(context.with_samples(samples), [step], output, "specialized")


def _value(model: Model, name: str, value: Any) -> Any:
    """Return a value that may be a file, or text as the command line gives it."""
    if isinstance(value, os.PathLike):
        return read_npy(Path(value))
    return parse_value(tensor_input(model, name), value) if isinstance(value, str) else value
