"""How the commands show the parts of a status: times, policies, memory, models and clients."""

import pwd
from functools import cache
from typing import Any

from cotile_proto.text import format_size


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


@cache
def user_name(uid: int | None) -> str | None:
    try:
        return None if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def identity_columns(clients: list[dict[str, Any]]) -> tuple[str, ...]:
    """The headings for `identity`. Those of a batch job are left out where no client is in one."""
    in_jobs = any(client["job"] or client["rank"] is not None for client in clients)
    return ("CLIENT", "PID>", "USER", *("JOB", "RANK>") * in_jobs)


def identity(client: dict[str, Any], columns: tuple[str, ...]) -> tuple[object, ...]:
    return (client["name"], client["pid"], user_name(client["uid"]), client["job"], client["rank"])[: len(columns)]
