"""python -m tests.soak [--faults N] [--seed S] [--clients N]

Clients on both transports check every answer, while clients, the worker and the daemon are killed or stopped at random,
and bad neighbours come and go. A client may lose what it has on the device only to the soak's own kills.
"""

import argparse
import mmap
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil

import cotile
from tests import models, neighbours
from tests.daemon import Daemon, alive, until

#: How long a client may go without an answer once a fault is over.
HANG = 90
#: Each with its weight in the draw.
FAULTS = {
    "kill a client": 5,
    "stop a client": 3,
    "kill the worker": 3,
    "stop the worker": 1,
    "pause the worker": 1,
    "kill the daemon": 1,
    "end the daemon": 1,
    "pause the daemon": 1,
    **{f"neighbour {kind}": 1 for kind in neighbours.KINDS},
}
SIZE = 64
UP, DOWN = models.weights(SIZE, 1024) / 8, models.weights(1024, SIZE, seed=1) / 32
#: A decoder's step: it adds a row to its cache. Its weights are large enough for selective batching.
STEP = models.parse(
    f"""g (float[1,{SIZE}] x, float[n,{SIZE}] past) => (float[m,{SIZE}] present) {{
        wide = MatMul(x, up) row = MatMul(wide, down) present = Concat<axis = 0>(past, row) }}""",
    up=UP,
    down=DOWN,
)


def scoreboard(path):
    """For each client: its right answers, and the times that it lost what it had on the device."""
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64).reshape(-1, 2)


def client_main(path, index, seed):
    """Any exception, and so any wrong answer or failed plain inference, ends the process."""
    score, rng = scoreboard(path)[index], np.random.default_rng([seed, index])

    def connect():
        with suppress(cotile.Unavailable):  # A first connect does not wait for a daemon that is restarting.
            return cotile.connect(transport=("direct", "grpc")[index % 2], reconnect=HANG)

    client = until(connect, HANG)
    own, named = client.load(models.matmul(SIZE, seed=index % 3), batching=index % 4 > 1), client.model("add")
    decoder = client.load(STEP, batching=index % 4 > 1)

    def decode(rows):
        cache = first = np.ones((1000, SIZE), np.float32)
        for row in rows:
            cache = decoder.run({"x": row[None], "past": cache})["present"]
        np.testing.assert_allclose(cache, np.concatenate([first, rows @ UP @ DOWN]), atol=1e-4)

    def by_a_list(x):
        """Adds to a shared buffer three times, and reads it through its name."""
        buffer, steps, name = client.alloc(x.shape), client.command_list(), f"{os.getpid()}.{rng.integers(1 << 60)}"
        buffer.write(x)
        buffer.share(name)
        steps.run(named, {"x": buffer}, into={"y": buffer})
        client.queue().submit(steps, repeat=3).wait()
        return client.open_buffer(name, timeout=HANG).read()

    def on_the_device(x):
        given, made = client.alloc(x.shape), client.alloc(x.shape)
        assert not made.read().any(), "a new buffer is not zeroed"
        given.write(x)
        client.queue().run(named, {"x": given}, into={"y": made})
        return made.read()

    while True:
        x = rng.standard_normal((rng.choice([1, 4, 600]), SIZE), np.float32)
        kind = rng.random()
        if kind < 0.5:
            np.testing.assert_allclose(own.run({"x": x})["y"], models.matmul_of(x, index % 3), atol=1e-4)
        elif kind < 0.6:
            decode(x[:4])
        elif kind < 0.85:
            np.testing.assert_array_equal(named.run({"x": x.ravel()})["y"], x.ravel() + np.float32(3))
        else:
            try:
                np.testing.assert_array_equal(on_the_device(x.ravel()), x.ravel() + np.float32(3))
                np.testing.assert_allclose(by_a_list(x[0]), x[0] + 9, atol=1e-5)
            except (cotile.DeviceLost, cotile.Unavailable):
                score[1] += 1
                continue
        score[0] += 1
        time.sleep(rng.exponential(0.01))


