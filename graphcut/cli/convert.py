"""`graphcut convert`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "convert",
    epilog=common.example(
        "convert model.onnx --opset 13",
        "convert model.onnx --unsupported LayerNormalization,Gelu,Add:int64",
        "convert model.onnx --for webgpu",
        "convert model.onnx --precision int8 --feeds samples/",
    ),
)
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.converted.onnx")
@click.option("--opset", type=int, metavar="N", help="The opset to write, from 11 to the newest.")
@click.option(
    "--ir-version", type=int, metavar="N", help="The IR version to write. [default: the opset's]"
)
@common.list_option("--unsupported", "OPS", "Ops to spell with others: a list, or a file.")
@common.list_option("--supported", "OPS", "The only ops to use: a list, or a file.")
@click.option(
    "--for",
    "for_provider",
    metavar="PROVIDER",
    help="Spell the nodes that this provider leaves on the CPU with ops that it takes.",
)
@click.option(
    "--precision",
    type=click.Choice(["float16", "int8", "qdq", "int4", "lossless"], case_sensitive=False),
    help="The smallest model in this type that passes the tolerance. "
    "[default tolerance: a cosine of 0.999 for float16, else 0.99]",
)
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Change the opset, replace unsupported ops, or use a smaller type."""
    from graphcut.api.convert import convert
    from graphcut.report.rewrite import show

    return common.finish(convert, show, **options)
