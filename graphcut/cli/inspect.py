"""`graphcut inspect`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "inspect",
    epilog=common.example(
        "inspect model.onnx --dim sequence=512 --html model.html",
        "inspect model.onnx --nodes op:Conv",
    ),
)
@click.argument("path", type=common.PATH, metavar="MODEL|DIR")
@common.list_option(
    "--nodes",
    "PATTERN",
    "List nodes with their tensors: a scope, op:TYPE, re:NAME, or the name of a node or a tensor, with * for anything.",
)
@common.off_flag("--no-run", "run", "Skip everything that needs onnxruntime.")
@common.input_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Show modules, places to cut, and where the memory goes."""
    from graphcut.api.inspect import inspect
    from graphcut.report.inspect import show

    return common.finish(inspect, show, **options)
