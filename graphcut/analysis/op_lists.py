"""Lists of ops, as typed on the command line or saved in a file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphcut.errors import InputError, nearest
from graphcut.ir import walk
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
    op: str
    #: None stands for any domain, and 0 for any element type.
    domain: str | None
    element: int

    def names(self, node: pb.NodeProto) -> bool:
        """Say whether the entry is about this node's op, whatever its types."""
        domain = walk.domain(node.domain).casefold() or "ai.onnx"
        return self.op == node.op_type.casefold() and self.domain in (None, domain)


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
    domains, used = {"ai.onnx", "ai.onnx.ml"}, set()
    for node in walk.all_nodes(proto):
        known[node.op_type.casefold()] = node.op_type
        used.add(node.op_type.casefold())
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
        entries += [
            OpEntry(item, name, domain, element) for name in matching(op, sorted(used)) or [op]
        ]
    if not entries:
        raise InputError("the list of ops is empty")
    return entries
