"""`graphcut edit`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command("edit", epilog=common.example("edit model.onnx --add-output '*/Relu_output_0'"))
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.edited.onnx")
@click.option("--add-output", "add_outputs", multiple=True, metavar="TENSOR")
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Change a model's batch size, inputs and outputs."""
    from graphcut.api.edit import edit
    from graphcut.report.rewrite import show

    return common.finish(edit, show, **options)
