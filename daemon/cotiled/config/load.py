"""Reads the settings: a flag, over COTILE_* in the environment, over the TOML file, over ONEAPI_*."""

import codecs
import dataclasses
import difflib
import grp
import json
import os
import pwd
import re
import tomllib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cotile_proto import options, paths, text
from cotile_proto.errors import InvalidArgument
from cotiled.config.settings import Settings

#: The version of the file's format. A file without the key `format` has this one.
FORMAT = 1
FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
_ONEAPI = {"lts": "ONEAPI_LTS", "sync_each_submission": "ONEAPI_SYNC_EACH_SUBMISSION"}
_LARGEST_FILE = 1 << 20


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read(flags: Mapping[str, Any], environment: Mapping[str, str], config: str | None) -> Settings:
    """Merges all sources into Settings. Raises InvalidArgument, which names the key, variable or flag at fault."""
    values: dict[str, Any] = {}
    here = Path()  # By a reload the working directory may be gone, which only a relative path should notice.
    for name, variable in _ONEAPI.items():
        if environment.get(variable):
            values[name] = text.parse_bool(variable, environment[variable])
    if config := config or environment.get("COTILE_CONFIG"):
        for name, value in _read_file(Path(config)).items():
            values[name] = _parse(name, f"{config}: {name}", value, Path(config).absolute().parent)
    for name in FIELDS:
        if value := environment.get(variable := f"COTILE_{name.upper()}"):
            values[name] = _parse(name, variable, value, here)
        if flags.get(name) is not None:
            values[name] = _parse(name, flag(name), flags[name], here)
    values["socket"] = values.get("socket") or paths.user_socket()
    values["cache_dir"] = values.get("cache_dir") or paths.user_cache()
    values["state_dir"] = values.get("state_dir") or values["cache_dir"]
    values["socket_mode"] = values.get("socket_mode") or (0o660 if values.get("socket_group") else 0o600)
    return consistent(Settings(**values))


