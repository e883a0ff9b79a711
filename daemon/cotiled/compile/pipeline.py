"""Compiles models: decides what kind of result an order needs, and completes its record."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cotile_proto
from cotile_proto.errors import CompileError, Error, InvalidArgument, InvalidModel, Unsupported
from cotile_proto.text import listed
from cotile_proto.v1.internal_pb2 import CompileModel, Staged
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Record, Signature
from cotiled.compile import package
from cotiled.compile.analysis import annotation
from cotiled.compile.onnx import signatures, sizes, validation
from cotiled.config.settings import Settings
from cotiled.drivers.common import folders
from cotiled.drivers.common.model_file import ModelFile
from cotiled.drivers.ort.compiler import contexts, entries
from cotiled.drivers.ort.providers import provider_of
from cotiled.drivers.ort.sessions import VERSION, Sessions

#: A model with its dimensions fixed as asked, and its signature then.
Unit = tuple[ModelFile, Signature]


def compile_model(command: CompileModel, settings: Settings, progress: Callable[[str], None]) -> Record:
    """Writes the result into `command.output`. After a failure, that folder and this process are spoilt."""
    if not command.sources or not command.targets:
        raise InvalidArgument("a compile needs a model and a target")
    if not command.ship and len(command.sources) + len(command.targets) > 2:
        raise InvalidArgument("a load takes one model and one device; use `cotile compile` for several")
    validation.check_values(command.options)
    output = Path(command.output)
    # Inside the output, so that it goes with it if this process is killed.
    job = _Job(command.options, command.ship, settings, progress, output / ".scratch")
    first = Path(command.sources[0].folder, command.sources[0].main)
    if (variants := package.read(first)) is not None:
        validation.check_compiled(command.options, ship=command.ship)
        record = job.from_package(variants, first.parent, command.targets[0], output)
    else:
        progress("reading the model")
        units = [job.read(source, str(index)) for index, source in enumerate(command.sources)]
        if len(command.targets) == 1:
            record = job.for_target(units, command.targets[0], output)
        else:
            record = job.for_targets(units, command.targets, output)
    folders.remove(job.scratch)
    record.options.CopyFrom(command.options)
    return record


@dataclass(frozen=True)
class _Job:
    options: CompileOptions
    ship: bool
    settings: Settings
    progress: Callable[[str], None]
    scratch: Path

    def read(self, source: Staged, name: str) -> Unit:
        model = ModelFile.read(Path(source.folder, source.main))
        if model.contexts:
            validation.check_compiled(self.options, ship=self.ship)
        if model.weights and model.nested_weights:
            model = folders.restage(model, self.scratch / f"{name}.copied")
        signature, dims = signatures.declared(model), {**self.options.dims, **source.dims}
        sizes.check(signature, dims, self.options)
        if dims or self.options.shapes:
            sizes.fix(model, dims, self.options)
            model = folders.restage(model, self.scratch / f"{name}.fixed")
            signature = signatures.declared(model)
        return model, signature

    def for_target(self, units: Sequence[Unit], target: Device, output: Path) -> Record:
        model, signature = units[0]
        self.progress(f"compiling for {target.target}")
        if target.name.startswith("openvino:"):
            record = self._with_openvino(units, target, output)
        else:
            sessions = Sessions(provider_of(target, self.settings), target, self.options)
            validation.check_provider(sessions, sources=len(units), ship=self.ship)
            with _explained(sessions):
                record = self._with_onnxruntime(units, sessions, output)
        if not record.HasField("signature"):
            record.signature.CopyFrom(signature)
        self.progress("working out the output shapes")
        annotation.annotate(record.signature, model.path)
        record.dynamic = bool(signatures.open_dimensions(record.signature))
        record.targets.append(target.target)
        if not (self.ship and record.kind == Record.SOURCE_MODEL):
            record.built_by.update(target.runtime)
            if self.ship and "cpu" in record.built_by:
                del record.built_by["cpu"]
                record.warnings.append(f"what {target.target} compiles runs only on CPUs like the one it ran on")
        record.built_by.update(cotile=cotile_proto.__version__, onnxruntime=VERSION)
        return record

    def _with_openvino(self, units: Sequence[Unit], target: Device, output: Path) -> Record:
        from cotiled.drivers.openvino import compiler  # An extra, which may not be installed.

        if len(units) > 1:
            raise Unsupported(f"{target.name} cannot share weights among models; compile them one at a time")
        return (compiler.ship if self.ship else compiler.compile_blob)(units[0][0].path, target, self.options, output)

    def _with_onnxruntime(self, units: Sequence[Unit], sessions: Sessions, output: Path) -> Record:
        model, provider, target = units[0][0], sessions.provider, sessions.device
        if model.contexts and sessions.on_cpu:
            raise Unsupported(
                f"the model is a context compiled by {listed(model.compilers)}, "
                f"which {target.name} cannot run; connect to that provider's device"
            )
        if model.shares_context and (why := provider.cannot_load_shared(target)):
            raise Unsupported(why)
        if not self.ship and (model.contexts or model.proto is None or not provider.compiles):
            optimizable = sessions.on_cpu and model.proto is not None
            return (entries.optimized if optimizable else entries.unchanged)(model, sessions, output)
        for _, signature in units:
            dimensions = signatures.open_dimensions(signature)
            if unfixed := [name for name in dimensions if not provider.takes(target, self.options, name)]:
                if not self.ship:
                    return Record(kind=Record.PER_SHAPE)
                raise InvalidArgument(
                    f"{target.name} compiles static shapes only, and {listed(unfixed)} is not fixed; "
                    "give sizes with --dim NAME=SIZE, or whole shapes"
                )
        record = contexts.build(units, sessions, output)
        if not self.ship:
            self.progress("loading the result")
            sessions.load(output / record.main, record.kind)
        return record

    def for_targets(self, units: Sequence[Unit], targets: Sequence[Device], output: Path) -> Record:
        variants, records = dict(zip(package.variant_names(targets), targets, strict=True)), {}
        # The least particular first: a compiler may take what an earlier target named for its default.
        for name in sorted(variants, key=lambda name: sorted(variants[name].selector, reverse=True)):
            (output / name).mkdir()
            records[name] = self.for_target(units, variants[name], output / name)
        self.progress("writing the package")
        return package.write(output, targets, [records[name] for name in variants], len(units))

    def from_package(self, variants: Sequence[package.Variant], folder: Path, target: Device, output: Path) -> Record:
        """Only the provider can tell which hardware a context suits, so the first that loads is taken."""
        failures = []
        for index, variant in enumerate(package.candidates(variants, target)):
            main = package.unpack(variant, folder, self.scratch / str(index))
            model, signature = self.read(Staged(folder=str(main.parent), main=main.name), str(index))
            package.check(variant, model, signature)
            try:
                return self.for_target([(model, signature)], target, output)
            except CompileError as error:
                failures.append(f"{variant.device.target} on {error}")
        raise InvalidModel(
            f"no variant of the package loads on {target.name}; compile one for it ({'; '.join(failures)})"
        )


@contextmanager
def _explained(sessions: Sessions) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError, OSError):
        raise
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime") and not isinstance(error, RuntimeError):
            raise
        raise CompileError(f"{sessions.device.target}: {sessions.explain(error)}") from None
