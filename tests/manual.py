"""Follows a page of the manual: writes its files, types its commands into one shell, and compares what they print.

A Python block that begins with `# NAME.py` is a file. A console block has commands, after `$ `, and their standard
output, in which `...` stands for any text. Other blocks, such as those that install, are passed over.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_END = "the command ended with"
_VARYING = r"pid \d+|[\d.]+ (?:B|KiB)"


def _words(text):
    return " ".join(re.sub(_VARYING, "N", text).split())


class Reader:
    def __init__(self, shell, folder, replacements):
        self.shell, self.folder, self.replacements = shell, folder, replacements

    def follow(self, page):
        text = (DOCS / page).read_text()
        for shown, real in self.replacements.items():
            text = text.replace(shown, str(real))
        for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", text, re.DOTALL):
            (self.folder / name).write_text(source)
        session = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
        steps = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
        assert steps, f"{page} has no commands"
        for command, shown in steps:
            self.expect(command, shown)

    def expect(self, command, shown):
        pattern = ".*".join(re.escape(_words(part)) for part in shown.split("..."))
        # A status changes nothing, and what it shows may come a moment after the command before it.
        give_up = time.monotonic() + (30 if command == "cotile status" else 0)
        while not re.fullmatch(pattern, _words(printed := self.type(command))):
            assert time.monotonic() < give_up, f"$ {command}\n{printed}"

    def type(self, command):
        print(f"{{ {command}\n}} < /dev/null; echo {_END} $?", file=self.shell.stdin, flush=True)
        printed = ""
        while _END not in (line := self.shell.stdout.readline()):
            assert line, "the shell has ended"
            printed += line
        assert line == f"{_END} 0\n", f"$ {command}\n{printed}{line}"
        return printed


@contextmanager
def reading(home):
    """A reader in an empty folder, for whom this environment stands in for the installation."""
    (folder := home.folder / "work").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    replacements = {"/home/me/work": folder, "/run/user/1000": home.folder, "127.0.0.1:8000": f"127.0.0.1:{port}"}
    environment = home.env | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
        "GUNICORN_CMD_ARGS": "--no-control-socket",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_plm": "isolated",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-o", "pipefail"], cwd=folder, env=environment, process_group=0, **pipes) as shell:
        try:
            yield Reader(shell, folder, replacements)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
