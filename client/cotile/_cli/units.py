"""`cotile systemd`: installs the units for this installation's cotiled."""

import os
import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from cotile._cli.common import complain, show
from cotile._discovery.services import user_config_home
from cotile_proto import paths
from cotile_proto.errors import InvalidArgument, NotFound, StorageError

#: Where the shipped units have the two programs.
_PLACEHOLDER = r"/usr/local/bin/(cotiled?)\b"
#: What the system units' ProtectHome= and PrivateTmp= hide.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def systemd(
    user: Annotated[bool, typer.Option("--user", help="For your own service manager, not the system's.")] = False,
    root: Annotated[Path | None, typer.Option(metavar="DIR", help="Write under this folder, not under /.")] = None,
    cotiled: Annotated[Path | None, typer.Option(metavar="PATH", help="By default, this installation's.")] = None,
) -> None:
    """Install the systemd units, and a configuration if there is none. Starts nothing."""
    program = cotiled.absolute() if cotiled else _own_program("cotiled")
    if not (program.is_file() and os.access(program, os.X_OK)):
        raise NotFound(f"there is no program {program}; say where cotiled is with --cotiled")
    if not cotiled and not all(map(find_spec, paths.DAEMON_MODULES)):
        complain(f"warning: the daemon will not start until you run: {paths.install_hint('daemon')}")
    if user:
        home = user_config_home()
        config = home / "cotile/cotile.toml"
        files = {home / "systemd/user/cotiled.service": _unit("cotiled-user.service", program)}
        settings = re.sub(r"^(?=\w+ =)", "#", _shipped("cotile.toml"), flags=re.MULTILINE)  # Those are for other users.
        steps = ["systemctl --user daemon-reload", "systemctl --user enable --now cotiled"]
    else:
        config = Path(paths.SYSTEM_CONFIG)
        files = {
            Path("/etc/systemd/system", name): _revealing(_unit(name, program), program)
            for name in ("cotiled.service", "cotiled@.service")
        }
        files[Path("/etc/systemd/system/cotile-nvidia.service")] = _shipped("cotile-nvidia.service")
        files[Path("/etc/sysusers.d/cotile.conf")] = _shipped("cotile.sysusers")
        settings = _shipped("cotile.toml")
        steps = ["systemd-sysusers", "systemctl daemon-reload", "systemctl enable --now cotiled"]
        steps.append("usermod -aG cotile USER          # may run models, from their next login")
        steps.append("usermod -aG cotile-kernels USER  # may also send kernels")
        if closed := _closed_folder(program):
            complain(f"warning: the daemon's user may not read {closed}; run `chmod -R a+rX {closed}`")
    for path, text in (files | {config: settings}).items():
        target = (root or Path("/")) / path.relative_to("/")
        if path == config and target.exists():
            show(f"kept {target}")
        else:
            _write(target, text)
            show(f"wrote {target}")
    show("", "Next:" if user else "Next, as root:", *(f"  {step}" for step in steps))


def _package() -> Path:
    """Locates the `cotiled` package without importing it: the client never imports the daemon."""
    spec = find_spec("cotiled")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _shipped(name: str) -> str:
    folder = _package() / "units"
    return ((folder if folder.is_dir() else _package().parents[1] / "systemd") / name).read_text()


def _own_program(name: str) -> Path:
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    programs = [Path(folder, name) for folder in folders]
    return next(filter(Path.exists, programs), programs[0])


def _word(path: Path) -> str:
    """A path as a unit file spells it."""
    if not str(path).isprintable() or re.search(r"""["'\\$:]""", str(path)):
        raise InvalidArgument(f"systemd cannot run a program under {str(path)!r}; install cotile under a plainer path")
    word = str(path).replace("%", "%%")
    return f'"{word}"' if " " in word else word


def _unit(name: str, program: Path) -> str:
    client = beside if (beside := program.with_name("cotile")).is_file() else _own_program("cotile")
    programs = {"cotiled": _word(program), "cotile": _word(client)}
    return re.sub(_PLACEHOLDER, lambda found: programs[found[1]], _shipped(name))


def _closed_folder(program: Path) -> Path | None:
    """The installation's folder, if it was made under a umask that keeps other users out."""
    folder = program.parent.parent if program.parent.name == "bin" else program.parent
    return None if all(path.stat().st_mode & 0o005 == 0o005 for path in (program, program.parent, folder)) else folder


def _revealing(unit: str, program: Path) -> str:
    """Lets the daemon see its own installation, if that lies where the unit would hide it."""
    needed = {program.parent.parent if program.parent.name == "bin" else program.parent}
    needed |= {Path(sys.prefix), Path(sys.base_prefix), _package().parent, Path(paths.__file__).parents[1]}
    needed |= {path.resolve() for path in needed}
    hidden = sorted(path for path in needed if any(map(path.is_relative_to, _HIDDEN)))
    outermost = [path for path in hidden if not set(path.parents).intersection(hidden)]
    if not outermost:
        return unit
    binds = "".join(f"BindReadOnlyPaths={_word(path)}\n" for path in outermost)
    return unit.replace("ProtectHome=yes\n", f"ProtectHome=tmpfs\n{binds}")


def _write(path: Path, text: str) -> None:
    """Writes a file that the daemon's user can read, whatever the installer's umask."""
    umask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.new")
        draft.write_text(text)
        draft.replace(path)
    except OSError as error:
        advice = "; run this as root, or with --user" * isinstance(error, PermissionError)
        raise StorageError(f"{path} cannot be written: {error.strerror}{advice}") from None
    finally:
        os.umask(umask)
