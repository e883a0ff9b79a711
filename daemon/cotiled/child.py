"""How a worker or a compile job starts: `python -m MODULE FD`."""

import fcntl
import os
import resource
import select
import signal
import socket
import sys

from cotile_proto.ipc import descriptors, packets
from cotile_proto.v1.internal_pb2 import Command, Response
from cotiled import installation, logs
from cotiled.config.settings import Settings

#: A worker's exit status when the driver reported its context lost or banned.
CONTEXT_LOST = 70


def _die_with_the_front() -> None:
    """Has the kernel kill our process group when standard input, a pipe from the front, closes.

    PR_SET_PDEATHSIG would spare what we start, such as a compiler.
    """
    lifeline = os.dup(0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if select.select([lifeline], [], [], 0)[0]:
        sys.exit(1)


def start(process: str) -> tuple[socket.socket, Command, Settings]:
    """Returns the socket to the front, and its first command."""
    _die_with_the_front()
    # A batch system signals all of a job's processes at once. The front then ends us, after the work in flight.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    descriptors.holder = f"the daemon's {process}"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold every client's tensors.
    # Our log goes where the front's does. What libraries print goes to the front, which logs it as text.
    logs.stream = open(os.dup(2), "w")  # noqa: SIM115
    os.dup2(1, 2)
    front = packets.adopt(int(sys.argv[1]))
    front.set_inheritable(False)
    packets.send(front, Response(installation=installation.stamp()).SerializeToString())
    try:
        command = Command.FromString(packets.receive(front)[0])
    except EOFError:
        sys.exit(0)
    settings = Settings.from_json(command.settings)
    logs.configure(settings, process)
    return front, command, settings
