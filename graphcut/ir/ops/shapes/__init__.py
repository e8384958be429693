"""How the shapes of an op's outputs follow from its inputs, where onnx's inference falls short.

A rule states only what holds whenever the op runs in onnxruntime. See docs/shapes.md.
"""

from graphcut.ir.ops.shapes import contrib, ml, standard, windows
from graphcut.ir.ops.shapes.rule import RULES

__all__ = ["RULES", "contrib", "ml", "standard", "windows"]
