"""Reads version 1 pickles, which name private classes that have since moved or changed."""

from collections.abc import Callable
from typing import Any

import cotile
import cotile.aio
from cotile import _pickles
from cotile._discovery.options import ConnectOptions
from cotile._ort.errors import translated
from cotile._ort.patch import InferenceSession, patch


class _State:
    """An object of which only the attributes matter."""

    def __init__(self, *_: object) -> None:
        pass


def _becoming(convert: Callable[[dict[str, Any]], object]) -> type:
    """A class whose instances, once given their state, turn into what `convert` makes of it."""

    def become(self: object, state: dict[str, Any]) -> None:
        converted = convert(state)
        self.__class__ = type(converted)
        vars(self).update(vars(converted))

    return type("Converted", (), {"__setstate__": become})


def _connection(options: ConnectOptions, finder: Any, device: str) -> object:
    found = {"address": finder.address, "transport": finder._transport, "own": finder._own, "secret": finder._secret}
    return _pickles.connection_v2(options, found, device)


def _priority(connection: Any) -> int:
    return int(connection.dialer.options.priority)


def _aio_client(state: dict[str, Any]) -> object:
    return cotile.aio.Client(state["_plain"]._connection, state["_plain"]._default_priority, state["transport"])


_PLAIN = {
    "Client": _becoming(lambda state: cotile.Client(state["_connection"], _priority(state["_connection"]))),
    "Connection": _connection,
    "Deadline": _State,
    "Finder": _State,
    "Held": _pickles.handle_v2,
    "Kernel": _becoming(lambda state: cotile.Kernel(state["_held"], state["_signature"])),
    "Origin": _becoming(lambda state: _pickles.source_v2(state["_bytes"], state["_path"], state["_source"])),
    "Program": _becoming(lambda state: cotile.Program(state["_held"])),
    "Target": ConnectOptions,
    "translated": translated,
}
_AIO = {
    "Client": _becoming(_aio_client),
    "Context": _State,
    "Model": _becoming(lambda state: cotile.aio.Model(state["_plain"]._handle, state["_plain"]._priority)),
    "connect": cotile.aio.connect,
}


def members(module: str) -> dict[str, Any]:
    """What a version 1 module held."""
    if module == "cotile._takeover":  # That version's `cotile exec` also imports this, in any environment.
        return {"InferenceSession": InferenceSession, "take_over": patch}
    return _AIO if module.startswith("cotile.aio") else {name: vars(cotile)[name] for name in cotile.__all__} | _PLAIN
