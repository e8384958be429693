"""Choosing the batch axis of each input, and giving the model its new signature."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from graphcut.analysis import shape_math
from graphcut.analysis.infer import assume, symbolic_facts
from graphcut.analysis.reachable import reachable
from graphcut.errors import InputError, nearest, some
from graphcut.inputs.reference import Subject
from graphcut.inputs.samples import Samples
from graphcut.inputs.sizes import is_cache
from graphcut.ir import walk
from graphcut.ir.dims import Dim, quotient, unknown
from graphcut.ir.edits import DynamicBatch
from graphcut.ir.facts import Facts
from graphcut.ir.inline import flattened, inlined
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.selection import matching
from graphcut.ir.values import UNKNOWN, facts_of, show_type
from graphcut.passes.edit.batch.follow import follow, refusal
from graphcut.passes.edit.batch.patch import Assumption, Scope
from graphcut.passes.edit.batch.rows import STACKED, BatchError, Rows
from graphcut.passes.edit.batch.tiled import recurrent_axes
from graphcut.passes.edit.common import without_leftovers
from graphcut.passes.pipeline import PassContext


def free_batch(
    model: Model, axes: Mapping[str, int | None], context: PassContext
) -> tuple[Model, DynamicBatch | None]:
    """`axes` are the user's, by an input's name or a pattern; None means that it has no batch."""
    chosen = _chosen_axes(model, axes)
    step = _plan(model, chosen)
    if _is_dynamic(model, step):
        context.warn(f"the batch is dynamic already, as '{step.dim}'")
        return model, None
    try:
        return with_dynamic_batch(model, step, context)
    except InputError as error:
        # An input of one number may be a setting, and no batch of 1.
        ranks = {value.name: len(facts_of(value.type).dims or ()) for value in model.inputs}
        kept = {n: axis for n, axis in step.inputs.items() if ranks[n] > 1 or n in chosen}
        if step.size == 1 and kept and kept != step.inputs:
            return with_dynamic_batch(model, replace(step, inputs=kept), context)
        if step.size == 1:
            raise
        taken = some((f"axis {axis} of '{name}'" for name, axis in step.inputs.items()), 3)
        raise InputError(
            f"{error}\nthe batch was taken to be {taken}; --batch-axis says otherwise"
        ) from None


def can_free_batch(model: Model) -> bool:
    """Say whether the batch is fixed, and every node has a rule. This runs nothing."""
    try:
        step = _plan(model, {})
        if _is_dynamic(model, step):
            return False
        _followed(_prepared(model, step), step)
    except InputError:
        return False
    return True


def _chosen_axes(model: Model, axes: Mapping[str, int | None]) -> dict[str, int | None]:
    inputs, chosen = {value.name: value.type for value in model.inputs}, {}
    for pattern, axis in axes.items():
        if not (names := [pattern] if pattern in inputs else matching(pattern, inputs)):
            hint = nearest(pattern, inputs) or f"\nits inputs: {some(inputs)}"
            raise InputError(f"--batch-axis: the model has no input '{pattern}'{hint}")
        for name in names:
            rank = len(facts_of(inputs[name]).dims or ())
            if axis is not None and not -rank <= axis < rank:
                raise InputError(
                    f"--batch-axis: '{name}' is {show_type(inputs[name])}, with no axis {axis}"
                )
            chosen[name] = None if axis is None else axis % rank
    return chosen


def _plan(model: Model, chosen: Mapping[str, int | None]) -> DynamicBatch:
    shapes = {v.name: dims for v in model.inputs if (dims := facts_of(v.type).dims)}
    known: dict[str, int | None] = {
        node.input[at]: axis
        for node in model.graph.node
        for at, axis in recurrent_axes(node)[0].items()
        if at < len(node.input) and node.input[at] in shapes
    }
    known.update(chosen)
    if not (usual := {n: axis for n in shapes if (axis := known.get(n, 0)) is not None}):
        raise InputError("--dynamic-batch: no input has an axis that could be the batch")
    # Believe the user first, and a vector last. A 1 is more likely the batch than a count of layers.
    leader = min(
        usual, key=lambda n: (n not in known, len(shapes[n]) < 2, shapes[n][usual[n]] != 1)
    )
    size, inputs = shapes[leader][usual[leader]], {}
    for name, axis in usual.items():
        dims = shapes[name]
        if dims[axis] == size or (name in known and not isinstance(dims[axis], int)):
            inputs[name] = axis
        elif name in chosen:
            raise InputError(
                f"--batch-axis: '{leader}' has a batch of {size}, and '{name}' of {dims[axis]}"
            )
        elif len(dims) > 2 and dims[1] == size:  # a recurrent state: layers, batch, width
            inputs[name] = 1
    if size == 0:
        raise InputError(f"--dynamic-batch: '{leader}' has a batch of 0")
    if isinstance(size, str):
        return DynamicBatch(size, 1, inputs)
    taken = {str(dim) for dims in shapes.values() for dim in dims}
    return DynamicBatch(walk.fresh("batch", taken), size if isinstance(size, int) else 1, inputs)


def _is_dynamic(model: Model, step: DynamicBatch) -> bool:
    """A batch that was only renamed still has its 1 in a Reshape."""
    declared = {value.name: facts_of(value.type).dims or () for value in model.inputs}
    if any(isinstance(declared[name][axis], int) for name, axis in step.inputs.items()):
        return False
    facts = symbolic_facts(model)
    batches = {(facts[name].dims or ())[axis] for name, axis in step.inputs.items()}
    for node in model.graph.node:
        if walk.is_op(node, "Reshape") and len(node.input) == 2:
            old, target = facts[node.input[0]].dims or (None,), facts[node.input[1]]
            sizes = target.content or ()
            if (
                old[0] in batches
                and target.exact
                and (sizes[:1] == (1,) or min(sizes, default=1) > 0)
            ):
                return False
    return True


def with_dynamic_batch(
    model: Model, step: DynamicBatch, context: PassContext, also: Collection[str] = ()
) -> tuple[Model, DynamicBatch]:
    """Return the model, and the step with the rows of its outputs and of the values in `also`."""
    model = _prepared(model, step)
    scope = _followed(model, step)
    edit = scope.edit
    outputs = _declare_outputs(scope, step)
    _test(scope, context)
    edit.set_inputs(_sized(value, step, step.dim) for value in model.graph.input)
    edit.undeclare(scope.rows.keys())
    for name in scope.rows.keys() & set(also):
        outputs.setdefault(name, _where(scope, name, scope.rows[name]) or {})
    return without_leftovers(model, edit.finish()), replace(step, outputs=outputs)


def _followed(model: Model, step: DynamicBatch) -> Scope:
    edit = Rewriter(model)
    start, (first, axis) = edit.prepend("batch/"), next(iter(step.inputs.items()))
    rows = {name: Rows(axis) for name, axis in step.inputs.items()}
    scope = Scope(edit, _facts_unless_empty(model), rows, step.size, start.dim(first, axis), start)
    follow(scope, model.index)
    return scope


def _prepared(model: Model, step: DynamicBatch) -> Model:
    """Return the model at its old batch size, without calls or branches that are decided."""
    edit = Rewriter(model)
    edit.set_inputs(_sized(value, step, step.size) for value in model.graph.input)
    model = flattened(edit.finish())
    while chosen := {
        (id(graph.index), node): branch
        for graph in reachable(model, symbolic_facts(model))
        for node in graph.index.bodies
        if (branch := graph.branch(node))
    }:
        model = inlined(model, chosen)
    return model


def _facts_unless_empty(model: Model) -> Facts:
    """A size of 0 in a Reshape copies another, which hides most shapes. Only a cache starts empty."""
    facts, lengths = symbolic_facts(model), dict[Dim, Dim]()
    given = {}
    for value in model.inputs:
        for dim in (dims := facts[value.name].dims or ()):
            if isinstance(dim, str) and not is_cache(dim):
                lengths.setdefault(dim, unknown(low=1))
        if not lengths.keys().isdisjoint(dims):
            given[value.name] = facts[value.name]._replace(
                dims=tuple(lengths.get(d, d) for d in dims)
            )
    return assume(Model(model.proto), given) if given else facts


def _sized(value: pb.ValueInfoProto, step: DynamicBatch, size: int | str) -> pb.ValueInfoProto:
    if value.name in step.inputs:
        value = walk.copied(value)
        _set(value.type.tensor_type.shape.dim[step.inputs[value.name]], size)
    return value


def _set(stated: pb.TensorShapeProto.Dimension, dim: Dim) -> None:
    stated.ClearField("value")
    if isinstance(dim, int):
        stated.dim_value = dim
    elif isinstance(dim, str):
        stated.dim_param = dim


def _where(scope: Scope, name: str, rows: Rows) -> dict[str, int] | None:
    """Return where the rows lie as the step records it, unless no factor is a number."""
    if rows == STACKED:
        return {}
    if isinstance(rows.outer, int):
        return {"axis": rows.axis, "outer": rows.outer}
    inner = quotient([scope.dims(name)[rows.axis]], [rows.outer, scope.size])
    return {"axis": rows.axis, "inner": inner} if isinstance(inner, int) else None


def _declare_outputs(scope: Scope, step: DynamicBatch) -> dict[str, dict[str, int]]:
    """An output that depends on no row is repeated, if it starts with an axis of the batch's size."""
    edit, model = scope.edit, scope.edit.source
    new, inputs = edit.append("batch/"), {value.name for value in model.graph.input}
    values, places, swaps = [], {}, dict[str, str]()
    for value in map(walk.copied, model.graph.output):
        name, dims = value.name, scope.facts.get(value.name, UNKNOWN).dims
        values.append(value)
        if (rows := scope.rows.get(name)) is None:
            if not dims or dims[0] != step.size or name in inputs:
                continue
            reader = pb.NodeProto(op_type="output", name=name)
            try:
                value.name = swaps.get(name) or scope.moved(name, Rows(0), new, reader)
            except BatchError as error:
                raise refusal(reader, error) from None
            swaps |= {name: value.name}
        rows = rows or Rows(0)
        if (where := _where(scope, name, rows)) is None:
            raise InputError(f"the output '{name}' has its batch folded between two dynamic sizes")
        places[name] = where
        _declare(value, dims, rows, step)
    edit.set_outputs(values)
    for name, repeated in swaps.items():
        edit.rename({name: edit.fresh(f"{name}_once"), repeated: name})
    return places


