"""Which tensors of a converted model stand for which of the reference's.

A conversion holds one value in several forms: before and after a Cast, or a Q and a DQ. Names say
which value that is, with the suffixes and the folded activations of quantisers taken into account.
Where names are lost, the matcher of `analysis/match` does.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from graphcut.analysis.match.ends import match_from
from graphcut.analysis.match.graph import FlatGraph
from graphcut.analysis.match.matching import Matching
from graphcut.analysis.match.tensors import names_hold, tensor_pairs
from graphcut.check.precision import is_float, is_quantised
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb

#: What quantisers add to the name of a tensor, of a node and of an op.
_TENSOR_SUFFIX, NODE_SUFFIX = "_quantized", re.compile(r"_(quant|Q\d)$")
_OP_AFFIX = re.compile(r"^(QLinear|Q(?=Gemm))|(Integer|NBits|Bnb4)$")
#: A quantiser drops these if the range of the Q after them does the same.
_FOLDED = ("Relu", "Clip")


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two models."""

    model: Model
    facts: Facts

    @cached_property
    def constant(self) -> list[bool]:
        return self.model.constant_nodes(ordered_too=True)

    @cached_property
    def live(self) -> list[int]:
        """The nodes that the outputs need and that depend on an input, in order."""
        index = self.model.index
        needed = index.dag.live()
        return [node for node in index.order if node in needed and not self.constant[node]]

    @cached_property
    def weights(self) -> dict[str, pb.TensorProto]:
        return {tensor.name: tensor for tensor in self.model.graph.initializer}

    def element(self, name: str) -> int:
        return self.facts[name].element

    def producer(self, name: str) -> int:
        return self.model.index.dag.producer[self.model.index.ids[name]]

    def maker(self, name: str) -> pb.NodeProto | None:
        known = name in self.model.index.ids and self.producer(name) >= 0
        return self.model.index.nodes[self.producer(name)] if known else None

    def readers(self, name: str) -> list[pb.NodeProto]:
        """Return the nodes that read a tensor's elements."""
        index = self.model.index
        nodes = (index.nodes[node] for node in index.dag.readers[index.ids[name]])
        return [node for node in nodes if not op_of(node).reads_shape]

    def is_constant(self, name: str) -> bool:
        return name in self.weights or (
            self.producer(name) >= 0 and self.constant[self.producer(name)]
        )


@dataclass(frozen=True)
class Joint:
    """A tensor of the reference at which the two models can be joined."""

    name: str
    #: The candidate's tensors that hold it. The first is computed, and the rest converted from it.
    forms: tuple[str, ...]
    #: The form that has been through all of the conversion.
    held: str
    #: For each form of a quantised type, a Q node with its scale and zero point.
    quantisers: dict[str, pb.NodeProto]

    @property
    def scale(self) -> str | None:
        return next((node.input[1] for node in self.quantisers.values()), None)


def match(reference: Side, candidate: Side) -> dict[str, Joint]:
    """Return the joints, inputs among them, in the candidate's order."""
    return _JointFinder(reference, candidate).joints()


def _plain_op(node: pb.NodeProto) -> str:
    return _OP_AFFIX.sub("", node.op_type)


def _may_be_equal(ours: Sequence[object] | None, theirs: Sequence[object] | None) -> bool:
    if ours is None or theirs is None:
        return True
    sizes = zip(ours, theirs, strict=False)
    numbers = (pair for pair in sizes if isinstance(pair[0], int) and isinstance(pair[1], int))
    return len(ours) == len(theirs) and all(one == other for one, other in numbers)


