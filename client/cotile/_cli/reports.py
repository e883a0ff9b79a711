"""`cotile status` and `cotile devices`."""

import json
from collections import defaultdict
from typing import Any

from cotile._api.reports import plain
from cotile._cli.common import Address, Json, complain, on_demand, running, show, table
from cotile._cli.formats import (
    describe_facts,
    describe_memory,
    describe_policy,
    identity,
    identity_columns,
    model_name,
    user_name,
)
from cotile._cli.tables import Table
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import DevicesRequest, Request


def _describe_user(user: str) -> str | None:
    return user_name(int(user.removeprefix("uid-"))) if user.startswith("uid-") else user


def status(address: Address = None, as_json: Json = False) -> None:
    """Show the daemon's policies, devices, clients and models."""
    with running(address) as client:
        now = client.status()
    if as_json:
        print(json.dumps(now, indent=2))
        return
    memory = {kind: size for kind, size in now["memory"].items() if not kind.startswith("device_")}
    show(
        f"cotiled {now['version']} at {client.address}, pid {now['pid']}, up {now['uptime_seconds']:.0f} s",
        f"policy: {describe_policy(now['policy'])}",
        "memory: " + ", ".join(f"{format_size(size)} {kind[:-6].replace('_', ' ')}" for kind, size in memory.items()),
        *(line for device in now["devices"] for line in describe_memory(device, device["usage"])),
    )
    who = identity_columns(now["clients"])
    sections: dict[tuple[str, ...], list[Any]] = {
        ("DEVICE", "WORKER>", "CLIENTS>", "REQUESTS>", "QUEUED>", "RESTARTS>"): [
            (d["name"], d["worker_pid"], d["clients"], d["usage"]["requests"], d["usage"]["queued"], d["restarts"])
            for d in now["devices"]
        ],
        ("ID>", *who, "DEVICE", "TRANSPORT", "REQUESTS>", "BUFFERS>"): [
            (
                c["id"],
                *identity(c, who),
                c["device"],
                c["transport"],
                c["usage"]["requests"],
                format_size(c["memory"]["allocated_bytes"]),
            )
            for c in now["clients"]
        ],
        ("MODEL", "DEVICE", "CLIENTS>", "REQUESTS>", "BATCHED>", "NOT BATCHED BECAUSE"): [
            (model_name(m), m["device"], m["clients"], m["usage"]["requests"], m["usage"]["merged"], m["not_merged"])
            for m in now["models"]
        ],
        ("USER", "MODELS>", "THEIR FILES>"): [
            (_describe_user(u["user"]), u["models"], format_size(u["model_bytes"])) for u in now["users"]
        ],
    }
    for columns, rows in sections.items():
        if rows:
            show("", table(columns, rows))
    print(end="", flush=True)  # The warnings come last, also in a file that takes both streams.
    for warning in now["warnings"]:
        complain(f"warning: {warning}")


def devices(address: Address = None, as_json: Json = False) -> None:
    """List the devices that can run, and the targets that can be compiled for."""
    with on_demand(address) as client:
        found = plain(client._ask(Request(devices=DevicesRequest())).devices)
    if as_json:
        print(json.dumps(found["devices"], indent=2))
    else:
        show(*describe_devices(found["devices"]))
    for problem in found["problems"]:
        complain(problem)


def describe_devices(found: list[dict[str, Any]]) -> list[str | Table]:
    """A row for each device, and below them the details. Devices with the same details share a line."""
    sized = any("memory_bytes" in d["limits"] for d in found)
    columns = ["DEVICE", "TYPE", "USE", *["MEMORY>"] * sized, "DESCRIPTION"]
    rows, sharing = [], defaultdict(list)
    for d in found:
        memory = format_size(d["limits"]["memory_bytes"]) if "memory_bytes" in d["limits"] else None
        use = "compile only" if d["virtual"] else "run"
        rows.append([d["name"], d["type"], use, *[memory] * sized, d["description"]])
        if facts := d["details"] | ({} if d["target"] == d["name"] else {"target": d["target"]}):
            sharing[describe_facts(facts)].append(d["name"])
    details = [f"{', '.join(names)}: {facts}" for facts, names in sharing.items()]
    return [table(columns, rows), *[""] * bool(details), *details]
