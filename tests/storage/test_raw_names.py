"""A node's name that is not UTF-8 is shown escaped, and written as it was."""

from pathlib import Path

import onnx
from helpers import parse

import graphcut

TEXT = """g (float[n,4] x) => (float[n,4] y) {
    ["/a/cafE"] h = Neg(x)  ["/a/deadE"] d = Abs(x)  ["/b/relu"] y = Relu(h) }"""


def test_names_pass_through_every_command(cli):
    Path("m.onnx").write_bytes(parse(TEXT).SerializeToString().replace(b"E", b"\xe9"))
    assert graphcut.topo("m.onnx").output.read_bytes() == Path("m.onnx").read_bytes()
    assert graphcut.prune("m.onnx").pruned.nodes == ["/a/dead\\xe9"]
    merged = graphcut.merge(graphcut.split("m.onnx", prune=True).output).output
    for path in (merged, graphcut.specialize("m.onnx", dims={"n": 2}).output):
        first = onnx.load(path).graph.node[0]
        assert first.name == b"/a/caf\xe9" and not first.metadata_props
    for command in (["inspect", "--nodes", "*"], ["fit"], ["bisect"], ["diff", "m.onnx"]):
        assert cli(command[0], "m.onnx", *command[1:], "--json").code == 0
