"""Batch jobs, with the batch systems simulated by their variables and process trees. tests/slurm has a real one."""

import json
import os
import socket
import subprocess
import sys

import pytest

from cotile._discovery import environment
from cotile_proto import batch_jobs, paths
from tests import models
from tests.daemon import alive, until
from tests.homes import home  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.skipif(os.path.exists(paths.SYSTEM_CONFIG), reason="this host has a system daemon")

COTILE = (sys.executable, "-m", "cotile")
#: No other job on this host has this id.
JOB = f"9{os.getpid()}"
FLUX = "local:///var/tmp/flux-ptC8HX/local-"


@pytest.mark.parametrize(
    ("variables", "job", "is_task", "rank"),
    [
        ("", "", False, None),
        ("RANK=3", "", False, None),
        ("SLURM_JOB_ID=5 SLURM_LOCALID=0 SLURM_PROCID=0", "5", False, None),
        ("SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_LOCALID=1 SLURM_PROCID=9", "5", True, 9),
        ("SLURM_JOB_ID=5 SLURM_PROCID=1 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_RANK=8", "5", True, 8),
        ("SLURM_JOB_ID=../a/ü SLURM_STEP_ID=0 SLURM_PROCID=-1 RANK=99999999999", "___a__", True, None),
        ("PBS_JOBID=77[2].head.example PBS_TASKNUM=1", "77_2_", False, None),
        ("PBS_JOBID=77.head PBS_TASKNUM=08000001", "77", True, None),
        ("PBS_JOBID=77.head PBS_TASKNUM=1 PALS_LOCAL_RANKID=1 PALS_RANKID=13", "77", True, 13),
        ("LSB_JOBID=31 LSB_JOBINDEX=0", "31", False, None),
        ("LSB_JOBID=31 LSB_JOBINDEX=4 LSF_PM_TASKID=2", "31_4", True, None),
        ("LSB_JOBID=31 JSM_NAMESPACE_LOCAL_RANK=0 JSM_NAMESPACE_RANK=6", "31", True, 6),
        (f"FLUX_URI={FLUX}0 FLUX_ENCLOSING_ID=ƒD2e PBS_JOBID=77", "fD2e", False, None),
        ("FLUX_ENCLOSING_ID=fD2e FLUX_JOB_ID=fX FLUX_TASK_LOCAL_ID=0 FLUX_TASK_RANK=4", "fD2e", True, 4),
        (f"FLUX_URI={FLUX}3 FLUX_JOB_ID=ƒX FLUX_TASK_LOCAL_ID=0 FLUX_TASK_RANK=4", "flux_ptC8HX", True, 4),
        ("FLUX_URI=local:///run/flux/local FLUX_JOB_ID=ƒX FLUX_TASK_LOCAL_ID=0", "fX", True, None),
        ("FLUX_URI=local:///run/flux/local", "", False, None),
    ],
)
def test_each_systems_variables_give_the_job_and_the_rank(variables, job, is_task, rank):
    given = dict(pair.split("=") for pair in variables.split())
    assert (batch_jobs.job_of(given), batch_jobs.is_task(given), batch_jobs.rank_of(given)) == (job, is_task, rank)


