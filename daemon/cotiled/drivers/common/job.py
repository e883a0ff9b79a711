"""What a compile job hands to a driver's compiler."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cotile_proto.v1.model_pb2 import CompileOptions, Device, Signature
from cotiled.config.settings import Settings
from cotiled.drivers.common.model_file import ModelFile


class Unit(NamedTuple):
    """A model with its dimensions fixed as asked, and its signature then."""

    model: ModelFile
    signature: Signature


class Job(NamedTuple):
    target: Device
    options: CompileOptions
    #: Whether the result goes to the user, and not to a worker on this host.
    ship: bool
    #: An empty folder for the result.
    output: Path
    settings: Settings
    progress: Callable[[str], None]
