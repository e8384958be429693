"""Rules by op, and the groups of ops that shape rules and tiling rules both name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from graphcut.ir.walk import ONNX_DOMAINS

Rule = TypeVar("Rule")

CONTRIB = ("com.microsoft",)
ML = ("ai.onnx.ml",)
BROADCASTING = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual
    Less LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"""
REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""


class Registry(dict[tuple[str, str], Rule]):
    """Rules by domain and op."""

    def enter(self, names: str, domains: tuple[str, ...] = ONNX_DOMAINS) -> Callable[[Rule], Rule]:
        """Return a decorator that makes a function the rule of the ops `names`."""

        def decorate(function: Rule) -> Rule:
            self.update({(domain, name): function for domain in domains for name in names.split()})
            return function

        return decorate
