"""What onnxruntime's constructor arguments mean to the daemon."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cotile._ort.options import RunOptions, SessionOptions, calls_on
from cotile._warnings import warn
from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.text import listed

CPU = "CPUExecutionProvider"
#: The entry that says where a model's external data is.
FOLDER = "session.model_external_initializers_file_folder_path"
#: How onnxruntime's own entries begin. It passes over any other key, and over those of a provider that is not in use.
_OWN_KEYS = ("session.", "optimization.", "mlas.", "ep.context_", "ep.share_", "ep.stop_", "ep.enable_")
_LEVELS = {0: "disable", 1: "basic", 2: "extended", 3: "layout", 99: None}

#: How the session configuration begins that changes no result. The daemon honours any other entry, or refuses it.
_HARMLESS = (
    FOLDER,
    "session.debug_layout_transformation",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.load_model_format",
    "session.optimized_model_",
    "session.record_ep_graph_assignment_info",
    "session.save_",
    "session.set_denormal_as_zero=0",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.use_memory_mapped_ort_model",
    "session.use_ort_model_bytes_",
    "ep.context_enable=0",
    "mlas.qnbit.force_fp32=0",
    "optimization.disable_specified_optimizers",
)
#: Entries that can change a result. An object that was not watched cannot list its own, and is asked for these.
_TELLING = """
    ep.context_enable mlas.disable_kleidiai mlas.enable_gemm_fastmath_arm64_bfloat16 mlas.qnbit.force_fp32
    mlas.use_lut_gemm optimization.disable_specified_optimizers optimization.enable_cast_chain_elimination
    optimization.enable_gelu_approximation session.disable_cpu_ep_fallback session.disable_double_qdq_remover
    session.disable_prepacking session.disable_qdq_constant_folding session.disable_quant_qdq
    session.enable_dq_matmulnbits_fusion session.enable_quant_qdq_cleanup session.graph_optimizations_loop_level
    session.model_external_initializers_file_folder_path session.qdq_matmulnbits_accuracy_level
    session.qdq_matmulnbits_block_size session.qdqisint8allowed session.set_denormal_as_zero session.x64quantprecision
""".split()  # noqa: SIM905
_IN_THE_MODEL = "put the weights in the model, or in its external data files"
_WAYS_OUT = {
    "add_external_initializers": _IN_THE_MODEL,
    "add_external_initializers_from_files_in_memory": _IN_THE_MODEL,
    "add_free_dimension_override_by_denotation": "use add_free_dimension_override_by_name",
    "add_initializer": _IN_THE_MODEL + "; the daemon shares them among sessions by itself",
    "register_custom_ops_library": "the daemon loads no library that a client names; run this model in-process",
    "set_ep_context_data_read_func": "keep the context binary beside the model, or embed it",
}
#: Provider options that tune memory, threads and streams, which the daemon owns.
_TUNING = frozenset(
    {
        "arena_extend_strategy",
        "do_copy_in_default_stream",
        "enable_cpu_mem_arena",
        "gpu_mem_limit",
        "num_of_threads",
        "num_streams",
        "use_arena",
    }
)
#: Those of them that a provider still gets, because they govern its device's memory.
_KEPT = {"CUDAExecutionProvider": {"arena_extend_strategy", "gpu_mem_limit"}}


def providers_of(
    providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None
) -> dict[str, dict[str, Any]]:
    """Each provider's options, in order of preference."""
    providers = [providers] if isinstance(providers, str) else list(providers or ())
    if options is not None and providers and len(options) != len(providers):
        raise InvalidArgument("`providers` and `provider_options` must be of one length")
    chosen: dict[str, dict[str, Any]] = {}
    for index, provider in enumerate(providers):
        name, given = (
            provider
            if isinstance(provider, tuple) and len(provider) == 2
            else (provider, options[index] if options else {})
        )
        if not isinstance(name, str) or not isinstance(given, Mapping):
            raise InvalidArgument("`providers` holds names, or pairs of a name and its options")
        # Every build lists Azure's provider, which takes no ordinary node.
        if name != "AzureExecutionProvider":
            dropped = _TUNING.difference(_KEPT.get(name, ()))
            chosen.setdefault(name, {str(key): value for key, value in given.items() if key not in dropped})
    if ignored := chosen.get(CPU, {}).keys() - {"device_id"}:
        warn(f"the CPU provider has no option {listed(sorted(ignored))}, which is passed over", UserWarning)
        chosen[CPU] = {key: value for key, value in chosen[CPU].items() if key not in ignored}
    return chosen


