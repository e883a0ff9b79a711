"""What a client asks for when it connects: its arguments, over the environment."""

import os
from dataclasses import dataclass, field

from cotile_proto import options
from cotile_proto.batch_jobs import LOCAL_RANKS
from cotile_proto.errors import InvalidArgument
from cotile_proto.text import listed, parse_bool, parse_seconds
from cotile_proto.v1.tile_pb2 import Priority


@dataclass(frozen=True)
class ConnectOptions:
    address: str
    device: str
    transport: str
    tile: int | None
    priority: int
    lts: bool
    sync_each_submission: bool
    reconnect: float
    autostart: bool
    token: str = field(repr=False)
    ca: str
    client_cert: str
    client_key: str
    providers: tuple[str, ...] = ()


#: The arguments of `connect`.
KEYWORDS = tuple(name for name in ConnectOptions.__annotations__ if name != "providers")


def priority_of(word: str) -> int:
    return Priority.Value(options.choice("priority", word, Priority.keys()))


def _given(name: str, value: object, *fallbacks: str) -> tuple[str, object]:
    """The value, or else the first variable that is set, with the name to blame if it is wrong."""
    if value is not None:
        return name, value
    variables = (f"COTILE_{name.upper()}", *fallbacks)
    return next(((variable, os.environ[variable]) for variable in variables if os.environ.get(variable)), (name, None))


def _text(name: str, value: object) -> str:
    value = _given(name, value)[1]
    return "" if value is None else os.fspath(value) if isinstance(value, os.PathLike) else str(value).strip()


def _flag(name: str, value: object, *fallbacks: str, default: bool = False) -> bool:
    what, value = _given(name, value, *fallbacks)
    return default if value is None else parse_bool(what, value)


def _address(address: str) -> str:
    if address.startswith(("unix:", "/", ".")):
        try:
            return "unix:" + os.path.abspath(address.removeprefix("unix:").replace("///", "/", 1))
        except FileNotFoundError:
            raise InvalidArgument(f"the address {address!r} is relative, and the working directory is gone") from None
    host, _, port = address.rpartition(":")
    if address and not (host and port.isdecimal() and "/" not in host):
        raise InvalidArgument(f"the address {address!r} is neither unix:PATH nor HOST:PORT")
    return address


def _tile(what: str, tile: object) -> int | None:
    if str(tile).lower() != "rank":
        return None if tile is None else options.integer(what, tile, most=2**31)
    for variable in LOCAL_RANKS:
        if os.environ.get(variable):
            return options.integer(variable, os.environ[variable], most=2**31)
    raise InvalidArgument(f'tile="rank" needs a launcher that sets one of {listed(LOCAL_RANKS)}')


def resolve(given: dict[str, object]) -> ConnectOptions:
    """Merges `connect`'s arguments with the environment. `given` has None for those that were left out."""
    what, reconnect = _given("reconnect", given.get("reconnect"))
    transport = _text("transport", given.get("transport")) or "auto"
    return ConnectOptions(
        address=_address(_text("address", given.get("address"))),
        device=_text("device", given.get("device")),
        transport=options.choice("transport", transport, ("AUTO", "GRPC", "DIRECT")).lower(),
        tile=_tile(*_given("tile", given.get("tile"))),
        priority=priority_of(_text("priority", given.get("priority")) or "normal"),
        lts=_flag("lts", given.get("lts"), "ONEAPI_LTS"),
        sync_each_submission=_flag(
            "sync_each_submission", given.get("sync_each_submission"), "ONEAPI_SYNC_EACH_SUBMISSION"
        ),
        reconnect=60.0 if reconnect is None else parse_seconds(what, reconnect),
        autostart=_flag("autostart", given.get("autostart"), default=True),
        **{name: _text(name, given.get(name)) for name in ("token", "ca", "client_cert", "client_key")},  # type: ignore[arg-type]
    )
