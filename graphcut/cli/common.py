"""Options that mean the same in every command, and the way that each command ends."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from graphcut.cli.help import Command
from graphcut.errors import CheckError
from graphcut.report import show, terminal
from graphcut.report.show import R

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path()
#: The parameters that name what a command writes, with their flags.
_OUTPUTS = {
    "html": "--html",
    "output": "-o",
    "junit": "--junit",
    "save_sample": "--save-sample",
    "repair": "--repair",
    "reproducer": "--reproducer",
}


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def command(name: str, epilog: str) -> Callable[[Callable[..., Any]], Command]:
    return click.command(name, cls=Command, epilog=epilog)


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  graphcut {line}" for line in lines)


def pairs(items: tuple[str, ...], form: str) -> list[tuple[str, str]]:
    """Return the two sides of each `A=B`."""
    found = [item.partition("=") for item in items]
    for item, (name, _, value) in zip(items, found, strict=True):
        if not name.strip() or not value.strip():
            raise click.BadParameter(f"'{item}' is not {form}")
    return [(name.strip(), value.strip()) for name, _, value in found]


def _dims(
    _context: click.Context, _option: click.Parameter, items: tuple[str, ...]
) -> dict[str, int]:
    found = pairs(items, "NAME=N")
    for name, size in found:
        if not size.isdecimal() or len(size) > 18:
            raise click.BadParameter(f"the size of '{name}' is no whole number: {size}")
    return {name: int(size) for name, size in found}


def _negate(_context: click.Context, _option: click.Parameter, given: bool) -> bool:
    return not given


def off_flag(flag: str, name: str, help: str) -> Callable[[F], F]:
    """Return a flag that turns off the API's argument `name`."""
    return click.option(flag, name, is_flag=True, callback=_negate, help=help)


def list_option(flag: str, metavar: str, help: str) -> Callable[[F], F]:
    """Return a flag that repeats. The API gets None, its one value or a list of them."""
    return click.option(
        flag,
        multiple=True,
        metavar=metavar,
        callback=lambda _c, _p, items: items[0] if len(items) == 1 else list(items) or None,
        help=f"{help} Repeatable.",
    )


def _types(
    _context: click.Context, _option: click.Parameter, items: tuple[str, ...]
) -> dict[str, str] | None:
    types: dict[str, str] = {}
    for item in items:
        name, _, text = (part.strip() for part in item.rpartition("="))
        if not name or not text:
            raise click.BadParameter(f"'{item}' is not TENSOR=TYPE, as in 'h=float32[batch,8]'")
        if types.setdefault(name, text) != text:
            raise click.BadParameter(f"'{name}' is given two types")
    return types or None


def output_option(default: str, metavar: str = "OUT") -> Callable[[F], F]:
    return click.option(
        "-o", "--output", type=PATH, metavar=metavar, help=f"Where to write. [default: {default}]"
    )


