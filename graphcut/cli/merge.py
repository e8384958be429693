"""`graphcut merge`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "merge",
    epilog=common.example(
        "merge model_split -o model.onnx", "merge encoder.onnx head.onnx --connect hidden=features"
    ),
)
@click.argument("models", type=common.PATH, nargs=-1, required=True, metavar="DIR | MODEL MODEL...")
@common.output_option("the first name with .merged.onnx")
@click.option(
    "--connect",
    multiple=True,
    metavar="OUTPUT=INPUT",
    callback=lambda _c, _p, items: common.pairs(items, "OUTPUT=INPUT"),
    help="Feed an input from an output of another name; MODEL:NAME picks a model. Repeatable.",
)
@common.write_options
@common.html_option
@common.json_option
def command(models: tuple[str, ...], **options: Any) -> int:
    """Join models, or the parts of a split, into one model.

    Outputs feed inputs of the same name. What is left becomes the result's inputs and outputs.
    """
    from graphcut.api.merge import merge
    from graphcut.report.rewrite import show

    return common.finish(merge, show, models, **options)
