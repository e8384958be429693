"""Dividing each weight that is too large for one part of a split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.ir.model import Model
from graphcut.ir.stored import Stored, stored
from graphcut.passes.memory.weights.divide import Divider, Product
from graphcut.passes.pipeline import Outcome, PassContext
from graphcut.units import count

#: A piece takes at most this share of the budget, which leaves room for the results before it.
_PIECE = 0.25


@dataclass(frozen=True)
class DivideWeights:
    name: ClassVar[str] = "divide-weights"
    #: For each part.
    budget: int

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        facts, found = context.probe.sized(model), set[Stored | None]()

        def too_large(product: Product) -> bool:
            node = product.node
            values = (name for name in (*node.input, *node.output) if name in facts)
            activations = (facts[n].size or 0 for n in values if n not in product.steps[-1][1])
            if (held := sum(activations)) < self.budget < held + product.bytes:
                found.add(stored(product.weight))
                return True
            return False

        divider = Divider(context.weights)
        divided = divider.divided(model, self.budget * _PIECE, too_large)
        if found:
            context.warn(f"divided {count(len(found), 'weight')} that no part could hold whole")
        return Outcome(divided, None)
