"""Storing equal weights once, also where one is the other's transpose or has another shape."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphcut.ir import walk
from graphcut.ir.arrays import Array, to_array
from graphcut.ir.builder import END, opset_of, set_attributes
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import BITS, Stored, stored
from graphcut.passes.memory.weights.constants import Scope, scopes, without_unread
from graphcut.storage import prepacked

#: Weights are told apart by this many bytes at each end, before they are read whole.
_SAMPLE = 256
#: Rows that are compared at once, and the side of the corners by which transposes are found.
_ROWS, _CORNER = 1024, 4
#: The first opset in which `Reshape` can give an empty result of any shape.
_ALLOWZERO = 14
_GEMM_TYPES = (pb.TensorProto.FLOAT, pb.TensorProto.FLOAT16)


@dataclass(frozen=True)
class Duplicates:
    """The weights of a model that another one holds too."""

    #: For the bytes of each, the first that are equal.
    equal: Mapping[Stored, Stored]
    #: For a matrix of the main graph, the name of the one that is its transpose.
    transposed: Mapping[str, str]
    #: What the file saves.
    bytes: int

    @classmethod
    def of(cls, model: Model) -> Duplicates:
        places = (where for tensor, _ in walk.all_tensors(model.proto) if (where := stored(tensor)))
        equal = {other: first for first, *rest in _equal_places(places) for other in rest}
        weights = next(scopes(model)).weights
        transposed = dict(_transposes(model, weights, equal))
        gone = {*equal, *(stored(weights[name]) for name in transposed)}
        return cls(equal, transposed, sum(where.length for where in gone if where))

    def removed_from(self, model: Model) -> Model:
        """`model` may be a rewrite of the one that they were found in."""

        def point_at_first(tensor: pb.TensorProto) -> None:
            if (where := stored(tensor)) in self.equal and where:
                prepacked.forget(tensor)
                tensor.raw_data = self.equal[where].handle()

        model = model.with_storage(point_at_first)
        edit, own = Rewriter(model), {tensor.name for tensor in model.graph.initializer}
        for name, other in self.transposed.items():
            if own.issuperset((name, other)):
                edit.remove_weights([name])
                edit.prepend(f"{name}_").add("Transpose", other, output=name, perm=[1, 0])
        return edit.finish()


def shared(model: Model) -> Model:
    """Return the model with one copy of equal bytes for its data file, and no stored transposes."""
    return Duplicates.of(model).removed_from(model)


def bytes_of(where: Stored) -> Array:
    """Return a range of a file without reading it."""
    return np.memmap(where.file, np.uint8, "r", where.offset, where.length)


def _equal_places(places: Iterable[Stored]) -> Iterator[list[Stored]]:
    alike: dict[object, list[Stored]] = {}
    for where in dict.fromkeys(place for place in places if place.length >= _SAMPLE):
        ends = (
            Stored(where.file, where.offset + at, _SAMPLE) for at in (0, where.length - _SAMPLE)
        )
        alike.setdefault((where.length, *(end.read() for end in ends)), []).append(where)
    for candidates in (group for group in alike.values() if len(group) > 1):
        by_digest: dict[bytes, list[Stored]] = {}
        for where in candidates:
            by_digest.setdefault(hashlib.sha256(bytes_of(where).data).digest(), []).append(where)
        yield from (group for group in by_digest.values() if len(group) > 1)


def _matrix(tensor: pb.TensorProto) -> Array | None:
    """Return a matrix as unsigned integers, which are equal only if their bits are."""
    where, bits = stored(tensor), BITS.get(tensor.data_type, 0)
    if not where or len(tensor.dims) != 2 or bits not in (8, 16, 32, 64):
        return None
    if where.length * 8 != math.prod(tensor.dims) * bits:
        return None
    return bytes_of(where).view(f"u{bits // 8}").reshape(tensor.dims)


def _transposes(
    model: Model, weights: Mapping[str, pb.TensorProto], equal: Mapping[Stored, Stored]
) -> Iterator[tuple[str, str]]:
    """Yield each matrix that only products read, with another that is its transpose."""
    otherwise = {
        name
        for node in walk.nested(model.graph.node)
        for position, name in enumerate(node.input)
        if position != 1 or not walk.is_op(node, "MatMul", "Gemm")
    }.union(model.output_names, (value.name for value in model.graph.input))
    listed = {tensor.name for tensor in model.graph.initializer}
    kept: dict[object, str] = {}
    for name in sorted(filter(listed.__contains__, weights), key=lambda n: n not in otherwise):
        tensor = weights[name]
        if (matrix := _matrix(tensor)) is None or stored(tensor) in equal:
            continue
        other = kept.get((tensor.data_type, *_fingerprint(matrix.T)))
        if other and name not in otherwise and _same(matrix.T, _matrix(weights[other])):
            yield name, other
        else:
            kept.setdefault((tensor.data_type, *_fingerprint(matrix)), name)


def _fingerprint(matrix: Array) -> tuple[object, ...]:
    corners = matrix[:_CORNER, :_CORNER], matrix[-_CORNER:, -_CORNER:]
    return matrix.shape, *(corner.tobytes() for corner in corners)


def _same(first: Array, second: Array | None) -> bool:
    blocks = (slice(start, start + _ROWS) for start in range(0, len(first), _ROWS))
    return second is not None and all(np.array_equal(first[rows], second[rows]) for rows in blocks)


def can_read_transposed(model: Model) -> bool:
    return opset_of(model.proto) >= _ALLOWZERO


def read_in_place(model: Model, viewed: Container[object] = ()) -> Model:
    """Make nodes read a weight's own bytes where they read a reshaped or transposed form of it.

    onnxruntime would fold either into a private copy. The transpose of a weight whose place is in
    `viewed` it fuses with the product instead, which spares a graph's output a copy.
    """
    edit, replaced = Rewriter(model), set[str]()
    for scope in scopes(model):
        returned = {scope.index.names[value] for value in scope.index.dag.outputs}
        for node in scope.index.nodes:
            if returned.isdisjoint(node.output) and (alias := _reshaped(node, scope)):
                edit.remove([node])
                edit.add_weight(alias, scope.index)
                replaced.update(node.input)
            elif (matrix := _transposed_operand(node, scope)) and (
                node.op_type == "Gemm" or can_read_transposed(model)
            ):
                tensor, is_own = scope.weights[matrix], node.input[1] not in scope.index.captured
                if is_own and tensor.data_type == tensor.FLOAT and stored(tensor) in viewed:
                    continue
                _multiply_transposed(edit, node, matrix)
                replaced.add(node.input[1])
    return without_unread(edit.finish(), replaced)


def _reshaped(node: pb.NodeProto, scope: Scope) -> pb.TensorProto | None:
    if not (op_of(node).view and walk.is_op(node, "Reshape", "Identity")):
        return None
    tensor, *target = map(scope.weights.get, node.input)
    if tensor is None or not stored(tensor) or any(t is None or stored(t) for t in target):
        return None
    dims: Sequence[int] = (
        to_array(target[0]).ravel().tolist() if target and target[0] else tensor.dims
    )
    known, size = math.prod(dim for dim in dims if dim != -1), math.prod(tensor.dims)
    dims = [size // known if dim == -1 and known > 0 else dim for dim in dims]
    if math.prod(dims) != size or min(dims, default=0) <= 0:
        return None
    alias = walk.copied(tensor)
    alias.name, alias.dims[:] = node.output[0], dims
    return alias


def _transposed_operand(node: pb.NodeProto, scope: Scope) -> str | None:
    """Return the matrix whose transpose a product reads."""
    writer = scope.writers.get(node.input[1]) if walk.is_op(node, "MatMul", "Gemm") else None
    if not (writer and walk.is_op(writer, "Transpose")) or walk.attribute(writer, "perm") == [0, 1]:
        return None
    tensor = scope.weights.get(writer.input[0])
    usable = tensor and stored(tensor) and len(tensor.dims) == 2 and tensor.data_type in _GEMM_TYPES
    return writer.input[0] if usable else None


def _multiply_transposed(edit: Rewriter, node: pb.NodeProto, matrix: str) -> None:
    new = edit.replace(node)
    if node.op_type == "Gemm":
        product = new.copy(node)
        product.input[1] = matrix
        set_attributes(product, transB=int(not walk.attribute(node, "transB")))
        return
    rows = new.add("Gemm", new.add("Flatten", node.input[0], axis=-1), matrix, transB=1)
    leading = new.slice(new.add("Shape", node.input[0]), [0], [-1], [0])
    columns = new.slice(new.add("Shape", rows), [1], [END], [0])
    target = new.add("Concat", leading, columns, axis=0)
    new.add("Reshape", rows, target, output=node.output[0], allowzero=1)
