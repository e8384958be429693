"""Sessions of models, on a provider that is known to work."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from graphcut.errors import CheckError, InputError
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ort import child
from graphcut.ort.adapt import NARROW, Seeds, adapted, left_on_disk, unseeded, wide_name
from graphcut.ort.assignment import Assignment
from graphcut.ort.finder import Finder, Setup
from graphcut.ort.machine import is_large
from graphcut.ort.providers import AUTO, CPU, Provider, Use
from graphcut.ort.worker import RunError, Worker
from graphcut.storage.guard import writing
from graphcut.storage.temporary import temporary_folder
from graphcut.storage.write import write_view

Values = dict[str, Any]

_T = pb.TensorProto


def element_named(name: str) -> int:
    """Return the element type in onnxruntime's `tensor(float)` or `float`, or else 0."""
    plain = name.removeprefix("tensor(").removesuffix(")").upper()
    return _T.DataType.Value(plain) if plain in _T.DataType.keys() else 0  # noqa: SIM118


def parse_type(words: str) -> pb.TypeProto:
    """Read onnxruntime's spelling of a type, such as `seq(map(int64,tensor(float)))`."""
    proto = inner = pb.TypeProto()
    tokens = iter(re.findall(r"\w+", words))
    for token in tokens:
        if token == "seq":
            inner = inner.sequence_type.elem_type
        elif token == "optional":
            inner = inner.optional_type.elem_type
        elif token == "map":
            inner.map_type.key_type = element_named(next(tokens))
            inner = inner.map_type.value_type
        elif element := element_named(token):
            inner.tensor_type.elem_type = element
    return proto


@dataclass
class Session:
    _worker: Worker
    _key: int
    _inputs: set[str]
    #: For each output of a type that numpy lacks, the name of its float32 copy.
    _wide: dict[str, str]
    #: What onnxruntime infers for each output: its type in words, and its shape.
    declared: dict[str, tuple[str, list[Any]]]
    #: A scratch folder that lives as long as the session.
    folder: Path
    #: Which nodes the provider took; None on the CPU.
    assignment: Assignment | None
    load_seconds: float

    def __post_init__(self) -> None:
        self._start = self._worker.starts

    @property
    def lost(self) -> bool:
        """Whether its process has died."""
        return not self._worker.running or self._worker.starts != self._start

    def run(self, values: Mapping[str, Any], names: Sequence[str] | None = None) -> Values:
        """Run on those of `values` that are inputs; return the outputs in `names`, or all."""
        wanted = list(dict.fromkeys(self.declared if names is None else names))
        feeds, fetched = self._feeds(values), [self._wide.get(name, name) for name in wanted]
        return dict(
            zip(wanted, self._worker.call(child.run, self._key, feeds, fetched), strict=False)
        )

    def time(self) -> tuple[float, float]:
        """Run on the inputs that its worker holds; return what `meter.timed` does."""
        return self._worker.call(child.time_run, self._key)

    def time_cold(self, files: Collection[str]) -> float | None:
        return self._worker.call(child.time_cold_run, self._key, files)

    def _feeds(self, values: Mapping[str, Any]) -> Values:
        return {name: value for name, value in values.items() if name in self._inputs}

    def profile(self) -> list[child.Step]:
        return self._worker.call(child.profile, self._key)


