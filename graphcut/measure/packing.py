"""Having onnxruntime pack weights into a file, a few at a time, so that little memory is needed."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graphcut import progress
from graphcut.ir import mapped
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import Stored, is_external, stored
from graphcut.ort.sessions import Runtime
from graphcut.ort.worker import RunError
from graphcut.storage import prepacked
from graphcut.storage.guard import writing
from graphcut.storage.read import data_entries, read_optimised

#: One session packs about this many bytes of weights, and holds them until it has written them.
_WINDOW = 32 << 20


@dataclass(frozen=True)
class Kernel:
    """A node as onnxruntime runs it, with all that its packing depends on."""

    node: pb.NodeProto
    #: For each input: its weight, or else its element type.
    operands: Sequence[pb.TensorProto | int]

    @property
    def places(self) -> list[Stored]:
        tensors = (operand for operand in self.operands if isinstance(operand, pb.TensorProto))
        return [where for tensor in tensors if (where := stored(tensor))]

    @property
    def signature(self) -> tuple[object, ...]:
        operands = (o if isinstance(o, int) else (*o.dims, o.raw_data) for o in self.operands)
        attributes = sorted(each.SerializeToString() for each in self.node.attribute)
        return self.node.op_type, *attributes, *operands


def kernels_of(ran: Model, source: Model, types: Mapping[str, int]) -> Iterator[Kernel]:
    """Yield the nodes of `ran`, the optimised `source`, that read one of its weights as it is.

    `types` has the element types of values that `ran` does not declare.
    """
    held = (
        pair
        for graph, _ in mapped.scopes(source.proto)
        for pair in mapped.constants_of(graph).items()
    )
    originals = {(name, str(where.offset)): t for name, t in held if (where := stored(t))}
    graphs = [graph for graph, _ in mapped.scopes(ran.proto)]
    values = (value for graph in graphs for value in (*graph.input, *graph.value_info))
    declared = {value.name: value.type.tensor_type.elem_type for value in values}
    for graph, constants in mapped.scopes(ran.proto):

        def operand(
            name: str, own: Mapping[str, pb.TensorProto] = constants
        ) -> pb.TensorProto | int:
            if name not in own:
                return declared.get(name) or types.get(name) or pb.TensorProto.FLOAT
            return originals.get((name, data_entries(own[name]).get("offset", "")), own[name])

        for node in graph.node:
            if any(name in constants and is_external(constants[name]) for name in node.input):
                yield Kernel(node, list(map(operand, node.input)))


class Packer:
    """Keeps what it has packed in `folder`, for the next plan."""

    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self._runtime, self._folder, self._numbers = runtime, folder, itertools.count()
        self._done: dict[frozenset[object], dict[Stored, pb.TensorProto]] = {}

    def pack(
        self, ran: Model, kernels: Sequence[Kernel], wanted: Collection[Stored]
    ) -> dict[Stored, pb.TensorProto]:
        """Return a copy, with its packed forms, of each weight in `wanted` that has any."""
        groups = _groups([kernel for kernel in kernels if any(p in wanted for p in kernel.places)])
        missing = [key for key in groups if key not in self._done]
        window: list[frozenset[object]] = []
        size = 0
        for done, key in enumerate(missing, 1):
            window.append(key)
            size += sum(p.length for p in {p for kernel in groups[key] for p in kernel.places})
            if size >= _WINDOW or done == len(missing):
                progress.step("packing weights", done, len(missing))
                found = self._packed(ran, [kernel for each in window for kernel in groups[each]])
                for each in window:
                    places = {place for kernel in groups[each] for place in kernel.places}
                    self._done[each] = {place: found[place] for place in places & found.keys()}
                window, size = [], 0
        return {place: tensor for key in groups for place, tensor in self._done[key].items()}

    def _packed(self, ran: Model, kernels: Sequence[Kernel]) -> dict[Stored, pb.TensorProto]:
        window, places = _window(ran, kernels)
        folder = self._folder / f"packed-{next(self._numbers)}"
        with (
            suppress(RunError),
            self._runtime.open(
                window, save=True, saved="packed", provider=self._runtime.host
            ) as session,
        ):
            with writing(folder):
                shutil.copytree(session.folder, folder, copy_function=shutil.move)
            saved = read_optimised(folder / "optimised.onnx", to_run=True).graph.initializer
            return {places[t.name]: t for t in saved if t.name in places and prepacked.has_any(t)}
        return {}


def _groups(kernels: Sequence[Kernel]) -> dict[frozenset[object], list[Kernel]]:
    """Group the kernels that share a weight, as its packed forms must lie in one file with it."""
    readers: dict[Stored, list[int]] = {}
    for number, kernel in enumerate(kernels):
        for place in kernel.places:
            readers.setdefault(place, []).append(number)
    groups, seen = {}, set[int]()
    for first in range(len(kernels)):
        members = [first] * (first not in seen)
        seen.add(first)
        for member in members:
            for place in kernels[member].places:
                members += [
                    other for other in dict.fromkeys(readers.pop(place, ())) if other not in seen
                ]
                seen.update(members)
        if distinct := {kernels[member].signature: kernels[member] for member in members}:
            groups[frozenset[object](distinct)] = list(distinct.values())
    return groups


def _window(ran: Model, kernels: Sequence[Kernel]) -> tuple[Model, dict[str, Stored]]:
    """Return a model of these nodes alone, and where each of its large weights is."""
    proto = pb.ModelProto(
        ir_version=max(ran.proto.ir_version, 4), opset_import=ran.proto.opset_import
    )
    graph, names = proto.graph, dict[object, str]()
    graph.name = "window"
    for number, kernel in enumerate(kernels):
        node = graph.node.add()
        node.CopyFrom(kernel.node)
        node.name = f"node_{number}"
        node.output[:] = [name and f"{node.name}_out_{at}" for at, name in enumerate(node.output)]
        graph.output.extend(pb.ValueInfoProto(name=name) for name in node.output if name)
        for at, operand in enumerate(kernel.operands):
            name = node.input[at] and f"{node.name}_in_{at}"
            if isinstance(operand, int):
                if name:
                    graph.input.add(name=name).type.tensor_type.elem_type = operand
            elif (key := (stored(operand) or name, *operand.dims)) in names:
                name = names[key]
            else:
                graph.initializer.append(operand)
                graph.initializer[-1].name = names[key] = name
            node.input[at] = name
    return Model(proto), {t.name: where for t in graph.initializer if (where := stored(t))}
