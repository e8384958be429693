import pytest


@pytest.fixture
def processes():
    """A test that asks for this has whole processes measured, as users do."""


@pytest.fixture(autouse=True)
def _estimated_processes(request, monkeypatch):
    """Each measurement starts Python and onnxruntime, which takes longer than most tests do."""
    if "processes" not in request.fixturenames:
        for module in ("passes.memory.whole", "measure.process_estimate"):
            monkeypatch.setattr(f"graphcut.{module}.process_cost", lambda *_: None)
