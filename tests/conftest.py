import json
import os
from contextlib import closing
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["GRAPHCUT_DEBUG"] = "1"
os.environ.pop("GITHUB_STEP_SUMMARY", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--provider", help="run the device suite on this provider")
    parser.addoption("--python", help="the environment that has that provider")


def pytest_collection_modifyitems(config, items):
    provider = config.getoption("--provider")
    for item in items:
        marker = item.get_closest_marker("device")
        if marker and not (provider and provider in (marker.args or [provider])):
            item.add_marker(pytest.mark.skip(reason="it needs a provider; see docs/providers.md"))


@pytest.fixture(scope="session")
def where(request):
    """The arguments that put a model on the device suite's provider."""
    config = request.config
    python = config.getoption("--python")
    python = str(config.invocation_params.dir / python) if python else None
    return {"provider": config.getoption("--provider"), "python": python}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


#: These test the child process itself, or what it loads, so each of their commands gets a new one.
OWN_CHILD = {"device", "interface", "process", "providers", "run", "webgpu", "writing"}


class KeptWorker:
    """A worker whose child outlives the command."""

    def __init__(self, worker):
        self._worker = worker

    def __getattr__(self, name):
        return getattr(self._worker, name)

    def close(self):
        pass


@pytest.fixture(scope="module", autouse=True)
def _one_child(request):
    """Share a child among a module's commands: starting one takes longer than most checks do."""
    from graphcut.ort.worker import Worker

    with pytest.MonkeyPatch.context() as patch, closing(Worker()) as worker:
        if request.module.__name__.removeprefix("test_") not in OWN_CHILD:
            patch.setattr("graphcut.api.context.Worker", lambda: KeptWorker(worker))
        yield


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process."""
    from graphcut.cli.group import invoke

    monkeypatch.setattr("graphcut.report.show.LOG_SECONDS", 3600)  # a busy machine logs nothing

    def call(*arguments):
        capsys.readouterr()
        code = invoke([str(argument) for argument in arguments])
        return Ran(code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def no_cuda():
    from graphcut.ort.sessions import Runtime

    runtime = Runtime()
    provider = runtime.provider.name
    runtime.close()
    if provider != "cpu":
        pytest.skip("this test needs a machine where CUDA does not work")


@pytest.fixture
def processes():
    """A test that asks for this has whole processes measured, as users do."""


@pytest.fixture(autouse=True)
def _estimated_processes(request, monkeypatch):
    """Each measurement starts Python and onnxruntime, which takes longer than most tests do."""
    if "processes" not in request.fixturenames:
        for module in ("passes.memory.whole", "measure.process_estimate"):
            monkeypatch.setattr(f"graphcut.{module}.process_cost", lambda *_: None)
