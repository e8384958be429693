"""`graphcut specialize`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from graphcut.api.context import CommandContext, open_context
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, accepted, rewrite
from graphcut.api.sources import ModelSource
from graphcut.check.results import Validation
from graphcut.errors import CheckError, InputError
from graphcut.inputs.branches import track_branches
from graphcut.inputs.feeds import load_feeds
from graphcut.inputs.literals import parse_value, read_npy
from graphcut.inputs.samples import Samples, TooLargeError
from graphcut.ir.model import Model
from graphcut.passes.specialize.narrow import Narrow, Shape, tensor_input
from graphcut.passes.specialize.slice import SliceOutputs, parse_slices
from graphcut.passes.specialize.specialize import Specialize
from graphcut.storage.read import read_model


def specialize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    shapes: Mapping[str, Shape] | None = None,
    values: Mapping[str, Any] | None = None,
    slices: str | Sequence[str] | None = None,
    flatten: bool = False,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Narrow a model to the way that it will be used, and fold what becomes constant.

    `dims` and `shapes` fix sizes. `values` fixes inputs and removes them: each is a number, an
    array or the `Path` of an `.npy` file. `slices` are texts such as `logits[:,-1:]`.
    """
    texts = [slices] if isinstance(slices, str) else slices or []
    if not all(isinstance(given, Mapping | None) for given in (shapes, values)):
        raise InputError("shapes and values are dicts, by the name of an input")
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise InputError("slices are texts, such as 'logits[:,-1:]'")
    # Feeds need not hold the inputs that are fixed, so they are read once those are known.
    with open_context(model, {**options, "feeds": None}, WriteOptions) as context:
        context.settings = settings = replace(context.settings, feeds=options.get("feeds"))
        original = context.reference.unindexed()
        if original.proto.training_info:
            raise InputError("the model has training_info, whose weights folding would freeze")
        given = {name: _value(original, name, value) for name, value in (values or {}).items()}
        narrow = Narrow.of(original, settings.dims, shapes or {}, given, context.warn)
        step = Specialize(narrow, parse_slices(original, texts), flatten)
        feeds = _feeds(context, original, narrow)
        context.samples = _samples(context, original, narrow, feeds)

        def check(staged: Path) -> Validation:
            return _check(context, step, feeds, read_model(staged))

        return rewrite(context, [step], output, "specialized", own_check=check)


def _value(model: Model, name: str, value: Any) -> Any:
    """Return a value that may be a file, or text as the command line gives it."""
    if isinstance(value, os.PathLike):
        return read_npy(Path(value))
    return parse_value(tensor_input(model, name), value) if isinstance(value, str) else value


def _feeds(context: CommandContext, model: Model, narrow: Narrow) -> list[dict[str, Any]] | None:
    """Return the user's feeds with the fixed values, once they are known to have the fixed sizes."""
    if not context.settings.feeds:
        return None
    required = [value for value in model.inputs if value.name not in narrow.values]
    samples = load_feeds(context.settings.feeds, required, model.feedable)
    for values in samples:
        for value in required:
            wanted, fed = narrow.shape_of(value), values.get(value.name)
            if isinstance(fed, np.ndarray) and any(
                isinstance(size, int) and size != got
                for size, got in zip(wanted, fed.shape, strict=False)
            ):
                raise InputError(
                    f"the feeds have '{value.name}' at {list(fed.shape)}, and it is being fixed "
                    f"at [{', '.join(map(str, wanted))}]\ngive feeds of that size, or none"
                )
    return [{**values, **narrow.values} for values in samples]


def _samples(
    context: CommandContext, model: Model, narrow: Narrow, feeds: list[dict[str, Any]] | None
) -> Samples:
    shapes = {
        name: [size for size in shape if isinstance(size, int)]
        for name, shape in narrow.shapes.items()
        if all(isinstance(size, int) for size in shape)
    }
    return Samples(model, feeds, narrow.dims, context.settings.seed).fixing(
        shapes, dict(narrow.values)
    )


def _check(
    context: CommandContext,
    step: Specialize,
    feeds: list[dict[str, Any]] | None,
    result: Model,
) -> Validation:
    """Compare the result with the original, fed what was fixed and with its outputs sliced."""
    from graphcut.check.candidate import Candidate
    from graphcut.check.coverage import branch_warnings
    from graphcut.check.validate import validate

    original, narrow = context.reference, step.narrow
    reference = original
    if step.slices:
        reference = SliceOutputs(step.slices, move=False).apply(original, context.for_passes).model
    candidate = Candidate([[("model", result)]])
    samples = _samples(context, reference, narrow, feeds)
    found = validate(context.runtime, samples, candidate, context.tolerance)
    if (
        found.status == "unchecked"
        and not found.samples
        and (narrow.dims or narrow.shapes or narrow.values)
    ):
        _refuse_if_only_these_fail(context, _samples(context, original, narrow, None))
    # No input that the result accepts can reach a branch that it no longer has.
    coverage, left = found.coverage, set(track_branches(result).labels)
    found.warnings = [w for w in found.warnings if w not in branch_warnings(coverage)]
    gone = set(track_branches(original).labels) - left
    missed = [label for label in coverage.branches_not_run if label not in gone]
    coverage.branches, coverage.branches_not_run = len(left), missed
    found.warnings += branch_warnings(coverage)
    return accepted(context, found)


def _refuse_if_only_these_fail(context: CommandContext, narrowed: Samples) -> None:
    """Raise if the original runs, though not on any input that the result would accept."""
    model, runtime = narrowed.model, context.runtime
    generator = narrowed.generator
    try:
        generator.values(next(generator.candidates(0))[1], 0)
    except CheckError:  # the inputs are too large to make, which says nothing of the model
        return
    try:
        narrowed.run(runtime, model.output_names)
    except TooLargeError:
        return
    except CheckError as error:
        if Samples(model, None, {}, context.settings.seed).style_that_runs(runtime, 0):
            cause = str(error).splitlines()[0].partition(": ")[2]
            raise InputError(
                f"the model cannot take these sizes or values, though it runs on others\n{cause}"
            ) from None
