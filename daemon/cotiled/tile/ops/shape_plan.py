"""What follows from a run's shapes alone. It is worked out when they change, and kept with the model's handle."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import MOST_SELECTING, Contract, Shape
from cotile_proto.text import listed
from cotile_proto.v1.internal_pb2 import SetHandle
from cotiled.config.settings import Settings
from cotiled.drivers.base import Engine
from cotiled.tile.ops.model import NEEDS_BUCKETS, ModelInstance, remember
from cotiled.tile.ops.padding import Padding

_PLANS_KEPT = 256


class ModelHandle:
    """A client's handle to a model, with the bounds, buckets and batching that the client asked for."""

    def __init__(self, model: ModelInstance, command: SetHandle) -> None:
        self.model, signature, bounds = model, model.record.signature, command.options.bounds
        named = {dim.name for port in signature.inputs for dim in port.shape if dim.name}
        if unknown := set(bounds) - named - set(command.options.dims):
            raise InvalidArgument(
                f"bounds: the model has no dimension {listed(unknown)}; it has {listed(sorted(named))}"
            )
        self._bounds, self._analysis = bounds, signature.analysis
        self.label, self.contract = command.label, Contract(signature, bounds)
        self.padding = Padding(signature, command.serving, bounds)
        #: The engine that holds this handle's state, if the model has one, or that profiles its runs.
        self.own_engine: Engine | None = None
        self.seed = command.serving.seed if command.serving.HasField("seed") else None
        firsts = {port.shape[0].name for port in signature.inputs if port.shape}
        #: The engine may have been compiled for the bounds, so a batch keeps within them too.
        self.most_rows = min((bound.upper or 1 for dim, bound in bounds.items() if dim in firsts), default=math.inf)
        #: Whether the client asked for batching, and has not been told of a reason why it gets none.
        self.expects_batching = asked = command.serving.batching
        self.batching_obstacle = _batching_obstacle(model, self.padding) if asked else ""
        self.batching = asked and not self.batching_obstacle
        model.needs_buckets |= self.batching_obstacle == NEEDS_BUCKETS
        self._plans: dict[Hashable, ShapePlan] = {}

    def plan(self, inputs: Mapping[str, Any], outputs: Sequence[str], settings: Settings) -> "ShapePlan":
        if (signature := self.model.record.signature).analysis != self._analysis:
            self._analysis, self.contract, self._plans = signature.analysis, Contract(signature, self._bounds), {}
        values = _selecting(self.model.value_inputs, inputs) if self.model.value_inputs else {}
        try:
            key = (*[(name, value.dtype, value.shape) for name, value in inputs.items()], *outputs, *values.values())
        except AttributeError:  # A sequence, a map or an empty optional: each is checked afresh.
            return ShapePlan(self, inputs, values, outputs, settings)
        plans = self._plans
        return plans.get(key) or remember(plans, key, ShapePlan(self, inputs, values, outputs, settings), _PLANS_KEPT)


def _batching_obstacle(model: ModelInstance, padding: Padding) -> str:
    if model.record.HasField("random"):
        return "it has random operators"
    if model.value_inputs:
        return f"on this device its kernels depend on the values of {listed(model.value_inputs)}"
    return NEEDS_BUCKETS if model.per_shape and not padding.batch else ""


def _selecting(names: Sequence[str], inputs: Mapping[str, Any]) -> dict[str, bytes]:
    """The values that select a variant. One that is missing is left to the check of the inputs."""
    given = {name: inputs[name] for name in names if inputs.get(name) is not None}
    for name, value in given.items():
        if not isinstance(value, np.ndarray) or value.size > MOST_SELECTING:
            raise Unsupported(
                f"on this device the kernels depend on the values of input {name!r}, so it must be an array "
                f"of at most {MOST_SELECTING} elements, and no buffer"
            )
    return {name: value.tobytes() for name, value in given.items()}


class ShapePlan:
    """The padding, output shapes and batch group for one set of input shapes. It never changes, so needs no lock."""

    def __init__(
        self,
        handle: ModelHandle,
        inputs: Mapping[str, Any],
        values: Mapping[str, bytes],
        outputs: Sequence[str],
        settings: Settings,
    ) -> None:
        """`values` are those of the inputs that select a variant."""
        contract, padding, model = handle.contract, handle.padding, handle.model
        shapes = checks.check_inputs(contract, inputs, outputs)
        # What the analysis found, and so padding and batching, holds only for shapes that are as declared.
        as_declared = (sizes := contract.sizes(shapes)) is not None
        self.sizes = sizes or {}
        self.outputs = list(dict.fromkeys(outputs or contract.outputs))
        #: The inputs as the engine gets them.
        self.padded = padding.padded(shapes) if padding.buckets and as_declared else shapes
        self.footprint = sum([math.prod(shape) * inputs[name].dtype.itemsize for name, shape in self.padded.items()])
        codec.check_size("the inputs take", self.footprint, settings.max_request)
        self.cuts = {name: cut for name in self.outputs if padding.buckets and (cut := padding.cuts(name, self.sizes))}
        numeric = contract.numeric
        self.dtypes = {name: dtypes.to_numpy(numeric[name].number) for name in self.outputs if name in numeric}
        #: The outputs whose shapes are known ahead: for the caller, and from the engine.
        self.real = self.made = contract.exact_shapes(self.dtypes, shapes)
        if self.padded is not shapes:
            self.made = contract.exact_shapes(self.real, self.padded)
            self.real = {name: self.real[name] for name in self.made}
        #: Their names, by the shape and the type that they have from the engine.
        self.alike: dict[tuple[Shape, np.dtype[Any]], list[str]] = {}
        for name, shape in self.made.items():
            self.alike.setdefault((shape, self.dtypes[name]), []).append(name)
        size = sum([math.prod(shape) * dtype.itemsize * len(names) for (shape, dtype), names in self.alike.items()])
        codec.check_size("the outputs would take", size, settings.max_request)
        self.footprint += size

        #: How a batch beyond the largest bucket is split.
        self.split = padding.split(self.sizes)
        self.variant = model.variant(self.split.piece(self.padded) if self.split else self.padded, values)
        if padded := [
            name for name in values if self.padded[name] != shapes[name] or (self.split and name in self.split.inputs)
        ]:
            raise InvalidArgument(f"buckets: the values of {listed(padded)} select a variant, and cannot be padded")
        self.cost = model.cost((*self.padded.items(), *self.outputs))

        #: Runs of one group can be stacked along their first axis, on which this has `rows`.
        self.group: Hashable = None
        firsts = {shape[0] if shape else 0 for shape in shapes.values()}
        self.rows = firsts.pop() if len(firsts) == 1 else 0
        most = padding.buckets[padding.batch][-1] if padding.batch else 0
        self.share = self.rows / min(settings.max_batch, most or settings.max_batch, handle.most_rows)
        whole = shapes.keys() == inputs.keys() == {port.name for port in model.record.signature.inputs}
        #: Whether the run is such as the analysis assumed, which both ways of batching rely on.
        self.is_regular = as_declared and whole and not self.split
        if handle.batching and self.is_regular and 0 < self.share < 1:
            rest = sorted((name, shape[1:]) for name, shape in self.padded.items())
            self.group = (model.id, *rest, *self.outputs, *padding.buckets.get(padding.batch or "", ()))
