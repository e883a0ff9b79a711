"""`cotile doctor`."""

import json
import os
import platform
import pwd
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import typer

import cotile
from cotile._api.reports import plain
from cotile._cli import diagnostics
from cotile._cli.common import Address, Json, running, styled
from cotile._cli.diagnostics import Diagnostic
from cotile._discovery import services
from cotile_proto import __version__, paths, terminal
from cotile_proto.text import printable
from cotile_proto.v1.service_pb2 import DevicesRequest, Request

_STYLES: dict[str, dict[str, Any]] = {
    "ok": {"fg": "green"},
    "note": {"fg": "yellow"},
    "problem": {"fg": "red", "bold": True},
}
_STARTED = {"systemd": "by systemd", "client": "by a client", "job": "for a batch job", "hand": "by hand"}


def doctor(address: Address = None, as_json: Json = False) -> None:
    """Check the installation, the daemon and the devices, and say how to fix them. Exits with 1 on a problem."""
    versions = {}
    for name in diagnostics.PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    base = ", ".join(f"{name} {versions.get(name)}" for name in ("grpcio", "protobuf", "numpy"))
    found = [Diagnostic("ok", "versions", f"cotile {__version__}, Python {platform.python_version()}, {base}")]
    system = os.path.exists(paths.SYSTEM_CONFIG) or os.path.exists(paths.SYSTEM_SOCKET)
    elsewhere = bool(
        address or os.environ.get("COTILE_ADDRESS") or system or services.start_command(paths.user_socket())
    )
    uid, runtimes, lts, local = os.geteuid(), [], False, True
    try:
        with running(address) as client:
            devices = plain(client._ask(Request(devices=DevicesRequest())).devices)
            status = client.status()  # Once the daemon has looked for its devices.
            found += _of_daemon(client, status, devices)
            local, elsewhere, lts = client.address.startswith("unix:"), True, status["policy"]["lts"]
            runtimes = [version for device in devices["devices"] for version in device["runtime"].values()]
            with suppress(OSError):
                uid = os.stat(client.address.removeprefix("unix:")).st_uid
    except cotile.Error as error:
        if elsewhere or not isinstance(error, cotile.Unavailable):
            advised = not isinstance(error, cotile.Unavailable) or ";" in str(error)
            fix = "" if advised else "start it, or correct --address or COTILE_ADDRESS"
            found.append(Diagnostic("problem", "daemon", str(error), fix))
        else:
            fix = "run `cotile start`, or leave it to the first client, unless COTILE_AUTOSTART=0"
            found.append(Diagnostic("note", "daemon", f"none is running at unix:{paths.user_socket()}", fix))
        with suppress(KeyError):
            uid = pwd.getpwnam("cotile").pw_uid if system else uid
    found += diagnostics.packages(versions, needed=not elsewhere)
    if local:
        found += diagnostics.hardware(Path("/"), uid)
        found += diagnostics.nvidia(Path("/"), uid, versions)
    found += diagnostics.lts(Path("/"), runtimes, on=lts)
    if as_json:
        print(json.dumps([finding._asdict() for finding in found], indent=2))
    else:
        _print(found)
    raise typer.Exit(any(finding.level == "problem" for finding in found))


def _of_daemon(client: cotile.Client, status: dict[str, Any], devices: dict[str, Any]) -> list[Diagnostic]:
    where = f"cotiled {status['version']} at {client.address}, pid {status['pid']}, by the {client.transport} transport"
    found, advice = [Diagnostic("ok", "daemon", where)], status["advice"]
    if started := _STARTED.get(advice["started_by"]):
        found.append(Diagnostic("ok", "log", f"the daemon was started {started}; its log is in {advice['log']}"))
    if status["version"] != __version__:
        fix = f"upgrade the older one; to restart the daemon, {advice['restart'] or 'stop it and start it again'}"
        found.append(
            Diagnostic("note", "versions", f"the daemon is {status['version']}, this client {__version__}", fix)
        )
    # An older daemon's warnings have their remedies within them.
    details = [(each["problem"], each["fix"]) for each in status["warning_details"]]
    found += [Diagnostic("problem", "daemon", *each) for each in details or zip(status["warnings"])]
    for device in status["devices"]:
        if device["restarts"]:
            text = f"the worker for {device['name']} was replaced {device['restarts']} time(s)"
            found.append(Diagnostic("note", "daemon", text, 'see "a worker was lost" in the daemon\'s log'))
    names = ", ".join(d["name"] for d in devices["devices"] if not d["virtual"])
    found.append(Diagnostic("ok" if names else "problem", "devices", names or "the daemon has none that can run"))
    welcome = client._link().welcome
    kernels = any("kernels" in device["capabilities"] for device in devices["devices"])
    if kernels and welcome.HasField("native_code") and not welcome.native_code:
        fix = "an administrator can name this user, or a group of theirs, in the setting `native_code`"
        if advice["started_by"] == "systemd":
            fix += "; as installed, it names the group cotile-kernels"
        found.append(
            Diagnostic("note", "access", "this user may run models, but not kernels or compiled contexts", fix)
        )
    return found + [Diagnostic("note", "devices", problem) for problem in devices["problems"]]


def _print(found: list[Diagnostic]) -> None:
    topics = max(len(finding.topic) for finding in found)
    margin = " " * (len("problem") + topics + 4)
    width = terminal.width(sys.stdout)
    for level, topic, text, fix in found:
        lines = terminal.wrap(margin + printable(text), width, margin)
        lines[0] = f"{styled(level.ljust(7), **_STYLES[level])}  {topic.ljust(topics)}  {lines[0].lstrip()}"
        if fix:  # A command stays on one line, so that it can be copied.
            whole = fix.startswith("pip ")
            lines += terminal.wrap(f"{margin}fix: {printable(fix)}", terminal.UNLIMITED if whole else width, margin)
        print("\n".join(lines))
