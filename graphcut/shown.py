"""What a report has to say, apart from how it looks. The terminal and the page both show this."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

#: The most rows of a table, or items of a list, that are printed; --json has them all.
ROWS = 20


class Table(NamedTuple):
    #: A title that starts with `>` marks a column of figures.
    header: Sequence[str]
    rows: list[list[str]]


class Curve(NamedTuple):
    """Memory against time: estimates of many plans, and measurements by name. Only a page draws it."""

    plans: Sequence[tuple[int, float]]
    measured: Mapping[str, tuple[int, float]]
    budget: int | None


class Signature(NamedTuple):
    """The type of each input and output, as text. A page lists all, and the terminal a few."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Section(NamedTuple):
    title: str
    #: With none, the section is left out.
    blocks: Sequence[str | Table | Curve | Signature]
    #: Whether the terminal shows it only with --verbose.
    detail: bool = False


class Report:
    """What a pass did. A subclass is a public dataclass, whose fields are the JSON keys."""

    #: The field of a command's result that holds it.
    key: ClassVar[str]

    def finding(self) -> str:
        """Return the answer to the command in a sentence or two, if this report has it."""
        return ""

    def sections(self) -> Iterator[Section]:
        raise NotImplementedError


class Result:
    """What a command returns to Python. Its `repr` is one line, and a notebook shows a summary."""

    #: The module of `graphcut.report` that has its `headline` and its `show`.
    _shown_by: ClassVar[str]

    def __init_subclass__(cls, shown_by: str = "") -> None:
        if shown_by:
            cls._shown_by = shown_by
        # `dataclass` writes a `repr` of all fields unless the class itself has one.
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return str(_notebook().short_repr(self))

    def _repr_html_(self) -> str:
        return str(_notebook().summary_html(self))


def _notebook() -> Any:
    """Python calls a result's hooks from above all layers, so they alone may reach `report`."""
    return importlib.import_module("graphcut.report.notebook")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return f"{capital(text)}."


def show_dims(dims: Mapping[str, int], assumed: Sequence[str] = ()) -> str:
    sizes = (f"{name}={size}" + " (assumed)" * (name in assumed) for name, size in dims.items())
    return ", ".join(sizes)


def signature(inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Section:
    return Section("Inputs and outputs", [Signature(inputs, outputs)])
