"""A program written against any release keeps working. fixtures/surface has each release's surface."""

import json

import pytest
from helpers import DEMO, DEMO_FEEDS, ROOT
from surface import surface

import graphcut


@pytest.mark.parametrize(
    "file", sorted((ROOT / "fixtures" / "surface").iterdir()), ids=lambda f: f.stem
)
def test_nothing_that_was_released_is_gone_or_changed(file):
    released, today = json.loads(file.read_text()), surface()
    for listed in ("names", "keys", "properties"):
        assert set(released[listed]) - set(today[listed]) == set()
    for listed in ("exit_codes", "parameters"):
        assert {name: today[listed].get(name) for name in released[listed]} == released[listed]
    for name, before in released["flags"].items():
        now = today["flags"][name]
        assert (now["takes_value"], now["values"]) == (before["takes_value"], before["values"]), (
            name
        )
        assert now["repeats"] >= before["repeats"] and now["required"] <= before["required"], name
        assert now["choices"] is None or set(now["choices"]) >= set(before["choices"]), name
    for name, now in today["parameters"].items():  # a new parameter must have a default
        is_old_function = any(
            old.startswith(name.split("(")[0] + "(") for old in released["parameters"]
        )
        assert name in released["parameters"] or not is_old_function or now["default"], name


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"storage": "External"}, "storage is keep, external or inline, not 'External'"),
        ({"validate": "no"}, "validate is True or False"),
        ({"dims": {"batch": "2"}}, "whole numbers"),
        ({"seed": 1.5}, "--seed"),
        ({"rtol": "1e-3"}, "--rtol"),
        ({"feeds": 3}, "feeds are a path"),
        ({"control_edges": ("a", "b")}, "pairs of node names"),
        ({"feeds": DEMO_FEEDS, "dims": {"batch": 3}}, "batch=3, and the feeds have batch=2"),
    ],
)
def test_a_bad_option_is_refused(options, cause, tmp_path):
    with pytest.raises(graphcut.InputError, match=cause):
        graphcut.topo(DEMO, **options)
    assert not list(tmp_path.iterdir())


def test_dims_may_repeat_what_the_feeds_say():
    assert graphcut.inspect(DEMO, run=False, feeds=DEMO_FEEDS, dims={"batch": 2}).dims["batch"] == 2
