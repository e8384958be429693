"""Shape rules of the ops of `ai.onnx.ml` for which onnx infers no shape, or not even a type."""

from __future__ import annotations

from graphcut.ir.dims import Dim
from graphcut.ir.ops.registry import ML
from graphcut.ir.ops.shapes.rule import Given, Node, rule, shaped
from graphcut.ir.proto import pb
from graphcut.ir.walk import attribute

_FLOAT = pb.TensorProto.FLOAT


def _rows(given: Given) -> Dim:
    """Return the number of samples. A vector is one."""
    dims = given[0].dims or ()
    return 1 if len(dims) == 1 else dims[0]


@rule("Normalizer Scaler", ML)
def _scaled(_: Node, given: Given) -> Given:
    return [shaped(given[0].dims, _FLOAT)]


@rule("Imputer", ML)
def _imputed(_: Node, given: Given) -> Given:
    return [shaped(given[0].dims, given[0].element)]


@rule("LinearRegressor SVMRegressor", ML)
def _regressor(node: Node, given: Given) -> Given:
    return [shaped((_rows(given), attribute(node, "targets", 1)), _FLOAT)]


@rule("SVMClassifier", ML)
def _support_vector_classifier(node: Node, given: Given) -> Given:
    """There is a score for each class or, with no probabilities, for each pair of classes."""
    scores = len(attribute(node, "classlabels_ints") or attribute(node, "classlabels_strings"))
    if sum(attribute(node, "vectors_per_class", ())) and not attribute(node, "prob_a"):
        scores = max(scores * (scores - 1) // 2, 2)
    return [shaped([_rows(given)]), shaped((_rows(given), scores), _FLOAT)]


@rule("FeatureVectorizer", ML)
def _feature_vectorizer(node: Node, given: Given) -> Given:
    return [shaped((_rows(given), sum(attribute(node, "inputdimensions"))), _FLOAT)]
