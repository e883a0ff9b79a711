"""What onnxruntime's constructor arguments mean to the daemon."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cotile_proto.errors import InvalidArgument, Unsupported

_LEVELS = {0: "disable", 1: "basic", 2: "extended", 3: "layout", 99: None}

#: Session configuration that can change a result. The daemon honours each, or refuses it. SessionOptions
#: cannot list its entries, so they are asked for by name.
_TELLING = (
    *("ep.context_enable", "mlas.disable_kleidiai", "mlas.enable_gemm_fastmath_arm64_bfloat16"),
    *("mlas.qnbit.force_fp32", "mlas.use_lut_gemm", "optimization.constant_folding_max_output_size_in_bytes"),
    *("optimization.enable_cast_chain_elimination", "optimization.enable_gelu_approximation"),
    *("optimization.minimal_build_optimizations", "session.allow_released_opsets_only"),
    *("session.disable_aot_function_inlining", "session.disable_cpu_ep_fallback"),
    *(
        "session.disable_double_qdq_remover",
        "session.disable_prepacking",
        "session.disable_qdq_constant_folding",
    ),
    *(
        "session.disable_quant_qdq",
        "session.enable_dq_matmulnbits_fusion",
        "session.enable_quant_qdq_cleanup",
    ),
    *("session.fail_on_suboptimal_compiled_model", "session.graph_optimizations_loop_level"),
    *("session.kernel_dispatch_policy", "session.model_external_initializers_file_folder_path"),
    *(
        "session.qdq_matmulnbits_accuracy_level",
        "session.qdq_matmulnbits_block_size",
        "session.qdqisint8allowed",
    ),
    *("session.set_denormal_as_zero", "session.strict_shape_type_inference", "session.x64quantprecision"),
)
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
            chosen.setdefault(name, {str(key): value for key, value in given.items() if key not in _TUNING})
    return chosen


def _entry(session_options: Any, key: str) -> str | None:
    with suppress(RuntimeError):
        value: str = session_options.get_session_config_entry(key)
        return value
    return None


def load_options(session_options: Any) -> dict[str, Any]:
    """Options for `Client.load`. Threads, arenas and logging are the daemon's, and are left out."""
    if session_options is None:
        return {}
    if not hasattr(session_options, "get_session_config_entry"):
        raise InvalidArgument(f"sess_options is a {type(session_options).__name__}, expected SessionOptions")
    if session_options.has_providers():
        raise Unsupported("providers that were added to SessionOptions cannot be seen; pass providers= or device=")
    for name in ("optimized_model_filepath", "enable_profiling"):
        if getattr(session_options, name):
            warnings.warn(f"cotile: SessionOptions.{name} is ignored; no such file is written", stacklevel=3)
    config = {key: value for key in _TELLING if (value := _entry(session_options, key)) is not None}
    for key in ("ep.context_enable", "session.set_denormal_as_zero", "mlas.qnbit.force_fp32"):
        if config.get(key) == "0":  # As by default.
            del config[key]
    if session_options.use_deterministic_compute:
        config["session.use_deterministic_compute"] = "1"
    disabled = (_entry(session_options, "optimization.disable_specified_optimizers") or "").replace(";", ",")
    level = _LEVELS[int(session_options.graph_optimization_level)]
    return {"optimization": level, "session_config": config, "disabled_optimizers": disabled}
