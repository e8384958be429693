"""The steps by which a model's inputs and outputs follow from an earlier model's.

They are plain data, kept as JSON in the metadata. `passes.edit` writes their nodes, and
`check.relation` computes them in numpy. Each uses the names that the step before it left.
"""

from __future__ import annotations

import itertools
import json
import math
import types
import typing
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.contract import EDITS as EDITS
from graphcut.ir.model import Model

FORMAT = 1

Number = Literal[
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
]
Operation = Literal[
    "softmax", "sigmoid", "argmax", "topk", "l2", "mean-pool", "max-pool", "first-pool", "last-pool"
]


@dataclass(frozen=True)
class AddOutputs:
    names: list[str]

    def __str__(self) -> str:
        return f"added the output {some(self.names, 3)}"


@dataclass(frozen=True)
class KeepOutputs:
    names: list[str]

    def __str__(self) -> str:
        return f"kept only the output {some(self.names, 3)}"


@dataclass(frozen=True)
class DynamicBatch:
    """Any number of rows gives what runs of `size` rows give."""

    dim: str
    size: int
    #: The batch axis of each input that has one.
    inputs: dict[str, int]
    #: For each output with rows: its `axis`, which is `outer` x rows x `inner`, and one of those two
    #: factors. With no axis, the rows are a new first one.
    outputs: dict[str, dict[str, int]] = field(default_factory=dict)

    def __str__(self) -> str:
        axes = [name + f" (axis {axis})" * bool(axis) for name, axis in self.inputs.items()]
        return f"any batch size in place of {self.size}, for {some(axes, 3)}"


@dataclass(frozen=True)
class Append:
    output: str
    op: Operation
    axis: int
    #: The name that the output's old value has from here on.
    source: str
    #: For pooling, the input that is 0 at the positions to leave out.
    mask: str | None = None
    #: For `topk`, how many, and the name of the further output.
    k: int = 0
    indices: str = ""

    def __str__(self) -> str:
        text = f"{self.output}: {f'top {self.k}' if self.k else self.op} along axis {self.axis}"
        text += f", with their places in {self.indices}" * bool(self.indices)
        return text + f", under {self.mask}" * bool(self.mask)


@dataclass(frozen=True)
class Suppress:
    """Non-maximum suppression. The output becomes rows of x1, y1, x2, y2, score and class."""

    output: str
    source: str
    #: The output that holds the boxes. With none, they are the first four columns.
    boxes: str | None
    #: Whether the boxes lie along the last axis.
    transposed: bool
    #: Whether a box is a centre and a size, and not two corners.
    centred: bool
    #: Whether a column before the classes multiplies their scores.
    objectness: bool
    #: The class that stands for no object.
    background: Literal["first", "last"] | None
    #: Whether boxes of different classes suppress each other.
    agnostic: bool
    iou: float
    score: float
    limit: int

    def __str__(self) -> str:
        boxes = "cxcywh boxes" if self.centred else "xyxy boxes"
        boxes += " with objectness" * self.objectness
        return (
            f"{self.output}: nms of {boxes} (iou={self.iou:g}, score={self.score:g}, "
            f"max={self.limit}), as rows of x1, y1, x2, y2, score, class"
        )


@dataclass(frozen=True)
class Adapt:
    """An input or an output in another type, layout or scale."""

    name: str
    side: Literal["input", "output"]
    old: Number
    new: Number
    #: The new tensor is the old one with its axes in this order.
    perm: list[int] = field(default_factory=list)
    #: The axis of the new tensor that the rest applies along.
    channels: int = 0
    reverse: bool = False
    #: The old input is `(new - mean) / std`.
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    #: For an output, the name that its old value has from here on.
    source: str = ""

    @property
    def inverse_perm(self) -> list[int]:
        return sorted(range(len(self.perm)), key=self.perm.__getitem__)

    @property
    def truncates(self) -> bool:
        return "float" in self.old and "float" not in self.new

    def __str__(self) -> str:
        return f"{self.name}: {self.change}"

    @property
    def change(self) -> str:
        words = [f"{self.new} in place of {self.old}"] * (self.new != self.old)
        if self.perm:
            words.append("channels " + ("last" if self.channels == len(self.perm) - 1 else "first"))
        words += ["channels in reverse order"] * self.reverse
        for label, numbers in (("minus", self.mean), ("divided by", self.std)):
            words += [f"{label} {some((f'{n:g}' for n in numbers), 4)}"] * bool(numbers)
        return "; ".join(words)


@dataclass(frozen=True)
class Rename:
    values: dict[str, str]
    dims: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        pairs = (*self.values.items(), *self.dims.items())
        return "renamed " + some((f"{old} to {new}" for old, new in pairs), 4)


@dataclass(frozen=True)
class Redeclare:
    """The outputs' declarations were mended. No value changes."""

    def __str__(self) -> str:
        return "mended the outputs' declarations"


