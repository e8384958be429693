"""`graphcut specialize`."""

from __future__ import annotations

import re
from typing import Any

import click

from graphcut.cli import common


def _once(items: tuple[str, ...], form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, text in common.pairs(items, form):
        if found.setdefault(name, text) != text:
            raise click.BadParameter(f"'{name}' is given twice")
    return found


def _shapes(
    _context: click.Context, _option: click.Parameter, items: tuple[str, ...]
) -> dict[str, list[int | None]]:
    shapes = {}
    for name, text in _once(items, "INPUT=1,3,640,640").items():
        listed = text.strip("[]() ").removesuffix(",")
        words = [word.strip() for word in re.split("[,xX]", listed)] if listed else []
        if not all(re.fullmatch(r"[0-9]{1,18}|\?|-1", word) for word in words):
            raise click.BadParameter(f"the shape of '{name}' is not sizes, or ? for any: {text}")
        shapes[name] = [int(word) if word.isdecimal() else None for word in words]
    return shapes


@common.command(
    "specialize",
    epilog=common.example(
        "specialize model.onnx --shape image=1,3,640,640",
        "specialize decoder.onnx --value use_cache_branch=false --slice 'logits[:,-1:]'",
    ),
)
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.specialized.onnx")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="INPUT=1,3,640,640",
    callback=_shapes,
    help="Fix an input's shape; ? leaves an axis dynamic. Repeatable.",
)
@click.option(
    "--value",
    "values",
    multiple=True,
    metavar="INPUT=16000|FILE.npy",
    callback=lambda _c, _p, items: _once(items, "INPUT=VALUE"),
    help="Fix an input's value, and remove the input. Repeatable.",
)
@click.option(
    "--slice",
    "slices",
    multiple=True,
    metavar="'OUTPUT[:,-1:]'",
    help="Keep and compute only this part of an output. Repeatable.",
)
@click.option("--flatten", is_flag=True, help="Inline local functions.")
@click.option(
    "--fold-limit",
    metavar="SIZE",
    help="Let folded constants take this much, such as 8MiB. Default: 16KiB and 1% of the weights.",
)
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Fix sizes, inputs and branches, and fold what becomes constant."""
    from graphcut.api.specialize import specialize
    from graphcut.report.rewrite import show

    return common.finish(specialize, show, **options)


for _option in command.params:
    if isinstance(_option, click.Option) and _option.name == "dims":
        _option.help = "Fix a dynamic dimension in the file. Repeatable."
