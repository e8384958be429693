"""The floats from which a model computes the size of a tensor, as speech does from durations.

However small an error in them is, it changes the length of an output for some inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from graphcut.ir import walk
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.passes.convert.precision.wiring import ScopedValue, Wiring

_T = pb.TensorProto
#: The inputs that give a size.
_SIZE_INPUTS = {
    "ConstantOfShape": slice(0, 1),
    "Expand": slice(1, 2),
    "Loop": slice(0, 1),
    "Range": slice(0, 3),
    "Reshape": slice(1, 2),
    "SplitToSequence": slice(1, 2),
    "Tile": slice(1, 2),
}


def deciding_sizes(wiring: Wiring) -> set[ScopedValue]:
    """Return the floats that are cast to a size, and all that they are computed from.

    A count of boxes above a threshold is left out, or no layer of a detector could be converted.
    """

    def is_float(value: ScopedValue) -> bool:
        return wiring.element(value) in (_T.FLOAT, _T.FLOAT16, _T.DOUBLE)

    def is_arithmetic(node: pb.NodeProto, value: ScopedValue) -> bool:
        return wiring.element(value) != _T.BOOL and not walk.is_op(
            node, "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK", "Unique"
        )

    sizes = (
        value
        for graph, node in wiring.nodes()
        if walk.is_op(node, *_SIZE_INPUTS)
        for value in wiring.reads(graph, node)[_SIZE_INPUTS[node.op_type]]
    )
    integers = _sources(
        wiring, sizes, lambda node, value: not is_float(value) and is_arithmetic(node, value)
    )
    return _sources(wiring, filter(is_float, integers), lambda node, value: True)


def _sources(
    wiring: Wiring,
    ends: Iterable[ScopedValue],
    follows: Callable[[pb.NodeProto, ScopedValue], bool],
) -> set[ScopedValue]:
    """Return `ends`, and the values whose elements they depend on through nodes that `follows`."""
    graphs = {id(graph): graph for graph in wiring.model.index.graphs()}
    found = set(ends)
    queue = list(found)
    for value in queue:
        graph = graphs.get(value.graph)
        if not graph or (number := graph.dag.producer[graph.ids[value.name]]) < 0:
            continue
        if op_of(node := graph.nodes[number]).reads_shape or not follows(node, value):
            continue
        read = wiring.reads(graph, node)
        for body in graph.bodies.get(number, ()):
            read += [wiring.value(body, body.names[output]) for output in body.dag.outputs]
        queue += (new := set(read) - found)
        found |= new
    return found
