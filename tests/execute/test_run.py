import os
import shutil
import signal
import socket
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from cases import CASES, NONDETERMINISTIC, write_case
from helpers import DEMO, DEMO_FEEDS, ROOT, X, assert_same, run, save
from test_providers import CUSTOM, environment

import graphcut
from graphcut.execute import cluster
from graphcut.execute.folder import Folder

FEEDS = dict(np.load(DEMO_FEEDS))


def assert_close(expected, actual):
    assert list(expected) == list(actual)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", sorted(CASES.keys() - NONDETERMINISTIC))
def test_every_case_runs(name, tmp_path):
    source, feeds = write_case(name, tmp_path), CASES[name]().feeds
    graphcut.split(source, "out", parts=2, parent=False, validate=False, feeds=feeds)
    with graphcut.Runner("out", provider="cpu") as runner:
        assert_same(run(source, feeds), runner.run(feeds))


@pytest.mark.parametrize("options", [{"tags": True}, {"max_memory": "300kB"}])
def test_the_command_writes_one_file_for_each_set_of_inputs(cli, options):
    graphcut.split(DEMO, "out", validate=False, **options)
    short = {name: value[:1, :5] for name, value in FEEDS.items()}
    np.savez("short.npz", **short)
    assert cli("run", "out", "--feeds", DEMO_FEEDS, "-o", "y.npz").code == 0
    assert_close(run(DEMO, FEEDS), dict(np.load("y.npz")))
    ran = cli("run", "out", "--feeds", DEMO_FEEDS, "--feeds", "short.npz", "-o", "y.npz", "--json")
    assert ran.json["files"] == ["y.0.npz", "y.1.npz"]
    assert_close(run(DEMO, short), dict(np.load("y.1.npz")))


def test_sequences_and_strings_reach_the_npz(cli, tmp_path):
    graphcut.split(write_case("sequence-at-cut", tmp_path), "out", validate=False)
    graphcut.run("out", CASES["sequence-at-cut"]().feeds, "y.npz")
    assert list(np.load("y.npz")) == ["y", "items.0", "items.1"]
    graphcut.split(write_case("string-tensors", tmp_path), "out", validate=False)
    graphcut.run("out", CASES["string-tensors"]().feeds, "y.npz")
    assert np.load("y.npz")["y"].tolist() == ["caf\u00e9!", "?"]


