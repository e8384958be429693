"""What a pass is, and running passes in turn with the graph verified after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, TypeVar

from graphcut import progress
from graphcut.errors import GraphError, MismatchError
from graphcut.ir.dot import to_dot
from graphcut.ir.model import Model
from graphcut.storage.guard import check_output
from graphcut.storage.staging import put_model, write_text

if TYPE_CHECKING:
    from graphcut.measure.probe import Probe

R = TypeVar("R", covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class PassContext:
    """What a pass may use besides its model."""

    #: Called at the first question, as sorting and pruning need neither onnx nor onnxruntime.
    get_probe: Callable[[], Probe]
    warn: Callable[[str], None]

    @property
    def probe(self) -> Probe:
        return self.get_probe()

    def with_probe(self, probe: Probe) -> PassContext:
        return replace(self, get_probe=lambda: probe)


@dataclass(frozen=True)
class Outcome(Generic[R]):
    model: Model
    report: R


class Pass(Protocol):
    """A frozen dataclass whose fields are its options."""

    name: ClassVar[str]

    def apply(self, model: Model, context: PassContext) -> Outcome[object]:
        """Return a new model, or the same one if there was nothing to do, and a report."""


@dataclass(frozen=True)
class Dump:
    """Where `--dump-dir` puts the model after each pass."""

    folder: Path
    #: The command's model, which it must not replace.
    source: Path
    #: How many passes came before, and the file stem of the part, if the model is one.
    done: int = 0
    part: str = ""

    def write(self, model: Model, number: int, name: str) -> None:
        part = f"-{self.part}" if self.part else ""
        path = self.folder / f"{self.done + number:02}-{name}{part}.onnx"
        check_output(path, "model", "--dump-dir", [self.source])
        put_model(model, path)
        write_text(path.with_suffix(".dot"), to_dot(model.index))


def run_passes(
    model: Model, passes: Sequence[Pass], context: PassContext, dump: Dump | None = None
) -> Outcome[list[object]]:
    reports = []
    for number, step in enumerate(passes, 1):
        progress.step(step.name)
        outcome = step.apply(model, context)
        model = outcome.model
        reports.append(outcome.report)
        verify(model, step.name)
        if dump:
            dump.write(model, number, step.name)
    return Outcome(model, reports)


def report_of(kind: type[T], reports: Sequence[object]) -> T | None:
    return next((report for report in reports if isinstance(report, kind)), None)


def verify(model: Model, after: str) -> None:
    """Check that each value is defined once and that an order exists, in every graph."""
    try:
        for graph in model.graphs():
            _ = graph.order
        if lost := [name for name in model.pins if name not in model.index.ids]:
            raise GraphError(f"a pin reads '{lost[0]}', which is gone")
    except GraphError as error:
        raise MismatchError(
            f"the {after} pass broke the graph, a fault in graphcut: {error}"
        ) from None
