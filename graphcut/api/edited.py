"""Bringing a reference into the terms of a candidate that was edited, for `validate` and `bisect`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from graphcut.api.context import CommandContext
from graphcut.api.options import Settings
from graphcut.errors import InputError, nearest
from graphcut.ir import walk
from graphcut.ir.contract import EDITS
from graphcut.ir.model import Model

if TYPE_CHECKING:
    from graphcut.inputs.samples import Samples
    from graphcut.ir.edits import Step


class Replay(NamedTuple):
    """The reference with the candidate's edits made again, which gives it the same names."""

    model: Model
    steps: list[Step]


def replay(context: CommandContext, candidate: Model | None, ignore: bool = False) -> Replay:
    """Make the edits that the candidate records, if the reference is a model that they fit."""
    reference = context.reference
    plain = Replay(reference, [])
    if candidate is None or ignore:
        return plain
    if not any(EDITS in walk.metadata(model.proto) for model in (reference, candidate)):
        return plain
    from graphcut.ir.edits import edits_between
    from graphcut.passes.edit.edit import Editor
    from graphcut.passes.pipeline import PassContext

    editor = Editor(reference, PassContext(lambda: context.probe, lambda _: None, context.weights))
    try:
        if edits_between(candidate, reference):
            context.warn(
                "the reference is an edit of the candidate; swap them to compare through it"
            )
        editor.do(*edits_between(reference, candidate))
    except InputError as error:
        reason = str(error).splitlines()[0]
        context.warn(
            f"the edits that the candidate records were not applied to the reference: {reason}"
        )
        return plain
    return Replay(editor.model, editor.steps)


def mapped(done: Replay, pairs: Mapping[str, str], theirs: list[str]) -> Replay:
    """Rename by `--map`, whose left sides are the reference's own names. `theirs` are the candidate's."""
    from graphcut.ir.edits import renamed
    from graphcut.passes.edit.names import plan_rename, rename

    names = renamed(done.steps)
    step = plan_rename(
        done.model, {names.get(old, old): new for old, new in pairs.items()}, "--map"
    )
    ours = {value.name for value in done.model.feedable}.union(done.model.output_names)
    for old, new in step.values.items():
        if old in ours and new not in theirs:
            raise InputError(
                f"--map: the candidate has no input or output '{new}'{nearest(new, theirs)}"
            )
    return Replay(rename(done.model, step), [*done.steps, step])


def deferred(options: Mapping[str, Any], allowed: type) -> tuple[dict[str, Any], Settings]:
    """Split off `feeds` and `dims`, which can be checked only once the edits are known."""
    return {**options, "feeds": None, "dims": None}, Settings.parse(options, allowed)


def samples_for(context: CommandContext, done: Replay, given: Settings) -> Samples:
    """Return samples of the edited model's inputs. `given` is from `deferred`."""
    from graphcut.check.edited import edited_samples
    from graphcut.inputs.samples import Samples

    feeds, dims, seed = given.feeds, given.dims, given.seed
    if done.steps:
        samples = edited_samples(context.reference, done.model, done.steps, feeds, dims, seed)
    else:
        samples = Samples.of(context.reference.unindexed(), feeds, dims, seed)
    for warning in samples.warnings:
        context.warn(warning)
    return samples


def with_edited_reference(
    context: CommandContext, candidate: Model | None, given: Settings
) -> CommandContext:
    """Return the context whose reference has the candidate's edits, for comparing node by node."""
    from graphcut.inputs.reference import Subject

    done = replay(context, candidate)
    samples = samples_for(context, done, given)
    context = context.with_samples(replace(samples, subject=Subject(done.model)))
    context.settings = given
    return context
