"""Running the many models of a search on its few samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from graphcut.check.judge import largest_error, squared_error
from graphcut.check.precision import fed
from graphcut.check.results import Validation
from graphcut.errors import CheckError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import stored
from graphcut.ir.values import element_of
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError


@dataclass
class TrialRunner:
    runtime: Runtime
    provider: Provider
    feeds: list[Values]
    #: Returns what to run in place of a model.
    prepare: Callable[[Model], Model] = lambda model: model
    runs: int = 0
    #: onnxruntime's message for the last model that failed.
    failure: str = ""

    def add(self, feeds: Values) -> None:
        """Take in a sample, unless it is one of them already."""
        if all(largest_error(feeds, other, 0) for other in self.feeds):
            self.feeds.append(feeds)

    def run(self, model: Model, names: Sequence[str], optimise: str = "off") -> list[Values] | None:
        """Return the values `names` for each sample, or None if the model does not load or run."""
        self.runs += 1
        model = with_weights_in_place(self.prepare(model) if optimise == "off" else model)
        try:
            with self.runtime.open(model, optimise, provider=self.provider) as session:
                return [session.run(fed(model, values), names) for values in self.feeds]
        except RunError as error:
            if error.out_of_memory:
                raise CheckError(f"there is too little memory to try a layer: {error}") from None
            self.failure = str(error)
            return None


def with_weights_in_place(model: Model) -> Model:
    """Return the model for one session, which maps weights from their files and copies none."""
    mapped = [walk.copied(tensor) for tensor in model.graph.initializer if stored(tensor)]
    for tensor in mapped:
        tensor.data_location = tensor.EXTERNAL
    edit = Rewriter(model)
    edit.change_weights(mapped)
    return edit.finish()


def output_types(model: Model, names: Sequence[str]) -> dict[str, int]:
    return {v.name: element_of(v.type) for v in model.graph.output if v.name in names}


def mean_error(
    expected: Sequence[Values], actual: Sequence[Values] | None, outputs: Mapping[str, int]
) -> float:
    """Return the mean squared error of `outputs`, each relative to its length."""
    if actual is None:
        return math.inf
    errors = [
        squared_error(want[name], got[name], element)
        for want, got in zip(expected, actual, strict=True)
        for name, element in outputs.items()
    ]
    return sum(errors) / len(errors)


def optimisation_level(verdict: Validation) -> str:
    """Return the level of optimisation at which a model fails."""
    return "default" if any(not o.ok and o.optimised for o in verdict.outputs) else "off"
