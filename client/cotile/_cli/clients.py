"""`cotile disconnect`, and how the reports say who a client is."""

import pwd
from functools import cache
from typing import Annotated, Any

import typer

from cotile._cli.common import Address, running, show
from cotile_proto.errors import InvalidArgument, NotFound
from cotile_proto.v1.service_pb2 import DisconnectRequest, Request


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
