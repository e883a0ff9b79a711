"""Makes sessions. A compile job and a worker both come here, so what one proves the other can load."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Record, Signature
from cotiled.drivers.common.reference import model_format, ort, plain_message
from cotiled.drivers.ort import allowed, arena, denormals
from cotiled.drivers.ort.providers.base import CPU, Provider

LEVELS = {
    CompileOptions.DEFAULT: ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    CompileOptions.DISABLE: ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    CompileOptions.BASIC: ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    CompileOptions.EXTENDED: ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    CompileOptions.LAYOUT: ort.GraphOptimizationLevel.ORT_ENABLE_LAYOUT,
    CompileOptions.ALL: ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
#: Makes a session keep which provider has each node.
RECORD_PLACEMENT = ("session.record_ep_graph_assignment_info", "1")
_RELAYED = re.compile(r"Exception from \S+:\d+:\s*|\[ONNXRuntimeError\] : \d+ : \w+ : ")
_LOADABLE = (Record.OPTIMIZED_ONNX, Record.SOURCE_MODEL, Record.EP_CONTEXT)


@dataclass(frozen=True)
class Sessions:
    """Sessions on one device, with one client's options."""

    provider: Provider
    device: Device
    options: CompileOptions

    @property
    def on_cpu(self) -> bool:
        return self.provider.name == CPU

    def for_the_cpu(self) -> "Sessions":
        """Sessions that leave the provider out."""
        options = CompileOptions(optimization=self.options.optimization, session_config=self.options.session_config)
        return Sessions(Provider(), self.device, options)

    @property
    def packs(self) -> bool:
        return self.config().get("session.disable_prepacking") != "1"

    @property
    def flushes_denormals(self) -> bool:
        return self.config().get(denormals.OPTION) == "1"

    def config(self) -> dict[str, str]:
        """The client's session configuration, checked."""
        config = allowed.checked("session options", self.options.session_config, allowed.SESSION_CONFIG)
        strict = config.pop("session.disable_cpu_ep_fallback", "") == "1" or self.options.disable_cpu_fallback
        # Where the CPU is the device, nothing falls back to it.
        if strict and not self.on_cpu:
            config["session.disable_cpu_ep_fallback"] = "1"
        if odd := [name for name in self.options.disabled_optimizers if not name.isidentifier()]:
            raise InvalidArgument(f"disabled_optimizers: {listed(odd)} is not the name of an optimizer")
        return config

    def configure(self, path: Path | bytes, source: Signature | None = None, *, portable: bool = False) -> Any:
        """SessionOptions for one thread. A `portable` graph is never laid out for this CPU's vectors."""
        made = ort.SessionOptions()
        made.intra_op_num_threads = 1
        made.graph_optimization_level = LEVELS[self.options.optimization]
        # Unless asked, it logs nothing: failures go to the caller.
        made.log_severity_level = (self.options.log_level or CompileOptions.FATAL) - CompileOptions.VERBOSE
        made.log_verbosity_level = min(self.options.log_verbosity, 255)
        config = self.config()
        made.use_deterministic_compute = config.pop("session.use_deterministic_compute", "") == "1"
        config["session.load_model_format"] = model_format(path) if isinstance(path, Path) else "ONNX"
        if disabled := [*self.options.disabled_optimizers, *(["NchwcTransformer"] if portable else [])]:
            config["optimization.disable_specified_optimizers"] = ";".join(disabled)
        for key, value in config.items():
            made.add_session_config_entry(key, value)
        self.provider.attach(made, self.device, self.provider.options(self.device, self.options, source))
        return made

    def of_text(self, graph: str) -> Any:
        """Opens a small graph of the driver's own, which is written in ONNX's text form."""
        from onnx.parser import parse_model

        model = parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}').SerializeToString()
        return self.start(model, self.configure(model))

    def start(self, path: Path | bytes, session_options: Any) -> Any:
        with denormals.flushed() if self.flushes_denormals else nullcontext():
            session = ort.InferenceSession(
                path,
                session_options,
                providers=[CPU] if self.on_cpu else None,
                enable_fallback=False,
                read_config_from_model=False,
            )
        if self.provider.name not in session.get_providers():
            raise Unsupported(f"{self.provider.name} did not start; check the driver of {self.device.name}")
        return session

    def compile(self, path: Path, session_options: Any, result: Path, weights: str | None) -> None:
        """Ahead of time, with no session. Weights that stay outside a context go to the file `weights`."""
        ort.ModelCompiler(
            session_options,
            path,
            embed_compiled_data_into_model=self.options.embed,
            external_initializers_file_path=weights,
            graph_optimization_level=session_options.graph_optimization_level,
        ).compile_to_file(result)

    def load(
        self,
        path: Path,
        kind: "Record.Kind.ValueType",
        threads: int = 1,
        *,
        plans_memory: bool = True,
        profile: Path | None = None,
    ) -> Any:
        """Opens a result of this kind. With `plans_memory`, the session keeps a plan of memory for each set of shapes.

        `profile` is how the name of its profile's file begins, if it is to have one.
        """
        if kind not in _LOADABLE:
            raise Unsupported(f"{self.device.name} cannot load a result of kind {Record.Kind.Name(kind)}")
        made = self.configure(path)
        made.intra_op_num_threads, made.enable_mem_pattern = threads, plans_memory
        made.add_session_config_entry("session.force_spinning_stop", "1")
        made.add_session_config_entry(*arena.SHARED)
        if profile:
            made.enable_profiling, made.profile_file_prefix = True, str(profile)
        if self.provider.loads_only_in_worker or profile:
            made.add_session_config_entry(*RECORD_PLACEMENT)
        if kind == Record.OPTIMIZED_ONNX:
            made.graph_optimization_level = LEVELS[CompileOptions.DISABLE]
        return self.start(path, made)

    def explain(self, error: Exception) -> str:
        message = _RELAYED.sub("", plain_message(error))
        return "; ".join(filter(None, (message, self.provider.advice(message))))
