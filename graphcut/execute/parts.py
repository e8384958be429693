"""Running the parts of a split, in the child process or in a Ray actor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphcut.ort import child
from graphcut.ort.assignment import Assignment
from graphcut.ort.native import explain
from graphcut.ort.providers import Provider


@dataclass(frozen=True)
class LoadablePart:
    """One part, ready to load."""

    name: str
    spec: child.Spec
    inputs: list[str]
    #: The session's name for each output.
    outputs: dict[str, str]
    after: list[str]
    #: Whether all that goes in and out is a tensor of numbers, which can stay on a device.
    numeric: bool
    optional: list[str]


@dataclass
class Record:
    """What the parts have done so far."""

    #: For each part that has been loaded on another provider than the CPU.
    assignments: dict[str, Assignment] = field(default_factory=dict)
    #: The values that went from one part to another without leaving their device.
    kept_on_device: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Held:
    """An `OrtValue`, in the memory of the provider that computed it or in the host's."""

    value: Any
    provider: Provider

    @property
    def on_device(self) -> bool:
        return bool(self.value.device_name().lower() != "cpu")


def _to_host(value: Any) -> Any:
    return value.value.numpy() if isinstance(value, _Held) else value


class _Loaded:
    def __init__(
        self, loadable: Sequence[LoadablePart], outputs: Sequence[str], keep: bool
    ) -> None:
        self.loadable, self.outputs, self.record = loadable, outputs, Record()
        self._last_reader = {name: at for at, part in enumerate(loadable) for name in part.inputs}
        self._last_reader |= dict.fromkeys(outputs, len(loadable))
        self._read_on = {(n, p.spec.provider) for p in loadable if p.numeric for n in p.inputs}
        self._keep = keep
        self._sessions = [self._open(part) if keep else None for part in loadable]

    def _open(self, part: LoadablePart) -> Any:
        try:
            session, assignment = child.open_assigned(part.spec)
        except Exception as error:
            raise RuntimeError(f"part '{part.name}' does not load: {explain(error)}") from None
        if assignment:
            self.record.assignments[part.name] = assignment
        return session

    def run(self, values: dict[str, Any]) -> dict[str, Any]:
        for at, (part, kept) in enumerate(zip(self.loadable, self._sessions, strict=True)):
            session = kept or self._open(part)
            self._sessions[at] = session if self._keep else None
            try:
                # A value on a device would keep its session's memory alive.
                values |= self._run_part(part, session, values, may_bind=self._keep)
            except Exception as error:
                if not part.spec.provider.survives_errors:
                    self._sessions[at] = None  # the next run opens it again
                raise RuntimeError(f"part '{part.name}' does not run: {explain(error)}") from None
            del session
            for name in [name for name in values if self._last_reader.get(name, -1) <= at]:
                del values[name]
        return {name: _to_host(values[name]) for name in self.outputs}

    def _run_part(
        self, part: LoadablePart, session: Any, values: Mapping[str, Any], may_bind: bool
    ) -> dict[str, Any]:
        feeds = {name: values[name] for name in part.inputs if name in values}
        provider = part.spec.provider
        memory = provider.traits.memory
        # A binding cannot override a default.
        if not (may_bind and memory and part.numeric and feeds.keys().isdisjoint(part.optional)):
            on_host = {name: _to_host(value) for name, value in feeds.items()}
            results = session.run(list(part.outputs.values()), on_host)
            return dict(zip(part.outputs, results, strict=True))
        binding = session.io_binding()
        for name, value in feeds.items():
            # A session cannot read the memory of a provider that it does not have.
            if isinstance(value, _Held) and (value.provider == provider or not value.on_device):
                binding.bind_ortvalue_input(name, value.value)
                if value.on_device and name not in self.record.kept_on_device:
                    self.record.kept_on_device.append(name)
            else:
                binding.bind_cpu_input(name, _to_host(value))
        for name, fetched in part.outputs.items():
            if (name, provider) in self._read_on:
                binding.bind_output(fetched, memory, provider.device_id or 0)
            else:
                binding.bind_output(fetched)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        results = [_Held(value, provider) for value in binding.get_outputs()]
        return dict(zip(part.outputs, results, strict=True))


_loaded: list[_Loaded] = []


def load(loadable: Sequence[LoadablePart], outputs: Sequence[str], keep: bool) -> None:
    """Load all parts now if `keep`; or else each just for as long as it runs."""
    _loaded[:] = [_Loaded(loadable, outputs, keep)]


def run(values: dict[str, Any]) -> dict[str, Any]:
    return _loaded[0].run(values)


def record() -> Record:
    return _loaded[0].record
