"""Absolute errors that the CPU provider makes itself, however small its result is."""

from __future__ import annotations

import numpy as np

from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of

#: The CPU's Sigmoid adds 0.5 to an approximation, so however small a result is, it is off by up to
#: twice the rounding of 1. Neither a more exact provider nor a sum in another order may fail for that.
_SIGMOID = 4 * float(np.finfo(np.float32).eps)


def error_floors(model: Model) -> dict[str, float]:
    """Return the results of Sigmoid and the values that they are moved into, each with its error."""
    floors: dict[str, float] = {}
    for number in model.index.order:
        node = model.index.nodes[number]
        moved = node.input[moves] if (moves := op_of(node).moves) else ()
        if walk.is_op(node, "Sigmoid") or any(name in floors for name in moved):
            floors |= dict.fromkeys(node.output, _SIGMOID)
    return floors
