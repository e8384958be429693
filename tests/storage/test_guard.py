"""No command replaces or deletes a file that the user did not give up."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import DEMO, DEMO_FEEDS, X, run, save, snapshot

import graphcut
from graphcut.storage.read import read_model
from graphcut.storage.staging import staged_file, staged_model

FEEDS = dict(np.load(DEMO_FEEDS))


@pytest.mark.parametrize(
    "line",
    [
        "validate --junit a.onnx b.onnx",
        "validate a.onnx b.onnx --junit notes.xml",
        "validate a.onnx b.onnx --html notes.html",
        "validate a.onnx b.onnx --html new --junit new",
        "validate a.onnx b.onnx --feeds in.npz --save-sample in.npz",
        "bisect parts b.onnx --repair parts/embed.onnx",
        "bisect a.onnx parts --repair parts/parent.onnx",
        "bisect a.onnx b.onnx --repair b.onnx",
        "bisect a.onnx b.onnx --repair a.onnx.data",
        "bisect repro/reference.onnx b.onnx --reproducer repro",
        "topo a.onnx -o a.onnx.data",
        "topo 01-sort.onnx --dump-dir .",
        "run parts --feeds in.npz -o in.npz",
        "split parts/parent.onnx --parts 2 -o parts",
    ],
)
def test_no_output_replaces_an_input_or_another_kind_of_file(line, cli):
    graphcut.topo(DEMO, "a.onnx", storage="external", validate=False)
    graphcut.split(DEMO, "parts", validate=False)
    Path("repro").mkdir()
    for name in ("b.onnx", "01-sort.onnx", "repro/reference.onnx"):
        shutil.copy(DEMO, name)
    shutil.copy(DEMO_FEEDS, "in.npz")
    for name in ("notes.xml", "notes.html", "repro/reproducer.json"):
        Path(name).write_text("notes")
    before = snapshot(".")
    assert cli(*line.split()).code == 2
    assert snapshot(".") == before


def edit(file):
    model = onnx.load(file)
    model.graph.doc_string = "edited"
    onnx.save(model, file)


@pytest.mark.parametrize("file", ["embed.onnx", "parent.onnx"])
def test_a_split_does_not_overwrite_edits(file):
    graphcut.split(DEMO, "parts", validate=False)
    graphcut.split(DEMO, "parts", validate=False)
    edit(f"parts/{file}")
    before = snapshot("parts")
    with pytest.raises(graphcut.InputError, match=rf"(?s){file} .*graphcut merge parts"):
        graphcut.split(DEMO, "parts", parts=2)
    assert snapshot("parts") == before


@pytest.mark.parametrize("backup", ["m.onnx.bak", "m.onnx~", "old", "m.onnx.gz"])
def test_a_backup_keeps_its_weights(backup):
    graphcut.topo(DEMO, "m.onnx", storage="external", validate=False)
    old = Path("m.onnx").read_bytes()
    Path(backup).write_bytes(gzip.compress(old) if backup.endswith(".gz") else old)
    graphcut.prune("m.onnx", "m.onnx", outputs="/embed/Gather_out", validate=False)
    Path("m.onnx").write_bytes(old)
    np.testing.assert_equal(run("m.onnx", FEEDS), run(DEMO, FEEDS))


def test_a_result_follows_its_files_until_it_is_edited_in_memory():
    split = graphcut.split(DEMO, "parts", validate=False)
    assert split.parts[0].model.graph.node
    edit("parts/embed.onnx")
    model = onnx.load("parts/embed.onnx")
    model.graph.node[0].op_type, before = "GatherElements", split.parts[0].model
    onnx.save(model, "parts/embed.onnx")
    assert graphcut.merge(split, validate=False).merged.edited == ["embed"]
    before.doc_string = "another edit"
    with pytest.raises(graphcut.InputError, match="changed on disk, and its"):
        graphcut.merge(split)


def test_two_results_of_one_name_keep_their_own_models():
    first, second = (graphcut.specialize(DEMO, dims={"batch": n}, validate=False) for n in (1, 2))
    assert first.output == second.output
    sizes = [
        r.model.graph.input[0].type.tensor_type.shape.dim[0].dim_value for r in (first, second)
    ]
    assert sizes == [1, 2]


def test_commands_with_like_targets_keep_their_staging_folders():
    long = "n" * 60
    with staged_model(read_model(DEMO), Path(f"{long}1.onnx"), "keep") as staged:
        with staged_file(Path(f"{long}2.onnx")) as other:
            other.write_text("")
        assert staged.path.exists()


@pytest.mark.parametrize("storage", ["keep", "inline"])
def test_packed_weights_survive_a_rewrite(storage):
    options = ort.SessionOptions()
    options.optimized_model_filepath = "packed.onnx"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "p.data"
    )
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    ort.InferenceSession(str(DEMO), options, ["CPUExecutionProvider"])
    assert b"prepacked_0" in Path("packed.onnx").read_bytes()
    assert graphcut.topo("packed.onnx", "out.onnx", storage=storage).validation.ok
    os.remove("p.data")
    assert (b"prepacked_0" in Path("out.onnx").read_bytes()) == (storage == "keep")
    np.testing.assert_allclose(
        run("out.onnx", FEEDS, True)["logits"], run(DEMO, FEEDS)["logits"], atol=1e-5
    )


def test_a_pin_s_constant_stays_if_another_node_reads_it():
    source = save("""g (float[4] x) => (float[1,4] y) <int64[1] "graphcut.pin.zero" = {0}> {
        h = Cast<to = 10>(x)  y = Unsqueeze(x, "graphcut.pin.zero")
        ["graphcut.pin.0"] p = Slice(h, "graphcut.pin.zero", "graphcut.pin.zero") }""")
    assert graphcut.topo(source, "out.onnx").pins == 1
    assert run("out.onnx", X)["y"].shape == (1, 4)
