"""Keeping part of an output, and computing no more than that part where the ops allow it."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.tilings import tilings_of
from graphcut.errors import InputError, nearest, some
from graphcut.ir import walk
from graphcut.ir.builder import END, Builder, opset_of
from graphcut.ir.model import Model
from graphcut.ir.ops.tiling import Tiling
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.selection import matching
from graphcut.ir.values import Dim, facts_of
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.plan.chunk.halo import POINTWISE
from graphcut.plan.cuts import Cut, hull, window, within

_NUMBER = r"\s*([-+]?\d{1,18})?\s*"
_ITEM = re.compile(f"{_NUMBER}(?:(:){_NUMBER}(?::{_NUMBER})?)?")
#: The first opset in which Slice has steps.
_STEPS = 10
_REFUSE_EMPTY = """AveragePool Conv ConvInteger ConvTranspose FeatureVectorizer GRU LSTM RNN
    InstanceNormalization LpPool MaxPool Pad
    QLinearConv Resize Upsample""".split()


class Subscript(NamedTuple):
    """What follows an output's name: its cuts, and the axes that a plain index removes."""

    cuts: tuple[Cut, ...]
    indexed: tuple[int, ...]

    def for_numpy(self) -> tuple[slice | int, ...]:
        items: list[slice | int] = [slice(None)] * (self.cuts[-1].axis + 1)
        for axis, start, stop, step in self.cuts:
            items[axis] = start if axis in self.indexed else slice(start, stop, step)
        return tuple(items)


def parse_slices(model: Model, texts: Sequence[str]) -> dict[str, Subscript]:
    """Read each `OUTPUT[...]`. The name may be a pattern."""
    found: dict[str, Subscript] = {}
    declared = {value.name: value for value in model.graph.output}
    for text in texts:
        if not (match := re.fullmatch(r"(.+?)\s*\[([^\[\]]*)\]", text.strip())):
            raise InputError(f"cannot read the slice '{text}'\nwrite it as 'logits[:,-1:]'")
        names = [match[1]] if match[1] in declared else matching(match[1], declared)
        if not names:
            hint = nearest(match[1], declared) or f"\nits outputs: {some(declared)}"
            raise InputError(f"the model has no output '{match[1]}'{hint}")
        for name in names:
            if name in found:
                raise InputError(f"the output '{name}' is sliced twice; give all axes in one slice")
            found[name] = _subscript(model, declared[name], match[2], text)
    return found


def _subscript(model: Model, value: pb.ValueInfoProto, listed: str, text: str) -> Subscript:
    index, fact = model.index, facts_of(value.type)
    if fact.other or index.dag.producer[index.ids[value.name]] < 0:
        what = "is no tensor" if fact.other else "is an input or a weight, and keeps its name"
        raise InputError(f"the output '{value.name}' cannot be sliced: it {what}")
    dims = symbolic_facts(model)[value.name].dims if fact.dims is None else fact.dims
    items = [item.strip() for item in listed.removesuffix(",").split(",")]
    given = len(items) - items.count("...")
    if dims is not None and given > len(dims):
        raise InputError(f"'{text}' has {given} indices, and '{value.name}' has {len(dims)} axes")
    if "..." in items[:-1] and dims is None:
        raise InputError(f"the rank of '{value.name}' is unknown; write ':' for each axis")
    if "..." in items:
        at = items.index("...")
        items[at : at + 1] = [":"] * (len(dims or ()) - given)
    cuts, indexed = [], []
    for axis, item in enumerate(items):
        if not item or not (match := _ITEM.fullmatch(item)):
            raise InputError(f"in '{text}', '{item}' is neither an index nor start:stop:step")
        start, stop, step = (None if match[n] is None else int(match[n]) for n in (1, 3, 4))
        if not match[2]:
            stop = (start or 0) + 1 or None
            indexed.append(axis)
        cut = Cut(axis, start or 0, stop, 1 if step is None else step)
        if cut.step < 1 or (cut.step > 1 and opset_of(model.proto) < _STEPS):
            raise InputError(f"in '{text}', a step is 1 or, from opset {_STEPS} on, more")
        if stop is not None and (
            stop == 0 or (cut.start >= stop and (stop < 0) == (cut.start < 0))
        ):
            raise InputError(f"'{text}' keeps nothing")
        cuts += [cut] * (cut != Cut(axis))
    if not cuts:
        raise InputError(f"'{text}' keeps all of '{value.name}'")
    return Subscript(tuple(cuts), tuple(indexed))


@dataclass(frozen=True)
class Sliced:
    #: The nodes that now compute only a part.
    nodes: int
    #: The tensors that are computed whole, and then sliced.
    tensors: list[str]


