"""From `--retype`, `--layout`, `--mean` and `--std` to one step for each input and output."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import numpy as np

from graphcut.errors import InputError, nearest
from graphcut.ir import walk
from graphcut.ir.dims import Dim
from graphcut.ir.edits import Adapt, Number
from graphcut.ir.model import Model
from graphcut.ir.values import ELEMENT_TYPES, ValueFacts, show_type, type_name
from graphcut.passes.edit.common import signature_of
from graphcut.passes.edit.names import by_name
from graphcut.units import count

Numbers = float | str | Sequence[float]

_LAST, _FIRST = ("nhwc", "nwc", "nlc", "ndhwc", "hwc"), ("nchw", "ncw", "ncl", "ncdhw", "chw")
#: An image has at most this many channels, and more rows and columns.
_MOST_CHANNELS = 4


def plan_adapters(
    model: Model,
    retype: Mapping[str, Any],
    layout: Mapping[str, str],
    mean: Mapping[str, Numbers],
    std: Mapping[str, Numbers],
) -> Iterator[Adapt]:
    facts, inputs = signature_of(model), [value.name for value in model.inputs]
    both = "input or output"

    def has_same_kind(name: str, new: str) -> bool:
        return ("float" in type_name(facts[name].element)) == ("float" in new) and (
            "int" in type_name(facts[name].element)
        ) == ("int" in new)

    def is_float(name: str, _: object) -> bool:
        return "float" in type_name(facts[name].element)

    def has_rank(name: str, text: str) -> bool:
        return len(facts[name].dims or ()) == len(_words(text)[0] or "nchw")

    types = {name: _number_type(given) for name, given in retype.items()}
    types = by_name("--retype", both, types, facts, has_same_kind)
    layouts = by_name("--layout", both, layout, facts, has_rank)
    means = by_name("--mean", "input", mean, inputs, is_float)
    deviations = by_name("--std", "input", std, inputs, is_float)
    for name in dict.fromkeys([*types, *layouts, *means, *deviations]):
        fact = facts[name]
        if (old := type_name(fact.element)) not in get_args(Number):
            raise InputError(
                f"'{name}' is {show_type(fact.type_proto())}, which edit cannot convert"
            )
        if name in inputs and name in model.output_names:
            raise InputError(f"'{name}' is both an input and an output, so it cannot be converted")
        side: Any = "input" if name in inputs else "output"
        step = Adapt(name, side, cast(Number, old), types.get(name, cast(Number, old)))
        statistics = _numbers("--mean", means.get(name)), _numbers("--std", deviations.get(name))
        step = _laid_out(model, step, fact, layouts.get(name, ""), max(map(len, statistics)))
        step = _normalised(step, *statistics)
        if step.old != step.new or step.perm or step.reverse or step.mean or step.std:
            source = walk.fresh(f"{name}_{old}", model.index.ids) if side == "output" else ""
            yield replace(step, source=source)


def _number_type(given: Any) -> Number:
    try:
        text = given.strip().lower() if isinstance(given, str) else np.dtype(given).name
    except TypeError:
        text = str(given)
    if (name := type_name(ELEMENT_TYPES.get(text, 0))) not in (known := get_args(Number)):
        hint = nearest(text, known) or f"\nthe types are {', '.join(known)}"
        raise InputError(f"--retype cannot give the type '{given}'{hint}")
    return cast(Number, name)


def _numbers(flag: str, given: Numbers | None) -> list[float]:
    if given is None:
        return []
    items: Any = re.findall(r"[^\s,;\[\]()]+", given) if isinstance(given, str) else given
    try:
        found = [float(item) for item in ([items] if isinstance(items, numbers.Real) else items)]
    except (TypeError, ValueError):
        found = []
    if not found or not all(map(math.isfinite, found)):
        raise InputError(f"{flag} takes a number, or one for each channel, and not '{given}'")
    return found


def _words(text: str) -> tuple[str, bool]:
    """Return the order of the axes, if one is given, and whether the channels are reversed."""
    words = re.findall(r"[^\s,:+_-]+", str(text).lower())
    orders = [word for word in words if word in _LAST + _FIRST]
    colours = [word for word in words if word in ("rgb", "bgr")]
    if len(orders) > 1 or len(colours) > 1 or len(orders + colours) < len(words):
        raise InputError(f"--layout takes nhwc, nchw, bgr, or two as in nhwc,bgr, and not '{text}'")
    return "".join(orders), colours == ["bgr"]


def _channel_axis(model: Model, name: str, dims: Sequence[Dim], first: int) -> int | None:
    """Return where a value has its channels, if a convolution or its sizes show that."""
    for node in model.graph.node:
        if "Conv" in node.op_type and not node.domain and name in (node.input[0], node.output[0]):
            return 1
    ends = {first, len(dims) - 1}
    few = [at for at in ends if isinstance(dim := dims[at], int) and dim <= _MOST_CHANNELS]
    return few[0] if len(few) == 1 else None


def _laid_out(model: Model, step: Adapt, fact: ValueFacts, text: str, channels: int) -> Adapt:
    """`channels` is how many numbers `--mean` and `--std` give."""
    (order, reverse), name = _words(text), step.name
    if not (order or reverse or channels > 1):
        return step
    shown = f"'{name}' is {show_type(fact.type_proto())}"
    if not (dims := fact.dims) or (order and len(dims) != len(order)):
        raise InputError(f"{shown}, which has no layout {order or 'with channels'}")
    last = len(dims) - 1
    if order:
        first = int(order[0] == "n")
        axis = last if order in _LAST else first
        # The sizes of an output say little: a mask may have more classes than columns.
        certain = step.side == "input" or order in _FIRST
        if not (certain and _channel_axis(model, name, dims, first) == axis):
            perm = [at for at in range(len(dims)) if at != first + last - axis]
            perm.insert(axis, first + last - axis)
            step, dims = replace(step, perm=perm), tuple(dims[at] for at in perm)
    else:
        wanted = channels if channels > 1 else 3
        axes = [at for at in dict.fromkeys((min(1, last), last, 0)) if dims[at] == wanted]
        seen = _channel_axis(model, name, dims, 1) if last > 1 else None
        if not axes and seen is None:
            raise InputError(f"{shown}, and none of its axes is known to hold {wanted} channels")
        axis = seen if seen is not None and (seen in axes or not axes) else axes[0]
    if reverse and dims[axis] != 3:
        raise InputError(f"--layout bgr needs 3 channels, and {shown}")
    if channels > 1 and isinstance(dims[axis], int) and dims[axis] != channels:
        raise InputError(
            f"{count(channels, 'number')} are given for the {dims[axis]} channels of '{name}'"
        )
    return replace(step, channels=axis, reverse=reverse)


def _normalised(step: Adapt, mean: list[float], std: list[float]) -> Adapt:
    if (mean or std) and "float" not in step.old:
        raise InputError(f"'{step.name}' is {step.old}, and only floats can be normalised")
    if min(len(mean), len(std)) > 1 and len(mean) != len(std):
        raise InputError(f"'{step.name}' is given {len(mean)} means and {len(std)} deviations")
    if not np.array(std, np.float32).all():
        raise InputError(f"--std of '{step.name}' has a 0, which nothing can be divided by")
    return replace(step, mean=mean if any(mean) else [], std=std if set(std) - {1} else [])
