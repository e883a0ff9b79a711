"""Command lists: what a client has recorded, and the commands that one submission makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from cotile_proto.errors import Error, InvalidArgument, LimitExceeded
from cotile_proto.text import listed
from cotile_proto.v1.tile_pb2 import Command, Launch, Run
from cotile_proto.v1.values_pb2 import Tensor
from cotiled.config.settings import Settings
from cotiled.drivers.base import Engine, Operation, Stream
from cotiled.drivers.memory import Bytes
from cotiled.tile.memory.handles import BufferTable, HandleTable
from cotiled.tile.ops.command import PreparedCommand, PreparedSeries
from cotiled.tile.ops.copying import PreparedCopy, PreparedFill
from cotiled.tile.ops.launch import PreparedLaunch
from cotiled.tile.ops.model import remember
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.ops.shape_plan import ModelHandle
from cotiled.tile.scheduling.chains import CHAIN_SECONDS
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.task import Task

MOST_COMMANDS = 16384
#: A command stays prepared for this many sets of its parameters' values, as when two buffers take turns.
_BINDINGS_KEPT = 4
#: What a command is charged beside its message, for each of those.
_PREPARED_BYTES = 2048
#: A series is made under the lock, so it has at most this many steps, and this many that must be prepared first.
_MOST_STEPS, _MOST_PREPARED = 1024, 64


class _Recorded(NamedTuple):
    message: bytes
    parameters: tuple[str, ...]


class StreamedRun(PreparedCommand):
    """A run that has succeeded by itself, and that a stream can do from now on."""

    def __init__(self, prepared: PreparedRun, engine: Engine) -> None:
        self._prepared, self._engine = prepared, engine
        self.cost, self.filled = prepared.plan.cost, list(prepared.into.values())

    @unlocked
    def operation(self, stream: Stream) -> Operation:
        return self._prepared.call(self._engine).unwrapped()


class CommandList:
    def __init__(self) -> None:
        self.commands: list[_Recorded] = []
        #: The handles and the parameters that they name.
        self.buffers: set[int] = set()
        self.models: set[int] = set()
        self.parameters: set[str] = set()
        self.has_runs = False
        #: By a command's place, and then by the digests of its parameters' values.
        self.prepared: dict[int, dict[tuple[bytes, ...], PreparedCommand]] = {}
        #: Its unfinished submissions.
        self.users: set[Task] = set()
        #: The memory that its client is charged for it.
        self.weight = 0

    @staticmethod
    def weigh(commands: Sequence[Command]) -> int:
        return sum((1 + _BINDINGS_KEPT) * command.ByteSize() + _BINDINGS_KEPT * _PREPARED_BYTES for command in commands)

    def extend(
        self, commands: Sequence[Command], buffers: BufferTable, models: HandleTable[ModelHandle], settings: Settings
    ) -> None:
        """Adds commands. Those with no parameter are checked now, and the others when they have their values."""
        if len(self.commands) + len(commands) > MOST_COMMANDS:
            raise LimitExceeded(f"a command list may have {MOST_COMMANDS} commands; use `repeat`, or several lists")
        names = [tuple(part.parameter for part in _operands(each) if part.HasField("parameter")) for each in commands]
        ready = {
            place: _prepare(place, command, buffers, models, settings)
            for place, (command, parameters) in enumerate(zip(commands, names, strict=True), len(self.commands))
            if not parameters
        }
        self.prepared.update({place: {(): each} for place, each in ready.items() if isinstance(each, PreparedCommand)})
        for command, parameters in zip(commands, names, strict=True):
            self.commands.append(_Recorded(command.SerializeToString(), parameters))
            self.parameters.update(parameters)
            self.buffers.update(filter(None, map(_buffer_of, _operands(command))))
            self.models.update(filter(None, (command.launch.program, command.run.model)))
            self.has_runs |= command.HasField("run")

    def forget_prepared(self) -> None:
        """Called when a model has changed or gone. The submissions under way keep what they have."""
        self.prepared = {}


class Cursor:
    """One submission's way through a list. It has what the list's handles stood for when it was submitted."""

    def __init__(
        self,
        recorded: CommandList,
        values: Mapping[str, Launch.Argument],
        repeat: int,
        buffers: BufferTable,
        models: HandleTable[ModelHandle],
        settings: Settings,
    ) -> None:
        if values.keys() != recorded.parameters:
            raise InvalidArgument(f"the list's parameters are {listed(recorded.parameters)}, not {listed(values)}")
        if repeat < 1:
            raise InvalidArgument("a command list is submitted with a `repeat` of at least 1")
        self._commands, self._count, self._prepared = recorded.commands, len(recorded.commands), recorded.prepared
        self._values = values
        self._keys = {
            name: blake2b(value.SerializeToString(), digest_size=16).digest() for name, value in values.items()
        }
        self.table = buffers.snapshot([*recorded.buffers, *filter(None, map(_buffer_of, values.values()))])
        self.buffers = self.table.distinct()
        self._models, self._settings = {handle: models[handle] for handle in recorded.models}, settings
        self._position, self._end = 0, self._count * repeat

    def at_end(self) -> bool:
        return self._position == self._end

    def rewind(self) -> None:
        self._position = 0

    def take(self, *, singly: bool) -> PreparedCommand | PreparedRun:
        """The next work: a chain's worth of commands that a stream takes, or one that it does not."""
        singly = singly or any(buffer.is_poisoned() for buffer in self.buffers)
        steps, seconds, prepared = list[PreparedCommand](), 0.0, 0
        for position in range(self._position, min(self._end, self._position + min(self._count, _MOST_STEPS))):
            bindings, key = self._bindings(place := position % self._count)
            step: PreparedCommand | PreparedRun | None = bindings.get(key)
            if step is None:
                step, prepared = self._prepare(place), prepared + 1
                if isinstance(step, PreparedCommand):
                    remember(bindings, key, step, _BINDINGS_KEPT)
            if isinstance(step, PreparedRun) or not step.streams:
                if not steps:
                    self._position += 1
                    return step
                break
            if steps and seconds + step.cost.seconds > CHAIN_SECONDS:
                break
            steps.append(step)
            seconds += step.cost.seconds
            if singly or prepared == _MOST_PREPARED:
                break
        times = 1
        if len(steps) == self._count and not singly:
            left = (self._end - self._position) // self._count
            times = max(1, min(int(CHAIN_SECONDS / (seconds or 1)), _MOST_STEPS // self._count, left))
        self._position += len(steps) * times
        return PreparedSeries(steps, times, self.buffers)

    def ran(self, prepared: PreparedRun) -> None:
        """Notes that the run which was taken last has succeeded."""
        if prepared.can_chain():
            bindings, key = self._bindings((self._position - 1) % self._count)
            engine = prepared.handle.model.engines[prepared.plan.variant]
            remember(bindings, key, StreamedRun(prepared, engine), _BINDINGS_KEPT)

    def _bindings(self, place: int) -> tuple[dict[tuple[bytes, ...], PreparedCommand], tuple[bytes, ...]]:
        names = self._commands[place].parameters
        return self._prepared.setdefault(place, {}), tuple(map(self._keys.__getitem__, names)) if names else ()

    def _prepare(self, place: int) -> PreparedCommand | PreparedRun:
        command = Command.FromString(self._commands[place].message)
        for operand in _operands(command):
            if operand.HasField("parameter"):
                value = self._values[operand.parameter]
                operand.CopyFrom(value.tensor if isinstance(operand, Tensor) else value)
        return _prepare(place, command, self.table, self._models, self._settings)


def _operands(command: Command) -> Iterator[Any]:
    """The arguments and the tensors that it has, each of which may be a parameter."""
    match command.WhichOneof("kind"):
        case "launch":
            yield from command.launch.arguments
        case "run":
            yield from (value.tensor for value in (*command.run.inputs, *command.run.into))
        case "copy":
            yield from (command.copy.target, command.copy.source)
        case "fill":
            yield from (command.fill.target, command.fill.element)


def _buffer_of(operand: Launch.Argument | Tensor) -> int:
    return operand.buffer.handle if isinstance(operand, Tensor) else operand.buffer or operand.tensor.buffer.handle


def _prepare(
    place: int,
    command: Command,
    buffers: BufferTable,
    models: HandleTable[ModelHandle] | dict[int, ModelHandle],
    settings: Settings,
) -> PreparedCommand | PreparedRun:
    try:
        match command.WhichOneof("kind"):
            case "launch" if command.launch.program:
                return PreparedLaunch(command.launch, models[command.launch.program], buffers)
            case "run" if command.run.model:
                _check_run(command.run)
                return PreparedRun(command.run, models[command.run.model], buffers, _no_memory, settings)
            case "copy":
                return PreparedCopy(command.copy, buffers)
            case "fill":
                return PreparedFill(command.fill, buffers)
        raise InvalidArgument("it is no launch of a program, run of a model, copy or fill")
    except Error as error:
        raise type(error)(f"command {place} of the list: {error}") from None


def _check_run(run: Run) -> None:
    if run.keep or not run.outputs or set(run.outputs) != {value.name for value in run.into}:
        raise InvalidArgument("a run in a list names its outputs, and has a buffer for each in `into`")
    if run.series:
        raise InvalidArgument("a run in a list names its inputs one by one, and has no series")


def _no_memory(arena: int) -> Bytes:
    raise InvalidArgument("a command's tensors are in buffers, or in the command itself")
