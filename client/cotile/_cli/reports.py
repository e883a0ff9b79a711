"""`cotile status` and `cotile devices`."""

import json
from typing import Any

import cotile
from cotile._api.reports import plain
from cotile._cli.common import Address, Json, complain, running, show, table
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import DevicesRequest, Request


def describe_policy(policy: dict[str, bool]) -> str:
    return ", ".join(f"{name.replace('_', '-')} {'on' if on else 'off'}" for name, on in policy.items())


def model_name(model: dict[str, Any]) -> str:
    return ", ".join(model["names"]) or model["label"] or "(another user's)"


def status(address: Address = None, as_json: Json = False) -> None:
    """Show the daemon's policies, devices, clients and models."""
    with running(address) as client:
        now = client.status()
    if as_json:
        print(json.dumps(now, indent=2))
        return
    memory = now["memory"]
    show(
        f"cotiled {now['version']} at {client.address}, pid {now['pid']}, up {now['uptime_seconds']:.0f} s",
        f"policy: {describe_policy(now['policy'])}",
        "memory: " + ", ".join(f"{format_size(size)} {kind[:-6].replace('_', ' ')}" for kind, size in memory.items()),
    )
    sections = {
        ("DEVICE", "WORKER>", "CLIENTS>", "REQUESTS>", "QUEUED>", "RESTARTS>"): [
            (d["name"], d["worker_pid"], d["clients"], d["usage"]["requests"], d["usage"]["queued"], d["restarts"])
            for d in now["devices"]
        ],
        ("CLIENT", "PID>", "DEVICE", "TRANSPORT", "REQUESTS>", "BUFFERS>"): [
            (
                c["name"],
                c["pid"],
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
    }
    for columns, rows in sections.items():
        if rows:
            show("", table(columns, rows))
    for warning in now["warnings"]:
        complain(f"warning: {warning}")


def devices(address: Address = None, as_json: Json = False) -> None:
    """List the devices that can run, and the targets that can be compiled for."""
    with cotile.connect(address, "", lts=False, tile=0) as client:
        found = plain(client._ask(Request(devices=DevicesRequest())).devices)
    if as_json:
        print(json.dumps(found["devices"], indent=2))
    else:
        rows = [
            (d["name"], d["type"], "compile only" if d["virtual"] else "run", d["target"], d["description"])
            for d in found["devices"]
        ]
        show(table(("DEVICE", "TYPE", "USE", "TARGET", "DESCRIPTION"), rows))
    for problem in found["problems"]:
        complain(problem)
