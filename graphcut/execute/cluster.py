"""The parts as Ray actors. Ray does the scheduling, the transport and the restarts."""

from __future__ import annotations

import copy
import logging
import math
import operator
import os
import pkgutil
import socket
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from unittest import mock
from urllib.parse import urlsplit

from graphcut import progress
from graphcut.errors import CheckError, GraphcutError, InputError
from graphcut.execute import parts as running
from graphcut.execute.gate import Gate
from graphcut.execute.parts import LoadablePart, Record
from graphcut.ort.finder import Finder, Setup
from graphcut.ort.native import explain
from graphcut.ort.providers import AUTO, CPU, PREFERRED, Environment, Provider
from graphcut.ort.sessions import Values
from graphcut.ort.worker import Worker
from graphcut.storage.guard import data_files
from graphcut.storage.temporary import temporary_folder

LOCAL = "local"
#: The releases on which `_PATCHES` are tested. The ray extra in pyproject.toml has the same range.
TESTED_RAY = "2.61"
#: Private names of Ray, and what replaces each while a local instance starts.
_PATCHES = {
    # With no dashboard, the API server only gathers usage statistics. Even with those off it
    # queries the cloud providers' metadata addresses, so it is not started.
    "ray._private.node.Node.start_api_server": lambda *_, **__: None,
    # With clusters enabled, Ray replaces the loopback address with a network address.
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
}
#: How often a dead actor is restarted: enough for a lost machine, few for a part that crashes.
_RESTARTS = 3
#: How long Ray may take to find a place for an actor, at the start or after its death.
_PLACING_SECONDS = 300
#: How often a wait checks that the cluster still has a GPU; also the timeout for connecting.
_POLL_SECONDS = 5
#: The share of a GPU that trying a provider reserves: little, as other parts may hold the rest.
_TRIAL_SHARE = 0.001


def _installed(
    environment: Environment, libraries: Mapping[str, bytes], folder: Path
) -> Environment:
    """Return the environment with copies of those libraries that this machine lacks."""
    here = {}
    for number, (name, content) in enumerate(libraries.items()):
        # The original comes first, as it may need the files beside it.
        if not (os.path.isfile(name) and Path(name).read_bytes() == content):
            (file := folder / f"library{number}" / Path(name).name).parent.mkdir()
            file.write_bytes(content)
            here[name] = str(file)
    return replace(
        environment,
        plugins=tuple(here.get(name, name) for name in environment.plugins),
        custom_ops=tuple(here.get(name, name) for name in environment.custom_ops),
    )


def _hide_gpus_unless_reserved(provider: Provider) -> None:
    """Ray leaves all GPUs visible to a process that reserves none."""
    if not provider.needs_ray_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _find(name: str, setup: Setup, libraries: Mapping[str, bytes]) -> Provider | GraphcutError:
    """Try a provider on a machine of the cluster."""
    with temporary_folder() as folder:
        there = replace(setup, environment=_installed(setup.environment, libraries, folder))
        try:
            with closing(Finder(there)) as finder:
                return replace(finder.find(name), environment=setup.environment)
        except GraphcutError as error:
            return error


class _Part:
    """One actor. It gets its files by value, as the machine that it lands on may not have them."""

    def __init__(
        self,
        part: LoadablePart,
        libraries: Mapping[str, bytes],
        *contents: bytes,
        names: Sequence[str] = (),
    ) -> None:
        spec, environment = part.spec, part.spec.provider.environment
        _hide_gpus_unless_reserved(spec.provider)
        self._call: Any = Worker(environment.python).call if environment.python else operator.call
        self._error = ""
        # The files last as long as the actor, which may have to open its session again.
        self._files = ExitStack()
        folder = self._files.enter_context(temporary_folder())
        for name, content in zip(names, contents, strict=True):
            path = folder / "part" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        if names:
            spec = replace(spec, path=str(folder / "part" / names[0]), data_folder="")
        provider = replace(spec.provider, environment=_installed(environment, libraries, folder))
        alone = replace(part, spec=replace(spec, provider=provider))
        try:
            self._call(running.load, [alone], list(part.outputs), True)
        except Exception as error:  # raised here, it would count as the actor's death
            self._error = str(error)

    def pid(self) -> int:
        return os.getpid()

    def record(self) -> Record:
        if self._error:
            raise RuntimeError(self._error)
        record: Record = self._call(running.record)
        return record

    def run(self, names: Sequence[str], *values: Any) -> list[Any]:
        """Return the outputs, then a token for control edges; such tokens follow the inputs."""
        if self._error:
            raise RuntimeError(self._error)
        return [*self._call(running.run, dict(zip(names, values, strict=False))).values(), None]


