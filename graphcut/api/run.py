"""`graphcut run`, and `Runner` for repeated calls."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from graphcut.api.options import Feed, PathLike, RuntimeOptions, Settings
from graphcut.api.setup import setup_of
from graphcut.api.sources import ModelSource, SplitSource, on_disk
from graphcut.errors import InputError
from graphcut.execute.cluster import LOCAL, Cluster
from graphcut.execute.folder import Folder, LocalParts
from graphcut.execute.gate import Gate
from graphcut.execute.placing import Placing
from graphcut.inputs.feeds import save_npz
from graphcut.ort.finder import Finder
from graphcut.ort.providers import parse_name
from graphcut.shown import Result
from graphcut.storage.guard import check_output
from graphcut.storage.temporary import temporary_folder

#: `run` checks all feeds before it runs any. It keeps this many bytes of them in memory, and reads
#: the rest again.
_KEPT_FEED_BYTES = 256 << 20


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

    def run_many(self, feeds: Iterable[Feed]) -> Iterator[dict[str, Any]]:
        """Yield the outputs for each set of inputs. On Ray, several are in flight at once."""
        self._gate.check()
        return self._parts.run(values for feed in feeds for values in self._folder.feeds(feed))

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
    feeds: Feed | Sequence[Feed],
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
    sources = [feeds] if isinstance(feeds, str | os.PathLike | Mapping) else list(feeds)
    opened = Folder(Path(folder))
    checked: list[Feed] = []
    count = size = 0
    for source in sources:
        samples = opened.feeds(source)
        count += len(samples)
        size += sum(
            array.nbytes
            for values in samples
            for name, value in values.items()
            for _, array in _arrays(name, value)
        )
        checked += samples if size <= _KEPT_FEED_BYTES else [source]
    name = opened.path.resolve().name if opened.path.is_dir() else opened.path.stem
    target = Path(f"{name}.out.npz" if output is None else output)
    files = (
        [target] if count == 1 else [target.with_stem(f"{target.stem}.{n}") for n in range(count)]
    )
    inputs = [Path(source) for source in sources if not isinstance(source, Mapping)]
    for file in files:
        check_output(file, ".npz", "-o", inputs)
    described: dict[str, str] = {}
    with Runner(opened, on=on, provider=provider, seed=seed, ray=ray, **options) as runner:
        for file, results in zip(files, runner.run_many(checked), strict=True):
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
