"""Every setting, once. Its name here is its TOML key; `load` derives the flag and the variable."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from typing import Any, Self

from cotile_proto import batch_jobs, paths

MiB, GiB = 1 << 20, 1 << 30


def _setting(default: Any, kind: str | tuple[str, ...], text: str, *, live: bool = True) -> Any:
    """Declares a setting. `kind` names a parser, or lists the choices. One that is not `live` needs a restart."""
    about = {"kind": kind, "help": text, "live": live}
    if isinstance(default, list | dict):
        return field(default_factory=type(default), metadata=about)
    return field(default=default, metadata=about)


@dataclass(frozen=True)
class Settings:
    # Paths
    socket: str = _setting("", "path", "The gRPC socket. The direct one is PATH.direct.", live=False)
    cache_dir: str = _setting("", "path", "The compile cache. Daemons may share it.", live=False)
    state_dir: str = _setting("", "path", "Stored models and names; cache_dir if unset.", live=False)

    # Safety policies
    lts: bool = _setting(False, "bool", "Apply the policies that LTS driver stacks need.", live=False)
    sync_each_submission: bool = _setting(False, "bool", "Complete each submission before the next.")
    drain_timeout: float = _setting(10.0, "period", "How long a free waits for the tile under lts.")

    # Devices
    only_device: str = _setting("", "text", "Serve this device alone, as the default.", live=False)
    cpu_tiles: int = _setting(1, "count", "Split the CPU into this many tiles.", live=False)
    level_zero_adapter: str = _setting("auto", ("auto", "v1", "v2"), "SYCL's Level Zero adapter.", live=False)
    spirv_generator: str = _setting(
        "auto", ("auto", "llvm", "translator"), "What makes SPIR-V; auto is translator under lts, else llvm."
    )
    provider_libraries: dict[str, str] = _setting(
        {}, "paths", "Plugin providers' libraries, as NAME=PATH, over those installed.", live=False
    )

    # Access
    socket_mode: int = _setting(0, "mode", "The sockets' mode; 0600, or 0660 with a group.", live=False)
    socket_group: str = _setting("", "group", "The group that owns the sockets.", live=False)
    administrators: list[str] = _setting([], "accounts", "Users and @groups who may manage the daemon.")
    native_code: list[str] = _setting([], "accounts", "Users and @groups who may send kernels and contexts.")
    listen: str = _setting("", "address", "Also serve gRPC on HOST:PORT.", live=False)
    http_listen: str = _setting("", "address", "Serve the Open Inference Protocol over HTTP on HOST:PORT.", live=False)
    tls_cert: str = _setting("", "path", "The PEM certificate chain for listen and http_listen.", live=False)
    tls_key: str = _setting("", "path", "The certificate's private key.", live=False)
    tls_client_ca: str = _setting("", "path", "Demand client certificates signed by this CA.", live=False)
    token_file: str = _setting("", "path", "Demand this file's token of TCP callers.")

    # Limits
    max_connections: int = _setting(1024, "count", "Clients at once.")
    max_user_connections: int = _setting(512, "count", "One user's clients at once.")
    max_memory: int = _setting(0, "size", "Device buffers on a tile; 0 is 3/4 of the device's memory.")
    max_run_memory: int = _setting(
        0, "size", "The intermediate tensors of the runs on ort:cpu; 0 is 3/4 of the host's memory.", live=False
    )
    max_user_memory: int = _setting(64 * GiB, "bytes", "One user's buffers and shared memory on a tile.")
    max_client_memory: int = _setting(32 * GiB, "bytes", "One client's buffers and shared memory.")
    max_user_queued: int = _setting(32768, "count", "One user's unfinished requests on a tile.")
    max_client_queued: int = _setting(256, "count", "One client's unfinished requests.", live=False)
    max_user_handles: int = _setting(32768, "count", "One user's buffers, queues, arenas and models.")
    max_client_handles: int = _setting(8192, "count", "One client's buffers, queues, arenas and models.")
    max_user_models: int = _setting(8192, "count", "One user's loaded models and programs.")
    max_user_model_size: int = _setting(128 * GiB, "bytes", "The files of those models, together.")
    max_message: int = _setting(256 * MiB, "bytes", "One protobuf message.", live=False)
    max_request: int = _setting(8 * GiB, "bytes", "The tensors of one request, or of its reply.", live=False)
    max_upload: int = _setting(64 * GiB, "bytes", "One uploaded file.")
    max_store: int = _setting(128 * GiB, "bytes", "The model store.")
    max_cache: int = _setting(64 * GiB, "bytes", "The compile cache.")
    max_pool: int = _setting(256 * MiB, "size", "Freed device memory that a tile keeps for reuse.")
    max_variants: int = _setting(32, "count", "Shapes of one model loaded on a static-shape device.")
    max_batch: int = _setting(64, "count", "Rows in a batch.")
    max_exclusive: float = _setting(
        0.0, "seconds", "How long a client's exclusive request keeps others out; 0 is by device."
    )
    batch_wait: float = _setting(0.0, "seconds", "How long a request may wait for a batch to fill.")
    compile_jobs: int = _setting(2, "count", "Compiles at once.", live=False)
    compile_timeout: float = _setting(3600.0, "period", "The time of one compile or load.")
    compile_memory: int = _setting(0, "size", "The memory of one compile; 0 is 3/4 of the host's.")

    # Supervision
    submission_timeout: float = _setting(300.0, "period", "A longer submission counts as a hang.")
    worker_timeout: float = _setting(30.0, "period", "A worker that is silent for longer has hung.")
    model_idle: float = _setting(300.0, "seconds", "How long a model that nobody holds stays loaded.")
    memory_pressure: int = _setting(90, "percent", "Unload such models when memory is this full, in percent.")
    stop_timeout: float = _setting(30.0, "period", "How long a stop waits for work in flight.")
    stop_notice: float = _setting(0.0, "seconds", "How long a stop goes on serving after it reports NOT_SERVING.")
    idle_exit: float = _setting(0.0, "seconds", "Exit after this long without clients; 0 is never.")

    # Visibility
    log_level: str = _setting("info", ("debug", "info", "warning", "error"), "The least level logged.")
    log_format: str = _setting("auto", ("auto", "console", "json"), "auto is console on a terminal.")
    slow_request: float = _setting(0.0, "seconds", "Log where the time of a longer request went; 0 is never.")
    metrics_listen: str = _setting("", "address", "Serve Prometheus metrics on HOST:PORT.", live=False)

    models: dict[str, dict[str, Any]] = _setting({}, "models", "Models to keep loaded, as NAME=PATH.")

    @property
    def batch_job(self) -> str:
        """The batch job whose own daemon this is, or ""."""
        job = paths.job_of_socket(self.socket)
        return job if job == batch_jobs.job_of(os.environ) else ""

    @property
    def names_dir(self) -> str:
        """Where the named models are kept. A job's go with its socket, unless it has been given a state_dir."""
        return f"{self.socket}.state" if self.batch_job and self.state_dir == self.cache_dir else self.state_dir

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


class LiveSettings:
    """The settings in force, which a reload or a change of policy replaces whole."""

    def __init__(self, now: Settings) -> None:
        self.now = now
