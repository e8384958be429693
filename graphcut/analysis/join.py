"""The parts of a split as one model again, for figures of the whole."""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.analysis.order import default_order
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.storage.manifest import Manifest


def joined(manifest: Manifest, parts: Sequence[Model]) -> Model:
    """Return all parts' nodes in one graph, in the order in which the parts run them."""
    whole = Rewriter(parts[0])
    whole.set_control_edges(edge for part in parts for edge in part.control_edges)
    graph = whole.graph
    for field in ("node", "initializer", "sparse_initializer", "input", "value_info"):
        graph.ClearField(field)
    have: set[str] = set()  # each copied node and weight is taken once
    for part in parts:
        nodes = (part.index.nodes[node] for node in default_order(part))
        graph.node.extend(node for node in nodes if have.isdisjoint(node.output))
        graph.initializer.extend(t for t in part.graph.initializer if t.name not in have)
        graph.sparse_initializer.extend(
            s for s in part.graph.sparse_initializer if s.values.name not in have
        )
        graph.input.extend(value for value in part.graph.input if value.name not in have)
        graph.value_info.extend(value for value in part.graph.value_info if value.name not in have)
        known = walk.functions(whole.proto)
        whole.proto.functions.extend(
            f for f in part.proto.functions if walk.function_key(f) not in known
        )
        have.update(part.index.ids)
    declared = {value.name: value for part in parts for value in part.graph.output}
    returned = set(manifest.outputs)
    graph.value_info.extend(value for name, value in declared.items() if name not in returned)
    graph.ClearField("output")
    graph.output.extend(declared[name] for name in manifest.outputs if name in declared)
    return whole.finish([pin for part in parts for pin in part.pins], same_values=False)
