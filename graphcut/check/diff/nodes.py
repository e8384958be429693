"""The nodes and weights that differ between two matched graphs.

Nothing here trusts the matcher: each pair is compared in full, so a poor matching can only list
more differences than it had to, and never none where there is one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphcut import progress
from graphcut.analysis.match.ends import Ends
from graphcut.analysis.match.graph import DISTINCTIVE, NONE, FlatNode
from graphcut.analysis.match.matching import Matching, Pair
from graphcut.analysis.match.weights import fingerprint, is_equal, likeness, size_of
from graphcut.analysis.scopes import Scopes
from graphcut.check.diff.change import COMMUTED, Change, Changes
from graphcut.check.diff.values import attribute_changes, show_attribute, show_weight, weight_change
from graphcut.ir import walk

#: How many added or removed nodes are followed back to see where an operand comes from.
_FOLLOWED = 64
_COMMUTATIVE = ("Add", "Mul", "And", "Or", "Xor", "Equal")


class GraphDiff:
    def __init__(self, matching: Matching, ends: Ends, changes: Changes) -> None:
        self._graphs, self._pairs, self._changes = matching.graphs, matching.nodes, changes
        self._ends = ends
        ours, theirs = self._graphs
        self._scopes = [Scopes([node.proto for node in graph.nodes]).of for graph in self._graphs]
        #: Their value for each of ours that is an input, or a result of a paired node.
        self.twins = {ours.ids[one]: theirs.ids[other] for one, other in ends.inputs.items()}
        for one, other in self._pairs[0].items():
            self.twins.update(
                zip(ours.nodes[one].outputs, theirs.nodes[other].outputs, strict=False)
            )
        self.twins = {one: other for one, other in self.twins.items() if NONE not in (one, other)}
        self._our_twins = {other: one for one, other in self.twins.items()}
        #: The weights that are constant: unlike an input's default, these are known by value alone.
        self._weights = [
            graph.weights.keys() - {graph.ids[value.name] for value in graph.model.feedable}
            for graph in self._graphs
        ]
        #: The weights to compare, each with the first of our nodes that reads it.
        self._weight_pairs: dict[Pair, int] = {}
        #: Operands, or outputs, in front of which one side has nodes that the other lacks.
        self._gaps: list[Pair] = []

    def run(self) -> None:
        ours, theirs = self._graphs
        for one, other in sorted(self._pairs[0].items()):
            self._compare_nodes(one, other)
        self._compare_outputs()
        for name, new_name in self._ends.inputs.items():
            default, new_default = ours.ids[name], theirs.ids[new_name]
            if default in ours.weights and new_default in theirs.weights:
                self._weight_pairs.setdefault((default, new_default), NONE)
        self._list_unpaired()
        self._list_unread_weights()
        self._compare_weights()

    def _about(self, side: int, number: int) -> Change:
        node = self._graphs[side].nodes[number]
        return Change("node", node.name, op=node.op, scope=".".join(self._scopes[side][number]))

    def _compare_outputs(self) -> None:
        ours, theirs = self._graphs
        changed = self._changes.changed
        listed = {change.name: at for at, change in enumerate(changed) if change.kind == "output"}
        for name, new_name in self._ends.outputs.items():
            if source := self._rewired(ours.ids[name], theirs.ids[new_name], NONE):
                if (at := listed.get(name)) is None:
                    changed.append(Change("output", name, f"source: {source}", new_name))
                else:
                    changed[at] = replace(
                        changed[at], detail=f"{changed[at].detail}; source: {source}"
                    )

    # Paired nodes

    def _compare_nodes(self, one: int, other: int) -> None:
        ours, theirs = self._graphs[0].nodes[one], self._graphs[1].nodes[other]
        same_op = ours.op == theirs.op
        attributes = attribute_changes(ours, theirs) if same_op else {}
        words = [] if same_op else [f"op: {ours.op} -> {theirs.op}"]
        words += [show_attribute(name, *values) for name, values in attributes.items()]
        if list(ours.entries) != list(theirs.entries):
            words.append(f"bodies: {list(ours.entries)} -> {list(theirs.entries)}")
        words += self._input_changes(one, ours, theirs)
        written = [[value != NONE for value in node.outputs] for node in (ours, theirs)]
        if written[0] != written[1]:
            what = f"inputs of {ours.op}" if ours.is_entry else "outputs"
            before, after = (sum(flags) - ours.is_entry for flags in written)
            words.append(f"{what}: {before} -> {after}" if before != after else f"other {what}")
        home = NONE if ours.home == NONE else self._pairs[0].get(ours.home)
        if home != theirs.home and not ours.is_entry:
            words.append(f"moved from {self._place(0, ours)} to {self._place(1, theirs)}")
        if words:
            about = replace(
                self._about(0, one), op=ours.proto.op_type if ours.is_entry else ours.op
            )
            self._changes.changed.append(
                replace(about, detail="; ".join(words), new_name=theirs.name, attributes=attributes)
            )

    def _place(self, side: int, node: FlatNode) -> str:
        if node.home == NONE:
            return "the main graph"
        entry = self._graphs[side].nodes[node.home]
        return f"the {entry.op} of {entry.name}"

    def _input_changes(self, number: int, ours: FlatNode, theirs: FlatNode) -> Iterator[str]:
        before, after = ours.inputs, theirs.inputs
        keys = [
            [self._key(side, value) for value in values]
            for side, values in enumerate((before, after))
        ]
        if keys[0] != keys[1] and sorted(keys[0]) == sorted(keys[1]):
            yield COMMUTED if walk.is_op(ours.proto, *_COMMUTATIVE) else "operands in another order"
            before, after = (
                [value for _, value in sorted(zip(own, values, strict=True))]
                for own, values in zip(keys, (before, after), strict=True)
            )
        for place in range(max(len(before), len(after))):
            one, other = (
                values[place] if place < len(values) else NONE for values in (before, after)
            )
            if detail := self._rewired(one, other, number):
                yield f"{self._operand(ours, place)}: {detail}"

    def _key(self, side: int, value: int) -> tuple[int, int]:
        """Return what an operand shares with its twin, wherever in the list that is."""
        if value in self._weights[side]:
            return 0, self._graphs[side].contents[value]
        if value in (self._our_twins if side else self.twins):
            return 1, self._our_twins[value] if side else value
        return 2, value == NONE

    def _operand(self, node: FlatNode, place: int) -> str:
        nodes = self._graphs[0].nodes
        for name, entry in reversed(node.entries.items()):
            if place >= (start := node.inputs.index(nodes[entry].outputs[0])):
                return f"output {place - start - 1} of {name}" if place > start else "body"
        return f"input {place}"

    def _rewired(self, one: int, other: int, reader: int) -> str:
        """Say how an operand differs, unless a weight or the nodes before it will show that."""
        if one == other == NONE or self.twins.get(one) == other:
            return ""
        if one in self._weights[0] and other in self._weights[1]:
            self._weight_pairs.setdefault((one, other), reader)
            return ""
        if self._is_unpaired(0, one) or self._is_unpaired(1, other):
            self._gaps.append((one, other))
            ours, theirs = self._origins(0, one), self._origins(1, other)
            is_complete = NONE not in (one, other)
            if is_complete and (ours is None or theirs is None or ours & theirs or ours == theirs):
                return ""
        return f"{self._show(0, one)} -> {self._show(1, other)}"

    def _show(self, side: int, value: int) -> str:
        graph = self._graphs[side]
        if value == NONE:
            return "none"
        if value in self._weights[side]:
            return f"the constant {show_weight(graph.weights[value])}"
        if self._is_unpaired(side, value):
            return f"the result of {graph.nodes[graph.producer[value]].op}"
        return f"'{graph.names[value]}'"

    # Nodes that one side lacks

    def _is_unpaired(self, side: int, value: int) -> bool:
        producer = NONE if value == NONE else self._graphs[side].producer[value]
        return producer != NONE and producer not in self._pairs[side]

    def _origins(self, side: int, start: int) -> set[int] | None:
        """Return our names for the shared values that one is computed from, if they are near."""
        graph, found, queue, seen = self._graphs[side], set(), [start], {start}
        for value in queue:
            if self._is_unpaired(side, value):
                new = set(graph.nodes[graph.producer[value]].inputs) - seen
                seen |= new
                queue += new
                if len(queue) > _FOLLOWED:
                    return None
            elif value not in graph.constant:
                found.add(self._our_twins.get(value, -2 - value) if side else value)
        return found

    def _list_unpaired(self) -> None:
        """List each node with the first gap that it leads to, so that twins come together."""
        left = [
            set(range(len(graph.nodes))) - pairs.keys()
            for graph, pairs in zip(self._graphs, self._pairs, strict=True)
        ]
        found: list[dict[int, int | None]] = [dict.fromkeys(sorted(nodes)) for nodes in left]
        replacements = 0
        for gap in self._gaps:
            groups = [self._take(side, value, left[side]) for side, value in enumerate(gap)]
            self._pair_weights(gap, groups)
            if all(groups):
                for own, group in zip(found, groups, strict=True):
                    own.update(dict.fromkeys(group, replacements))
                replacements += 1
        for side, graph in enumerate(self._graphs):
            for number, replacement in found[side].items():
                if not graph.nodes[number].is_entry:
                    weight = graph.main_weights.get(number)
                    detail = "" if weight is None else f"with a weight of {show_weight(weight)}"
                    about = replace(self._about(side, number), detail=detail)
                    self._changes.only_in(side).append(replace(about, replacement=replacement))

    def _take(self, side: int, value: int, left: set[int]) -> list[int]:
        graph, taken = self._graphs[side], []
        queue = [] if value == NONE else [graph.producer[value]]
        for node in queue:
            if node in left:
                left.remove(node)
                taken.append(node)
                queue += graph.sources(graph.nodes[node])
        return sorted(taken)

    def _pair_weights(self, gap: Pair, groups: Sequence[list[int]]) -> None:
        """Pair the weights of nodes that replace each other, such as an op and its decomposition."""
        ours, theirs = (
            {
                value: reader
                for reader, values in [(NONE, [end]), *((n, graph.nodes[n].inputs) for n in group)]
                for value in values
                if value in weights and size_of(graph.weights[value]) >= DISTINCTIVE
            }
            for graph, weights, end, group in zip(
                self._graphs, self._weights, gap, groups, strict=True
            )
        )
        for key in (fingerprint, likeness, size_of) if ours and theirs else ():
            waiting = defaultdict(list)
            for value in reversed(theirs):
                waiting[key(self._graphs[1].weights[value])].append(value)
            for value in list(ours):
                if twins := waiting[key(self._graphs[0].weights[value])]:
                    del theirs[twin := twins.pop()]
                    self._weight_pairs.setdefault((value, twin), ours.pop(value))

    # Weights

    def _list_unread_weights(self) -> None:
        ours, theirs = (self._unread(side) for side in (0, 1))
        waiting = defaultdict(list)
        for value in theirs:
            waiting[self._graphs[1].contents[value]].append(value)
        for value, weight in list(ours.items()):
            twins = waiting[self._graphs[0].contents[value]]
            if (twin := next((t for t in twins if is_equal(weight, theirs[t])), None)) is not None:
                twins.remove(twin)
                del ours[value], theirs[twin]
        for side, weights in enumerate((ours, theirs)):
            for value, weight in weights.items():
                name, detail = self._graphs[side].names[value], f"{show_weight(weight)}, unread"
                self._changes.only_in(side).append(Change("weight", name, detail))

    def _unread(self, side: int) -> dict[int, walk.Weight]:
        graph = self._graphs[side]
        returned = {graph.ids[name] for name in graph.model.output_names}
        unread = (v for v in sorted(self._weights[side] - returned) if not graph.readers[v])
        return {value: graph.weights[value] for value in unread}

    def _compare_weights(self) -> None:
        ours, theirs = self._graphs
        for done, ((one, other), reader) in enumerate(self._weight_pairs.items()):
            progress.step("comparing weights", done, len(self._weight_pairs))
            about = Change("weight", ours.names[one], new_name=theirs.names[other])
            if change := weight_change(about, ours.weights[one], theirs.weights[other]):
                if reader == NONE:
                    reader = next(iter(ours.readers[one]), NONE)
                if reader != NONE:
                    node = self._about(0, reader)
                    change = replace(change, node=node.name, op=node.op, scope=node.scope)
                self._changes.changed.append(change)