def test_random_ops_repeat_only_with_a_seed(tmp_path):
    graphcut.split(write_case("unseeded-random", tmp_path), "out", validate=False)
    draws = []
    for seed in (1, 1, 2):
        with graphcut.Runner("out", seed=seed) as runner:
            draws.append(runner.run(X)["noisy"].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_mistakes_are_named(cli, no_cuda):
    graphcut.split(DEMO, "out", validate=False)
    command = ["run", "out", "--feeds", DEMO_FEEDS]
    assert "nearest: encoder" in cli(*command, "--on", "encodr=cpu").err
    assert cli(*command, "--on", "encoder=cuda:1").code == 3
    assert cli(*command, "-o", DEMO_FEEDS).code == 2
    np.savez("bad.npz", **(FEEDS | {"input_ids": FEEDS["input_ids"] + 1000}))
    ran = cli("run", "out", "--feeds", "bad.npz")
    assert ran.code == 3 and "part 'embed' does not run" in ran.err


def split_negation(folder="negation"):
    text = 'g (float[N] x) => (float[N] y) { ["/a/h"] h = Abs(x)  ["/b/y"] y = Neg(h) }'
    return graphcut.split(save(text, "negation.onnx"), folder, validate=False).output


def assert_threads_get_their_own_results(runner, calls):
    def work(thread):
        # Large values go through shared memory, and small ones through the pipe.
        feeds = [
            {"x": np.full(300_000 if n % 3 else 4, thread * 100 + n, "f")} for n in range(calls)
        ]
        results = runner.run_many(feeds) if thread % 2 else map(runner.run, feeds)
        for given, result in zip(feeds, results, strict=True):
            assert np.array_equal(result["y"], -given["x"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def assert_closing_ends_all_use(runner):
    begun = runner.run_many([X] * 9)
    next(begun)
    runner.close()
    runner.close()
    for use in (
        lambda: runner.run(X),
        lambda: runner.run_many([X]),
        begun.__next__,
        runner.__enter__,
    ):
        with pytest.raises(graphcut.InputError, match="closed"):
            use()


def test_threads_share_a_runner():
    with graphcut.Runner(split_negation(), provider="cpu") as runner:
        assert_threads_get_their_own_results(runner, 30)
        assert_threads_get_their_own_results(runner, 2)  # the thread that started the child is gone
        assert_closing_ends_all_use(runner)
        assert not runner._parts._worker.running


def test_closing_while_other_threads_run():
    def work():
        with pytest.raises(graphcut.InputError, match="closed"):
            while True:
                assert np.array_equal(runner.run(X)["y"], -abs(X["x"]))

    with ThreadPoolExecutor(3) as pool, graphcut.Runner(split_negation(), provider="cpu") as runner:
        working = [pool.submit(work) for _ in range(3)]
        list(runner.run_many([X] * 20))
    assert [future.result() for future in working] == [None] * 3
    assert not runner._parts._worker.running


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_does_not_disturb_its_parents_runner():
    with graphcut.Runner(split_negation(), provider="cpu") as runner:
        runner.run(X)
        if not (pid := os.fork()):
            try:
                assert_threads_get_their_own_results(runner, 10)
                runner.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert_threads_get_their_own_results(runner, 10)
        assert os.waitpid(pid, 0)[1] == 0
        assert runner.run(X)


def test_a_folder_of_feeds_gives_a_file_for_each(tmp_path):
    (feeds := tmp_path / "feeds").mkdir()
    for name, value in (("a", 1), ("b", 2)):
        np.savez(feeds / name, x=np.full(4, value, "f"))
    files = graphcut.run(split_negation(), feeds, provider="cpu").files
    assert [np.load(file)["y"][0] for file in files] == [-1, -2]


@pytest.mark.parametrize("missing", [*cluster._PATCHES, None])
def test_an_untested_ray_is_refused_before_it_starts(monkeypatch, missing):
    import ray

    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    if missing:
        monkeypatch.delattr(missing)
    else:
        monkeypatch.setattr(ray, "__version__", "2.610.0")
    with pytest.raises(graphcut.CheckError, match=missing or "not tested on Ray 2.610.0"):
        graphcut.Runner(split_negation(), ray=True)


def test_the_ray_extra_is_the_tested_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["ray"] == [f"ray=={cluster.TESTED_RAY}.*"]


def test_a_cluster_that_does_not_answer(cli):
    graphcut.split(DEMO, "out", validate=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        ran = cli("run", "out", "--feeds", DEMO_FEEDS, "--ray", address)
    assert ran.code == 3 and f"cannot reach Ray at {address}" in ran.err


def assert_auto_tries_cuda_and_libraries_travel():
    """The runners join an instance that claims a GPU, as a cluster whose machines lack the library."""
    import ray

    assert ray.cluster_resources()["GPU"] == 1
    source = save(CUSTOM, "custom.onnx", opsets='"" : 17, "ai.onnx.contrib" : 1')
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    graphcut.split(source, "one", parts=1, validate=False)
    gone, real = Path(shutil.copy(library, "gone.so")), Folder.loadable
    options = {"custom_ops": gone, "python": environment(Path("env").absolute(), np, onnxruntime)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "loadable", lambda *a: gone.unlink() or real(*a))
        with graphcut.Runner("one", ray=True, **options) as shipped:
            assert_same({"y": np.abs(X["x"])}, shipped.run(X))
            chosen = set(shipped.providers.values())
    if chosen != {"cuda"}:
        assert chosen == {"cpu"}
        with pytest.raises(graphcut.CheckError, match="CUDA does not work"):
            graphcut.Runner("one", ray=True, provider="cuda")


def test_on_ray_with_a_killed_actor_and_a_part_that_fails(monkeypatch):
    import ray

    def checked_init(*arguments, init=ray.init, **options):
        """Ray calls `init` by itself when it is used after a shutdown, without the patches."""
        assert ray._private.ray_constants.ENABLE_RAY_CLUSTER is False
        return init(*arguments, **options)

    monkeypatch.setattr(ray, "init", checked_init)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')

    edge = "/head/debug/Relu", "/head/MatMul"
    graphcut.split(
        DEMO, "out", tags="embed,encoder,head,debug", control_edges=[edge], validate=False
    )
    samples = [
        {name: value[:, :length] for name, value in FEEDS.items()} for length in range(2, 14)
    ]
    with graphcut.Runner("out", provider="cpu") as local:
        expected = list(local.run_many(samples))
    taken = []

    def counted():
        for sample in samples:
            taken.append(sample)
            yield sample

    with graphcut.Runner("out", ray=True, provider="cpu") as runner:
        assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
        assert "dashboard" not in ray._private.worker._global_node.all_processes
        results = runner.run_many(counted())
        actual = [next(results)]
        assert 1 < len(taken) <= 5
        os.kill(ray.get(runner._parts.actors[1].pid.remote()), signal.SIGKILL)
        actual += results
        with pytest.raises(graphcut.CheckError, match="part 'embed' does not run"):
            runner.run(FEEDS | {"input_ids": FEEDS["input_ids"] + 1000})

        # A second runner joins this instance, as it would a cluster, and so ships its files.
        source = save('g (float[4] x) => (float[4] y) { ["/a/h"] h = Sin(x)  ["/b/y"] y = Neg(h) }')
        graphcut.split(source, "small", validate=False)
        graphcut.split(DEMO, "external", storage="external", validate=False)
        with graphcut.Runner("external", ray=True, provider="cpu") as shipped:
            assert_close(expected[0], shipped.run(samples[0]))
        with monkeypatch.context() as patch, pytest.raises(graphcut.CheckError, match="no GPU"):
            patch.setattr(ray, "cluster_resources", dict)
            graphcut.Runner("small", ray=True, provider="cuda")
        assert_auto_tries_cuda_and_libraries_travel()

        ray.kill(runner._parts.actors[0])
        with pytest.raises(graphcut.CheckError, match="actor died"):
            runner.run(FEEDS)
        last = graphcut.Runner(split_negation(), ray=True, provider="cpu")
    with last:  # the instance lives until its last runner closes
        assert ray.is_initialized()
        assert_threads_get_their_own_results(last, 6)
        assert_closing_ends_all_use(last)
    assert not ray.is_initialized()
    for want, got in zip(expected, actual, strict=True):
        assert_same(want, got)
