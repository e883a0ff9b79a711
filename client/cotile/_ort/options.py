"""onnxruntime's option classes: replacements for programs without it, and a record of what its own cannot show."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import wraps
from types import ModuleType
from typing import Any

from cotile._ort.import_hook import after_import

Call = tuple[str, tuple[Any, ...]]

#: The methods whose effect cannot be read back from a real object.
_WRITE_ONLY = {
    "SessionOptions": (
        "add_external_initializers",
        "add_external_initializers_from_files_in_memory",
        "add_free_dimension_override_by_denotation",
        "add_free_dimension_override_by_name",
        "add_initializer",
        "add_session_config_entry",
        "register_custom_ops_library",
        "set_ep_context_data_read_func",
    ),
    "RunOptions": ("add_active_adapter",),
}
_calls: "weakref.WeakKeyDictionary[Any, list[Call]]" = weakref.WeakKeyDictionary()
#: What `onnxruntime.set_seed` was last given.
seed: int | None = None


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False, slots=True)
class SessionOptions:
    """As onnxruntime's, less the methods that a session would refuse."""

    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_per_session_threads: bool = True
    _config: dict[str, str] = field(default_factory=dict, init=False)
    _dims: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry("SessionOptions", self._config, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def has_providers(self) -> bool:
        return False


@dataclass(eq=False, slots=True)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given this object."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry("RunOptions", self._config, key)


def _entry(owner: str, config: dict[str, str], key: str) -> str:
    if key not in config:
        raise RuntimeError(f"{owner} does not have configuration with key: {key}")
    return config[key]


def calls_on(options: object) -> list[Call]:
    """The write-only calls on a real object. They start with `__init__`, unless it is older than cotile's import."""
    return _calls.get(options, [])


def _noting(name: str, method: Callable[..., Any]) -> Any:
    @wraps(method)
    def noted(self: object, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        _calls.setdefault(self, []).append((name, arguments))
        return result

    return noted


def set_seed(value: int) -> None:
    """Seeds the random operators of the sessions that are made from now on."""
    global seed
    seed = operator.index(value)


def _watch(onnxruntime: ModuleType) -> None:
    """Wraps the write-only methods of onnxruntime's option classes, and `set_seed`, so that calls are recorded."""
    for owner, names in _WRITE_ONLY.items():
        kind = getattr(onnxruntime, owner, None)
        for name in ("__init__", *names):
            if isinstance(kind, type) and kind not in (SessionOptions, RunOptions) and name in vars(kind):
                setattr(kind, name, _noting(name, getattr(kind, name)))
    if (theirs := vars(onnxruntime).get("set_seed", set_seed)) is not set_seed:

        @wraps(theirs)
        def set_both(value: int) -> None:
            theirs(value)
            set_seed(value)

        vars(onnxruntime)["set_seed"] = set_both


after_import("onnxruntime", _watch)
