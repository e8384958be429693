"""Mapping weights as a method of the memory search. It applies to the result of any other method."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from graphcut import progress
from graphcut.analysis.costs import operation_count
from graphcut.ir import mapped, walk
from graphcut.ir.arrays import tensor_of, to_array
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import BITS, stored, tensor_bytes
from graphcut.ir.values import ValueFacts
from graphcut.measure.packing import Kernel, Packer, kernels_of
from graphcut.passes.memory.methods import Limits
from graphcut.passes.memory.report import MappedWeights
from graphcut.passes.memory.weights.divide import Divider, Product
from graphcut.passes.memory.weights.share import Duplicates, can_read_transposed, read_in_place
from graphcut.passes.memory.weights.survey import Surveyed, flat_facts, survey
from graphcut.passes.pipeline import PassContext
from graphcut.plan.weights import Plan, Weight, plans
from graphcut.storage import prepacked
from graphcut.storage.wire import LARGE

#: The ops that reading a transposed or reshaped weight in place adds.
_IN_PLACE_OPS = frozenset({"Concat", "Flatten", "Gemm", "Reshape", "Shape", "Slice"})
#: Fewer packed bytes stay private, and the file then suits any CPU.
_WORTH_STORING = 256 << 10
#: The time of one primer, in the units of `operation_count`.
_PRIMER_TIME = 3000


class Weights:
    def __init__(self, model: Model, context: PassContext, limits: Limits, short: bool) -> None:
        """With `short`, times are those of the worse of the planning inputs and a short one."""
        self._model, self._context, self._short = model, context, short
        self._forbidden, self._packed_only = limits.forms.forbidden, limits.packed_only
        self._divider = Divider(context.weights)
        self._spilled: dict[bytes, bytes] = {}

    @cached_property
    def _packer(self) -> Packer:
        return Packer(self._context.probe.runtime, self._context.weights.folder)

    @cached_property
    def _facts(self) -> Mapping[str, ValueFacts]:
        return flat_facts(self._context.probe.sized(self._model))

    @cached_property
    def _duplicates(self) -> Duplicates:
        found = Duplicates.of(self._model.with_storage(self._move_out))
        if can_read_transposed(self._model) and not self._forbidden & _IN_PLACE_OPS:
            return found
        return Duplicates(found.equal, {}, sum(where.length for where in found.equal))

    def _move_out(self, tensor: pb.TensorProto) -> None:
        """Put a large weight in the data file, also one that the model lists number by number."""
        if not stored(tensor) and tensor.data_type in BITS and tensor_bytes(tensor) >= LARGE:
            if (key := tensor.SerializeToString()) not in self._spilled:
                raw = tensor.raw_data or tensor_of(to_array(tensor)).raw_data
                self._spilled[key] = self._context.weights.store_blocks([raw], 0, (), "").raw_data
            for field in ("float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
                tensor.ClearField(field)
            tensor.raw_data = self._spilled[key]
        if stored(tensor):
            tensor.data_location = tensor.EXTERNAL

    def _prepared(self, model: Model, viewed: Container[object] = ()) -> Model:
        """Return a model with what costs no time: a data file that holds each weight once."""
        model = self._duplicates.removed_from(model.with_storage(self._move_out))
        return model if self._forbidden & _IN_PLACE_OPS else read_in_place(model, viewed)

    def _kernels(self, model: Model) -> tuple[Model, list[Kernel]] | None:
        if not (seen := self._context.probe.observe(model)):
            return None
        types = {name: fact.element for name, fact in self._facts.items()}
        return seen.ran, list(kernels_of(seen.ran, model, types))

    @cached_property
    def _surveyed(self) -> Sequence[Surveyed]:
        progress.step("surveying the weights")
        if not (found := self._kernels(model := self._prepared(self._model))):
            return []
        return survey(model, found[1], self._facts, self._total_time)

    @cached_property
    def _total_time(self) -> float:
        nodes = (node for graph in self._model.index.graphs() for node in graph.nodes)
        return sum(operation_count(node, self._facts) for node in nodes) or 1

    @cached_property
    def plans(self) -> list[Plan]:
        """Estimates only. Each has the data file, and the first maps nothing that it need not."""
        weights = []
        for each in self._surveyed:
            time = None if self._packed_only else each.weight.view_time
            if time is not None and self._short and self._context.probe.dims:
                time = max(time, each.weight.short_time)
            weight = replace(each.weight, view_time=time)
            # Views and primers both add ops.
            weights.append(Weight(weight.private) if self._forbidden & mapped.OPS else weight)
        found = plans(weights, not self._packed_only and "Concat" not in self._forbidden)
        priming = mapped.PRIMERS * _PRIMER_TIME / self._total_time
        return [
            replace(plan, time=plan.time + priming, cost=plan.cost + priming)
            if plan.loading
            else plan
            for plan in found
        ]

    def write(self, model: Model, plan: Plan) -> tuple[Model, MappedWeights] | None:
        """Apply a plan to the original or to a rewrite of it. None if the result does not load."""
        chosen = [(self._surveyed[choice.weight], choice) for choice in plan.choices]
        divided = {each.place for each, choice in chosen if choice.divided}
        viewed = {each.marked for each, choice in chosen if choice.mapping == "view"}
        packed = {each.place for each, choice in chosen if choice.mapping == "store"}

        if sum(place.length for place in packed) < _WORTH_STORING:
            packed.clear()

        def is_divided(product: Product) -> bool:
            return stored(product.weight) in divided and not product.looks_up

        model = self._divider.divided(self._prepared(model, viewed), plan.piece, is_divided)
        wholes = self._divider.wholes

        def view(tensor: pb.TensorProto) -> None:
            where = stored(tensor)
            if not viewed.isdisjoint([where, where and wholes.get(where), tensor.name]):
                mapped.mark(tensor)

        model = model.with_storage(view)
        if not (found := self._kernels(model)):
            return None
        wanted = packed.union(piece for piece, whole in wholes.items() if whole in packed)
        copies = self._packer.pack(*found, wanted)

        def adopt(tensor: pb.TensorProto) -> None:
            if (where := stored(tensor)) and where in copies:
                prepacked.adopt(tensor, copies[where])

        model = model.with_storage(adopt)
        return model, self._summary(model, plan, len(divided))

    def _summary(self, model: Model, plan: Plan, divided: int) -> MappedWeights:
        tensors = [tensor for tensor, _ in walk.all_tensors(model.proto)]
        mapped_ones = {choice.weight for choice in plan.choices}
        left = (each for at, each in enumerate(self._surveyed) if at not in mapped_ones)
        viewed = (self._surveyed[c.weight] for c in plan.choices if c.mapping == "view")
        forms = {r for t in tensors if (w := stored(t)) for r in prepacked.ranges(t, w.file)}
        return MappedWeights(
            private_bytes=sum(each.place.length for each in left),
            unpacked_bytes=sum(each.place.length for each in viewed),
            packed_bytes=sum(where.length for where in forms),
            shared_bytes=self._duplicates.bytes,
            divided=divided,
        )
