"""What a default session makes of each weight, and what mapping it would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphcut.analysis.costs import operation_count
from graphcut.ir import mapped, walk
from graphcut.ir.builder import opset_of
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import Stored, stored
from graphcut.ir.values import UNKNOWN, ValueFacts
from graphcut.measure.packing import Kernel
from graphcut.passes.memory.weights.constants import scopes
from graphcut.passes.memory.weights.divide import product_at
from graphcut.plan.weights import Weight

#: A smaller weight is left alone: a view of it would take about as much memory.
_SMALLEST = 16 << 10
#: The kernels that pack a constant operand, with the time that they then save on each of its
#: elements, in the units of `operation_count`. MatMulNBits computes in another way without.
_PACKS: Mapping[str, float | None] = {
    **dict.fromkeys(["MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Attention"], 1.3),
    **dict.fromkeys(["ConvTranspose", "LSTM", "GRU"], 4.0),
    **dict.fromkeys(
        """MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul QLinearMatMul QGemm QAttention
        QLinearConv DynamicQuantizeLSTM""".split(),
        8.0,
    ),
    "MatMulNBits": None,
}
#: Widening an element and then reading it unpacked, in the same units.
_WIDENING = 3.0
#: A convolution in the plain layout and without its fusions takes this share of its time more.
_PLAIN_CONVOLUTION = 0.5
#: A weight that is folded or reordered is held this many times while loading, and the heap keeps that.
_FOLDED, _REORDERED = 2.0, 1.6
#: The time of a product on a short input, for each element of its weight.
_SHORT_PRODUCT = 1.7


@dataclass(frozen=True)
class Surveyed:
    place: Stored
    weight: Weight
    #: The weight that is marked for a view: itself, or the scale that it is dequantised with.
    marked: Stored | str


@dataclass
class _Use:
    """What the source's nodes do with one weight. Times are operation counts."""

    tensor: pb.TensorProto
    #: The nodes that read it, or a conversion of it, together with an activation.
    readers: int = 0
    convolving: float = 0
    #: The size of its largest conversion, and whether onnxruntime folds any.
    converted: int = 0
    folded: bool = False
    scale: Stored | str = ""
    #: Whether its product was rewritten, so that a graph's output is a Reshape of that.
    reshaped: bool = False
    #: For each reader, the size of its result if it can be divided.
    joined: list[int | None] = field(default_factory=list)


def flat_facts(facts: Facts) -> dict[str, ValueFacts]:
    """Return the facts of a graph and of its bodies that run, by name."""
    graphs = [facts]
    for graph in graphs:
        graphs += [body for bodies in graph.inner.values() for body in bodies if body is not None]
    return {name: graph[name] for graph in reversed(graphs) for name in graph.by_name}


def survey(
    model: Model, kernels: Sequence[Kernel], facts: Mapping[str, ValueFacts], total: float
) -> list[Surveyed]:
    """`kernels` are from a session of `model`, and `total` is the operation count of a run."""
    kept: dict[Stored, set[str]] = {}
    for kernel in kernels:
        is_view = walk.text(kernel.node.name).startswith(mapped.PREFIX)
        for place in () if is_view or op_of(kernel.node).lookup else kernel.places:
            kept.setdefault(place, set()).add(kernel.node.op_type)
    uses = {
        p: use for p, use in _uses(model, facts).items() if use.readers and p.length >= _SMALLEST
    }
    products = (use for use in uses.values() if not use.convolving)
    short = _SHORT_PRODUCT * sum(math.prod(use.tensor.dims) * use.readers for use in products)
    short += sum(math.prod(use.tensor.dims) for use in uses.values() if use.convolving)
    return list(_weights(model, uses, kept, total or 1, min(short, total) or 1))


