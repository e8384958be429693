"""The commands of docs/walkthrough.md, in a shell, on the published model."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from helpers import ROOT, run


def test_a_published_model_goes_all_the_way():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.S)
    assert len(blocks) == 5
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", "".join(blocks)], env=os.environ | {"PATH": path}, check=True)

    ids = np.random.default_rng(0).integers(1000, 9000, (2, 300))
    mask = np.arange(300) < np.array([[300], [7]])
    feeds = {"input_ids": ids, "attention_mask": mask.astype(int), "token_type_ids": 0 * ids}
    tokens = run("minilm/onnx/model.onnx", feeds)["last_hidden_state"]
    pooled = (tokens * mask[..., None]).sum(1)
    actual = run("small.onnx", {k: v.astype(np.int32) for k, v in feeds.items()}, optimise=True)
    expected = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    np.testing.assert_allclose(actual["embedding"], expected, atol=1e-5)
    assert not list(ElementTree.parse("report.xml").iter("failure"))
