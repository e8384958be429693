"""The one line that says whether two models agree."""

import numpy as np
import pytest
from helpers import DEMO, save

import graphcut
from graphcut.report.validation import verdict

SCALED = "g (float[n,4] x) => (float[n,4] y) <float k = {%s}> { y = Mul(x, k) }"
FEEDS = {"x": np.float32([[1, -1, 1, -1]])}


def line_for(factor, **limits):
    models = save(SCALED % "1.0", "a.onnx"), save(SCALED % factor, "b.onnx")
    return verdict(graphcut.validate(*models, feeds=FEEDS, provider="cpu", **limits))


@pytest.mark.parametrize(
    ("factor", "limits", "expected"),
    [
        ("1.0", {}, "validated on cpu: identical in 1 sample, with no tolerance needed"),
        (
            "1.00001",
            {},
            "validated on cpu: within tolerance in 1 sample "
            "(largest difference 1e-05; tolerance 0.0001 + 0.01% of the value)",
        ),
        (
            "1.5",
            {"atol": 0.25, "rtol": 0},
            "MISMATCH on cpu: 'y' differs (largest difference 0.5; tolerance 0.25)",
        ),
        (
            "1.001",
            {"min_cosine": 0.99},
            "validated on cpu: within tolerance in 1 sample (cosine 1.000000; needs 0.99)",
        ),
        (
            "-1.0",
            {"min_top1": 0.9},
            "MISMATCH on cpu: 'y' differs (top-1 agreement 0.00%; needs 90%)",
        ),
    ],
)
def test_a_verdict_has_its_reason_and_its_tolerance(factor, limits, expected):
    assert line_for(factor, **limits) == expected


def test_the_demo_is_a_handful_of_lines_with_details_on_request(cli):
    split = cli("split", DEMO, "--tags", "--prune", "--mem-efficient", "-o", "parts")
    assert len(split.out.splitlines()) <= 9 and "peak after" in split.out
    assert len(cli("validate", DEMO, "parts").out.splitlines()) == 2
    verbose = cli("validate", DEMO, "parts", "--verbose").out
    assert "of them were also run with default optimisations: identical" in verbose
