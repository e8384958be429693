"""From the text of `--append` to a step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, TypeVar

from graphcut.errors import InputError, nearest, some
from graphcut.ir import walk
from graphcut.ir.edits import Append, Suppress
from graphcut.ir.model import Model
from graphcut.ir.values import ValueFacts, show_type, type_name
from graphcut.passes.edit.common import signature_of

T = TypeVar("T")

_POOLING = ("mask", "axis")
#: Each op's options. The first may be given without its name.
_OPTIONS = {
    "softmax": ("axis",),
    "sigmoid": (),
    "argmax": ("axis",),
    "topk": ("k", "axis"),
    "l2": ("axis",),
    "mean-pool": _POOLING,
    "max-pool": _POOLING,
    "first-pool": _POOLING,
    "last-pool": _POOLING,
    "nms": ("layout", "iou", "score", "max", "boxes", "format", "background", "agnostic"),
}
#: Names without their punctuation, and others that are in common use.
_SPELLINGS = {op.replace("-", ""): op for op in _OPTIONS} | {
    **dict.fromkeys(("mean", "meanpooling"), "mean-pool"),
    **dict.fromkeys(("cls", "clspool"), "first-pool"),
    **dict.fromkeys(("l2norm", "l2normalize", "normalize", "normalise"), "l2"),
}
#: For each detector's layout: whether its boxes lie along the last axis, and have objectness.
_LAYOUTS = {"yolov8": (True, False), "yolov5": (False, True), "rows": (False, False)}
#: The defaults of Ultralytics' detectors, which most others have taken over.
_IOU, _SCORE, _DETECTIONS = 0.45, 0.25, 300
_TOP = 5


def operations(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the ops in a text such as `softmax,topk:k=5,axis=1`, each with its options."""
    found: list[tuple[str, dict[str, str]]] = []
    for item in (item.strip() for item in text.split(",")):
        word, colon, rest = item.partition(":")
        if op := _SPELLINGS.get(re.sub(r"[-_ ]", "", word.lower())):
            found.append((op, {}))
            item = rest.strip() if colon else ""
        elif not found or not ("=" in item or item == "agnostic"):
            hint = nearest(word, _OPTIONS) or f"\nthe ops are {', '.join(_OPTIONS)}"
            raise InputError(f"--append knows no op '{word}'{hint}")
        if item:
            op, options = found[-1]
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals:
                key, value = (key, "true") if key == "agnostic" else ((*_OPTIONS[op], key)[0], key)
            if key.lower() not in _OPTIONS[op]:
                known = some(_OPTIONS[op], 8) or "none"
                raise InputError(f"--append: {op} has no option '{key}'\nits options: {known}")
            options[key.lower()] = value
    yield from found


def _number(options: dict[str, str], key: str, default: Any, low: float, high: float) -> Any:
    try:
        if low <= (number := type(default)(options.get(key, default))) <= high:
            return number
    except ValueError:
        pass
    kind = "a whole number" if isinstance(default, int) else "a number"
    raise InputError(
        f"--append: {key} is {kind} from {low} to {high}, not {options.get(key, default)}"
    )


def _choice(options: dict[str, str], key: str, choices: dict[str, T], default: str) -> T:
    if (word := options.get(key, default).lower()) not in choices:
        raise InputError(f"--append: {key} is one of {', '.join(choices)}, not '{word}'")
    return choices[word]


def plan_append(model: Model, output: str, op: Any, options: dict[str, str]) -> Append | Suppress:
    signature = signature_of(model)
    fact, source = signature[output], walk.fresh(f"{output}_before_{op}", model.index.ids)
    if "float" not in type_name(fact.element) and not (op in ("argmax", "topk") and fact.element):
        raise InputError(f"--append: {op} needs floats, and {_shown(output, fact)}")
    if op == "sigmoid":
        return Append(output, op, -1, source)
    if not fact.dims:
        raise InputError(f"--append: {op} needs an axis, and {_shown(output, fact)}")
    if op == "nms":
        return _plan_nms(signature, model.output_names, output, source, options)
    rank, pools = len(fact.dims), op.endswith("-pool")
    mask = _mask(model, signature, output, options.get("mask")) if pools else None
    default = len(signature[mask].dims or ()) - 1 if mask else 1 if pools else -1
    axis = _number(options, "axis", default, -rank, rank - 1) % rank
    if mask and axis != default:
        raise InputError(f"--append: the mask '{mask}' lies along axis {default}, and not {axis}")
    size = fact.dims[axis]
    if size == 1 and op in ("softmax", "argmax"):
        raise InputError(
            f"--append: {_shown(output, fact)}, so {op} along axis {axis} would be a constant\n"
            f"give another axis, as in {op}:axis=1, or append sigmoid"
        )
    if op != "topk":
        return Append(output, op, axis, source, mask)
    k = _number(options, "k", _TOP, 1, size if isinstance(size, int) else 2**31)
    return Append(
        output, op, axis, source, k=k, indices=walk.fresh(f"{output}_indices", model.index.ids)
    )


