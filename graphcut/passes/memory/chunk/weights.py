"""Giving a body its own constants, as onnxruntime fuses and changes layouts only with those."""

from __future__ import annotations

from collections.abc import Container, Mapping

from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import tensor_bytes

#: Larger weights stay outside, but for those of 2-D convolutions. A body reads them as quickly
#: from there, and a session holds a body's own weights twice.
_SMALL = 64 * 1024
#: A copy of a smaller weight takes no more room in the file than a view of it.
_TINY = 256


def _wanted_inside(tensor: pb.TensorProto) -> bool:
    return len(tensor.dims) == 4 or tensor_bytes(tensor) <= _SMALL


def copy_constants(
    body: pb.GraphProto,
    weights: Mapping[str, pb.TensorProto],
    writers: Mapping[str, pb.NodeProto],
    constant: Container[str],
    builder: Builder,
    as_views: bool,
) -> None:
    """Copy into `body` what it reads of `weights`, and of the `constant` values of `writers`.

    With `as_views`, a large weight is not stored again: the body reads it through a Reshape, which
    onnxruntime folds into a constant of the body's own.
    """
    fresh = builder.fresh
    own_nodes = (node for node in body.node if not walk.bodies(node.attribute))
    read = dict.fromkeys(name for node in own_nodes for name in node.input if name in constant)
    closure, queue = set(read), list(read)
    for name in queue:
        for source in writers[name].input if name in writers else ():
            if source and source not in closure:
                closure.add(source)
                queue.append(source)
    # A value stays outside if it is a large weight, or is folded from one at load time.
    inside = {name for name in closure if name in weights and _wanted_inside(weights[name])}
    dequantised: set[str] = set()
    nodes = [writers[name] for name in writers if name in closure]
    for node in nodes:
        sources = set(filter(None, node.input))
        own = (tensor for tensor, _ in walk.attribute_tensors(node.attribute))
        if op_of(node).quantisation == "dequantise" or not dequantised.isdisjoint(sources):
            dequantised.update(node.output)
            inside.update(node.output)
        elif inside.issuperset(sources) and all(map(_wanted_inside, own)):
            inside.update(node.output)
    needed, copies = {name for name in read if name in inside}, []
    for node in reversed(list({id(node): node for node in nodes}.values())):
        if not needed.isdisjoint(node.output):
            needed.update(inside.intersection([*node.input, *node.output]))
            copies.append(walk.copied(node))
    names = {name: fresh(f"{name}_local") for name in sorted(needed) if name}
    for name in sorted(names.keys() & weights.keys()):
        if as_views and tensor_bytes(weights[name]) > _TINY:
            builder.add("Reshape", name, builder.vector(weights[name].dims), output=names[name])
        else:
            body.initializer.append(weights[name])
            body.initializer[-1].name = names[name]
    for node in copies:
        node.output[:] = [names.get(name, name) for name in node.output]
        node.name = node.name and fresh(f"{node.name}_local")
    rest = [*reversed(copies), *map(walk.copied, body.node)]
    walk.rename_reads(rest, names)
    body.ClearField("node")
    body.node.extend([*builder.nodes, *rest])
