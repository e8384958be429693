"""`graphcut merge`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command("merge", epilog=common.example("merge model_split -o model.onnx"))
@click.argument("folder", type=common.PATH, metavar="DIR")
@common.output_option("DIR.merged.onnx")
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Put the parts of a split, edited or not, back into one model."""
    from graphcut.api.merge import merge
    from graphcut.report.rewrite import show

    return common.finish(merge, show, **options)
