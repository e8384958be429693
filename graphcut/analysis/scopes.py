"""Which module each node came from, and the patterns that select nodes by it."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from graphcut.errors import InputError, nearest
from graphcut.ir import walk
from graphcut.ir.proto import pb

#: A node's modules from the outside in, such as ("encoder", "layer.0", "attention").
Scope = tuple[str, ...]

#: The most alternatives that one pattern may stand for; nested braces multiply.
MAX_EXPANSION = 10_000
#: A hint lists this many top scopes, and compares a misspelling with this many, to stay quick.
_HINTED, _COMPARED = 6, 20_000
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_PLACEHOLDER = re.compile(r"_empty_nn_module_stack\w*")
#: Quantisers name these after the tensor, whose module need not be that of the op they serve.
_AFTER_TENSOR = re.compile(r".+[^/]_(Quantize|Dequantize)Linear(_\d+|/duplicated\w*)?")
_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{},]*(?:,[^{},]*)+))\}")
_INDEX = re.compile(r"\[(\d+)\]")


def spelt_scope(node: pb.NodeProto) -> Scope:
    """Return the scope as the exporter spelt it."""
    if node.metadata_props and (listed := walk.metadata(node).get(_NAME_SCOPES)):
        levels = [single or double for single, double in _QUOTED.findall(listed)]
    elif _AFTER_TENSOR.fullmatch(name := node.name) and "uantizeLinear" in node.op_type:
        return ()
    else:
        levels = name.split("/") if "/" in name else re.split(r"\.(?!\d+(?:\.|$))", name)
    return tuple(level for level in levels[:-1] if level and not _PLACEHOLDER.fullmatch(level))


def _tidy(spelt: Scope) -> Scope:
    """Drop what a level repeats of the one before: `layer1/layer1.0` is `layer1`, `0`."""
    return tuple(
        level.removeprefix(f"{outer}.") for outer, level in itertools.pairwise(("", *spelt))
    )


def components(text: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[/.]", _INDEX.sub(r".\1", text)) if part)


def expand(pattern: str) -> list[str]:
    """Return the patterns that `{0..2}` and `{a,b}` stand for."""
    choices: list[Sequence[object]] = []
    at, number = 0, 1
    for match in _BRACES.finditer(pattern):
        first, last, listed = match.groups()
        low, high = sorted((int(first or 0), int(last or 0)))
        choices += [
            [pattern[at : match.start()]],
            listed.split(",") if listed else range(low, high + 1),
        ]
        at, number = match.end(), number * len(choices[-1])
        if number > MAX_EXPANSION:
            raise InputError(f"the pattern {pattern} expands past the limit of {MAX_EXPANSION:,}")
    return ["".join(map(str, parts)) + pattern[at:] for parts in itertools.product(*choices)]


def outline(scopes: Iterable[Scope], rows: int) -> dict[Scope, Scope]:
    """Give each scope its row in a table of about `rows` modules.

    The largest modules are opened first, and numbered ones such as layers all together or not
    at all. One that holds most of the model is opened whatever the number of rows.
    """
    weight = Counter(scopes)
    row: dict[Scope, Scope] = dict.fromkeys(weight, ())
    while True:
        families = Counter[str]()
        for scope, key in row.items():
            if key != scope:
                families[_family(key)] += weight[scope]
        if not families:
            return row
        ((family, size),) = families.most_common(1)
        opened = {s: s[: len(key) + 1] if _family(key) == family else key for s, key in row.items()}
        lone = len({key for key in row.values() if _family(key) == family}) == 1
        if len(set(opened.values())) > rows and not (lone and 2 * size > weight.total()):
            return row
        row = opened


def _family(scope: Scope) -> str:
    return re.sub(r"\d+", "0", "/".join(scope))


class Scopes:
    """The scopes of a graph's nodes."""

    def __init__(self, nodes: Sequence[pb.NodeProto]) -> None:
        self._nodes = nodes
        self._by_spelling: dict[Scope, list[int]] = defaultdict(list)
        for number, node in enumerate(nodes):
            self._by_spelling[spelt_scope(node)].append(number)
        self.of: list[Scope] = [()] * len(nodes)
        for spelt, members in self._by_spelling.items():
            scope = _tidy(spelt)
            for number in members:
                self.of[number] = scope

    @cached_property
    def _by_component(self) -> dict[str, list[tuple[tuple[str, ...], int, list[int]]]]:
        """Where each component occurs: (all components of the scope, its place, the nodes)."""
        found = defaultdict(list)
        for spelt, members in self._by_spelling.items():
            for parts in dict.fromkeys(components(".".join(s)) for s in (spelt, _tidy(spelt))):
                for place, part in enumerate(parts):
                    found[part].append((parts, place, members))
        return dict(found)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """The components that another letter case can stand for, as they have only one."""
        folded = Counter(part.casefold() for part in self._by_component)
        return {p.casefold(): p for p in self._by_component if folded[p.casefold()] == 1}

    def select(self, pattern: str) -> set[int]:
        """Return the nodes that a pattern matches."""
        kind, _, rest = pattern.partition(":")
        if kind.lower() == "op" and rest:
            ops = {op.strip().casefold() for op in expand(rest)}
            return {i for i, node in enumerate(self._nodes) if node.op_type.casefold() in ops}
        if kind.lower() == "re" and rest:
            try:
                search = re.compile(rest).search
            except (re.error, RecursionError, OverflowError) as error:
                raise InputError(
                    f"the pattern {pattern} is no regular expression: {error}"
                ) from None
            return {i for i, node in enumerate(self._nodes) if search(node.name)}
        if pattern == "*":
            return set(range(len(self._nodes)))
        return {node for text in expand(pattern) for node in self._in_scope(components(text))}

    def _in_scope(self, wanted: tuple[str, ...]) -> Iterable[int]:
        known = self._by_component
        wanted = tuple(
            part if part in known else self._spellings.get(part.casefold(), part) for part in wanted
        )
        literal = [
            (len(known.get(part, ())), at) for at, part in enumerate(wanted) if "*" not in part
        ]
        anchor = min(literal)[1] if literal else 0
        globs = [part.replace("[", "[[]").replace("?", "[?]") for part in wanted]
        places = known.get(wanted[anchor], []) if literal else itertools.chain(*known.values())
        for parts, place, members in places if wanted else ():
            there = parts[place - anchor :][: len(wanted)] if place >= anchor else ()
            if len(there) == len(wanted) and all(
                part == want or ("*" in want and fnmatchcase(part, glob))
                for part, want, glob in zip(there, wanted, globs, strict=True)
            ):
                yield from members

    def hint(self, pattern: str) -> str:
        """Return a second line for the message about a pattern that matches nothing."""
        if pattern.lower().startswith("op:"):
            return nearest(pattern[3:], (node.op_type for node in self._nodes), "nearest ops")
        names = dict.fromkeys(
            ".".join(scope[:depth])
            for scope in dict.fromkeys(self.of)
            for depth in range(1, len(scope) + 1)
        )
        if not names:
            return "\nthe model's nodes have no scopes; select them with op:TYPE or re:NAME"
        wanted = ".".join(components(expand(pattern)[0]))
        tops = ", ".join(itertools.islice((name for name in names if "." not in name), _HINTED))
        return (
            nearest(wanted, itertools.islice(names, _COMPARED), "nearest scopes")
            or f"\ntop scopes: {tops}"
        )

    def modules(self, depth: int, counted: Sequence[bool]) -> list[str | None]:
        """Return each node's module, `depth` levels below the `counted` nodes' common scope."""
        scopes = {scope for scope, counts in zip(self.of, counted, strict=True) if counts}
        deepest = max(map(len, scopes), default=0)
        parting = (
            n for n in range(1, deepest + 1) if len({s[:n] for s in scopes if len(s) >= n}) > 1
        )
        first = next(parting, None)
        if first is None:
            return [None] * len(self.of)
        level = first + depth - 1
        outer = {scope[:n] for scope in scopes for n in range(min(len(scope), level))}
        return [
            None if s[:level] in outer or len(s) < first else ".".join(s[:level]) for s in self.of
        ]