def _shown(name: str, fact: ValueFacts) -> str:
    return f"'{name}' is {show_type(fact.type_proto())}"


def _mask(
    model: Model, signature: dict[str, ValueFacts], output: str, given: str | None
) -> str | None:
    inputs = [value.name for value in model.inputs]
    if given is None:
        masks = [name for name in inputs if "mask" in name.lower()]
        if len(masks) != 1:
            raise InputError(
                f"--append: say which input is the mask for '{output}', as in mean-pool:mask=INPUT, "
                f"or mask=none\nits inputs: {some(inputs)}"
            )
        given = masks[0]
    if given not in inputs:
        if given.lower() == "none":
            return None
        raise InputError(f"--append: the model has no input '{given}'{nearest(given, inputs)}")
    ours, theirs = signature[output].dims or (), signature[given].dims or ()
    pairs = zip(ours, theirs, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    if differ or not 0 < len(theirs) <= len(ours):
        raise InputError(
            f"--append: {_shown(output, signature[output])}, "
            f"and its mask {_shown(given, signature[given])}"
        )
    return given


def _plan_nms(
    signature: dict[str, ValueFacts],
    outputs: list[str],
    output: str,
    source: str,
    options: dict[str, str],
) -> Suppress:
    fact, boxes = signature[output], options.get("boxes")
    if len(dims := fact.dims or ()) != 3:
        raise InputError(
            f"--append: nms needs batch, boxes and columns, and {_shown(output, fact)}"
        )
    # A detector has more boxes than columns.
    columns, count = dims[1:]
    is_transposed = isinstance(columns, int) and (not isinstance(count, int) or columns < count)
    if boxes is None:
        if not (is_transposed or "layout" in options):
            raise InputError(
                f"--append: {_shown(output, fact)}; say what its columns are\n"
                "nms:yolov5 has a box, objectness and classes; nms:rows a box and classes; "
                "nms:boxes=OUTPUT only classes"
            )
        transposed, objectness = _choice(options, "layout", _LAYOUTS, "yolov8")
    else:
        if boxes not in outputs or boxes == output:
            raise InputError(
                f"--append: the model has no other output '{boxes}'{nearest(boxes, outputs)}"
            )
        if len(theirs := signature[boxes].dims or ()) < 3 or theirs[-1] != 4:
            raise InputError(
                f"--append: boxes have 4 columns, and {_shown(boxes, signature[boxes])}"
            )
        known = (theirs[1] == columns) != (theirs[1] == count)
        transposed, objectness = theirs[1] == count if known else False, False
    sides: dict[str, Any] = {"none": None, "first": "first", "last": "last"}
    background = _choice(options, "background", sides, "none")
    least = 4 * (boxes is None) + objectness + bool(background) + 1
    if isinstance(width := dims[1 if transposed else 2], int) and width < least:
        raise InputError(
            f"--append: this layout has at least {least} columns, and {_shown(output, fact)}"
        )
    formats = {"xyxy": False, "cxcywh": True}
    return Suppress(
        output,
        source,
        boxes,
        transposed,
        centred=_choice(options, "format", formats, "xyxy" if boxes else "cxcywh"),
        objectness=objectness,
        background=background,
        agnostic=_choice(options, "agnostic", {"true": True, "false": False}, "false"),
        iou=_number(options, "iou", _IOU, 0, 1),
        score=_number(options, "score", _SCORE, 0, 1),
        limit=_number(options, "max", _DETECTIONS, 1, 10**6),
    )
