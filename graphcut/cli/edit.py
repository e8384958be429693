"""`graphcut edit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from graphcut.cli import common
from graphcut.cli.common import F


def _by_name(
    flag: str, form: str, help: str, name: str = "", read: Callable[[str], Any] = str
) -> Callable[[F], F]:
    """Return a flag that repeats as `NAME=VALUE`. The API gets a dict."""

    def parse(_context: click.Context, _option: click.Parameter, items: tuple[str, ...]) -> Any:
        found: dict[str, str] = {}
        for key, text in common.pairs(items, form):
            if flag in ("--append", "--layout") and key in found:
                found[key] += f",{text}"
            elif found.setdefault(key, text) != text:
                raise click.BadParameter(f"'{key}' is given twice")
        return {key: read(text) for key, text in found.items()}

    names = [flag, name] if name else [flag]
    return click.option(*names, multiple=True, metavar=form, callback=parse, help=help)


def _axis(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise click.BadParameter(f"'{text}' is neither an axis nor none") from None


@common.command(
    "edit",
    epilog=common.example(
        "edit model.onnx --dynamic-batch --rename x=image --append logits=softmax",
        "edit model.onnx --retype x=uint8 --layout x=nhwc,bgr --mean x=127.5 --std x=127.5",
        "edit encoder.onnx --retype '*=int32' --append last_hidden_state=mean-pool,l2",
        "edit detector.onnx --append output0=nms:iou=0.5,score=0.3,max=100",
    ),
)
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.edited.onnx")
@click.option("--dynamic-batch", is_flag=True, help="Take any batch size.")
@_by_name(
    "--batch-axis",
    "INPUT=N|none",
    "Where an input has its batch, or that all rows share it. [default: 0]",
    "batch_axes",
    _axis,
)
@_by_name("--rename", "OLD=NEW", "Rename an input, an output or a dimension: 'past.*=cache.*'.")
@_by_name("--retype", "NAME=int32", "Change the element type of an input or an output.")
@_by_name("--layout", "NAME=nhwc", "nhwc or nchw; bgr reverses the channels; nhwc,bgr does both.")
@_by_name("--mean", "INPUT=A,B,C", "The model gets (x - mean) / std, where x is the new input.")
@_by_name("--std", "INPUT=A,B,C", "Like --mean, one number, or one for each channel.")
@_by_name(
    "--append",
    "OUTPUT=OP",
    "Put an output through softmax, sigmoid, argmax, l2, topk:K (each takes axis=N); "
    "mean-pool, max-pool, first-pool, last-pool (mask=INPUT); or nms (yolov8, yolov5, rows or "
    "boxes=OUTPUT; iou=, score=, max=). Options follow a colon, and further ops a comma.",
)
@click.option(
    "--add-output",
    "add_outputs",
    multiple=True,
    metavar="TENSOR",
    help="Also return an inner tensor.",
)
@click.option("--fix", is_flag=True, help="Mend the faults of the file that have only one cure.")
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Change the batch size, the inputs and the outputs, or mend the file.

    The flags repeat, take patterns with * and ?, and use the names of the model as it is given.
    """
    from graphcut.api.edit import edit
    from graphcut.report.rewrite import show

    return common.finish(edit, show, **options)
