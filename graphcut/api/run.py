"""`graphcut run`, and `Runner` for repeated calls."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from graphcut import progress
from graphcut.api.options import PathLike, RuntimeOptions, Settings
from graphcut.api.setup import setup_of
from graphcut.api.sources import ModelSource, SplitSource, on_disk
from graphcut.errors import CheckError, InputError
from graphcut.execute.cluster import LOCAL, Cluster
from graphcut.execute.folder import Folder, LocalParts
from graphcut.execute.gate import Gate
from graphcut.execute.placing import Placing
from graphcut.inputs.datasets import Feed, Feeds, sources
from graphcut.inputs.feeds import save_npz
from graphcut.ort.finder import Finder
from graphcut.ort.providers import parse_name
from graphcut.shown import Result
from graphcut.storage.guard import check_output
from graphcut.storage.temporary import temporary_folder


class Runner:
    """A model, or the parts of a split folder, loaded once and run many times. Close it, or use `with`.

    `on` gives a provider for a part or for all parts of a device, and `provider` for the rest;
    the host's parts default to the CPU.
    `ray` is True for a local Ray instance, or a cluster's address. `seed` seeds random ops.
    Threads may share a runner. Their calls take turns, or on Ray overlap.
    """

    def __init__(
        self,
        folder: ModelSource,
        *,
        on: Mapping[str, str] | None = None,
        provider: str = "auto",
        seed: int | None = None,
        ray: bool | str = False,
        **options: Unpack[RuntimeOptions],
    ) -> None:
        self._gate = gate = Gate()
        self._parts: LocalParts | Cluster
        with ExitStack() as stack:
            path = stack.enter_context(on_disk(folder))
            self._folder = folder if isinstance(folder, Folder) else Folder(path)
            setup = setup_of(Settings.parse(options, RuntimeOptions))
            self._placing = placing = Placing.of(self._folder.manifest, on or {}, provider)
            setup.check_used([parse_name(provider), *placing.wanted.values()])
            scratch = stack.enter_context(temporary_folder())
            if ray:
                cluster = Cluster(LOCAL if ray is True else ray, gate, setup)
                self._parts = stack.enter_context(closing(cluster))
                loadable = self._folder.loadable(placing.find(cluster.find), seed, scratch)
                placing.review(cluster.start(loadable, self._folder.manifest.outputs))
            else:
                with closing(Finder(setup)) as finder:
                    loadable = self._folder.loadable(placing.find(finder.find), seed, scratch)
                parts = LocalParts(self._folder, loadable, gate, placing.review)
                self._parts = stack.enter_context(closing(parts))
            self._open = stack.pop_all()
        #: The provider that each part runs on, and its device.
        self.providers = {part: found.name for part, found in placing.providers.items()}
        self.devices = {part: found.device for part, found in placing.providers.items()}

    @property
    def cpu_nodes(self) -> dict[str, list[str]]:
        """After a run, the nodes of each part that its provider left on the CPU."""
        return {part: a.labels for part, a in self._placing.record.assignments.items() if a.left}

    @property
    def kept_on_device(self) -> list[str]:
        """After a run, the values that went from part to part without leaving their device."""
        return self._placing.record.kept_on_device

    def run(self, feeds: Feed) -> dict[str, Any]:
        """Return the outputs, by name, for one set of inputs."""
        results = list(self.run_many([feeds]))
        if len(results) != 1:
            raise InputError(f"{feeds} holds {len(results)} sets of inputs; use run_many")
        return results[0]

    def run_many(self, feeds: Feeds) -> Iterator[dict[str, Any]]:
        """Yield the outputs for each set of inputs. On Ray, several are in flight at once."""
        self._gate.check()
        each = [feeds] if isinstance(feeds, str | os.PathLike | Mapping) else feeds
        return self._parts.run(values for feed in each for values in self._folder.feeds(feed))

    def close(self) -> None:
        """Wait for the runs that other threads have begun, and free the parts."""
        self._gate.close()
        self._open.pop_all().close()

    def __enter__(self) -> Self:
        self._gate.check()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class RunResult(Result, shown_by="run"):
    #: One .npz for each set of inputs.
    files: list[Path]
    #: The type and shape of each array in the first.
    outputs: dict[str, str]
    providers: dict[str, str]
    warnings: list[str] = field(default_factory=list)
    #: Each part's device, and the nodes that its provider left on the CPU.
    devices: dict[str, str] = field(default_factory=dict)
    cpu_nodes: dict[str, list[str]] = field(default_factory=dict)
    #: The values that went from one part to another without leaving their device.
    kept_on_device: list[str] = field(default_factory=list)


def run(
    folder: ModelSource,
    feeds: Feeds,
    output: PathLike | None = None,
    *,
    on: Mapping[str, str] | None = None,
    provider: str = "auto",
    seed: int | None = None,
    ray: bool | str = False,
    **options: Unpack[RuntimeOptions],
) -> RunResult:
    """Run a model or a split folder, and write OUT.npz, or OUT.0.npz and so on for several feeds."""
    if not isinstance(folder, str | os.PathLike):
        with on_disk(folder, "split" if isinstance(folder, SplitSource) else "model") as path:
            return run(path, feeds, output, on=on, provider=provider, seed=seed, ray=ray, **options)
    listed, opened = sources(feeds), Folder(Path(folder))
    samples = opened.feeds(listed)
    count = sum(1 for _ in samples.scan("reading the feeds"))  # refuses a bad one before any run
    name = opened.path.resolve().name if opened.path.is_dir() else opened.path.stem
    target = Path(f"{name}.out.npz" if output is None else output)
    files = (
        [target] if count == 1 else [target.with_stem(f"{target.stem}.{n}") for n in range(count)]
    )
    inputs = [source for source in listed if isinstance(source, Path)]
    for file in files:
        check_output(file, ".npz", "-o", inputs)
    described: dict[str, str] = {}
    with Runner(opened, on=on, provider=provider, seed=seed, ray=ray, **options) as runner:
        runs = runner.run_many(samples)
        for done, (file, source) in enumerate(zip(files, samples.names, strict=True)):
            progress.step("running", done, count)
            try:
                results = next(runs)
            except CheckError as error:
                raise CheckError(f"{source}: {error}") from None
            arrays = dict(pair for name, value in results.items() for pair in _arrays(name, value))
            save_npz(file, arrays)
            described = described or {
                name: f"{a.dtype}{list(a.shape)}" for name, a in arrays.items()
            }
        return RunResult(
            files,
            described,
            runner.providers,
            [],
            runner.devices,
            runner.cpu_nodes,
            runner.kept_on_device,
        )


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An .npz holds only tensors, so a sequence's items become NAME.0, and a map NAME.keys."""
    if isinstance(value, list):
        for number, item in enumerate(value):
            yield from _arrays(f"{name}.{number}", item)
    elif isinstance(value, dict):
        yield from (
            (f"{name}.keys", np.array(list(value))),
            (f"{name}.values", np.array(list(value.values()))),
        )
    elif value is not None:
        yield name, np.asarray(value)
