"""Loads a session's model on the device that its providers stand for, or opens it by its name."""

import dataclasses
import re
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cotile._api.client import Client, open_client
from cotile._api.model import Model
from cotile._discovery.options import ConnectOptions
from cotile._ort.arguments import CPU, FOLDER, load_options
from cotile._ort.options import SessionOptions
from cotile._transport.connection import Connection
from cotile._transport.waiting import FOREVER, finish
from cotile._warnings import warn
from cotile_proto import options
from cotile_proto.errors import InvalidArgument, NotFound
from cotile_proto.model_source import ModelSource
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Device

_OPENVINO = "OpenVINOExecutionProvider"
#: A process's sessions share a connection, and so are one client to the scheduler.
_connections: "weakref.WeakValueDictionary[ConnectOptions, Connection]" = weakref.WeakValueDictionary()


def _client(target: ConnectOptions) -> Client:
    if not (connection := _connections.get(target)):
        connection = _connections.setdefault(target, open_client(target)._connection)
    finish(connection.link(FOREVER))  # A new session says at once that there is no daemon.
    return Client(connection, target.priority)


def client_for(target: ConnectOptions, wanted: Mapping[str, dict[str, Any]]) -> Client:
    """A client on the named device, or else on the first of the providers that the daemon has, or else on the CPU.

    It takes the options that choose a device out of `wanted`.
    """
    ids = {name: given.pop("device_id") for name, given in wanted.items() if "device_id" in given}
    kind = wanted.get(_OPENVINO, {}).pop("device_type", "")
    if target.device:
        return _client(target)
    indices = {}
    if target.tile is None:
        indices = {name: options.integer("device_id", id_, most=2**31) for name, id_ in ids.items()}
    providers = tuple(dict.fromkeys([*wanted, CPU])) if wanted else ()
    client = _client(dataclasses.replace(target, providers=providers, tile=next(iter(indices.values()), target.tile)))
    device = client._worker().device
    if kind and device.provider == _OPENVINO:
        return _client(dataclasses.replace(target, device=f"ort:openvino.{kind}"))
    asked, index = indices.get(device.provider), device.name.rpartition(".")[2]
    if device.provider != CPU and asked not in (None, int(index) if index.isdecimal() else 0):
        raise NotFound(f"the daemon has no {device.provider} with device_id {asked}; see `cotile devices`")
    return client


def name_in(path: object) -> str:
    """The NAME of "cotile://NAME", and otherwise nothing. A `pathlib.Path` makes one slash of the two."""
    found = re.fullmatch("cotile://?(.+)", path) if isinstance(path, str) else None
    return found[1] if found else ""


def named(
    target: ConnectOptions, name: str, wanted: Mapping[str, dict[str, Any]], keywords: Mapping[str, Any]
) -> tuple[Model, Device]:
    """Opens a named model, and warns of the session's options. Its own connection can go to the model's device."""
    client = open_client(target)
    try:
        model, device = client.model(name), client._worker().device
    except BaseException:
        client.close()
        raise
    usual = load_options(SessionOptions(), None) | {"seed": keywords["seed"]}
    stray = [key for key, value in keywords.items() if value and value != usual.get(key)]
    if stray := sorted(stray + ["provider_options"] * bool(wanted.get(device.provider))):
        warn(
            f"{name!r} keeps the options that it was named with, so these are passed over: {listed(stray)}", UserWarning
        )
    if next(iter(wanted), device.provider) != device.provider and not target.device:
        warn(f"{name!r} is on {device.name}, so this session runs there", UserWarning)
    return model, device


def source_of(path: str | None, data: bytes | None, given: SessionOptions) -> ModelSource:
    """A model's files. Its external data is where onnxruntime looks: for bytes, by default, the working directory."""
    folder = given._config.get(FOLDER, "")
    if path is None:
        return ModelSource(data or b"", folder=Path(folder))
    source = ModelSource(path)
    if folder and source.path:
        return ModelSource(source.path.read_bytes(), source.source.label, Path(folder))
    return source


def load(
    client: Client, source: ModelSource, given: SessionOptions, common_buckets: dict[str, list[int]], **keywords: Any
) -> Model:
    attempt: Callable[..., Model] = partial(client.load, source, **keywords)
    common_buckets = {} if keywords.get("buckets") else common_buckets
    try:
        return attempt(buckets=common_buckets) if common_buckets else attempt()
    except InvalidArgument:
        if not (given._dims or common_buckets):
            raise
    # One SessionOptions often serves several models, and onnxruntime passes over a name that a model lacks.
    with attempt(dims={}) as unfixed:
        names = {size for port in unfixed.inputs for size in port.shape}
        dims = {
            name: size for name, size in keywords.get("dims", {}).items() if name in names or name not in given._dims
        }
        buckets = {name: sizes for name, sizes in common_buckets.items() if name in names and name not in dims}
        return attempt(dims=dims, buckets=buckets or keywords.get("buckets"))
