"""`graphcut extract`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@click.command(
    "extract", epilog=common.example("extract model.onnx --inputs hidden,mask --outputs logits")
)
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.extracted.onnx")
@click.option("--inputs", metavar="A,B", help="Where the part starts. [default: the model's]")
@click.option("--outputs", metavar="C,D", help="Where the part ends. [default: the model's]")
@common.write_options
@common.json_option
def command(**options: Any) -> int:
    """Write the part of a model between named tensors."""
    from graphcut.api.extract import extract
    from graphcut.report.rewrite import show

    if options["inputs"] is None and options["outputs"] is None:
        raise click.UsageError("name the part's --inputs, its --outputs, or both")
    return common.finish(extract, show, **options)
