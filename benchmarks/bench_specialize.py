"""`specialize` beside its peers, the peak after `--slice`, and split followed by merge."""

from __future__ import annotations

import shutil
from pathlib import Path

import corpus
import onnx
from harness import MIB, Bench, header, row, timed, verdict

#: The input shapes that all three tools fix.
SHAPES = {
    "wav2vec2": {"input_values": [1, 240_000]},
    "minilm": {name: [1, 128] for name in ("input_ids", "attention_mask", "token_type_ids")},
    "dinov2": {"pixel_values": [1, 3, 518, 518]},
    "ocr_det": {"x": [1, 3, 640, 640]},
}
#: On `wav2vec2`, the MiB that graphcut may take; and the least factor by which a slice pays.
MOST_MIB, LEAST_GAIN = 200, 2.8


def specialize(bench: Bench) -> None:
    header(
        "specialize", "Model", "graphcut", "Polygraphy", "onnxslim", "Shape nodes left", "Target"
    )
    tools = Path(bench.peers).parent
    for name, shapes in SHAPES.items():
        source, folder = bench.model(name), bench.scratch()
        outputs = [folder / f"{n}.onnx" for n in range(3)]
        shutil.copyfile(source, outputs[0])  # so that all read from the page cache
        listed = [(input_, ",".join(map(str, shape))) for input_, shape in shapes.items()]
        flags = [f"--shape={input_}={sizes}" for input_, sizes in listed]
        ours = bench.graphcut("specialize", source, *flags, "--no-validate", "-o", outputs[0])
        sanitize = ["surgeon", "sanitize", source, "--fold-constants", "-o", outputs[1]]
        overrides = ["--override-input-shapes", *(f"{n}:[{sizes}]" for n, sizes in listed)]
        slim = [source, outputs[2], "--input-shapes", *(f"{n}:{sizes}" for n, sizes in listed)]
        theirs = (
            timed(tools / "polygraphy", *sanitize, *overrides),
            timed(tools / "onnxslim", *slim),
        )
        left = " / ".join(_shape_nodes(output) for output in outputs)
        met = not ours.code and ours.rss < MOST_MIB and all(ours.cpu < u.cpu for u in theirs)
        row(f"`{name}`", ours, *theirs, left, verdict(met) if name == "wav2vec2" else "")

    header("--slice 'logits[:,-1:]'", "Model", "Peak, MiB", "Sliced", "Lower by", "Target")
    for name in ("smollm2", "smollm2_int4", "distilgpt2"):
        source, output = bench.model(name), bench.scratch() / "out.onnx"
        done = bench.graphcut("specialize", source, "--slice", "logits[:,-1:]", "-o", output)
        (before, _), (after, _) = bench.peaks(name, source, output)
        met = verdict(not done.code and before >= LEAST_GAIN * after) * name.startswith("smollm2")
        row(f"`{name}`", f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}x", met)


def _shape_nodes(path: Path) -> str:
    if not path.exists():
        return "-"
    return str(sum(node.op_type == "Shape" for node in onnx.load(path).graph.node))


def merge(bench: Bench) -> None:
    header("split, then merge", "Model", "Parts", "MiB", "Bytes gained", "Against the original")
    for name in corpus.NAMES:
        source, folder = bench.model(name), bench.scratch()
        output = folder / source.name
        for way in (["--parts", 3], ["--tag", "all=*"]):
            if not bench.graphcut("split", source, *way, "--no-validate", "-o", folder / "d").code:
                break
        merged = bench.graphcut("merge", folder / "d", "--no-validate", "-o", output).json
        check = bench.graphcut("validate", source, output, "--feeds", bench.feeds(name)).json
        before, after = (
            sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
            for path in (source, output)
        )
        result = "identical" if check["exact"] and check["ok"] else check["status"]
        parts = len(merged["merged"]["parts"])
        row(f"`{name}`", parts, f"{before / MIB:.1f}", f"{after - before:+,}", result)
