"""`graphcut providers`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Unpack

from graphcut import progress
from graphcut.api.options import RuntimeOptions, Settings
from graphcut.api.setup import setup_of
from graphcut.errors import CheckError
from graphcut.ort import trial
from graphcut.ort.finder import Finder
from graphcut.ort.providers import AUTO, CPU, TRAITS
from graphcut.ort.worker import RunError
from graphcut.shown import Result

#: Providers that are listed even if they are not installed, as each has a package to name.
_ALWAYS = "cuda", "webgpu", "openvino", "qnn", "coreml", "dml"


@dataclass(frozen=True)
class ProviderStatus:
    name: str
    #: Whether it ran a node of a small model, and the result was right.
    works: bool
    #: `built in`, a package or a plugin's file; None if it is not installed.
    source: str | None
    device: str | None = None
    #: Whether a software driver on the CPU stands in for the device.
    software: bool = False
    measures_memory: bool = False
    #: Whether it has a pin that copies nothing.
    follows_pins: bool = False
    #: Why it does not work, and what it needs.
    problem: str | None = None
    needs: str | None = None


@dataclass(frozen=True)
class ProvidersResult(Result, shown_by="providers"):
    onnxruntime: str
    #: The interpreter that `--python` named.
    python: str | None
    #: The provider that `auto` takes; `none` where CUDA is installed and fails.
    auto: str
    providers: list[ProviderStatus]
    warnings: list[str] = field(default_factory=list)


def providers(**options: Unpack[RuntimeOptions]) -> ProvidersResult:
    """Try each provider that is installed, with those of `plugins`, on a small model."""
    setup = setup_of(Settings.parse(options, RuntimeOptions))
    environment = setup.environment
    with closing(Finder(setup)) as finder:
        release = finder.release(environment)
        try:
            sources = finder.worker(environment).call(trial.offered, environment)
        except RunError as error:
            raise CheckError(f"the plugin does not work here: {error}") from None
        found = [
            _status(finder, name, sources.get(name))
            for name in dict.fromkeys([CPU, *sources, *_ALWAYS])
        ]
        found.sort(key=lambda status: (not status.works, status.source is None))
        try:
            auto, warnings = finder.find(AUTO).name, []
        except CheckError as error:
            auto, warnings = "none", [str(error)]
        return ProvidersResult(release, environment.python or None, auto, found, warnings)


def _status(finder: Finder, name: str, source: str | None) -> ProviderStatus:
    needs = TRAITS[name].needs if name in TRAITS else None
    failed = ProviderStatus(name, False, source, problem="not installed", needs=needs)
    if source is None:
        return failed
    progress.step(f"trying {name}")
    found = finder.attempt(finder.setup.provider(name))
    if isinstance(found, RunError):
        return replace(failed, problem=str(found))
    provider, took = found
    if not took:
        return replace(
            failed, problem="it loads, and takes neither a Conv nor a MatMul", needs=None
        )
    measures = provider.reports_memory and provider.writes_graph
    pins = bool(provider.traits.pin)
    return ProviderStatus(name, True, source, provider.device, provider.software, measures, pins)
