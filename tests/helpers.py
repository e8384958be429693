"""Small models in text, and plain onnxruntime: the judge that shares no code with graphcut."""

import json
import random
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import TensorProto, helper

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "fixtures" / "demo.onnx"
DEMO_FEEDS = ROOT / "fixtures" / "demo.npz"
X = {"x": np.linspace(-1.5, 2.5, 4, dtype=np.float32)}


def parse(text, opsets='"" : 21', ir=10):
    return onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{opsets}]>\n{text}")


def save(model, name="model.onnx", **options):
    onnx.save(parse(model, **options) if isinstance(model, str) else model, name)
    return Path(name)


def session(path, optimise=False, profile=None):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, f"{profile}/profile"
    source = path.SerializeToString() if isinstance(path, onnx.ModelProto) else str(path)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def run(path, values, optimise=False):
    loaded = session(path, optimise)
    inputs = [*loaded.get_inputs(), *loaded.get_overridable_initializers()]
    feeds = {i.name: values[i.name] for i in inputs if i.name in values}
    return dict(zip((o.name for o in loaded.get_outputs()), loaded.run(None, feeds), strict=True))


def manifest(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def run_by_hand(folder, feeds):
    values, listed = dict(feeds), manifest(folder)
    for part in listed["parts"]:
        values |= run(Path(folder) / part["file"], values)
    return {name: values[name] for name in listed["outputs"]}


def assert_same(expected, actual):
    assert list(expected) == list(actual)
    np.testing.assert_equal(actual, expected)


def run_order(path, feeds, optimise=True):
    """Return the names of the nodes in the order of onnxruntime's profile."""
    with tempfile.TemporaryDirectory() as folder:
        loaded = session(path, optimise, folder)
        loaded.run(None, feeds)
        events = json.loads(Path(loaded.end_profiling()).read_text())
    return [e["name"].removesuffix("_kernel_time") for e in events if e["cat"] == "Node"]


def runs_before(order, first, second):
    """Inlining puts a prefix before a node's name."""
    a, b = (next(i for i, name in enumerate(order) if name.endswith(n)) for n in (first, second))
    return a < b


def names(path):
    return [node.name for node in onnx.load(path, load_external_data=False).graph.node]


def real_names(path):
    return [name for name in names(path) if not name.startswith("graphcut.pin.")]


def parts_of(folder):
    return {p["name"]: real_names(Path(folder) / p["file"]) for p in manifest(folder)["parts"]}


def snapshot(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def random_model(seed, size=14, tags="abc"):
    """Return a shuffled graph with weights, constants, captures, dead and untagged nodes."""
    rng = random.Random(seed)
    values, nodes = ["x", "w"], []

    def info(name, element=TensorProto.FLOAT, shape=(4,)):
        return helper.make_tensor_value_info(name, element, shape)

    for number in range(size):
        out, (a, b) = f"v{number}", (rng.choice(values[-6:] + values[:1]) for _ in range(2))
        scope = rng.choice([*(f"/{tag}" for tag in tags), ""]) if number else f"/{tags[0]}"
        name, kind = f"{scope}/n{number}", rng.random() if number else 1
        if kind < 0.1:
            value = helper.make_tensor("", TensorProto.FLOAT, [4], [number] * 4)
            nodes.append(helper.make_node("Constant", [], [out], name, value=value))
        elif kind < 0.2:
            branches = {
                key: helper.make_graph(
                    [helper.make_node("Sin", [read], ["t"])], key, [], [info("t")]
                )
                for key, read in (("then_branch", a), ("else_branch", b))
            }
            nodes.append(helper.make_node("If", ["flag"], [out], name, **branches))
        elif kind < 0.5:
            nodes.append(helper.make_node(rng.choice(["Tanh", "Neg", "Cos"]), [a], [out], name))
        else:
            a = a if number else "x"
            nodes.append(helper.make_node(rng.choice(["Add", "Sub", "Max"]), [a, b], [out], name))
        values.append(out)
    rng.shuffle(nodes)
    outputs = dict.fromkeys([values[-1], "v0", rng.choice(values)])
    graph = helper.make_graph(
        nodes,
        "random",
        [info("x"), info("flag", TensorProto.BOOL, ())],
        [info(name) for name in outputs],
        [helper.make_tensor("w", TensorProto.FLOAT, [4], [1, 2, 3, 4])],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
