"""What the CUDA provider makes of a model. The stand-ins must be on the LD_LIBRARY_PATH.

LD_LIBRARY_PATH=FOLDER python tests/cuda_stub/count.py FEEDS.npz MODEL.onnx
"""

import ctypes
import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

CUDA = "CUDAExecutionProvider"
#: The values of cudaMemcpyKind.
KINDS, TO_DEVICE, TO_HOST, WITHIN_DEVICE = 5, 1, 2, 3


class Copies(NamedTuple):
    calls: int
    bytes: int


class Traffic(NamedTuple):
    to_device: Copies
    to_host: Copies
    within_device: Copies
    synchronisations: int


def _session(path, options):
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(str(path), options, [CUDA], enable_fallback=0)
    assert CUDA in session.get_providers(), "the stand-ins did not load"
    return session


def traffic(path, feeds):
    """Return what one run of a default session copies."""
    stub = ctypes.CDLL("libcudart.so.13", ctypes.RTLD_GLOBAL)
    names = "copy_calls", "copy_bytes"
    calls, sizes = ((ctypes.c_long * KINDS).in_dll(stub, name) for name in names)
    waits = ctypes.c_long.in_dll(stub, "synchronisations")
    session = _session(path, ort.SessionOptions())
    calls[:], sizes[:], waits.value = [0] * KINDS, [0] * KINDS, 0
    session.run(None, feeds)
    kinds = TO_DEVICE, TO_HOST, WITHIN_DEVICE
    return Traffic(*(Copies(calls[kind], sizes[kind]) for kind in kinds), waits.value)


def planned_ops(path):
    """Count the ops of the graph that a default session would run, in bodies too.

    Copies between providers are nodes there: MemcpyToHost and MemcpyFromHost.
    """
    import onnx

    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = os.path.join(folder, "optimised.onnx")
        weights = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(weights, "optimised.data")
        _session(path, options)
        nodes = list(
            onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
        )
    for node in nodes:
        nodes += (inner for attribute in node.attribute for inner in attribute.g.node)
    return Counter(node.op_type for node in nodes)


if __name__ == "__main__":
    found = {"to_host_nodes": planned_ops(sys.argv[2])["MemcpyToHost"]}
    with suppress(Exception):  # a convolution, or a size that is computed on the device
        run = traffic(sys.argv[2], dict(np.load(sys.argv[1])))
        found |= {"to_host": run.to_host.calls, "traffic": run._asdict()}
    print(json.dumps(found))
