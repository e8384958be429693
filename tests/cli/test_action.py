"""action.yml: its scripts run with a stand-in for Python, and actionlint reads its steps."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from helpers import ROOT

from graphcut.cli.group import cli

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
#: It notes its arguments, makes "environments" of itself, and needs its library as the real one does.
FAKE_PYTHON = """#!/bin/bash
[[ ":$LD_LIBRARY_PATH:" == *":$RUNNER_TEMP/tool/lib:/cuda:"* ]] || exit 127
printf '%s\\n' "$@" >> "$RUNNER_TEMP/calls"
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; fi
"""


def run_steps(inputs):
    """Run the action's scripts as a runner would; return the arguments that Python was given."""
    python = Path("tool/bin/python").absolute()
    python.parent.mkdir(parents=True)
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)
    (shared := Path("shared.env")).touch()
    values = {f"inputs.{name}": inputs.get(name, "") for name in ACTION["inputs"]}
    values["steps.python.outputs.python-path"] = str(python)
    runner = {
        "RUNNER_TEMP": os.getcwd(),
        "GITHUB_ENV": str(shared),
        "GITHUB_ACTION_PATH": "/action",
    }
    for step in ACTION["runs"]["steps"][1:]:
        own = {key: values[re.sub(r"[${} ]", "", text)] for key, text in step["env"].items()}
        earlier = dict(line.split("=", 1) for line in shared.read_text().splitlines())
        environment = os.environ | runner | earlier | own | {"LD_LIBRARY_PATH": "/cuda"}
        subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=environment, check=True)
    assert "LD_LIBRARY_PATH" not in shared.read_text()  # the user's later steps are left alone
    return Path("calls").read_text().splitlines()


def test_every_input_reaches_a_flag_of_validate():
    inputs = {name: f"{name} 1\r\n\r\n{name} 2" for name in ACTION["inputs"]}
    calls = run_steps(inputs | {"provider": "qnn", "reference": "a", "candidate": "b"})
    flags = {flag for option in cli.commands["validate"].params for flag in option.opts}
    passed = dict(call.split("=")[::-1] for call in calls[calls.index("validate") + 1 : -3])
    others = {"provider", "reference", "candidate", "packages"}
    assert set(passed) == {"qnn"} | {f"{n} {k}" for n in inputs.keys() - others for k in (1, 2)}
    assert set(passed.values()) <= flags and {"packages 1", "packages 2"} < set(calls)


@pytest.mark.parametrize(
    ("provider", "package"),
    [("cpu", "/action"), ("CUDA:1", "/action[cuda]"), ("webgpu", "onnxruntime-ep-webgpu")],
)
def test_the_providers_packages_are_installed(provider, package):
    assert package in run_steps({"provider": provider, "reference": "a"})


@pytest.mark.skipif(not shutil.which("actionlint"), reason="it is run by `make lint-action`")
def test_actionlint_accepts_the_steps():
    """actionlint reads only workflows, so the steps are put into one."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    workflow = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}
    Path("workflow.yml").write_text(yaml.safe_dump(workflow))
    done = subprocess.run(["actionlint", "workflow.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
