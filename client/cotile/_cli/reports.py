"""`cotile status` and `cotile devices`."""

import json
from collections import defaultdict
from typing import Any

import cotile
from cotile._api.reports import plain
from cotile._cli.clients import identity, identity_columns, user_name
from cotile._cli.common import Address, Json, complain, running, show, table
from cotile._cli.tables import Table
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import DevicesRequest, Request


def describe_policy(policy: dict[str, bool]) -> str:
    return ", ".join(f"{name.replace('_', '-')} {'on' if on else 'off'}" for name, on in policy.items())


def format_uptime(seconds: float) -> str:
    whole = int(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


def format_duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    size, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    return f"{size:.{size < 10:d}f}{unit}"


def describe_facts(facts: dict[str, Any]) -> str:
    """Puts a device's `limits` or `details` into words."""
    return ", ".join(
        f"{name.removesuffix('_bytes').replace('_', ' ')} "
        + (format_size(value) if name.endswith("_bytes") and isinstance(value, int) else str(value))
        for name, value in sorted(facts.items())
    )


def describe_memory(device: dict[str, Any], moved: dict[str, Any], seconds: float | None = None) -> list[str]:
    """A line on a device's own memory, if it has any: how full it is, and the bytes that crossed to and from it.

    Those are the counts in `moved`, or their rates over `seconds`.
    """
    memory, ways, parts = device["memory"], ("bytes_to_device", "bytes_from_device"), []
    if memory["device_total_bytes"]:
        parts.append(f"{format_size(memory['device_used_bytes'])} of {format_size(memory['device_total_bytes'])} used")
    if any(device["usage"][way] for way in ways):
        there, back = (f"{format_size(moved[way] / seconds)}/s" if seconds else format_size(moved[way]) for way in ways)
        parts.append(f"{there} to the device, {back} from it")
    return [f"{device['name']}: {'; '.join(parts)}"] if parts else []


def model_name(model: dict[str, Any]) -> str:
    return ", ".join(model["names"]) or model["label"] or "(another user's)"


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
    with cotile.connect(address, "", lts=False, tile=0) as client:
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
