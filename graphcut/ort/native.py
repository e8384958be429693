"""onnxruntime itself: importing it, handing it paths, and reading its errors and its log."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: onnxruntime may quote a whole node in an error.
_MESSAGE_CHARACTERS = 600
_UNKNOWN_OP = "is not a registered function/op"
_CUSTOM_OPS_HINT = "; if it is a custom op, name its library with --custom-ops"


def ort() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def native(path: str) -> str | bytes:
    """Return a path for onnxruntime, which would encode a str as UTF-8 whatever the locale."""
    return path if os.name == "nt" else os.fsencode(path)


def explain(error: BaseException | str) -> str:
    """Return onnxruntime's message without its codes and C++ locations."""
    text = str(error)
    if isinstance(error, UnicodeDecodeError) and b"[ONNXRuntimeError]" in error.object:
        text = error.object.decode(errors="backslashreplace")  # it quotes a path that is not UTF-8
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:", "", text)
    text = re.sub(r"/\S+\.(?:cc|h|cu):\d+ (?:.*?\)(?: const)?(?: \[with [^\]]*\])? )?", "", text)
    text = re.sub(r"onnxruntime::[^<]*<lambda\(\)> .*? was false\. ", "", text)
    hint = _CUSTOM_OPS_HINT * (_UNKNOWN_OP in text and _CUSTOM_OPS_HINT not in text)
    return (" ".join(text.split())[:_MESSAGE_CHARACTERS] or type(error).__name__) + hint


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """Give a list that has, after the block, the messages that onnxruntime logged in it."""
    messages: list[str] = []
    with tempfile.TemporaryFile() as file:
        before = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield messages
        finally:
            os.dup2(before, 2)
            os.close(before)
            file.seek(0)
            # On Windows the log is in UTF-16.
            text = file.read().replace(b"\0", b"").decode(errors="replace")
            messages += re.findall(r"\[[VIWEF]:onnxruntime:[^\]]*\] ([^\x1b\r\n]*)", text)
