"""The registries of lowering rules, and the decorators that fill them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from graphcut.ir.ops.lower.site import Site, Value

MICROSOFT = "com.microsoft"

#: None stands for an output that the node does not have.
Outputs = list[Value | None]
#: Returns the node's outputs, or raises `Refusal`.
Spelling = Callable[[Site], Value | Sequence[Value | None]]
S = TypeVar("S", bound=Spelling)


class Rule(NamedTuple):
    spell: Spelling
    #: How it differs from the op, if by more than rounding. It then needs the user's tolerance.
    caveat: str = ""


#: By domain and op, in order of preference. A rule reads the op as its newest opset has it.
RULES: dict[tuple[str, str], list[Rule]] = defaultdict(list)
#: By op and the opset that changed it: from that opset to the one before, and the other way.
DOWN: dict[tuple[str, int], Spelling] = {}
UP: dict[tuple[str, int], Spelling] = {}


def rule(names: str, domain: str = "", caveat: str = "") -> Callable[[S], S]:
    def decorate(spell: S) -> S:
        for name in names.split():
            RULES[domain, name].append(Rule(spell, caveat))
        return spell

    return decorate


def step(direction: dict[tuple[str, int], Spelling], names: str, opset: int) -> Callable[[S], S]:
    def decorate(spell: S) -> S:
        direction.update({(name, opset): spell for name in names.split()})
        return spell

    return decorate
