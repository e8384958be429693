"""The layers that two models share. A joint is a tensor that both have; a layer lies between joints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from graphcut.analysis.scopes import Scope, Scopes
from graphcut.check.conversion.match import Joint, Side
from graphcut.check.precision import is_float, is_quantised
from graphcut.check.segments import Segments
from graphcut.ir import walk
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import tensor_bytes
from graphcut.plan.dag import Sets


@dataclass(frozen=True, eq=False)
class Layer:
    #: The joints that it makes, and those that it reads from other layers.
    makes: tuple[str, ...]
    reads: tuple[str, ...]
    #: The reference's nodes without constants, and the one that the layer is named after.
    nodes: tuple[int, ...]
    main: int
    #: The candidate's nodes, constants and conversions included.
    their_nodes: tuple[int, ...]
    scope: Scope


class Pairing:
    def __init__(self, reference: Side, candidate: Side, joints: Mapping[str, Joint]) -> None:
        self.reference, self.candidate, self.joints = reference, candidate, joints
        self.joint_of = {form: joint for joint in joints.values() for form in joint.forms}
        self.inputs = {value.name for value in candidate.model.inputs}
        self.outputs = [n for n in reference.model.output_names if n in joints]
        self._ours = Segments(reference.model, joints)
        self._theirs = Segments(candidate.model, self.joint_of)

    @cached_property
    def halved(self) -> set[str]:
        """The joints that are float32 in the reference, and float16 in the candidate."""
        return {
            name
            for name, joint in self.joints.items()
            if self.reference.element(name) == pb.TensorProto.FLOAT
            and self.candidate.element(joint.held) == pb.TensorProto.FLOAT16
        }

    def without(self, names: set[str]) -> Pairing:
        """Return the pairing in which these joints lie inside layers."""
        joints = {name: joint for name, joint in self.joints.items() if name not in names}
        return Pairing(self.reference, self.candidate, joints)

    def reads(self, name: str) -> list[str]:
        """Return the joints from which the candidate computes one."""
        joint = self.joints[name]
        forms = self._theirs.reads(self._theirs.nodes(joint.forms))
        return list(dict.fromkeys(self.joint_of[f].name for f in forms if f not in joint.forms))

    def node(self, layer: Layer) -> pb.NodeProto:
        return self.reference.model.index.nodes[layer.main]

    def label(self, layer: Layer) -> str:
        return self.reference.model.index.label(layer.main)

    def added_bytes(self, layer: Layer) -> int:
        """Return how many more bytes of weights a layer has in the reference."""
        ours = _weight_bytes(self.reference, self._ours.nodes(layer.makes))
        return max(ours - _weight_bytes(self.candidate, layer.their_nodes), 0)

    def quantised_reads(self, layer: Layer) -> list[str]:
        """Return the quantised tensors of other layers that a layer's ops take as they are."""
        forms = self._theirs.reads(layer.their_nodes)
        joints = ((form, self.joint_of[form]) for form in forms)
        return [f for f, joint in joints if f in joint.quantisers and joint.name in layer.reads]

    @cached_property
    def layers(self) -> list[Layer]:
        names = [name for name in self.joints if name not in self.inputs]
        place = {name: at for at, name in enumerate(names)}
        reads = {name: self.reads(name) for name in names}
        together, first = Sets(len(names)), dict[tuple[int, int], int]()
        casts = set()
        for at, name in enumerate(names):
            root = self.joints[name].forms[0]
            for maker in ((0, self._ours.producer(name)), (1, self._theirs.producer(root))):
                together.join(at, first.setdefault(maker, at))
            floats = [n for n in reads[name] if is_float(self.reference.element(n))]
            if len(floats) == 1 and floats[0] in place and self._passes_on(floats[0], name):
                together.join(at, place[floats[0]])
            elif all(walk.is_op(node, "Cast") for node in self._computing(name)):
                casts.add(name)
            for cast in casts.intersection(
                reads[name]
            ):  # a lone Cast joins its first reader's layer
                together.join(at, place[cast])
                casts.remove(cast)
        members: dict[int, list[str]] = {}
        for at, name in enumerate(names):
            members.setdefault(together.find(at), []).append(name)
        scopes = Scopes(self.reference.model.index.nodes).of
        return [self._layer(makes, reads, scopes) for makes in members.values()]

    def _computing(self, name: str) -> list[pb.NodeProto]:
        nodes = (n for n in self._ours.nodes([name]) if not self.reference.constant[n])
        return [self._ours.index.nodes[node] for node in nodes]

    def _passes_on(self, source: str, name: str) -> bool:
        """Whether a joint only holds the elements of another, at the same precision."""
        joint, nodes = self.joints[name], self._computing(name)
        if joint.scale != self.joints[source].scale or not is_float(self.reference.element(name)):
            return False
        if joint.scale:  # a quantiser shares a scale only across ops such as MaxPool
            return not any(op_of(node).cost for node in nodes)
        if self.candidate.element(joint.held) == self.reference.element(name):
            return all(walk.is_op(node, "Cast") for node in nodes)
        theirs = (self._theirs.index.nodes[node] for node in self._theirs.nodes(joint.forms))
        return all(map(_only_moves, nodes)) and not any(map(is_quantised, theirs))

    def _importance(self, number: int) -> tuple[bool, ...]:
        """Rank a layer's nodes: a product, a lookup in a table of floats, other arithmetic."""
        node = self._ours.index.nodes[number]
        op, makes_floats = op_of(node), is_float(self.reference.element(walk.first_output(node)))
        looks_up = op.lookup and self.reference.is_constant(node.input[0])
        return bool(op.cost), makes_floats, looks_up, not _only_moves(node)

    def _layer(self, makes: list[str], reads: dict[str, list[str]], scopes: list[Scope]) -> Layer:
        everything = self._ours.nodes(makes)
        nodes = [node for node in everything if not self.reference.constant[node]] or everything
        main = max(nodes, key=self._importance)
        theirs = self._theirs.nodes(form for name in makes for form in self.joints[name].forms)
        own = set(makes)
        read = dict.fromkeys(n for name in makes for n in reads[name] if n not in own)
        return Layer(tuple(makes), tuple(read), tuple(nodes), main, tuple(theirs), scopes[main])


def _only_moves(node: pb.NodeProto) -> bool:
    return op_of(node).moves == slice(1) or walk.is_op(node, "Cast")


def _weight_bytes(side: Side, numbers: Iterable[int]) -> int:
    nodes = [side.model.index.nodes[number] for number in numbers]
    read = {name for node in walk.nested(nodes) for name in node.input}
    tensors = [*map(side.weights.get, read), *map(walk.constant_tensor, nodes)]
    return sum(map(tensor_bytes, filter(None, tensors)))