def _gpu_share(parts: int, free: float) -> float:
    """Return what each part reserves, so that all of them fit on the GPUs that are free."""
    whole = math.floor(free + 2 * _TRIAL_SHARE)  # a trial's share may not be back yet
    if not whole and free < parts * _TRIAL_SHARE:
        raise CheckError("all GPUs of the Ray cluster are reserved; nothing ran on the CPU instead")
    share = 1 / math.ceil(parts / whole) if whole else free / parts
    return math.floor(share / _TRIAL_SHARE) * _TRIAL_SHARE


def _check_patches(version: str) -> None:
    """Refuse a Ray on which a local instance might not stay on loopback."""
    advice = f"install ray=={TESTED_RAY}.*, or give --ray the address of a cluster"
    if not version.startswith(f"{TESTED_RAY}."):
        raise CheckError(f"a local instance is not tested on Ray {version}\n{advice}")
    for name in _PATCHES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise CheckError(
                f"Ray {version} has no {name}, which keeps a local instance off the network\n{advice}"
            ) from None


def _connect(ray: Any, address: str) -> None:
    quiet = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    if address != LOCAL:
        place = urlsplit(address if "://" in address else f"//{address}")
        if place.port:  # Ray would keep trying for many minutes
            socket.create_connection((place.hostname, place.port), _POLL_SECONDS).close()
        ray.init(address, **quiet)
        return
    with ExitStack() as patches:
        for name, replacement in _PATCHES.items():
            patches.enter_context(mock.patch(name, replacement))
        # ENABLE_RAY_CLUSTER again, for the processes that Ray starts.
        patches.enter_context(mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
        ray.init(LOCAL, _node_ip_address="127.0.0.1", include_dashboard=False, **quiet)


#: A process has one connection to Ray. If graphcut opened it, the last of these closes it.
_sharing: set[Cluster] = set()
_connecting = threading.RLock()


class Cluster:
    """A connection to Ray: the caller's own, one to `address`, or a new instance on loopback."""

    def __init__(self, address: str, gate: Gate, setup: Setup) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray\ninstall graphcut with its ray extra") from None
        self._ray: Any = ray
        self._gate, self._setup = gate, setup
        self.actors: list[Any] = []
        self._loadable: Sequence[LoadablePart] = ()
        self._outputs: Sequence[str] = ()
        #: References to the parts' files, which a restarted actor needs again.
        self._files: list[list[Any]] = []
        with _connecting:
            is_new = not ray.is_initialized()
            self._local = is_new and address == LOCAL
            if self._local:
                _check_patches(ray.__version__)
            if is_new:
                progress.step("starting Ray")
                _sharing.clear()
                try:
                    _connect(ray, address)
                except Exception as error:  # Ray has no common class for these
                    reason = explain(error)
                    raise CheckError(f"cannot reach Ray at {address}: {reason}") from None
            if is_new or _sharing:
                _sharing.add(self)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Guard calls to Ray, which would start a default instance if it had been shut down."""
        with self._gate.call():
            if not self._ray.is_initialized():
                raise CheckError("Ray was shut down while this Runner was open")
            yield

    @cached_property
    def _libraries(self) -> Any:
        """The content of the user's libraries by path, for machines that may not have them."""
        environment = self._setup.environment
        names = () if self._local else (*environment.plugins, *environment.custom_ops)
        return self._ray.put({name: Path(name).read_bytes() for name in names}) if names else {}

    def find(self, name: str) -> Provider:
        """Return a provider that works where Ray puts its parts. Which GPU is Ray's choice."""
        has_gpu = self._ray.cluster_resources().get("GPU", 0) >= 1
        name = CPU if name == AUTO and not has_gpu else name
        untried = self._setup.provider(PREFERRED if name == AUTO else name)
        if untried == Provider(CPU):
            return untried
        if untried.needs_ray_gpu:
            if not has_gpu:
                raise CheckError("the Ray cluster has no GPU; nothing ran on the CPU instead")
            name = name.partition(":")[0]
        progress.step(f"trying {untried.name}")
        gpus = _TRIAL_SHARE if untried.needs_ray_gpu else 0
        task = self._ray.remote(num_cpus=0, num_gpus=gpus)(_find)
        (found,) = self._get([task.remote(name, self._setup, self._libraries)], _PLACING_SECONDS)
        if isinstance(found, GraphcutError):
            raise found
        return cast(Provider, found)

    def start(self, loadable: Sequence[LoadablePart], outputs: Sequence[str]) -> Record:
        ray = self._ray
        self._loadable, self._outputs = loadable, outputs
        on_gpu = sum(part.spec.provider.needs_ray_gpu for part in loadable)
        share = _gpu_share(on_gpu, ray.available_resources().get("GPU", 0)) if on_gpu else 0
        # No CPU is reserved, as with more parts than cores some would never be placed.
        actor = ray.remote(num_cpus=0, max_restarts=_RESTARTS, max_task_retries=_RESTARTS)(_Part)
        for part in loadable:
            model = Path(part.spec.path)
            files = {}
            if not self._local:
                data = (os.path.relpath(f, model.parent) for f in sorted(data_files(model)))
                folder = part.spec.data_folder or model.parent
                files = {model.name: model} | {name: Path(folder, name) for name in data}
            contents = [ray.put(file.read_bytes()) for file in files.values()]
            self._files.append(contents)
            placed = actor.options(num_gpus=share if part.spec.provider.needs_ray_gpu else 0)
            self.actors.append(placed.remote(part, self._libraries, *contents, names=list(files)))
        progress.step("loading the parts")
        records = self._get([actor.record.remote() for actor in self.actors], _PLACING_SECONDS)
        return Record({part: found for r in records for part, found in r.assignments.items()})

    def run(self, samples: Iterable[Values]) -> Iterator[Values]:
        """Yield results in order, with at most one sample more in flight than there are parts."""
        pending: deque[Values] = deque()
        for values in samples:
            with self._connected():
                pending.append(self._submit(values))
            if len(pending) > len(self._loadable):
                yield self._collect(pending.popleft())
        while pending:
            yield self._collect(pending.popleft())

    def _submit(self, feeds: Values) -> Values:
        values = {name: self._ray.put(value) for name, value in feeds.items()}
        done: Values = {}
        for part, actor in zip(self._loadable, self.actors, strict=True):
            names = [name for name in part.inputs if name in values]
            waits = [*(values[name] for name in names), *(done[part] for part in part.after)]
            call = actor.run.options(num_returns=len(part.outputs) + 1)
            *results, done[part.name] = call.remote(names, *waits)
            values |= dict(zip(part.outputs, results, strict=True))
        return {"outputs": [values[name] for name in self._outputs], "done": list(done.values())}

    def _collect(self, refs: Values) -> Values:
        progress.step("running the parts")
        with self._connected():
            results = self._get([*refs["outputs"], *refs["done"]], math.inf)
            # Ray's arrays are read-only views of its object store, which is freed at shutdown.
            return dict(zip(self._outputs, copy.deepcopy(results), strict=False))

    def _get(self, refs: list[Any], seconds: float) -> list[Any]:
        """Wait for results. Give up after `seconds`, or if the cluster stays without a needed GPU."""
        ray, without_gpu = self._ray, 0
        gpus = any(part.spec.provider.needs_ray_gpu for part in self._loadable)
        while seconds > 0 and without_gpu < _PLACING_SECONDS:
            try:
                return list(ray.get(refs, timeout=_POLL_SECONDS))
            except ray.exceptions.GetTimeoutError:
                seconds -= _POLL_SECONDS
                lost = gpus and not ray.cluster_resources().get("GPU")
                without_gpu = without_gpu + _POLL_SECONDS if lost else 0
            except ray.exceptions.RayError as error:
                cause = str(getattr(error, "cause", None) or error).strip().splitlines()
                died = isinstance(error, ray.exceptions.RayActorError)
                raise CheckError(f"a Ray actor died: {cause[-1]}" if died else cause[-1]) from None
        raise CheckError(f"Ray found no place for a part within {_PLACING_SECONDS} seconds")

    def close(self) -> None:
        with _connecting:
            actors, self.actors = self.actors, []
            if self._ray.is_initialized():
                for actor in actors:
                    self._ray.kill(actor)
            if _sharing == {self}:
                self._ray.shutdown()
            _sharing.discard(self)
