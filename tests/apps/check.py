"""Runs one program plain and under `cotile exec`, and finds what is wrong."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.daemon import Daemon

PROGRAMS = Path(__file__).resolve().parent / "programs"


class Failed(Exception):
    pass


def check(case):
    """Returns the number of runs that the daemon served, or raises `Failed`."""
    program = [sys.executable, PROGRAMS / f"{case.name}.py", *case.arguments]
    with Daemon() as daemon:
        expected, _ = _run(program, daemon.folder / "plain")
        cotile_exec = [sys.executable, "-m", "cotile", "exec", "--address", daemon.address, "--"]
        got, stderr = _run(cotile_exec + program, daemon.folder / "exec")
        time.sleep(1)  # A worker reports its counts twice a second.
        usages = [device["usage"] for device in daemon.status()["devices"] if device.get("usage")]
        runs, failures = (sum(usage[count] for usage in usages) for count in ("requests", "failures"))
        problems = [*_differences(expected, got), *_wrong_warnings(case, stderr)]
        if not runs or failures:
            problems.append(f"the daemon counted {runs} runs, of which {failures} failed")
        problems += [f"the daemon logged {event}" for event in daemon.events() if "exception" in event]
    if problems:
        raise Failed("\n".join(problems))
    return runs


def _run(command, folder):
    """Runs the command in a new folder, and returns its results and its standard error."""
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("COTILE_")}
    try:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    except subprocess.TimeoutExpired as error:
        raise Failed(f"the {folder.name} run did not end in {error.timeout:.0f} s") from None
    if done.returncode:
        raise Failed(f"the {folder.name} run ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    with np.load(folder / "results.npz") as results:
        return dict(results), done.stderr


def _differences(expected, got):
    """Describes each result that is not bit-identical."""
    for name, plain in expected.items():
        served = got[name]
        if not plain.size:
            yield f"{name} is empty, so there is nothing to compare"
        elif (served.dtype, served.shape) != (plain.dtype, plain.shape):
            yield f"{name} is {served.dtype}{list(served.shape)}, and {plain.dtype}{list(plain.shape)} when plain"
        elif served.tobytes() != plain.tobytes():
            by = f", by up to {np.abs(served - plain).max():.3g}" if plain.dtype.kind == "f" else ""
            yield f"{name} differs in {np.count_nonzero(served != plain)} of {plain.size} elements{by}"


def _wrong_warnings(case, stderr):
    """Describes a session that ran in-process and should not have, or the reverse."""
    told = [line for line in stderr.splitlines() if line.startswith("cotile: warning:") and "runs in-process" in line]
    if case.in_process and len(told) != 1:
        yield f"{len(told)} warnings, not one, said that {case.in_process} runs in-process:\n{stderr[-4000:]}"
    elif not case.in_process:
        yield from told
