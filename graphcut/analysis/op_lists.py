"""Lists of ops, as typed on the command line or saved in a file."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphcut.errors import InputError, nearest
from graphcut.ir import walk
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.selection import matching
from graphcut.ir.values import ELEMENT_TYPES
from graphcut.storage.textfile import read_text

OpSpec = str | os.PathLike[str] | Sequence[str]

_ENTRY = re.compile(
    rf"(?:(?P<domain>[\w.-]+?)(?:::|:|\.))??(?P<op>[\w*?]+)(?:[ :(\[]+(?P<type>{'|'.join(ELEMENT_TYPES)})[)\]]?)?",
    re.IGNORECASE,
)
#: No entry is longer. The limit bounds the time of the regular expression, and a message's length.
_LONGEST = 200


@dataclass(frozen=True)
class OpEntry:
    text: str
    #: In lower case. It may hold `*` and `?`.
    op: str
    #: None stands for any domain, and 0 for any element type.
    domain: str | None
    element: int

    def names(self, node: pb.NodeProto) -> bool:
        """Say whether the entry is about this node's op, whatever its types."""
        domain = walk.domain(node.domain).casefold() or "ai.onnx"
        return fnmatch.fnmatchcase(node.op_type.casefold(), self.op) and self.domain in (
            None,
            domain,
        )


@dataclass(frozen=True)
class OpList:
    entries: list[OpEntry]
    #: Whether they are the ops that a target has, or those that it lacks.
    supported: bool
    _by_op: dict[tuple[str, str], list[OpEntry]] = field(default_factory=dict)

    def about(self, node: pb.NodeProto) -> list[OpEntry]:
        if (key := (node.domain, node.op_type)) not in self._by_op:
            self._by_op[key] = [entry for entry in self.entries if entry.names(node)]
        return self._by_op[key]

    def refusal(self, node: pb.NodeProto, types: Collection[int], is_call: bool) -> str:
        """Say why the target cannot run a node, or return "".

        `types` are those of its first input and its outputs. With none, the answer is the safe one.
        """
        for entry in self.about(node):
            if not entry.element or entry.element in types or not (types or self.supported):
                return "" if self.supported else f"{entry.text} is unsupported"
        is_free = is_call or op_of(node).constant  # a call is only its nodes
        if not self.supported or is_free:
            return ""
        return f"{node.op_type} is not in the supported list"

    def absent(self, proto: pb.ModelProto) -> list[str]:
        """Return the entries that name no node of a model."""
        present = {entry for node in walk.all_nodes(proto) for entry in self.about(node)}
        return list(dict.fromkeys(entry.text for entry in self.entries if entry not in present))


def _items(spec: OpSpec) -> Iterator[tuple[str, str]]:
    """Yield each entry, and where it stands."""
    if not isinstance(spec, str | os.PathLike):
        for listed in spec:
            yield from _items(listed)
        return
    text = os.fspath(spec)
    is_file = (
        isinstance(spec, os.PathLike)
        or os.path.isfile(text)
        or re.search(r"/|\.(txt|csv|tsv)$", text.lower())
    )
    for number, line in enumerate((read_text(Path(text)) if is_file else text).splitlines(), 1):
        for item in re.split(r"[,;|\t]", line.partition("#")[0]):
            item = " ".join(item.split()).strip("\"' ")
            whole = len(item) <= _LONGEST and _ENTRY.fullmatch(item)
            for word in [item] if whole else item.split():
                yield word[:_LONGEST], f"{text}, line {number}: " if is_file else ""


def read_ops(
    spec: OpSpec, proto: pb.ModelProto, runtime_ops: Callable[[], Collection[str]]
) -> list[OpEntry]:
    """Return the entries. An op that neither ONNX, the model nor the runtime has is an error."""
    from onnx import defs

    known = {schema.name.casefold(): schema.name for schema in defs.get_all_schemas()}
    domains = {"ai.onnx", "ai.onnx.ml"}
    for node in walk.all_nodes(proto):
        known[node.op_type.casefold()] = node.op_type
        domains.add(node.domain.casefold())
    entries = []
    for item, where in _items(spec):
        match = _ENTRY.fullmatch(item)
        if not match:
            raise InputError(
                f"{where}cannot read the op '{item}'\nwrite Erf, com.microsoft.Gelu or Add:int64"
            )
        op, domain = match["op"].casefold(), match["domain"] and match["domain"].casefold()
        if domain in known and domain not in domains:
            raise InputError(f"{where}unknown element type in '{item}'{nearest(op, ELEMENT_TYPES)}")
        if not matching(op, known) and domain in (None, *domains):
            known |= {name.casefold(): name for name in runtime_ops()}
            if not matching(op, known):
                raise InputError(f"{where}unknown op '{item}'{nearest(op, known.values())}")
        element = ELEMENT_TYPES.get((match["type"] or "").lower(), 0)
        entries.append(OpEntry(item, op, domain, element))
    if not entries:
        raise InputError("the list of ops is empty")
    return entries
