"""Making node names unique, as onnxruntime loads no graph in which two nodes share one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter


def with_unique_node_names(model: Model, keep: Collection[str]) -> tuple[Model, list[str]]:
    """Number each repeat of a name within a graph, unless it is in `keep`. Return the new names too."""
    edit, renamed = Rewriter(model), []
    for graph in model.index.graphs():
        uses = Counter[str]()
        for node in graph.nodes:
            # onnxruntime makes a weight of a Constant before it looks at names.
            if (name := node.name) and not walk.is_op(node, "Constant"):
                uses[name] = count = uses.get(name, 0) + 1
                if count > 1 and name not in keep:
                    renamed.append(edit.fresh(f"{walk.text(name)}_{count}"))
                    edit.rename_node(node, renamed[-1])
    return edit.finish(), renamed
