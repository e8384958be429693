"""A compiled graph that a model names goes with it, or the command fails."""

from pathlib import Path

import pytest
from helpers import save

import graphcut

TEXT = """g (float[4] x) => (float[4] y) {
    y = com.microsoft.EPContext<embed_mode = 0, ep_cache_context = "compiled.bin">(x) }"""


def test_a_compiled_graph_is_copied_and_a_missing_one_is_an_error():
    source = save(TEXT, opsets='"" : 21, "com.microsoft" : 1')
    with pytest.raises(graphcut.InputError, match="cannot copy the compiled graph"):
        graphcut.topo(source, "out/m.onnx", validate=False)
    assert not Path("out/m.onnx").exists()
    Path("compiled.bin").write_bytes(b"kernels")
    graphcut.topo(source, "out/m.onnx", validate=False)
    assert Path("out/compiled.bin").read_bytes() == b"kernels"
