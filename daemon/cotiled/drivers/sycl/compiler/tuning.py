"""Chooses how each kernel divides its work, by timed launches on the device.

The search is greedy. Each round tries one more of tinygrad's transformations on the best of the round before. All the
candidates of a round make one module, which a process of its own times.
"""

import itertools
import json
import math
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format

from cotile_proto.errors import CompileError
from cotile_proto.text import printable
from cotiled.drivers.common.job import Job
from cotiled.drivers.sycl.compiler.library import KernelOptError, Ops, Opt, OptOps
from cotiled.drivers.sycl.compiler.schedule import Kernel, render

#: Several results for each work-item; work-groups; and an unrolled or a shared reduction.
_UPCASTS = [Opt(OptOps.UPCAST, axis, amount) for axis in range(4) for amount in (4, 7, 8)]
_LOCALS = [Opt(OptOps.LOCAL, axis, amount) for axis in range(4) for amount in (4, 16)]
_REDUCTIONS = [Opt(OptOps.UNROLL, 0, 4), Opt(OptOps.GROUPTOP, 0, 16), Opt(OptOps.GROUP, 0, 16)]
_ROUNDS = (_UPCASTS, _UPCASTS, _LOCALS, _LOCALS, _REDUCTIONS)
#: After this share of `compile_timeout`, nothing more is written or timed.
_SHARE_OF_TIME = 1 / 3
_TIMER = "cotiled.drivers.sycl.timing"


class _Timed(NamedTuple):
    seconds: float
    options: tuple[Any, ...]
    kernel: Kernel


class _Candidate(NamedTuple):
    tree: Any
    options: tuple[Any, ...]
    kernel: Kernel


def fastest(
    kernels: Mapping[Any, Kernel], sizes: Mapping[Any, list[int]], job: Job, scratch: Path
) -> dict[Any, Kernel]:
    """Replaces the kernels that reduce, which take the time, by any that are faster."""
    timer = _Timer(job, scratch, sizes)
    numbers = itertools.count(len(kernels))
    trees = [tree for tree in kernels if any(part.op is Ops.REDUCE for part in tree.toposort())]
    untuned = timer.seconds([_Candidate(tree, (), kernels[tree]) for tree in trees])
    best = {tree: _Timed(math.inf, (), kernels[tree]) for tree in trees}
    times: dict[Any, dict[Any, float]] = {tree: {} for tree in trees}
    for number, transformations in enumerate(_ROUNDS, 1):
        job.progress(f"tuning, round {number} of {len(_ROUNDS)}")
        candidates = []
        for tree in trees:
            for transformation in _promising(transformations, times[tree], best[tree].options):
                options = (*best[tree].options, transformation)
                with suppress(KernelOptError):  # It does not apply to this kernel's shape.
                    if timer.has_time():
                        candidates.append(_Candidate(tree, options, render(tree, next(numbers), options)))
        for (tree, options, kernel), seconds in zip(candidates, timer.seconds(candidates), strict=True):
            times[tree][options[-1]] = seconds
            if seconds < best[tree].seconds:
                best[tree] = _Timed(seconds, options, kernel)
    faster = (tree for tree, seconds in zip(trees, untuned, strict=True) if best[tree].seconds < seconds)
    return {**kernels, **{tree: best[tree].kernel for tree in faster}}


def _promising(transformations: Sequence[Any], times: Mapping[Any, float], kept: Sequence[Any]) -> Sequence[Any]:
    """Writing a kernel is slow. So of those tried before, only each axis's best comes again, and only after a gain."""
    if not (tried := sorted((each for each in transformations if each in times), key=times.__getitem__, reverse=True)):
        return transformations
    return list({each.axis: each for each in tried}.values()) if tried[-1] in kept else []


class _Timer:
    def __init__(self, job: Job, scratch: Path, sizes: Mapping[Any, list[int]]) -> None:
        """`sizes` are those of each tree's buffers."""
        self._job, self._scratch, self._sizes = job, scratch, sizes
        self._deadline = time.monotonic() + job.settings.compile_timeout * _SHARE_OF_TIME

    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def seconds(self, candidates: Sequence[_Candidate]) -> list[float]:
        """Each one's time. It is infinite if the device refuses the launch, or if there was no time left for it."""
        if not (candidates and self.has_time()):
            return [math.inf] * len(candidates)
        job, module, answer = self._job, self._scratch / "candidates.spv", self._scratch / "times.json"
        job.build_module("\n".join(each.kernel.source for each in candidates), module)
        request = {
            "device": json_format.MessageToJson(job.target),
            "settings": job.settings.to_json(),
            "module": str(module),
            "launches": [
                (
                    kernel.name,
                    kernel.global_range,
                    kernel.local_range,
                    [self._sizes[tree][i] for i in kernel.parameters],
                )
                for tree, _, kernel in candidates
            ],
            "deadline": self._deadline,
            "answer": str(answer),
        }
        command = [sys.executable, "-P", "-m", _TIMER]
        ended = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, check=False)
        if ended.returncode:
            reason = printable(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]) or "it crashed"
            raise CompileError(f"tuning on {job.target.name} failed ({reason}); leave tune out")
        times: list[float] = json.loads(answer.read_text())
        return times
