"""The smallest pair of models that shows a fault, with the inputs on which it does."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from graphcut.check.bisect import Bisection, Finding
from graphcut.errors import CheckError, InputError
from graphcut.inputs.feeds import save_npz
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import facts_of
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError
from graphcut.storage.guard import Kind, check_output
from graphcut.storage.staging import put_model, write_text

_NOTE = "reproducer.json"
FILES = ("reference.onnx", "candidate.onnx", "inputs.npz")


def check_folder(folder: Path, inputs: Sequence[Path]) -> None:
    if not (folder / _NOTE).exists() and (found := [f for f in FILES if (folder / f).exists()]):
        raise InputError(f"{folder / found[0]} exists, and is not from an earlier reproducer")
    for file in FILES:
        kind: Kind = "model" if file.endswith(".onnx") else ".npz"
        check_output(folder / file, kind, "--reproducer", inputs)


def write_reproducer(
    folder: Path, bisection: Bisection, finding: Finding, runtime: Runtime, feeds: Sequence[Values]
) -> None:
    sides, name = (bisection.reference, bisection.candidate), finding.name
    nodes = [side.nodes([name]) for side in sides]
    inputs = list(
        dict.fromkeys(n for side, own in zip(sides, nodes, strict=True) for n in side.reads(own))
    )
    inner = [n for n in inputs if n in bisection.joints]
    try:
        with runtime.open(sides[0].model, expose=[name, *inner]) as session:
            results = [session.run(each, [name, *inner]) for each in feeds[: finding.sample + 1]]
    except RunError as error:
        raise CheckError(f"the reference does not run: {error}") from None
    values = feeds[finding.sample] | results[-1]

    culprit = sides[1].index.label(sides[1].producer(name))
    write_text(folder / _NOTE, json.dumps({"node": culprit, "tensor": name}, indent=2) + "\n")
    for side, own, file in zip(sides, nodes, FILES, strict=False):
        types = bisection.types | (
            bisection.their_types([*inputs, name]) if side is sides[1] else {}
        )
        for known in (*inputs, name):
            if (fact := facts_of(types[known])).element:
                shape = np.shape(values[known])
                # The output's shape may be the very thing that differs.
                types[known] = fact._replace(
                    dims=(None,) * len(shape) if known == name else shape
                ).type_proto()
        subgraph, _ = side.build(own, [name], types, inputs=inputs)
        edit = Rewriter(subgraph)
        edit.set_outputs([pb.ValueInfoProto(name=name, type=types[name])])
        put_model(edit.finish(), folder / file)
    save_npz(folder / FILES[2], {n: values[n] for n in inputs})
