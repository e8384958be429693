"""What a user's process pays for a model, in a session with no option changed."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graphcut import progress
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.stored import is_external, stored
from graphcut.measure.probe import Probe
from graphcut.ort import child
from graphcut.ort.providers import Use
from graphcut.ort.sessions import Session
from graphcut.ort.worker import RunError, Worker

#: The memory pattern takes its block in the second run, and the third shows the steady state.
RUNS = 3
#: Linux keeps no high-water mark of private memory, so it is sampled at this interval, in seconds.
_INTERVAL = 0.001
#: Short runs are repeated for this many seconds, and at most this often, to find the quickest.
_TIMING_SECONDS, _MOST_RUNS = 0.4, 200
#: After two runs of this many seconds, a third would tell nothing new.
_VERY_LONG_RUN = 2.0
#: A run says little if its threads waited for a core for this share of its time.
_WAITING = 0.1
_PRIVATE, _MAPPED = re.compile(rb"RssAnon:\s*(\d+)"), re.compile(rb"RssFile:\s*(\d+)")


@dataclass(frozen=True)
class ProcessMemory:
    """What a model adds to a process. Private memory is what the system cannot take back."""

    #: The most private bytes at any moment, from loading to the third run.
    private_bytes: int
    #: The most while loading, what the loaded session holds, and what the runs add to that.
    loading_bytes: int
    weights_bytes: int
    run_bytes: int
    #: Whether these are from a real process, and no estimates.
    measured: bool
    #: The pages of files that the runs touch. Processes share them, and the system can drop them.
    mapped_bytes: int | None = None
    file_bytes: int | None = None
    load_seconds: float | None = None
    #: The time of a run that has to read the mapped weights from the disk.
    cold_seconds: float | None = None


class Timing(NamedTuple):
    seconds: float
    #: Whether other work kept it from the cores.
    disturbed: bool


@dataclass(frozen=True)
class ProcessCost:
    #: None where the system does not tell, or the tensors are on a device.
    memory: ProcessMemory | None
    #: The quickest run.
    time: Timing


class _Sampler:
    """Watches a process's memory from outside, which onnxruntime cannot hold up."""

    def __init__(self, pid: int | None) -> None:
        self._status, self._most, self._lock = f"/proc/{pid}/status", 0, threading.Lock()
        self._empty = {key: self._read(key) for key in (_PRIVATE, _MAPPED)}
        #: Only Linux tells.
        self.works = bool(self._empty[_PRIVATE])

    def _read(self, key: re.Pattern[bytes]) -> int:
        with suppress(OSError), open(self._status, "rb", 0) as status:
            if found := key.search(status.read()):
                return int(found[1]) * 1024
        return 0

    def added(self, key: re.Pattern[bytes] = _PRIVATE) -> int:
        return max(self._read(key) - self._empty[key], 0)

    def most(self) -> int:
        """Return the most private bytes added so far."""
        with self._lock:
            self._most = max(self._most, self.added())
            return self._most

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        before = self._read(_PRIVATE)
        yield
        self._empty[_PRIVATE] += self._read(_PRIVATE) - before

    @contextmanager
    def sampling(self) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            while self.works and not done.wait(_INTERVAL):
                self.most()

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


class Process(ExitStack):
    """A new process with one model loaded. Its methods raise `RunError` if that does not run."""

    def __init__(self, probe: Probe, model: Model, use: Use = "stock") -> None:
        super().__init__()
        self._probe, self._model, self._use = probe, model, use
        provider = probe.provider or probe.runtime.host
        self._worker = self.enter_context(closing(Worker(provider.environment.python)))
        self._provider = provider
        self._session: Session | None = None

    def _hold(self, feeds: Mapping[str, Any]) -> None:
        names = {value.name for value in self._model.feedable}
        self._worker.call(child.hold, {n: value for n, value in feeds.items() if n in names})

    def warm_up(self) -> None:
        """Pay first for what a process takes once, whichever models it loads."""
        self._worker.call(child.warm_up)

    def load(self, feeds: Mapping[str, Any]) -> None:
        self._hold(feeds)
        self._sampler = _Sampler(self._worker.pid)
        opening = self._probe.runtime.open(
            self._model, "default", provider=self._provider, use=self._use, worker=self._worker
        )
        with self._sampler.sampling():
            self._session = self.enter_context(opening)
        self._loading, self._loaded = self._sampler.most(), self._sampler.added()

    def time(self) -> Timing:
        assert self._session
        seconds, waited = self._session.time()
        return Timing(seconds, waited > seconds * _WAITING)

    def cost(self, feeds: Mapping[str, Any] | None = None, runs: int = RUNS) -> ProcessCost:
        """Run on the inputs that it was loaded with, or on others. Memory is the most so far."""
        if feeds is not None:
            with self._sampler.leaving_out():
                self._hold(feeds)
        sampler, started = self._sampler, time.perf_counter()
        with sampler.sampling():
            times = [self.time() for _ in range(max(runs - 1, 1))]
        # Sampling would disturb the last run's time, and the arena keeps all that it takes.
        if runs > 1 and min(times).seconds < _VERY_LONG_RUN:
            times.append(self.time())
        most, mapped = sampler.most(), sampler.added(_MAPPED)
        after_runs = max(sampler.added(), most if most > self._loading else 0)
        while (
            time.perf_counter() - started < _TIMING_SECONDS and runs > 1 and len(times) < _MOST_RUNS
        ):
            times.append(self.time())
        if not (sampler.works and self._provider.is_host):
            return ProcessCost(None, min(times))
        assert self._session
        sizes = most, self._loading, self._loaded, max(after_runs - self._loaded, 0)
        memory = ProcessMemory(*sizes, True, mapped, load_seconds=self._session.load_seconds)
        return ProcessCost(memory, min(times))

    def with_cold_run(self, cost: ProcessCost) -> ProcessCost:
        tensors = (tensor for tensor, _ in walk.all_tensors(self._model.proto))
        files = {where.file for t in tensors if is_external(t) and (where := stored(t))}
        if not (files and cost.memory and self._session):
            return cost
        return replace(
            cost, memory=replace(cost.memory, cold_seconds=self._session.time_cold(files))
        )


def process_cost(probe: Probe, model: Model, cold_within: float = 0) -> ProcessCost | None:
    """Return what a model costs on the planning inputs, if it runs.

    A cold run is timed too if its private memory is within `cold_within`.
    """
    if not (probe.may_measure and probe.provider and probe.can_run(model)):
        return None
    progress.step("measuring a process with default options")
    with suppress(RunError), Process(probe, model) as process:
        process.load(probe.feeds)
        cost = process.cost()
        is_wanted = cost.memory and cost.memory.private_bytes < cold_within
        return process.with_cold_run(cost) if is_wanted else cost
    return None


def part_cost(probe: Probe, part: Model) -> int | None:
    """Return the private bytes that loading a part and running it once add to `run`'s process."""
    progress.step("measuring a part")
    with suppress(RunError), Process(probe, part, "once") as process:
        process.warm_up()
        process.load(probe.feeds)
        memory = process.cost(runs=1).memory
        return memory.private_bytes if memory else None
    return None
