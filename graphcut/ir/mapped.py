"""Weights that onnxruntime leaves in the mapped data file, as a file holds them.

onnxruntime packs, folds and reorders constants into private copies. A weight that is read through
a `Reshape` whose target is computed at run time is no constant to it, and the `Reshape` is a view.
In memory a model has no such views, only a mark on each weight, so no pass has to step around them.

A weight that the file holds packed is packed once more while loading, and that copy freed. Before
release 2.38, glibc then keeps a hole of its size in the heap, until its cache of small chunks is
full. So tiny products come first, as *primers*: packing them fills that cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from graphcut.ir import walk
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import stored, tensor_bytes
from graphcut.plan.dag import stable_order

#: The ops that views and primers add.
OPS = frozenset({"Add", "Cast", "Constant", "MatMul", "Mul", "Reshape", "Size"})
PREFIX = "graphcut.mapped."
_MARK = "graphcut.mapped"
_T = pb.TensorProto
#: The types that `Size` reads without a copy, and last the one that it copies.
_SIZED = (
    _T.FLOAT,
    _T.DOUBLE,
    _T.INT64,
    _T.INT32,
    _T.UINT8,
    _T.INT8,
    _T.BOOL,
    _T.STRING,
    _T.FLOAT16,
)
#: The first opsets in which `Mul` broadcasts, and in which `Reshape` takes bfloat16.
_BROADCASTS, _BFLOAT16 = 7, 13
#: With the first number of primers, no process was seen to keep a hole. A body with fewer nodes than
#: that gets the second, as they run on each trip, and then keeps a hole now and then.
PRIMERS, _PRIMERS_IN_BODY = 128, 40
#: The size of a packed weight whose holes are worth them.
_WORTH_PRIMING = 256 << 10
#: Ops whose results may be no tensors, which `Size` cannot read.
_ANY_RESULT = ("If", "Loop", "Identity", "Optional", "SplitToSequence")


def is_marked(tensor: pb.TensorProto) -> bool:
    return any(entry.key == _MARK for entry in tensor.metadata_props)


def _needs_primers(tensor: pb.TensorProto) -> bool:
    keys = (walk.text(entry.key) for entry in tensor.external_data)
    return (
        any(key.startswith("prepacked_") for key in keys) and tensor_bytes(tensor) >= _WORTH_PRIMING
    )


def mark(tensor: pb.TensorProto) -> None:
    if not is_marked(tensor):
        tensor.metadata_props.add(key=_MARK)


def unmark(tensor: pb.TensorProto) -> None:
    walk.drop(tensor.metadata_props, lambda entry: entry.key == _MARK)


def constants_of(graph: pb.GraphProto) -> dict[str, pb.TensorProto]:
    """Return a graph's own dense weights, those of Constant nodes included."""
    found = {tensor.name: tensor for tensor in graph.initializer}
    held = ((node, walk.constant_tensor(node)) for node in graph.node if node.op_type == "Constant")
    return found | {node.output[0]: tensor for node, tensor in held if tensor is not None}


def can_view(proto: pb.ModelProto, element: int = _T.FLOAT) -> bool:
    """Say whether this model can read a weight of that type through a view."""
    versions = (opset.version for opset in proto.opset_import if opset.domain in walk.ONNX_DOMAINS)
    least = _BFLOAT16 if element == _T.BFLOAT16 else _BROADCASTS
    return element <= _T.BFLOAT16 and max(versions, default=0) >= least and bool(_source(proto))


def _source(proto: pb.ModelProto) -> str:
    """Return an input whose size serves as the value that is known only at run time."""
    weights = set(walk.weight_names(proto.graph))
    types = {v.name: v.type.tensor_type.elem_type for v in proto.graph.input}
    usable = (name for name, element in types.items() if element in _SIZED and name not in weights)
    return min(usable, key=lambda name: _SIZED.index(types[name]), default="")


def take_views(proto: pb.ModelProto) -> None:
    """Remove the views from a model that was read, and mark their weights."""
    graphs = list(scopes(proto))
    for graph, constants in graphs:
        views: dict[str, str] = {}
        for node in filter(_is_ours, graph.node):
            source = views.get(first := node.input[0] if node.input else "", first)
            if walk.is_op(node, "Reshape", "Cast") and source in constants:
                views[node.output[0]] = source
        for value in graph.output:
            views.pop(value.name, None)
        for name in views.values():
            mark(constants[name])
        walk.rename_reads(graph.node, views)
    for graph, _ in reversed(graphs):
        _drop_unread(graph)


def _is_ours(node: pb.NodeProto) -> bool:
    return walk.text(node.name).startswith(PREFIX) and len(node.output) == 1


