"""`graphcut recompute`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command("recompute", epilog=common.example("recompute train_step.onnx --budget 100MiB"))
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.recomputed.onnx")
@click.option(
    "--budget",
    metavar="SIZE",
    help="The peak of activations to fit. [default: the lowest within one more forward sweep]",
)
@click.option(
    "--forward-output",
    metavar="NAME",
    help="The tensor that ends the forward sweep, such as the loss.",
)
@click.option(
    "--costs",
    type=click.Choice(["count", "profile"], case_sensitive=False),
    default="count",
    help="Take times from a count of operations, which repeats, or from a run. [default: count]",
)
@common.effort_option
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Compute some values twice, to hold less memory."""
    from graphcut.api.recompute import recompute
    from graphcut.report.rewrite import show

    return common.finish(recompute, show, **options)
