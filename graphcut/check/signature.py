"""How the inputs and outputs of two models differ."""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.check.precision import is_castable
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of, show_type


def name_differences(what: str, expected: Sequence[str], actual: Sequence[str]) -> list[str]:
    before, after = set(expected), set(actual)
    problems = [f"the {what} '{name}' is missing" for name in expected if name not in after]
    problems += [f"the {what} '{name}' is new" for name in actual if name not in before]
    if not problems and list(expected) != list(actual):
        return [f"the {what}s are in another order: {', '.join(actual)}"]
    return problems


def differences(
    reference: Model, candidate: Model, widths: bool = True, wider: bool = False
) -> list[str]:
    """Without `widths`, a number of another width is no difference. With `wider`, neither is an
    input that takes any size where the reference's takes one."""

    def optional(model: Model) -> list[pb.ValueInfoProto]:
        required = {value.name for value in model.inputs}
        return sorted((v for v in model.feedable if v.name not in required), key=lambda v: v.name)

    problems = []
    for what, expected, actual in (
        ("input", reference.inputs, candidate.inputs),
        ("optional input", optional(reference), optional(candidate)),
        ("output", list(reference.graph.output), list(candidate.graph.output)),
    ):
        problems += name_differences(what, [v.name for v in expected], [v.name for v in actual])
        types = {value.name: value.type for value in actual}
        problems += [
            f"the {what} '{value.name}' is {show_type(types[value.name])}, and was {show_type(value.type)}"
            for value in expected
            if value.name in types
            and not _same(value.type, types[value.name], what != "output", widths, wider)
        ]
    return problems


def _same(
    one: pb.TypeProto, other: pb.TypeProto, is_input: bool, widths: bool, wider: bool
) -> bool:
    """Names of dimensions may change. An output may say more or less, but nothing else."""
    plain = show_type(one, shapes=False), show_type(other, shapes=False)
    castable = is_castable(one.tensor_type.elem_type, other.tensor_type.elem_type)
    if plain[0] != plain[1] and (widths or not castable):
        return "unknown" in plain and not is_input
    first, second = facts_of(one).dims, facts_of(other).dims
    if first is None or second is None:
        return first is second or not is_input
    if len(first) != len(second):
        return False
    needs_agreement = any if is_input else all
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if not wider or isinstance(b, int)]
    return all(a == b for a, b in pairs if needs_agreement(isinstance(d, int) for d in (a, b)))
