"""The pass behind `convert --opset`, `--ir-version`, `--unsupported`, `--supported` and `--for`."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from graphcut.analysis.infer import symbolic_facts
from graphcut.analysis.op_lists import OpList
from graphcut.analysis.reachable import reachable
from graphcut.errors import InputError, MismatchError, some
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.contract import Contract
from graphcut.ir.inline import flattened
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert import opset as versions
from graphcut.passes.convert.for_provider import lowered_for_provider
from graphcut.passes.convert.legalise import Target
from graphcut.passes.convert.lower import Lowered, lowered
from graphcut.passes.convert.report import Converted, refusal_lines
from graphcut.passes.convert.retype import NARROWED
from graphcut.passes.convert.rounding import amplified
from graphcut.passes.convert.schemas import NEWEST, OLDEST, history
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.units import count

#: What onnxruntime says of a valid model that it cannot load.
_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)\((\d+)\)")
_TOO_NEW = re.compile(r"support for domain ai\.onnx is till opset (\d+)")
_TOO_NEW_IR = re.compile(r"max supported IR version: (\d+)")
_NOT_IN_ONNX = frozenset({"SimplifiedLayerNormalization"})


@dataclass(frozen=True)
class Convert:
    name: ClassVar[str] = "convert"
    opset: int | None = None
    ir_version: int | None = None
    ops: OpList | None = None
    #: Whether to ask the provider of the context what it lacks.
    ask_provider: bool = False
    #: Whether the user gave a tolerance, which allows approximations.
    approximate: bool = False
    #: Whether unwanted nodes that have no other spelling stay. Otherwise they are an error.
    may_leave: bool = False
    #: The last line of that error.
    advice: str = ""
    #: Ops of an earlier result that onnxruntime had no kernel for.
    without_kernel: frozenset[str] = frozenset()
    #: Whether the ops that onnxruntime adds to ONNX's own domain may stay in another opset.
    keeps_runtime_ops: bool = False

    def __post_init__(self) -> None:
        for flag, given, low, high in (
            ("--opset", self.opset, OLDEST, NEWEST),
            ("--ir-version", self.ir_version, 4, pb.IR_VERSION),
        ):
            if given is not None and (type(given) is not int or not low <= given <= high):
                raise InputError(f"{flag} is from {low} to {high}, not {given!r}")

    def apply(self, model: Model, context: PassContext) -> Outcome[Converted]:
        opset, ir_version = opset_of(model.proto), model.proto.ir_version
        source, done = model.unindexed(), self._lowered(model, context)
        model, inlined = done.model, done.inlined
        if self.ir_version and self.ir_version < versions.functions_ir_version(model):
            inlined = sorted({*inlined, *(name for _, name, _ in model.callees)})
            model = flattened(model)
        if done.replaced or self.opset:
            model = _without_unused_domains(model)
        version, reason = self._ir_version(model, opset, ir_version)
        model = versions.at_ir_version(model, version)
        report = Converted(
            opset,
            opset_of(model.proto),
            ir_version,
            version,
            done.replaced,
            inlined,
            done.left + done.tolerated,
            reason,
        )
        is_changed = bool(done.replaced) or report.opset != opset
        contract = Contract(rounds_float16=is_changed and _computes_in_float16(source))
        return Outcome(model, report, contract, partial(self._again, source, model, context))

    def _again(
        self, model: Model, result: Model, context: PassContext, difference: str
    ) -> Outcome[Converted]:
        """Avoid an op that onnxruntime cannot load, or say that it is onnxruntime's limit."""
        unchecked = "--no-validate writes it all the same, for another runtime"
        if found := _TOO_NEW.search(difference):
            raise InputError(f"onnxruntime runs opsets up to {found[1]}\n{unchecked}")
        if found := _TOO_NEW_IR.search(difference):
            raise InputError(f"onnxruntime reads IR versions up to {found[1]}\n{unchecked}")
        if not (found := _NO_KERNEL.search(difference)):
            return self._after_mismatch(model, result, context, difference)
        op, since = found[1], int(found[2])
        # A quantised model that is spelt as arithmetic would lose its integer kernels.
        if op not in self.without_kernel and not op_of(pb.NodeProto(op_type=op)).quantisation:
            with suppress(InputError):
                return replace(self, without_kernel=self.without_kernel | {op}).apply(
                    model, context
                )
        older = f"opset {since - 1} has its older form, and " * (since > opset_of(model.proto))
        raise InputError(
            f"onnxruntime has no kernel for the result's {op}, as opset {since} defines it\n"
            f"{older}{unchecked}"
        )

    def _after_mismatch(
        self, model: Model, result: Model, context: PassContext, difference: str
    ) -> Outcome[Converted]:
        """Where rounding alone is the cause, keep what may be kept, or else refuse."""
        may_be_rounding = not self.approximate and "out of tolerance" in difference
        found = amplified(model, result, context.probe) if may_be_rounding else None
        if found is None:
            raise MismatchError(f"the result failed its check, and was not written\n{difference}")
        own_ops = [op for op in found.ops if op in _NOT_IN_ONNX]
        if own_ops and self.opset and not self.keeps_runtime_ops:
            again = replace(self, keeps_runtime_ops=True).apply(model, context)
            context.warn(
                f"{some(own_ops)} stays, as this model amplifies the rounding of any other spelling\n"
                "only onnxruntime has that op, so onnx's checker refuses it, as in the original"
            )
            return again
        firsts = [min(history()[op]) for op in found.ops if op in history()]
        lowest = max(firsts, default=0)
        helps = self.opset and lowest > self.opset and not (self.ops or self.ask_provider)
        advice = f"\nthe lowest opset that has these ops is {lowest}" if helps else ""
        raise InputError(found.refusal() + advice)

    def _lowered(self, model: Model, context: PassContext) -> Lowered:
        done = self._at_opset(model, self.opset, context) if self.opset else Lowered(model, [], [])
        if self.ops is None and not self.ask_provider and not self.without_kernel:
            return done
        wanted = self._with_wanted_ops(done.model, context)
        if opset_of(model.proto) < OLDEST and not self.opset and (wanted.replaced or wanted.left):
            done = self._at_opset(model, OLDEST, context)  # rules cannot be written in older ones
            wanted = self._with_wanted_ops(done.model, context)
        if wanted.left and not self.may_leave:
            lines = [f"{count(len(wanted.left), 'node')} cannot be spelt with wanted ops"]
            lines += [*refusal_lines(wanted.left, versions.MOST_NAMED), self.advice]
            raise InputError("\n".join(filter(None, lines)))
        if wanted.tolerated and not self.may_leave:
            ops = some(dict.fromkeys(each.op for each in wanted.tolerated))
            context.warn(
                f"the CPU still runs {count(len(wanted.tolerated), 'node')} of int64: {ops}"
            )
        return done.then(wanted)

    def _at_opset(self, model: Model, opset: int, context: PassContext) -> Lowered:
        if model.proto.training_info and opset != opset_of(model.proto):
            raise InputError("the model has training_info, whose graphs cannot be converted")
        kept = _NOT_IN_ONNX if self.keeps_runtime_ops else frozenset()
        done = lowered(versions.modernised(model), Target(opset, kept=kept), context)
        if done.left:
            raise InputError(versions.opset_refusal(done.left, opset))
        return done

    def _with_wanted_ops(self, model: Model, context: PassContext) -> Lowered:
        ops, functions = self.ops, walk.functions(model.proto)
        target = Target(opset_of(model.proto) or OLDEST, approximate=self.approximate)
        if self.ask_provider:
            return lowered_for_provider(model, target, context)

        def unwanted(node: pb.NodeProto, types: Collection[int]) -> str:
            if walk.is_op(node, *self.without_kernel):
                return f"onnxruntime has no kernel for {node.op_type}"
            if ops is None:
                return ""
            # A split leaves these with their op, unless they are named.
            stays = self.may_leave and op_of(node).quantisation and not ops.about(node)
            return "" if stays else ops.refusal(node, types, walk.callee(node) in functions)

        target = replace(target, unwanted=unwanted)
        done = lowered(model, replace(target, free_casts=not self.may_leave), context)
        if not self.may_leave and any(NARROWED in each.notes for each in done.replaced):
            done = done.then(lowered(done.model, target, context))  # finds the casts that remain
        return done

    def _ir_version(self, model: Model, old_opset: int, old: int) -> tuple[int, str]:
        """Return the result's IR version, and what keeps it above the opset's own."""
        needed, reason = max(versions.ir_needs(model), default=(0, ""))
        if self.ir_version:
            if self.ir_version < needed:
                raise InputError(f"the model needs IR version {needed}, as {reason}")
            return self.ir_version, ""
        if self.opset is None and opset_of(model.proto) == old_opset:
            return model.proto.ir_version, ""
        usual = versions.usual_ir_version(model)
        if opset_of(model.proto) > old_opset:
            return max(old, usual), ""
        if (functions := versions.functions_ir_version(model)) > needed:
            needed, reason = functions, "it has functions; a lower --ir-version inlines them"
        usual = min(usual, model.proto.ir_version)
        return (usual, "") if needed <= usual else (max(min(needed, old), usual), reason)


def _without_unused_domains(model: Model) -> Model:
    """A runtime may refuse a model that imports a domain which it does not know."""
    used = {walk.domain(node.domain) for node in walk.all_nodes(model.proto)}
    used.update(["", *(function.domain for function in model.proto.functions)])
    edit = Rewriter(model)
    for domain in {walk.domain(opset.domain) for opset in model.proto.opset_import} - used:
        edit.set_opset(None, domain)
    return edit.finish()


def _computes_in_float16(model: Model) -> bool:
    """Say whether any node but a Cast reads float16. Weights that are only stored so do not count."""
    graphs = reachable(model, symbolic_facts(model))
    return any(
        graph[name].element == pb.TensorProto.FLOAT16
        for graph in graphs
        for node in graph.index.nodes
        if node.op_type != "Cast"
        for name in node.input[:1]
    )
