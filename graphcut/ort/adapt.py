"""The edits that a model needs before graphcut can run it and read its values."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from graphcut.ir import mapped, walk
from graphcut.ir.model import Model
from graphcut.ir.ops import is_random, op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import BITS, stored

_T = pb.TensorProto
#: Element types that numpy lacks. They travel as float32, which holds each of them exactly.
NARROW = frozenset(element for element in BITS if element >= _T.BFLOAT16)
_SATURATING = (_T.FLOAT8E5M2, _T.FLOAT8E5M2FNUZ, _T.FLOAT8E4M3FN, _T.FLOAT8E4M3FNUZ)


@dataclass(frozen=True)
class Seeds:
    """Random ops are seeded by the name of their output, which a rewrite preserves."""

    seed: int
    #: Names that the two sides of a comparison do not share; those ops all get one seed.
    unmatched: Collection[str] = ()

    def give(self, node: pb.NodeProto) -> None:
        name = "" if node.output[0] in self.unmatched else node.output[0]
        seed = zlib.crc32(f"{self.seed} {name}".encode()) >> 8  # a float32 holds 24 bits
        if op_of(node).training_flag is not None:
            node.attribute.add(name="seed", type=pb.AttributeProto.INT, i=seed)
        else:
            node.attribute.add(name="seed", type=pb.AttributeProto.FLOAT, f=seed)


def unseeded(proto: pb.ModelProto) -> Iterator[pb.NodeProto]:
    for node in walk.all_nodes(proto):
        if is_random(node) and node.output and all(a.name != "seed" for a in node.attribute):
            yield node


def wide_name(name: str) -> str:
    return f"graphcut.wide.{name}"


def adapted(
    model: Model, seeds: Seeds | None, expose: Collection[str] = (), widen: Collection[str] = ()
) -> pb.ModelProto | None:
    """Return the model as it must be run, or None if its file will do as it is.

    `expose` become further outputs. Each output in `widen` gets a float32 copy, named by `wide_name`.
    """
    returned = set(model.output_names)
    extra = [name for name in dict.fromkeys(expose) if name not in returned]
    narrow = {v.name: e for v in model.inputs if (e := v.type.tensor_type.elem_type) in NARROW}
    if model.path and not (extra or narrow or widen or (seeds and any(unseeded(model.proto)))):
        return None
    proto = model.as_written()
    graph = proto.graph
    described = {value.name: value for value in graph.input}
    graph.output.extend(described.get(name) or pb.ValueInfoProto(name=name) for name in extra)
    if seeds:
        for node in unseeded(proto):
            seeds.give(node)
    inner = {name: f"graphcut.narrow.{name}" for name in narrow}
    walk.rename_reads(graph.node, inner)
    walk.drop(graph.value_info, lambda value: value.name in narrow)
    for value in (*graph.input, *graph.output):
        if value.name in narrow:
            value.type.tensor_type.elem_type = _T.FLOAT
    for name, element in narrow.items():
        graph.node.insert(0, _cast(name, inner[name], element))
    for name in widen:
        graph.node.append(_cast(name, wide_name(name), _T.FLOAT))
        graph.output.add(name=wide_name(name))
    return proto


def left_on_disk(model: Model, viewed: bool) -> Model:
    """Return the model with its large weights as external data, in the files that they are in.

    With `viewed`, those that an optimisation would copy are read through views.
    """
    copied = set(map(stored, mapped.copied_by_optimiser(model.proto) if viewed else ()))

    def leave(tensor: pb.TensorProto) -> None:
        if where := stored(tensor):
            tensor.data_location = _T.EXTERNAL
            if where in copied:
                mapped.mark(tensor)

    return model.with_storage(leave)


def _cast(source: str, target: str, element: int) -> pb.NodeProto:
    node = pb.NodeProto(op_type="Cast", name=target, input=[source], output=[target])
    node.attribute.add(name="to", type=pb.AttributeProto.INT, i=element)
    if element in _SATURATING:  # or infinity would become the largest number
        node.attribute.add(name="saturate", type=pb.AttributeProto.INT, i=0)
    return node
