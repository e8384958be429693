"""Every command, flag, JSON key and Python name in docs/reference.md exists as it is shown there."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import typing

import pytest
from helpers import DEMO, DEMO_FEEDS, ROOT

import graphcut
from graphcut.cli.group import cli

REFERENCE = (ROOT / "docs" / "reference.md").read_text()


def rows(title):
    table = REFERENCE.split(f"| {title} |")[1].split("\n\n")[0]
    return [re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines()[2:]]


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"}


def test_the_manual_has_every_command_and_flag_and_no_other():
    shared = {flag for row in rows("Flag") for flag in re.findall(r"`(-[\w-]+)", row[0])}
    own = {
        re.search(r"`(\w+)", row[0])[1]: set(re.findall(r"`(--[\w-]+)", row[2]))
        for row in rows("Command | Writes, without `-o`")
    }
    assert own.keys() == cli.commands.keys()
    for name, command in cli.commands.items():
        assert own[name] <= flags(command) <= own[name] | shared, name
    assert shared <= set().union(*map(flags, cli.commands.values()))


def result_classes():
    modules = (m.name for m in pkgutil.walk_packages(graphcut.__path__, "graphcut."))
    members = (vars(importlib.import_module(name)) for name in modules if "__main__" not in name)
    classes = (item for found in members for item in found.values() if isinstance(item, type))
    return set(filter(dataclasses.is_dataclass, classes))


def test_every_json_key_is_a_field_of_a_result():
    fields = [{each.name for each in dataclasses.fields(kind)} for kind in result_classes()]
    for label, listed in (*rows("Command | Keys"), *rows("Inside")):
        keys = set(re.findall(r"`(\w+)(?:\[\])?`", re.sub(r"\([^)]*\)|[.;] .*", "", listed)))
        if "Those of" not in listed:
            assert keys and any(keys <= names for names in fields), label


def test_python_signatures_are_as_shown():
    block = REFERENCE.split("```text\n")[1].split("```")[0]
    shown = re.findall(r"(?ms)^(\w+)(\(.*?\))(?= ->|  )", block)
    functions = {name for name in graphcut.__all__ if name[0].islower()}
    assert {name for name, _ in shown} == {*functions, "Runner"}
    for name, parameters in shown:
        scope = {}
        exec(compile(ast.parse(f"def f{parameters}: pass"), name, "exec"), scope)
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
            for f in (getattr(graphcut, name), scope["f"])
        )
        assert ours == theirs, name


def test_the_manual_has_every_option():
    from graphcut.api.options import WriteOptions

    listed = " ".join(re.sub(r"\([^)]*\)", "", row[0]) for row in rows("`options`"))
    assert set(re.findall(r"`(\w+)`", listed)) == set(typing.get_type_hints(WriteOptions))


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
