"""Whatever goes wrong in a write, the old result or the new one is whole."""

import errno
import functools
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DEMO, manifest, parse, run, run_by_hand, save, snapshot
from onnx import numpy_helper

import graphcut
from graphcut.ir import stored
from graphcut.ir.rewriter import Rewriter
from graphcut.passes import sort
from graphcut.passes.pipeline import Outcome

FEEDS = {"x": np.zeros(512, np.float32)}
STEPS = [(os, name) for name in ("replace", "rename", "link", "unlink", "fsync", "mkdir", "rmdir")]
STEPS.append((stored.Stored, "copy"))


def source(value, scopes="ab"):
    """Return a model with external data that gives `2 * value`."""
    model = parse(f"""g (float[512] x) => (float[512] y) {{
        ["/{scopes[0]}/h"] h = Add(x, v)  ["/{scopes[1]}/y"] y = Add(h, w) }}""")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.full(512, value, np.float32), n) for n in "vw"
    )
    Path(f"in{value}").mkdir()
    onnx.save(model, f"in{value}/m.onnx", save_as_external_data=True, location="m.onnx.data")
    return Path(f"in{value}/m.onnx")


def write_model(model):
    graphcut.topo(model, "out/m.onnx", validate=False)


def model_gives():
    return run("out/m.onnx", FEEDS)["y"][0]


def write_folder(model):
    graphcut.split(model, "out", validate=False)


def folder_gives():
    result = run_by_hand("out", FEEDS)["y"][0]
    assert run(Path("out", manifest("out")["parent"]), FEEDS)["y"][0] == result
    return result


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt():
    raise KeyboardInterrupt


def fails_at(step, fault, action):
    """Run `action` in a fork with `fault` before its n-th file operation; say if it got there."""
    ended, held = os.pipe()
    if pid := os.fork():
        os.close(held)
        with open(ended) as pipe:
            pipe.read()  # until the fork and its watchdog are gone
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, 1, 9)
        return bool(code)
    calls, code = itertools.count(), 70

    def wrapped(real):
        return lambda *args, **kwargs: fault() if next(calls) == step else real(*args, **kwargs)

    try:
        subprocess.Popen = functools.partial(subprocess.Popen, pass_fds=[held])
        for owner, name in STEPS:
            setattr(owner, name, wrapped(getattr(owner, name)))
        action()
        code = int(next(calls) > step)
    except (graphcut.InputError, KeyboardInterrupt):
        code = 1
    finally:
        os._exit(code)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="faults are injected in a fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "fault", [disk_full, interrupt, lambda: os._exit(9)], ids=["full", "ctrl-c", "kill"]
)
@pytest.mark.parametrize(
    ("write", "gives"), [(write_model, model_gives), (write_folder, folder_gives)]
)
def test_a_fault_at_any_step_leaves_a_whole_result(write, gives, fault):
    old, new = source(1), source(2, "ac")
    write(old)
    Path("out/notes.txt").write_text("mine")
    shutil.copytree("out", "before")
    write(new)
    clean, seen = len(snapshot("out")), set()
    for step in itertools.count():
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        if not fails_at(step, fault, lambda: write(new)):
            break
        seen.add(gives())
        write(new)  # the next run clears up
        assert gives() == 4 and len(snapshot("out")) == clean
        assert Path("out/notes.txt").read_text() == "mine"
    assert seen == {2, 4}


def test_writing_over_the_input_leaves_the_users_data_file():
    model = source(1)
    data = Path("in1/m.onnx.data").read_bytes()
    for _ in range(2):
        assert graphcut.prune(model, model).validation.exact
        assert sorted(snapshot("in1")) == ["m.onnx", "m.onnx.1.data", "m.onnx.data"]
    assert Path("in1/m.onnx.data").read_bytes() == data


def test_the_same_command_again_gives_the_same_files():
    model = source(1)
    write_model(model)
    first = snapshot("out")
    write_model(model)
    assert snapshot("out") == first


def test_a_data_file_that_another_model_reads_is_kept():
    write_model(source(1))
    shutil.copy("out/m.onnx", "out/copy.onnx")
    write_model(source(2))
    assert (model_gives(), run("out/copy.onnx", FEEDS)["y"][0]) == (4, 2)


def test_a_new_split_leaves_no_stale_part():
    write_folder(source(1))
    write_folder(source(2, "ac"))
    stems = {name.partition(".")[0] for name in snapshot("out")}
    assert stems == {"a", "c", "parent", "manifest"}


@pytest.mark.parametrize("name", ["a.onnx", "parent.onnx.data", "manifest.json"])
def test_a_split_overwrites_no_file_of_the_users(name):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    with pytest.raises(graphcut.InputError, match=name):
        write_folder(source(1))
    assert snapshot("out") == {name: b"{}"}


def test_a_model_is_not_written_over_its_own_data(cli):
    model = source(1)
    ran = cli("topo", model, "-o", "in1/m.onnx.data")
    assert ran.code == 2 and run(model, FEEDS)["y"][0] == 2


def test_a_split_does_not_replace_its_own_input(cli):
    write_folder(source(1))
    assert cli("split", "out/parent.onnx", "--tag", "all=*", "-o", "out").code == 2


def test_a_result_that_fails_its_check_is_not_put_in_place(cli, monkeypatch):
    def spoil(self, model, context):
        edit = Rewriter(model)
        edit.change(model.index.nodes[-1]).op_type = "ReduceMin"
        return Outcome(edit.finish(), None)

    Path("out.onnx").write_bytes(b"earlier")
    monkeypatch.setattr(sort.Sort, "apply", spoil)
    ran = cli("topo", DEMO, "-o", "out.onnx")
    assert ran.code == 1 and "'range_7' of model differs" in ran.err
    assert snapshot(".") == {"out.onnx": b"earlier"}


def test_a_pass_that_breaks_the_graph_is_caught(cli, monkeypatch):
    def spoil(self, model, context):
        edit = Rewriter(model)
        edit.remove(model.index.nodes[:1])
        return Outcome(edit.finish(), None)

    monkeypatch.setattr(sort.Sort, "apply", spoil)
    ran = cli("topo", DEMO, "--no-validate")
    assert ran.code == 1 and "the sort pass broke the graph" in ran.err and not snapshot(".")


def test_an_unchecked_result_never_replaces_the_input(cli):
    model = save("g (float[4] x) => (float[4] y) { y = NoSuchOp(x)  d = Neg(x) }")
    before = model.read_bytes()
    ran = cli("prune", model, "-o", model)
    assert ran.code == 3 and model.read_bytes() == before
    assert len(onnx.load("model.unchecked.onnx").graph.node) == 1
    assert (
        cli("prune", model, "-o", model, "--no-validate").code == 0 and model.read_bytes() != before
    )
