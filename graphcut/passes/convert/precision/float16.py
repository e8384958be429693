"""Computing in float16. Inputs, outputs and the borders of bodies keep their types."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import to_array
from graphcut.ir.builder import opset_of
from graphcut.ir.index import Index
from graphcut.ir.model import Model
from graphcut.ir.ops import is_random, op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert.precision.halves import LARGE, fits_float16, halved
from graphcut.passes.convert.precision.ranges import Range, SampleRunner, measure_ranges
from graphcut.passes.convert.precision.wiring import Convertible, DenseWeight, ScopedValue, Wiring
from graphcut.passes.pipeline import PassContext
from graphcut.units import count

_T = pb.TensorProto
#: Values above this stay float32: a quarter of float16's range, as new inputs may go further.
_LARGEST = float(np.finfo(np.float16).max) / 4
#: So do values that never reach this, below which float16 loses bits.
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
#: Ops whose results have a much wider range than their inputs, or that add up many of them.
_WIDE_RANGE = frozenset(
    """CumSum Exp Log Pow Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean
    ReduceProd ReduceSum ReduceSumSquare Sqrt""".split()
)
#: Ops whose results are in a small range, whatever they read.
_BOUNDED = frozenset({"Softmax", "Sigmoid", "Tanh", "Sin", "Cos"})
#: onnxruntime's own ops that take float16 for all their floats. onnx has no schemas for them.
_CONTRIB = frozenset(
    """Attention BiasGelu EmbedLayerNormalization FastGelu FusedMatMul Gelu GroupQueryAttention
    MatMulNBits MultiHeadAttention QuickGelu RotaryEmbedding SimplifiedLayerNormalization
    SkipLayerNormalization SkipSimplifiedLayerNormalization""".split()
)


@dataclass(frozen=True)
class _Site:
    """A node that can compute in float16, and the inputs and outputs that then change."""

    graph: Index
    node: pb.NodeProto
    inputs: list[int]
    outputs: list[int]


class Float16:
    narrow, wide = "float16", "float32"

    def __init__(
        self, wiring: Wiring, exact: set[ScopedValue], context: PassContext, run: SampleRunner
    ) -> None:
        """The values `exact` must not change."""
        self._wiring = wiring
        weights = [w for w in wiring.weights.values() if w.tensor.data_type == _T.FLOAT]
        unfit = {weight.value for weight in weights if not fits_float16(weight)}
        self._weights = {
            w.value: w for w in weights if w.value not in unfit and w.value not in exact
        }
        sites = _without_fragile(wiring, _sites(wiring), unfit)
        sites = [s for s in sites if exact.isdisjoint(wiring.writes(s.graph, s.node))]
        touched = {value for site in sites for value in self._values(site)} - self._weights.keys()
        ranges = measure_ranges(wiring, touched, run)
        # Nothing is known of the values of a node that no sample has reached.
        reached = [s for s in sites if any(v in ranges for v in wiring.writes(s.graph, s.node))]
        if unreached := _in_bodies(wiring, sites) - _in_bodies(wiring, reached):
            context.warn(
                f"{count(unreached, 'node')} that no sample reached still compute in float32\n"
                "to convert them, add two --feeds in a row that reach their branch"
            )
        self._sites = [site for site in reached if self._is_in_range(site, ranges)]

        #: For each weight, the layers that must all be converted for it to be stored in float16.
        self._owners: dict[ScopedValue, list[int]] = {}
        self.layers: list[Convertible] = []
        for number, site in enumerate(self._sites):
            read = [self._weights[v] for v in set(self._values(site)) if v in self._weights]
            self.layers.append(Convertible(site.node, sum(weight.bytes for weight in read) // 2))
            for weight in read:
                self._owners.setdefault(weight.value, []).append(number)
        for value, weight in self._weights.items():
            if value not in self._owners and weight.size >= LARGE and wiring.readers[value]:
                self._owners[value] = [len(self.layers)]
                self.layers.append(Convertible(wiring.readers[value][0].node, weight.bytes // 2))
        self._halves = {
            value: halved(self._weights[value], context.weights) for value in self._owners
        }

    def _values(self, site: _Site) -> list[ScopedValue]:
        reads = self._wiring.reads(site.graph, site.node)
        writes = self._wiring.writes(site.graph, site.node)
        return [*(reads[at] for at in site.inputs), *(writes[at] for at in site.outputs)]

    def _is_in_range(self, site: _Site, ranges: dict[ScopedValue, Range]) -> bool:
        peaks = (ranges[value].peak for value in self._values(site) if value in ranges)
        return all(not peak or _SMALLEST <= peak <= _LARGEST for peak in peaks)

    def build(self, converted: Collection[int]) -> Model:
        wiring, edit, chosen = self._wiring, Rewriter(self._wiring.model), set(converted)
        sites = {id(s.node): s for number, s in enumerate(self._sites) if number in chosen}
        forms = _Forms(wiring, edit)
        for value, owners in self._owners.items():
            weight = self._weights[value]
            if chosen.issuperset(owners) and _is_worth_storing(wiring, weight, sites):
                weight.remove(edit)
                edit.add_weight(self._halves[value], weight.graph)
                forms.halves[value] = value.name
        for graph, node in wiring.all_nodes():
            forms.connect(graph, node, sites.get(id(node)))
        for graph in wiring.model.index.graphs():
            edit.declare(forms.restated(graph), graph)
        return edit.finish()


def _in_bodies(wiring: Wiring, sites: list[_Site]) -> int:
    return sum(site.graph is not wiring.model.index for site in sites)


def _is_worth_storing(wiring: Wiring, weight: DenseWeight, converted: Collection[int]) -> bool:
    """A small constant stays exact if any reader takes it as float32."""
    readers = wiring.readers[weight.value]
    return weight.size >= LARGE or all(id(read.node) in converted for read in readers)


class _Forms:
    """Gives each node its inputs in the type that it takes, with one Cast a value and graph."""

    def __init__(self, wiring: Wiring, edit: Rewriter) -> None:
        self._wiring, self._edit = wiring, edit
        #: The name of each value that is made in float16. It is its own, unless a graph returns it.
        self.halves: dict[ScopedValue, str] = {}
        self._casts: dict[tuple[int, ScopedValue], str] = {}

    def connect(self, graph: Index, node: pb.NodeProto, site: _Site | None) -> None:
        edit, inputs = self._edit, list(node.input)
        for at, value in enumerate(self._wiring.reads(graph, node)):
            half = self.halves.get(value)
            if site and at in site.inputs:
                inputs[at] = half or self._cast(graph, node, value, _T.FLOAT16)
            elif half == value.name and not (op_of(node).reads_shape or walk.is_op(node, "Cast")):
                inputs[at] = self._cast(graph, node, value, _T.FLOAT)
        if not site and inputs == list(node.input):
            return
        changed = edit.change(node)
        changed.input[:] = inputs
        for at in site.outputs if site else ():
            value = ScopedValue(id(graph), node.output[at])
            if value in self._wiring.returned:
                changed.output[at] = edit.fresh(f"{value.name}_half")
                edit.after(node).add("Cast", changed.output[at], output=value.name, to=_T.FLOAT)
            self.halves[value] = changed.output[at]

    def _cast(self, graph: Index, reader: pb.NodeProto, value: ScopedValue, element: int) -> str:
        if (key := (id(graph), value)) not in self._casts:
            self._casts[key] = self._edit.before(reader).add("Cast", value.name, to=element)
        return self._casts[key]

    def restated(self, graph: Index) -> list[pb.ValueInfoProto]:
        """Return a graph's value_info with the new types."""
        stated = [walk.copied(value) for value in graph.owner.value_info]
        for value in stated:
            if self.halves.get(self._wiring.value(graph, value.name)) == value.name:
                value.type.tensor_type.elem_type = _T.FLOAT16
        returned = {graph.names[value] for value in graph.dag.outputs}
        return [value for value in stated if value.name not in returned]


