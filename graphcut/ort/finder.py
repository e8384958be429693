"""From a provider's name to one that is known to work, and the child process that runs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from graphcut.errors import CheckError, InputError, nearest
from graphcut.ir.proto import pb
from graphcut.ort import devices, trial
from graphcut.ort.providers import AUTO, CPU, PREFERRED, TRAITS, Environment, Provider
from graphcut.ort.worker import RunError, Worker
from graphcut.storage.guard import writing
from graphcut.storage.temporary import temporary_folder


@dataclass(frozen=True)
class Setup:
    """The user's choices for running models, apart from the provider's name."""

    environment: Environment = field(default_factory=Environment)
    #: For every provider but the CPU, or as `NAME:KEY` for one.
    options: Mapping[str, str] = field(default_factory=dict)

    def provider(self, name: str) -> Provider:
        """Return a provider that has not been tried."""
        kind, options = name.partition(":")[0], {}
        for scoped, value in sorted(self.options.items(), key=lambda item: ":" in item[0]):
            scope, _, key = scoped.rpartition(":")
            if name != CPU and scope.lower() in ("", kind, name):
                options[key] = value
        return Provider(name, self.environment, tuple(options.items()))

    def check_used(self, names: Iterable[str]) -> None:
        """Refuse options that no provider in `names` would get."""
        named = {n for name in names for n in (name, name.partition(":")[0])} - {AUTO, CPU}
        if not named and (self.options or self.environment.plugins):
            flag = "--provider-option" if self.options else "--plugin"
            raise InputError(f"{flag} is for a provider other than the CPU; name the provider too")
        for key in self.options:
            if (scope := key.rpartition(":")[0].lower()) and scope not in named:
                raise InputError(f"the option '{key}' is for {scope}, which is not used")


class Finder:
    """Tries each provider once."""

    def __init__(self, setup: Setup, own: Worker | None = None) -> None:
        """`own` is the worker for graphcut's own environment, if there is one already."""
        self.setup = setup
        self._workers = {"": own or Worker()}
        self._releases: dict[Environment, str] = {}
        self._cuda: dict[Environment, bool] = {}
        self._tried: dict[Provider, tuple[Provider, bool] | RunError] = {}

    def worker(self, environment: Environment) -> Worker:
        return self._workers.setdefault(environment.python, Worker(environment.python))

    def find(self, name: str) -> Provider:
        """Return a provider. Raises if it does not work; `auto` takes the CPU where CUDA is absent."""
        if name != AUTO:
            return self._working(self.setup.provider(name))
        found = self.attempt(preferred := self.setup.provider(PREFERRED))
        if not isinstance(found, RunError):
            return found[0]
        if self._has_cuda(preferred.environment):
            raise CheckError(
                f"a GPU and NVIDIA's libraries are installed, but CUDA does not work: {found}\n"
                "mend that, or use the CPU with --provider cpu"
            )
        return self.find(CPU)

    def _has_cuda(self, environment: Environment) -> bool:
        if environment not in self._cuda:
            self._cuda[environment] = False
            with suppress(RunError):
                self._cuda[environment] = self.worker(environment).call(devices.cuda_is_installed)
        return self._cuda[environment]

    @property
    def own_cpu(self) -> Provider:
        """The CPU of graphcut's own onnxruntime, whatever `--python` says."""
        return self._working(Provider(CPU, replace(self.setup.environment, python="", plugins=())))

    def _working(self, provider: Provider) -> Provider:
        if provider == Provider(CPU):  # a trial would only slow every command down
            return provider
        found = self.attempt(provider)
        if isinstance(found, RunError):
            self.check_name(provider.name)
            raise CheckError(provider.missing(str(found)))
        return found[0]

    def check(self, names: Sequence[str], may_run: bool) -> None:
        """Refuse mistakes in the options. A provider that is only missing is no mistake."""
        self.setup.check_used(names)
        environment = self.setup.environment
        if may_run:
            if environment != Environment():
                self.release(environment)
            for name in names:
                self.check_name(name)

    def check_name(self, name: str) -> None:
        """Refuse a name that no provider has: it is a typing mistake, and not one to install."""
        provider, environment = self.setup.provider(name), self.setup.environment
        if provider.kind in (AUTO, *TRAITS) or environment.plugins:
            return
        self.release(environment)
        try:
            known = self.worker(environment).call(devices.is_known, provider)
        except RunError:
            return
        if not known:
            raise InputError(
                f"unknown provider '{name}'{nearest(provider.kind, TRAITS)}\n`graphcut providers` "
                "lists them; for another, install its onnxruntime-ep-* package or give --plugin"
            )

    def release(self, environment: Environment) -> str:
        """Return onnxruntime's version. Raises if the environment cannot run sessions."""
        if environment not in self._releases:
            worker = self.worker(environment)
            try:
                release = worker.call(trial.release)
            except RunError as error:
                oldest = ".".join(map(str, trial.OLDEST))
                raise CheckError(
                    f"{environment.python or 'this Python'} cannot run models: {error}\nit needs "
                    f"Python 3.10 or later, with numpy and onnxruntime {oldest} or later installed"
                ) from None
            for library in environment.custom_ops:
                try:
                    worker.call(trial.load_custom_ops, library)
                except RunError as error:
                    raise InputError(f"cannot load custom ops from {library}: {error}") from None
            self._releases[environment] = release
        return self._releases[environment]

    def attempt(self, provider: Provider) -> tuple[Provider, bool] | RunError:
        """Return the provider and whether it took a node of the trial model, or why it fails."""
        if provider not in self._tried:
            self.release(provider.environment)
            with temporary_folder() as folder:
                with writing(model := folder / "trial.onnx"):
                    model.write_bytes(_trial_model().SerializeToString())
                try:
                    self._tried[provider] = self.worker(provider.environment).call(
                        trial.tried, provider, str(model), str(folder)
                    )
                except RunError as error:
                    self._tried[provider] = error
        return self._tried[provider]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


def _trial_model() -> pb.ModelProto:
    proto = pb.ModelProto(ir_version=8, opset_import=[pb.OperatorSetIdProto(version=17)])
    graph, element = proto.graph, pb.TensorProto.FLOAT
    graph.name = "trial"
    graph.initializer.add(name="w", data_type=element, dims=trial.SHAPE, float_data=[2])
    graph.node.add(op_type="Conv", input=["x", "w"], output=["h"])
    graph.node.add(op_type="MatMul", input=["h", "x"], output=["y"])
    for value in (graph.input.add(name="x"), graph.output.add(name="y")):
        value.type.tensor_type.elem_type = element
        for size in trial.SHAPE:
            value.type.tensor_type.shape.dim.add(dim_value=size)
    return proto
