"""The child process that holds onnxruntime's sessions.

It may be another environment's Python, so what it imports needs only numpy and onnxruntime.
"""

from __future__ import annotations

import errno
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from graphcut.ort import devices, meter
from graphcut.ort.assignment import Assignment, is_recorded, read_assignment
from graphcut.ort.channel import Channel
from graphcut.ort.native import captured_log, explain, native, ort
from graphcut.ort.providers import Provider, Use

#: onnxruntime's log levels for everything, and for fatal errors only. Errors reach us as exceptions.
_LOG_VERBOSE, _LOG_FATAL = 0, 4

Saved = Literal["weights", "packed", "places"]


@dataclass(frozen=True)
class Spec:
    """How to open one session."""

    path: str
    provider: Provider
    #: `off`, `extended` (fusions that keep tensor names) or `default`.
    optimise: str = "off"
    #: Where the external data lies, if not beside `path`.
    data_folder: str = ""
    #: Profile into this folder, with the allocator set up so that its figures are exact.
    profile: str = ""
    #: Write the optimised model here.
    save: str = ""
    #: What that holds of the weights: a copy, a copy with their packed forms, or only their places.
    saved: Saved = "weights"
    #: False leaves weights as they are in the file. Packing copies them, and pays over many runs.
    packs: bool = True
    use: Use = "check"
    #: Find out which nodes are on the CPU only because onnxruntime prefers them there.
    reasons: bool = False


@dataclass(frozen=True)
class Loaded:
    #: What onnxruntime infers for each output: its type in words, and its shape.
    declared: dict[str, tuple[str, list[Any]]]
    #: None on the CPU provider.
    assignment: Assignment | None
    seconds: float


class NotLoadedError(RuntimeError):
    """onnxruntime carried on without the provider."""


@dataclass(frozen=True)
class Step:
    """One node's run, from the profile."""

    name: str
    op: str
    provider: str
    microseconds: int
    outputs: list[tuple[str, list[int]]]
    output_bytes: int
    #: The bytes that the allocator had handed out before and after.
    before: int
    after: int
    #: The most that it had handed out at any time so far, a kernel's scratch included, and what
    #: it had before the node. Both count the bytes by which it rounds up.
    high_water: int = 0
    rounded_before: int = 0


@dataclass(frozen=True)
class _ModelPath:
    """A path in bytes. A session would take plain bytes for the model's content."""

    path: str

    def __fspath__(self) -> str | bytes:
        return native(self.path)


def open_session(spec: Spec) -> Any:
    return open_assigned(spec)[0]


def open_assigned(spec: Spec) -> tuple[Any, Assignment | None]:
    """Return a session, and the nodes that its provider took."""
    runtime, options = ort(), session_options(spec)
    source: _ModelPath | bytes = _ModelPath(spec.path)
    if spec.data_folder:
        entry = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(entry, native(spec.data_folder))
        source = Path(spec.path).read_bytes()
    name, providers = devices.attach(spec.provider, spec.use, options)
    if spec.provider.is_host:
        with ExitStack() as stack:
            if spec.profile and spec.provider.reports_memory:
                meter.share_new_arena()
                stack.callback(meter.share_new_arena)
                options.add_session_config_entry("session.use_env_allocators", "1")
            open_on = partial(runtime.InferenceSession, providers=providers, enable_fallback=0)
            session = open_on(source, options)
            if spec.profile and spec.provider.reports_memory:
                helper = session_options(Spec("", spec.provider, profile=spec.profile), "ballast")
                helper.add_session_config_entry("session.use_env_allocators", "1")
                with suppress(KeyError):  # releases before 1.28 report no memory
                    session.ballast = meter.fill_to_high_water(lambda model: open_on(model, helper))
            return session, None
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if reads_log := spec.reasons or not is_recorded(runtime.InferenceSession):
        options.log_severity_level = _LOG_VERBOSE
    with ExitStack() as stack:
        log = stack.enter_context(captured_log()) if reads_log else []
        session = runtime.InferenceSession(source, options, providers, enable_fallback=0)
    # onnxruntime only logs a provider that fails to load, and carries on with the CPU.
    if name not in session.get_providers():
        raise NotLoadedError(f"onnxruntime could not load {name}")
    return session, read_assignment(session, log)


