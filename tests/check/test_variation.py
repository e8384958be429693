"""A cosine or a top-1 agreement does not pass a conversion that has lost an output's variation."""

from pathlib import Path

import numpy as np
import pairs
import pytest
from pairs import F, Pair, normal

import graphcut
from graphcut.check.compare import compare, overall
from graphcut.check.tolerance import Tolerance

OFFSET = Pair(
    "(float[b,8] x) => (float[b,1] y)",
    "s = MatMul(x, w) y = Add(s, offset)",
    "s = MatMul(x, w) r = Add(s, offset) h = Cast<to = 10>(r) y = Cast<to = 1>(h)",
    {"x": normal(64, 8)},
    {"w": normal(8, 1) / 10, "offset": F(30_000)},
)


@pytest.mark.parametrize("case", [*pairs.RUINED.values(), OFFSET])
@pytest.mark.parametrize("feeds", [None, "p.npz"])
def test_a_ruined_conversion_fails_and_is_repaired(case, feeds):
    paths, options = case.write(Path("p")), {"feeds": feeds, "min_cosine": 0.999}
    found = graphcut.validate(*paths, **options)
    assert found.status == "mismatch" and "variation" in found.failures()[0]
    assert graphcut.validate(*paths, feeds=feeds, min_top1=0.5).status == "mismatch"
    assert graphcut.bisect(*paths, repair="mended.onnx", **options).repair.validation.ok


def test_small_classes_and_dead_features_may_be_rounded_away():
    scores = np.exp(normal(64, 10) + F([12, *[0] * 9]))
    probabilities, features = scores / scores.sum(1, keepdims=True), normal(64, 384)
    features[:, :3] *= 1e-4
    for expected in (probabilities, features):
        tolerance = Tolerance(min_cosine=0.999)
        found = compare(expected, np.round(expected * 255) / F(255), 1, tolerance)
        assert found.moments and overall([found], tolerance).ok
