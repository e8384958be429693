"""`graphcut prune`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command("prune", epilog=common.example("prune model.onnx --outputs logits"))
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.pruned.onnx")
@common.list_option("--outputs", "A,B", "Keep only these: names, or patterns like 'present.*'.")
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Remove dead nodes, and what only they used."""
    from graphcut.api.prune import prune
    from graphcut.report.rewrite import show

    return common.finish(prune, show, **options)
