"""Runs a session in this process, with onnxruntime itself, when the daemon cannot serve it."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

from cotile._api.client import open_client
from cotile._discovery.options import ConnectOptions
from cotile._ort.options import RunOptions, SessionOptions
from cotile_proto.errors import Cancelled, Error, InvalidArgument, PolicyError, RunFailed, Timeout

F = TypeVar("F", bound=Callable[..., Any])

#: The failures of a call that are the caller's or the model's. In-process it would fail too.
NOT_THE_DAEMONS = (InvalidArgument, RunFailed, Cancelled, Timeout, PolicyError)
#: onnxruntime's own classes and functions, where `cotile exec` has replaced them.
originals: dict[str, Any] = {}


def original(name: str) -> Any:
    """One of onnxruntime's own names. Raises ImportError where it is not installed."""
    import_module("onnxruntime.capi")  # The shim has none.
    return originals.get(name) or getattr(import_module("onnxruntime"), name)


def safety_policy(target: ConnectOptions) -> str:
    """Names a safety policy that the client or its daemon asks for, if there is one."""
    policies = {"lts": target.lts, "sync_each_submission": target.sync_each_submission}
    onlooker = dataclasses.replace(target, device="", providers=(), reconnect=0)
    if not any(policies.values()):
        with suppress(Error), open_client(onlooker) as client:
            policies = client.policy()
    return next((f"the {name.replace('_', '-')} policy" for name, on in policies.items() if on), "")


def native(options: Any) -> Any:
    """onnxruntime's own form of cotile's SessionOptions or RunOptions. Anything else stays as it is."""
    if not isinstance(options, SessionOptions | RunOptions):
        return options
    made = original(type(options).__name__)()
    for field in dataclasses.fields(options):
        if field.init:
            setattr(made, field.name, type(getattr(made, field.name))(getattr(options, field.name)))
    add = made.add_run_config_entry if isinstance(options, RunOptions) else made.add_session_config_entry
    for entry in options._config.items():
        add(*entry)
    for override in getattr(options, "_dims", {}).items():
        made.add_free_dimension_override_by_name(*override)
    return made


def or_in_process(method: F) -> F:
    """Makes a method call its twin on `self._in_process`, once the object has fallen back or if this call makes it.

    The object's `_fall_back` raises the error that it is given, where it may not fall back.
    """

    @wraps(method)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._in_process is None:
            try:
                return method(self, *arguments, **keywords)
            except Error as error:
                self._fall_back(error, not isinstance(error, NOT_THE_DAEMONS))
        twin = getattr(self._in_process, method.__name__)
        return twin(*map(_twin, arguments), **{name: _twin(value) for name, value in keywords.items()})

    return cast(F, call)


def _twin(argument: Any) -> Any:
    return argument._twin() if hasattr(type(argument), "_twin") else native(argument)