@dataclass(frozen=True)
class SliceOutputs:
    name: ClassVar[str] = "slice"
    slices: Mapping[str, Subscript]

    def apply(self, model: Model, context: PassContext) -> Outcome[Sliced]:
        narrowed, tensors = set[str](), list[str]()
        for cuts in itertools.zip_longest(*(subscript.cuts for subscript in self.slices.values())):
            wanted = {name: cut for name, cut in zip(self.slices, cuts, strict=True) if cut}
            slicer = _Slicer(model, wanted)
            narrowed.update(walk.first_output(model.index.nodes[node]) for node in slicer.steps)
            model = slicer.rewritten()
            tensors += slicer.whole
        indexed = {name: s.indexed for name, s in self.slices.items() if s.indexed}
        model = _squeezed(model, indexed) if indexed else model
        return Outcome(model, Sliced(len(narrowed), list(dict.fromkeys(tensors))))


class _Step(NamedTuple):
    """How a node computes `results` of its outputs: from which slices, and with which crop."""

    tiling: Tiling
    sources: dict[int, Cut]
    results: dict[int, Cut]
    crop: Cut | None


class _Slicer:
    """Moves one cut of each output towards the inputs."""

    def __init__(self, model: Model, wanted: Mapping[str, Cut]) -> None:
        self._model, self._opset = model, opset_of(model.proto)
        self._facts = symbolic_facts(model)
        index = model.index
        self._wanted = {n: cut.at(self._length(n, cut.axis)) for n, cut in wanted.items()}
        for name, cut in self._wanted.items():
            if cut.start == cut.stop:
                raise InputError(
                    f"the slice keeps nothing of '{name}', "
                    f"whose axis {cut.axis} has {self._length(name, cut.axis)} elements"
                )
        #: The slices that each value's readers need; None stands for all of it.
        self._needs: dict[str, dict[Cut | None, None]] = defaultdict(dict)
        for name in model.output_names:
            self._needs[name][self._wanted.get(name)] = None
        self.steps: dict[int, _Step] = {}
        self.whole: list[str] = []
        for number in reversed(index.order):
            node = index.nodes[number]
            if step := self._step(node) if number not in index.bodies else None:
                self.steps[number] = step
                for position, name in enumerate(node.input):
                    self._needs[name][step.sources.get(position)] = None
            else:
                for value in index.dag.reads[number]:
                    self._needs[index.names[value]][None] = None

    def _dim(self, name: str, axis: int) -> Dim:
        dims = self._facts[name].dims if name in self._facts else None
        return dims[axis] if dims and axis < len(dims) else None

    def _length(self, name: str, axis: int) -> int | None:
        return dim if isinstance(dim := self._dim(name, axis), int) else None

    def _step(self, node: pb.NodeProto) -> _Step | None:
        """Return how the node can compute only what is needed of it, if it can."""
        needs = {at: self._needs[name] for at, name in enumerate(node.output) if name}
        if any(None in cuts for cuts in needs.values()) or not any(needs.values()):
            return None
        if walk.callee(node) in self._model.callees:
            return None
        for tiling in tilings_of(node, self._facts, self._opset):
            pairs = [(cut, tiling.outputs.get(at)) for at, cuts in needs.items() for cut in cuts]
            # A causal mask counts from the first query, which a slice would move.
            if tiling.reduction or tiling.causal or not tiling.inputs:
                continue
            if any(c and c.axis != a for c, a in pairs):
                continue
            position, axis = next(iter(tiling.outputs.items()))
            result = node.output[position]
            cuts = {cut._replace(axis=axis) for cut, _ in pairs if cut}
            if (cut := hull(cuts, self._length(result, axis))) and (
                step := self._sources(node, tiling, result, cut)
            ):
                return step
        return None

    def _sources(self, node: pb.NodeProto, tiling: Tiling, result: str, cut: Cut) -> _Step | None:
        made, at_an_end = self._length(result, cut.axis), cut.is_prefix or cut.is_suffix
        if cut == Cut(cut.axis, 0, made) or (
            tiling.target is not None and not self._can_retarget(node, tiling, made, at_an_end)
        ):
            return None
        # A slice in the middle of a dynamic axis may be empty, which some ops refuse.
        if made is None and not at_an_end and node.op_type in _REFUSE_EMPTY:
            return None
        sources, crop = {}, None
        for position, axis in tiling.inputs.items():
            name = node.input[position]
            given = self._length(name, axis)
            if tiling.halo == POINTWISE:
                # An axis of another size may be broadcast, which only a slice at an end survives.
                if not at_an_end and self._dim(name, axis) != self._dim(result, cut.axis):
                    return None
                sources[position] = cut._replace(axis=axis).at(given)
            elif (given is None) == (made is None) and (
                found := window(cut, tiling.halo, axis, (given, made) if given and made else None)
            ):
                sources[position], crop = found
            else:
                return None
        results = {at: cut._replace(axis=axis) for at, axis in tiling.outputs.items()}
        return _Step(tiling, sources, results, crop)

    def _can_retarget(
        self, node: pb.NodeProto, tiling: Tiling, made: int | None, at_an_end: bool
    ) -> bool:
        """Say whether the operand that gives the output's shape can be made to give a slice's."""
        if self._facts[node.output[0]].shape is not None:
            return True
        if node.op_type != "Reshape" or tiling.halo != POINTWISE or not (made or at_an_end):
            return False
        # A 0 copies the input's size at that place, which the slice changes.
        source, target = tiling.inputs[0], self._facts[node.input[1]].content
        return source == tiling.outputs[0] or (target is not None and 0 not in target[source:][:1])

    def rewritten(self) -> Model:
        model, index = self._model, self._model.index
        self._edit = edit = Rewriter(model)
        #: The name of each slice that has been made; None stands for the value as it is computed.
        self._names: dict[tuple[str, Cut | None], str] = {}
        self._computed: dict[str, Cut] = {}
        touched = self._wanted.keys()
        for number in index.order:
            node, step = index.nodes[number], self.steps.get(number)
            values = (*index.dag.reads[number], *index.dag.writes[number])
            if step or any(index.names[value] in touched for value in values):
                copy = edit.change(node)
                self._read(copy, step, edit.before(node))
                self._write(copy, step, edit.after(node))
        edit.arrange(index.order)
        outputs = list(map(walk.copied, model.graph.output))
        for value in outputs:
            if (cut := self._wanted.get(value.name)) and value.type.tensor_type.shape.dim:
                value.type.tensor_type.shape.dim[cut.axis].ClearField("value")
        edit.set_outputs(outputs)
        return edit.finish()

    def _read(self, node: pb.NodeProto, step: _Step | None, builder: Builder) -> None:
        given = list(node.input)
        renamed = {
            name: self._names[name, None] for name in self._wanted if (name, None) in self._names
        }
        walk.rename_reads([node], renamed)
        if step is None:
            return
        for position, cut in step.sources.items():
            node.input[position] = self._slice(builder, given[position], cut)
        if (target := step.tiling.target) is None:
            return
        axis, halo = step.tiling.outputs[0], step.tiling.halo
        if (shape := self._facts[node.output[0]].shape) is not None:
            source = step.sources[0]
            size = len(range(source.start, source.stop or 0, source.step))
            if (length := self._length(given[0], source.axis)) is not None:  # or it is pointwise
                size = shape[axis] - (length - size) // halo.stride * halo.up
            node.input[target] = builder.constant([*shape[:axis], size, *shape[axis + 1 :]])
        else:
            old = node.input[target]
            head, tail = (
                builder.slice(old, [a], [b], [0]) for a, b in ((0, axis), (axis + 1, END))
            )
            # A 0 copies the size. onnxruntime would make -1 of a computed one, which fails if empty.
            copies = step.tiling.inputs[0] == axis and not walk.attribute(node, "allowzero")
            size_now = (
                builder.vector([0]) if copies else builder.dim(node.input[0], step.tiling.inputs[0])
            )
            node.input[target] = builder.add("Concat", head, size_now, tail, axis=0)

    def _write(self, node: pb.NodeProto, step: _Step | None, builder: Builder) -> None:
        for position, name in enumerate(node.output):
            own = step.results.get(position) if step else None
            wanted, computed = self._wanted.get(name), name
            if own:
                self._computed[name] = own
            if wanted and wanted != own:
                computed = self._edit.fresh(f"{name}_whole")
            node.output[position] = self._names[name, None] = computed
            if name and step and step.crop and own:
                node.output[position] = self._edit.fresh(f"{name}_window")
                _add_slice(
                    builder, node.output[position], step.crop._replace(axis=own.axis), computed
                )
            if wanted and wanted != own:
                self._slice(builder, name, wanted, output=name)

    def _slice(self, builder: Builder, name: str, cut: Cut, output: str = "") -> str:
        computed, own = self._names.get((name, None), name), self._computed.get(name)
        if cut == own:
            return computed
        if (name, cut) not in self._names:
            self.whole += [name] * (own is None)
            self._names[name, cut] = _add_slice(
                builder, computed, within(cut, own) if own else cut, output
            )
        return self._names[name, cut]


def _add_slice(builder: Builder, data: str, cut: Cut, output: str = "") -> str:
    steps = [builder.vector([cut.step])] if cut.step > 1 else []
    name = builder.slice(
        data, [cut.start], [END if cut.stop is None else cut.stop], [cut.axis], output
    )
    builder.nodes[-1].input.extend(steps)
    return name


def _squeezed(model: Model, indexed: Mapping[str, Sequence[int]]) -> Model:
    """Remove the axes that were given a plain index. Each has one element by now."""
    edit, outputs = Rewriter(model), list(map(walk.copied, model.graph.output))
    for name, axes in indexed.items():
        edit.append(f"{name}_").with_axes("Squeeze", edit.detach(name, "_kept"), axes, name)
    for value in outputs:
        dims = value.type.tensor_type.shape.dim
        for axis in reversed(indexed.get(value.name, ()) if dims else ()):
            del dims[axis]
    edit.set_outputs(outputs)
    return edit.finish()
