"""`graphcut topo`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command("topo", epilog=common.example("topo model.onnx --mem-efficient --dim sequence=256"))
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.topo.onnx")
@common.memory_options
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Sort nodes: stably, or for a low peak of memory."""
    from graphcut.api.topo import topo
    from graphcut.report.rewrite import show

    return common.finish(topo, show, **options)