class Soak:
    def __init__(self, daemon, clients, seed):
        self.daemon, self.rng = daemon, random.Random(seed)
        self.path = daemon.folder / "scores"
        self.path.write_bytes(bytes(16 * clients))
        self.scores, self.clients = scoreboard(self.path), {}
        self.longest = 0.0

    def start_client(self, index):
        code = "import sys; from tests.soak import client_main; client_main(sys.argv[1], *map(int, sys.argv[2:]))"
        self.clients[index] = self.daemon.spawn(code, self.path, index, self.rng.randrange(1 << 30))

    def kill_client(self, index):
        with self.clients.pop(index) as process:
            assert process.poll() is None, f"client {index} failed"
            process.kill()

    def kill_clients(self):
        for index in list(self.clients):
            self.kill_client(index)

    def advance(self, but=None):
        """Waits until every client has had a right answer to a request that it made from now on."""
        goals, began = self.scores[:, 0] + 2, time.monotonic()
        while waiting := [i for i in self.clients if i != but and self.scores[i, 0] < goals[i]]:
            assert all(process.poll() is None for process in self.clients.values()), "a client failed"
            assert time.monotonic() - began < HANG, f"clients {waiting} hang"
            time.sleep(0.01)
        self.longest = max(self.longest, time.monotonic() - began)

    def pause(self, pid):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(self.rng.uniform(0.1, 1.2))
        with suppress(ProcessLookupError):  # The watchdog may have been quicker.
            os.kill(pid, signal.SIGCONT)

    def suffer(self, kind):
        """Lets a bad neighbour do one round, and kills it in the next. Meanwhile no client may lose anything."""
        self.advance()
        lost, worker = self.scores[:, 1].sum(), self.daemon.worker()
        code = "import sys; from tests.neighbours import main; main(*sys.argv[1:])"
        with self.daemon.spawn(code, kind, self.rng.choice(["direct", "grpc"])) as neighbour:
            try:
                assert neighbour.stdout.readline() and neighbour.stdout.readline(), "the neighbour failed"
                self.advance()
            finally:
                neighbour.kill()
        self.advance()
        assert (self.scores[:, 1].sum(), self.daemon.worker()) == (lost, worker), f"{kind} cost the others"

    def cause(self, fault):
        daemon, index = self.daemon, self.rng.randrange(len(self.clients))
        time.sleep(self.rng.uniform(0, 0.1))
        match fault.split():
            case ["neighbour", kind]:
                self.suffer(kind)
            case ["kill", _, "client"]:
                self.kill_client(index)
                self.start_client(index)
            case ["stop", _, "client"]:
                self.clients[index].send_signal(signal.SIGSTOP)
                self.advance(but=index)
                self.clients[index].send_signal(signal.SIGCONT)
            case ["pause", _, what]:
                self.pause(daemon.worker() if what == "worker" else daemon.process.pid)
            case [how, _, "worker"]:
                pid = until(lambda: alive(worker := daemon.worker()) and worker)  # The status may name the last one.
                os.kill(pid, signal.SIGKILL if how == "kill" else signal.SIGSTOP)
                until(lambda: not alive(pid), HANG)
            case [how, _, "daemon"]:
                children = psutil.Process(daemon.process.pid).children(recursive=True)
                status = daemon.stop(signal.SIGKILL if how == "kill" else signal.SIGTERM)
                assert how == "kill" or status == 0, f"the daemon exited with {status}"
                until(lambda: not any(alive(child.pid) for child in children))
                daemon.start()

    def at_rest(self):
        """Ends the clients, and waits until the daemon says that they hold nothing."""
        self.kill_clients()

        def empty():
            status = self.daemon.status()
            held = status["memory"]["allocated_bytes"] + status["memory"]["shared_bytes"]
            jobs = len(psutil.Process(status["pid"]).children()) - 1
            return not (status["clients"] or held or jobs) and len(status["models"]) == 1

        until(empty, HANG)

    def measure(self):
        figures = {}
        for name, pid in (("front", self.daemon.process.pid), ("worker", self.daemon.worker())):
            process = psutil.Process(pid)
            paths = [mapping.path for mapping in process.memory_maps(grouped=False)]
            memory = process.memory_info()
            figures[name, "descriptors"] = process.num_fds()
            figures[name, "mappings"] = sum("memfd:" in path or str(self.daemon.cache) in path for path in paths)
            figures[name, "private MiB"] = (memory.rss - memory.shared) >> 20
        return figures

    def start_clients(self):
        for index in range(len(self.scores)):
            self.start_client(index)
        self.advance()
        self.longest = 0.0


def plan(count, rng):
    """Each kind comes once, then any. The last ones spare the daemon, then the worker too, so their leaks show."""
    deck = [fault for fault, weight in FAULTS.items() for _ in range(weight)]
    last = max(count - len(FAULTS), 0) // 5
    faults = (rng.sample(list(FAULTS), len(FAULTS)) + rng.choices(deck, k=count))[: count - 2 * last]
    faults += rng.choices([fault for fault in deck if "daemon" not in fault], k=last)
    return faults + rng.choices([fault for fault in deck if "client" in fault or "neighbour" in fault], k=last)


def excess(now, baseline):
    """Allocators keep some of what a busy moment took."""
    return [key for key in now if now[key] > baseline[key] + (24 if key[1] == "private MiB" else 0)]


def soak(faults, seed, clients, say=print):
    with Daemon("--model-idle", "1") as daemon:
        run, caused = Soak(daemon, clients, seed), Counter()
        try:
            with daemon.connect() as client:
                client.load(models.add(3), "add")
            run.start_clients()
            run.at_rest()
            time.sleep(0.2)  # For the last descriptors to close.
            baseline = run.measure()
            run.start_clients()
            for number, fault in enumerate(plan(faults, run.rng), 1):
                say(f"{number:4} {fault}")
                run.cause(fault)
                caused[fault] += 1
                if run.rng.random() < 0.7:  # Or the next fault meets the recovery.
                    run.advance()
            run.advance()
            run.at_rest()
            with suppress(AssertionError):
                until(lambda: not excess(run.measure(), baseline), 20)
            after = run.measure()
        finally:
            for process in run.clients.values():
                with process:
                    process.kill()
        say(", ".join(f"{fault}: {caused[fault]}" for fault in FAULTS))
        right, lost = run.scores.sum(axis=0)
        say(f"{right} right answers, none wrong; no plain inference failed; device work was lost {lost} times")
        say(f"the longest wait until every client had answers again: {run.longest:.1f} s")
        for key in after:
            say(f"{key[0]:7}{key[1]:12} baseline {baseline[key]:4}   at the end {after[key]:4}")
        assert not excess(after, baseline), f"not back at the baseline: {excess(after, baseline)}"
        assert not (errors := [event for event in daemon.events() if "exception" in event]), errors
        assert daemon.stop() == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__.partition("\n\n")[2])
    for name, default in (("faults", 100), ("seed", 0), ("clients", 16)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()
    if arguments.faults < 1 or arguments.clients < 1:
        parser.error("--faults and --clients are at least 1")
    for name in [name for name in os.environ if name.startswith(("COTILE_", "ONEAPI_"))]:
        del os.environ[name]
    os.environ.update(ORT_DISABLE_TELEMETRY="1", COTILE_AUTOSTART="0", OPENBLAS_NUM_THREADS="1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the clients and the daemon are ended.
    soak(**vars(arguments), say=lambda line: print(line, flush=True))
    print("passed")


if __name__ == "__main__":
    main()