def session_options(spec: Spec, profile_name: str = "profile") -> Any:
    runtime = ort()
    options = runtime.SessionOptions()
    options.log_severity_level = _LOG_FATAL
    if spec.use == "stock":
        return options
    levels = runtime.GraphOptimizationLevel
    if spec.optimise != "default":
        level = levels.ORT_DISABLE_ALL if spec.optimise == "off" else levels.ORT_ENABLE_EXTENDED
        options.graph_optimization_level = level
    # The memory pattern allocates a further block on the second run. The arena never frees, but
    # without it each large tensor gets new pages, which can take as long as computing it.
    options.enable_mem_pattern = spec.use == "serve"
    options.enable_cpu_mem_arena = bool(spec.profile) or spec.use in ("check", "serve")
    # Each session has its own threads, which would otherwise spin while the next part runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if spec.use == "once" or not spec.packs:
        options.add_session_config_entry("session.disable_prepacking", "1")
    if spec.profile:
        options.enable_profiling = True
        options.profile_file_prefix = native(os.path.join(spec.profile, profile_name))
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    if spec.save:
        options.optimized_model_filepath = native(spec.save)
    if spec.save and spec.saved != "places":
        entry = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(entry, "optimised.data")
    if spec.save and spec.saved == "packed":
        entry = "session.save_external_prepacked_constant_initializers"
        options.add_session_config_entry(entry, "1")
    return options


_sessions: dict[int, Any] = {}
_held: dict[str, Any] = {}


def load(key: int, spec: Spec) -> Loaded:
    start = time.perf_counter()
    session, assignment = open_assigned(spec)
    _sessions[key], seconds = session, time.perf_counter() - start
    declared = {out.name: (out.type, out.shape) for out in session.get_outputs()}
    return Loaded(declared, assignment, seconds)


def run(key: int, feeds: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    return list(_sessions[key].run(list(names), dict(feeds)))


def hold(feeds: Mapping[str, Any]) -> None:
    """Keep the inputs of timed runs, which are no part of a model's memory."""
    ort().set_default_logger_severity(_LOG_FATAL)  # this sets up what all sessions share
    _held.clear()
    _held.update(feeds)


def warm_up() -> None:
    ort().InferenceSession(meter.TINY_MODEL, providers=[devices.HOST])


def _run_on_held(key: int) -> Callable[[], object]:
    return partial(_sessions[key].run, None, _held)


def time_run(key: int) -> tuple[float, float]:
    return meter.timed(_run_on_held(key))


def time_cold_run(key: int, files: Collection[str]) -> float | None:
    return meter.cold_run(_run_on_held(key), files)


def profile(key: int) -> list[Step]:
    """Return the nodes that a profiled session has run, in order."""
    steps = []
    for event in meter.profile_events(_sessions[key]):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            args = event["args"]
            after = int(args.get("mem_bytes_requested_in_use", 0))
            steps.append(
                Step(
                    event["name"].removesuffix("_kernel_time"),
                    args["op_name"],
                    args["provider"],
                    event["dur"],
                    [
                        pair
                        for output in args.get("output_type_shape", [])
                        for pair in output.items()
                    ],
                    int(args.get("output_size", 0)),
                    after - int(args.get("mem_requested_in_use_delta", 0)),
                    after,
                    int(args.get("mem_in_use_peak", 0)),
                    int(args.get("mem_bytes_in_use", 0)) - int(args.get("mem_in_use_delta", 0)),
                )
            )
    return steps


def close(key: int) -> None:
    _sessions.pop(key, None)


def op_names() -> list[str]:
    return [schema.name for schema in ort().capi._pybind_state.get_all_operator_schema()]


def _die_with_parent(lifeline: int) -> None:
    """Have Linux kill this process when the parent's end of the pipe `lifeline` closes.

    A watching thread would need the GIL, and PR_SET_PDEATHSIG also fires when the thread that
    started this process ends.
    """
    import fcntl
    import select

    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):  # it has closed already
        sys.exit()


def serve(shared: int, lifeline: int) -> None:
    """Answer calls from the parent until it goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if lifeline >= 0:
        _die_with_parent(lifeline)
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), shared)
    os.dup2(2, 1)  # what onnxruntime prints must not reach the channel
    with suppress(OSError):  # out of memory, the kernel should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(Exception):  # the first call that needs it reports the fault
        ort()
    try:
        while True:
            channel.send(_answer(*channel.receive()))
    except EOFError:
        return
    except (MemoryError, OSError) as error:
        sys.exit(getattr(error, "errno", errno.ENOMEM))


def _answer(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[bool, Any]:
    try:
        return True, function(*arguments, **keywords)
    except Exception as error:
        return False, explain(error)
