"""ONNX's protobuf classes, without the rest of the onnx package.

`import onnx` costs about a second, more than sorting or pruning most models does. The classes
here are the very ones that `onnx` exports: protobuf keeps one class for each message type.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING


def _schema() -> ModuleType:
    name = "onnx.onnx_ml_pb2"
    if name in sys.modules:
        return sys.modules[name]
    package = importlib.util.find_spec("onnx")
    spec = package and importlib.machinery.PathFinder.find_spec(
        name, package.submodule_search_locations
    )
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named '{name}'")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _schema()

__all__ = ["pb"]
