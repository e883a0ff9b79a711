"""How a worker or a compile job starts: `python -m MODULE FD FRONT_PID`."""

import ctypes
import os
import resource
import signal
import socket
import sys

from cotile_proto import packets
from cotile_proto.v1.internal_pb2 import Order, Report
from cotiled import installation, logs
from cotiled.settings import Settings

#: A worker's exit status when the driver reported its context lost or banned.
CONTEXT_LOST = 70
_PR_SET_PDEATHSIG = 1


def start(process: str) -> tuple[socket.socket, Order, Settings]:
    """Returns the socket to the front, and its first order."""
    fd, front_pid = map(int, sys.argv[1:])
    # The front spawns from its main thread, so this fires when the front ends, however it ends.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != front_pid:
        sys.exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold every client's tensors.
    # Our log goes where the front's does. What libraries print goes to the front, which logs it as text.
    logs.stream = open(os.dup(2), "w")  # noqa: SIM115
    os.dup2(1, 2)
    front = packets.adopt(fd)
    front.set_inheritable(False)
    packets.send(front, Report(installation=installation.stamp()).SerializeToString())
    try:
        order = Order.FromString(packets.receive(front)[0])
    except EOFError:
        sys.exit(0)
    settings = Settings.from_json(order.settings)
    logs.configure(settings, process)
    return front, order, settings
