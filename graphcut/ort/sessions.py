"""Sessions of models, on a provider that is known to work."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphcut.errors import CheckError, InputError
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ort import child
from graphcut.ort.adapt import NARROW, Seeds, adapted, unseeded, wide_name
from graphcut.ort.worker import RunError, Worker
from graphcut.storage.staging import writing
from graphcut.storage.temporary import temporary_folder
from graphcut.storage.write import write_view

Values = dict[str, Any]

_T = pb.TensorProto


def check_provider_name(provider: str, auto: bool = True) -> str:
    name = provider.strip().lower()
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name) and not (auto and name == "auto"):
        raise InputError(
            f"unknown provider '{provider}'\nchoose {'auto, ' * auto}cpu, cuda or cuda:N"
        )
    return name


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

    def run(self, values: Mapping[str, Any], names: Sequence[str] | None = None) -> Values:
        """Run on those of `values` that are inputs; return the outputs in `names`, or all."""
        wanted = list(dict.fromkeys(self.declared if names is None else names))
        feeds = {name: value for name, value in values.items() if name in self._inputs}
        fetched = [self._wide.get(name, name) for name in wanted]
        return dict(
            zip(wanted, self._worker.call(child.run, self._key, feeds, fetched), strict=False)
        )

    def seconds(self, feeds: Values) -> float:
        return self._worker.call(child.quickest_run, self._key, feeds)

    def profile(self) -> list[child.Step]:
        return self._worker.call(child.profile, self._key)


@dataclass
class Runtime:
    """Opens sessions in one child process."""

    requested: str = "auto"
    seed: int = 0
    _unmatched: Collection[str] = ()
    worker: Worker = field(default_factory=Worker)
    _gpus: dict[str, str | RunError] = field(default_factory=dict)
    _keys: Iterator[int] = field(default_factory=itertools.count)

    def pair(self, reference: Model, candidates: Sequence[Model]) -> None:
        """Make the random ops of two sides draw the same numbers."""
        ours, theirs = (
            {node.output[0] for model in side for node in unseeded(model.proto)}
            for side in ([reference], candidates)
        )
        self._unmatched = ours ^ theirs if ours - theirs and theirs - ours else ()

    @property
    def provider(self) -> str:
        """The provider that sessions use. Raises if the user named one that does not work."""
        if self.requested == "auto":
            return "cpu" if isinstance(self._gpu("cuda"), RunError) else "cuda"
        self.device(self.requested)
        return self.requested

    def device(self, provider: str) -> str:
        """Return the name of a provider's device. Raises if the provider does not work."""
        name = "CPU" if provider == "cpu" else self._gpu(provider)
        if isinstance(name, RunError):
            raise CheckError(
                f"CUDA does not work here: {name}\n"
                "it needs an NVIDIA GPU, its driver and graphcut's cuda extra; nothing ran on the CPU instead"
            )
        return name

    def _gpu(self, provider: str) -> str | RunError:
        if provider not in self._gpus:
            try:
                self._gpus[provider] = self.worker.call(child.gpu_name, provider)
                with self.open(_probe(), provider=provider) as session:
                    session.run({})
            except RunError as error:
                self._gpus[provider] = error
        return self._gpus[provider]

    @contextmanager
    def open(
        self,
        model: Model,
        optimise: str = "off",
        *,
        expose: Collection[str] = (),
        profile: bool = False,
        save: bool = False,
        provider: str | None = None,
    ) -> Iterator[Session]:
        """Load a model, with the values in `expose` as further outputs.

        With `save`, the session's folder gets the optimised model as `optimised.onnx`.
        """
        provider = provider or self.provider
        key = next(self._keys)
        cleanup = ExitStack()
        scratch = cleanup.enter_context(temporary_folder())

        def load(proto: pb.ModelProto | None) -> dict[str, tuple[str, list[Any]]]:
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
            )
            try:
                return self.worker.call(child.load, key, spec)
            except RunError as error:
                if not save or error.crashed or error.out_of_memory:
                    raise
                # If it loads without saving, the fault is not the model's: the disk may be full.
                self.worker.call(child.load, key, replace(spec, save=""))
                raise InputError(f"cannot write the optimised model: {error}") from None

        try:
            inputs = {value.name for value in model.feedable}
            seeds = Seeds(self.seed, self._unmatched)
            declared = load(adapted(model, seeds, expose))
            narrow = [name for name, (kind, _) in declared.items() if element_named(kind) in NARROW]
            if narrow:
                self.worker.call(child.close, key)
                load(adapted(model, seeds, expose, narrow))
            wide = {name: wide_name(name) for name in narrow}
            yield Session(self.worker, key, inputs, wide, declared, scratch)
        finally:
            with cleanup, suppress(RunError):
                if self.worker.running:
                    self.worker.call(child.close, key)

    def close(self) -> None:
        self.worker.close()


def _probe() -> Model:
    """Return a model whose run shows that a provider computes."""
    proto = pb.ModelProto(ir_version=8, opset_import=[pb.OperatorSetIdProto(version=17)])
    proto.graph.name = "probe"
    proto.graph.initializer.add(name="x", data_type=_T.FLOAT, dims=[1, 1, 1], float_data=[2])
    proto.graph.node.add(op_type="Conv", input=["x", "x"], output=["h"])
    proto.graph.node.add(op_type="MatMul", input=["h", "x"], output=["y"])
    proto.graph.output.add(name="y")
    return Model(proto)