def _weights(
    model: Model,
    uses: Mapping[Stored, _Use],
    kept: Mapping[Stored, set[str]],
    total: float,
    short: float,
) -> Iterator[Surveyed]:
    for place, use in uses.items():
        ops, elements = kept.get(place, set()), math.prod(use.tensor.dims) * use.readers
        saved = [_PACKS[op] for op in ops if op in _PACKS]
        time: float | None
        if "DequantizeLinear" in ops:  # a run widens it in any case, and a view only says when
            weight, time = Weight(0, widened=use.converted), 0
        elif saved and not use.folded:
            time = None if None in saved else max(filter(None, saved)) * elements
            weight = Weight(place.length, packed=place.length)
        elif ops and not use.folded:
            continue
        else:
            copies = _REORDERED if use.convolving else _FOLDED
            weight = Weight(int(max(use.converted, place.length) * copies), widened=use.converted)
            time = use.convolving * _PLAIN_CONVOLUTION
            time += _WIDENING * elements * bool(use.converted or not use.convolving)
        viewable = use.tensor.data_type <= pb.TensorProto.BFLOAT16
        marked = place if viewable or not use.scale else use.scale
        if not mapped.can_view(
            model.proto, use.tensor.data_type if marked == place else pb.TensorProto.FLOAT
        ):
            time = None
        if None not in use.joined:
            joined = max(size or 0 for size in use.joined)
            weight = replace(
                weight, joined=joined, join_time=joined / 2 / total, copies_result=use.reshaped
            )
        weight = replace(weight, view_time=None if time is None else time / total)
        share = (time or 0) / (total if use.convolving else short)
        yield Surveyed(place, replace(weight, short_time=share), marked)


def _uses(model: Model, facts: Mapping[str, ValueFacts]) -> dict[Stored, _Use]:
    uses: dict[Stored, _Use] = {}
    #: For each constant value, the weights that it is made from, and whether it is folded.
    made: dict[str, tuple[list[_Use], bool]] = {}
    opset = opset_of(model.proto)
    for scope in scopes(model):
        index = scope.index
        for name, tensor in scope.weights.items():
            where = stored(tensor)
            made[name] = [uses.setdefault(where, _Use(tensor))] if where else [], False
        for number in index.order:
            node = index.nodes[number]
            op, reads = op_of(node), [name for name in node.input if name]
            if op.reads_shape or op.constant or not reads:
                continue
            if all(name in made for name in reads) and not op.random and number not in index.bodies:
                _convert(node, reads, made, facts, scope.weights)
                continue
            product, result = product_at(node, scope, opset), walk.first_output(node)
            # A product that was rewritten has no facts, but the Reshape after it has.
            if product and result not in facts:
                after = (index.nodes[n] for n in index.dag.succs[number])
                result = next((n.output[0] for n in after if n.op_type == "Reshape"), result)
            for name in made.keys() & reads:
                sources, folded = made[name]
                for use in sources if folded or not op.lookup else ():
                    use.readers += 1
                    use.folded |= folded
                    if use.tensor.data_type == pb.TensorProto.FLOAT16:
                        use.converted = max(use.converted, 4 * math.prod(use.tensor.dims))
                    if node.op_type in ("Conv", "ConvTranspose"):
                        use.convolving += operation_count(node, facts)
                    use.joined.append(facts.get(result, UNKNOWN).size or 0 if product else None)
                    use.reshaped |= result not in node.output and result in model.output_names
    return uses


def _convert(
    node: pb.NodeProto,
    reads: Sequence[str],
    made: dict[str, tuple[list[_Use], bool]],
    facts: Mapping[str, ValueFacts],
    weights: Mapping[str, pb.TensorProto],
) -> None:
    """Note the results of a node that reads only constants."""
    dequantises = op_of(node).quantisation == "dequantise"
    converted = reads[:1] if dequantises else reads
    sources = list({id(use): use for name in converted for use in made[name][0]}.values())
    for use in sources:
        size = facts.get(node.output[0], UNKNOWN).size or 4 * math.prod(use.tensor.dims)
        use.converted = max(use.converted, size // len(sources))
        if dequantises and (scale := weights.get(reads[1])):
            use.scale = stored(scale) or reads[1]
    # onnxruntime folds no dequantisation, and so nothing after one.
    folded = made[reads[0]][1] if dequantises or any(use.scale for use in sources) else True
    made.update(dict.fromkeys(node.output, (sources, folded)))
