"""The least that a check needs: each model loaded and run once, with optimisations off and on.

python ort_sessions.py FEEDS.npz MODEL.onnx...
"""

import sys

import numpy as np
import onnxruntime as ort

if __name__ == "__main__":
    feeds, levels = dict(np.load(sys.argv[1])), ort.GraphOptimizationLevel
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL):
        for model in sys.argv[2:]:
            options = ort.SessionOptions()
            options.graph_optimization_level, options.log_severity_level = level, 3
            ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds)
