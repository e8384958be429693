"""The options that mean the same in every command."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, get_args

from graphcut.errors import InputError
from graphcut.inputs.datasets import Feeds, sources

PathLike = str | os.PathLike[str]
Storage = Literal["keep", "external", "inline"]
#: Texts such as `logits:min-cosine=0.99`, or the limits by output: `{"logits": {"rtol": 0.01}}`.
Tolerances = str | Sequence[str] | Mapping[str, Mapping[str, float]]
#: The range of each limit.
_LIMITS = {
    "rtol": (0, math.inf, "is 0 or more"),
    "atol": (0, math.inf, "is 0 or more"),
    "min_cosine": (-1, 1, "lies between -1 and 1"),
    "min_top1": (0, 1, "is a share between 0 and 1"),
}


class RuntimeOptions(TypedDict, total=False):
    """How providers are set up, and in which environment."""

    provider_options: Mapping[str, object] | None
    plugins: PathLike | Sequence[PathLike] | None
    custom_ops: PathLike | Sequence[PathLike] | None
    python: PathLike | None


class InputOptions(RuntimeOptions, total=False):
    """On what, and where, a model runs."""

    feeds: Feeds | None
    dims: Mapping[str, int] | None
    provider: str
    seed: int
    #: Whether to gather what `write_page` draws, which may take further runs.
    charts: bool


class CheckOptions(InputOptions, total=False):
    """How results are compared."""

    rtol: float | None
    atol: float | None
    min_cosine: float | None
    min_top1: float | None
    tolerance: Tolerances | None


class WriteOptions(CheckOptions, total=False):
    """How a model is rewritten and written."""

    validate: bool
    pin: bool
    control_edges: Sequence[tuple[str, str]]
    storage: Storage
    dump_dir: PathLike | None


@dataclass(frozen=True)
class Settings:
    """A command's options, checked, with their defaults."""

    #: As `sources` lists them.
    feeds: Sequence[Any] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    provider: str = "auto"
    provider_options: Mapping[str, object] = field(default_factory=dict)
    plugins: PathLike | Sequence[PathLike] = ()
    custom_ops: PathLike | Sequence[PathLike] = ()
    python: PathLike | None = None
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    min_cosine: float | None = None
    min_top1: float | None = None
    tolerance: Tolerances = ()
    validate: bool = True
    pin: bool = True
    control_edges: Sequence[tuple[str, str]] = ()
    storage: Storage = "keep"
    dump_dir: PathLike | None = None
    charts: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any], allowed: type) -> Settings:
        """Return the settings for keyword arguments, which must be keys of `allowed`."""
        if unknown := options.keys() - allowed.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
        given = {name: value for name, value in options.items() if value is not None}
        given["feeds"] = sources(given.get("feeds", ()))
        return cls(**given)

    def __post_init__(self) -> None:
        sizes = self.dims.values() if isinstance(self.dims, Mapping) else [None]
        for valid, message in (
            (
                all(isinstance(n, numbers.Integral) for n in sizes),
                "dims map names to whole numbers",
            ),
            (isinstance(self.provider, str), "provider is a name, such as cpu"),
            (
                isinstance(self.provider_options, Mapping)
                and all(isinstance(key, str) for key in self.provider_options),
                "provider_options map names to values",
            ),
            (_are_paths(self.plugins), "plugins are a path, or a list of paths"),
            (_are_paths(self.custom_ops), "custom_ops are a path, or a list of paths"),
            (isinstance(self.python, str | os.PathLike | None), "python is a path"),
            (isinstance(self.seed, numbers.Integral), "--seed is a whole number"),
            *(
                (_between(getattr(self, key), low, high), f"--{key.replace('_', '-')} {rule}")
                for key, (low, high, rule) in _LIMITS.items()
            ),
            (self.validate in (True, False), "validate is True or False"),
            (self.pin in (True, False), "pin is True or False"),
            (_are_pairs(self.control_edges), "control_edges are pairs of node names"),
            (isinstance(self.dump_dir, str | os.PathLike | None), "dump_dir is a path"),
        ):
            if not valid:
                raise InputError(message)
        one_of("storage", self.storage, Storage)
        self.limits_by_output()

    def limits_by_output(self) -> list[tuple[str, dict[str, Any]]]:
        """Return each pattern of `tolerance`, with its limits."""
        given = [self.tolerance] if isinstance(self.tolerance, str) else self.tolerance
        if isinstance(given, Mapping) and all(isinstance(v, Mapping) for v in given.values()):
            return [_limits(str(name), limits.items()) for name, limits in given.items()]
        if not isinstance(given, list | tuple) or not all(isinstance(t, str) for t in given):
            raise InputError("tolerance is a text, a list of texts, or a dict of dicts")
        parts = (text.rpartition(":") for text in given)  # an output's name may have a colon
        return [
            _limits(name.strip(), [item.partition("=")[::2] for item in limits.split(",")])
            for name, _, limits in parts
        ]

    @property
    def sets_up_runtime(self) -> bool:
        """Whether any of `RuntimeOptions` is given."""
        return (
            bool(self.provider_options or self.plugins or self.custom_ops)
            or self.python is not None
        )


def one_of(name: str, value: object, choices: object) -> None:
    """Refuse a value that is not in the `Literal` type `choices`."""
    if value not in (known := get_args(choices)):
        raise InputError(f"{name} is {', '.join(known[:-1])} or {known[-1]}, not {value!r}")


def _limits(pattern: str, items: Collection[tuple[str, Any]]) -> tuple[str, dict[str, float]]:
    limits = {}
    keys = [str(key).strip().lower().replace("-", "_") for key, _ in items]
    if not pattern or not keys or not _LIMITS.keys() >= set(keys):
        raise InputError(
            "--tolerance is OUTPUT:KEY=VALUE, as in 'logits:rtol=1e-2,min-cosine=0.99'\n"
            "the keys are rtol, atol, min-cosine and min-top1"
        )
    for key, (_, value) in zip(keys, items, strict=True):
        low, high, rule = _LIMITS[key]
        try:
            limits[key] = float(value)
        except (TypeError, ValueError):
            limits[key] = math.nan
        if not _between(limits[key], low, high):
            raise InputError(f"in --tolerance, {key.replace('_', '-')} {rule}, not '{value}'")
    return pattern, limits


def _between(number: Any, low: float, high: float) -> bool:
    return number is None or (isinstance(number, numbers.Real) and low <= float(number) <= high)


def _are_paths(given: Any) -> bool:
    paths = given if isinstance(given, list | tuple) else [given]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def _are_pairs(edges: Any) -> bool:
    return isinstance(edges, Collection) and all(
        isinstance(edge, list | tuple) and len(edge) == 2 and all(isinstance(n, str) for n in edge)
        for edge in edges
    )
