"""Compiles models: decides what kind of result a command needs, and completes its record."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cotile_proto
from cotile_proto.errors import CompileError, Error, InvalidArgument, InvalidModel
from cotile_proto.tensors.shapes import mark_pending
from cotile_proto.v1.internal_pb2 import BuildProgram, CompileModel, Staged
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Record, Signature
from cotiled.compile import package
from cotiled.compile.analysis import annotation
from cotiled.compile.batching.job import stage_variant
from cotiled.compile.kernels.build import build_program
from cotiled.compile.onnx import sizes, validation
from cotiled.config.settings import Settings
from cotiled.drivers import loader
from cotiled.drivers.common import folders, reference, signatures
from cotiled.drivers.common.job import Job, Unit
from cotiled.drivers.common.model_file import ModelFile

_FEW_NODES, _FEW_BYTES = 256, 16 << 20


def compile_model(command: CompileModel, settings: Settings, progress: Callable[[str], None]) -> Record:
    """Writes the result into `command.output`. After a failure, that folder and this process are discarded."""
    if not command.sources or not command.targets:
        raise InvalidArgument("a compile needs a model and a target")
    if not command.ship and len(command.sources) + len(command.targets) > 2:
        raise InvalidArgument("a load takes one model and one device; use `cotile compile` for several")
    validation.check_values(command.options)
    output = Path(command.output)
    # Inside the output, so that it goes with it if this process is killed.
    job = _Job(command.options, command.ship, settings, progress, output / ".scratch", command.thorough)
    first = Path(command.sources[0].folder, command.sources[0].main)
    if (variants := package.read(first)) is not None:
        validation.check_compiled(command.options, ship=command.ship)
        record = job.from_package(variants, first.parent, command.targets[0], output)
    else:
        progress("reading the model")
        units = [job.read(source, str(index)) for index, source in enumerate(command.sources)]
        if command.batch:
            units = [stage_variant(units[0], command.batch, job.scratch / "variant")]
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
    thorough: bool

    def read(self, source: Staged, name: str) -> Unit:
        model = ModelFile.read(Path(source.folder, source.main))
        if model.contexts:
            validation.check_compiled(self.options, ship=self.ship)
        if model.weights and model.nested_weights:
            model = folders.restage(model.whole(), self.scratch / f"{name}.copied")
        unit, dims = Unit(model), {**self.options.dims, **source.dims}
        if dims or self.options.shapes or self.options.bounds:
            sizes.check(unit.signature, dims, self.options)
        if dims or self.options.shapes:
            sizes.fix(model := model.whole(), dims, self.options)
            return Unit(folders.restage(model, self.scratch / f"{name}.fixed"))
        return unit

    def for_target(self, units: Sequence[Unit], target: Device, output: Path) -> Record:
        model = units[0].model
        self.progress(f"compiling for {target.target}")
        job = Job(target, self.options, self.ship, output, self.settings, self.progress, self._build, self.thorough)
        try:
            record = loader.compile_models(units, job)
        except Error:
            _ = [unit.signature for unit in units]  # If a model is not valid, that is the cause to tell.
            raise
        if not record.HasField("signature"):
            record.signature.CopyFrom(units[0].signature)
        if record.signature.analysis != Signature.DONE:
            self._analyse(record.signature, model)
        record.dynamic = bool(signatures.open_dimensions(record.signature))
        record.targets.append(target.target)
        if not (self.ship and record.kind == Record.SOURCE_MODEL):
            record.built_by.update(target.runtime)
            if self.ship and "cpu" in record.built_by:
                del record.built_by["cpu"]
                record.warnings.append(f"what {target.target} compiles runs only on CPUs like the one it ran on")
        record.built_by.update(cotile=cotile_proto.__version__, onnxruntime=reference.ort.__version__)
        return record

    def _analyse(self, signature: Signature, model: ModelFile) -> None:
        mark_pending(signature)
        # A load leaves it for later, unless it takes only a moment. Then that costs less than another job would.
        small = model.proto and len(model.proto.graph.node) <= _FEW_NODES and model.path.stat().st_size <= _FEW_BYTES
        if self.ship or small:
            self.progress("working out the output shapes")
            with suppress(Exception):  # The analysis that follows a load meets it again, and reports it.
                annotation.annotate(signature, model.path, plainly=not self.ship)

    def _build(self, source: str, module: Path) -> Record:
        self.scratch.mkdir(exist_ok=True)
        (self.scratch / "kernels.cl").write_text(source)
        command = BuildProgram(source=Staged(folder=str(self.scratch), main="kernels.cl"), output=str(self.scratch))
        record = build_program(command, self.settings, self.progress)
        (self.scratch / record.main).replace(module)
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
        """Compiles the first variant that loads. Only the provider can tell which hardware a context suits."""
        failures = []
        for index, variant in enumerate(package.candidates(variants, target)):
            main = package.unpack(variant, folder, self.scratch / str(index))
            unit = self.read(Staged(folder=str(main.parent), main=main.name), str(index))
            package.check(variant, unit.model, unit.signature)
            try:
                return self.for_target([unit], target, output)
            except CompileError as error:
                failures.append(f"{variant.device.target} on {error}")
        raise InvalidModel(
            f"no variant of the package loads on {target.name}; compile one for it ({'; '.join(failures)})"
        )
