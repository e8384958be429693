"""The `edit` pass: from flags to steps, and from steps to a model."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from graphcut.errors import InputError
from graphcut.ir import edits
from graphcut.ir.contract import Contract
from graphcut.ir.edits import Step
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.selection import select_tensors
from graphcut.ir.values import show_type
from graphcut.passes.edit.adapt import adapt
from graphcut.passes.edit.adapt_plan import Numbers, plan_adapters
from graphcut.passes.edit.append import append, suppress
from graphcut.passes.edit.append_plan import operations, plan_append
from graphcut.passes.edit.batch.free import free_batch, with_dynamic_batch
from graphcut.passes.edit.common import with_valid_constants
from graphcut.passes.edit.fix import checker_errors, fixed
from graphcut.passes.edit.names import plan_rename, rename, select
from graphcut.passes.edit.record import recorded, respecialized
from graphcut.passes.edit.report import Edited
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.passes.prune import Prune
from graphcut.passes.sort import Sort


@dataclass(frozen=True)
class Edit:
    """Names change last, so every option uses those of the model as it was given."""

    name: ClassVar[str] = "edit"
    add_outputs: Sequence[str] = ()
    dynamic_batch: bool = False
    batch_axes: Mapping[str, int | None] = field(default_factory=dict)
    append: Mapping[str, Sequence[str]] = field(default_factory=dict)
    retype: Mapping[str, Any] = field(default_factory=dict)
    layout: Mapping[str, str] = field(default_factory=dict)
    mean: Mapping[str, Numbers] = field(default_factory=dict)
    std: Mapping[str, Numbers] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    #: None leaves faults alone. Otherwise these are what was mended to read the file at all.
    fix: Sequence[str] | None = None

    def apply(self, model: Model, context: PassContext) -> Outcome[Edited]:
        editor, mended = Editor(model, context), None
        if self.fix is not None:
            editor.model, mended = fixed(model, context)
            mended = [*self.fix, *mended]
            editor.steps += [edits.Redeclare()] * (editor.model.graph.output != model.graph.output)
        self._change_outputs(editor)
        if self.retype or self.layout or self.mean or self.std:
            editor.do(*plan_adapters(editor.model, self.retype, self.layout, self.mean, self.std))
        if (step := plan_rename(editor.model, self.rename)).values or step.dims:
            editor.do(step)
        model = with_valid_constants(model, editor.model)
        model = recorded(Sort().apply(model, context).model, editor.steps, context.warn)
        left = None if mended is None else checker_errors(model)
        for error in left or ():
            context.warn(f"onnx's checker still rejects the model: {error}")
        if not editor.steps and mended is None:
            context.warn("nothing was changed, as the model is already what the flags ask for")
        report = Edited(
            inputs={value.name: show_type(value.type) for value in model.inputs},
            outputs={value.name: show_type(value.type) for value in model.graph.output},
            changes=editor.changes,
            fixed=mended,
            left=left,
        )
        return Outcome(model, report, Contract(edits=tuple(editor.steps)))

    def _change_outputs(self, editor: Editor) -> None:
        model = editor.model
        if self.add_outputs:
            names = select_tensors(model.index, self.add_outputs, ())
            if names := [name for name in names if name not in model.output_names]:
                editor.do(edits.AddOutputs(names))
        if self.dynamic_batch:
            editor.model, step = free_batch(editor.model, self.batch_axes, editor.context)
            editor.note(*filter(None, [step]))
        outputs = editor.model.output_names
        for pattern, texts in self.append.items():
            for name in select("--append", "output", pattern, outputs):
                for op, options in (found for text in texts for found in operations(text)):
                    editor.do(plan_append(editor.model, name, op, options))


@dataclass
class Editor:
    """A model, and the steps that have led to it."""

    model: Model
    context: PassContext
    steps: list[Step] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)

    def note(self, *steps: Step) -> None:
        self.steps += steps
        self.changes += edits.described(steps)

    def do(self, *steps: Step) -> None:
        """Carry out steps. Raise `InputError` if one does not fit the model."""
        for adapts, group in itertools.groupby(steps, lambda step: isinstance(step, edits.Adapt)):
            run = list(group)
            if adapts:
                self.model, remarks = adapt(
                    self.model, cast(list[edits.Adapt], run), self.context.warn
                )
                self.note(*run)
                self.changes += remarks
            else:
                for step in run:
                    self._do_one(step, steps)

    def _do_one(self, step: Step, steps: Sequence[Step]) -> None:
        model, context = self.model, self.context
        match step:
            case edits.AddOutputs():
                model = _with_outputs(model, step.names, context)
            case edits.KeepOutputs():
                model = Prune(step.names).apply(model, context).model
            case edits.DynamicBatch():
                model, step = _replay_batch(model, step, steps, context)
            case edits.Append():
                model = append(model, step, context)
            case edits.Suppress():
                model = suppress(model, step, context)
            case edits.Rename():
                model = rename(model, step)
            case edits.Redeclare():
                model = fixed(model, context)[0]
            case edits.Specialization():
                model = respecialized(model, step, context)
        self.model = model
        self.note(step)


def _with_outputs(model: Model, names: Sequence[str], context: PassContext) -> Model:
    names = [name for name in names if name not in model.output_names]
    for name in names:
        model.index.value(name)
    described = context.probe.types.interface(model, (), names)[1]
    edit = Rewriter(model)
    edit.set_outputs([*model.graph.output, *(described[name] for name in names)])
    edit.undeclare(names)
    return edit.finish()


def _replay_batch(
    model: Model, step: edits.DynamicBatch, steps: Sequence[Step], context: PassContext
) -> tuple[Model, edits.DynamicBatch]:
    """Later steps may return inner values, whose rows must then be known too."""
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.inputs}
    fits = all(0 <= axis < ranks.get(name, 0) for name, axis in step.inputs.items())
    if not (fits and step.inputs and step.size > 0):
        raise InputError("the model has other inputs than those whose batch was freed")
    exposing = (s for s in steps if isinstance(s, edits.AddOutputs | edits.KeepOutputs))
    return with_dynamic_batch(model, step, context, [name for s in exposing for name in s.names])