def _sites(wiring: Wiring) -> list[_Site]:
    opset, found = opset_of(wiring.model.proto), []
    for graph, node in wiring.nodes():
        op = op_of(node)
        if op.quantisation or is_random(node) or walk.bodies(node.attribute):
            continue
        sides = wiring.reads(graph, node), wiring.writes(graph, node)
        if any(value.name and not wiring.element(value) for side in sides for value in side):
            continue
        inputs, outputs = ([at for at, v in enumerate(s) if wiring.is_float32(v)] for s in sides)
        if node.domain in walk.ONNX_DOMAINS and (kinds := _type_variables(node.op_type, opset)):
            taken, made = kinds
            inputs = [at for at in inputs if taken[min(at, len(taken) - 1)]]
            bound = {taken[min(at, len(taken) - 1)] for at in inputs}
            outputs = [at for at in outputs if made[min(at, len(made) - 1)] in bound]
        elif node.op_type not in _CONTRIB or node.domain not in ("", "com.microsoft"):
            continue
        if inputs and outputs:
            found.append(_Site(graph, node, inputs, outputs))
    return found


@cache
def _type_variables(op_type: str, opset: int) -> tuple[list[str], list[str]] | None:
    """Return the type variable of each input and output that may be float16, and else ''."""
    from onnx import defs

    try:
        schema = defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None
    allowed = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }
    # A region of interest holds coordinates, which must stay exact.
    taken, made = (
        [
            each.type_str if each.type_str in allowed and "roi" not in each.name else ""
            for each in side
        ]
        for side in (schema.inputs, schema.outputs)
    )
    return taken or [""], made


def _without_fragile(wiring: Wiring, sites: list[_Site], unfit: set[ScopedValue]) -> list[_Site]:
    """Leave out nodes that float16 may spoil at sizes or masks which the samples do not have.

    Those compute on positions and counts, or on values of a wide range: a mask of -3e38, an epsilon
    of 1e-12, a sum of squares. Both kinds pass on from node to node, up to one with weights.
    """
    counts, wide, left_out = set[ScopedValue](), set(unfit), set[int]()
    for graph, node in wiring.nodes():
        floats = [value for value in wiring.reads(graph, node) if wiring.is_float32(value)]
        sizes = [wiring.weights[value].size for value in floats if value in wiring.weights]
        computed = [value for value in floats if value not in wiring.weights]
        largest, writes = max(sizes, default=0), wiring.writes(graph, node)
        is_source = walk.is_op(node, "Range") or not floats
        if is_source or (computed and counts.issuperset(computed) and largest < LARGE):
            counts.update(value for value in writes if value not in wiring.weights)
            left_out.add(id(node))
        inherits = op_of(node).cheap and largest <= 1 and not wide.isdisjoint(floats)
        if node.op_type in _WIDE_RANGE or inherits or _fills_with_huge(node):
            wide.update(() if node.op_type in _BOUNDED else writes)
            left_out.add(id(node))
        elif not unfit.isdisjoint(floats):
            left_out.add(id(node))
    return [site for site in sites if id(site.node) not in left_out]


def _fills_with_huge(node: pb.NodeProto) -> bool:
    if not walk.is_op(node, "ConstantOfShape") or not node.attribute:
        return False
    return bool(abs(to_array(node.attribute[0].t).astype(float)).max() > _LARGEST)
