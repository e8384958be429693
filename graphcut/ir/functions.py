"""A model's functions: comparing them with another model's, and renaming them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from graphcut.ir import walk
from graphcut.ir.contents import Contents
from graphcut.ir.proto import pb

#: The IR versions that brought functions, and value_info inside them.
FUNCTIONS_IR, FUNCTION_INFO_IR = 8, 10

Functions = dict[walk.FunctionKey, pb.FunctionProto]


def redefined(ours: Functions, theirs: Functions) -> list[walk.FunctionKey]:
    """Return the functions of both that differ, in themselves or in one that they call."""
    contents = Contents()

    def definition(function: pb.FunctionProto) -> list[bytes]:
        ends = pb.NodeProto(
            input=function.input, output=function.output, attribute=function.attribute_proto
        )
        return [contents.of_node(node) for node in (ends, *function.node)]

    shared = [key for key in ours if key in theirs]
    differing = {key for key in shared if definition(ours[key]) != definition(theirs[key])}
    return [key for key in shared if differing & {key, *walk.called(ours[key].node, ours)}]


def rename_calls(nodes: Iterable[pb.NodeProto], new_names: Mapping[walk.FunctionKey, str]) -> None:
    for node in nodes if new_names else ():
        if name := new_names.get(walk.callee(node)):
            node.op_type = name
            node.ClearField("overload")


def rename_functions(proto: pb.ModelProto, new_names: Mapping[walk.FunctionKey, str]) -> None:
    """Give functions, and their calls, names that need no overload."""
    rename_calls(walk.all_nodes(proto), new_names)
    for function in proto.functions:
        if name := new_names.get(walk.function_key(function)):
            function.name = name
            function.ClearField("overload")
