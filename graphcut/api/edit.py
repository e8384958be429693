"""`graphcut edit`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Unpack

from graphcut.analysis.inside import pointing_inside
from graphcut.api.context import CommandContext, as_list, open_context
from graphcut.api.edited import Replay, deferred, samples_for
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite, start
from graphcut.api.sources import ModelSource
from graphcut.errors import CheckError, InputError
from graphcut.ir.model import Model
from graphcut.ir.node_names import with_unique_node_names
from graphcut.ort.worker import RunError
from graphcut.passes.edit.adapt_plan import Numbers
from graphcut.passes.edit.edit import Edit
from graphcut.passes.edit.fix import drop_duplicates, fixed
from graphcut.passes.pipeline import Given
from graphcut.storage.read import read_model


def edit(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    dynamic_batch: bool = False,
    batch_axes: Mapping[str, int | None] | None = None,
    rename: Mapping[str, str] | None = None,
    retype: Mapping[str, Any] | None = None,
    layout: Mapping[str, str] | None = None,
    mean: Mapping[str, Numbers] | None = None,
    std: Mapping[str, Numbers] | None = None,
    append: Mapping[str, str | Sequence[str]] | None = None,
    add_outputs: str | Sequence[str] | None = None,
    fix: bool = False,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Change a model's batch size, inputs and outputs, or mend its file.

    Each dict is by a name or a pattern, in the names of the model as it is given: `retype={"*_ids":
    "int32"}`, `layout={"x": "nhwc,bgr"}`, `append={"logits": ["softmax", "topk:k=5"]}`.
    """
    by_name: dict[str, Any] = {
        "batch_axes": _checked("batch_axes", batch_axes, int | None, "an axis or None"),
        "rename": _checked("rename", rename, str, "a new name"),
        "retype": _checked("retype", retype, object, "a type"),
        "layout": _checked("layout", layout, str, "a text such as 'nhwc'"),
        "mean": _checked("mean", mean, object, "numbers"),
        "std": _checked("std", std, object, "numbers"),
        "append": _checked("append", append, str | list | tuple, "an op or a list of ops"),
    }
    by_name["append"] = {
        name: list(map(str, as_list(ops))) for name, ops in by_name["append"].items()
    }
    if not (dynamic_batch or add_outputs or fix or any(by_name.values())):
        raise InputError("there is nothing to edit\n`graphcut edit --help` lists the edits")
    others, inputs = deferred(options, WriteOptions)
    with open_context(model, others, WriteOptions) as context:
        given, mended = _read_to_fix(context) if fix else (start(context), None)
        step = Edit(as_list(add_outputs), dynamic_batch or bool(batch_axes), fix=mended, **by_name)
        with pointing_inside(given, context.name):
            outcome = step.apply(given, context.for_passes)
        steps = list(outcome.contract.edits)
        if fix and context.settings.validate:
            _make_reference_load(context, given)
        samples = samples_for(context, Replay(outcome.model, steps), inputs)
        checking = context.with_samples(samples)
        checking.reference = context.reference
        return rewrite(checking, [Given(outcome)], output, "edited")


def _checked(option: str, given: Any, kind: Any, what: str) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(value, kind) for name, value in given.items()
    ):
        raise InputError(f"{option} is a dict from a name or a pattern to {what}")
    return dict(given)


def _read_to_fix(context: CommandContext) -> tuple[Model, list[str]]:
    """Return the model with its faults, but for those that keep it from being read."""
    mended: list[str] = []

    def mend(proto: Any) -> bool:
        mended.extend(drop_duplicates(proto))
        return bool(mended)

    context.reference = read_model(context.path, mend=mend)
    return start(context), mended


def _make_reference_load(context: CommandContext, given: Model) -> None:
    """The faults may keep onnxruntime from loading the original, and then it is no reference."""
    context.reference = with_unique_node_names(given, ())[0]
    try:
        with suppress(CheckError), context.runtime.open(context.reference):
            pass
    except RunError:
        context.reference = fixed(given, context.for_passes)[0]
        context.warn("onnxruntime does not load the original, so it is compared as --fix mends it")
