"""`graphcut extract`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "extract", epilog=common.example("extract model.onnx --inputs hidden,mask --outputs logits")
)
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.extracted.onnx")
@common.list_option("--inputs", "A,B", "Where the part starts, if not at the model's inputs.")
@common.list_option("--outputs", "C,D", "Where it ends: names, or patterns like 'present.*'.")
@common.type_option
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Write the part of a model between named tensors."""
    from graphcut.api.extract import extract
    from graphcut.report.rewrite import show

    if options["inputs"] is None and options["outputs"] is None:
        raise click.UsageError("name the part's --inputs, its --outputs, or both")
    return common.finish(extract, show, **options)
