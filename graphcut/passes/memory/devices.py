"""What `fit` may write for a provider, so that the result stays on its device.

It follows from the provider's name alone, so the device need not be present.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.hidden import is_hidden
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.ort.providers import CPU, Provider
from graphcut.passes.pin import repinned, unpinned
from graphcut.passes.pipeline import Outcome, PassContext

#: The key of the model's metadata that names the provider.
FITTED_FOR = "graphcut.fitted_for"

#: On CUDA, a Loop waits for the host on each trip, and a sequence is copied whenever it grows.
#: WebGPU runs both on the CPU, and providers that compile lack one or both.
_LOOPS = frozenset(
    """ConcatFromSequence Loop Scan SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SplitToSequence""".split()
)
#: A provider that compiles would have its graph cut in two at either of these.
_UNCOMPILED = frozenset({"If", "Size"})


@dataclass(frozen=True)
class Device:
    """The provider that a model is fitted for."""

    name: str
    #: The types of the ops that must not be added.
    lacks: frozenset[str] = frozenset()
    #: Whether it has a pin that copies nothing.
    pins: bool = True
    #: Whether shapes may be hidden from it.
    hides_shapes: bool = True

    @property
    def is_host(self) -> bool:
        return self.name == CPU


HOST = Device(CPU)


def device_named(name: str) -> Device:
    """`name` is a provider's short name. One that is not known gets only the plainest forms."""
    provider = Provider(name)
    if provider.is_host:
        return HOST
    traits, lacks = provider.traits, _LOOPS
    if not traits.pin:
        lacks |= _UNCOMPILED
    if not traits.dynamic_shapes:  # the bounds of its slices must be numbers
        lacks |= {"Shape"}
    if provider.kind == "webgpu":
        # It would download the tables of a respelt Resize, each of which starts as a Range.
        lacks |= {"Range"}
    # Hiding a shape takes the Size of a tensor on the device.
    return Device(provider.kind, lacks, bool(traits.pin), hides_shapes=traits.pin == "Size")


def fitted_for(model: Model) -> str | None:
    return walk.metadata(model.proto).get(FITTED_FOR)


@dataclass(frozen=True)
class FitFor:
    """Names the provider in the metadata, and takes out pins that it has no use for.

    It comes before the search, so that a model which cannot suit the device is refused at once.
    """

    name: ClassVar[str] = "fit-for"
    device: Device

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        device, earlier = self.device, fitted_for(model)
        if earlier == device.name:
            return Outcome(model, None)
        if earlier and (unsuited := _unsuited(model, device)):
            raise InputError(
                f"the model was fitted for {earlier}, and holds {some(unsuited)}, which "
                f"{device.name} cannot keep on its device\nfit the original model instead"
            )
        model = repinned(model, context) if device.pins else unpinned(model)
        edit = Rewriter(model)
        edit.set_metadata(FITTED_FOR, device.name)
        return Outcome(edit.finish(), None)


def _unsuited(model: Model, device: Device) -> list[str]:
    """Return the forms that an earlier `fit` may have written, and that the device lacks."""
    present = {node.op_type for node in walk.all_nodes(model.proto)}
    hidden = is_hidden(model) and not device.hides_shapes
    return sorted(present & device.lacks & _LOOPS) + ["hidden shapes"] * hidden
