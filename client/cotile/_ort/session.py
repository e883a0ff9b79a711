"""A replacement for onnxruntime's InferenceSession."""

import dataclasses
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from cotile._api.client import Client, open_client
from cotile._api.metadata import ModelMetadata, NodeArg
from cotile._api.model import Model
from cotile._discovery.options import KEYWORDS, ConnectOptions, resolve
from cotile._ort import arguments
from cotile._ort.binding import IOBinding, array_of, ort_value
from cotile._ort.errors import translated
from cotile._transport.connection import Connection
from cotile._transport.waiting import FOREVER, StoppableWaiter, Waiter, finish
from cotile_proto import options
from cotile_proto.errors import Error, InvalidArgument, NotFound, Unsupported
from cotile_proto.model_source import PathOrBytes

if TYPE_CHECKING:
    from concurrent.futures import Executor

Providers = Sequence[str | tuple[str, dict[Any, Any]]]

CPU = "CPUExecutionProvider"
_OPENVINO = "OpenVINOExecutionProvider"
#: A process's sessions share a connection, and so are one client to the scheduler.
_connections: "weakref.WeakValueDictionary[ConnectOptions, Connection]" = weakref.WeakValueDictionary()


def _client(target: ConnectOptions) -> Client:
    if not (connection := _connections.get(target)):
        connection = _connections.setdefault(target, open_client(target)._connection)
    finish(connection.link(FOREVER))  # A new session says at once that there is no daemon.
    return Client(connection, target.priority)


def _in_process_only(name: str) -> Callable[..., None]:
    """A method of onnxruntime's that reaches into an engine in the caller's own process."""

    def refuse(*_: object, **__: object) -> None:
        raise translated(Unsupported(f"InferenceSession.{name} needs an engine in this process; use onnxruntime's own"))

    return refuse


def _stopped_by(run_options: Any) -> Waiter:
    arguments.check_run_options(run_options)
    waiter = StoppableWaiter(lambda: run_options.terminate)
    waiter.check()
    return waiter


@cache
def _background(_pid: int) -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(16, "cotile-run-async")


