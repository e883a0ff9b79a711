"""A host with a live systemd, inside namespaces of its own.

Its root is an unprivileged user outside, so it can change nothing of this machine. It has its own users, /etc, /run,
/var, /tmp and network. Its tree of control groups is a stand-in made of plain folders, so systemd applies no device
filter, address filter or limit. It applies the rest of a unit's sandbox as usual.
"""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.daemon import until

#: Who the host's root is outside.
_FIRST_ID = 1_000_000
_UNITS = ("cotiled.service", "system-cotiled.slice/cotiled@ort:cpu.service", "systemd-journald.service")
_GROUPS = ["init.scope", *(f"system.slice/{unit}" for unit in _UNITS), "app.slice/cotiled.service", "."]

#: Run as root, to let other users reach an installation that lies in a home or in /tmp.
_OUTSIDE = """
held=$1; shift
for path; do mount -o bind,X-mount.mkdir "$path" "$held$path"; done
for home in /root /home; do mount -t tmpfs -o mode=755,uid={first},gid={first} tmpfs $home; done
mount -t tmpfs -o uid={first},gid={first} tmpfs /tmp
for path; do mount -o bind,ro,X-mount.mkdir "$held$path" "$path"; done
exec unshare --user --keep-caps sh -ec 'echo; read -r _
    exec setpriv --reuid 0 --regid 0 --clear-groups --inh-caps=-all \
    unshare --mount --pid --net --ipc --uts --kill-child --mount-proc sh -ec "$INSIDE"'
"""

_INSIDE = """
for folder in /run /var /opt /usr/local/bin /sys/fs/cgroup; do mount -t tmpfs -o mode=755 tmpfs $folder; done
mkdir /run/etc /run/dev /run/dev/shm /var/tmp /var/log
cp -a --no-preserve=ownership /etc/alternatives /etc/ld.so.cache /etc/os-release /run/etc
echo root:x:0:0::/root:/bin/sh > /run/etc/passwd
echo root:x:0: > /run/etc/group
for node in null zero full random urandom; do touch /run/dev/$node; mount --bind /dev/$node /run/dev/$node; done
mount --rbind /run/etc /etc
mount --rbind /run/dev /dev
mount -t tmpfs -o X-mount.mkdir tmpfs /sys/fs/cgroup/systemd
for group in {groups}; do
    mkdir -p /sys/fs/cgroup/systemd/$group && ln -s /dev/null /sys/fs/cgroup/systemd/$group/cgroup.procs
done
chmod -R a+w /sys/fs/cgroup/systemd
mkdir -p /etc/systemd/system/service.d
for path in {in_tmp}; do
    printf '[Service]\\nBindReadOnlyPaths=%s\\n' "$path" >> /etc/systemd/system/service.d/past-private-tmp.conf
done
systemd-id128 new > /etc/machine-id
for target in sysinit basic multi-user; do echo '[Unit]' > /etc/systemd/system/$target.target; done
for wants in /lib/systemd/system/*.wants; do mount -t tmpfs tmpfs $wants; done
ln -s /dev/null /etc/systemd/system/modprobe@.service
ln -s /dev/null /etc/systemd/system/systemd-journald-audit.socket
exec env -i container=other SYSTEMD_GENERATOR_PATH=/nowhere /lib/systemd/systemd --unit=systemd-journald.service
"""


def own_group():
    """Our place in systemd's hierarchy of control groups, version 1. The stand-in cannot pass for version 2."""
    found = re.search(r"^\d+:name=systemd:(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    return found and found[1]


class Host:
    def __enter__(self):
        self._held = tempfile.TemporaryDirectory(dir="/dev/shm")
        needed = {Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]}
        hidden = sorted(path for path in needed if path.parts[1] in ("root", "home", "tmp"))
        in_tmp = shlex.join(str(path) for path in hidden if path.parts[1] == "tmp")
        groups = shlex.join(f"{own_group()}/{group}" for group in _GROUPS)
        self._process = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", _OUTSIDE.format(first=_FIRST_ID), "sh", self._held.name, *hidden],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "INSIDE": _INSIDE.format(groups=groups, in_tmp=in_tmp)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
        )
        try:
            self._process.stdout.readline()
            for kind in ("uid", "gid"):
                Path(f"/proc/{self._process.pid}/{kind}_map").write_text(f"0 {_FIRST_ID} 65536\n")
            self._process.stdin.write(b"\n")
            self._process.stdin.close()
            self._init = until(self._find_init)
            until(lambda: self.run("systemctl is-active systemd-journald", check=False).returncode == 0)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _find_init(self):
        assert self._process.poll() is None, "the host did not start"
        return next(
            (child for child in psutil.Process(self._process.pid).children() if child.name() == "systemd"), None
        )

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._held.cleanup()

    def _command(self, script, user):
        become = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"] * (user != "root")
        variables = [
            "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            f"HOME=/home/{user}",
            "ORT_DISABLE_TELEMETRY=1",
        ]
        enter = ["nsenter", "--target", str(self._init.pid), "--user", "--mount", "--pid", "--net", "--ipc", "--uts"]
        return [*enter, *become, "env", "-i", *variables, "sh", "-ec", script]

    def run(self, script, user="root", check=True):
        """Runs a script as in a new login. Both its streams are in `stdout`."""
        command = self._command(script, user)
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)
        assert not (check and ended.returncode), ended.stdout
        return ended

    def spawn(self, script, user):
        """Starts a script that ends with the host at the latest."""
        return subprocess.Popen(self._command(script, user), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
