"""Making one node legal for a target: a depth-first search through steps and rules.

Each node that a rule adds is made legal as it comes, so the rule sees its shape. If that fails,
the rule's nodes are taken back and the next rule is tried.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from graphcut.ir import walk
from graphcut.ir.arrays import to_array
from graphcut.ir.builder import opset_of
from graphcut.ir.index import Index
from graphcut.ir.ops import op_of
from graphcut.ir.ops.lower import DOWN, RULES, UP
from graphcut.ir.ops.lower.rule import Rule
from graphcut.ir.ops.lower.site import RULE_OPSET, Refusal, Site, T, Value, require
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.passes.convert import schemas
from graphcut.passes.convert.constants import LARGEST, SMALL
from graphcut.passes.convert.retype import narrowed, widened
from graphcut.passes.convert.shortcuts import unchanged_input
from graphcut.passes.convert.values import TEMPORARY, GraphValues

#: What rules raise on a node whose shapes or attributes make no sense.
_NONSENSE = (ArithmeticError, IndexError, TypeError, ValueError)

Node = pb.NodeProto
#: Says why a node is not wanted, from the types of its first input and its outputs; else "".
Unwanted = Callable[[Node, Collection[int]], str]


@dataclass(frozen=True)
class Target:
    """Either another opset, or the model's own without some ops."""

    opset: int
    unwanted: Unwanted | None = None
    #: Whether rules that differ from their op by more than rounding may be used.
    approximate: bool = False
    #: Whether narrowing may add casts that are unwanted. Those between narrowed nodes cancel.
    free_casts: bool = False
    #: Ops that no opset has, and that stay all the same.
    kept: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Spelt:
    """What stands for one node."""

    nodes: list[Node]
    #: For each of its outputs: a new value, a new constant, a value of the graph, or "".
    results: list[str]
    #: Approximations and changes of type that were used.
    notes: list[str]


