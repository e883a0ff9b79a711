"""Ends a batch job's daemon with the job. Batch systems lose track of a process that has left its session."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from cotile_proto import batch_jobs
from cotile_proto.processes import Process
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.tasks import spawn
from cotiled.logs import log

_PERIOD = 0.5


def follow(lifecycle: Lifecycle, has_clients: Callable[[], bool]) -> None:
    """Stops a daemon in a job once that has left this host. Call it while the process that started the daemon waits."""
    if not (job := batch_jobs.job_of(os.environ)):
        return
    script = batch_jobs.script_of(os.environ)
    if batch_jobs.is_task(os.environ) or (script and script.pid == os.getpid()):
        return  # The daemon is itself a step or the script, and the batch system ends it.
    if not (script or any(batch_jobs.tasks_of(os.environ))):
        log.warning("the job's processes cannot be seen, so the daemon will not end with it", job=job)
        return

    async def watch() -> None:
        await (_ended(script) if script else _steps_ended())
        while has_clients():  # One that has outlived the job would only start another daemon.
            await asyncio.sleep(_PERIOD)
        log.info("the job has left this host", job=job)
        lifecycle.stopping.set()

    if script:
        log.info("the daemon ends with its job", job=job, script_pid=script.pid)
    else:
        log.warning("the daemon ends with the present steps, because the job's script is not on this host", job=job)
    spawn(watch())


async def _ended(process: Process) -> None:
    while True:
        with suppress(OSError):  # Being out of descriptors for a moment must not end the watch.
            if not process.is_alive():
                return
        await asyncio.sleep(_PERIOD)


async def _steps_ended() -> None:
    while True:
        try:
            task = await asyncio.to_thread(next, batch_jobs.tasks_of(os.environ), None)
        except OSError:
            await asyncio.sleep(_PERIOD)
        else:
            if task is None:
                return
            await _ended(task)
