"""Slicing a chosen region of a small model, whatever a planner would make of it."""

import numpy as np
import onnx
from helpers import session

from graphcut.analysis.chunk.axes import follow
from graphcut.analysis.chunk.banded import Banded
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.estimate import slicings
from graphcut.analysis.chunk.fallback import fallback_of, is_writable
from graphcut.analysis.chunk.region import region_of
from graphcut.analysis.chunk.style import Forms
from graphcut.analysis.footprint import footprint
from graphcut.analysis.infer import concrete_facts, symbolic_facts
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter, permuted
from graphcut.passes.memory.chunk.write import CoverWriter
from graphcut.plan.chunk.cover import Cover, Option, Span


def feeds_for(proto, sizes, seed=0):
    """Floats have a mean of 1; integers are 0, 1 or 2, and so valid as indices."""
    rng, feeds = np.random.default_rng(seed), {}
    for value in proto.graph.input:
        tensor = value.type.tensor_type
        shape = [
            eval(d.dim_param, {}, sizes) if d.dim_param else d.dim_value for d in tensor.shape.dim
        ]
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        drawn = rng.normal(1, 1, shape) if kind.kind == "f" else rng.integers(0, 3, shape)
        feeds[value.name] = np.asarray(drawn).astype(kind)
    return feeds


def dataflow(proto, sizes):
    model = Model(proto)
    sized = concrete_facts(model, feeds_for(proto, sizes))
    weights, opset = walk.weight_names(proto.graph), opset_of(proto)
    buffers, order = footprint(model, sized), model.index.order
    return model, Dataflow(buffers, order, symbolic_facts(model), sized, opset, weights)


def plans(flow, seed, start=0, end=None):
    """Yield each way to slice a region between two places whose axis runs through the node `seed`."""
    for tiling in flow.tilings(seed):
        if tiling.outputs:
            axis = follow(flow, seed, tiling)
            if region := region_of(flow, axis, start, len(flow.order) if end is None else end):
                yield from slicings(flow, region)


def regions(flow, seed):
    return (plan for plan in plans(flow, seed) if not isinstance(plan, Banded))


def sliced(model, flow, plan, trips, forbidden=(), always=False):
    """Return the model with a region in slices, or None if the ops allowed cannot write it.

    It gets an If only where it needs one, or `always`. That slices whatever can be sliced.
    """
    style = Forms(frozenset(forbidden))
    if not (forms := style.of(flow, plan)):
        return None
    fallback = fallback_of(flow, plan, forms, style)
    if not (fallback or is_writable(flow, plan, forms, fallback)):
        return None
    in_branch = 0 if always else 1
    if isinstance(plan, Banded):
        core = max(plan.units // (trips + 1), 1)
        options = [Option(0, 0, plan.bands.layout(core).count(plan.units), core, in_branch)]
        if options[0].trips < 3:
            return None
    else:
        options = [Option(0, 0, min(trips, loop.units), 1, in_branch) for loop in plan.loops]
    edit = Rewriter(model)
    cover = Cover(0, 0, [(Span(0, 1, 0, region=plan), options)])
    CoverWriter(edit, flow, cover, style, pin=True).write()
    written = edit.finish()
    return permuted(written, written.index.order).proto


def assert_computes_the_same(original, result, all_sizes, optimise=False):
    """Compare at each of the sizes that the original accepts, which must be some."""
    assert result.opset_import == original.opset_import

    assert list(result.graph.node) != list(original.graph.node)
    reference, candidate, accepted = session(original), session(result, optimise), 0
    for sizes in all_sizes:
        feeds = feeds_for(original, sizes)
        try:
            expected = reference.run(None, feeds)
        except Exception:
            continue
        accepted += 1
        for want, got in zip(expected, candidate.run(None, feeds), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), sizes
            close = 4e-3 if want.dtype == np.float16 else 1e-4
            scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=0, atol=close * scale, err_msg=str(sizes))
    assert accepted
