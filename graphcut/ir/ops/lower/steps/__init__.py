"""Steps across the opsets that changed how an op is written, or what it means.

An opset that only added types, or attributes whose defaults keep the old meaning, needs no step.
"""

from graphcut.ir.ops.lower.steps import inputs, meanings, resize  # noqa: F401
