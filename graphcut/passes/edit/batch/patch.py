"""One node that reads rows, and the ways in which a rule may change it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from graphcut.analysis.tilings import tilings_of
from graphcut.ir import walk
from graphcut.ir.arrays import Array
from graphcut.ir.builder import Builder, opset_of
from graphcut.ir.facts import Facts
from graphcut.ir.ops.shapes.rule import elements
from graphcut.ir.ops.tiling import Tiling
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import UNKNOWN, ValueFacts
from graphcut.passes.edit.batch.rows import STACKED, BatchError, Dims, Mover, Rows, Size, vector
from graphcut.plan.chunk.halo import POINTWISE


class Assumption(NamedTuple):
    """What a rule needs of a value. A run of the original tests it."""

    value: str
    fact: ValueFacts
    holds: Callable[[Array], bool]
    reader: pb.NodeProto
    #: What is wrong with the reader otherwise. The value's name fills the braces.
    fault: str = "reads '{}', which holds something else for each place in the batch"


@dataclass
class Scope:
    """One graph or body, as far as it has been followed."""

    edit: Rewriter
    facts: Facts
    rows: MutableMapping[str, Rows]
    #: The old batch size, and the name of a vector that holds the new one.
    size: int
    count: str
    #: For constants at the start of the main graph, which the layers of a model can share.
    shared: Builder
    #: The node that writes each value that this graph can see, as far as it has been followed.
    writers: ChainMap[str, pb.NodeProto] = field(default_factory=ChainMap)
    assumptions: list[Assumption] = field(default_factory=list)

    def dims(self, name: str) -> Dims:
        if (dims := self.facts.get(name, UNKNOWN).dims) is None:
            raise BatchError(f"needs the shape of '{name}', which cannot be inferred")
        return dims

    def mover(self, new: Builder) -> Mover:
        return Mover(new, self.size, self.count)

    def moved(self, name: str, wanted: Rows, new: Builder, reader: pb.NodeProto) -> str:
        """Return a value with its rows where they are wanted."""
        rows = self.rows.get(name)
        if rows == wanted:
            return name
        if rows is None and wanted != STACKED and self.dims(name)[wanted.axis] == 0:
            return name  # a placeholder, as in the branch of a decoder that has no use for it
        moved = self.mover(new).move(name, self.dims(name), rows, wanted)
        if rows is None and self.size != 1 and not self._is_broadcast(name, wanted.axis):
            same = partial(has_equal_rows, rows=wanted, size=self.size)
            self.assumptions.append(Assumption(name, self.facts[name], same, reader))
        return moved

    def _is_broadcast(self, name: str, axis: int) -> bool:
        """Say whether the nodes that make a value prove it constant along an axis."""
        queue, seen, opset = [(name, axis)], set[tuple[str, int]](), self.shared.opset
        for value, along in queue:
            if (node := self.writers.get(value)) is None:
                return False
            if walk.is_op(node, "Tile") and self.dims(node.input[0])[along] == 1:
                continue
            at = list(node.output).index(value)
            tilings = tilings_of(node, self.facts, opset)
            tiling = next((t for t in tilings if t.outputs.get(at) == along), None)
            if tiling is None or not is_pointwise(tiling):
                return False
            sources = {(node.input[position], n) for position, n in tiling.inputs.items()}
            queue += sorted(sources - seen)
            seen |= sources
        return True


def is_pointwise(tiling: Tiling) -> bool:
    return tiling.halo == POINTWISE and not (tiling.reduction or tiling.causal)


def has_equal_rows(value: Array, rows: Rows, size: int) -> bool:
    assert isinstance(rows.outer, int)
    split = value.reshape(*value.shape[: rows.axis], rows.outer, size, -1)
    first = np.broadcast_to(split[..., :1, :], split.shape)
    return np.array_equal(split, first, equal_nan=value.dtype.kind == "f")


class Patch:
    """Operands are given by position. Nothing is edited until a rule asks for it."""

    def __init__(self, scope: Scope, node: pb.NodeProto) -> None:
        self.scope, self.node = scope, node
        self.opset = opset_of(scope.edit.source.proto)
        #: The operands that have rows.
        self.rows = {at: scope.rows[n] for at, n in enumerate(node.input) if n in scope.rows}

    @cached_property
    def copy(self) -> pb.NodeProto:
        return self.scope.edit.change(self.node)

    @cached_property
    def before(self) -> Mover:
        return self.scope.mover(self.scope.edit.before(self.node))

    @cached_property
    def after(self) -> Mover:
        return self.scope.mover(self.scope.edit.after(self.node))

    @property
    def operands(self) -> list[int]:
        return [at for at, name in enumerate(self.node.input) if name]

    def dims(self, position: int) -> Dims:
        return self.scope.dims(self.node.input[position])

    @property
    def result_dims(self) -> Dims:
        return self.scope.dims(walk.first_output(self.node))

    def only(self, *positions: int) -> None:
        """Refuse rows in any other operand."""
        if others := self.rows.keys() - set(positions):
            name = self.node.input[min(others)]
            raise BatchError(f"takes one '{name}' for all rows, and each row has its own")

    def move(self, position: int, wanted: Rows) -> None:
        if self.rows.get(position) != wanted:
            name = self.node.input[position]
            self.copy.input[position] = self.scope.moved(name, wanted, self.before.new, self.node)

    def old_size(self, position: int, axis: int) -> Size:
        name, rows = self.node.input[position], self.rows.get(position)
        return self.before.old_size(name, self.dims(position), rows, axis)

    def entries(self, position: int) -> list[Size]:
        """Return the elements of an operand that is a shape, or a list like one."""
        name, new = self.node.input[position], self.before.new
        try:
            items = elements(self.scope.facts[name])
        except (ValueError, TypeError):
            items = None
        if items is None:
            raise BatchError(f"needs the length of '{name}', which cannot be inferred")
        wide = self.scope.facts[name].element == pb.TensorProto.INT64
        source = name if wide or self.scope.facts[name].exact else None
        source = source or new.add("Cast", name, to=pb.TensorProto.INT64)
        return [
            item if isinstance(item, int) else new.add("Gather", source, new.vector([at]))
            for at, item in enumerate(items)
        ]

    def set_entries(self, position: int, sizes: Sequence[Size]) -> None:
        self.copy.input.extend([""] * (position + 1 - len(self.copy.input)))
        is_constant = all(isinstance(size, int) for size in sizes)
        new = self.scope.shared if is_constant else self.before.new
        self.copy.input[position] = vector(new, sizes)

    def then(self, position: int, function: Callable[[str], str]) -> None:
        """Put an output through further nodes, which `function` adds to `after`."""
        new, name = self.after.new, self.node.output[position]
        writers = [node for node in new.nodes if name in node.output] or [self.copy]
        inner = new.fresh(f"{name}_rows")
        writers[0].output[list(writers[0].output).index(name)] = inner
        if function(inner) == inner:
            new.add("Identity", inner)
        new.nodes[-1].output[0] = name

    def gives(self, rows: Rows, position: int | None = None) -> None:
        """State where the rows of one output, or of all, lie. A first axis of 1 takes them back."""
        for at, name in enumerate(self.node.output):
            if name and position in (None, at):
                self.scope.rows[name] = rows
                if rows == STACKED and (dims := self.scope.dims(name))[:1] == (1,):
                    self.then(at, partial(self.after.move, dims=dims, rows=rows, wanted=Rows(0)))
                    self.scope.rows[name] = Rows(0)
