"""`graphcut diff`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "diff",
    epilog=common.example("diff old.onnx new.onnx", "diff old.onnx new.onnx --map input.1=image"),
)
@click.argument("first", type=common.PATH)
@click.argument("second", type=common.PATH)
@common.map_option
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Say what differs between two models, without running them.

    It lists the signature, the opsets, the nodes and the weights. Inner names and the order of
    nodes do not count. The exit code is 0 for the same graph and weights, and 1 otherwise.
    """
    from graphcut.api.diff import diff
    from graphcut.report.diff import show

    def without_charts(charts: bool = False, **rest: Any) -> Any:
        return diff(**rest)

    return common.finish(without_charts, show, **options)
