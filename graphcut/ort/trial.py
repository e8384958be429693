"""Trying a provider on a small model, in the child process, to learn what it can do."""

from __future__ import annotations

import os
import re
from dataclasses import replace

import numpy as np

from graphcut.ort import child, devices
from graphcut.ort.native import captured_log, explain, ort
from graphcut.ort.providers import Environment, Provider, short_name

OLDEST = 1, 23
#: The trial model computes x * 2 * x with a Conv and a MatMul, which cuDNN and cuBLAS run.
SHAPE = 1, 1, 1, 1


def release() -> str:
    """Return onnxruntime's version, if it is one that graphcut works with."""
    version: str = ort().__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise RuntimeError(f"it has onnxruntime {version}")
    return version


def load_custom_ops(library: str) -> None:
    ort().SessionOptions().register_custom_ops_library(library)


def tried(provider: Provider, model: str, folder: str) -> tuple[Provider, bool]:
    """Return the provider with what it can do, and whether it took a node of the trial model."""
    if not provider.is_host:
        devices.require_hardware(provider)
    spec, key = child.Spec(model, provider, profile=folder), -1
    try:
        with captured_log() as log:
            assignment = child.load(key, spec).assignment
    except child.NotLoadedError as error:  # the reason is only logged
        raise RuntimeError(": ".join([str(error), *map(explain, log[:1])])) from None
    try:
        (result,) = child.run(key, {"x": np.full(SHAPE, 3, np.float32)}, ["y"])
        device, software = devices.describe(provider)
        steps = [s for s in child.profile(key) if (s.provider == devices.HOST) == provider.is_host]
    finally:
        child.close(key)
    if not np.allclose(result, 18, rtol=0.05):
        raise RuntimeError(f"it computes 3 * 2 * 3 as {result.item()}")
    took = assignment is None or bool(assignment.taken)
    try:
        child.open_session(replace(spec, profile="", save=os.path.join(folder, "optimised.onnx")))
        writes_graph = took
    except Exception as error:
        writes_graph = "compiled nodes" not in str(error)
    found = replace(
        provider,
        device=device,
        software=software,
        release=release(),
        writes_graph=writes_graph,
        reports_memory=any(step.after for step in steps),
    )
    return found, took


def offered(environment: Environment) -> dict[str, str]:
    """Return the names of the providers that are installed, each with where it comes from."""
    sources = dict.fromkeys(devices.built_in(), "built in")
    for module in devices.packages():
        for name in devices.names_in(module):
            sources.setdefault(name, module.replace("_", "-"))
    for library in environment.plugins:
        found = [short_name(device.ep_name) for device in devices.plugin_devices(library)]
        if not found:
            raise RuntimeError(f"{library} finds no device")
        sources |= dict.fromkeys(found, library)
    return sources
