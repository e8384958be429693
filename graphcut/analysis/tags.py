"""Which tag each node has, from the user's patterns or from what the model says of itself."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphcut.analysis.scopes import Scopes, components
from graphcut.errors import InputError, NoMatchError, some
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.storage.textfile import read_json, read_toml

#: True for the model's own tags, a tags file, names of tags or scopes, or patterns by name.
TagSpec = bool | str | os.PathLike[str] | Sequence[str] | Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class Tags:
    names: list[str]
    #: Each node's tag, as a position in `names`, or -1.
    of: list[int]
    #: Where the tags came from, in words.
    source: str
    warnings: list[str] = field(default_factory=list)


def is_tags_file(spec: str | os.PathLike[str]) -> bool:
    return (
        not isinstance(spec, str)
        or spec.lower().endswith((".json", ".toml"))
        or os.path.isfile(spec)
    )


def read_tags_file(path: Path) -> dict[str, list[str]]:
    content = read_toml(path) if path.suffix.lower() == ".toml" else read_json(path)
    try:
        return _patterns(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _patterns(content: object) -> dict[str, list[str]]:
    example = '\nmap each name to a pattern or a list of them, as in {"embed": "embeddings"}'
    if not isinstance(content, Mapping) or not content:
        raise InputError(f"no tags are given{example}")
    tags: dict[str, list[str]] = {}
    for name, given in content.items():
        listed = [given] if isinstance(given, str) else given
        if isinstance(given, Mapping):
            raise InputError(f"tag '{name}' holds a table; quote a name that has a dot{example}")
        if not isinstance(listed, Sequence) or not all(isinstance(item, str) for item in listed):
            raise InputError(f"tag '{name}' is neither a pattern nor a list of patterns{example}")
        patterns = [pattern.strip() for pattern in listed if pattern.strip()]
        if not patterns or not name.strip():
            raise InputError(f"tag '{name}' has no {'name' if patterns else 'pattern'}")
        tags.setdefault(name.strip(), []).extend(patterns)
    return tags


def split_list(text: str) -> list[str]:
    """Split at commas that are not inside braces."""
    return [item.strip() for item in re.split(r",(?![^{}]*\})", text) if item.strip()]


def resolve_tags(model: Model, spec: TagSpec, depth: int | None, constant: Sequence[bool]) -> Tags:
    nodes = model.index.nodes
    if isinstance(spec, bool):
        return _own_tags(model, depth, constant)
    if depth is not None:
        raise InputError("--depth goes with a bare --tags only")
    if isinstance(spec, str | os.PathLike) and is_tags_file(spec):
        return _match(Scopes(nodes), read_tags_file(Path(spec)), Path(spec).name, {})
    if isinstance(spec, Mapping):
        return _match(Scopes(nodes), _patterns(spec), "patterns", {})
    marked: dict[str, set[int]] = {}
    for node, tag in enumerate(_marks(model)[1]):
        if tag is not None:
            marked.setdefault(tag, set()).add(node)
    tags: dict[str, list[str]] = {}
    for item in [os.fspath(spec)] if isinstance(spec, str | os.PathLike) else spec:
        if item in marked or ("," in item and any(item in n.name for n in nodes)):
            found = {item: [item]}
        elif item.lower().endswith((".json", ".toml")):
            found = read_tags_file(Path(item))
        elif item.startswith("re:") and not isinstance(spec, str):  # its commas are the regex's
            found = {item: [item]}
        else:
            found = {name: [name] for name in split_list(item)}
        for name, patterns in found.items():
            tags[name] = list(dict.fromkeys([*tags.get(name, ()), *patterns]))
    return _match(Scopes(nodes), _patterns(tags), "names", marked)


def _match(
    scopes: Scopes, tags: dict[str, list[str]], source: str, marked: dict[str, set[int]]
) -> Tags:
    """The most specific pattern wins: the one that matches the fewest nodes, then the longest."""
    matches, warnings = [], []
    for tag, (name, patterns) in enumerate(tags.items()):
        for pattern in patterns:
            nodes = marked.get(pattern) or scopes.select(pattern)
            if not nodes:
                hint = f"\nthe model's tags: {some(marked)}" if marked else scopes.hint(pattern)
                raise NoMatchError(f"tag '{name}' matches no node: {pattern}{hint}", pattern)
            matches.append((len(nodes), -len(components(pattern)), tag, nodes))
    of = [-1] * len(scopes.of)
    for _, _, tag, nodes in sorted(matches, key=lambda match: match[:3], reverse=True):
        for node in nodes:
            of[node] = tag
    used = set(of)
    if lost := [f"'{name}'" for tag, name in enumerate(tags) if tag not in used]:
        warnings.append(f"no part for {some(lost)}: other tags match all of its nodes")
    return Tags(list(tags), of, source, warnings)


def _own_tags(model: Model, depth: int | None, constant: Sequence[bool]) -> Tags:
    if depth is not None and depth < 1:
        raise InputError("--depth is 1 or more")
    source, marks = _marks(model)
    warnings = [f"--depth is ignored: the tags come from {source}"] if source and depth else []
    if not source:
        source = "module scopes"
        scopes = Scopes(model.index.nodes)
        marks = scopes.modules(depth or 1, [not fixed for fixed in constant])
        if not any(marks):
            marks = scopes.modules(depth or 1, [True] * len(constant))
    names = list(dict.fromkeys(mark for mark in marks if mark is not None))
    if not names:
        raise InputError(
            "the model has no tags, and its nodes are not in several module scopes\n"
            "select nodes with --tag NAME=op:TYPE or NAME=re:REGEX, or cut with --parts N"
        )
    if all(name.isdecimal() for name in names):
        names.sort(key=lambda name: (len(name), name))
    number = {name: position for position, name in enumerate(names)}
    return Tags(names, [-1 if mark is None else number[mark] for mark in marks], source, warnings)


def _marks(model: Model) -> tuple[str, list[str | None]]:
    """Return the first source of tags that the model carries, and each node's tag from it."""
    nodes = model.index.nodes
    notes = [walk.metadata(node) if node.metadata_props else {} for node in nodes]
    for key in ("graphcut.tag", "layer_ann"):
        if any(marks := [note.get(key) or None for note in notes]):
            return key, marks
    assignments = walk.metadata(model.proto).get("split_assignments")
    if assignments and any(marks := _olive(assignments, nodes)):
        return "split_assignments", marks
    marks = [
        note.get("pipeline_stage") or _pipeline_stage(n)
        for note, n in zip(notes, nodes, strict=True)
    ]
    return "pipeline_stage" if any(marks) else "", marks


def _pipeline_stage(node: pb.NodeProto) -> str | None:
    stages = (c.pipeline_stage for c in node.device_configurations if c.HasField("pipeline_stage"))
    return next(map(str, stages), None)


def _olive(assignments: str, nodes: Sequence[pb.NodeProto]) -> list[str | None]:
    """Olive writes `module=0;other.module=1`, and a module is a prefix of its nodes' names."""
    pairs = (item.rpartition("=") for item in assignments.split(";") if "=" in item)
    splits = {components(module): split.strip() for module, _, split in pairs}
    marks = []
    for node, scope in zip(nodes, Scopes(nodes).of, strict=True):
        paths = components(node.name), components(".".join(scope))
        prefixes = (path[:length] for path in paths for length in range(len(path), 0, -1))
        marks.append(next((splits[prefix] for prefix in prefixes if prefix in splits), None))
    return marks
