"""onnxruntime's qdq_loss_debug on a pair, as its documentation uses it. Prints tensors, worst first."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnxruntime.quantization import qdq_loss_debug as debug


def activations(model: str, feeds: dict, folder: Path) -> dict:
    debug.modify_model_output_intermediate_tensors(model, folder / "model.onnx")
    return debug.collect_activations(str(folder / "model.onnx"), [feeds])


def main() -> None:
    reference, candidate, file = sys.argv[1:]
    feeds = dict(np.load(file))
    with tempfile.TemporaryDirectory() as folder:
        floats, quantised = (activations(m, feeds, Path(folder)) for m in (reference, candidate))
    matched = debug.create_activation_matching(quantised, floats)
    errors = debug.compute_activation_error({n: m for n, m in matched.items() if "float" in m})
    print(json.dumps(sorted(errors, key=lambda name: errors[name]["qdq_err"])))


if __name__ == "__main__":
    main()