@dataclass(frozen=True)
class Specialization:
    """What `specialize` did to a model that had been edited."""

    dims: dict[str, int]
    shapes: dict[str, list[int]]
    #: The inputs that became constants: their type, shape and elements.
    values: dict[str, tuple[Number, list[int], list[float | bool]]]
    #: For each axis of an output, an index, or a slice's start, stop and step.
    subscripts: dict[str, list[int | tuple[int | None, int | None, int | None]]]

    def __str__(self) -> str:
        return "specialized " + some([*self.dims, *self.shapes, *self.values, *self.subscripts], 3)


Step = (
    AddOutputs
    | KeepOutputs
    | DynamicBatch
    | Append
    | Suppress
    | Adapt
    | Rename
    | Redeclare
    | Specialization
)
#: The names under which steps are stored.
_KINDS: dict[str, type] = {
    "add-outputs": AddOutputs,
    "keep-outputs": KeepOutputs,
    "dynamic-batch": DynamicBatch,
    "append": Append,
    "nms": Suppress,
    "adapt": Adapt,
    "rename": Rename,
    "redeclare": Redeclare,
    "specialize": Specialization,
}


def to_json(steps: Sequence[Step]) -> str:
    names = {kind: name for name, kind in _KINDS.items()}
    listed = [{"step": names[type(step)], **asdict(step)} for step in steps]
    return json.dumps({"format": FORMAT, "steps": listed})


def recorded_edits(model: Model) -> list[Step]:
    """Return the steps in a model's metadata, oldest first. Raise if they cannot be read."""
    if (text := walk.metadata(model.proto).get(EDITS)) is None:
        return []
    try:
        stored = json.loads(text)
        if stored["format"] != FORMAT:
            raise InputError(
                f"the metadata {EDITS} has format {stored['format']!r:.20}, "
                f"and this graphcut reads format {FORMAT}"
            )
        return [_step(**fields) for fields in stored["steps"]]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise InputError(f"the metadata {EDITS} is damaged") from None


def _step(step: str, **fields: Any) -> Any:
    hints = typing.get_type_hints(_KINDS[step])
    if not all(_is_a(value, hints[name]) for name, value in fields.items()):
        raise TypeError(step)
    return _KINDS[step](**fields)


def _is_a(value: Any, hint: Any) -> bool:
    """Say whether a value from JSON has the type of a step's field."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_is_a(value, option) for option in inner)
    if origin is Literal:
        return value in inner
    if origin is dict:
        return isinstance(value, dict) and all(_is_a(item, inner[1]) for item in value.values())
    if origin is list:
        return isinstance(value, list) and all(_is_a(item, inner[0]) for item in value)
    if origin is tuple:
        fits = isinstance(value, list) and len(value) == len(inner)
        return fits and all(map(_is_a, value, inner))
    if hint is float:
        return type(value) in (int, float) and not math.isnan(value)
    return type(value) is hint and (hint is not int or abs(value) < 2**63)


def edits_between(reference: Model, candidate: Model) -> list[Step]:
    """Return the edits that the candidate records beyond the reference's, if it has all of those."""
    if walk.metadata(reference.proto).get(EDITS) == walk.metadata(candidate.proto).get(EDITS):
        return []
    before, after = recorded_edits(reference), recorded_edits(candidate)
    later = after[len(before) :] if after[: len(before)] == before else []
    # `specialize` and `--outputs` alone give a model that is compared as it is.
    return [] if all(isinstance(step, Specialization | KeepOutputs) for step in later) else later


def renamed(steps: Sequence[Step]) -> dict[str, str]:
    """Return the last name of each value that `steps` rename, by its first name."""
    names: dict[str, str] = {}
    for step in steps:
        if isinstance(step, Rename):
            followed = {first: step.values.get(now, now) for first, now in names.items()}
            known = set(names.values())
            names = {old: new for old, new in step.values.items() if old not in known} | followed
    return names


def described(steps: Sequence[Step]) -> list[str]:
    """Return a line for each step, but one for all inputs and outputs that change alike."""
    lines: list[str] = []
    for _, group in itertools.groupby(steps, lambda step: isinstance(step, Adapt)):
        alike: dict[str, list[str]] = {}
        for step in group:
            if isinstance(step, Adapt):
                alike.setdefault(step.change, []).append(step.name)
            else:
                lines.append(str(step))
        lines += [f"{some(names, 3)}: {change}" for change, names in alike.items()]
    return lines


def labels(steps: Sequence[Step]) -> list[str]:
    """Return the kinds of edit among `steps`, by the names of their flags and ops."""
    kinds, found = {kind: name for name, kind in _KINDS.items()}, list[str]()
    for step in steps:
        if isinstance(step, Adapt):
            used = step.old != step.new, step.perm or step.reverse, step.mean, step.std
            found += itertools.compress(("retype", "layout", "mean", "std"), used)
        else:
            found.append(step.op if isinstance(step, Append) else kinds[type(step)])
    return list(dict.fromkeys(found))
