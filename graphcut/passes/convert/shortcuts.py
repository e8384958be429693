"""New nodes that would change nothing, so that rules need no special cases for them."""

from __future__ import annotations

from graphcut.ir import walk
from graphcut.ir.builder import END
from graphcut.ir.proto import pb
from graphcut.passes.convert.schemas import FactsOf

#: With the shape of their input, these return it as it is.
_SHAPE_ONLY = "Expand Flatten Reshape Split Squeeze Tile Unsqueeze".split()


def unchanged_input(node: pb.NodeProto, facts: FactsOf) -> str | None:
    """Return the input that a node's only output equals, if there is one."""
    if len(node.output) != 1 or not node.input or node.domain:
        return None
    op, given, result = node.op_type, facts(node.input[0]), facts(node.output[0])
    same_shape = given.dims is not None and None not in given.dims and given.dims == result.dims
    contents = [facts(name).content for name in node.input]
    if op == "Concat":
        kept = [name for name in node.input if 0 not in (facts(name).dims or ())]
        whole = len(kept) == 1 and (len(node.input) == 1 or facts(kept[0]).dims == result.dims)
        return kept[0] if whole else None
    if op == "Where" and facts(node.input[0]).exact and len(set(contents[0] or ())) == 1:
        chosen = node.input[1 if any(contents[0] or ()) else 2]
        return chosen if facts(chosen).dims == result.dims is not None else None
    order = walk.attribute(node, "perm", [1, 0])
    forwards = not walk.has_input(node, 4)
    unchanged = (
        op == "Identity"
        or (op in ("Cast", "CastLike") and given.element == result.element != 0)
        or (op in _SHAPE_ONLY and same_shape)
        or (op == "Transpose" and order == sorted(order))
        or (op == "Slice" and forwards and (same_shape or contents[1:3] == [(0,), (END,)]))
        or (op == "Pad" and same_shape and set(contents[1] or [None]) == {0})
        or (op in ("Add", "Sub") and same_shape and contents[1] == (0,))
        or (op in ("Mul", "Div") and same_shape and contents[1] == (1,))
    )
    return node.input[0] if unchanged else None
