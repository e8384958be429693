"""The public surface of the graphcut that is imported: flags, JSON keys and Python signatures."""

import dataclasses
import inspect
import json
import sys
import typing

import graphcut
from graphcut.cli import cli


def _flag(parameter):
    choices = getattr(parameter.type, "choices", None)
    return {
        "takes_value": not getattr(parameter, "is_flag", False),
        "values": parameter.nargs,
        "repeats": parameter.multiple,
        "required": parameter.required,
        "choices": choices and list(choices),
    }


def _parameters(function):
    found = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(eval(parameter.annotation, function.__globals__))
            found |= {name: {"place": None, "default": "unset"} for name in options.__annotations__}
        else:
            found[parameter.name] = {
                "place": None if parameter.kind is parameter.KEYWORD_ONLY else place,
                "default": None
                if parameter.default is parameter.empty
                else repr(parameter.default),
            }
    return found


def _keys(result, prefix=""):
    """Yield the path of each JSON key of a result class."""
    for field in dataclasses.fields(result):
        if not field.name.startswith("_"):
            yield prefix + field.name
            queue = [eval(field.type, vars(sys.modules[result.__module__]))]
            for kind in queue:
                queue += typing.get_args(kind)
                if dataclasses.is_dataclass(kind):
                    yield from _keys(kind, f"{prefix}{field.name}.")


def surface():
    public = {name: getattr(graphcut, name) for name in graphcut.__all__}
    functions = {name: item for name, item in public.items() if inspect.isfunction(item)}
    for method in ("__init__", "run", "run_many", "close"):
        functions[f"Runner.{method}"] = getattr(graphcut.Runner, method)
    results = {name: item for name, item in public.items() if dataclasses.is_dataclass(item)}
    return {
        "names": sorted(public),
        "exit_codes": {n: item.exit_code for n, item in public.items() if n.endswith("Error")},
        "flags": {
            f"{name} {flag}": _flag(parameter)
            for name, command in cli.commands.items()
            for parameter in command.params
            for flag in parameter.opts
        },
        "parameters": {
            f"{name}({parameter})": form
            for name, function in functions.items()
            for parameter, form in _parameters(function).items()
        },
        "keys": sorted(f"{name}.{key}" for name, item in results.items() for key in _keys(item)),
        "properties": sorted(
            f"{name}.{attribute}"
            for name, item in results.items()
            for attribute, member in vars(item).items()
            if attribute[0] != "_" and (isinstance(member, property) or callable(member))
        ),
    }


if __name__ == "__main__":  # one entry a line, for fixtures/surface
    print(json.dumps(surface(), indent=1).replace("\n   ", " ").replace("\n  }", " }"))