def show(settings: Settings) -> str:
    """Formats the settings as a TOML file that gives the same settings."""
    values = dataclasses.asdict(settings) | {"socket_mode": f"{settings.socket_mode:04o}"}
    return "".join(f"{name} = {_toml(value)}\n" for name, value in {"format": FORMAT, **values}.items())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise InvalidArgument("it is larger than 1 MiB")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        content = data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        table = tomllib.loads(content)
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InvalidArgument(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        quoted = (
            ": " + repr(content.split("\n")[int(at[1]) - 1][:120]) if at else ""
        )  # It shows what looks like a space.
        raise InvalidArgument(f"{path}: {error}{quoted}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path}: {error}") from None
    table = _normal_keys(str(path), table)
    if (version := table.pop("format", FORMAT)) != FORMAT:
        raise InvalidArgument(f"{path}: format is {version!r}, and this cotile reads {FORMAT}")
    for name in ("models", "provider_libraries"):
        for key, value in table[name].items() if isinstance(table.get(name), dict) else ():
            if key in FIELDS and not isinstance(value, dict):
                raise InvalidArgument(f"{path}: {key} is a setting, and comes after [{name}]; move it above the tables")
    for key in table.keys() - FIELDS.keys():
        close = difflib.get_close_matches(key, FIELDS, 1)
        raise InvalidArgument(f"{path}: unknown key {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return table


def _normal_keys(where: str, table: Mapping[str, Any]) -> dict[str, Any]:
    normal: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.strip().lower().replace("-", "_")) in normal:
            raise InvalidArgument(f"{where}: {name} is given twice")
        normal[name] = value
    return normal


def _parse(name: str, what: str, value: Any, base: Path) -> Any:
    """Parses one setting's value by its kind. A relative path is relative to `base`."""
    match kind := FIELDS[name].metadata["kind"]:
        case "bool":
            return text.parse_bool(what, value)
        case "count" | "percent":
            return options.integer(what, value, 1, 100 if kind == "percent" else 2**31 - 1)
        case "size" | "bytes" | "seconds" | "period":
            number = (text.parse_size if kind in ("size", "bytes") else text.parse_seconds)(what, value)
            if not number and kind in ("bytes", "period"):
                raise InvalidArgument(f"{what}: must be above 0")
            return number
        case "mode":
            return _mode(what, value)
        case "accounts":
            return [_account(what, _string(what, item)) for item in _list(value)]
        case "paths":
            return {key: _path(what, path, base) for key, path in _table(what, value).items()}
        case "models":
            return {
                options.model_name(key): _model(f"{what}.{key}", model, base)
                for key, model in _table(what, value).items()
            }
        case "path":
            return _path(what, value, base)
        case "group":
            return (group := _string(what, value).removeprefix("@")) and _account(what, f"@{group}")[1:]
        case "address":
            return (address := _string(what, value)) and _address(what, address)
        case "text":
            return _string(what, value)
    return options.choice(what, value, map(str.upper, kind)).lower()


def _string(what: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
        raise InvalidArgument(f"{what}: {value!r} is not text")
    return str(value).strip()


def _path(what: str, value: Any, base: Path) -> str:
    path = _string(what, value)
    return path and os.path.abspath(base / os.path.expanduser(path))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [item for item in str(value).split(",") if item.strip()]


def _table(what: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    pairs = [_string(what, item).partition("=") for item in _list(value)]
    if not all(equals for _, equals, _ in pairs):
        raise InvalidArgument(f"{what}: {value!r} is not NAME=PATH")
    return {key.strip(): item for key, _, item in pairs}


def _mode(what: str, value: Any) -> int:
    try:
        mode = value if isinstance(value, int) else int(value, 8)
    except (TypeError, ValueError):
        mode = -1
    if mode not in (0o600, 0o660, 0o666, 0o700, 0o770, 0o777):
        raise InvalidArgument(f'{what}: {value!r} is not "0600", "0660" or "0666"')
    return mode


def _account(what: str, account: str) -> str:
    """A user or an @group, as its number."""
    group, name = account.startswith("@"), account.removeprefix("@")
    try:
        number = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid if group else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise InvalidArgument(f"{what}: there is no {'group' if group else 'user'} {name!r}") from None
    if number >= 2**32 - 1:
        raise InvalidArgument(f"{what}: {name} is no user's or group's number")
    return f"@{number}" if group else str(number)


def _address(what: str, address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidArgument(f"{what}: {address!r} is not HOST:PORT")
    return address


def _model(what: str, value: Any, base: Path) -> dict[str, Any]:
    model = _normal_keys(what, value) if isinstance(value, dict) else {"path": value}
    if not (path := _path(f"{what}.path", model.pop("path", ""), base)):
        raise InvalidArgument(f"{what}: `path` is missing")
    device = _string(f"{what}.device", model.pop("device", ""))
    try:
        options.load_options(model)
    except InvalidArgument as error:
        raise InvalidArgument(f"{what}: {error}") from None
    return {"path": path, "device": device, **model}


def read_token(path: str) -> str:
    try:
        token = Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"token_file: {path} cannot be read: {getattr(error, 'strerror', 'not text')}") from None
    if len(token) < 16 or not (token.isascii() and token.isprintable()):
        raise InvalidArgument("token_file: the token must be one line of at least 16 ASCII characters")
    return token


def consistent(settings: Settings) -> Settings:
    if len(os.fsencode(settings.socket)) > paths.LONGEST_SOCKET_PATH:
        raise InvalidArgument(f"socket: the path is longer than the {paths.LONGEST_SOCKET_PATH} bytes that fit")
    if not 4096 <= settings.max_message < 2**31:
        raise InvalidArgument("max_message: must be at least 4 KiB, and for protobuf less than 2 GiB")
    if bool(settings.tls_cert) != bool(settings.tls_key) or (settings.tls_client_ca and not settings.tls_cert):
        raise InvalidArgument("tls_cert and tls_key go together, and tls_client_ca needs both")
    guarded = settings.tls_cert and (settings.token_file or settings.tls_client_ca)
    for name, address in (("listen", settings.listen), ("http_listen", settings.http_listen)):
        if address and not paths.is_loopback(address) and not guarded:
            raise InvalidArgument(
                f"{name}: {address} is beyond loopback, which needs TLS (tls_cert and tls_key) "
                "and either token_file or tls_client_ca"
            )
    if settings.http_listen and not find_spec("aiohttp"):
        raise InvalidArgument(f"http_listen: aiohttp is not installed; run: {paths.install_hint('http')}")
    if settings.token_file:
        read_token(settings.token_file)
    return settings
