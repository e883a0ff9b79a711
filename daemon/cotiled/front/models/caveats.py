"""Where a device cannot give onnxruntime's answer for a model. That is refused if certain, and warned of if not."""

from cotile_proto.errors import Unsupported
from cotile_proto.v1.internal_pb2 import Inspection
from cotile_proto.v1.model_pb2 import Device, Record
from cotile_proto.v1.service_pb2 import Serving
from cotiled import drivers


def caveats(inspection: Inspection, device: Device) -> list[str]:
    """The warnings about a model on a device. Raises Unsupported where its answers would be wrong."""
    if not drivers.spec_of(device).narrows_integers(device):
        return []
    narrows = f"{device.name} computes 64-bit integers in 32 bits"
    if inspection.wide_constant:
        raise Unsupported(f"{narrows}, and the model's constant {inspection.wide_constant}; use ort:cpu")
    if inspection.wide_node:
        return [f"{narrows}, so {inspection.wide_node} is wrong for large values; if it may meet those, use ort:cpu"]
    return []


def seed_caveats(record: Record, serving: Serving, device: Device) -> list[str]:
    """The warning for a handle whose random operators will not draw what they would in-process."""
    if record.HasField("random") and (record.random.seeded or serving.HasField("seed")):
        if record.kind == Record.PER_SHAPE:
            return [f"on {device.name} each input shape has one random sequence, which all sessions draw from"]
        if not drivers.spec_of(device).takes_seeds(device):
            return [f"{device.name} has random generators of its own, so a seed does not give onnxruntime's sequence"]
    return []
