"""Bringing the models that are joined to one version of each opset."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.passes.convert.opset import at_opset
from graphcut.passes.merge.agreement import used_opsets
from graphcut.passes.merge.links import NamedModel
from graphcut.passes.pipeline import PassContext


def at_one_opset(members: Sequence[NamedModel], contexts: Sequence[PassContext]) -> list[Model]:
    """Return the models at the highest of their opsets that all of them can be converted to."""
    highest = used_opsets(member.model for member in members)
    members = [m._replace(model=_other_domains_raised(m, highest)) for m in members]
    own = [used_opsets([member.model]).get("") for member in members]
    refusals = []
    for opset in sorted(set(filter(None, own)), reverse=True):
        models = []
        try:
            for member, version, context in zip(members, own, contexts, strict=True):
                is_there = version in (None, opset)
                models.append(member.model if is_there else at_opset(member.model, opset, context))
            return models
        except InputError as error:
            label = members[len(models)].label
            refusals.append(f"the models' opsets differ, and {label} cannot reach {opset}\n{error}")
    if refusals:
        raise InputError(refusals[0])
    return [member.model for member in members]


def _other_domains_raised(member: NamedModel, highest: dict[str, int]) -> Model:
    """No converter knows the other domains, so their ops must mean the same in both versions."""
    model, edit = member.model, Rewriter(member.model)
    functions = walk.functions(model.proto)
    for domain, version in used_opsets([model]).items():
        if not domain or version == highest[domain]:
            continue
        for node in walk.all_nodes(model.proto):
            is_op = node.domain == domain and walk.callee(node) not in functions
            if is_op and not _is_unchanged(node.op_type, domain, version, highest[domain]):
                raise InputError(
                    f"{member.label} has {node.op_type} of opset {version} of {domain}, and another "
                    f"model has opset {highest[domain]}\nexport them with one version of {domain}"
                )
        edit.set_opset(highest[domain], domain)
    return edit.finish()


def _is_unchanged(op_type: str, domain: str, old: int, new: int) -> bool:
    from onnx import defs

    with suppress(defs.SchemaError):
        return defs.get_schema(op_type, new, domain).since_version <= old
    return False
