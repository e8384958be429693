"""Rules that spell an op with other ops, or as another opset has it. See docs/converting.md.

They need numpy, so only `convert` imports them.
"""

from graphcut.ir.ops.lower import (  # noqa: F401
    activations,
    attention,
    elementwise,
    fused,
    indexing,
    movers,
    normalisations,
    products,
    quantised,
    resize,
    signals,
    steps,
)
from graphcut.ir.ops.lower.rule import DOWN, RULES, UP

__all__ = ["DOWN", "RULES", "UP"]