@pytest.fixture
def process_with(home):
    """Starts a process that has the variables given, and ends when its input is closed."""
    started = []

    def start(**variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(["sh", "-c", "echo; read _"], env=home.env | variables, **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.communicate()


def test_a_rank_knows_whether_its_daemon_would_end_with_its_step(process_with, monkeypatch, tmp_path):
    def why(group):
        (tmp_path / "cgroup").write_text(group)
        return environment.why_it_ends_with_the_step(tmp_path / "cgroup")

    monkeypatch.setenv("SLURM_JOB_ID", JOB)
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert "script is not on this host" in why("0::/")
    process_with(SLURM_JOB_ID=JOB)
    assert why("0::/") == why("0::/system.slice/slurmstepd.scope/job_5/step_batch/user/task_0") == ""
    for group in ("0::/system.slice/slurmstepd.scope/job_5/step_0/user/task_1", "6:freezer:/slurm/uid_9/job_5/step_12"):
        assert "control group" in why(group)


def test_under_flux_the_broker_stands_for_the_script(tmp_path):
    with socket.socket(socket.AF_UNIX) as broker:
        broker.bind(str(tmp_path / "local-0"))
        broker.listen()
        rank = {"FLUX_URI": f"local://{tmp_path}/local-0", "FLUX_ENCLOSING_ID": JOB, "FLUX_TASK_LOCAL_ID": "0"}
        assert batch_jobs.script_of(rank).pid == os.getpid()
    assert batch_jobs.script_of(rank) is None


@pytest.mark.slow
def test_a_jobs_daemon_keeps_its_flags_and_names_through_a_kill_and_a_drain_and_leaves_nothing_behind(
    home, process_with
):
    script = process_with(**(job := {"LSB_JOBID": JOB}))
    home.sockets.mkdir(0o700)
    for name in ("job-1x.sock.lock", "job-1x.sock.log"):  # An ended job's daemon was killed.
        (home.sockets / name).touch()
    (home.folder / "m.onnx").write_bytes(models.add(1))
    options = {"env": job | {"COTILE_LTS": "0"}, "cwd": home.folder}
    started = home.run(*COTILE, "start", "--lts", "--log", "log", "--cache-dir", "relative", **options)
    [first] = home.daemons()
    assert f"job-{JOB}.sock, pid {first.pid}; lts on" in started.stdout and not started.stderr
    assert json.loads((home.folder / "log").read_text().splitlines()[-1])["event"] == "serving"

    assert "running already" in home.run(*COTILE, "start", "--cache-dir=relative", "--lts", **options).stdout
    refused = home.run(*COTILE, "start", "--cache-dir=relative", "--max-batch", "3", **options)
    assert refused.returncode == 1 and "differs in 'lts', 'max_batch'" in refused.stderr
    [listed] = [each for each in json.loads(home.run(*COTILE, "daemons", "--json").stdout) if each["job"] == JOB]
    assert (listed["pid"], listed["address"]) == (first.pid, f"unix:{home.sockets}/job-{JOB}.sock")

    code = f"""
import os, cotile
from cotile_proto.v1.service_pb2 import DrainRequest, Request
with cotile.connect() as client:
    client.load("m.onnx", name="m")
    os.kill({first.pid}, 9)
    client._ask(Request(drain=DrainRequest()))
(client := cotile.connect()).model("m")
print(client.status()["policy"]["lts"], client.model("m").run({{"x": [1]}})["y"])"""
    assert home.python(code, **options) == "True [2.]"
    [last] = home.daemons()
    script.communicate()
    until(lambda: not alive(last.pid))
    assert not list(home.sockets.iterdir()) and not list(home.folder.glob("**/names-v1"))


def test_without_the_script_a_daemon_ends_with_the_last_rank_and_says_so(home, process_with):
    other = process_with(**(rank := {"PBS_JOBID": f"{JOB}.head", "PALS_LOCAL_RANKID": "0"}))
    done = home.run(sys.executable, "-W", "error", "-c", "import cotile; cotile.connect().close()", env=rank)
    assert done.returncode == 0 and "will end with this step" in done.stderr
    [daemon] = home.daemons()
    assert f"pid {daemon.pid}" in home.run(*COTILE, "wait", env=rank).stdout
    other.communicate()
    until(lambda: not alive(daemon.pid))
    assert not list(home.sockets.iterdir())


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("start --max-batch many", 78, "--max-batch"),
        ("start --ltss", 2, "--ltss"),
        ("wait --timeout 0", 1, "no daemon was ready"),
    ],
)
def test_where_no_daemon_comes_the_command_says_why(home, words, status, said):
    done = home.run(*COTILE, *words.split())
    assert done.returncode == status and said in done.stderr and not home.daemons()
