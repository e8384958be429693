"""Writing out an order in which nodes run more than once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter

#: onnxruntime merges nodes that compute the same, unless an attribute tells them apart.
MARK = "__recompute"
#: The mark of a copy of a copy holds both run numbers, as digits in this base.
_MOST_RUNS = 1000


def mark(node: pb.NodeProto, run: int) -> None:
    earlier = sum(attribute.i for attribute in node.attribute if attribute.name == MARK)
    walk.drop(node.attribute, lambda attribute: attribute.name == MARK)
    node.attribute.add(name=MARK, type=pb.AttributeProto.INT, i=earlier * _MOST_RUNS + run)


def cloned(source: Model, sequence: Sequence[int], shielded: Container[str] = ()) -> Model:
    """Return the model with a copy of a node for each repeat.

    A fusion or inlining drops the mark. So copies read each value in `shielded` through a marked
    Reshape to its own shape, which moves no bytes.
    """
    edit = Rewriter(source)
    edit.unshadow()
    index, runs = source.index, Counter[int]()
    repeated = {
        n: edit.copy_of(index.nodes[n]) for n, times in Counter(sequence).items() if times > 1
    }
    declared = {value.name: value for value in (*source.graph.output, *source.graph.value_info)}
    described: list[pb.ValueInfoProto] = []
    latest: dict[str, str] = {}
    shields: dict[tuple[str, int], str] = {}

    def copy_of(name: str, suffix: str) -> str:
        fresh = edit.fresh(name + suffix)
        if name in declared:
            described.append(pb.ValueInfoProto(name=fresh, type=declared[name].type))
        return fresh

    def shield(new: Builder, name: str, run: int) -> str:
        value = latest.get(name, name)
        if (value, run) not in shields:
            shields[value, run] = view = copy_of(name, f"_view{run}")
            mark(new.node("Reshape", [value, new.add("Shape", value)], [view]), run)
        return shields[value, run]

    previous: set[str] = set()  # what the copies just before have written
    place: Builder | None = None
    for number in sequence:
        run = runs[number]
        runs[number] += 1
        reads = [index.names[value] for value in index.dag.reads[number]]
        new_reads = {name: latest[name] for name in reads if name in latest}
        if not run:
            edit.redirect(last := index.nodes[number], new_reads)
            previous, place = set(), None
            continue
        place = place or edit.after(last)
        new_reads |= {
            n: shield(place, n, run) for n in reads if n in shielded and n not in previous
        }
        node = place.copy(repeated[number])
        walk.rename_reads([node], new_reads)
        node.name = edit.fresh(f"{index.label(number)}_recompute{run}")
        previous.update(node.output)
        latest |= {name: copy_of(name, f".recompute{run}") for name in node.output if name}
        node.output[:] = [name and latest[name] for name in node.output]
        mark(node, run)
    edit.arrange(list(runs))
    edit.declare(described)
    return edit.finish(pins=())
