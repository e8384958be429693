"""What each input is for, read from the ops that it reaches, so that its values can be valid."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb

#: Ops whose result holds the values of their first input; Concat, Where and Add, of any.
_FROM_FIRST = set(
    """Cast CastLike Compress Expand Flatten Gather GatherElements GatherND Identity Pad
    Reshape Slice Split Squeeze Tile Transpose Unsqueeze""".split()
)
_FROM_ANY = {"Concat", "Where", "Add", "Sub", "Max", "Min", "Clip"}
#: For each op that looks up: (position of the indices, position of the table).
_LOOKUPS = {
    "Gather": [(1, 0)],
    "GatherElements": [(1, 0)],
    "GatherBlockQuantized": [(1, 0)],
    "ScatterElements": [(1, 0)],
    "EmbedLayerNormalization": [(0, 2), (1, 4), (8, 3)],
    "QEmbedLayerNormalization": [(0, 2), (1, 4)],
}


@dataclass
class Role:
    #: The fewest rows of any table that the input indexes.
    rows: int | None = None
    #: `shape`, `axes` or `length`, where an op shows it.
    use: str = ""
    #: The sizes that weights demand of its axes.
    axes: dict[int, int] = field(default_factory=dict)


def find_roles(model: Model) -> dict[str, Role]:
    """Follow each input by name, into bodies and functions too; a clash only narrows a range."""
    known = walk.functions(model.proto)
    readers: dict[str, list[tuple[pb.NodeProto, int]]] = defaultdict(list)
    makers: dict[str, pb.NodeProto] = {}
    same: dict[str, list[str]] = defaultdict(list)  # a value's names across a call
    shapes: dict[str, list[int]] = {}
    graphs = [model.graph]
    for node in walk.all_nodes(model.proto):
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
        makers.update(dict.fromkeys(node.output, node))
        if node.attribute:
            graphs += walk.bodies(node.attribute)
            if node.op_type == "Constant" and node.output:
                shapes[node.output[0]] = list(node.attribute[0].t.dims)
        if function := known.get(walk.callee(node)):
            for outer, inner in (
                *zip(node.input, function.input, strict=False),
                *zip(node.output, function.output, strict=False),
            ):
                same[outer].append(inner)
                same[inner].append(outer)
    for graph in graphs:
        for value in (*graph.value_info, *graph.input):
            shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        shapes.update((tensor.name, list(tensor.dims)) for tensor in graph.initializer)

    def extent(name: str, axis: int) -> int | None:
        """Return one dimension of a table, which may be behind a cast or a dequantisation."""
        queue = [name]
        for name in queue:
            dims = shapes.get(name, [])
            if -len(dims) <= axis < len(dims) and dims[axis] > 0:
                return dims[axis]
            maker = makers.get(name)
            behind = (
                maker.input[:1]
                if maker and maker.op_type in ("Cast", "Identity", "DequantizeLinear")
                else []
            )
            queue += [other for other in (*behind, *same.get(name, ())) if other not in queue]
        return None

    roles = {}
    for value in model.inputs:
        roles[value.name] = role = Role()
        for node, position in readers[value.name]:
            if position == 0 and len(node.input) > 1:
                _note_axes(role, node, extent(node.input[1], 1), extent(node.input[1], -2))
        queue, seen = [value.name], {value.name}
        for name in queue if value.type.tensor_type.elem_type != pb.TensorProto.FLOAT else ():
            onward = list(same.get(name, ()))
            for node, position in readers[name]:
                op = node.op_type
                for indices, table in _LOOKUPS.get(op, ()):
                    if position == indices and table < len(node.input):
                        rows = extent(node.input[table], _int(node, "axis", 0)) or 2
                        role.rows = min(role.rows or rows, rows)
                role.use = role.use or _use(node, position, name == value.name, makers)
                if op in _FROM_ANY or (op in _FROM_FIRST and position == 0):
                    floats = op == "Cast" and _int(node, "to", 0) == pb.TensorProto.FLOAT
                    onward += [] if floats else node.output
            queue += [other for other in dict.fromkeys(onward) if other not in seen]
            seen.update(onward)
    return roles


def _int(node: pb.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _note_axes(role: Role, node: pb.NodeProto, channels: int | None, rows: int | None) -> None:
    if node.op_type == "Conv" and channels:
        role.axes[1] = channels * _int(node, "group", 1)
    elif node.op_type == "MatMul" and rows:
        role.axes[-1] = rows


def _use(node: pb.NodeProto, position: int, direct: bool, makers: dict[str, pb.NodeProto]) -> str:
    op = node.op_type
    if direct and position == 1 and op == "Reshape":
        return "shape"
    if (
        direct
        and position == 1
        and (op in ("Squeeze", "Unsqueeze", "CumSum") or op.startswith("Reduce"))
    ):
        return "axes"
    if (op in ("LSTM", "GRU", "RNN") and position == 4) or (op, position) == ("ReverseSequence", 1):
        return "length"
    if op.startswith(("Less", "Greater")) and len(node.input) == 2:
        other = makers.get(node.input[1 - position])  # `arange(n) < lengths` makes a mask
        for _ in range(4):
            if other and other.op_type in _FROM_FIRST and other.input:
                other = makers.get(other.input[0])
        return "length" if other and other.op_type == "Range" else ""
    return ""
