"""A replacement for onnxruntime's InferenceSession."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from cotile._api.client import Client
from cotile._api.metadata import ModelMetadata, NodeArg
from cotile._api.model import Model
from cotile._discovery.exec_settings import clear_mark
from cotile._discovery.options import KEYWORDS, resolve
from cotile._ort import arguments, opening, options, values
from cotile._ort.arguments import CPU
from cotile._ort.binding import IOBinding
from cotile._ort.errors import translated
from cotile._ort.fallback import NOT_THE_DAEMONS, native, or_in_process, original, safety_policy
from cotile._ort.profile import Profile
from cotile._transport.connection import ProcessLock
from cotile._transport.waiting import FOREVER, StoppableWaiter, Waiter, finish
from cotile._warnings import warn
from cotile_proto.errors import Error, InvalidArgument, NotFound, PolicyError, StorageError, Unsupported
from cotile_proto.model_source import PathOrBytes
from cotile_proto.options import COMPILE_OPTIONS
from cotile_proto.text import listed, parse_bool
from cotile_proto.v1.model_pb2 import Device

if TYPE_CHECKING:
    from concurrent.futures import Executor

Providers = Sequence[str | tuple[str, dict[Any, Any]]]

_ONNXRUNTIMES_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_LOADS_KEYWORDS = {*inspect.signature(Client.load).parameters, *COMPILE_OPTIONS} - {"self", "options"}
_falling_back = ProcessLock()


def _in_process_only(name: str) -> Callable[..., Any]:
    """A method of onnxruntime's that reaches into an engine in the caller's own process."""

    def refuse(*_: object, **__: object) -> None:
        raise Unsupported(f"InferenceSession.{name} needs an engine in this process")

    refuse.__name__ = name
    return or_in_process(refuse)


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

    "cotile://NAME" in place of a path opens a named model, and follows its replacements.

    With `fallback`, what the daemon cannot serve runs in this process, with a warning. A session that the daemon
    serves is safe from many threads, across a fork, and in a pickle.
    """

    #: onnxruntime's own session, once this one has fallen back.
    _in_process: Any = None
    # These names are mangled because subclasses keep their own `_model` and `_options`.
    __fallback = False
    __policy = __name = ""
    #: What the handle knew of the model when the attributes about it were last set.
    __described: object = None
    __profile: Profile | None = None
    __string_inputs: Sequence[str] = ()

    def __init__(
        self,
        path_or_bytes: PathOrBytes,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        fallback: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = None if isinstance(path_or_bytes, str | os.PathLike) else bytes(path_or_bytes)
        self._sess_options = self.__snapshot = sess_options
        self.__providers = providers, provider_options
        self.__keywords = {name: kwargs.pop(name) for name in _ONNXRUNTIMES_KEYWORDS if name in kwargs}
        self.__name = opening.name_in(self._model_path)
        if not (self.__name or self._is_for_the_daemon()):
            self.__open_in_process()
            return
        try:
            self.__target = resolve({name: kwargs.pop(name, None) for name in KEYWORDS})
            self.__fallback = parse_bool("fallback", fallback) and not self.__name  # It has no file to run.
            self.__configure(sess_options, kwargs)
            self.__load()
        except Error as error:
            self.__snapshot = sess_options
            self._fall_back(error, not isinstance(error, PolicyError))

    def _is_for_the_daemon(self) -> bool:
        return True

    def _common_buckets(self) -> dict[str, list[int]]:
        """The buckets that are meant for every model that has their dimensions."""
        return {}

    def __configure(self, sess_options: Any, keywords: dict[str, Any]) -> None:
        self.__snapshot = arguments.snapshot(sess_options, exact=self.__fallback)
        self._sess_options = sess_options or self.__snapshot
        own = arguments.load_options(self.__snapshot, self.__keywords.get("disabled_optimizers"))
        self.__options = own | {"seed": options.seed}
        if stray := keywords.keys() - _LOADS_KEYWORDS:
            warn(f"InferenceSession has no keyword {listed(sorted(stray))}, which is passed over", UserWarning)
        for name in keywords.keys() - stray:
            both = isinstance(value := keywords[name], Mapping) and name in own
            self.__options[name] = {**own[name], **value} if both else value

    def __load(self) -> None:
        wanted = arguments.providers_of(*self.__providers)
        if self.__name:
            self.__adopt(*opening.named(self.__target, self.__name, wanted, self.__options), {})
            return
        client = opening.client_for(self.__target, wanted)
        device, policy = client._worker().device, client._link().welcome.policy
        self.__policy = "a safety policy" if policy.lts or policy.sync_each_submission else ""
        first = device.provider if self.__target.device else next(iter(wanted), device.provider)
        if first != device.provider and self.__fallback and not self.__policy and _has_in_process(first):
            raise NotFound(f"the daemon has no {first}")
        chosen = arguments.entries_for(device.provider, self.__snapshot) | wanted.get(device.provider, {})
        source = opening.source_of(self._model_path, self._model_bytes, self.__snapshot)
        model = opening.load(
            client, source, self.__snapshot, self._common_buckets(), **self.__options, provider_options=chosen
        )
        from_model = self.__keywords.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1")
        if int(from_model) == 1 and "ort_config" in model.metadata.custom_metadata_map:
            raise Unsupported("read_config_from_model is not honoured; pass those options in sess_options")
        if first != device.provider:
            warn(f"the daemon has no {first}, so this session runs on {device.name}", UserWarning)
        self.__adopt(model, device, chosen)

    def __adopt(self, model: Model, device: Device, chosen: Mapping[str, Any]) -> None:
        self.__start_profile(model, wanted=bool(self.__snapshot.enable_profiling))
        self.__model = model
        self._providers = list(dict.fromkeys([device.provider, CPU])) if device.provider else [device.name]
        self._provider_options: dict[str, dict[str, str]] = {name: {} for name in self._providers}
        self._provider_options[self._providers[0]] = {key: str(value) for key, value in chosen.items()}
        if device.provider not in ("", CPU) and (index := device.name.rpartition(".")[2]).isdecimal():
            self._provider_options[device.provider]["device_id"] = index
        self.__describe()

    def __describe(self) -> None:
        model, described = self.__model, self.__model._handle.info
        self._inputs_meta, self._outputs_meta = model.inputs, model.outputs
        self._overridable_initializers, self._model_meta = model.initializers, model.metadata
        self.__string_inputs = [port.name for port in model.inputs if port.type == "tensor(string)"]
        self.__described = described

    def __follow(self) -> None:
        """Catches up with a named model's replacements. That takes a round trip to the daemon."""
        if self.__name:
            finish(self.__model._handle.catch_up(FOREVER))
            if self.__model._handle.info is not self.__described:
                self.__describe()

    def __every_output(self, results: dict[str, Any]) -> list[Any]:
        """The results in the model's order. A named one may have been replaced before the run, and again after it."""
        if list(results) != (names := [port.name for port in self._outputs_meta]):
            self.__follow()
            names = [port.name for port in self._outputs_meta]
        return [results[name] for name in (names if results.keys() == set(names) else results)]

    def __start_profile(self, model: Model, *, wanted: bool) -> None:
        try:
            self.__profile = Profile(self, model._handle, self.__snapshot.profile_file_prefix) if wanted else None
        except (Unsupported, StorageError) as error:
            if self.__fallback and not self.__policy:
                raise
            warn(f"SessionOptions.enable_profiling is ignored: {error}", UserWarning)

    def _fall_back(self, error: Error, may: bool) -> None:
        """Moves the session into this process, or raises the error."""
        if not (may and self.__fallback):
            raise translated(error) from None
        with _falling_back.get():
            if self._in_process is None:
                if rule := self._forbidden_by():
                    raise translated(type(error)(f"{error} ({rule} forbids running it in-process)")) from None
                try:
                    used = self.__open_in_process().get_providers()[0]
                except ImportError:
                    raise translated(error) from None
                self.__report_fall_back(used, error)

    def _forbidden_by(self) -> str:
        return safety_policy(self.__target) or self.__policy

    def __report_fall_back(self, used: str, error: Error) -> None:
        label = "a model" if self._model_path is None else repr(os.path.basename(self._model_path))
        asked = self.__target.device or next(iter(self.__providers[0] or ()), used)
        asked = asked[0] if isinstance(asked, tuple) else asked
        instead = "" if asked in (used, "cpu", "ort:cpu") else f" and not on {asked}"
        warn(f"{label} runs in-process, on {'the CPU' if used == CPU else used}{instead}: {error}", UserWarning)
        clear_mark()

    def __open_in_process(self) -> Any:
        model = self._model_bytes if self._model_path is None else self._model_path
        session = original("InferenceSession")(model, native(self.__snapshot), *self.__providers, **self.__keywords)
        self._in_process = session
        for name in vars(session):
            vars(self).pop(name, None)
        return session

    def __getattr__(self, name: str) -> Any:
        """Gives the attributes of onnxruntime's own session, once there is one."""
        if self._in_process is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._in_process, name)

    @or_in_process
    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        """Loads the model on the first of the providers that the daemon has, unless a device was named."""
        self.__providers = providers, provider_options
        self.__load()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self._in_process is None:  # What `or_in_process` does, without the cost of its call.
            try:
                feed = self.__adapted(input_feed) if self.__name or self.__string_inputs else input_feed
                waiter = FOREVER if run_options is None else _stopped_by(run_options)
                results = finish(self.__model._run(feed, output_names, (), waiter))
                if output_names:
                    return [results[name] for name in output_names]
                if self.__name or len(results) != len(self._outputs_meta):
                    return self.__every_output(results)
                return list(results.values())
            except Error as error:
                self._fall_back(error, not isinstance(error, NOT_THE_DAEMONS))
        return self._in_process.run(output_names, input_feed, native(run_options))  # type: ignore[no-any-return]

    def __adapted(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """The feed, with its strings as onnxruntime reads them. A replacement of a named model may take others."""
        if self.__name and self.__model._handle.info is not self.__described:
            self.__follow()
        for name in self.__string_inputs:
            if name in feed:
                feed = {**feed, name: values.as_onnxruntime_reads(name, feed[name])}
        return feed

    @or_in_process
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
        self.__follow()
        self.__model._handle.info.contract.check_names(list(feed), output_names or ())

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

    @or_in_process
    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        self.__follow()
        values.check_numeric(self._output_types(output_names or (port.name for port in self._outputs_meta)))
        feed = {name: values.array_of(value) for name, value in input_dict_ort_values.items()}
        return list(map(values.ort_value, InferenceSession.run(self, output_names, feed, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    @or_in_process
    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InvalidArgument("the binding is not from this session's io_binding()")
        if not iobinding._outputs:
            raise InvalidArgument("no output is bound; call bind_output")
        unused = (port.name for port in self.__model._handle.loaded.record.signature.inputs if port.unused)
        feed = dict.fromkeys(unused) | {name: bound.array for name, bound in iobinding._inputs.items()}
        iobinding._fill(InferenceSession.run(self, list(iobinding._outputs), feed, run_options))

    def _output_types(self, names: Iterable[str]) -> dict[str, str]:
        wanted = set(names)
        return {port.name: port.type for port in self._outputs_meta if port.name in wanted}

    def _check_bindable(self, output: str) -> None:
        """Falls back before the run, if it may, where `get_outputs` could not give what the run made."""
        if self.__fallback and (port := self.__model._handle.info.contract.outputs.get(output)):
            values.check_numeric({output: port.type})

    def _in_process_binding(self) -> Any:
        return original("IOBinding")(self._in_process)

    @or_in_process
    def get_inputs(self) -> list[NodeArg]:
        self.__follow()
        return self._inputs_meta

    @or_in_process
    def get_outputs(self) -> list[NodeArg]:
        self.__follow()
        return self._outputs_meta

    @or_in_process
    def get_overridable_initializers(self) -> list[NodeArg]:
        self.__follow()
        return self.__model.initializers

    @or_in_process
    def get_modelmeta(self) -> ModelMetadata:
        self.__follow()
        return self.__model.metadata

    def get_providers(self) -> list[str]:
        """The device's provider, then the CPU's, as in onnxruntime; or the name of a device that has none."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def get_session_options(self) -> Any:
        return self._sess_options

    @or_in_process
    def disable_fallback(self) -> None:
        """Has no effect: a failed run never moves to another provider. It does not undo `fallback=True` either."""

    @or_in_process
    def enable_fallback(self) -> None:
        """Has no effect either."""

    @or_in_process
    def release_captured_graph(self, *_: object, **__: object) -> None:
        """Has no effect, since no graph is captured."""

    @or_in_process
    def set_ep_dynamic_options(self, *_: object, **__: object) -> None:
        warn("set_ep_dynamic_options is passed over, since the daemon's device is shared", UserWarning)

    @or_in_process
    def end_profiling(self) -> str:
        """Writes onnxruntime's profile of this session's runs, and returns the file's name; "" if there is none."""
        return self.__profile.end() if self.__profile else ""

    @or_in_process
    def get_profiling_start_time_ns(self) -> int:
        return self.__profile.start_ns() if self.__profile else 0

    create_ortvalue_from_shape_and_type = _in_process_only("create_ortvalue_from_shape_and_type")
    get_input_epdevices = _in_process_only("get_input_epdevices")
    get_input_memory_infos = _in_process_only("get_input_memory_infos")
    get_output_memory_infos = _in_process_only("get_output_memory_infos")
    get_provider_graph_assignment_info = _in_process_only("get_provider_graph_assignment_info")
    get_tuning_results = _in_process_only("get_tuning_results")
    run_with_ortvaluevector = _in_process_only("run_with_ortvaluevector")
    set_tuning_results = _in_process_only("set_tuning_results")

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_sess_options": self.__snapshot}  # onnxruntime's own cannot be pickled.
        state.pop("_InferenceSession__described", None)
        profile = state.pop("_InferenceSession__profile", None)
        return state | {"profiled": True} if profile and profile.is_running else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__keywords = {}  # A version 1 pickle has none.
        vars(self).update(state)
        if vars(self).pop("profiled", False):
            self.__start_profile(self.__model, wanted=True)


def _has_in_process(provider: str) -> bool:
    try:
        return provider in original("get_available_providers")()
    except ImportError:
        return False