class InferenceSession:
    """Takes onnxruntime's arguments, and as further keywords those of `connect` and `Client.load`.

    It is safe from many threads, across a fork, and in a pickle.
    """

    def __init__(
        self,
        path_or_bytes: PathOrBytes,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = None if isinstance(path_or_bytes, str | os.PathLike) else bytes(path_or_bytes)
        kwargs.pop("enable_fallback", None)  # cotile never falls back.
        try:
            if int(kwargs.pop("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1")):
                raise Unsupported("read_config_from_model is not honoured; pass those options in sess_options")
            # These names are mangled because subclasses keep their own `_model` and `_options`.
            self.__target = resolve({name: kwargs.pop(name, None) for name in KEYWORDS})
            self.__snapshot = arguments.snapshot(sess_options)
            self.__options = arguments.load_options(self.__snapshot, kwargs.pop("disabled_optimizers", None))
        except Error as error:
            raise translated(error) from None
        for name, value in kwargs.items():
            both = isinstance(value, Mapping) and name in self.__options
            self.__options[name] = {**self.__options[name], **value} if both else value
        self._sess_options = sess_options or self.__snapshot
        InferenceSession.set_providers(self, providers, provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        """Loads the model on the first of the providers that the daemon has, unless a device was named."""
        try:
            self.__load(arguments.providers_of(providers, provider_options))
        except Error as error:
            raise translated(error) from None

    def __load(self, wanted: dict[str, dict[str, Any]]) -> None:
        target = self.__target
        ids = {name: given.pop("device_id") for name, given in wanted.items() if "device_id" in given}
        kind = wanted.get(_OPENVINO, {}).pop("device_type", "")
        indices = {}
        if not target.device:
            if target.tile is None:
                indices = {name: options.integer("device_id", id_, most=2**31) for name, id_ in ids.items()}
            target = dataclasses.replace(
                target, providers=tuple(wanted), tile=next(iter(indices.values()), target.tile)
            )
        client = _client(target)
        device = client._worker().device
        if kind and device.provider == _OPENVINO and not target.device:
            client = _client(dataclasses.replace(target, device=f"ort:openvino.{kind}", providers=()))
            device = client._worker().device
        if (first := next(iter(wanted), device.provider)) != device.provider and not target.device:
            warnings.warn(f"cotile: the daemon has no {first}, so this session runs on {device.name}", stacklevel=4)
        index = device.name.rpartition(".")[2]
        if (asked := indices.get(device.provider)) is not None and asked != (int(index) if index.isdecimal() else 0):
            raise NotFound(f"the daemon has no {device.provider} with device_id {asked}; see `cotile devices`")
        chosen = wanted.get(device.provider, {})
        self.__model = self.__load_on(client, chosen)
        self._providers = list(dict.fromkeys([device.provider, CPU])) if device.provider else [device.name]
        self._provider_options: dict[str, dict[str, str]] = {name: {} for name in self._providers}
        self._provider_options[self._providers[0]] = {key: str(value) for key, value in chosen.items()}
        self._inputs_meta, self._outputs_meta = self.__model.inputs, self.__model.outputs

    def __load_on(self, client: Client, provider_options: dict[str, Any]) -> Model:
        source = self._model_bytes if self._model_path is None else self._model_path
        load = partial(client.load, source or b"", **self.__options, provider_options=provider_options)
        try:
            return load()
        except InvalidArgument:
            if not self.__snapshot._dims:
                raise
        # One SessionOptions often serves several models, and onnxruntime passes over a name that a model lacks.
        with load(dims={}) as unfixed:
            lacking = self.__snapshot._dims.keys() - {size for port in unfixed.inputs for size in port.shape}
            return load(dims={name: size for name, size in self.__options["dims"].items() if name not in lacking})

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        try:
            waiter = FOREVER if run_options is None else _stopped_by(run_options)
            results = finish(self.__model._run(input_feed, output_names, (), waiter))
        except Error as error:
            raise translated(error) from None
        return list(map(results.__getitem__, output_names) if output_names else results.values())

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`; `error` is empty on success."""
        feed = dict(input_feed)
        try:
            self.__model._handle.info.contract.check_names(list(feed), output_names or ())
        except Error as error:
            raise translated(error) from None

        def work() -> None:
            try:
                results, failure = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as error:
                results, failure = [], str(error) or repr(error)
            try:
                callback(results, user_data, failure)
            except Exception as error:  # The pool would keep it to itself.
                sys.excepthook(type(error), error, error.__traceback__)

        _background(os.getpid()).submit(work)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        feed = {name: array_of(value) for name, value in input_dict_ort_values.items()}
        return list(map(ort_value, InferenceSession.run(self, output_names, feed, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise translated(InvalidArgument("the binding is not from this session's io_binding()"))
        if not iobinding._targets:
            raise translated(InvalidArgument("no output is bound; call bind_output"))
        iobinding._fill(InferenceSession.run(self, list(iobinding._targets), iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self.__model.initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self.__model.metadata

    def get_providers(self) -> list[str]:
        """The device's provider, then the CPU's, as in onnxruntime; or the name of a device that has none."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def get_session_options(self) -> Any:
        return self._sess_options

    def disable_fallback(self) -> None:
        """Has no effect on runs: a failed one never moves to another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Returns an empty name, since no profile is written."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    create_ortvalue_from_shape_and_type = _in_process_only("create_ortvalue_from_shape_and_type")
    get_input_epdevices = _in_process_only("get_input_epdevices")
    get_input_memory_infos = _in_process_only("get_input_memory_infos")
    get_output_memory_infos = _in_process_only("get_output_memory_infos")
    get_provider_graph_assignment_info = _in_process_only("get_provider_graph_assignment_info")
    get_tuning_results = _in_process_only("get_tuning_results")
    release_captured_graph = _in_process_only("release_captured_graph")
    run_with_ortvaluevector = _in_process_only("run_with_ortvaluevector")
    set_ep_dynamic_options = _in_process_only("set_ep_dynamic_options")
    set_tuning_results = _in_process_only("set_tuning_results")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sess_options": self.__snapshot}  # onnxruntime's own cannot be pickled.
