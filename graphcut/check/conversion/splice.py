"""One model from two: some layers of the reference, and the rest of the candidate.

Where the two meet, a value is cast, quantised or dequantised as its reader needs it. A layer in
QDQ form reads a restored layer's floats as they are.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphcut.check.conversion.layers import Layer, Pairing
from graphcut.check.conversion.match import Joint
from graphcut.ir import walk
from graphcut.ir.builder import Builder, opset_of
from graphcut.ir.functions import rename_calls
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter, permuted
from graphcut.ir.stored import loaded

_T = pb.TensorProto
FLOAT16_MAX = float(np.finfo(np.float16).max)
#: Multiplied by this, a float32 overflows exactly if it exceeds float16's range.
_FLOAT16_TO_LIMIT = 2.0**112
#: The first character of a value's key says where it comes from; the rest is its name there.
_OURS, _THEIRS, _NEW = "r", "c", "+"


@dataclass(frozen=True)
class Recipe:
    #: The joints that the candidate's nodes make.
    converted: Container[str]
    #: A `repair` has the candidate's signature, and a `trial` the reference's. To `compare`, each
    #: joint is a float under the reference's name, and is converted anew for its readers.
    use: Literal["repair", "trial", "compare"] = "trial"
    #: The float16 joints that are to overflow, even where onnxruntime would keep float32.
    overflowing: Container[str] = ()
    #: What a value beyond float16's range becomes as it enters a layer of the candidate. An overflow
    #: is the fault of the layer that makes the value, so its readers are tried with the largest one.
    entering: Literal["cast", "saturate"] = "cast"
    #: A layer of the reference that reads these tensors as the candidate rounds them.
    rounded: tuple[Layer, Collection[str]] | None = None


def splice(pairing: Pairing, recipe: Recipe) -> Model:
    return _Splicer(pairing, recipe).model()


class _Splicer:
    def __init__(self, pairing: Pairing, recipe: Recipe) -> None:
        self._pairing, self._recipe = pairing, recipe
        self._sides = {_OURS: pairing.reference, _THEIRS: pairing.candidate}
        self._signature = _THEIRS if recipe.use == "repair" else _OURS
        self._keys: set[str] = set()
        self._glue = Builder(self._fresh, opset_of(pairing.candidate.model.proto), _NEW)
        #: For each node that is needed, the key of each value that it reads.
        self._nodes: dict[tuple[str, int], dict[str, str]] = {}
        self._wanted: dict[str, None] = {}
        self._queue: list[str] = []
        self._values: dict[str, str] = {}
        self._forms: dict[str, str] = {}

    def _fresh(self, key: str) -> str:
        self._keys.add(key := f"{key}_{len(self._keys)}")
        return key

    def _want(self, key: str) -> str:
        if key not in self._wanted:
            self._wanted[key] = None
            self._queue.append(key)
        return key

    def _is_converted(self, joint: Joint) -> bool:
        if joint.name in self._pairing.inputs:
            return self._signature == _THEIRS
        return joint.name in self._recipe.converted

    def _value(self, joint: Joint) -> str:
        """Return the key of a joint as the reference has it."""
        if not self._is_converted(joint):
            return self._want(_OURS + joint.name)
        if joint.name not in self._values:
            key = self._decoded(joint, joint.held, self._want(_THEIRS + joint.held))
            overflows = joint.name in self._recipe.overflowing
            self._values[joint.name] = self._overflowed(key) if overflows else key
        return self._values[joint.name]

    def _form(self, form: str) -> str:
        """Return the key of a joint as the candidate has it."""
        joint, recipe = self._pairing.joint_of[form], self._recipe
        converted = self._is_converted(joint)
        if converted and recipe.use != "compare" and joint.name not in recipe.overflowing:
            return self._want(_THEIRS + form)
        if form not in self._forms:
            key, element = self._value(joint), self._pairing.reference.element(joint.name)
            theirs, quantiser = self._pairing.candidate, joint.quantisers.get(form)
            if quantiser:
                key = self._cast(key, element, theirs.element(quantiser.input[1]))
                key = self._with_scale("QuantizeLinear", key, quantiser)
            else:
                narrows = (element, theirs.element(form)) == (_T.FLOAT, _T.FLOAT16)
                if narrows and (not converted or recipe.use == "compare"):
                    key = self._entering(key)
                key = self._cast(key, element, theirs.element(form))
            self._forms[form] = key
        return self._forms[form]

    def _decoded(self, joint: Joint, form: str, key: str) -> str:
        theirs, quantiser = self._pairing.candidate, joint.quantisers.get(form)
        if quantiser:
            key = self._with_scale("DequantizeLinear", key, quantiser)
        element = theirs.element(quantiser.input[1] if quantiser else form)
        return self._cast(key, element, self._pairing.reference.element(joint.name))

    def _with_scale(self, op_type: str, key: str, quantiser: pb.NodeProto) -> str:
        parameters = (self._want(_THEIRS + name) for name in quantiser.input[1:] if name)
        key = self._glue.add(op_type, key, *parameters)
        node = self._glue.nodes[-1]
        node.domain = quantiser.domain
        node.attribute.extend(
            attribute
            for attribute in quantiser.attribute
            if op_type == quantiser.op_type or attribute.name in ("axis", "block_size")
        )
        return key

    def _cast(self, key: str, element: int, target: int) -> str:
        return key if element == target else self._glue.add("Cast", key, to=target)

    def _overflowed(self, key: str) -> str:
        for factor in (_FLOAT16_TO_LIMIT, 1 / _FLOAT16_TO_LIMIT):
            key = self._glue.add("Mul", key, self._glue.constant(factor, _T.FLOAT))
        return key

    def _entering(self, key: str) -> str:
        glue = self._glue
        if self._recipe.entering == "cast":
            return key
        if glue.opset < 11:
            return glue.add("Clip", key, min=-FLOAT16_MAX, max=FLOAT16_MAX)
        bounds = (glue.constant(sign * FLOAT16_MAX, _T.FLOAT) for sign in (-1, 1))
        return glue.add("Clip", key, *bounds)

    def _our_read(self, node: int, name: str) -> str:
        if not (joint := self._pairing.joints.get(name)):
            shared = self._signature == _THEIRS and self._is_shared_weight(name)
            return self._want((_THEIRS if shared else _OURS) + name)
        if (rounded := self._recipe.rounded) and node in rounded[0].nodes:
            for form in joint.forms:
                if form in rounded[1]:
                    return self._decoded(joint, form, self._form(form))
        return self._value(joint)

    def _is_shared_weight(self, name: str) -> bool:
        ours, theirs = (side.weights.get(name) for side in self._sides.values())
        if not ours or not theirs or (ours.data_type, ours.dims) != (theirs.data_type, theirs.dims):
            return False
        return ours == theirs or loaded(ours) == loaded(theirs)

    def _their_read(self, node: int, name: str) -> str:
        joint_of = self._pairing.joint_of
        result = walk.first_output(self._pairing.candidate.model.index.nodes[node])
        is_inner = name not in joint_of or joint_of.get(result) is joint_of[name]
        return self._want(_THEIRS + name) if is_inner else self._form(name)

    def _collect(self) -> None:
        for key in self._queue:
            tag, side = key[0], self._sides[key[0]]
            node, index = side.producer(key[1:]), side.model.index
            if node >= 0 and (tag, node) not in self._nodes:
                read = self._our_read if tag == _OURS else self._their_read
                names = (index.names[value] for value in index.dag.reads[node])
                self._nodes[tag, node] = {name: read(node, name) for name in names}

    def model(self) -> Model:
        pairing, tag = self._pairing, self._signature
        shell = self._sides[tag].model
        if tag == _OURS:
            outputs = {name: self._value(pairing.joints[name]) for name in pairing.outputs}
        else:
            outputs = {
                name: self._form(name) if name in pairing.joint_of else self._want(tag + name)
                for name in shell.output_names
            }
        for value in shell.inputs if tag == _OURS else shell.feedable:
            self._want(tag + value.name)
        self._collect()
        names = self._name(outputs)

        source = pairing.candidate.model
        edit, graph = Rewriter(source), pb.GraphProto()
        edit.set_ir_version(max(source.proto.ir_version, 4))
        self._add_nodes(graph, names, edit.import_definitions(pairing.reference.model.proto))
        self._add_weights(graph, names)
        for name, key in outputs.items():
            if names[key] != name:
                graph.node.add(op_type="Identity", input=[names[key]], output=[name])
        edit.arrange([])
        edit.remove_weights(set(walk.weight_names(source.graph)))
        edit.graft(edit.append(), graph)
        edit.set_inputs(shell.feedable if tag == _THEIRS else shell.inputs)
        returned = (value for value in shell.graph.output if value.name in outputs)
        edit.set_outputs(returned if tag == _THEIRS else map(_unshaped, returned))
        return self._finish(edit, names, {node.name for node in graph.node})

    def _finish(self, edit: Rewriter, names: dict[str, str], nodes: set[str]) -> Model:
        """A repair keeps the candidate's declarations, edges and pins for what it still has."""
        source, is_repair = self._pairing.candidate.model, self._signature == _THEIRS
        kept = {name for key, name in names.items() if is_repair and key == _THEIRS + name}
        edit.undeclare({value.name for value in source.graph.value_info} - kept)
        edit.set_control_edges(e for e in source.control_edges if is_repair and nodes.issuperset(e))
        model = edit.finish(pins=())
        if not is_repair:
            return model
        return permuted(model, model.index.order).with_pins(p for p in source.pins if p in kept)

    def _name(self, outputs: dict[str, str]) -> dict[str, str]:
        """Give each value its own model's name for it, where that is free."""
        pairing, tag = self._pairing, self._signature
        names = {tag + value.name: value.name for value in self._sides[tag].model.feedable}
        taken = {*names.values(), *outputs}
        for name, key in outputs.items():
            names.setdefault(key, name)
        if self._recipe.use == "compare":
            for name, key in self._values.items():
                if name not in outputs and names.setdefault(key, name) != name:
                    names[self._glue.add("Identity", key)] = name
            taken.update(pairing.reference.model.index.ids)
        written = (
            side + name
            for side, node in self._nodes
            for name in self._sides[side].model.index.nodes[node].output
            if name
        )
        keys = dict.fromkeys([*self._wanted, *written, *(n.output[0] for n in self._glue.nodes)])
        # Restored joints get their names first, so that `bisect` can pair the result again.
        for key in sorted(
            keys, key=lambda k: (k[0] != _OURS or k[1:] not in pairing.joints, k[0] != _THEIRS)
        ):
            if key not in names:
                # The prefix keeps a new name apart from those inside bodies.
                is_free = key[0] != _NEW and key[1:] not in taken
                names[key] = key[1:] if is_free else walk.fresh(f"graphcut.{key[1:]}", taken)
                taken.add(names[key])
        return names

    def _add_nodes(
        self, graph: pb.GraphProto, names: dict[str, str], functions: dict[walk.FunctionKey, str]
    ) -> None:
        for (tag, number), reads in sorted(self._nodes.items()):
            graph.node.append(self._sides[tag].model.index.nodes[number])
            node = graph.node[-1]
            renamed = {name: names[key] for name, key in reads.items() if names[key] != name}
            walk.rename_reads([node], renamed)
            if tag == _OURS:
                rename_calls(walk.nested([node]), functions)
            node.output[:] = [name and names[tag + name] for name in node.output]
        for node in self._glue.nodes:
            node.input[:], node.output[:] = (
                [names[k] for k in ks] for ks in (node.input, node.output)
            )
            node.name = f"graphcut.{node.name[1:]}"
            graph.node.append(node)

    def _add_weights(self, graph: pb.GraphProto, names: dict[str, str]) -> None:
        for tag in (_THEIRS, _OURS):
            source = self._sides[tag].model.graph
            for tensor in source.initializer:
                if tag + tensor.name in self._wanted:
                    graph.initializer.append(tensor)
                    graph.initializer[-1].name = names[tag + tensor.name]
            for sparse in source.sparse_initializer:
                if tag + sparse.values.name in self._wanted:
                    graph.sparse_initializer.append(sparse)
                    graph.sparse_initializer[-1].values.name = names[tag + sparse.values.name]


def _unshaped(value: pb.ValueInfoProto) -> pb.ValueInfoProto:
    """A trial with a wrong shape should run and differ, and not be refused by onnxruntime."""
    value = walk.copied(value)
    if value.type.HasField("tensor_type"):
        value.type.tensor_type.ClearField("shape")
    return value
