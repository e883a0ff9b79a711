"""The public surface, a fact to a line. `python -m tests.surface` adds the new ones to surface.txt."""

import argparse
import inspect
from pathlib import Path

import typer

import cotile
import cotile.aio
from cotile import _cli
from cotile_proto.v1 import model_pb2, service_pb2, status_pb2, tile_pb2, trace_pb2, values_pb2
from cotiled.config import command, load

RECORD = Path(__file__).with_name("surface.txt")


def _callable(name, function):
    yield name + " async" * inspect.iscoroutinefunction(function)
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        yield f"{name} takes {each.name}" + (f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else "")
    # A further argument without a default would break callers, and so changes this line.
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    yield f"{name} requires ({', '.join(required)})"


def _python(module):
    for name in module.__all__:
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isfunction(value):
            yield from _callable(full, value)
            continue
        yield full
        if not inspect.isclass(value):
            continue
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("cotile")]
        if issubclass(value, Exception):
            yield from (f"{full} is a {base.__name__}" for base in value.__mro__[1:-3])
            continue
        if name in ("InferenceSession", "LocalMemory"):  # The other classes are made by the SDK, or take nothing.
            yield from _callable(f"{full}()", value.__init__)
        for member in {key for kind in own for key in (*vars(kind), *vars(kind).get("__annotations__", ()))}:
            if not member.startswith("_") or member in ("__enter__", "__aenter__", "__getitem__"):
                found = getattr(value, member, None)
                yield from _callable(f"{full}.{member}", found) if inspect.isfunction(found) else [f"{full}.{member}"]


def _commands(name, group):
    yield name
    for place, parameter in enumerate(each for each in group.params if each.param_type_name == "argument"):
        yield f"{name} argument {place} {parameter.name}"
    yield from (f"{name} {flag}" for each in group.params if each.param_type_name == "option" for flag in each.opts)
    for word, inner in getattr(group, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _daemon():
    parser: argparse.ArgumentParser = command.parser()
    yield from (f"cotiled {flag}" for action in parser._actions for flag in action.option_strings)
    yield from (f"cotile.toml {key}" for key in load.FIELDS)


def _messages(holder):
    for enum in getattr(holder, "enum_types_by_name", {}).values():
        yield from (f"{enum.full_name}.{value.name} = {value.number}" for value in enum.values)
    for message in getattr(holder, "nested_types", None) or getattr(holder, "message_types_by_name", {}).values():
        yield message.full_name
        for field in message.fields:
            kind = getattr(field.message_type or field.enum_type, "full_name", f"type {field.type}")
            oneof = f" in {field.containing_oneof.name}" if field.containing_oneof else ""
            yield f"{field.full_name} = {field.number}: {'repeated ' * field.is_repeated}{kind}{oneof}"
        yield from _messages(message)


def current():
    lines = {*_python(cotile), *_python(cotile.aio), *_commands("cotile", typer.main.get_command(_cli.app)), *_daemon()}
    for module in (model_pb2, service_pb2, status_pb2, tile_pb2, trace_pb2, values_pb2):
        lines.update(_messages(module.DESCRIPTOR))
    for method in service_pb2.DESCRIPTOR.services_by_name["Cotile"].methods:
        takes = "stream " * method.client_streaming + method.input_type.name
        lines.add(
            f"rpc {method.full_name}({takes}) returns {'stream ' * method.server_streaming}{method.output_type.name}"
        )
    return lines


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | current())))
