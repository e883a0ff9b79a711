"""A cluster of two hosts under Debian's Slurm, in namespaces of its own. Nothing is installed on this machine.

The hosts share a network that has only loopback. Each has its own name, processes and runtime folder, and the packages
laid over its /usr. Their GPUs are links to devices such as /dev/null, which is enough for Slurm to hand them out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.daemon import until
from tests.gpu.standins.build import part, unpack_debian

_FILES = {
    "hosts": "127.0.0.1 localhost\n127.0.0.2 n1\n127.0.0.3 n2\n",
    "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # Nothing uses it, but the default one would ask systemd for a scope.
    "gres.conf": "Name=gpu File={folder}/gpu[0-2] Flags=nvidia_gpu_env\n",
    "slurm.conf": """
ClusterName=test
SlurmctldHost=n1(127.0.0.2)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/local/state
SlurmdSpoolDir={folder}/local/spool
SlurmctldPidFile={folder}/local/slurmctld.pid
SlurmdPidFile={folder}/local/slurmd.pid
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName=n[1-2] Sockets=1 CoresPerSocket={cpus} ThreadsPerCore=1 Gres=gpu:3
PartitionName=all Nodes=ALL Default=YES
""",
}
#: The first process of each host. The shell stays, to reap the orphans.
_BOOT = """
hostname {host}
mount -t overlay overlay -o lowerdir={packages}/usr:/usr /usr
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=0755 tmpfs local
mkdir local/state local/spool
{services}
slurmd -D &
touch {host}.up
wait
"""
_SERVICES = """
ip link set lo up
ip address delete 127.0.0.1/8 dev lo  # Else srun would be called back at that one, where it does not listen.
ip address add 127.0.0.2/8 dev lo
mungekey --keyfile munge.key
munged --force --key-file $PWD/munge.key --socket $PWD/munge.sock \\
  --pid-file $PWD/munge.pid --log-file $PWD/munge.log --seed-file $PWD/munge.seed
slurmctld -D &
"""


@part()
def slurm(folder):
    packages = "slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge libmunge2 libhwloc15 libnuma1"
    unpack_debian(folder, "bookworm", packages)
    for program in list((folder / "usr/sbin").glob("*-wlm")):  # Debian's installer makes these links.
        program.with_name(program.name.removesuffix("-wlm")).symlink_to(program.name)


class Cluster:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="cotile-"))
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "XDG_RUNTIME_DIR": str(self.folder / "local"),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "ORT_DISABLE_TELEMETRY": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._started, self._first = [], {}

    def start(self):
        (self.folder / "local").mkdir()
        for index, device in enumerate(("null", "zero", "full")):
            (self.folder / f"gpu{index}").symlink_to(f"/dev/{device}")
        for name, text in _FILES.items():
            (self.folder / name).write_text(text.format(folder=self.folder, cpus=os.cpu_count()))
        self._boot("n1", ["unshare", "--net"], _SERVICES)
        self._boot("n2", ["nsenter", "--net", f"--target={self._first['n1']}", "unshare"], "")
        until(lambda: self.run("sinfo --noheader --format=%T:%D", check=False) == "idle:2")

    def _boot(self, host, network, services):
        script = _BOOT.format(host=host, packages=slurm(), services=services)
        command = [*network, "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-ec", script]
        with open(log := self.folder / f"{host}.boot", "w") as file:
            process = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=file, stderr=file)
        self._started.append(process)
        until(lambda: (self.folder / f"{host}.up").exists() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        [first] = psutil.Process(process.pid).children()
        self._first[host] = first.pid

    def run(self, command, host="n1", check=True):
        """Runs a shell's command on a host, outside any job, and returns its output."""
        enter = ["nsenter", "--net", "--uts", "--pid", "--mount", "--wd", f"--target={self._first[host]}"]
        done = subprocess.run([*enter, "bash", "-c", command], env=self.env, capture_output=True, text=True, timeout=90)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def submit(self, script, options=""):
        """Submits a batch script, and returns the job's id."""
        (self.folder / "job.sh").write_text(script)
        return self.run(f"sbatch --parsable {options} job.sh")

    def output(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def finish(self, job, state="COMPLETED"):
        """Waits for the end of a job, and returns its output."""
        until(lambda: not self.run(f"sleep 0.2; squeue --noheader --jobs={job}"), 120)
        assert self.run(f"squeue --noheader --jobs={job} --states=all --format=%T") == state, self.output(job)
        return self.output(job)

    def leftovers(self):
        """The daemons' processes and files on all the hosts."""
        found = []
        for pid in self._first.values():
            found += [each for each in psutil.Process(pid).children(recursive=True) if _is_daemon(each)]
            found += Path(f"/proc/{pid}/root{self.folder}/local").glob("cotile/*")
        return found

    def close(self):
        for process in self._started:  # The end of a host's first process ends all the others.
            process.kill()
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _is_daemon(process):
    try:
        return any(os.path.basename(word).startswith("cotiled") for word in process.cmdline())
    except psutil.NoSuchProcess:
        return False
