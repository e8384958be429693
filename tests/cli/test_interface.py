"""What users rely on: the listed names and flags, stored files, help and the README."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import DEMO, DEMO_FEEDS, ROOT, run, run_order, runs_before, save

import graphcut
from graphcut.cli.group import cli as group

REFERENCE = (ROOT / "docs" / "reference.md").read_text()
README = (ROOT / "README.md").read_text()


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(TypeError, match="valdate"):
        graphcut.topo(DEMO, valdate=False)


@pytest.mark.parametrize("name", group.commands)
def test_help_ends_with_an_example_and_each_flag_is_documented(cli, name):
    assert cli(name, "--help").out.rstrip().splitlines()[-1].strip().startswith(f"graphcut {name} ")
    flags = [flag for p in group.commands[name].params for flag in p.opts if flag.startswith("--")]
    assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", REFERENCE)] == []


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        (["--help"], "onnx onnxruntime numpy google"),
        (["topo", DEMO, "--prune", "--no-validate"], "onnx onnxruntime numpy"),
        (["prune", "model.onnx"], "onnx onnxruntime"),
        (["validate", "model.onnx", "model.onnx"], "onnx onnxruntime"),
    ],
)
def test_quick_commands_import_little(arguments, heavy):
    save("g (float[N,2] x) => (float[N,2] y) <float[2] w = {1, 2}> { a = Mul(x, w) y = Relu(a) }")
    command = [sys.executable, "-X", "importtime", "-m", "graphcut", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported and imported.isdisjoint(heavy.split())


def test_shell_completion():
    words = {
        "_GRAPHCUT_COMPLETE": "bash_complete",
        "COMP_WORDS": "graphcut topo --mem",
        "COMP_CWORD": "2",
    }
    command = [sys.executable, "-m", "graphcut"]
    done = subprocess.run(command, env=os.environ | words, capture_output=True, text=True)
    assert done.stdout.split() == ["plain,--mem-efficient"]


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_only():
    command = [sys.executable, "-m", "graphcut", "topo", DEMO]
    assert subprocess.run(command, capture_output=True).stderr == b""
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other side has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0 and b"running" in shown


def test_a_usage_error_is_still_one_json_object(cli):
    ran = cli("split", DEMO, "--json")
    assert ran.code == 2 and ran.json["ok"] is False and "--tags" in ran.json["error"]


def test_a_folder_of_format_1_still_opens():
    """fixtures/format1 was written once, and must never be written again."""
    folder, feeds = ROOT / "fixtures" / "format1", dict(np.load(DEMO_FEEDS))
    assert graphcut.validate(DEMO, folder, provider="cpu").exact
    with graphcut.Runner(folder, provider="cpu") as runner:
        np.testing.assert_allclose(
            runner.run(feeds)["logits"], run(DEMO, feeds)["logits"], atol=1e-5
        )
    again = graphcut.topo(folder / "parent.onnx", validate=False)
    assert again.pins and graphcut.inspect(again.output, run=False).control_edges == [
        ("debug", "head")
    ]
    assert runs_before(run_order(again.output, feeds), "/head/debug/Relu", "/head/MatMul")
    shutil.copytree(folder, "out")
    graphcut.split(DEMO, "out", tags={"all": "*"}, parent=False, validate=False)
    assert sorted(os.listdir("out")) == ["all.onnx", "manifest.json"]


def test_the_commands_in_the_readme_run(cli):
    shutil.copytree(ROOT / "fixtures", "fixtures")
    blocks = "".join(README.split("```")[1::2])
    examples = re.findall(
        r"^(\$ )?graphcut (.*)\n((?:(?!\$ |graphcut |sh$|console$).+\n)*)", blocks, re.M
    )
    assert len(examples) >= 8
    for prompt, command, shown in examples:
        ran = cli(*shlex.split(command, comments=True))
        assert ran.code == 0, command
        if prompt and command.startswith(("split", "specialize")):  # the rest depend on the CPU
            lines = {line for line in shown.splitlines() if not line.startswith(("...", "valid"))}
            assert lines and lines <= set(ran.out.splitlines())
    (program,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(program, {})


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
