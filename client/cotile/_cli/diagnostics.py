"""What `cotile doctor` looks at on this host. It imports no driver, and needs no daemon."""

import grp
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from cotile_proto.hardware import INTEL, accelerator_vendors
from cotile_proto.paths import install_hint

#: Level Zero's version in Intel's long-term-servicing stack. Some desktop builds have it too.
LTS_VERSION = "1.6.33578"
_LEAST_ONNXRUNTIME = (1, 31)
_ONNXRUNTIMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino")
_EXTRAS = {"openvino": "openvino", "qnn": "onnxruntime-qnn", "sycl": "dpctl"}
_DAEMON = ("onnx", "structlog", "psutil", "grpcio-health-checking")
PACKAGES = ("grpcio", "protobuf", "numpy", *_ONNXRUNTIMES, *_EXTRAS.values(), *_DAEMON)


class Diagnostic(NamedTuple):
    level: Literal["ok", "note", "problem"]
    topic: str
    text: str
    fix: str = ""


def packages(versions: Mapping[str, str], *, needed: bool) -> Iterator[Diagnostic]:
    """Checks the installed packages. `needed` says that no other installation's daemon serves this one."""
    runtimes = [name for name in _ONNXRUNTIMES if name in versions]
    bad: Literal["problem", "note"] = "problem" if needed else "note"
    if not runtimes or not all(name in versions for name in _DAEMON):
        yield Diagnostic(bad, "drivers", "this installation has the client, and no daemon", install_hint("daemon"))
        return
    if len(runtimes) > 1:
        kept = "onnxruntime-gpu[cuda,cudnn]" if "onnxruntime-gpu" in runtimes else runtimes[0]
        fix = f'pip uninstall -y {" ".join(runtimes)} && pip install "{kept}=={versions[kept.partition("[")[0]]}"'
        yield Diagnostic(bad, "drivers", f"{' and '.join(runtimes)} overwrite each other's files", fix)
    elif tuple(map(int, re.findall(r"\d+", version := versions[runtimes[0]])[:2])) < _LEAST_ONNXRUNTIME:
        least = ".".join(map(str, _LEAST_ONNXRUNTIME))
        yield Diagnostic(bad, "drivers", f"{runtimes[0]} {version} is too old", f'pip install "{runtimes[0]}>={least}"')
    present = [name for name in (*runtimes, *_EXTRAS.values()) if name in versions]
    yield Diagnostic("ok", "drivers", ", ".join(f"{name} {versions[name]}" for name in present))
    if absent := [extra for extra, name in _EXTRAS.items() if name not in versions]:
        fix = install_hint(",".join(absent))
        if "onnxruntime" not in runtimes:
            fix += "; that adds the CPU wheel of onnxruntime too, so then run `cotile doctor` again"
        yield Diagnostic("note", "drivers", f"not installed: {', '.join(absent)}", fix)


def hardware(root: Path, uid: int) -> Iterator[Diagnostic]:
    """The device files, as the daemon's user `uid` finds them, and the libraries that drive them."""
    nodes = sorted([*root.glob("dev/dri/renderD*"), *root.glob("dev/accel/accel*")])
    if not nodes and not _has_nvidia(root):
        fix = "load its kernel driver, or pass the device into this container" * bool(accelerator_vendors(root))
        text = "no GPU or NPU in /dev/dri, /dev/accel or /dev/nvidia*" + ", though this host has one" * bool(fix)
        yield Diagnostic("note", "hardware", text, fix)
    libraries = set()
    for node in nodes:
        yield _access(node, f"/{node.relative_to(root)}", uid)
        gpu = node.parent.name == "dri"
        with suppress(OSError):
            vendor = root / "sys/class" / ("drm" if gpu else "accel") / node.name / "device/vendor"
            if hex(INTEL) in vendor.read_text():
                libraries.add("gpu" if gpu else "npu")
    for kind in sorted(libraries):
        if found := _level_zero(root, kind):
            yield Diagnostic("ok", "hardware", f"Level Zero for the Intel {kind.upper()}: {found}")
        else:
            fix = f"install Intel's {kind.upper()} driver package with libze_intel_{kind}.so, and the Level Zero loader"
            yield Diagnostic("problem", "hardware", f"an Intel {kind.upper()} has no Level Zero driver", fix)


def _has_nvidia(root: Path) -> bool:
    return (root / "proc/driver/nvidia").exists() or (root / "dev/nvidiactl").exists()


def nvidia(root: Path, uid: int, versions: Mapping[str, str]) -> Iterator[Diagnostic]:
    """The device files that CUDA needs, and whether this installation could use them."""
    if not _has_nvidia(root):
        return
    for pattern in ("nvidiactl", "nvidia-uvm", "nvidia[0-9]*"):
        if not (nodes := sorted(root.glob(f"dev/{pattern}"))):
            fix = "run `nvidia-smi` and `nvidia-modprobe -u -c 0` as root; in a container, pass the GPU in"
            level: Literal["problem", "note"] = "problem" if "onnxruntime-gpu" in versions else "note"
            yield Diagnostic(level, "hardware", f"NVIDIA's driver is loaded, and there is no /dev/{pattern}", fix)
        for node in nodes:
            yield _access(node, f"/dev/{node.name}", uid)
    if "onnxruntime" in versions and "onnxruntime-gpu" not in versions:
        yield Diagnostic("note", "drivers", "this onnxruntime cannot use the NVIDIA GPU", install_hint("cuda"))


def _access(node: Path, name: str, uid: int) -> Diagnostic:
    info = node.stat()
    user, groups, group = str(uid), [], str(info.st_gid)
    with suppress(KeyError):
        account = pwd.getpwuid(uid)
        user, groups = account.pw_name, os.getgrouplist(account.pw_name, account.pw_gid)
    with suppress(KeyError):
        group = grp.getgrgid(info.st_gid).gr_name
    shift = 6 if uid == info.st_uid else 3 if info.st_gid in groups else 0
    if os.access(node, os.R_OK | os.W_OK) if uid == os.geteuid() else info.st_mode >> shift & 6 == 6:
        return Diagnostic("ok", "hardware", f"{name} is open to {user}")
    fix = f"sudo usermod -aG {group} {user}, then log in again or restart the daemon"
    if info.st_mode >> 3 & 6 != 6 or not info.st_gid:
        fix = f"give it the group render and mode 0660 with a udev rule, and add {user} to that group"
    return Diagnostic("problem", "hardware", f"{user} may not open {name}", fix)


def _level_zero(root: Path, kind: str) -> str:
    """The library's fullest file name, which has its version."""
    folders = ["usr/lib/*-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib", "usr/local/lib64"]
    files = [path for folder in folders for path in root.glob(f"{folder}/libze_intel_{kind}.so*")]
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        files += Path(folder).glob(f"libze_intel_{kind}.so*")
    return max((path.name for path in files), key=len, default="")


def lts(root: Path, runtime_versions: list[str], *, on: bool) -> Iterator[Diagnostic]:
    if on:
        yield Diagnostic("ok", "lts", "the LTS policies are on")
    elif any(LTS_VERSION in version for version in (_level_zero(root, "gpu"), *runtime_versions)):
        text = f"Level Zero {LTS_VERSION} may be an LTS driver, on which results can be silently wrong"
        yield Diagnostic("note", "lts", text, "if it is one, set `lts = true` in the configuration, or ONEAPI_LTS=1")
