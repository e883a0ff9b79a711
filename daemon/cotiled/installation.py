"""Tells whether the software on disk is still what the front started from."""

import os
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import cotile_proto
from cotiled import drivers

_PACKAGES = (
    *(r"onnxruntime\w*", "onnx", "llvmlite", "intel_opencl_rt", "protobuf", "numpy"),
    *(extra.package for name in drivers.NAMES for extra in drivers.spec(name).extras.values()),
)
_TELLING = re.compile(rf"({'|'.join(_PACKAGES)})-(.+)\.dist-info")


def versions() -> dict[str, str]:
    """Returns the relevant packages' versions, from folder names, which is much quicker than importlib.metadata."""
    found: dict[str, str] = {}
    for folder in reversed(sys.path):
        with suppress(OSError):
            found |= {match[1]: match[2] for name in os.listdir(folder) if (match := _TELLING.fullmatch(name))}
    return found


def stamp() -> str:
    """Returns a fingerprint of the installation: the libraries, and cotile's version, protocol and wheel checksums."""
    package, own = Path(cotile_proto.__file__).parent, 0
    records = package.parent.glob("cotile-*.dist-info/RECORD")
    for path in (package / "__init__.py", *sorted(package.glob("v1/*.py")), *records):
        with suppress(OSError):
            own = zlib.crc32(path.read_bytes(), own)
    return " ".join([f"cotile-{cotile_proto.__version__}+{own:08x}", *sorted(map("-".join, versions().items()))])
