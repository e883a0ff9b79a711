"""One calling process. It takes orders as lines of JSON, and answers each with one."""

import json
import sys
import time
from typing import Any

import numpy as np

from benchmarks import targets

_CHECK_EVERY = 256


class Caller:
    def __init__(self) -> None:
        self._open: dict[str, tuple[targets.Call, targets.Arrays]] = {}

    def open(self, key: str, case: str, kind: str, **settings: Any) -> None:
        """Returns after the first answer."""
        with np.load(case) as arrays:
            inputs, outputs = (
                {k.partition(":")[2]: arrays[k] for k in arrays if k.startswith(side)} for side in ("in:", "out:")
            )
        call = getattr(targets, kind)(inputs, outputs, **settings)
        self._open[key] = call, outputs
        _check(call(), outputs)

    def close(self, key: str) -> None:
        del self._open[key]

    def round(self, key: str, start: float, seconds: float) -> dict[str, Any]:
        """Calls again and again. The last call may end after the time."""
        call, expected = self._open[key]
        clock, latencies = time.monotonic, []
        time.sleep(max(start - clock(), 0))
        cpu, end, ended = time.process_time(), start + seconds, start
        while (began := clock()) < end:
            answer = call()
            latencies.append((ended := clock()) - began)
            if not len(latencies) % _CHECK_EVERY:
                _check(answer, expected)
        cpu = time.process_time() - cpu
        if latencies:
            _check(answer, expected)
        return {"latencies": latencies, "seconds": ended - start, "cpu": cpu}


def _check(answer: targets.Answer, expected: targets.Arrays) -> None:
    if isinstance(answer, list):
        answer = dict(zip(expected, answer, strict=True))
    for name, right in expected.items():
        if name not in answer or answer[name].shape != right.shape or not np.allclose(answer[name], right, 1e-3, 1e-4):
            sys.exit(f"a wrong answer for {name!r}")


def main() -> None:
    caller = Caller()
    for line in sys.stdin:
        order = json.loads(line)
        print(json.dumps(getattr(caller, order.pop("do"))(**order)), flush=True)


if __name__ == "__main__":
    main()
