"""The least that a Python server can do for a run: no check, no scheduler, no accounts, one thread.

A caller sends a memfd and the layout of its tensors once. Each later byte runs the model on them.
"""

import json
import mmap
import selectors
import socket
import sys
from typing import Any

import numpy as np

from benchmarks import workloads


def bind(session: Any, peer: socket.socket) -> tuple[Any, mmap.mmap]:
    message, [fd], _, _ = socket.recv_fds(peer, 4096, 1)
    memory, binding = mmap.mmap(fd, 0), session.io_binding()
    for side, name, shape, dtype, offset in json.loads(message):
        array = np.ndarray(shape, dtype, memory, offset)
        getattr(binding, f"bind_{side}")(name, "cpu", 0, array.dtype, shape, array.ctypes.data)
    return binding._iobinding, memory


def main(model: str, address: str) -> None:
    session = workloads.session(model, 1)
    run = session._sess.run_with_iobinding
    listener, selector = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), selectors.EpollSelector()
    listener.bind(address)
    listener.listen(128)
    selector.register(listener, selectors.EVENT_READ)
    print(flush=True)
    while True:
        for key, _ in selector.select():
            if key.data is None:
                peer = listener.accept()[0]
                selector.register(peer, selectors.EVENT_READ, (peer, *bind(session, peer)))
            elif (peer := key.data[0]).recv(1):
                run(key.data[1], None)
                peer.send(b".")
            else:
                selector.unregister(peer)


if __name__ == "__main__":
    main(*sys.argv[1:])
