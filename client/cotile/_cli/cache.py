"""`cotile cache`."""

import json
import time
from typing import Annotated, Any

import typer

from cotile._api.reports import plain
from cotile._cli.common import Address, Json, on_demand, show, table
from cotile._cli.usage import App
from cotile_proto.text import format_size, parse_size
from cotile_proto.v1.service_pb2 import CacheRequest, Request

commands = App("List, verify or prune the compile cache and the model store.")


def _manage(address: str | None, as_json: bool, request: CacheRequest) -> list[dict[str, Any]]:
    with on_demand(address) as client:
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


@commands.command("list")
def list_entries(address: Address = None, as_json: Json = False) -> None:
    """List the entries, least recently used first."""
    _manage(address, as_json, CacheRequest())


@commands.command()
def verify(address: Address = None, as_json: Json = False) -> None:
    """Check every entry's checksums, and remove the damaged. Exits with 1 if there were any."""
    if any(entry["damage"] for entry in _manage(address, as_json, CacheRequest(action=CacheRequest.VERIFY))):
        raise typer.Exit(1)


@commands.command()
def prune(
    keep: Annotated[str, typer.Option(metavar="SIZE", help="Keep up to this much in each of the two.")] = "0",
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Remove what is not in use from the cache and the model store, least recently used first."""
    _manage(address, as_json, CacheRequest(action=CacheRequest.PRUNE, keep_bytes=parse_size("--keep", keep)))
