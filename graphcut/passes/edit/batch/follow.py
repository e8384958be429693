"""Following the rows through a graph and its bodies."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.index import Index, node_label
from graphcut.ir.ops import is_random, op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.passes.edit.batch.patch import Patch, Scope
from graphcut.passes.edit.batch.rows import STACKED, BatchError, Rows
from graphcut.passes.edit.batch.rules import RULES
from graphcut.passes.edit.batch.stacked import by_stacking
from graphcut.passes.edit.batch.tiled import by_tiling
from graphcut.plan.dag import reach


def refusal(node: pb.NodeProto, reason: object) -> InputError:
    return InputError(
        f"the batch cannot be made dynamic: the {node.op_type} '{node_label(node)}' {reason}"
    )


def follow(scope: Scope, graph: Index) -> None:
    """Mend each node that reads rows, and note in `scope.rows` where those of its results lie."""
    for number in graph.order:
        scope.writers.update(dict.fromkeys(graph.nodes[number].output, graph.nodes[number]))
        if any(graph.names[value] in scope.rows for value in graph.dag.reads[number]):
            patch = Patch(scope, graph.nodes[number])
            try:
                if bodies := graph.bodies.get(number):
                    _control_flow(patch, bodies)
                else:
                    _plain(patch)
            except BatchError as error:
                raise refusal(patch.node, error) from None


def _plain(patch: Patch) -> None:
    node, is_one = patch.node, patch.scope.size == 1
    if is_random(node) and not _is_for_inference(patch):
        raise BatchError("draws random numbers, so a row would not give what it gives alone")
    own = RULES.get((node.domain, node.op_type))
    if (own and own(patch)) or by_tiling(patch, may_move=False):
        return
    if is_one and (by_stacking(patch) or by_tiling(patch, may_move=True)):
        return
    if op_of(node).tile is None:
        raise BatchError("is an op of which graphcut does not know how it treats rows")
    raise BatchError("combines different rows of the batch, or treats them differently")


def _is_for_inference(patch: Patch) -> bool:
    """Say whether a node is a dropout that is switched off."""
    if (flag := op_of(patch.node).training_flag) is None:
        return False
    fact = patch.scope.facts[patch.node.input[flag]]
    return fact.exact and not any(fact.content or ())


def _control_flow(patch: Patch, bodies: list[Index]) -> None:
    node = patch.node
    inner = [
        replace(
            patch.scope,
            facts=facts,
            rows=_captured_rows(patch.scope, body),
            writers=patch.scope.writers.new_child(),
        )
        for body, facts in zip(bodies, patch.scope.facts.inside(node), strict=False)
        if facts is not None
    ]
    if len(inner) != len(bodies) or not walk.is_op(node, "If", "Loop", "Scan") or patch.opset < 9:
        raise BatchError("has a body that graphcut cannot follow")
    if node.op_type == "If":
        _branches(patch, bodies, inner)
    else:
        _iteration(patch, bodies[0], inner[0])


def _captured_rows(scope: Scope, body: Index) -> ChainMap[str, Rows]:
    return ChainMap({}, {name: scope.rows[name] for name in body.captured if name in scope.rows})


def _outputs(body: Index) -> list[str]:
    return [body.names[value] for value in body.dag.outputs]


def _branches(patch: Patch, bodies: list[Index], scopes: list[Scope]) -> None:
    if patch.rows:
        raise BatchError("takes a branch by the values of a row, and rows may disagree")
    for body, scope in zip(bodies, scopes, strict=True):
        follow(scope, body)
    wanted: dict[int, Rows] = {}
    for body, scope in zip(bodies, scopes, strict=True):
        for at, name in enumerate(_outputs(body)):
            if name in scope.rows and wanted.setdefault(at, scope.rows[name]) != scope.rows[name]:
                wanted[at] = STACKED
    for body, scope in zip(bodies, scopes, strict=True):
        _return(patch, body, scope, wanted)
    patch.scope.rows.update({patch.node.output[at]: rows for at, rows in wanted.items()})


def _return(patch: Patch, body: Index, scope: Scope, wanted: Mapping[int, Rows]) -> None:
    """Make a body return its results with their rows where they are wanted, by position."""
    assert isinstance(body.owner, pb.GraphProto)
    values, new = list(body.owner.output), scope.edit.append("batch/", body)
    for at, rows in wanted.items():
        name = scope.moved(values[at].name, rows, new, patch.node)
        values[at] = _unshaped(name, scope.facts[values[at].name].element)
    scope.edit.set_outputs(values, body)
    scope.edit.undeclare(scope.rows.keys(), body)


def _unshaped(name: str, element: int) -> pb.ValueInfoProto:
    return pb.ValueInfoProto(name=name, type=ValueFacts(element).type_proto())


def _iteration(patch: Patch, body: Index, scope: Scope) -> None:
    """A state has rows from the start if any trip gives it some."""
    node = patch.node
    assert isinstance(body.owner, pb.GraphProto)
    inputs, outputs = [value.name for value in body.owner.input], _outputs(body)
    # A Loop has a count and a condition before its states, and its body returns the condition.
    skipped = int(node.op_type == "Loop")
    states = range(2 * skipped, len(inputs) - walk.attribute(node, "num_scan_inputs", 0))
    scanned = walk.attribute(node, "scan_input_axes") or [0] * (len(inputs) - states.stop)
    for at, axis in enumerate(scanned, states.stop):
        if rows := patch.rows.get(at):
            axis %= len(patch.dims(at))
            if rows == STACKED or rows.axis == axis:
                raise BatchError("iterates over the rows of the batch")
            scope.rows[inputs[at]] = Rows(rows.axis - (rows.axis > axis), rows.outer)
    carried = {at: patch.rows[at] for at in states if at in patch.rows}
    while True:
        scope.rows.update({inputs[at]: rows for at, rows in carried.items()})
        reached = _computed_from(body, scope.rows)
        if not (
            more := [at for at in states if at not in carried and outputs[at - skipped] in reached]
        ):
            break
        carried |= {at: _usual_rows(patch, at) for at in more}
    follow(scope, body)
    if skipped and (patch.rows.keys() & {0, 1} or outputs[0] in scope.rows):
        raise BatchError("stops by the values of a row, and rows may disagree")
    wanted = {at - skipped: rows for at, rows in carried.items()}
    for at, rows in carried.items():
        patch.move(at, rows)
        patch.scope.rows[node.output[at - states.start]] = rows
    axes = walk.attribute(node, "scan_output_axes") or [0] * len(outputs)
    for at, axis in zip(range(len(states), len(node.output)), axes, strict=False):
        if rows := scope.rows.get(outputs[at + skipped]):
            wanted[at + skipped] = rows
            _collected(patch, at, rows, axis)
    _return(patch, body, scope, wanted)
    declared = [
        _unshaped(v.name, scope.facts[v.name].element) if v.name in scope.rows else v
        for v in body.owner.input
    ]
    scope.edit.set_inputs(declared, body)


def _usual_rows(patch: Patch, position: int) -> Rows:
    dims: Sequence[object] = patch.dims(position)
    return Rows(dims.index(patch.scope.size)) if patch.scope.size in dims else STACKED


def _collected(patch: Patch, position: int, rows: Rows, axis: int) -> None:
    """State the rows of an output that has one slice from each trip along `axis`."""
    if not (name := patch.node.output[position]):
        return
    rank = len(patch.scope.dims(name))
    if rows != STACKED:
        patch.gives(Rows(rows.axis + (axis % rank <= rows.axis), rows.outer), position)
    elif axis == 0:
        patch.then(position, lambda value: patch.after.transposed(value, rank + 1, 1, 0))
        patch.gives(STACKED, position)
    else:
        raise BatchError("collects a result that has lost its batch axis")


def _computed_from(body: Index, names: Collection[str]) -> set[str]:
    """Return `names` and the values whose elements depend on theirs."""
    dag = body.dag
    onward = [
        [v for n in readers if not op_of(body.nodes[n]).reads_shape for v in dag.writes[n]]
        for readers in dag.readers
    ]
    return {body.names[value] for value in reach((body.ids[n] for n in names), onward)}