def _drop_unread(graph: pb.GraphProto) -> None:
    """Remove the nodes of views that nothing reads any more. An optimiser may have reused some."""
    others = walk.nested(node for node in graph.node if not _is_ours(node))
    read = {name for node in others for name in node.input}.union(v.name for v in graph.output)
    ours = {node.output[0]: node for node in graph.node if _is_ours(node)}
    needed = list(read.intersection(ours))
    for name in needed:
        needed += [source for source in ours[name].input if source in ours]
        read.update(ours[name].input)

    def is_idle(name: str) -> bool:
        return walk.text(name).startswith(PREFIX) and name not in read

    walk.drop(graph.node, lambda node: _is_ours(node) and node.output[0] not in read)
    walk.drop(graph.initializer, lambda tensor: is_idle(tensor.name))
    walk.drop(graph.value_info, lambda value: is_idle(value.name))


def scopes(proto: pb.ModelProto) -> Iterator[tuple[pb.GraphProto, Mapping[str, pb.TensorProto]]]:
    """Yield each graph, outermost first, with the weights that it can read and no feed replaces."""
    queue: list[tuple[pb.GraphProto, Mapping[str, pb.TensorProto]]] = [(proto.graph, {})]
    for graph, outer in queue:
        own = {v.name for v in graph.input}.union(n for node in graph.node for n in node.output)
        visible = {name: t for name, t in outer.items() if name not in own} | constants_of(graph)
        for value in graph.input if proto.ir_version >= 4 else ():
            visible.pop(value.name, None)
        yield graph, visible
        queue += [(body, visible) for node in graph.node for body in walk.bodies(node.attribute)]


def copied_by_optimiser(proto: pb.ModelProto) -> Iterator[pb.TensorProto]:
    """Yield the weights on disk that onnxruntime is likely to fold, widen or reorder."""
    for graph, constants in scopes(proto):
        for node in graph.node:
            op, reads = op_of(node), list(filter(None, node.input))
            if op.lookup or op.reads_shape or op.quantisation:
                continue
            copies = node.op_type == "Conv" or all(name in constants for name in reads)
            for tensor in (constants[name] for name in reads if name in constants):
                if (copies or tensor.data_type == _T.FLOAT16) and stored(tensor):
                    yield from [tensor] * (tensor.data_type <= _T.BFLOAT16)


def add_views(proto: pb.ModelProto) -> None:
    """Make each reader of a marked weight read a view of it, and remove the marks."""
    tensors = [tensor for tensor, _ in walk.all_tensors(proto)]
    marked = list(filter(is_marked, tensors))
    if (marked or any(map(_needs_primers, tensors))) and can_view(proto):
        taken = {name for node in walk.all_nodes(proto) for name in (node.name, *node.output)}
        numbered = (f"{PREFIX}{number}" for number in itertools.count())
        names = (name for name in numbered if name not in taken)
        size = _node("Size", [_source(proto)], next(names))
        writers = [_Views(*scope, names, is_main=not at) for at, scope in enumerate(scopes(proto))]
        for writer in writers:
            writer.plan(size.output[0])
        if any(size.output[0] in node.input for writer in writers for node in writer.nodes):
            writers[0].nodes.insert(0, size)
        for writer in reversed(writers):
            writer.insert()
    for tensor in marked:
        unmark(tensor)


def _node(op_type: str, inputs: list[str], name: str) -> pb.NodeProto:
    return pb.NodeProto(op_type=op_type, name=name, input=inputs, output=[name])


def _reads(node: pb.NodeProto) -> list[str]:
    return [name for inner in walk.nested([node]) for name in inner.input if name]


def _in_order(nodes: list[pb.NodeProto]) -> list[int]:
    writer = {name: number for number, node in enumerate(nodes) for name in node.output}
    preds = [sorted({writer[name] for name in _reads(node) if name in writer}) for node in nodes]
    return stable_order([[p for p in before if p != at] for at, before in enumerate(preds)])


