"""graphcut as a process: limits, signals, lost output and paths that are not text."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DEMO, DEMO_FEEDS, save

import graphcut
from graphcut.ort.worker import RunError, Worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, /dev/full and sh")

GRAPHCUT = [sys.executable, "-m", "graphcut"]
#: Only a hang takes this long.
PATIENCE = 120


def shell(script, *arguments, **environment):
    """Run `script`, in which "$@" is graphcut with `arguments`."""
    command = ["sh", "-c", script, "sh", *GRAPHCUT, *arguments]
    return subprocess.run(
        command, capture_output=True, timeout=PATIENCE, env=os.environ | environment
    )


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_a_worker_passes_keywords_and_survives_a_crash():
    with contextlib.closing(Worker()) as worker:
        assert worker.call(int, "ff", base=16) == 255
        with pytest.raises(RunError, match="exit code 7"):
            worker.call(os._exit, 7)
        assert worker.call(dict, function=1) == {"function": 1}


@pytest.mark.parametrize("given", [1, 750_000], ids=["output", "both"])
def test_large_values_pass_under_a_limit_on_file_size(given):
    model = save(f"""g (float[{given}] x) => (float[750000] y) {{
        s = Constant<value_ints = [750000]>()  y = Expand(x, s) }}""")
    np.savez("in.npz", x=np.linspace(0, 1, given, dtype=np.float32))
    done = shell('ulimit -f 512; exec "$@"', "topo", model, "--feeds", "in.npz", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["validation"]["exact"]


def test_a_result_over_the_limit_on_file_size_is_refused():
    done = shell('ulimit -f 1; exec "$@"', "topo", DEMO)
    assert done.returncode == 2 and b"File too large" in done.stderr and not os.listdir()


def test_a_scratch_file_over_the_limit_is_no_verdict_on_the_model():
    done = shell('ulimit -f 8; exec "$@"', "bisect", DEMO)
    assert done.returncode == 2 and b"cannot write" in done.stderr


def test_an_optimised_model_over_the_limit_is_not_said_not_to_load():
    model = save("""g (float[250000] x) => (float[250000] y) {
        s = Constant<value_ints = [250000]>()  folded = ConstantOfShape(s)  y = Max(x, folded) }""")
    done = shell('ulimit -f 512; exec "$@"', "inspect", model)
    assert done.returncode == 2 and b"cannot write the optimised model" in done.stderr


@pytest.mark.parametrize("page", ["/proc/page.html", "file/page.html", "x" * 300, "out.onnx"])
def test_a_page_that_cannot_be_written_is_refused_before_the_model_is(cli, page):
    Path("file").touch()
    assert cli("topo", DEMO, "-o", "out.onnx", "--html", page).code == 2
    assert os.listdir() == ["file"]


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_kill_leaves_no_child_and_no_folder(kill):
    """The child is in a call that never returns and never releases the GIL."""
    program = f"""if True:
        from pathlib import Path
        from graphcut.ort.sessions import Runtime
        from graphcut.storage.read import read_model
        from graphcut.storage.staging import staged_model
        runtime, model = Runtime("cpu"), read_model({str(DEMO)!r})
        with staged_model(model, Path("out.onnx"), "keep"), runtime.open(model):
            runtime.worker.call(exec, "import os; os.mkdir(f'{{os.getpid()}}.pid'); sum(range(2**60))")
    """
    environment = os.environ | {"TMPDIR": os.getcwd()}
    process = subprocess.Popen(
        [sys.executable, "-c", program], env=environment, start_new_session=True
    )
    try:
        wait_until(lambda: list(Path().glob("*.pid")))
        child = next(Path().glob("*.pid")).stem
        assert is_alive(child) and len(list(Path().glob("*graphcut-*"))) == 2
        kill(process.pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(child) and not list(Path().glob("*graphcut-*")))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
def test_a_closed_pipe_changes_no_exit_code(flags):
    reader, writer = os.pipe()
    os.close(reader)
    for model, code in ((DEMO, 0), ("missing.onnx", 2)):
        command = [*GRAPHCUT, "topo", model, "--no-validate", *flags]
        assert subprocess.run(command, stdout=writer, stderr=writer).returncode == code
    os.close(writer)
    assert os.listdir() == ["demo.topo.onnx"]


def test_full_output_fails_only_a_command_that_has_no_other_result():
    done = shell('"$@" >/dev/full', "topo", DEMO, "--no-validate", "--json")
    assert done.returncode == 0 and b"only its report is lost" in done.stderr
    assert os.listdir() == ["demo.topo.onnx"]
    done = shell('"$@" >/dev/full', "inspect", DEMO, "--no-run", "--json")
    assert done.returncode == 2 and b"No space left" in done.stderr


def test_closed_standard_streams():
    assert shell('"$@" <&- >&- 2>&-', "topo", DEMO, "--json").returncode == 0


@pytest.mark.parametrize("module", ["graphcut.cli.group", "graphcut.storage.read", "numpy"])
def test_ctrl_c_during_an_import(module):
    program = f"""if True:
        import signal, sys
        class Finder:
            def find_spec(name, *_):
                if name == {module!r}:
                    signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, Finder)
        from graphcut.cli import main
        main()
    """
    command = [sys.executable, "-c", program, "topo", DEMO, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr.strip()) == (130, "error: interrupted")
    assert json.loads(done.stdout)["exit_code"] == 130 and not os.listdir()


def test_paths_that_are_not_utf8(cli, monkeypatch, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    model = folder / os.fsdecode(b"\xff.onnx")
    result = graphcut.topo(DEMO, model, storage="external", mem_efficient=True)
    assert result.validation.exact and not result.warnings
    assert graphcut.split(model, folder / "parts").validation.status == "match"
    assert cli("run", folder / "parts", "--feeds", DEMO_FEEDS, "--json").code == 0
    assert cli("bisect", model, "--json").code == 0
    broken = save("g (float[4] x) => (float[4] y) { y = NoSuchOp(x) }", folder / "broken.onnx")
    assert "NoSuchOp" in graphcut.validate(broken, broken).problems[0]


def test_utf8_paths_in_an_ascii_locale():
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    target = "caf\u00e9/\u6a21\u578b.onnx"
    done = shell('"$@"', "topo", DEMO, "-o", target, "--external-data", **ascii_only)
    assert (done.returncode, done.stderr) == (0, b"")
    assert onnx.load(target).graph.initializer and Path(f"{target}.data").exists()
