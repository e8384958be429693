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

EXTENSION = "onnx.onnx_cpp2py_export"


def _alone(name: str) -> ModuleType:
    """Return a module of the onnx package, without importing the package."""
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


def load_extension_alone() -> None:
    """Let onnx's C++ part be imported without the package.

    Only for a process of our own: onnx, if it is imported later, then lacks it as an attribute.
    """
    sys.modules[EXTENSION] = _alone(EXTENSION)


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _alone("onnx.onnx_ml_pb2")

__all__ = ["EXTENSION", "load_extension_alone", "pb"]
