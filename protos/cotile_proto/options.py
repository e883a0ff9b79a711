"""Turns options, as Python keywords, TOML or command-line text, into their messages. Nothing is guessed."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

from cotile_proto.errors import InvalidArgument
from cotile_proto.text import listed, parse_bool
from cotile_proto.v1.model_pb2 import CompileOptions
from cotile_proto.v1.service_pb2 import Serving

_FIELDS = CompileOptions.DESCRIPTOR.fields_by_name
COMPILE_OPTIONS = tuple(name for name in _FIELDS if name not in ("shapes", "build_options", "seeded"))
SERVING_OPTIONS = ("batching", "buckets", "pad_values", "seed")


def integer(what: str, value: Any, least: int = 0, most: int = 2**62) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = least - 1
    if isinstance(value, bool) or not least <= number <= most:
        raise InvalidArgument(f"{what}: {value!r} is not a whole number from {least} to {most:.3g}")
    return number


def choice(what: str, value: object, names: Iterable[str]) -> str:
    """One of an enum's names, in any case."""
    word, names = str(value).strip().upper().replace("-", "_"), list(names)
    if word not in names:
        raise InvalidArgument(f"{what}: {value!r} is not one of {listed(name.lower() for name in names)}")
    return word


def model_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}", name):
        raise InvalidArgument(f"{name[:200]!r} is no model name: use up to 128 letters, digits, '_', '.' and '-'")
    return name


def _items(what: str, value: object) -> list[tuple[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InvalidArgument(f"{what}: expected a mapping by name, not {value!r}")
    return list(value.items())


def _several(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return list(value) if isinstance(value, Iterable) else [value]


def compile_options(given: Mapping[str, Any]) -> CompileOptions:
    """Makes CompileOptions from keywords. None stands for an option that is not given."""
    options = CompileOptions()
    for name, value in given.items():
        if name not in COMPILE_OPTIONS:
            raise InvalidArgument(f"there is no option {name!r}; the options are {listed(COMPILE_OPTIONS)}")
        if value is not None:
            _set(options, name, value)
    return options


def _set(options: CompileOptions, name: str, value: Any) -> None:
    field = _FIELDS[name]
    if name in ("provider_options", "session_config"):
        for key, item in _items(name, value):
            getattr(options, name)[key] = str(int(item) if isinstance(item, bool) else item)
    elif name == "dims":
        options.dims.update({dim: integer(f"dims[{dim!r}]", size, 1) for dim, size in _items(name, value)})
    elif name == "bounds":
        for dim, pair in _items(name, value):
            sizes = [integer(f"bounds[{dim!r}]", size) for size in _several(pair)]
            if len(sizes) != 2 or sizes[0] > sizes[1] or not sizes[1]:
                raise InvalidArgument(f"bounds[{dim!r}]: {pair!r} is not (lower, upper) with lower <= upper")
            options.bounds[dim].lower, options.bounds[dim].upper = sizes
    elif name == "disabled_optimizers":
        options.disabled_optimizers.extend(sorted(map(str, _several(value))))
    elif name == "flags":
        names = CompileOptions.Flag.keys()
        options.flags.extend(sorted({CompileOptions.Flag.Value(choice(name, flag, names)) for flag in _several(value)}))
    elif enum := field.enum_type:
        setattr(options, name, enum.values_by_name[choice(name, value, enum.values_by_name)].number)
    elif field.type == field.TYPE_BOOL:
        setattr(options, name, parse_bool(name, value))
    else:
        setattr(options, name, integer(name, value, most=2**31))


def load_options(given: Mapping[str, Any]) -> tuple[CompileOptions, Serving]:
    serving = Serving(batching=parse_bool("batching", given.get("batching") or False))
    for dim, sizes in _items("buckets", given.get("buckets") or {}):
        serving.buckets[dim].sizes.extend(integer(f"buckets[{dim!r}]", size, 1) for size in _several(sizes))
    for name, value in _items("pad_values", given.get("pad_values") or {}):
        try:
            serving.pad_values[name] = float(value)
        except (TypeError, ValueError):
            raise InvalidArgument(f"pad_values[{name!r}]: {value!r} is not a number") from None
    if given.get("seed") is not None:
        serving.seed = integer("seed", given["seed"], -(2**63), 2**63 - 1)
    return compile_options({name: value for name, value in given.items() if name not in SERVING_OPTIONS}), serving
