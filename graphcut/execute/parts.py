"""Running the parts of a split, in the child process or in a Ray actor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphcut.ort import child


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


def run_part(
    part: LoadablePart, session: Any, values: Mapping[str, Any], keep_on_device: bool
) -> dict[str, Any]:
    feeds = {name: values[name] for name in part.inputs if name in values}
    fetched = list(part.outputs.values())
    # A binding cannot override a default.
    if keep_on_device and part.numeric and feeds.keys().isdisjoint(part.optional):
        binding = session.io_binding()
        for name, value in feeds.items():
            if isinstance(value, child.ort().OrtValue):
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, value)
        for name in fetched:
            binding.bind_output(
                name, part.spec.provider.partition(":")[0], child.device_id(part.spec.provider)
            )
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        results = binding.get_outputs()
    else:
        results = session.run(fetched, {name: to_host(value) for name, value in feeds.items()})
    return dict(zip(part.outputs, results, strict=True))


def to_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, child.ort().OrtValue) else value


class _Loaded:
    def __init__(
        self, loadable: Sequence[LoadablePart], outputs: Sequence[str], keep: bool
    ) -> None:
        self.loadable, self.outputs = loadable, outputs
        self.last_reader = {name: at for at, part in enumerate(loadable) for name in part.inputs}
        self.last_reader |= dict.fromkeys(outputs, len(loadable))
        self.sessions = [_open(part) if keep else None for part in loadable]


_loaded: list[_Loaded] = []


def _open(part: LoadablePart) -> Any:
    try:
        return child.open_session(part.spec)
    except Exception as error:
        raise RuntimeError(f"part '{part.name}' does not load: {child.explain(error)}") from None


def load(loadable: Sequence[LoadablePart], outputs: Sequence[str], keep: bool) -> None:
    """Load all parts now if `keep`; or else each just for as long as it runs."""
    _loaded[:] = [_Loaded(loadable, outputs, keep)]


def run(values: dict[str, Any]) -> dict[str, Any]:
    (loaded,) = _loaded
    for at, (part, kept) in enumerate(zip(loaded.loadable, loaded.sessions, strict=True)):
        session = kept or _open(part)
        try:
            # A value on a device would keep its session's memory alive.
            values |= run_part(part, session, values, keep_on_device=kept is not None)
        except Exception as error:
            raise RuntimeError(f"part '{part.name}' does not run: {child.explain(error)}") from None
        del session
        for name in [name for name in values if loaded.last_reader.get(name, -1) <= at]:
            del values[name]
    return {name: to_host(values[name]) for name in loaded.outputs}
