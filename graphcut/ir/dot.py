"""A graph as Graphviz text."""

from __future__ import annotations

from graphcut.ir.index import Index


def _quoted(*lines: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    clean = ("".join(escapes.get(c, c) if c.isprintable() else " " for c in line) for line in lines)
    return '"' + "\\n".join(clean) + '"'


def to_dot(index: Index) -> str:
    """Return the nodes and their edges; control edges are dashed."""
    dag = index.dag
    lines = ["digraph model {", "  node [shape=box];"]
    for number, node in enumerate(index.nodes):
        lines.append(f"  n{number} [label={_quoted(node.op_type, node.name)}];")
        lines += [
            f"  n{dag.producer[value]} -> n{number} [label={_quoted(index.names[value])}];"
            for value in dag.reads[number]
            if dag.producer[value] >= 0
        ]
    lines += [f"  n{before} -> n{after} [style=dashed];" for before, after in dag.control]
    return "\n".join([*lines, "}", ""])
