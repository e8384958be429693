"""Count what one run copies on the CUDA provider, over the stand-ins of build.py.

Prints one JSON line for each model.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

KINDS = {"to_device": 1, "to_host": 2, "within_device": 3}


def main() -> None:
    stub = ctypes.CDLL("libcudart.so.13", ctypes.RTLD_GLOBAL)
    calls, sizes = ((ctypes.c_long * 5).in_dll(stub, name) for name in ("copy_calls", "copy_bytes"))
    waits = ctypes.c_long.in_dll(stub, "synchronisations")
    ort.set_default_logger_severity(3)
    feeds = dict(np.load(sys.argv[1]))
    for model in sys.argv[2:]:
        session = ort.InferenceSession(
            model, providers=["CUDAExecutionProvider"], enable_fallback=0
        )
        assert "CUDAExecutionProvider" in session.get_providers(), "the stand-ins did not load"
        calls[:], sizes[:], waits.value = [0] * 5, [0] * 5, 0
        session.run(None, feeds)
        copies = {
            name: {"calls": calls[kind], "bytes": sizes[kind]} for name, kind in KINDS.items()
        }
        print(json.dumps({"model": model, **copies, "synchronisations": waits.value}))


if __name__ == "__main__":
    main()