class _Views:
    """The views that one graph or body needs."""

    def __init__(
        self,
        graph: pb.GraphProto,
        constants: Mapping[str, pb.TensorProto],
        names: Iterator[str],
        is_main: bool,
    ) -> None:
        self._graph, self._constants, self._names = graph, constants, names
        self._is_main = is_main
        self.nodes: list[pb.NodeProto] = []
        self._made: dict[tuple[object, ...], str] = {}

    def plan(self, size: str) -> None:
        """Point the readers at views, whose targets follow from `size` or from an activation's."""
        read = {name for node in self._graph.node if not op_of(node).lookup for name in node.input}
        if any(_needs_primers(self._constants[name]) for name in read & self._constants.keys()):
            self._prime(size)
        marked = {name for name, tensor in self._constants.items() if is_marked(tensor)}
        anchors = self._anchors(marked) if marked else {}
        for node in self._graph.node:
            if marked.isdisjoint(node.input) or op_of(node).lookup or op_of(node).reads_shape:
                continue
            for position, name in enumerate(node.input):
                if name in marked:
                    scalar = self._once("Size", anchors[name]) if anchors.get(name) else size
                    node.input[position] = self._view(name, scalar)

    def _anchors(self, marked: set[str]) -> dict[str, str]:
        """Return, for each weight that is widened, an activation that its first reader waits for.

        onnxruntime would otherwise widen all weights first, and hold them together.
        """
        nodes = list(self._graph.node)
        #: For each constant value, the marked weights that are widened to give it.
        widened = {name: set[str]() for name in self._constants}
        widened |= {n: {n} for n in marked if self._constants[n].data_type == _T.FLOAT16}
        #: The place of each activation that is a tensor.
        place: dict[str, int] = {}
        anchors: dict[str, str] = {}
        for at, node in enumerate(nodes[number] for number in _in_order(nodes)):
            reads = _reads(node)
            sources = {weight for name in reads for weight in widened.get(name, ())}
            if all(name in widened for name in reads):
                sources |= marked.intersection(reads) if node.op_type != "Transpose" else set()
                widened |= dict.fromkeys(node.output, sources)
                continue
            anchor = max(filter(place.__contains__, reads), key=place.__getitem__, default="")
            for weight in sources:
                anchors.setdefault(weight, anchor)
            known = node.domain in (*walk.ONNX_DOMAINS, "com.microsoft")
            if known and node.op_type not in _ANY_RESULT and "Sequence" not in node.op_type:
                place |= dict.fromkeys(filter(None, node.output), at)
        return anchors

    def _once(self, op_type: str, *inputs: str, to: int = 0) -> str:
        if (key := (op_type, *inputs, to)) not in self._made:
            self.nodes.append(_node(op_type, list(inputs), name := next(self._names)))
            if to:
                self.nodes[-1].attribute.add(name="to", type=pb.AttributeProto.INT, i=to)
            self._made[key] = name
        return self._made[key]

    def _constant(self, value: pb.TensorProto) -> str:
        if (key := (value.SerializeToString(),)) not in self._made:
            self.nodes.append(_node("Constant", [], name := next(self._names)))
            self.nodes[-1].attribute.add(name="value", type=pb.AttributeProto.TENSOR, t=value)
            self._made[key] = name
        return self._made[key]

    def _prime(self, size: str) -> None:
        def matrix(number: int) -> str:
            """Each differs from the others, or onnxruntime would merge them."""
            return self._constant(
                pb.TensorProto(data_type=_T.FLOAT, dims=[1, 1], float_data=[1 / number])
            )

        value = self._once("Add", self._once("Cast", size, to=_T.FLOAT), matrix(2))
        is_small_body = len(self._graph.node) < PRIMERS and not self._is_main
        for number in range(_PRIMERS_IN_BODY if is_small_body else PRIMERS):
            value = self._once("MatMul", value, matrix(3 + number))

    def _view(self, name: str, scalar: str) -> str:
        """A target of zeros keeps every size."""
        tensor = self._constants[name]
        zeros = self._constant(
            pb.TensorProto(
                data_type=_T.INT64, dims=[len(tensor.dims)], int64_data=[0] * len(tensor.dims)
            )
        )
        target, count = self._once("Mul", scalar, zeros), len(self.nodes)
        view = self._once("Reshape", name, target)
        if len(self.nodes) > count:  # fusions need the shape
            declared = self._graph.value_info.add(name=view).type.tensor_type
            declared.elem_type = tensor.data_type
            declared.shape.SetInParent()
            declared.shape.dim.extend(
                pb.TensorShapeProto.Dimension(dim_value=d) for d in tensor.dims
            )
        if tensor.data_type == _T.FLOAT16:
            # onnxruntime would widen before a lone Reshape, and fold that. These casts it merges.
            return self._once("Cast", self._once("Cast", view, to=_T.FLOAT), to=_T.FLOAT16)
        return view

    def insert(self) -> None:
        """Put each new node as early as it can stand."""
        if not self.nodes:
            return
        field, old = self._graph.node, len(self._graph.node)
        field.extend(self.nodes)
        numbers = [*range(old, len(field)), *range(old)]
        order = _in_order([field[number] for number in numbers])
        rank = {numbers[listed]: at for at, listed in enumerate(order)}
        keys = (rank[number] for number in range(len(field)))  # a sort asks in the list's order
        field.sort(key=lambda _: next(keys))
