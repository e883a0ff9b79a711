"""A stand-in for onnxruntime's InferenceSession."""

import dataclasses
import inspect
import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from cotile import _session_options, _target
from cotile._client import Client, connect, open_client
from cotile._connection import Connection
from cotile._metadata import ModelMetadata, NodeArg
from cotile_proto.errors import Unsupported
from cotile_proto.origins import PathOrBytes

_CPU = "CPUExecutionProvider"
_CONNECT_KEYWORDS = tuple(inspect.signature(connect).parameters)
#: A process's sessions share a connection, and so are one client to the scheduler.
_connections: "weakref.WeakValueDictionary[_target.Target, Connection]" = weakref.WeakValueDictionary()


def _client(target: _target.Target) -> Client:
    if not (connection := _connections.get(target)):
        connection = _connections.setdefault(target, open_client(target)._connection)
    connection.link()  # A new session says at once that there is no daemon.
    return Client(connection)


class InferenceSession:
    """Takes onnxruntime's arguments, and as further keywords those of `connect` and `Client.load`.

    It is safe from many threads, across a fork, and in a pickle.
    """

    def __init__(
        self,
        path_or_bytes: PathOrBytes,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        wanted = _session_options.providers_of(providers, provider_options)
        kwargs.pop("enable_fallback", None)  # cotile never falls back.
        if int(kwargs.pop("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1")):
            raise Unsupported("read_config_from_model is not honoured; pass those options in sess_options")
        target = _target.resolve({name: kwargs.pop(name, None) for name in _CONNECT_KEYWORDS})
        options = _session_options.load_options(sess_options)
        client = _client(target if target.device else dataclasses.replace(target, providers=tuple(wanted)))
        device = client._tile().device
        first = next(iter(wanted), device.provider)
        if first != device.provider and not target.device:
            warnings.warn(f"cotile: the daemon has no {first}, so this session runs on {device.name}", stacklevel=2)
        self._providers = list(dict.fromkeys([device.provider, _CPU])) if device.provider else [device.name]
        self._provider_options = wanted.get(device.provider, {})
        options["provider_options"] = self._provider_options
        self._model = client.load(path_or_bytes, **(options | kwargs))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        results = self._model.run(input_feed, output_names)
        return [results[name] for name in output_names] if output_names else list(results.values())

    def get_inputs(self) -> list[NodeArg]:
        return self._model.inputs

    def get_outputs(self) -> list[NodeArg]:
        return self._model.outputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._model.initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.metadata

    def get_providers(self) -> list[str]:
        """The device's provider, then the CPU's, as in onnxruntime; or the name of a device that has none."""
        return list(self._providers)
