"""Float16 as a GPU computes it. The CPU keeps float32 between float16 ops, which hides overflow."""

from __future__ import annotations

from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter


def with_real_rounding(model: Model, facts: Facts) -> Model:
    """Return the model in which an unoptimised session stores every float16 result as float16.

    onnxruntime drops a pair of Casts, and widens a lone float16 op along with its neighbours. It
    leaves two Identity nodes in a row as they are.
    """
    edit, queue = Rewriter(model), [(model.index, facts)]
    for graph, known in queue:
        for number in graph.bodies:
            queue += model.inside(graph, number, known)
        for node in graph.nodes:
            if op_of(node).view or walk.is_op(node, "Constant"):
                continue
            for at, name in enumerate(node.output):
                if name in known and known[name].element == pb.TensorProto.FLOAT16:
                    edit.change(node).output[at] = exact = edit.fresh(f"{name}_unrounded")
                    new = edit.after(node)
                    new.add("Identity", new.add("Identity", exact), output=name)
    return edit.finish()
