"""A job's daemon under a real Slurm. `make test-slurm` runs this, as root."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from tests import models
from tests.daemon import until
from tests.slurm.cluster import Cluster

ROOT = Path(__file__).parents[2]
ONE_HOST, SEVERAL_HOSTS = re.findall(
    r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs/batch-jobs.md").read_text(), re.DOTALL
)
WARNING = "will end with this step"
#: Prints what a rank sees of its daemon.
PROBE = """
import json, os, sys, cotile, psutil
client = cotile.connect()
status = client.status()
daemon = psutil.Process(status["pid"])
[me] = [each for each in status["clients"] + cotile.connect().status()["clients"] if each["pid"] == os.getpid()]
seen = dict(host=os.uname().nodename, pid=daemon.pid, cores=daemon.cpu_affinity(), job=me["job"], rank=me["rank"])
seen |= dict(gpus=daemon.environ().get("CUDA_VISIBLE_DEVICES"), own_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
sys.stdout.write(json.dumps(seen | dict(own_cores=sorted(os.sched_getaffinity(0)))) + "\\n")
"""


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("this needs root, and a machine that allows namespaces")
    if len(os.sched_getaffinity(0)) < max(os.cpu_count(), 2):
        pytest.skip("this needs a machine of at least two cores, and all of them")
    if platform.machine() != "x86_64":
        pytest.skip("the packages are unpacked only on x86-64")
    own = Cluster()
    try:
        own.start()
        (own.folder / "examples").symlink_to(ROOT / "examples")
        (own.folder / "model.onnx").write_bytes(models.add(0.5))
        (own.folder / "probe.py").write_text(PROBE)
        yield own
    finally:
        own.close()


@pytest.fixture(autouse=True)
def nothing_is_left(cluster):
    yield
    until(lambda: not cluster.leftovers())


def reports(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def log_of(cluster, job):
    return reports((cluster.folder / f"cotiled-{job}.log").read_text())


@pytest.mark.parametrize(("script", "hosts"), [(ONE_HOST, 1), (SEVERAL_HOSTS, 2)], ids=["one host", "two hosts"])
def test_the_manuals_script_serves_every_rank_from_its_hosts_daemon_under_lts(cluster, script, hosts):
    output = cluster.finish(job := cluster.submit(script, "--gpus-per-node=2"))
    ranks, log = list(range(2 * hosts)), log_of(cluster, job)
    assert sorted((each["rank"], each["outputs"]["y"]) for each in reports(output)) == [(n, [1.5, 2.5]) for n in ranks]
    assert WARNING not in output
    assert [entry["lts"] for entry in log if entry["event"] == "serving"] == [True] * hosts
    began = [(entry["job"], entry["rank"]) for entry in log if entry["event"] == "a client began work"]
    assert sorted(began) == [(job, rank) for rank in ranks]
    assert not [entry for entry in log if entry["level"] != "info"]


def test_a_daemon_that_a_narrow_step_starts_has_the_jobs_cores_and_gpus_and_lasts_as_long_as_the_job(cluster):
    script = "#!/bin/sh\nsrun --ntasks=1 --cpus-per-task=1 --gpus-per-node=1 --exact python probe.py\npython probe.py"
    output = cluster.finish(job := cluster.submit(script, "--nodes=1 --ntasks=2 --gpus-per-node=2"))
    step, later = reports(output)
    assert (len(step["own_cores"]), step["own_gpus"], step["job"], step["rank"]) == (1, "0", job, 0)
    assert (step["pid"], step["cores"], step["gpus"]) == (later["pid"], later["own_cores"], "0,1")
    assert later["rank"] is None and WARNING not in output


def test_on_another_host_a_ranks_daemon_has_the_whole_steps_share_and_says_that_it_ends_with_it(cluster):
    script = "#!/bin/sh\nsrun --gpus-per-task=1 python probe.py\nsleep 600"
    job = cluster.submit(script, "--nodes=2 --ntasks-per-node=2 --gpus-per-task=1")
    seen = until(lambda: found if len(found := reports(cluster.output(job))) == 4 else None, 90)
    there = [each for each in seen if each["host"] == "n2"]
    assert sorted(each["own_gpus"] for each in there) == ["0", "1"]
    cores = sorted({core for each in there for core in each["own_cores"]})
    assert [(each["gpus"], each["cores"]) for each in there] == [("0,1", cores)] * 2
    assert re.findall(rf"daemon on (\w+) {WARNING}", cluster.output(job)) == ["n2"]
    until(lambda: cluster.run("cotile daemons --json", "n2") == "[]")
    assert [each["job"] for each in json.loads(cluster.run("cotile daemons --json", "n1"))] == [job]
    cluster.run(f"scancel {job}")
    cluster.finish(job, "CANCELLED")


def test_a_daemon_on_a_socket_of_its_own_ends_with_the_job_too(cluster):
    assert "is ready" in cluster.finish(cluster.submit("#!/bin/sh\ncotile start --socket elsewhere/s"))
    until(lambda: not (cluster.folder / "elsewhere/s").exists())


def test_jobs_side_by_side_have_their_own_daemons_cores_and_names_and_pass_none_on(cluster):
    script = """#!/bin/sh -e
cotile start
cotile load model.onnx --name m$SLURM_JOB_ID
python probe.py
until [ -e go ]; do sleep 0.1; done
cotile status --json > status-$SLURM_JOB_ID
"""
    options = "--nodelist=n1 --ntasks=1 --gpus=1"
    jobs = [cluster.submit(script, options) for _ in range(2)]
    first, second = (until(lambda job=job: reports(cluster.output(job)), 90)[0] for job in jobs)
    assert first["cores"] == first["own_cores"] != second["cores"] and {first["gpus"], second["gpus"]} == {"0", "1"}
    listed = json.loads(cluster.run("cotile daemons --json"))
    assert {each["job"]: each["pid"] for each in listed} == {jobs[0]: first["pid"], jobs[1]: second["pid"]}
    (cluster.folder / "go").touch()
    for job in jobs:
        cluster.finish(job)
    cluster.finish(later := cluster.submit(script, options))
    for job in (*jobs, later):
        status = json.loads((cluster.folder / f"status-{job}").read_text())
        assert [model["names"] for model in status["models"]] == [[f"m{job}"]] and not status["warnings"]
