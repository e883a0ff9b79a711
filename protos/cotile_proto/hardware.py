"""What is plugged into this host, whether or not a driver has been loaded for it."""

from contextlib import suppress
from pathlib import Path

AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE
#: PCI's classes of display controllers and of accelerators.
_CLASSES = (0x03, 0x12)


def accelerator_vendors(root: Path = Path("/")) -> set[int]:
    """Which of those three have a GPU or an NPU here. Other makers' display controllers only drive a console."""
    vendors = set()
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError, ValueError):
            if int((device / "class").read_text(), 16) >> 16 in _CLASSES:
                vendors.add(int((device / "vendor").read_text(), 16))
    return vendors & {AMD, INTEL, NVIDIA}
