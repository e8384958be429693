"""Fit, convert, edit, split and compare ONNX models, and check that they compute the same.

The names in `__all__` are the whole public interface. Each is imported at first use, so that
the command line starts quickly.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # importing typing would delay the command line's handler for Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from graphcut.api.bisect import bisect
    from graphcut.api.convert import convert
    from graphcut.api.diff import DiffResult, diff
    from graphcut.api.edit import edit
    from graphcut.api.extract import extract
    from graphcut.api.fit import fit
    from graphcut.api.inspect import InspectResult, inspect
    from graphcut.api.merge import merge
    from graphcut.api.providers import ProvidersResult, providers
    from graphcut.api.prune import prune
    from graphcut.api.recompute import recompute
    from graphcut.api.rewrite import RewriteResult
    from graphcut.api.run import Runner, RunResult, run
    from graphcut.api.specialize import specialize
    from graphcut.api.split import SplitResult, split
    from graphcut.api.topo import topo
    from graphcut.api.validate import validate
    from graphcut.check.bisect_result import BisectResult
    from graphcut.check.results import Validation
    from graphcut.errors import CheckError, GraphcutError, InputError, MismatchError
    from graphcut.report.html import write_page

__all__ = [
    "BisectResult",
    "CheckError",
    "DiffResult",
    "GraphcutError",
    "InputError",
    "InspectResult",
    "MismatchError",
    "ProvidersResult",
    "RewriteResult",
    "RunResult",
    "Runner",
    "SplitResult",
    "Validation",
    "bisect",
    "convert",
    "diff",
    "edit",
    "extract",
    "fit",
    "inspect",
    "merge",
    "providers",
    "prune",
    "recompute",
    "run",
    "specialize",
    "split",
    "topo",
    "validate",
    "write_page",
]

_HOMES = {
    "write_page": "report.html",
    "DiffResult": "api.diff",
    "InspectResult": "api.inspect",
    "ProvidersResult": "api.providers",
    "RunResult": "api.run",
    "Runner": "api.run",
    "BisectResult": "check.bisect_result",
    "RewriteResult": "api.rewrite",
    "SplitResult": "api.split",
    "Validation": "check.results",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'graphcut' has no attribute '{name}'")
    home = "errors" if name.endswith("Error") else _HOMES.get(name, f"api.{name}")
    return getattr(importlib.import_module(f"graphcut.{home}"), name)


def __dir__() -> list[str]:
    return list(__all__)
