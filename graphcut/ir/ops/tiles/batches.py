"""Tiling rules of ops that treat each sample alone: recurrent ops, and those of `ai.onnx.ml`."""

from __future__ import annotations

from graphcut.ir.ops.registry import ML
from graphcut.ir.ops.tiles.rule import Tilings, along, rule
from graphcut.ir.ops.tiling import Site, Tiling
from graphcut.ir.walk import attribute

#: The positions of a recurrent op's sequence lengths, and of its initial states.
_LENGTHS, _STATES = 4, (5, 6)


@rule("GRU LSTM RNN")
def _recurrent(site: Site) -> Tilings:
    """DynamicQuantizeLSTM has no rule, as it quantises by the range of the whole batch."""
    batch_first = attribute(site.node, "layout")
    axis = 0 if batch_first else 1
    inputs = {at: axis for at in (0, *_STATES) if site.has(at)}
    if site.has(_LENGTHS):
        inputs[_LENGTHS] = 0
    yield Tiling(inputs, site.all_outputs(axis) | {0: 0 if batch_first else 2})


@rule("Binarizer CategoryMapper LabelEncoder OneHotEncoder", ML)
def _each_element(site: Site) -> Tilings:
    """A Binarizer fails on NaN, and a OneHotEncoder may on a value that it does not list."""
    fails = site.node.op_type in ("Binarizer", "OneHotEncoder")
    return (Tiling({0: axis}, {0: axis}, may_fail=fails) for axis in range(len(site.dims(0))))


@rule(
    """ArrayFeatureExtractor Imputer LinearClassifier LinearRegressor Normalizer Scaler
    SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""",
    ML,
)
def _each_row(site: Site) -> Tilings:
    """A vector is a single row."""
    return along(site, [0] if len(site.dims(0)) == 2 else [])


@rule("FeatureVectorizer", ML)
def _joined_rows(site: Site) -> Tilings:
    positions = range(len(site.given))
    if all(len(site.dims(at)) == 2 for at in positions):
        yield Tiling(dict.fromkeys(positions, 0), {0: 0})
