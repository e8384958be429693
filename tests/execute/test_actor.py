"""A Ray actor's own code, without Ray: it gets its part's files by value."""

import os
from dataclasses import replace

import numpy as np
import pytest
from helpers import parse

from graphcut.execute import cluster
from graphcut.execute.parts import LoadablePart
from graphcut.ort.child import Spec
from graphcut.ort.providers import Provider

LOOKUP = """g (int64[N] i) => (float[N] y) <float[3] table = {5, 6, 7}> { y = Gather(table, i) }"""
#: As one that compiles its nodes, its session is opened again after a run that fails.
FRAGILE = replace(Provider("cpu"), writes_graph=False)


@pytest.fixture
def actor(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("graphcut.execute.parts._loaded", [])
    made = []

    def start(content):
        spec = Spec("on another machine.onnx", FRAGILE)
        part = LoadablePart("lookup", spec, ["i"], {"y": "y"}, [], numeric=False, optional=[])
        made.append(cluster._Part(part, {}, content, names=["part.0.onnx"]))
        return made[-1]

    yield start
    for each in made:
        each._files.close()


def test_an_actor_opens_its_session_again_after_a_failure(actor):
    lookup = actor(parse(LOOKUP).SerializeToString())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"part 'lookup' does not run.*out of data bounds"):
            lookup.run(["i"], np.array([9]))
        assert lookup.run(["i"], np.array([2, 0]))[0].tolist() == [7, 5]


def test_an_actor_gives_the_reason_why_its_part_does_not_load(actor):
    broken = actor(parse(LOOKUP.replace("Gather", "Gathre")).SerializeToString())
    for call in (broken.record, lambda: broken.run(["i"], np.array([0]))):
        with pytest.raises(RuntimeError, match=r"part 'lookup' does not load.*Gathre"):
            call()


def test_an_actor_that_reserved_no_gpu_sees_none(actor):
    actor(parse(LOOKUP).SerializeToString())
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_parts_share_only_the_gpus_that_are_free():
    for parts, free in ((1, 1), (3, 1), (3, 2), (5, 0.5), (2, 8)):
        assert 0 < cluster._gpu_share(parts, free) * parts <= free