class Runtime:
    """Opens sessions, in one child process for each environment."""

    def __init__(
        self,
        requested: str = AUTO,
        seed: int = 0,
        setup: Setup | None = None,
        own: Worker | None = None,
    ) -> None:
        #: The name of the provider, as the user gave it.
        self.requested, self.seed = requested, seed
        self.finder = Finder(setup or Setup(), own)
        self._chosen: Provider | None = None
        self._unmatched: Collection[str] = ()
        self._keys = itertools.count()

    def pair(self, reference: Sequence[Model], candidates: Sequence[Model]) -> None:
        """Make the random ops of two sides draw the same numbers."""
        ours, theirs = (
            {node.output[0] for model in side for node in unseeded(model.proto)}
            for side in (reference, candidates)
        )
        self._unmatched = ours ^ theirs if ours - theirs and theirs - ours else ()

    @property
    def provider(self) -> Provider:
        """The provider that sessions use by default. Raises if the one named does not work."""
        return self._chosen or self.find(self.requested)

    def use(self, provider: Provider) -> None:
        self._chosen = provider

    def find(self, name: str) -> Provider:
        """Return a provider of the environment that the user chose. Raises if it does not work."""
        return self.finder.find(name)

    @property
    def host(self) -> Provider:
        """The CPU provider in the environment of `provider`."""
        if self._chosen and not self._chosen.environment.python:
            return self.finder.own_cpu
        return self.find(CPU)

    @property
    def worker(self) -> Worker:
        """The child process of the environment that the user chose."""
        return self.finder.worker(self.finder.setup.environment)

    @contextmanager
    def open_for_facts(
        self, model: Model, *, expose: Collection[str] = (), profile: bool = False
    ) -> Iterator[Session]:
        """Load a model on the CPU or, if it loads only there, on the provider."""
        with ExitStack() as stack:
            open_on = partial(self.open, model, expose=expose, profile=profile)
            try:
                session = stack.enter_context(open_on(provider=self.host))
            except RunError as error:
                try:
                    if error.out_of_memory or self.provider.is_host:
                        raise
                except CheckError:
                    raise error from None
                session = stack.enter_context(open_on())
            yield session

    @contextmanager
    def open(
        self,
        model: Model,
        optimise: str = "off",
        *,
        expose: Collection[str] = (),
        profile: bool = False,
        save: bool = False,
        saved: child.Saved = "weights",
        packs: bool = True,
        provider: Provider | None = None,
        reasons: bool = False,
        use: Use = "check",
        worker: Worker | None = None,
    ) -> Iterator[Session]:
        """Load a model, with the values in `expose` as further outputs.

        With `save`, the session's folder gets the optimised model as `optimised.onnx`.
        Large weights stay mapped and unpacked, unless `use` asks for a session as users open it.
        """
        provider = provider or self.provider
        key, worker = next(self._keys), worker or self.finder.worker(provider.environment)
        as_is = use in ("stock", "once") or (save and saved != "places")
        lean = provider.is_host and not as_is and is_large(model.weight_bytes())
        # A model that has no file is written for the session, and need not bring its weights along.
        if lean or saved == "places" or (provider.is_host and not (as_is or model.path)):
            model = left_on_disk(model, viewed=lean)
        cleanup = ExitStack()
        scratch = cleanup.enter_context(temporary_folder())

        def load(proto: pb.ModelProto | None) -> child.Loaded:
            path, data = str(scratch / "model.onnx"), ""
            if proto is not None:
                with writing(Path(path)):
                    data = write_view(proto, Path(path))
            spec = child.Spec(
                path if proto is not None else os.path.abspath(model.path or ""),
                provider,
                optimise,
                data,
                profile=str(scratch) if profile else "",
                save=str(scratch / "optimised.onnx") if save else "",
                saved=saved,
                packs=packs and not lean,
                use="measure" if profile else use,
                reasons=reasons,
            )
            try:
                return worker.call(child.load, key, spec)
            except RunError as error:
                if not save or error.crashed or error.out_of_memory:
                    raise
                # If it loads without saving, the fault is not the model's: the disk may be full.
                worker.call(child.load, key, replace(spec, save=""))
                raise InputError(f"cannot write the optimised model: {error}") from None

        try:
            inputs = {value.name for value in model.feedable}
            seeds = None if use == "stock" else Seeds(self.seed, self._unmatched)
            loaded = load(adapted(model, seeds, expose))
            declared = loaded.declared
            narrow = [name for name, (kind, _) in declared.items() if element_named(kind) in NARROW]
            if narrow:
                worker.call(child.close, key)
                load(adapted(model, seeds, expose, narrow))
            wide = {name: wide_name(name) for name in narrow}
            yield Session(
                worker, key, inputs, wide, declared, scratch, loaded.assignment, loaded.seconds
            )
        finally:
            with cleanup, suppress(RunError):
                if worker.running:
                    worker.call(child.close, key)

    def close(self) -> None:
        self.finder.close()