def _declare(
    value: pb.ValueInfoProto, dims: tuple[Dim, ...] | None, rows: Rows, step: DynamicBatch
) -> None:
    tensor = value.type.tensor_type
    if dims is None:
        tensor.ClearField("shape")
        return
    if len(stated := tensor.shape.dim) != len(dims):
        del stated[:]
        stated.extend(pb.TensorShapeProto.Dimension() for _ in dims)
    for old, dim in zip(stated, dims, strict=True):
        if isinstance(dim, int):
            _set(old, dim)
    if rows == STACKED:
        stated.insert(0, pb.TensorShapeProto.Dimension(dim_param=step.dim))
    else:
        each = quotient([dims[rows.axis]], [step.size])
        known = f"{each}*{step.dim}" if isinstance(each, int) else None
        _set(stated[rows.axis], step.dim if each == 1 else known)


def _test(scope: Scope, context: PassContext) -> None:
    """Test what the rules assumed of constants, on their elements or in a run of the original."""
    model, pending = scope.edit.source, list[Assumption]()
    for assumption in scope.assumptions:
        name, fact, holds, reader, fault = assumption
        if fact.exact:
            if not holds(shape_math.array(fact)):
                raise refusal(reader, fault.format(name))
        elif scope.facts.get(name) is fact:
            pending.append(assumption)
        else:
            raise refusal(reader, f"depends on '{name}' inside a body, which cannot be tested")
    if pending:
        names = list(dict.fromkeys(assumption.value for assumption in pending))
        _, runs = Samples(Subject(model)).run(context.probe.runtime, names)
        for name, _, holds, reader, fault in pending:
            if not all(holds(values[name]) for values in runs if values[name].size):
                raise refusal(reader, fault.format(name))