def snapshot(given: Any, *, exact: bool) -> SessionOptions:
    """All that cotile's or onnxruntime's SessionOptions says.

    What would change a result and cannot be honoured is an error. With `exact`, so is a file that cannot be written.
    """
    if given is None:
        return SessionOptions()
    if not hasattr(given, "get_session_config_entry"):
        raise InvalidArgument(f"sess_options is a {type(given).__name__}, expected SessionOptions")
    if getattr(given, "has_providers", bool)():
        raise Unsupported("providers that were added to SessionOptions are not honoured; pass providers= or device=")
    names = [field.name for field in dataclasses.fields(SessionOptions) if field.init]
    values = {name: getattr(given, name) for name in names if hasattr(given, name)}
    copy = SessionOptions(**{name: getattr(value, "value", value) for name, value in values.items()})
    if copy.optimized_model_filepath:
        name = "SessionOptions.optimized_model_filepath"
        if exact:
            raise Unsupported(f"{name} asks for a file that only an engine in this process writes")
        warn(f"{name} is ignored; no such file is written", UserWarning)
    if isinstance(given, SessionOptions):
        copy._config, copy._dims = dict(given._config), dict(given._dims)
        return copy
    calls = calls_on(given)
    if not calls or calls[0][0] != "__init__":
        warn(
            "these SessionOptions are older than `import cotile`, so initializers, dimension overrides and "
            "custom operators that were added to them cannot be seen, and are ignored; make them after the import",
            UserWarning,
        )
        for key in _TELLING:
            with suppress(RuntimeError):
                copy._config[key] = given.get_session_config_entry(key)
    for name, arguments in calls:
        if name in _WAYS_OUT:
            raise Unsupported(f"SessionOptions.{name} is not honoured; {_WAYS_OUT[name]}")
        if name != "__init__":
            getattr(copy, name)(*arguments)
    return copy


def entries_for(provider: str, given: SessionOptions) -> dict[str, str]:
    """The provider's options that were given as session configuration."""
    prefix = f"ep.{provider.lower()}."
    return {key.removeprefix(prefix): value for key, value in given._config.items() if key.startswith(prefix)}


def load_options(given: SessionOptions, disabled_optimizers: Any) -> dict[str, Any]:
    """Options for `Client.load`. Threads, arenas and logging are the daemon's, and are left out."""
    own = {key: value for key, value in given._config.items() if key.startswith(_OWN_KEYS)}
    config = {key: value for key, value in own.items() if not f"{key}={value}".startswith(_HARMLESS)}
    if given.use_deterministic_compute:
        config["session.use_deterministic_compute"] = "1"
    disabled = [disabled_optimizers] if isinstance(disabled_optimizers, str) else list(disabled_optimizers or ())
    disabled.append(given._config.get("optimization.disable_specified_optimizers", ""))
    if given.graph_optimization_level not in _LEVELS:
        raise InvalidArgument(f"{given.graph_optimization_level!r} is not a GraphOptimizationLevel")
    return {
        "optimization": _LEVELS[given.graph_optimization_level],
        "session_config": config,
        "dims": given._dims,
        "disabled_optimizers": ",".join(disabled).replace(";", ","),
    }


def check_run_options(given: Any) -> None:
    if not isinstance(given, RunOptions):
        if not hasattr(given, "terminate"):
            raise InvalidArgument(f"run_options is a {type(given).__name__}, expected RunOptions")
        if any(name == "add_active_adapter" for name, _ in calls_on(given)):
            raise Unsupported("RunOptions.add_active_adapter is not honoured; pass the adapter's weights as inputs")
