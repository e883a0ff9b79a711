"""Imports onnxruntime with its telemetry off, or says why the installed one cannot serve."""

import os
import re
from collections.abc import Sequence
from importlib import import_module, util
from pathlib import Path

from cotile_proto.errors import Unsupported

#: Before this, making a session holds the GIL, and would stall every run on the tile.
_OLDEST = (1, 31)


def import_runtime() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    spec = util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        raise Unsupported("onnxruntime is not installed; run: pip install 'cotile[daemon]'")
    check_wheels(wheels(Path(spec.origin).parent.parent))
    check_version(import_module("onnxruntime").__version__)


def wheels(site: Path) -> list[str]:
    """The distributions that wrote the `onnxruntime` package. A plugin has a package of its own."""
    records = (*site.glob("onnxruntime*.dist-info/RECORD"), *site.glob("ort_*.dist-info/RECORD"))
    owners = (path for path in records if b"\nonnxruntime/__init__.py," in b"\n" + path.read_bytes())
    return sorted(path.parent.name.partition("-")[0].replace("_", "-") for path in owners)


def check_wheels(names: Sequence[str]) -> None:
    if len(names) > 1:
        raise Unsupported(
            f"{' and '.join(names)} are installed together and overwrite each other's files; "
            f"run: pip uninstall {' '.join(names)}, then install only one of them"
        )


def check_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise Unsupported(f"onnxruntime {version} is too old; run: pip install --upgrade 'onnxruntime>={oldest}'")
