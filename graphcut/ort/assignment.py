"""Which nodes of a session its provider took, and which it left to the CPU."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphcut.ort.devices import HOST

#: The nodes that graphcut adds: pins, counters of branches, and casts for types that numpy lacks.
_OURS = re.compile(r"graphcut\.(pin|branch_counts|wide|narrow)\b")
_PREFERRED = re.compile(r"Force fallback to CPU execution for node:? (.*?) because")
_HEADING = re.compile(r"(All nodes|Node\(s\)) placed on \[(\w+)\]")
_NODE = re.compile(r"  (\S+) \((.*)\)")


@dataclass(frozen=True)
class Assignment:
    """Nodes as pairs of name and op, with those in bodies and those of inlined functions."""

    #: Before onnxruntime 1.24, this has what the provider compiled and not the nodes in it.
    taken: list[tuple[str, str]] = field(default_factory=list)
    left: list[tuple[str, str]] = field(default_factory=list)
    #: The names of those in `left` that the provider could run, if the log was read.
    preferred: list[str] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        """The nodes left on the CPU, as a report names them."""
        return [name or f"an unnamed {op}" for name, op in self.left]

    def add(self, other: Assignment) -> None:
        """Add the nodes of another session of the same model. One with a name counts once."""
        for own, new in ((self.taken, other.taken), (self.left, other.left)):
            seen = {node for node in own if node[0]}
            own += [node for node in new if node not in seen]


def read_assignment(session: Any, log: Sequence[str]) -> Assignment:
    """`log` is that of the session's loading, which is all that onnxruntime 1.23 tells."""
    nodes = _recorded(session) if is_recorded(session) else _logged(log)
    found = Assignment(preferred=[m[1] for line in log if (m := _PREFERRED.search(line))])
    for provider, name, op in nodes:
        if not _OURS.search(name) and not op.startswith("Memcpy"):
            (found.left if provider == HOST else found.taken).append((name, op))
    return found


def is_recorded(session: Any) -> bool:
    return hasattr(session, "get_provider_graph_assignment_info")


def _recorded(session: Any) -> Iterator[tuple[str, str, str]]:
    for subgraph in session.get_provider_graph_assignment_info():
        for node in subgraph.get_nodes():
            try:
                name = node.name
            except UnicodeDecodeError as error:
                name = error.object.decode(errors="backslashreplace")
            yield subgraph.ep_name, name, node.op_type


def _logged(log: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    provider = None
    for line in log:
        if heading := _HEADING.search(line):
            provider = heading[2]
            if heading[1] == "All nodes":  # they are not listed
                yield provider, "all nodes", ""
        elif provider and (node := _NODE.fullmatch(line)):
            yield provider, node[2], node[1]
