"""`cotile policy`, `cotile cache`, `cotile reload`, `cotile drain` and `cotile stop`."""

import json
import math
import os
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer

import cotile
from cotile._api.reports import plain
from cotile._cli.common import Address, Json, complain, running, show, table
from cotile._cli.reports import describe_policy
from cotile._cli.usage import App
from cotile_proto.text import format_size, listed, parse_bool, parse_seconds, parse_size
from cotile_proto.v1.service_pb2 import CacheRequest, DrainRequest, ReloadRequest, Request, StopRequest

cache = App("List, verify or prune the compile cache and the model store.")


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


def _manage(address: str | None, as_json: bool, request: CacheRequest) -> list[dict[str, Any]]:
    with cotile.connect(address, "", lts=False, tile=0) as client:
        report = plain(client._ask(Request(cache=request)).cache)
    entries: list[dict[str, Any]] = report["entries"]
    if as_json:
        print(json.dumps(report, indent=2))
        return entries
    rows = [
        (
            *(entry["key"][:8], entry["label"], entry["kind"], "; ".join(entry["targets"]), format_size(entry["size"])),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"])),
            ": ".join(filter(None, ("removed" * entry["removed"] or "in use" * entry["in_use"], entry["damage"]))),
        )
        for entry in entries
    ]
    if rows:
        show(table(("KEY", "MODEL", "KIND", "TARGET", "SIZE>", "LAST USED", "STATE"), rows))
    kept = [entry["size"] for entry in entries if not entry["removed"]]
    show(f"{len(kept)} entries, {format_size(sum(kept))} of {format_size(report['limit_bytes'])}")
    if report["store_limit_bytes"]:  # An older daemon reports nothing of its store.
        removed = f", after removing {format_size(size)}" if (size := report["store_removed_bytes"]) else ""
        show(
            f"model store: {format_size(report['store_bytes'])} of {format_size(report['store_limit_bytes'])}{removed}"
        )
    return entries


@cache.command("list")
def list_entries(address: Address = None, as_json: Json = False) -> None:
    """List the entries, least recently used first."""
    _manage(address, as_json, CacheRequest())


@cache.command()
def verify(address: Address = None, as_json: Json = False) -> None:
    """Check every entry's checksums, and remove the damaged. Exits with 1 if there were any."""
    if any(entry["damage"] for entry in _manage(address, as_json, CacheRequest(action=CacheRequest.VERIFY))):
        raise typer.Exit(1)


@cache.command()
def prune(
    keep: Annotated[str, typer.Option(metavar="SIZE", help="Keep up to this much in each of the two.")] = "0",
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Remove what is not in use from the cache and the model store, least recently used first."""
    _manage(address, as_json, CacheRequest(action=CacheRequest.PRUNE, keep_bytes=parse_size("--keep", keep)))
