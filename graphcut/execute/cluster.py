"""The parts as Ray actors. Ray does the scheduling, the transport and the restarts."""

from __future__ import annotations

import copy
import logging
import math
import os
import pkgutil
import socket
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from graphcut import progress
from graphcut.errors import CheckError, InputError
from graphcut.execute.gate import Gate
from graphcut.execute.parts import LoadablePart, run_part
from graphcut.ort import child
from graphcut.ort.sessions import Values
from graphcut.storage.staging import data_files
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


class _Part:
    """One actor. It gets its files by value, as the machine that it lands on may not have them."""

    def __init__(
        self, part: LoadablePart, model: Any, *data: Any, names: Sequence[str] = ()
    ) -> None:
        self._part = part
        if model is None:
            self._session = child.open_session(part.spec)
            return
        with temporary_folder() as folder:
            for name, content in zip(names, (model, *data), strict=True):
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            spec = replace(part.spec, path=str(folder / names[0]), data_folder="")
            self._session = child.open_session(spec)

    def pid(self) -> int:
        return os.getpid()

    def run(self, names: Sequence[str], *values: Any) -> list[Any]:
        """Return the outputs, then a token for control edges; such tokens follow the inputs."""
        feeds = dict(zip(names, values, strict=False))
        try:
            return [
                *run_part(self._part, self._session, feeds, keep_on_device=False).values(),
                None,
            ]
        except Exception as error:
            raise RuntimeError(
                f"part '{self._part.name}' does not run: {child.explain(error)}"
            ) from None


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

    def __init__(self, address: str, gate: Gate) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray\ninstall graphcut with its ray extra") from None
        self._ray: Any = ray
        self._gate = gate
        self.actors: list[Any] = []
        self._loadable: Sequence[LoadablePart] = ()
        self._outputs: Sequence[str] = ()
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
                    reason = child.explain(error)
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

    def providers(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """Return `cpu` or `cuda` for each part. Which GPU is Ray's choice."""
        has_gpu = self._ray.cluster_resources().get("GPU", 0) >= 1
        if not has_gpu and any(name.startswith("cuda") for name in wanted.values()):
            raise CheckError("the Ray cluster has no GPU; nothing ran on the CPU instead")
        return {
            part: "cuda" if has_gpu and name != "cpu" else "cpu" for part, name in wanted.items()
        }

    def start(self, loadable: Sequence[LoadablePart], outputs: Sequence[str]) -> None:
        ray = self._ray
        self._loadable, self._outputs = loadable, outputs
        on_gpu = sum(part.spec.provider == "cuda" for part in loadable)
        share = 1 / math.ceil(on_gpu / ray.cluster_resources()["GPU"]) if on_gpu else 0
        # No CPU is reserved, as with more parts than cores some would never be placed.
        actor = ray.remote(num_cpus=0, max_restarts=_RESTARTS, max_task_retries=_RESTARTS)(_Part)
        self._files = []  # a restarted actor needs them again
        for part in loadable:
            model = Path(part.spec.path)
            names = (
                []
                if self._local
                else [os.path.relpath(f, model.parent) for f in sorted(data_files(model))]
            )
            files = [model, *(Path(part.spec.data_folder or model.parent, name) for name in names)]
            contents = [None] if self._local else [ray.put(file.read_bytes()) for file in files]
            self._files.append(contents)
            placed = actor.options(num_gpus=share if part.spec.provider == "cuda" else 0)
            self.actors.append(placed.remote(part, *contents, names=[model.name, *names]))
        progress.step("loading the parts")
        self._get([actor.pid.remote() for actor in self.actors], _PLACING_SECONDS)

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
        gpus = any(part.spec.provider == "cuda" for part in self._loadable)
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
