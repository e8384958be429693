"""Running passes in turn, with the graph verified, and perhaps dumped, after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from graphcut import progress
from graphcut.errors import GraphError, MismatchError
from graphcut.ir.dot import to_dot
from graphcut.ir.model import Model
from graphcut.measure.observed import Probe
from graphcut.passes.reports import MemoryReport, Placement, Pruned, RecomputeReport
from graphcut.storage.manifest import file_stems
from graphcut.storage.staging import put_model, write_text


@dataclass
class Piece:
    """The model, or one part of it."""

    model: Model
    name: str = ""
    #: The parts that must finish first because of a control edge.
    after: list[str] = field(default_factory=list)
    device: str | None = None


@dataclass
class Work:
    """What passes edit and report into."""

    pieces: list[Piece]
    #: Made at the first question, as most commands need neither onnx nor onnxruntime.
    get_probe: Callable[[], Probe]
    warn: Callable[[str], None]
    #: The model as it was before it was cut.
    whole: Model | None = None
    pruned: Pruned | None = None
    recomputed: RecomputeReport | None = None
    memory: list[MemoryReport] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)

    @property
    def model(self) -> Model:
        (piece,) = self.pieces
        return piece.model

    @property
    def probe(self) -> Probe:
        return self.get_probe()


class Pass(Protocol):
    """A frozen dataclass whose fields are its options."""

    name: ClassVar[str]

    def apply(self, work: Work) -> None: ...


def run_passes(work: Work, passes: Sequence[Pass], dump_dir: Path | None = None) -> None:
    for number, step in enumerate(passes, 1):
        progress.step(step.name)
        step.apply(work)
        for piece, stem in zip(work.pieces, file_stems(p.name for p in work.pieces), strict=True):
            verify(piece.model, step.name)
            if dump_dir:
                path = dump_dir / f"{number:02}-{step.name}{f'-{stem}' if piece.name else ''}.onnx"
                put_model(piece.model, path)
                write_text(path.with_suffix(".dot"), to_dot(piece.model.index))


def verify(model: Model, after: str) -> None:
    """Check that each value is defined once and that an order exists, in every scope."""
    try:
        for graph in model.graphs():
            _ = graph.order
        if lost := [name for name in model.pins if name not in model.index.ids]:
            raise GraphError(f"a pin reads '{lost[0]}', which is gone")
    except GraphError as error:
        raise MismatchError(
            f"the {after} pass broke the graph, a fault in graphcut: {error}"
        ) from None
