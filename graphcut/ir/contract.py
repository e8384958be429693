"""What a pass promises: how its result's inputs and outputs follow from the original's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from graphcut.ir.model import Model

if TYPE_CHECKING:
    from graphcut.ir.edits import Step

#: The metadata in which an edited model records its steps.
EDITS = "graphcut.edits"


class Stage(NamedTuple):
    """One of several models that run in turn."""

    model: Model
    #: Its name, if it is a part of a split or one of several models.
    part: str | None = None
    #: Whether it runs on the CPU, whatever the provider.
    on_host: bool = False
    #: What a report calls it, if it is no part.
    role: str = "model"

    @property
    def subject(self) -> str:
        return self.role if self.part is None else f"part {self.part}"


@dataclass(frozen=True)
class Contract:
    """The defaults promise the same signature and the same values, at every size."""

    #: The result's inputs and outputs are tensors of the original.
    subgraph: bool = False
    #: The result takes only these sizes, and has these values in place of inputs.
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    #: The part of each output that it keeps, as numpy takes an index.
    subscripts: Mapping[str, tuple[slice | int, ...]] = field(default_factory=dict)
    #: It computes what these do in turn.
    stages: tuple[Stage, ...] = ()
    #: It cuts axes into so many slices at the sizes planned for. Their edges deserve samples.
    slice_counts: frozenset[int] = frozenset()
    #: Its inputs and outputs follow from the original's by these steps.
    edits: tuple[Step, ...] = ()
    #: It has float16 inside, which its other kernels may round in other places.
    rounds_float16: bool = False

    @property
    def narrows(self) -> bool:
        return bool(self.dims or self.shapes or self.values)

    def then(self, later: Contract) -> Contract:
        """Return the contract of this pass followed by another."""

        def both(first: Any, second: Any) -> Any:
            return first + second if isinstance(first, tuple) else first | second

        names = [each.name for each in fields(self)]
        return Contract(**{n: both(getattr(self, n), getattr(later, n)) for n in names})
