"""Applying a rewrite to the branches of an If, each as a model of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from graphcut.analysis import shape_math
from graphcut.analysis.footprint import footprint
from graphcut.errors import InputError
from graphcut.inputs.samples import Samples
from graphcut.ir import mapped, walk
from graphcut.ir.arrays import dtype_of
from graphcut.ir.carve import Carver
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.pins import take_pins
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.measure.planning import PlanningInputs
from graphcut.ort.worker import RunError
from graphcut.passes.pipeline import PassContext

#: Returns a model that computes the same, or the very same model if there is nothing to gain.
Rewrite = Callable[[Model, PassContext], Model]

#: An If is worked on if its branch takes this share of the model's peak. Each costs sessions.
_SHARE = 0.25


def within_branches(model: Model, context: PassContext, rewrite: Rewrite) -> Model:
    """Return the model with `rewrite` applied to both branches of each If that weighs on the peak.

    `rewrite` gets a model whose inputs are the values that the branch captures, and a context
    whose feeds are those of a real run. It may call this again, for nested branches. The caller
    measures the whole. If nothing changed, `model` itself is returned.
    """
    index = model.index
    if not (ifs := [node for node in index.bodies if walk.is_op(index.nodes[node], "If")]):
        return model
    buffers = footprint(model, context.probe.sized(model))
    least, edit = _SHARE * buffers.default_peak(), Rewriter(model)
    for node in ifs:
        if max((body.default_peak() for body in buffers.bodies.get(node, ())), default=0) <= least:
            continue
        for body in index.bodies[node]:
            with suppress(InputError, RunError):  # a captured value has no type, or no size
                branch = _as_model(model, body, context)
                result = rewrite(branch, _context_for(model, branch, context))
                if result is not branch:
                    _put_back(edit, body, result)
    if (changed := edit.finish()) is model:
        return model
    edit = Rewriter(changed)
    edit.unshadow()  # a new name in a branch may be one that the outer graph has
    return edit.finish()


def _as_model(model: Model, body: Index, context: PassContext) -> Model:
    """Return a branch with the weights and constants that it captures, and the rest as inputs."""
    index, carver = model.index, Carver(model)
    makers = {name: index.dag.producer[index.ids[name]] for name in body.captured}
    constants = {n: at for n, at in makers.items() if at >= 0 and op_of(index.nodes[at]).constant}
    weights = [name for name in makers if carver.is_weight(name)]
    inputs = [name for name in makers if name not in constants and name not in weights]
    described = context.probe.types.interface(model, inputs, ())[0]
    proto = carver.carve(
        list(constants.values()),
        (described[name] for name in inputs),
        (pb.ValueInfoProto(name=name) for name in weights),
    ).proto
    proto.graph.ClearField("output")
    proto.graph.MergeFrom(body.owner)  # type: ignore[arg-type]
    known = walk.functions(model.proto)
    proto.functions.extend(known[key] for key in sorted(walk.called(body.nodes, known)))
    return Model(proto, take_pins(proto))


def _context_for(model: Model, branch: Model, context: PassContext) -> PassContext:
    """Return a context that plans for the values which reach the branch. Its warnings are dropped,
    as a branch that is not taken need not run on them."""
    probe = context.probe
    names = [value.name for value in branch.inputs]
    values = {name: probe.feeds[name] for name in names if name in probe.feeds}
    if computed := [name for name in names if name not in values]:
        values |= _captured(model, computed, context)
    inputs = PlanningInputs(Samples.of(branch, [values], {}, 0))
    inner = replace(probe, inputs=inputs, upstream={}, warn=_ignore)
    return PassContext(lambda: inner, _ignore)


def _captured(model: Model, names: Sequence[str], context: PassContext) -> dict[str, Any]:
    """Return values from a run or, where nothing may be measured, zeros of their shapes."""
    probe = context.probe
    facts = probe.sized(model)
    if not probe.may_measure and all(facts[name].size is not None for name in names):
        return {
            name: shape_math.array(fact)
            if (fact := facts[name]).exact
            else np.zeros(fact.shape or (), dtype_of(fact.element))
            for name in names
        }
    with probe.runtime.open(model, expose=names) as session:
        return session.run(probe.feeds, names)


def _ignore(_warning: str) -> None:
    pass


def _put_back(edit: Rewriter, body: Index, result: Model) -> None:
    written = result.as_written()
    mapped.take_views(written)  # the whole model writes them again
    if walk.functions(written).keys() - edit.source.callees.keys():  # pins that need a function
        return
    graph, outer = written.graph, set(body.captured)
    walk.drop(graph.node, lambda node: not outer.isdisjoint(node.output))
    walk.drop(graph.initializer, lambda tensor: tensor.name in outer)
    walk.drop(graph.sparse_initializer, lambda sparse: sparse.values.name in outer)
    walk.drop(graph.value_info, lambda value: value.name in outer)
    walk.drop(graph.quantization_annotation, lambda note: note.tensor_name in outer)
    edit.remove(body.nodes)
    edit.remove_weights(walk.weight_names(body.owner), body)
    edit.undeclare(body.ids, body)
    edit.graft(edit.append(graph=body), graph)
    edit.import_opsets(written.opset_import)
