"""Why a layer is inexact, as far as the reference's values and the candidate's scales show."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphcut.check.bisect import Finding
from graphcut.check.compare import magnitude, root_mean_square
from graphcut.check.conversion.layers import Layer, Pairing
from graphcut.check.conversion.match import Side
from graphcut.check.conversion.splice import FLOAT16_MAX
from graphcut.check.precision import is_float, is_quantised
from graphcut.ir import walk
from graphcut.ir.arrays import Array, to_array
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import loaded
from graphcut.ir.values import type_name
from graphcut.ort.sessions import Runtime, Values

CauseKind = Literal["clipped", "coarse", "weights", "overflow", "underflow"]

#: Below these relative errors, rounding to 8 bits or to float16 is as good as it gets.
_USUAL_QUANTISED, _USUAL_FLOAT16 = 0.03, 0.01
#: A step explains a layer's error if its own relative error is this share of that.
_EXPLAINS = 0.5
#: onnxruntime's float16 converter clips weights to this, by default.
_CONVERTER_LIMIT = 1e4
_FLOAT16_TINY = float(np.finfo(np.float16).smallest_normal)


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    text: str


@dataclass(frozen=True)
class _Grid:
    """The numbers that a quantised tensor can hold."""

    step: float
    low: float
    high: float


def causes(
    runtime: Runtime, pairing: Pairing, worst: Mapping[Layer, Finding], feeds: Sequence[Values]
) -> dict[Layer, Cause | None]:
    """Explain each layer by the sample in which it differs most. Raises `RunError`."""
    reference, found = pairing.reference, dict[Layer, Cause | None]()
    around = {
        layer: [name for name in (*layer.makes, *layer.reads) if is_float(reference.element(name))]
        for layer, finding in worst.items()
        if not (finding.crash or finding.difference.problem)
    }
    inner = [name for names in around.values() for name in names if name not in pairing.inputs]
    if not inner:
        return found
    with runtime.open(reference.model, expose=inner) as session:
        for sample in sorted({worst[layer].sample for layer in around}):
            values = feeds[sample] | session.run(feeds[sample], inner)
            for layer, names in around.items():
                if worst[layer].sample == sample:
                    flat = {name: values[name].ravel() for name in names}
                    found[layer] = _cause(pairing, layer, worst[layer].difference.norm_error, flat)
    return found


def _cause(
    pairing: Pairing, layer: Layer, error: float, values: Mapping[str, Array]
) -> Cause | None:
    """`error` is the layer's own, and `values` the reference's joints around it, flat."""
    theirs = pairing.candidate
    nodes = [theirs.model.index.nodes[node] for node in layer.their_nodes]
    names = (name for node in nodes for name in (*node.input, *node.output) if name)
    found = None
    if any(theirs.element(name) == pb.TensorProto.FLOAT16 for name in names):
        found = _float16(pairing, layer, error, values)
    if not found and math.isfinite(error) and any(map(is_quantised, nodes)):
        found = _quantised(pairing, layer, error, values)
    return found


def _float16(
    pairing: Pairing, layer: Layer, error: float, values: Mapping[str, Array]
) -> Cause | None:
    if error < _USUAL_FLOAT16:
        return None
    for what, names in (("output", layer.makes), ("input", layer.reads)):
        largest = magnitude([values[name] for name in names if name in values])
        if largest > FLOAT16_MAX:
            return Cause("overflow", f"overflow of float16: its {what} reaches {largest:.3g}")
    if math.isinf(error):
        return Cause("overflow", "overflow of float16: its result is not finite")
    ours = pairing.reference
    read = {name for node in layer.nodes for name in ours.model.index.nodes[node].input if name}
    if (largest := magnitude([_constant(ours, name) for name in read])) > _CONVERTER_LIMIT:
        return Cause("overflow", f"overflow of float16: a weight of {largest:.3g} was clipped")
    for what, names in (("output", layer.makes), ("input", layer.reads)):
        for name in filter(values.__contains__, names):
            if 0 < (size := root_mean_square(values[name])) < _FLOAT16_TINY:
                return Cause("underflow", f"underflow of float16: its {what} is about {size:.2g}")
    return None


def _quantised(
    pairing: Pairing, layer: Layer, error: float, values: Mapping[str, Array]
) -> Cause | None:
    found: list[tuple[float, Cause]] = []
    grids = list(_grids(pairing, layer, values))
    for name, grid in grids:
        exact = values[name][np.isfinite(values[name])].astype(np.float64)
        if not (length := np.linalg.norm(exact)):
            continue
        what = "output" if name in layer.makes else "input"
        inside = exact.clip(grid.low, grid.high)
        clipped = float(np.linalg.norm(exact - inside) / length)
        rounded = float(np.linalg.norm(inside - np.round(inside / grid.step) * grid.step) / length)
        span = f"its {what} spans {exact.min():.3g} to {exact.max():.3g}"
        text = f"clipped by its range: {span}, the range {grid.low:.3g} to {grid.high:.3g}"
        found.append((clipped, Cause("clipped", text)))
        typical = length / math.sqrt(exact.size)
        text = f"too coarse a scale: steps of {grid.step:.3g} for an {what} of about {typical:.2g}"
        found.append((rounded, Cause("coarse", text)))
    size, cause = max(found, key=lambda pair: pair[0], default=(0.0, None))
    if cause and size >= _EXPLAINS * error:
        return cause if cause.kind == "clipped" or error > _USUAL_QUANTISED else None
    nodes, theirs = pairing.candidate.model.index.nodes, pairing.candidate
    has_weights = any(
        theirs.is_constant(name) and not is_float(theirs.element(name)) and theirs.facts[name].dims
        for node in layer.their_nodes
        if is_quantised(nodes[node]) or op_of(nodes[node]).lookup
        for name in filter(None, nodes[node].input)
    )
    # A product may amplify the rounding of its input, which then looks the same.
    if has_weights and error > _USUAL_QUANTISED and all(name in layer.makes for name, _ in grids):
        return Cause("weights", "its quantised weights")
    return None


def _grids(
    pairing: Pairing, layer: Layer, values: Mapping[str, Array]
) -> Iterator[tuple[str, _Grid]]:
    """Yield each joint that a layer makes or reads in a quantised form, with its grid."""
    theirs, joint_of = pairing.candidate, pairing.joint_of
    forms = [form for name in layer.makes for form in pairing.joints[name].quantisers]
    static = [
        (joint_of[form].name, form, joint_of[form].quantisers[form])
        for form in (*forms, *pairing.quantised_reads(layer))
    ]
    for node in map(theirs.model.index.nodes.__getitem__, layer.their_nodes):
        joint = joint_of.get(node.input[0]) if node.input else None
        if not joint or joint.name not in layer.reads or joint.name not in values:
            continue
        if op_of(node).quantisation == "quantise":
            static.append((joint.name, node.output[0], node))
        elif walk.is_op(node, "DynamicQuantizeLinear"):
            low, high = (float(f(values[joint.name], initial=0)) for f in (np.min, np.max))
            if 0 < high - low < math.inf:
                yield joint.name, _Grid((high - low) / 255, low, high)
    for name, form, node in static:
        scale, zero = (_constant(theirs, n) if n else np.zeros(()) for n in [*node.input, ""][1:3])
        integer = re.fullmatch(r"(u?)int(\d+)", type_name(theirs.element(form)))
        is_per_tensor = scale is not None and zero is not None and scale.size == zero.size == 1
        if integer and name in values and is_per_tensor and scale and zero is not None:
            levels, step = 2 ** int(integer[2]), float(scale.item())
            low = (0 if integer[1] else -levels // 2) - float(zero.item())
            yield name, _Grid(step, low * step, (low + levels - 1) * step)


def _constant(side: Side, name: str) -> Array | None:
    node = side.maker(name)
    tensor = walk.constant_tensor(node) if node else side.weights.get(name)
    return to_array(loaded(tensor)) if tensor else None
