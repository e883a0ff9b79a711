"""Allow-lists for a client's options. No kind of value here can name a path."""

import re
from collections.abc import Callable, Mapping

from cotile_proto.errors import InvalidArgument
from cotile_proto.text import listed, parse_bool

#: Takes an option's name and value, and returns the value as onnxruntime spells it.
Kind = Callable[[str, str], str]


def flag(name: str, value: str) -> str:
    return "1" if parse_bool(name, value) else "0"


def number(name: str, value: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", value.strip()):
        raise InvalidArgument(f"{name}: {value!r} is not a whole number of 0 or more")
    return str(int(value))


def choice(*words: str) -> Kind:
    def parse(name: str, value: str) -> str:
        for word in words:
            if word.lower() == value.strip().lower():
                return word
        raise InvalidArgument(f"{name}: {value!r} is not one of {listed(words)}")

    return parse


def checked(what: str, given: Mapping[str, str], allowed: Mapping[str, Kind]) -> dict[str, str]:
    if unknown := sorted(set(given) - set(allowed)):
        raise InvalidArgument(
            f"{listed(unknown)} is not among the {what} that a client may set: {listed(sorted(allowed), 60)}"
        )
    return {name: allowed[name](name, value) for name, value in given.items()}


SESSION_CONFIG: dict[str, Kind] = {
    "mlas.disable_kleidiai": flag,
    "mlas.enable_gemm_fastmath_arm64_bfloat16": flag,
    "mlas.use_lut_gemm": flag,
    "optimization.constant_folding_max_output_size_in_bytes": number,
    "optimization.enable_cast_chain_elimination": flag,
    "optimization.enable_gelu_approximation": flag,
    "session.allow_released_opsets_only": flag,
    "session.disable_aot_function_inlining": flag,
    "session.disable_cpu_ep_fallback": flag,
    "session.disable_double_qdq_remover": flag,
    "session.disable_prepacking": flag,
    "session.disable_qdq_constant_folding": flag,
    "session.disable_quant_qdq": flag,
    "session.enable_dq_matmulnbits_fusion": flag,
    "session.enable_quant_qdq_cleanup": flag,
    "session.fail_on_suboptimal_compiled_model": flag,
    "session.graph_optimizations_loop_level": choice("0", "1", "2"),
    "session.qdq_matmulnbits_accuracy_level": choice("0", "1", "2", "3", "4"),
    "session.qdqisint8allowed": flag,
    "session.set_denormal_as_zero": flag,
    "session.strict_shape_type_inference": flag,
    "session.use_deterministic_compute": flag,
    "session.x64quantprecision": flag,
}
