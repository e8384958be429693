"""The parts as Ray actors. Ray does the scheduling, the transport and the restarts."""

from __future__ import annotations

import logging
import math
import os
import socket
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from graphcut import progress
from graphcut.errors import CheckError, InputError
from graphcut.execute.parts import LoadablePart, run_part
from graphcut.ort import child
from graphcut.ort.sessions import Values
from graphcut.storage.staging import data_files

LOCAL = "local"
_RESTARTS = 3
#: How long Ray may take to find a place for an actor, at the start or after its death.
_PLACING_SECONDS = 300
_POLL_SECONDS = 5


class _Part:
    """One actor. It gets its files by value, as the machine that it lands on may not have them."""

    def __init__(
        self, part: LoadablePart, model: Any, *data: Any, names: Sequence[str] = ()
    ) -> None:
        self._part, self._folder = part, tempfile.TemporaryDirectory(prefix="graphcut-")
        spec = part.spec
        if model is not None:
            for name, content in zip(names, (model, *data), strict=True):
                path = Path(self._folder.name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            spec = replace(spec, path=os.path.join(self._folder.name, names[0]), data_folder="")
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


class Cluster:
    """A connection to Ray: the caller's own, one to `address`, or a new instance on loopback."""

    def __init__(self, address: str) -> None:
        self._local = address == LOCAL
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray\ninstall graphcut with its ray extra") from None
        self._ray: Any = ray
        self._ours = not ray.is_initialized()
        self._local &= self._ours
        self.actors: list[Any] = []
        self._loadable: Sequence[LoadablePart] = ()
        self._outputs: Sequence[str] = ()
        if self._ours:
            progress.step("starting Ray")
            try:
                self._connect(address)
            except Exception as error:  # Ray has no common class for these
                raise CheckError(f"cannot reach Ray at {address}: {child.explain(error)}") from None

    def _connect(self, address: str) -> None:
        quiet = {"logging_level": logging.CRITICAL, "log_to_driver": False}
        if not self._local:
            place = urlsplit(address if "://" in address else f"//{address}")
            if place.port:  # Ray would keep trying for many minutes
                socket.create_connection((place.hostname, place.port), _POLL_SECONDS).close()
            self._ray.init(address, **quiet)
            return
        # With no dashboard, Ray's API server only gathers usage statistics. Even with those off
        # it asks the cloud providers' metadata addresses where it is, so it is not started.
        with (
            mock.patch("ray._private.node.Node.start_api_server"),
            # Unless clusters are off, here and in its processes, Ray swaps in a network address.
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        ):
            self._ray.init(LOCAL, _node_ip_address="127.0.0.1", include_dashboard=False, **quiet)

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
        # No CPU is reserved, or more parts than cores would wait for ever.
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
        flying: deque[Values] = deque()
        for values in samples:
            flying.append(self._submit(values))
            if len(flying) > len(self._loadable):
                yield self._collect(flying.popleft())
        while flying:
            yield self._collect(flying.popleft())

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
        results = self._get([*refs["outputs"], *refs["done"]], math.inf)
        # Ray's arrays are read-only views of its store, which goes with the instance.
        return {
            n: r.copy() if hasattr(r, "copy") else r
            for n, r in zip(self._outputs, results, strict=False)
        }

    def _get(self, refs: list[Any], seconds: float) -> list[Any]:
        """Wait for results. A part may take any time, but one that has no machine may not."""
        ray, homeless = self._ray, 0
        gpus = any(part.spec.provider == "cuda" for part in self._loadable)
        while seconds > 0 and homeless < _PLACING_SECONDS:
            try:
                return list(ray.get(refs, timeout=_POLL_SECONDS))
            except ray.exceptions.GetTimeoutError:
                seconds -= _POLL_SECONDS
                lost = gpus and not ray.cluster_resources().get("GPU")
                homeless = homeless + _POLL_SECONDS if lost else 0
            except ray.exceptions.RayError as error:
                cause = str(getattr(error, "cause", None) or error).strip().splitlines()
                died = isinstance(error, ray.exceptions.RayActorError)
                raise CheckError(f"a Ray actor died: {cause[-1]}" if died else cause[-1]) from None
        raise CheckError(f"Ray found no place for a part within {_PLACING_SECONDS} seconds")

    def close(self) -> None:
        for actor in self.actors:
            self._ray.kill(actor)
        self.actors = []
        if self._ours:
            self._ray.shutdown()
