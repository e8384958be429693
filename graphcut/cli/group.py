"""The group of commands, and how each way of ending becomes an exit code."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import click

from graphcut.cli import (
    bisect,
    convert,
    diff,
    edit,
    extract,
    fit,
    inspect,
    merge,
    providers,
    prune,
    recompute,
    run,
    specialize,
    split,
    topo,
    validate,
)
from graphcut.cli.help import Group
from graphcut.errors import GraphcutError
from graphcut.report import streams
from graphcut.report.text import fail, notice

INTERRUPTED = 130
#: Commands and flags whose only result is what they print.
_PRINTING_COMMANDS = ("inspect", "providers")
_PRINTING_FLAGS = frozenset({"--dry-run", "--help", "-h", "--version"})


@click.group(
    cls=Group,
    commands=[
        m.command
        for m in (
            split,
            merge,
            extract,
            specialize,
            convert,
            edit,
            diff,
            fit,
            topo,
            prune,
            recompute,
            validate,
            bisect,
            run,
            inspect,
            providers,
        )
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  graphcut inspect model.onnx",
)
@click.version_option(package_name="graphcut")
def cli() -> None:
    """Fit, convert, edit, split and compare ONNX models, and check that they compute the same.

    \b
    Exit codes:
      0  done, and checked unless --no-validate
      1  results differ, or the candidate does not load
      2  bad input, or a request that cannot be met; nothing changed
      3  could not check: the provider is missing, or the reference does not run
    """


def invoke(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code."""
    as_json = "--json" in arguments
    try:
        return int(cli.main(list(arguments), "graphcut", standalone_mode=False, obj=arguments) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        hint = f"\nsee '{error.ctx.command_path} --help'" if error.ctx else ""
        return fail(error.format_message() + hint, 2, as_json)
    except GraphcutError as error:
        return fail(str(error), error.exit_code, as_json)
    except click.Abort:
        return interrupted(arguments)
    except MemoryError:
        return fail("graphcut ran out of memory", 2, as_json)
    except Exception as error:
        if os.environ.get("GRAPHCUT_DEBUG"):
            raise
        hint = "this is a fault in graphcut; set GRAPHCUT_DEBUG=1 to see where"
        return fail(f"{type(error).__name__}: {error}\n{hint}", 2, as_json)


def interrupted(arguments: Sequence[str]) -> int:
    return fail("interrupted", INTERRUPTED, "--json" in arguments)


def run_process(arguments: Sequence[str]) -> int:
    """Run a command as a process of its own. A lost report does not change its verdict."""
    output = streams.protect()
    code = invoke(arguments)
    sys.stdout.flush()
    if output.error is None or isinstance(output.error, BrokenPipeError):  # as after `| head`
        return code
    message = f"cannot write to standard output: {output.error.strerror}"
    if code == 0 and (arguments[0] in _PRINTING_COMMANDS or _PRINTING_FLAGS & set(arguments)):
        return fail(message, 2, as_json=False)
    notice("warning", f"{message}\nthe command finished, and only its report is lost")
    return code
