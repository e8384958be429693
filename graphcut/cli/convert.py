"""`graphcut convert`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command("convert", epilog=common.example("convert model.onnx --opset 13"))
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.converted.onnx")
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Change the opset, replace unsupported ops, or use a smaller type."""
    from graphcut.api.convert import convert
    from graphcut.report.rewrite import show

    return common.finish(convert, show, **options)
