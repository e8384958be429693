"""The terms that a page explains, for a reader who has never run graphcut."""

from __future__ import annotations

import re

_TERMS = {
    "activations": "the tensors that a run computes, as opposed to inputs and weights.",
    "peak": "the most memory that activations take at one time. It leaves out inputs and weights.",
    "measured": "seen in a real onnxruntime session with default optimisations.",
    "estimated": "computed from shapes or counts of operations, without a run.",
    "as written": "the file's own nodes. onnxruntime fuses some of them into one, so a measured "
    "peak can be lower than any figure for the graph as written.",
    "bound": "no order of the nodes as written has a lower peak.",
    "private": "memory that the system cannot take back, so a container's limit must allow it.",
    "mapped": "pages of files. Processes share them, and the system drops them when it needs room.",
    "--max-slowdown": "the limit on the result's time over the original's, in a default session.",
    "pin": "an added node that makes onnxruntime keep to the planned order.",
    "buffer pools": "onnxruntime keeps a freed buffer for the next tensor of the same shape.",
    "region": "nodes that are computed together one slice at a time, so that the tensors "
    "between them are never whole.",
    "slices": "how many there are at these sizes. A Loop makes more on a longer input; unrolled "
    "slices are written out one by one.",
    "scope": "the module of the source code that a node came from, as its name tells.",
    "shared": "weights that the module reads too, but that count in the first module to read them.",
    "crossing": "the bytes that go from one part to another in a run.",
    "weights before": "the share of the weights that would lie in the first part.",
    "est. memory": "a part's weights, its inputs and its estimated peak.",
    "control edge": "a demand that one node runs after another, though it reads nothing from it.",
    "dead node": "a node that no output needs.",
    "cut point": "after this node, one tensor is all that crosses, masks and shapes aside.",
    "reference": "the model that is trusted; the candidate is the one that is checked against it.",
    "sample": "one set of inputs that both models ran on.",
    "largest difference": "the largest absolute difference of any element.",
    "out of tolerance": "the share of elements that differ by more than the tolerance.",
    "optimised": "run with onnxruntime's default optimisations, which fuse nodes and so round "
    "differently.",
    "cosine": "the cosine of the angle between the two tensors; 1 is the same direction.",
    "top-1": "how often the largest score along the last axis is the same one in both models.",
    "relative error": "the length of the difference, over that of the reference's tensor.",
    "culprit": "a node whose result is wrong or, in a conversion, a layer with a large share of the error.",
    "share of error": "the squared error at the outputs with only this layer converted, over that "
    "of the whole candidate. Errors can cancel, so shares need not add up to 100%.",
    "SNR dB": "the signal-to-noise ratio of the layer's result; lower is worse.",
    "static": "of a shape that is the same for all inputs.",
}


def terms_in(text: str) -> list[tuple[str, str]]:
    return [
        (term, meaning)
        for term, meaning in _TERMS.items()
        if re.search(rf"(?<![\w/.]){re.escape(term)}s?(?![\w/])", text, re.IGNORECASE)
    ]