class Legaliser(GraphValues):
    """For one graph, body or function. It is the `Emitter` of the rules."""

    def __init__(
        self,
        graph: Index,
        opset: int,
        known: Mapping[str, ValueFacts],
        fed: set[str],
        outer: GraphValues | None,
    ) -> None:
        super().__init__(graph, opset, known, fed, outer)
        #: The int32 value that each int64 one was cast from.
        self.narrow: dict[str, str] = {}
        self._target, self._nodes, self._notes = Target(opset), list[Node](), list[str]()
        #: The ops whose rules are under way. Entering one again would go round in circles.
        self._active: list[str] = []
        #: The value that each new reshaped one holds the elements of.
        self._bases: dict[str, str] = {}

    def why_unwanted(self, node: Node, target: Target) -> str:
        return target.unwanted(node, self._types(node)) if target.unwanted else ""

    def _types(self, node: Node) -> set[int]:
        return {self.facts(name).element for name in (*node.input[:1], *node.output)} - {0}

    def spell(self, node: Node, target: Target, needed: Collection[str]) -> Spelt:
        """Return legal nodes for one of the graph's, or raise `Refusal`."""
        self._target, self._nodes, self._notes, self._active = target, [], [], []
        self._bases.clear()
        if target.unwanted:
            _ = self.ranges
        if node.domain != walk.domain(node.domain):
            node = walk.copied(node)
            node.domain = ""
        written = self.opset
        if not node.domain and not schemas.schema_at(node.op_type, written):
            # onnxruntime writes LayerNormalization into opsets that lack it.
            written = min(schemas.history().get(node.op_type, [written]))
        results = self._legal(node, written, needed)
        return Spelt(self._nodes, results, list(dict.fromkeys(self._notes)))

    def copy_of(self, name: str, target: Target) -> Spelt:
        """Return a node that gives a value a second name, as a graph's output may need."""
        self._target, self._nodes = target, []
        ways = [
            Node(op_type=op, input=[name]) for op in ("Identity", "Cast", "Sum", "Max", "Concat")
        ]
        ways[1].attribute.add(name="to", type=pb.AttributeProto.INT, i=self.facts(name).element)
        ways[4].attribute.add(name="axis", type=pb.AttributeProto.INT, i=0)
        for node in ways if self.facts(name).dims else ways[:-1]:
            node.output.append(self.temporary())
            self.new_facts[node.output[0]] = self.facts(name)
            if not self.why_unwanted(node, target):
                try:
                    return Spelt(self._nodes, self._moved(node, RULE_OPSET), [])
                except Refusal:
                    continue
        raise Refusal("its result is an output, and no wanted op can copy a value")

    # What rules call

    def note(self, text: str) -> None:
        self._notes.append(text)

    def emit(self, node: Node, opset: int) -> list[str]:
        if node.op_type == "Cast" and node.input[0] in self.narrow:
            node.input[0] = self.narrow[node.input[0]]
        self._infer(node, opset)
        if same := unchanged_input(node, self.facts):
            return [same]
        if op_of(node).view:
            base = self._bases[node.output[0]] = self._bases.get(node.input[0], node.input[0])
            if self.facts(base).dims == self.facts(node.output[0]).dims is not None:
                return [base]
        if folded := self._folded(node, opset, SMALL, grows=False):
            return folded
        try:
            if node.op_type == "Cast" and self._target.free_casts and "int64" in self._active:
                return self._moved(node, opset)
            return self._legal(node, opset, node.output)
        except Refusal as refusal:
            cause = str(refusal).partition("; ")[0]
            raise Refusal(f"it could be spelt with {node.op_type}, but {cause}") from None

    # The search

    def _legal(self, node: Node, opset: int, needed: Collection[str]) -> list[str]:
        unwanted = self.why_unwanted(node, self._target)
        reasons = [unwanted] if unwanted else []
        ways = self._other_ways(node, opset, needed)
        if not unwanted:
            ways = itertools.chain([("", partial(self._moved, node, opset))], ways)
        for key, way in ways:
            if key and key in self._active:
                continue
            nodes, notes = len(self._nodes), len(self._notes)
            self._active.append(key)
            try:
                return self._described(node, way())
            except Refusal as refusal:
                reasons.append(str(refusal))
            except _NONSENSE:
                reasons.append("its shapes or attributes do not go together")
            finally:
                self._active.pop()
            del self._nodes[nodes:], self._notes[notes:]
        raise Refusal("; ".join(list(dict.fromkeys(filter(None, reasons)))[:2]))

    def _other_ways(
        self, node: Node, opset: int, needed: Collection[str]
    ) -> Iterator[tuple[str, Callable[[], list[str]]]]:
        """Yield each way to avoid the node, with the key under which it is active."""
        if walk.bodies(node.attribute):
            return

        def fold(limit: int, grows: bool) -> list[str]:
            folded = self._folded(node, opset, limit, grows)
            require(folded, "")
            return folded

        def retype(change: Callable[..., Sequence[Value | None]], *more: object) -> list[str]:
            site = Site(node, self, partial(self._again, opset=opset))
            return _names(change(site, schemas.schema_at(node.op_type, opset), *more))

        yield "", partial(fold, SMALL, False)
        if self._is_wanted_in_int32(node):
            yield "int64", partial(retype, narrowed, self.ranges)
        unneeded = [at for at, name in enumerate(node.output) if name not in needed]
        rules = partial(self._by_rules, unneeded=unneeded)
        yield f"{node.domain}.{node.op_type}", partial(self._raised, node, opset, rules)
        if not node.domain:
            yield "wider", partial(retype, widened)
        yield "", partial(fold, LARGEST, True)

    def _is_wanted_in_int32(self, node: Node) -> bool:
        unwanted, types = self._target.unwanted, self._types(node)
        if not unwanted or node.domain or T.INT64 not in types:
            return False
        if node.op_type == "Cast" and self.facts(node.input[0]).element == T.INT64:
            return node.input[0] in self.narrow  # or else it would only add a cast
        like = Node(op_type=node.op_type, output=[TEMPORARY])
        return not unwanted(like, types - {T.INT64} | {T.INT32})

    def _again(self, node: Node, opset: int) -> list[str]:
        self._infer(node, opset)
        return self._legal(node, opset, node.output)

    def _moved(self, node: Node, opset: int, written: int = 0) -> list[str]:
        """Add the node as the target's opset has it. `written` is the opset that it began in."""
        goal, op = self._target.opset, node.op_type
        if node.domain not in walk.ONNX_DOMAINS or op not in schemas.history():
            require(node.domain or ("", op) not in RULES, f"ONNX has no {op}")
        else:
            require(schemas.schema_at(op, goal), f"opset {goal} has no {op}")
            crossed = schemas.changes(op, min(opset, goal), max(opset, goal))
            require(max(crossed, default=0) <= schemas.REVIEWED, "its opset is newer than graphcut")
            steps = DOWN if goal < opset else UP
            for since in reversed(crossed) if goal < opset else crossed:
                if step := steps.get((op, since)):
                    other = since - (goal < opset)
                    then = partial(
                        self._stepped, other, partial(self._moved, written=written or opset)
                    )
                    return _names(step(Site(node, self, then)))
            node = schemas.fitted(node, written or opset, goal, self.facts)
        self._nodes.append(node)
        elements = [self.facts(name).element for name in (*node.input, *node.output)]
        if op == "Cast" and elements == [T.INT32, T.INT64]:
            self.narrow[node.output[0]] = node.input[0]
        return list(node.output)

    def _stepped(self, opset: int, then: Callable[[Node, int], list[str]], node: Node) -> list[str]:
        self._infer(node, opset)
        return then(node, opset)

    def _raised(self, node: Node, opset: int, then: Callable[[Node, int], list[str]]) -> list[str]:
        """Hand `then` the node as rules read it."""
        for since in () if node.domain else schemas.changes(node.op_type, opset, RULE_OPSET):
            if step := UP.get((node.op_type, since)):
                onward = partial(self._stepped, since, lambda new, at: self._raised(new, at, then))
                return _names(step(Site(node, self, onward)))
        return then(node, max(opset, RULE_OPSET))

    def _by_rules(self, node: Node, opset: int, unneeded: Collection[int]) -> list[str]:
        rules = RULES.get((walk.domain(node.domain), node.op_type), [])
        ways = [partial(self._by_rule, node, opset, unneeded, r) for r in rules if not r.caveat]
        ways.append(partial(self._by_body, node, opset))
        if self._target.approximate:
            ways += [partial(self._by_rule, node, opset, unneeded, r) for r in rules if r.caveat]
        reasons = []
        for way in ways:
            nodes, notes = len(self._nodes), len(self._notes)
            try:
                return way()
            except Refusal as refusal:
                reasons.append(str(refusal))
                del self._nodes[nodes:], self._notes[notes:]
        raise Refusal(next(filter(None, reasons), "it has no other spelling"))

    def _by_rule(self, node: Node, opset: int, unneeded: Collection[int], rule: Rule) -> list[str]:
        node = walk.copied(node)
        for position in filter(None, unneeded):
            node.output[position] = ""
        site = Site(node, self)
        results = _names(rule.spell(site)) + [""] * len(node.output)
        schema = None if node.domain else schemas.schema_at(node.op_type, opset)
        for attribute in node.attribute:
            seen = attribute.name in site.attributes_read or attribute.name.startswith("__")
            require(seen or schemas.is_default(attribute, schema), f"it has {attribute.name}")
        for position, name in enumerate(node.input):
            require(not name or position in site.inputs_read, f"it has input {position}")
        for position, name in enumerate(node.output):
            require(not name or results[position], f"its output {position} is read")
        if rule.caveat:
            self.note(f"approximated by {rule.caveat}")
        return results[: len(node.output)]

    def _by_body(self, node: Node, opset: int) -> list[str]:
        body = None if node.domain else schemas.function_body(node, opset, self.facts)
        if body is None:
            raise Refusal("")
        values = dict(
            zip(body.input, itertools.chain(node.input, itertools.repeat("")), strict=False)
        )
        self._emit_all(body.node, values, opset_of(body))
        return [values.get(name, "") for name in body.output[: len(node.output)]]

    def _emit_all(self, nodes: Sequence[Node], values: dict[str, str], opset: int) -> None:
        for inner in nodes:
            node = Node(op_type=inner.op_type, attribute=inner.attribute)
            node.input.extend(values.get(name, "") for name in inner.input)
            node.output.extend(name and self.temporary() for name in inner.output)
            if walk.bodies(node.attribute):
                taken = self.array(node.input[0]) if node.op_type == "If" else None
                if taken is None:
                    raise Refusal("")
                name = "then_branch" if taken.item() else "else_branch"
                branch = next(item.g for item in node.attribute if item.name == name)
                self._emit_all(branch.node, values, opset)
                results = [values[value.name] for value in branch.output]
            elif tensor := walk.constant_tensor(node):
                results = [self.constant(to_array(tensor))]
            else:
                results = self.emit(node, opset)
            values.update(zip(inner.output, results, strict=False))
            values.pop("", None)


def _names(results: Value | Sequence[Value | None]) -> list[str]:
    listed = [results] if isinstance(results, Value) else results
    return [value.name if value else "" for value in listed]
