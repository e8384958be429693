"""The value_info that a chunked graph gives onnxruntime.

Fusions need ranks and fixed sizes. Working in place needs names for the other sizes too. Those also
make onnxruntime hold freed buffers for reuse, so only the input of a Softmax gets them.
"""

from __future__ import annotations

from collections.abc import Callable

from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.ir import walk
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts


def works_in_place(flow: Dataflow, value: int) -> bool:
    return any(walk.is_op(flow.index.nodes[node], "Softmax") for node in flow.dag.readers[value])


def declaration(
    name: str, fact: ValueFacts, fresh: Callable[[str], str], named: bool, sliced: int = -1
) -> pb.ValueInfoProto | None:
    """Return what is proved of a value, or of its window along the axis `sliced`.

    A name that it gives a size is used nowhere else, and so claims nothing.
    """
    if not fact.element or fact.dims is None:
        return None
    fixed = (
        dim if isinstance(dim, int) and at != sliced else None for at, dim in enumerate(fact.dims)
    )
    dims = tuple(fresh("graphcut_size") if named and dim is None else dim for dim in fixed)
    return pb.ValueInfoProto(name=name, type=ValueFacts(fact.element, dims).type_proto())
