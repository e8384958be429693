"""Each checked command's time over the least that its sessions need, and `validate` beside Polygraphy."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import onnx
from bench_checks import polygraphy
from harness import HERE, Bench, Usage, header, row, timed, verdict

MODELS = ("resnet50", "minilm", "dinov2", "ocr_det", "train_step")
COMMANDS = ("prune", "split --parts 2", "topo --mem-efficient", "recompute")
FIVE_NODES = """<ir_version: 8, opset_import: ["" : 17]>
g (float[N, 4] x) => (float[N, 4] y) <float[4] w = {1, 2, 3, 4}> {
    a = Mul(x, w)  b = Relu(a)  dead = Neg(a)  c = Add(b, x)  y = Tanh(c) }"""
TO_JSON = """import sys, numpy, polygraphy.json
polygraphy.json.save_json([dict(numpy.load(sys.argv[1]))], sys.argv[2])"""


def quickest(run: Callable[[], Usage], times: int) -> float:
    usages = [run() for _ in range(times)]
    if any(usage.code for usage in usages):
        raise RuntimeError(f"{run} failed")
    return min(usage.wall for usage in usages)


def overhead(bench: Bench) -> None:
    start_up(bench)
    header("Over the sessions", "Model", "Sessions", *(f"`{c}`" for c in ("validate", *COMMANDS)))
    validating = {name: over_sessions(bench, name) for name in MODELS}
    header("The same sample", "Model", "`validate`", "Polygraphy", "Ratio")
    for name, ours in validating.items():
        source, folder = bench.model(name), bench.scratch()
        timed(bench.peers, "-c", TO_JSON, bench.feeds(name), inputs := folder / "inputs.json")
        flags = "--load-inputs", inputs
        theirs = quickest(partial(polygraphy, bench, source, source, folder, *flags), 3)
        row(f"`{name}`", f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.2f}x")


def start_up(bench: Bench) -> None:
    header("Five nodes", "Command", "Wall time", "Over `import onnxruntime`", "Target")
    folder = bench.scratch()
    onnx.save(onnx.parser.parse_model(FIVE_NODES), model := folder / "five.onnx")
    least = quickest(partial(timed, sys.executable, "-c", "import onnxruntime"), 9)
    row("`import onnxruntime`", f"{least:.2f} s", "", "")
    for command in (["prune", model, "-o", folder / "out.onnx"], ["validate", model, model]):
        wall = quickest(partial(timed, sys.executable, "-m", "graphcut", *command), 9)
        row(f"`{command[0]}`", f"{wall:.2f} s", f"{wall / least:.1f}x", verdict(wall <= 4 * least))


def over_sessions(bench: Bench, name: str) -> float:
    """Print a model's row, and return the seconds of `validate`."""
    source, feeds = bench.model(name), bench.feeds(name)

    def sessions(*models: object, times: int = 1) -> float:
        script = HERE / "ort_sessions.py"
        return quickest(partial(timed, sys.executable, script, feeds, *models), times)

    def command(*words: object, times: int = 1) -> float:
        flags = "--feeds", feeds, "--provider", "cpu"
        return quickest(partial(bench.graphcut, *words, *flags), times)

    both = sessions(source, source, times=3)
    pairs = [(command("validate", source, source, times=3), both)]
    for words in map(str.split, COMMANDS):
        result = bench.scratch() / ("parts" if words[0] == "split" else "out.onnx")
        wall = command(words[0], source, *words[1:], "-o", result)
        # A split's check runs the parts in turn and then the parent, which is the same work twice.
        results = [result / "parent.onnx"] * 2 if result.is_dir() else [result]
        pairs.append((wall, sessions(source, *results)))
    cells = (f"{wall:.1f} s, {wall / least:.1f}x" for wall, least in pairs)
    row(f"`{name}`", f"{both:.1f} s", *cells)
    return pairs[0][0]
