"""How many seeded faults `validate` and Polygraphy catch, and `bisect` locates, with no flags."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
import onnx
from harness import Bench, Usage, header, row, timed, verdict
from mutations import KINDS, mutate

SEEDS = 2


def outputs(model: Path, feeds: Path) -> list | None:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    try:
        session = onnxruntime.InferenceSession(model, None, ["CPUExecutionProvider"])
        return session.run(None, dict(np.load(feeds)))
    except Exception:  # a mutant may not load or run
        return None


def differs(expected: list, actual: list | None) -> bool:
    """The independent judge: plain onnxruntime on the corpus's inputs."""
    if actual is None:
        return True
    pairs = zip(expected, actual, strict=True)
    return any(a.shape != b.shape or not np.allclose(b, a, 1e-3, 1e-3 * a.std()) for a, b in pairs)


def polygraphy(
    bench: Bench, reference: Path, candidate: Path, folder: Path, *flags: object
) -> Usage:
    tool, expected = Path(bench.peers).with_name("polygraphy"), folder / "expected.json"
    saved = timed(tool, "run", reference, "--onnxrt", "--save-outputs", expected, *flags)
    done = timed(tool, "run", candidate, "--onnxrt", "--load-outputs", expected, *flags)
    return Usage(
        saved.code or done.code, saved.cpu + done.cpu, saved.wall + done.wall, done.rss, ""
    )


def checks(bench: Bench) -> None:
    header(
        "Mutations",
        "Model",
        "Faults that show",
        "`validate` catches",
        "`bisect` names exactly",
        "Polygraphy catches",
        "Target",
    )
    for name in ("minilm", "resnet50", "piper"):
        source, folder = bench.model(name), bench.scratch()
        original, expected = onnx.load(source), outputs(source, bench.feeds(name))
        results: list[list[tuple[bool, float]]] = [[], [], []]
        for kind, seed in itertools.product(KINDS, range(SEEDS)):
            if not (mutation := mutate(original, kind, seed)):
                continue
            onnx.save(mutation.model, mutant := folder / "mutant.onnx")
            if not differs(expected, outputs(mutant, bench.feeds(name))):
                continue
            checked, located = (
                bench.graphcut(command, source, mutant) for command in ("validate", "bisect")
            )
            named = {culprit["node"] for culprit in located.json.get("culprits", [])}
            theirs = polygraphy(bench, source, mutant, folder)
            hits = checked.code == 1, named == mutation.nodes, theirs.code != 0
            for scores, hit, usage in zip(results, hits, (checked, located, theirs), strict=True):
                scores.append((hit, usage.wall))
            if not all(hits[:2]):
                print(f"missed: {mutation.what}; bisect named {sorted(named)}")
        cells = [
            f"{sum(hit for hit, _ in r)}, in {np.mean([wall for _, wall in r]):.1f} s each"
            for r in results
        ]
        if polygraphy(bench, source, source, folder).code:
            cells[2] = "no score: it fails the model against itself"
        row(
            f"`{name}`",
            len(results[0]),
            *cells,
            verdict(all(hit for r in results[:2] for hit, _ in r)),
        )
