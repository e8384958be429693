"""`bisect` and `--repair` on quantised and float16 models, beside onnxruntime's qdq_loss_debug."""

from __future__ import annotations

import random
import sys

import numpy as np
import onnx
from bench_checks import outputs
from harness import HERE, MIB, Bench, header, row, timed, verdict
from onnx import numpy_helper

#: Seconds of wall time for a ranking, and for a repair.
LIMIT = 120
STRICTER_COSINE, PLANTED_COSINE, PLANTED = 0.995, 0.999, 6


def cosine(expected: list, actual: list | None) -> float:
    """The independent judge: plain onnxruntime on the corpus's inputs."""
    a, b = (values[0].ravel().astype(float) for values in (expected, actual or [expected[0] * 0]))
    return float(np.nan_to_num(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1)))


def quantisers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type == "QuantizeLinear"]


def conversions(bench: Bench) -> None:
    honest(bench)
    planted(bench)


def honest(bench: Bench) -> None:
    header(
        "Conversions", "Candidate", "Job", "Result", "Wall time (CPU)", "qdq_loss_debug", "Target"
    )
    for name, options, most in (
        ("resnet50_qdq", ["--min-cosine", 0.99], 0),
        ("minilm_fp16", [], 5),
        ("minilm_q8", ["--min-cosine", STRICTER_COSINE], 5),
    ):
        models, feeds = (bench.model(name.split("_")[0]), bench.model(name)), bench.feeds(name)
        done = bench.graphcut("bisect", *models, "--feeds", feeds, *options)
        found, search = len(done.json["culprits"]), done.json["search"]
        peer = timed(sys.executable, HERE / "qdq_debug.py", *models, feeds)
        row(
            f"`{name}`",
            " ".join(map(str, ["rank", *options])),
            f"{found} culprits; {search['changed']} layers ranked in {search['runs']} runs",
            f"{done.wall:.0f} s ({done.cpu:.0f} s)",
            "fails"
            if peer.code
            else f"{len(peer.json)} tensors in {peer.wall:.0f} s ({peer.cpu:.0f} s)",
            verdict(found <= most and done.wall < LIMIT),
        )
    repaired = bench.scratch() / "repaired.onnx"
    done = bench.graphcut("bisect", *models, "--feeds", feeds, *options, "--repair", repaired)
    expected, repair = outputs(models[0], feeds), done.json["repair"]
    before, after = (cosine(expected, outputs(model, feeds)) for model in (models[1], repaired))
    row(
        f"`{name}`",
        f"repair --min-cosine {STRICTER_COSINE}",
        f"{len(repair['layers'])} layers, +{(repair['added_bytes'] or 0) / MIB:.1f} MiB; "
        f"cosine {before:.4f} to {after:.4f}",
        f"{done.wall:.0f} s ({done.cpu:.0f} s)",
        "has no repair",
        verdict(not done.code and after >= STRICTER_COSINE and done.wall < LIMIT),
    )


def planted(bench: Bench) -> None:
    header(
        "A bad scale in `resnet50_qdq`",
        "Factor",
        "Faults that show",
        "First culprit",
        "Repaired",
        "Q nodes kept, least",
        "First in qdq_loss_debug",
        "Target",
    )
    source, feeds, folder = bench.model("resnet50"), bench.feeds("resnet50"), bench.scratch()
    faulty, repaired = folder / "faulty.onnx", folder / "repaired.onnx"
    expected = outputs(source, feeds)
    for factor in (100, 0.01):
        results = []
        for seed in range(PLANTED):
            model = onnx.load(bench.model("resnet50_qdq"))
            name = random.Random(f"{factor} {seed}").choice(quantisers(model)).input[1]
            scale = next(tensor for tensor in model.graph.initializer if tensor.name == name)
            wrong = np.asarray(numpy_helper.to_array(scale) * factor, np.float32)
            scale.CopyFrom(numpy_helper.from_array(wrong, name))
            onnx.save(model, faulty)
            if cosine(expected, outputs(faulty, feeds)) >= PLANTED_COSINE:
                continue
            tensors = [node.input[0] for node in quantisers(model) if node.input[1] == name]
            makers = [node.name for node in model.graph.node if node.output[0] in tensors]
            options = "--feeds", feeds, "--min-cosine", PLANTED_COSINE, "--repair", repaired
            done = bench.graphcut("bisect", source, faulty, *options)
            peer = timed(sys.executable, HERE / "qdq_debug.py", source, faulty, feeds)
            mended = not done.code and cosine(expected, outputs(repaired, feeds)) >= PLANTED_COSINE
            results.append(
                (
                    done.json["culprits"][0]["node"] in (makers or ["/conv1/Conv"]),
                    mended,
                    mended and len(quantisers(onnx.load(repaired))) / len(quantisers(model)),
                    not peer.code and peer.json[0] in tensors,
                )
            )
        first, mended, kept, theirs = zip(*results, strict=True)
        met = all(first) and min(kept) >= 0.9
        row(
            factor,
            len(results),
            sum(first),
            sum(mended),
            f"{min(kept):.0%}",
            sum(theirs),
            verdict(met),
        )
