"""What a pass is, and running passes in turn with the graph verified after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, TypeVar

from graphcut import progress
from graphcut.errors import GraphError, MismatchError
from graphcut.ir.contract import Contract
from graphcut.ir.dot import to_dot
from graphcut.ir.model import Model
from graphcut.shown import Report
from graphcut.storage.guard import check_output
from graphcut.storage.staging import put_model, write_text
from graphcut.storage.weight_file import WeightFile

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
    #: Takes new large weights.
    weights: WeightFile = field(default_factory=WeightFile)

    @property
    def probe(self) -> Probe:
        return self.get_probe()

    def with_probe(self, probe: Probe) -> PassContext:
        return replace(self, get_probe=lambda: probe)


@dataclass(frozen=True)
class Outcome(Generic[R]):
    model: Model
    report: R
    contract: Contract = field(default_factory=Contract)
    #: Called with what differs if the result fails its check, for a more cautious one.
    fallback: Callable[[str], Outcome[R]] | None = None


class Pass(Protocol):
    """A frozen dataclass whose fields are its options."""

    @property
    def name(self) -> str: ...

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
) -> Outcome[list[Report]]:
    """Return the last model, with the reports and the contract of all passes together."""
    start = [Outcome(model, list[Report]())]
    del model  # its index is large, and should go when a pass replaces the model
    return _continued(start.pop(), passes, context, dump)


def _continued(
    done: Outcome[list[Report]], passes: Sequence[Pass], context: PassContext, dump: Dump | None
) -> Outcome[list[Report]]:
    for at, step in enumerate(passes):
        progress.step(step.name)
        outcome, fallback = step.apply(done.model, context), done.fallback
        if outcome.fallback:
            fallback = partial(_again, done, outcome.fallback, passes[at + 1 :], context)
        reports = (
            [*done.report, outcome.report] if isinstance(outcome.report, Report) else done.report
        )
        done = Outcome(outcome.model, reports, done.contract.then(outcome.contract), fallback)
        verify(done.model, step.name)
        if dump:
            dump.write(done.model, at + 1, step.name)
    return done


def _again(
    before: Outcome[list[Report]],
    fallback: Callable[[str], Outcome[object]],
    later: Sequence[Pass],
    context: PassContext,
    difference: str,
) -> Outcome[list[Report]]:
    return _continued(before, [Given(fallback(difference)), *later], context, None)


@dataclass(frozen=True)
class Given:
    """A pass whose outcome is known already."""

    name: ClassVar[str] = "given"
    outcome: Outcome[object]

    def apply(self, model: Model, context: PassContext) -> Outcome[object]:
        return self.outcome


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