type_option = click.option(
    "--type",
    "types",
    multiple=True,
    metavar="TENSOR=TYPE",
    callback=_types,
    help="State a type that cannot be inferred, as in 'h=float32[batch,8]'. Repeatable.",
)
json_option: Callable[[Any], Any] = _together(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    click.option("-v", "--verbose", is_flag=True, help="Print the details too."),
)
html_option = click.option(
    "--html", type=PATH, metavar="FILE", help="Also write a page with charts, which works offline."
)
runtime_options: Callable[[Any], Any] = _together(
    click.option(
        "--provider-option",
        "provider_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _c, _p, items: dict(pairs(items, "KEY=VALUE")),
        help="An option for the provider; NAME:KEY=VALUE if there are several. Repeatable.",
    ),
    click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="LIBRARY",
        help="Load a provider from this library. Repeatable.",
    ),
    click.option(
        "--custom-ops",
        multiple=True,
        metavar="LIBRARY",
        help="Load custom ops from this library. Repeatable.",
    ),
    click.option(
        "--python", metavar="EXECUTABLE", help="Run models in this environment's onnxruntime."
    ),
)
provider_options: Callable[[Any], Any] = _together(
    click.option(
        "--provider",
        default="auto",
        metavar="NAME",
        help="Where models run: cpu, cuda, webgpu, ... It never falls back. "
        "[default: auto, which is cuda if that works, or else cpu]",
    ),
    runtime_options,
)
input_options: Callable[[Any], Any] = _together(
    click.option(
        "--feeds",
        type=PATH,
        multiple=True,
        metavar="PATH",
        callback=lambda _c, _p, files: list(files) or None,
        help="Real inputs: an .npz, an .npy, a folder of them or a pattern. Repeatable.",
    ),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=N",
        callback=_dims,
        help="A size to plan and check at; only specialize changes the file. Repeatable.",
    ),
    provider_options,
    click.option(
        "--seed", type=int, default=0, metavar="N", help="Seeds generated inputs and random ops."
    ),
)
check_options: Callable[[Any], Any] = _together(
    input_options,
    click.option("--rtol", type=float, help="Relative tolerance. [default: by element type]"),
    click.option("--atol", type=float, help="Absolute tolerance. [default: by element type]"),
    click.option(
        "--min-cosine", type=float, help="Judge by cosine similarity, as for quantised models."
    ),
    click.option(
        "--min-top1",
        type=float,
        metavar="SHARE",
        help="Judge by how often the largest score along the last axis stays the same one.",
    ),
    list_option(
        "--tolerance",
        "OUTPUT:LIMITS",
        "Limits for one output or a glob, as in 'logits:rtol=1e-2,min-cosine=0.99'.",
    ),
)
write_options: Callable[[Any], Any] = _together(
    click.option(
        "--control-edge",
        "control_edges",
        nargs=2,
        multiple=True,
        metavar="A B",
        help="Make node B run after node A. Repeatable.",
    ),
    off_flag("--no-pin", "pin", "Write no pins: for runtimes other than onnxruntime."),
    click.option("--external-data", is_flag=True, help="Put the weights in a data file."),
    click.option("--inline", is_flag=True, help="Put the weights inside the model."),
    click.option(
        "--dump-dir",
        type=PATH,
        metavar="DIR",
        help="Write the model and a DOT file after each pass.",
    ),
    off_flag("--no-validate", "validate", "Neither check the result nor measure memory."),
    check_options,
)
effort_option = click.option(
    "--effort", type=float, default=1.0, metavar="X", help="Search X times as long for an order."
)
memory_options: Callable[[Any], Any] = _together(
    click.option("--prune", is_flag=True, help="Remove dead nodes first."),
    click.option("--mem-efficient", is_flag=True, help="Order nodes for a low peak of memory."),
    effort_option,
)


def finish(
    function: Callable[..., R], printer: Callable[[R], None], *arguments: Any, **options: Any
) -> int:
    """Call the API with a command's options, print the result and return the exit code."""
    from graphcut.ir.proto import load_extension_alone
    from graphcut.storage.guard import check_distinct

    load_extension_alone()
    as_json = options.pop("as_json")
    terminal.verbose.set(options.pop("verbose"))
    if "inline" in options:
        external, inline = options.pop("external_data"), options.pop("inline")
        if external and inline:
            raise click.UsageError("--external-data and --inline exclude each other")
        options["storage"] = "external" if external else "inline" if inline else "keep"
    given = click.get_current_context().params
    check_distinct({flag: given.get(name) for name, flag in _OUTPUTS.items()})
    if page := options.pop("html", None):
        from graphcut.report import html

        html.check_page(Path(page))
        options["charts"] = True
    with show.progress_bar():
        try:
            result = function(*arguments, **options)
        except CheckError as error:
            if (result := error.result) is None:
                raise
    if page:
        words = click.get_current_context().obj or ()
        html.write_page(Path(page), cast(Any, result), shlex.join(["graphcut", *words]))
    return show.result(result, printer, as_json)


map_option = click.option(
    "--map",
    multiple=True,
    metavar="NAME=NAME",
    callback=lambda _c, _p, items: dict(pairs(items, "NAME=NAME")),
    help="Pair a tensor of the first model with one of the second. Repeatable.",
)
