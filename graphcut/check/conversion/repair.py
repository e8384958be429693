"""Choosing the layers to restore, for the fewest bytes, so that a converted model passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

from graphcut import progress
from graphcut.check.conversion.heldout import HeldOut
from graphcut.check.conversion.search import HarmSearch, fewest
from graphcut.check.conversion.trials import (
    TrialRunner,
    mean_error,
    optimisation_level,
    output_types,
)
from graphcut.check.judge import Judge
from graphcut.check.precision import fed
from graphcut.check.results import Validation
from graphcut.errors import CheckError
from graphcut.inputs.reference import Sample, Subject
from graphcut.inputs.samples import value_bytes
from graphcut.ir.model import Model
from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError
from graphcut.units import show_size

#: One or a few bad layers are found by these counts alone, without a finer ranking.
_FIRST_COUNTS = (1, 2, 4)
#: A repair that costs this share of all layers' bytes is not worth a further search.
_CHEAP = 0.03
#: The further runs that rank the layers, where the error is spread over many.
_MORE_RUNS = 24
#: After this many failed checks, each further one doubles the layers restored.
_PATIENT_CHECKS = 4
#: A layer without weights costs this share of an average one, for the Casts around it.
_LEAST_COST = 0.05
#: A search runs on so many samples, the worst of up to `_POOL`. Top-1 agreement needs the pool.
SAMPLES, _POOL = 8, 256
#: Their inputs and results take at most this many bytes, unless one alone takes more.
_SAMPLE_BYTES = 32 << 20
#: Below this share of the full conversion's saving, a result is said to save little.
_LITTLE = 0.5


def search_feeds(held: HeldOut, candidate: Model, failed: Validation) -> list[Values]:
    """Return the samples to search on: one that failed, and those on which `candidate` errs most."""
    context, pool = held.context, held.seen[:_POOL]
    outputs = output_types(context.reference, context.reference.output_names)
    errors, sizes = dict[int, float](), dict[int, int]()
    try:
        with (
            context.runtime.open(context.reference) as ours,
            context.runtime.open(candidate, provider=held.provider) as theirs,
        ):
            for number, (_, feeds) in enumerate(pool.scan("finding the hardest samples")):
                expected, actual = ours.run(feeds), theirs.run(fed(candidate, feeds))
                errors[number] = mean_error([expected], [actual], outputs)
                sizes[number] = value_bytes([feeds, expected])
    except RunError:  # the search finds the layer that fails
        pass
    # A share of agreeing rows is only right on a fair draw.
    by_share = context.tolerance.has_top1
    order = list(errors) if by_share else sorted(errors, key=lambda n: -errors[n])[:SAMPLES]
    fitting = sum(total <= _SAMPLE_BYTES for total in accumulate(sizes[n] for n in order))
    trials = held.trials([pool[n] for n in order[: max(fitting, 1)]] or held.few(SAMPLES))
    if failed.failing_sample:
        trials.add(failed.failing_sample.feeds)
    return trials.feeds


class Repairer:
    def __init__(
        self,
        held: HeldOut,
        feeds: list[Values],
        build: Callable[[Sequence[int]], Model],
        sizes: Sequence[int],
    ) -> None:
        """`build` returns the model with some layers restored, and `sizes` are what each adds."""
        self._held, self._build, self.trials = held, build, held.trials(list(feeds))
        least = max(_LEAST_COST * sum(sizes) / max(len(sizes), 1), 1)
        self._costs = [max(size, least) for size in sizes]
        self._names = held.context.reference.output_names
        self._levels = {"off": None}
        self._verdicts: dict[frozenset[int], bool] = {}
        self._failed_checks = 0
        #: Whether the search aims inside the tolerance, so that new samples pass too.
        self._has_margin = True

    def repair(self, failed: Validation, rank: Callable[[], HarmSearch]) -> list[int] | None:
        """Return layers with which the model passes on all samples, or None if none are enough."""
        self._learn(failed)
        if not self._costs or not self._all_pass():
            return None
        search = rank()
        restored = self._cheapest(search)
        if len(restored) == len(self._costs) and self._drop_margin():
            restored = self._cheapest(search)
        while not (verdict := self._held.judge(self._build(restored))).ok:
            self._failed_checks += 1
            self._learn(verdict)
            # The failed set goes first, and grows: what it lacks is looked for among the rest.
            order = list(dict.fromkeys([*restored, *search.order(self._costs)]))
            if len(order) == len(restored) or not self._all_pass():
                return None
            patient = self._failed_checks <= _PATIENT_CHECKS
            more = 2 * len(restored) + 1
            restored = (
                fewest(order, self._passes, len(restored), keep=len(restored))
                if patient
                else order[:more]
            )
        return restored

    def _learn(self, failed: Validation) -> None:
        self._levels[optimisation_level(failed)] = None
        if failed.problems and not failed.failures()[len(failed.problems) :]:
            self._levels["default"] = None  # it may load only without optimisations
        if failed.failing_sample:
            self.trials.add(failed.failing_sample.feeds)
        context, feeds = self._held.context, self.trials.feeds
        runtime = context.runtime
        results = TrialRunner(runtime, runtime.provider, feeds).run(context.reference, self._names)
        if results is None:
            raise CheckError("the reference does not run on a sample that it ran on before")
        pairs = zip(feeds, results, strict=True)
        self._samples = [Sample("search", each, "given", results=got) for each, got in pairs]
        self._verdicts.clear()

    def _drop_margin(self) -> bool:
        had, self._has_margin = self._has_margin, False
        self._verdicts.clear()
        return had

    def _all_pass(self) -> bool:
        everything = range(len(self._costs))
        return self._passes(everything) or (self._drop_margin() and self._passes(everything))

    def _cost(self, layers: Sequence[int]) -> float:
        return sum(self._costs[layer] for layer in layers)

    def _cheapest(self, search: HarmSearch) -> list[int]:
        """Try the few worst layers, and then all in the order of their harm for each byte."""
        found = [worst := search.order()]
        for before, count in zip((0, *_FIRST_COUNTS), _FIRST_COUNTS, strict=False):
            if self._passes(worst[:count]):
                found.append(fewest(worst[:count], self._passes, before))
                break
        if self._cost(found[-1]) > _CHEAP * self._cost(worst):
            search.refine(search.runs + _MORE_RUNS)
            order = search.order(self._costs)
            found.append(fewest(order, self._passes, 0))
            # Several small layers may do what the largest one does, for less.
            largest = max(found[-1], key=self._costs.__getitem__)
            order.remove(largest)
            totals = accumulate(self._costs[layer] for layer in order)
            order = order[: sum(total < self._cost(found[-1]) for total in totals)]
            if order and self._passes(order):
                found.append(fewest(order, self._passes, 0))
        return min(found, key=self._cost)

    def _passes(self, restored: Sequence[int]) -> bool:
        """Whether the model, with these layers restored, passes on the search's samples."""
        if (key := frozenset(restored)) not in self._verdicts:
            progress.step(f"trying {len(restored):,} of {len(self._costs):,} layers restored")
            model = self._build(restored)
            self._verdicts[key] = all(self._passes_at(model, level) for level in self._levels)
        return self._verdicts[key]

    def _passes_at(self, model: Model, level: str) -> bool:
        if (results := self.trials.run(model, self._names, level)) is None:
            return False
        context, samples = self._held.context, self._samples
        tolerance = context.tolerance
        tolerance = tolerance.tightened(len(samples)) if self._has_margin else tolerance
        judge = Judge(Subject(context.reference), [model], tolerance, samples)
        for name in self._names:
            pairs = zip(samples, results, strict=True)
            found = (judge.unoptimised(name, sample, got[name])[0] for sample, got in pairs)
            if not judge.overall(name, found).ok:
                return False
        return True


def little_saved(original: int, result: int, least: int) -> str | None:
    """Say so if restoring layers has cost most of what a conversion saves. Sizes are of weights."""
    if original <= least or original - result >= _LITTLE * (original - least):
        return None
    return (
        f"little is saved: the result has {show_size(result)} of the original's "
        f"{show_size(original)} of weights, and the full conversion has {show_size(least)}\n"
        "a looser tolerance, or a wider type for all layers, may give a smaller model"
    )
