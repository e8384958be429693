"""Finding a provider's device, in the process that holds the sessions.

A plugin's library is loaded only when its provider is asked for, or the user names the file.
"""

from __future__ import annotations

import ctypes
import glob
import importlib
import os
import pkgutil
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from graphcut.ort.native import explain, ort
from graphcut.ort.providers import Provider, Use, short_name

HOST = "CPUExecutionProvider"
_PACKAGE = "onnxruntime_ep_"
#: Vulkan drivers that compute on the CPU, by the name of their library.
_SOFTWARE_DRIVERS = {"libvk_swiftshader": "SwiftShader", "libvulkan_lvp": "lavapipe"}
#: A driver for real hardware holds one of these open.
_DEVICE_FILE = re.compile(r"/dev/(dri/|nvidia|dxg|mali|kgsl)")


@cache
def built_in() -> dict[str, str]:
    """Return the build's own providers by short name. Later calls would list plugins too."""
    return {short_name(name): name for name in ort().get_available_providers()}


def packages() -> list[str]:
    """Return the modules of the installed `onnxruntime-ep-*` packages, without importing them."""
    return sorted(m.name for m in pkgutil.iter_modules() if m.name.startswith(_PACKAGE))


def package_name(module: str) -> str:
    return module.removeprefix(_PACKAGE).replace("_", "")


def names_in(module: str) -> list[str]:
    """Return the providers that a package says it has. That does not load its library."""
    try:
        return [short_name(name) for name in importlib.import_module(module).get_ep_names()]
    except Exception:  # the fault is reported if the package is asked for by its own name
        return [package_name(module)]


def _package_for(kind: str) -> str | None:
    found = packages()
    named = (module for module in found if package_name(module) == re.sub("[-_]", "", kind))
    return next(named, None) or next((m for m in found if kind in names_in(m)), None)


@cache
def plugin_devices(library: str) -> list[Any]:
    """Load a plugin, and return its devices. One that finds no hardware has none."""
    built_in()
    before = len(ort().get_ep_devices())
    ort().register_execution_provider_library(f"graphcut {library!a}", library)
    return list(ort().get_ep_devices()[before:])


def is_known(provider: Provider) -> bool:
    """Say whether some build of onnxruntime, or an installed package, has such a provider."""
    anywhere = {short_name(name) for name in ort().get_all_providers()}
    return provider.kind in anywhere or _package_for(provider.kind) is not None


@cache
def _device(provider: Provider) -> Any:
    """Return a plugin's device, or None for a provider that is built in."""
    kind, plugins = provider.kind, provider.environment.plugins
    offered = [device for library in plugins for device in plugin_devices(library)]
    devices = [device for device in offered if short_name(device.ep_name) == kind]
    if not devices:
        if kind in built_in():
            return None
        if plugins:
            others = ", ".join(dict.fromkeys(short_name(device.ep_name) for device in offered))
            if not _package_for(kind):
                raise RuntimeError(
                    f"the plugin has only {others}" if others else "the plugin finds no device"
                )
        if not (module := _package_for(kind)):
            raise RuntimeError(f"onnxruntime {ort().__version__} does not have it")
        offered = plugin_devices(importlib.import_module(module).get_library_path())
        devices = [device for device in offered if short_name(device.ep_name) == kind] or offered
        if not devices:
            raise RuntimeError("its plugin is installed, and finds no device")
    # A plugin for an accelerator may offer the CPU as well.
    devices.sort(key=lambda device: device.device.type.name == "CPU")
    if (number := provider.device_id or 0) >= len(devices):
        raise RuntimeError(f"it has no device {number}; they are numbered 0 to {len(devices) - 1}")
    return devices[number]


def attach(provider: Provider, use: Use, options: Any) -> tuple[str, list[Any] | None]:
    """Put a provider into a session's options; return its full name, and the argument `providers`."""
    for library in provider.environment.custom_ops:
        options.register_custom_ops_library(library)
    if provider.is_host:
        return HOST, [HOST]
    options.use_deterministic_compute = use in ("check", "measure")
    settings = provider.options_for(use)
    if device := _device(provider):
        options.add_provider_for_devices([device], settings)
        return device.ep_name, None
    if provider.traits.hardware == "NVIDIA GPU":
        ort().preload_dlls()
    if provider.device_id is not None:
        settings["device_id"] = str(provider.device_id)
    name = built_in()[provider.kind]
    return name, [(name, settings), HOST]


def require_hardware(provider: Provider) -> None:
    """Raise if there is no device, which says more than the session's failure would."""
    if not _device(provider) and provider.traits.hardware == "NVIDIA GPU":
        _nvidia_name(provider.device_id or 0)


def cuda_is_installed() -> bool:
    """Say whether there is a GPU, and the CUDA runtime that this onnxruntime was built for."""
    with suppress(RuntimeError, OSError):
        if "cuda" in built_in():
            _nvidia_name(0)
            ort().preload_dlls()
            major = getattr(ort(), "cuda_version", "").partition(".")[0]
            ctypes.CDLL(f"cudart64_{major}.dll" if os.name == "nt" else f"libcudart.so.{major}")
            return True
    return False


def describe(provider: Provider) -> tuple[str, bool]:
    """Return the name of the device, and whether it is a software driver. Call it during a session."""
    if provider.is_host:
        return "CPU", False
    traits, options, plugged = provider.traits, dict(provider.options), _device(provider)
    on_cpu = bool(plugged) and plugged.device.type.name == "CPU"
    if traits.hardware and ((driver := _software_driver()) or on_cpu):
        return (f"{driver}, " if driver else "") + "a software driver on the CPU", True
    if chosen := [options[key] for key in traits.device_options if key in options]:
        return chosen[0], False
    if plugged:
        hardware = plugged.device
        name = hardware.metadata.get("Description") or f"{hardware.vendor} {hardware.type.name}"
        return name.strip(), False
    if traits.hardware == "NVIDIA GPU":
        return _nvidia_name(provider.device_id or 0), False
    default = re.search(rf"{re.escape(provider.kind)}_(\w+)", ort().get_device(), re.IGNORECASE)
    return default[1] if default else "its default device", False  # as in CPU-OPENVINO_NPU


def _software_driver() -> str | None:
    """Return the software driver that this process uses, if it has opened no real device."""
    for descriptor in glob.glob("/proc/self/fd/*"):
        with suppress(OSError):
            if _DEVICE_FILE.match(os.readlink(descriptor)):
                return None
    with suppress(OSError):
        loaded = Path("/proc/self/maps").read_text(errors="replace")
        return next((name for file, name in _SOFTWARE_DRIVERS.items() if file in loaded), None)
    return None


def _nvidia_name(number: int) -> str:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"there is no NVIDIA driver ({explain(error)})") from None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), number)
        or driver.cuDeviceGetName(name, len(name), device)
    ):
        raise RuntimeError(f"the NVIDIA driver finds no GPU {number}")
    return name.value.decode(errors="replace")
