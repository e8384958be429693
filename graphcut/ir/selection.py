"""Tensors as users list them: exact names, lists with commas, and patterns such as `present.*`."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator, Sequence

from graphcut.errors import NoMatchError
from graphcut.ir import walk
from graphcut.ir.index import Index

Listed = str | Sequence[str]


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that match `*` and `?`. Brackets stand for themselves, as names hold them."""
    pattern = pattern.replace("[", "[[]")
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def split_names(text: str, known: Collection[str]) -> Iterator[str]:
    """Split at commas, except those inside a known name."""
    pieces, start = text.split(","), 0
    most = max((name.count(",") for name in known), default=0) + 1 if len(pieces) > 1 else 1
    while start < len(pieces):
        spans = range(min(most, len(pieces) - start), 0, -1)
        joined = ((",".join(pieces[start : start + span]), span) for span in spans)
        found = ((n, span) for raw, span in joined for n in (raw, raw.strip()) if n in known)
        name, span = next(found, (pieces[start].strip(), 1))
        start += span
        if name:
            yield name


def select_tensors(index: Index, listed: Listed, preferred: Collection[str]) -> list[str]:
    """Return the tensors in `listed`. A pattern looks in `preferred` first, then at all but weights."""
    names: list[str] = []
    for text in [listed] if isinstance(listed, str) else listed:
        for item in split_names(text, index.ids):
            if item in index.ids or not {"*", "?"}.intersection(item):
                names.append(index.names[index.value(item)])
                continue
            weights = set(walk.weight_names(index.owner))
            found = matching(item, preferred) or matching(item, index.names)
            if not (found := [name for name in found if name in preferred or name not in weights]):
                raise NoMatchError(f"no tensor matches '{item}'", tensor=item)
            names += found
    return list(dict.fromkeys(names))