class _JointFinder:
    def __init__(self, reference: Side, candidate: Side) -> None:
        self._ours, self._theirs = reference, candidate
        self._inputs = [value.name for value in candidate.model.inputs]
        self._outputs = {*candidate.model.output_names} & {*reference.model.output_names}
        nodes = reference.model.index.nodes
        self._known = {name for node in reference.live for name in nodes[node].output if name}
        self._known |= {name for name in self._outputs if reference.maker(name)}
        #: The candidate's tensors, grouped under the one that they are converted from.
        self._families: dict[str, list[str]] = {name: [name] for name in self._inputs}
        self._root = {name: name for name in self._inputs}
        #: The reference's name for each family.
        self._names = {name: name for name in self._inputs}
        self._taken = set(self._inputs)
        self._names_hold = names_hold(self._match_without_names())
        self._gather()

    def _gather(self) -> None:
        theirs, ends = self._theirs, {*self._inputs, *self._outputs}
        for number in theirs.live:
            node = theirs.model.index.nodes[number]
            for name in filter(None, node.output):
                root = self._root.get(node.input[0], name) if self._converts(node) else name
                if name in ends and not ends.isdisjoint(self._families.get(root, ())):
                    root = name  # each input and output is a joint of its own
                self._root[name] = root
                self._families.setdefault(root, []).append(name)
        for name in filter(theirs.maker, sorted(self._outputs - self._root.keys())):  # constants
            self._root[name], self._families[name] = name, [name]

    def _converts(self, node: pb.NodeProto) -> bool:
        """Whether a node only changes the form of a value, and the reference does not have it."""
        twin = self._ours.maker(node.output[0])
        is_shared = twin and twin.op_type == node.op_type and self._names_hold
        return not is_shared and self._changes_form(node)

    def _changes_form(self, node: pb.NodeProto) -> bool:
        if op_of(node).quantisation:
            return all(map(self._theirs.is_constant, filter(None, node.input[1:])))
        if walk.is_op(node, "Cast"):
            return all(is_float(self._theirs.element(n)) for n in (node.input[0], node.output[0]))
        return walk.is_op(node, "Identity")

    def joints(self) -> dict[str, Joint]:
        for root, family in self._families.items():
            self._name(root, [name for name in family if name in self._outputs])
        if self._names_hold:
            for root, family in self._families.items():
                self._name(root, family[::-1])
            for root, family in self._families.items():
                self._name(root, [name.removesuffix(_TENSOR_SUFFIX) for name in family])
        for root in list(self._names):
            self._unfold(root)
        if unnamed := [root for root in self._families if root not in self._names]:
            self._name_by_structure()
        for root in unnamed:
            self._unfold(root)
        found = (self._joint(root) for root in self._families if root in self._names)
        return {joint.name: joint for joint in found if joint}

    def _name(self, root: str, guesses: Collection[str]) -> None:
        free = (name for name in guesses if name in self._known and name not in self._taken)
        if root not in self._names and (name := next(free, None)):
            self._names[root] = name
            self._taken.add(name)

    def _match(self, known: Mapping[str, str], aliases: Mapping[str, str]) -> Matching:
        """Match the graphs with their ops unquantised, and each of `aliases` as its source."""
        outputs = {name: name for name in self._ours.model.output_names if name in self._outputs}
        theirs = FlatGraph(self._theirs.model, aliases, _plain_op)
        return match_from(FlatGraph(self._ours.model, spelling=_plain_op), theirs, known, outputs)

    def _match_without_names(self) -> Matching:
        nodes = map(self._theirs.model.index.nodes.__getitem__, self._theirs.live)
        aliases = {node.output[0]: node.input[0] for node in nodes if self._changes_form(node)}
        return self._match({name: name for name in self._inputs}, aliases)

    def _name_by_structure(self) -> None:
        known = {name: root for root, name in self._names.items()}
        aliases = {form: root for form, root in self._root.items() if form != root}
        for name, root in tensor_pairs(self._match(known, aliases), known, self._may_pair).items():
            self._name(root, [name])

    def _may_pair(self, name: str, root: str) -> bool:
        ours, theirs = self._ours.facts[name].dims, self._theirs.facts[root].dims
        return root in self._families and _may_be_equal(ours, theirs)

    def _unfold(self, root: str) -> None:
        """Take a quantised tensor for the activation after it, if the candidate has dropped that."""
        name, family = self._names.get(root), self._families[root]
        if not name or root in self._inputs or name in self._outputs:
            return
        after = self._ours.readers(name)
        if (
            len(after) == 1
            and walk.is_op(after[0], *_FOLDED)
            and (result := after[0].output[0]) in self._known
            and result not in self._taken
            and any(map(self._quantiser, family))
            and all(n.op_type != after[0].op_type for f in family for n in self._theirs.readers(f))
        ):
            self._names[root] = result
            self._taken.add(result)

    def _quantiser(self, form: str) -> pb.NodeProto | None:
        """Return a Q node that gives a quantised tensor its scale, if that is a constant."""
        theirs, maker = self._theirs, self._theirs.maker(form)
        if maker and op_of(maker).quantisation == "quantise" and self._converts(maker):
            return maker
        for node in theirs.readers(form):
            op, inputs = op_of(node), list(node.input)
            if (op.quantisation == "dequantise" or op.quantised == "static") and form in inputs:
                parameters = inputs[inputs.index(form) + 1 :][:2]
                if parameters and all(map(theirs.is_constant, filter(None, parameters))):
                    made = pb.NodeProto(op_type="QuantizeLinear", input=[form, *parameters])
                    if op.quantisation:
                        made.domain = node.domain
                        made.attribute.extend(a for a in node.attribute if a.name != "output_dtype")
                    return made
        return None

    def _joint(self, root: str) -> Joint | None:
        name, theirs = self._names[root], self._theirs
        forms, element = self._forms(root), self._ours.element(name)
        if not is_float(element):
            same = element == theirs.element(root) and self._ours.facts[name].typed
            return Joint(name, (root,), root, {}) if same and forms == [root] else None
        others = [form for form in forms if not is_float(theirs.element(form))]
        quantisers = {form: found for form in others if (found := self._quantiser(form))}
        if len(quantisers) < len(others):
            return None
        after = [f for f in forms[1:] if f not in others and self._source(f) in quantisers]
        held = [f for f in forms if f in self._outputs] or after or others or [root]
        return Joint(name, tuple(forms), held[0], quantisers)

    def _source(self, form: str) -> str:
        return self._theirs.model.index.nodes[self._theirs.producer(form)].input[0]

    def _forms(self, root: str) -> list[str]:
        """Return the forms that belong to the layer that makes the value.

        The Q or the narrowing Cast of any other tensor belongs to the layers that read it.
        """
        theirs, family = self._theirs, self._families[root]
        if root in self._inputs:
            return [root]
        own = {root}
        for name in family:
            if name in self._outputs or name == self._names[root]:
                while name not in own:
                    own.add(name)
                    name = self._source(name)
        ends_in_q = self._ends_in_q(root)
        for name in family[1:]:
            node = theirs.model.index.nodes[theirs.producer(name)]
            role = op_of(node).quantisation
            widens = theirs.element(name) == self._ours.element(self._names[root])
            if node.input[0] in own and (ends_in_q if role == "quantise" else role or widens):
                own.add(name)
        return [name for name in family if name in own]

    def _ends_in_q(self, root: str) -> bool:
        """Whether the op that makes a tensor is quantised, and nothing reads it before its Q."""
        theirs, maker = self._theirs, self._theirs.maker(root)
        if not maker or any(op_of(n).quantisation != "quantise" for n in theirs.readers(root)):
            return False
        twin = self._ours.maker(self._names[root])
        if twin and walk.is_op(twin, *_FOLDED):
            return True
        sources = filter(None, map(theirs.maker, maker.input))
        return is_quantised(maker) or any(op_of(n).quantisation == "dequantise" for n in sources)
