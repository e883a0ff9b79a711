"""`cotile policy`, `cotile reload`, `cotile disconnect`, `cotile drain` and `cotile stop`."""

import json
import math
import os
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

import cotile
from cotile._cli.common import Address, Json, complain, running, show
from cotile._cli.formats import describe_policy
from cotile_proto.errors import InvalidArgument, NotFound
from cotile_proto.text import listed, parse_bool, parse_seconds
from cotile_proto.v1.service_pb2 import DisconnectRequest, DrainRequest, ReloadRequest, Request, StopRequest


def policy(
    sync_each_submission: Annotated[str | None, typer.Option(metavar="on|off", help="Switch it, for all.")] = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Show the safety policies, or switch sync-each-submission while the daemon runs."""
    change = None if sync_each_submission is None else parse_bool("--sync-each-submission", sync_each_submission)
    with running(address) as client:
        now = client.policy(sync_each_submission=change)
    print(json.dumps(now) if as_json else describe_policy(now))


def reload(
    wait: Annotated[str, typer.Option(metavar="TIME", help="How long to wait for the configured models.")] = "60s",
    address: Address = None,
) -> None:
    """Have the daemon read its configuration again. Exits with 1 if that, or a model in it, is bad."""
    request = ReloadRequest(wait_seconds=parse_seconds("--wait", wait))
    with running(address) as client:
        done, advice = client._ask(Request(reload=request)).reloaded, client._link().welcome.advice
    show(f"reloaded; changed {', '.join(done.applied) or 'no setting'}")
    if done.loading:
        show(f"still loading {listed(done.loading)}; see `cotile status`")
    if done.waiting:
        complain(f"warning: the change to {', '.join(done.waiting)} waits for a restart; {advice.restart}")
    for name, why in sorted(done.failed.items()):
        complain(f"the model named {name!r} could not be loaded: {why}")
    raise typer.Exit(bool(done.failed))


def disconnect(
    client_id: Annotated[
        int | None, typer.Argument(metavar="ID", min=1, max=2**63, help="The client's ID in `cotile status`.")
    ] = None,
    pid: Annotated[int | None, typer.Option("--pid", metavar="PID", help="All the clients of this process.")] = None,
    address: Address = None,
) -> None:
    """End a client's connection, cancel its work, and free all that it holds."""
    if (client_id is None) == (pid is None):
        raise InvalidArgument("give either a client's ID, from `cotile status`, or --pid")
    with running(address) as own:
        key, wanted = ("id", client_id) if pid is None else ("pid", pid)
        if not (chosen := [client for client in own.status()["clients"] if client[key] == wanted]):
            raise NotFound(f"no client has the {key.upper()} {wanted}; `cotile status` lists them")
        for client in chosen:
            own._ask(Request(disconnect=DisconnectRequest(client=client["id"])))
            show(f"disconnected client {client['id']} ({client['name']})")


def stop(address: Address = None) -> None:
    """Stop the daemon, and wait until it has finished the work in flight."""
    with running(address) as client, _until_exit(client, "stopped"):
        client._ask(Request(stop=StopRequest()))


def drain(
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Wait no longer than this. The daemon goes on draining.")
    ] = None,
    address: Address = None,
) -> None:
    """Have the daemon take no new clients and exit when the last has gone, and wait for that."""
    seconds = math.inf if timeout is None else parse_seconds("--timeout", timeout)
    with running(address) as client, _until_exit(client, "drained and stopped", seconds):
        client._ask(Request(drain=DrainRequest()))
        print("draining; `cotile status` shows the clients that are left", flush=True)


@contextmanager
def _until_exit(client: cotile.Client, outcome: str, seconds: float = math.inf) -> Iterator[None]:
    """After the block, waits until the daemon has exited, and says so."""
    link, process, give_up = client._link(), None, time.monotonic() + seconds
    with suppress(OSError):  # It may be on another host, or in another pid namespace.
        process = os.pidfd_open(link.welcome.pid) if link.transport == "direct" else None
    yield
    while not link.calls.lost:
        if time.monotonic() >= give_up:
            raise cotile.Timeout(f"the daemon has not exited within {seconds:g} s, and goes on draining")
        time.sleep(0.02)
    if process is not None:
        select.select([process], [], [], 5)
    advice = link.welcome.advice
    show(outcome + f"; systemd leaves it down until you {advice.start}" * (advice.started_by == "systemd"))
