"""Which slices of its inputs a slice of an op's output needs. Importing a file enters its rules."""

from __future__ import annotations

from graphcut.ir.ops.tiles import attention, batches, movers, standard, windows
from graphcut.ir.ops.tiles.rule import RULES

__all__ = ["RULES", "attention", "batches", "movers", "standard", "windows"]
