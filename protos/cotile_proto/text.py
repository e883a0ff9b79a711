"""How settings are spelt, and how other people's text is shown."""

import math
import re
from collections.abc import Iterable

from cotile_proto.errors import InvalidArgument

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DURATION = re.compile(r"(\d+(?:\.\d*)?(?:e-?\d+)?|\.\d+)\s*(us|ms|s|m|min|h|)", re.IGNORECASE)
_SECONDS = {"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def parse_bool(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise InvalidArgument(f"{name}: {value!r} is not one of 1/true/yes/on or 0/false/no/off")
    return word in _TRUE


def parse_size(name: str, value: object) -> int:
    """Bytes, from a number or from text such as "512MiB" or "2 GB". A bare "2G" is binary."""
    text = str(value).strip()
    if not (match := _SIZE.fullmatch(text)):
        raise InvalidArgument(f"{name}: {value!r} is not a size such as 4096, 512MiB or 2GB")
    number, prefix, binary = match.groups()
    base = 1000 if text[-1] in "bB" and not binary else 1024
    size = float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    if size >= 2**63:
        raise InvalidArgument(f"{name}: {value!r} is too large")
    return int(size)


def parse_seconds(name: str, value: object) -> float:
    match = _DURATION.fullmatch(str(value).strip())
    if not match or not math.isfinite(float(match[1])):
        raise InvalidArgument(f"{name}: {value!r} is not a time such as 10, 500ms, 30s, 5m or 1h")
    return float(match[1]) * _SECONDS[match[2].lower()]


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def printable(text: str, keep: str = "") -> str:
    """Escapes what a terminal or a log would take for a command, except the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[str], most: int = 20) -> str:
    """Names for an error message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "none"
