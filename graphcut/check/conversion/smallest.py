"""The smallest mix of narrow and wide layers that passes, for `convert --precision`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from graphcut import progress
from graphcut.analysis.scopes import Scopes
from graphcut.check.conversion.heldout import HeldOut
from graphcut.check.conversion.repair import SAMPLES, Repairer, little_saved, search_feeds
from graphcut.check.conversion.report import PrecisionReport, WideLayer
from graphcut.check.conversion.search import HarmSearch, search_layers
from graphcut.check.conversion.trials import (
    TrialRunner,
    mean_error,
    optimisation_level,
    output_types,
    with_weights_in_place,
)
from graphcut.check.results import Validation
from graphcut.errors import CheckError, InputError, MismatchError
from graphcut.ir.arrays import Array
from graphcut.ir.index import node_label
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError

#: The runs that rank the layers at first. A model with no more layers has each measured alone.
_RUNS = 24
#: Harm is a mean over many elements, so it is measured on this many samples only.
_RANKING_SAMPLES = SAMPLES // 2


class SchemeLayer(Protocol):
    @property
    def node(self) -> pb.NodeProto: ...

    @property
    def saving(self) -> int: ...


class Scheme(Protocol):
    """A conversion that can be made for any of its layers."""

    @property
    def narrow(self) -> str: ...

    @property
    def wide(self) -> str: ...

    @property
    def layers(self) -> Sequence[SchemeLayer]: ...

    def build(self, converted: Collection[int]) -> Model: ...


def calibration_runs(held: HeldOut, model: Model, output: str) -> Iterator[Array]:
    """Yield an output of `model` for each sample that a search may see."""
    context, name = held.context, ""
    named: Iterable[tuple[str, Values]] = held.seen.scan("calibrating")
    if not held.seen:
        samples = replace(context.samples, slice_counts=None)
        found = samples.baseline(context.runtime, context.reference.output_names, most_gain=1).found
        named = [(sample.name, sample.feeds) for sample in found.samples if sample.gain <= 1]
    try:
        with context.runtime.open_for_facts(with_weights_in_place(model)) as session:
            for name, feeds in named:  # noqa: B007
                yield session.run(feeds, [output])[output]
    except RunError as error:
        where = f" on the sample '{name}'" * bool(name)
        raise CheckError(f"the model does not run{where}: {error}") from None


def smallest(
    held: HeldOut, schemes: Iterable[Scheme], size: int, judged: bool
) -> tuple[Model, PrecisionReport]:
    """Return the first mix of any scheme that passes or, unless `judged`, the full conversion.

    `size` is the original's bytes of weights.
    """
    verdict, runs, warn = None, 0, held.context.warn
    for scheme in schemes:
        if not scheme.layers:
            raise InputError(_nothing_to_convert(held.context.reference, scheme.narrow))
        mixer = _Mixer(held, scheme)
        verdict = verdict or (held.judge(mixer.narrowest) if judged else Validation("skipped"))
        restored = mixer.layers_to_restore(verdict) if verdict.status == "mismatch" else []
        runs += mixer.runs
        if restored is None:
            continue
        if len(restored) == len(scheme.layers):
            break
        model = mixer.model(restored) if restored else mixer.narrowest
        if warning := little_saved(size, model.weight_bytes(), mixer.narrowest.weight_bytes()):
            warn(warning)
        if judged and not held.seen:
            warn("the accuracy was judged on generated inputs; pass real ones with --feeds")
        wide = sorted((scheme.layers[number] for number in restored), key=lambda la: -la.saving)
        return model, PrecisionReport(
            precision=scheme.narrow,
            weight_bytes_before=size,
            weight_bytes_after=model.weight_bytes(),
            converted_layers=len(scheme.layers) - len(wide),
            wide_layers=[WideLayer(node_label(la.node), la.node.op_type, la.saving) for la in wide],
            wide_type=scheme.wide,
            runs=runs,
            confidence=held.confidence,
        )
    assert verdict
    raise MismatchError(
        f"no model with any layer in {scheme.narrow} was found to pass, and nothing was written\n"
        f"with all layers converted, {verdict.failures()[0]}\n"
        + (
            ""
            if held.seen
            else "generated inputs may be unlike real ones: pass those with --feeds, or "
        )
        + "loosen the tolerance"
    )


def _nothing_to_convert(model: Model, narrow: str) -> str:
    if len(model.feedable) > len(model.inputs):
        return (
            f"the model has no layer that can be {narrow}: its weights are inputs too, which a "
            "caller may override\nremove them from the graph's inputs, or export "
            "with keep_initializers_as_inputs=False"
        )
    return f"the model has no layer that can be {narrow}: it has no large float32 weight"


@dataclass
class _Mixer:
    held: HeldOut
    scheme: Scheme
    #: The models that were built and run.
    runs: int = 0

    def model(self, restored: Sequence[int]) -> Model:
        return self.scheme.build(set(range(len(self.scheme.layers))) - set(restored))

    @cached_property
    def narrowest(self) -> Model:
        return self.model(())

    def layers_to_restore(self, failed: Validation) -> list[int] | None:
        """Return the layers to leave wide, given the verdict on `narrowest`; None if none will do."""
        feeds = search_feeds(self.held, self.narrowest, failed)
        repairer = Repairer(self.held, feeds, self.model, [la.saving for la in self.scheme.layers])
        trials = self.held.trials(feeds[:_RANKING_SAMPLES])
        if failed.failing_sample:
            trials.add(failed.failing_sample.feeds)
        restored = repairer.repair(failed, lambda: self._rank(trials, optimisation_level(failed)))
        self.runs += trials.runs + repairer.trials.runs
        return restored

    def _rank(self, trials: TrialRunner, level: str) -> HarmSearch:
        scheme, reference = self.scheme, self.held.context.reference
        outputs = output_types(reference, reference.output_names)
        if (expected := trials.run(scheme.build(()), list(outputs), level)) is None:
            raise CheckError(f"the model does not run: {trials.failure}")

        def harm(converted: Sequence[int]) -> float:
            progress.step(f"measuring the harm of layers, run {trials.runs}")
            actual = trials.run(scheme.build(converted), list(outputs), level)
            return mean_error(expected, actual, outputs)

        nodes = [layer.node for layer in scheme.layers]
        return search_layers(nodes, Scopes(nodes).of, [1.0] * len(nodes), harm, _RUNS)
