"""Running a candidate's models in turn, with one of them in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphcut import progress
from graphcut.check.precision import fed
from graphcut.errors import CheckError
from graphcut.inputs.branches import Branches
from graphcut.inputs.reference import Sample, Subject, TrackedSession
from graphcut.ir.contract import Stage
from graphcut.ort.assignment import Assignment
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime
from graphcut.ort.worker import RunError

#: Is given a stage's subject, a sample's number, and the name and the value of an output.
Visit = Callable[[str, int, str, Any], None]


@dataclass
class PipelineRunner:
    runtime: Runtime
    provider: Provider
    #: Values of the reference that the candidate is fed.
    borrowed: Sequence[str] = ()
    #: Why a model did not load or run, and the numbers of the samples that it failed on.
    problems: list[str] = field(default_factory=list)
    refused: list[int] = field(default_factory=list)
    #: From unoptimised sessions: the branches that ran, and what the provider took, by subject.
    branches: dict[str, Branches] = field(default_factory=dict)
    assignments: dict[str, Assignment] = field(default_factory=dict)
    #: For the progress of a data set: the samples of earlier batches, and of all.
    done: int = 0
    total: int = 0

    def provider_of(self, stage: Stage) -> Provider:
        return self.runtime.host if stage.on_host else self.provider

    def run(
        self,
        stages: Sequence[Stage],
        samples: Mapping[int, Sample],
        visit: Visit,
        level: str = "off",
    ) -> None:
        """Run each model on the samples, and keep only the values that a later model reads."""
        values = {
            number: sample.feeds | {name: sample.results[name] for name in self.borrowed}
            for number, sample in samples.items()
        }
        last_read = {v.name: at for at, stage in enumerate(stages) for v in stage.model.feedable}
        for at, stage in enumerate(stages):
            model, running = stage.model, None
            what = "the candidate" if stage.subject == "model" else stage.subject
            session = TrackedSession(
                self.runtime, Subject(model), model.output_names, self.provider_of(stage), level
            )
            try:
                with session:
                    if level == "off":
                        tracked = self.branches.setdefault(stage.subject, session.branches)
                        session.branches.seen = tracked.seen
                        if assignment := session.sessions[0].assignment:
                            self.assignments[stage.subject] = assignment
                    for done, running in enumerate(samples):
                        optimised = ", optimised" * (level != "off")
                        total = max(self.total, self.done + len(samples))
                        progress.step(f"running {what}{optimised}", self.done + done, total)
                        results, reached = session.run(fed(model, values[running]))
                        session.branches.seen |= reached
                        for name in results:
                            visit(stage.subject, running, name, results[name])
                        results |= {n: v for n, v in values[running].items() if n not in results}
                        values[running] = {
                            n: v for n, v in results.items() if last_read.get(n, -1) > at
                        }
                        del results
            except RunError as error:
                doing = "load" if running is None else "run"
                doing += " with default optimisations" * (level != "off")
                if running is not None:
                    doing += f" on the sample '{samples[running].name}'"
                if error.out_of_memory:  # that says nothing of what it computes
                    raise CheckError(f"{what} has too little memory to {doing}: {error}") from None
                self.problems.append(f"{what} does not {doing}: {error}")
                self.refused += [] if running is None else [running]
                return
