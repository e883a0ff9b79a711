"""Who the clients are, ending one of them, and draining the daemon."""

import os
import pwd
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import cotile
from cotile_proto.v1.service_pb2 import DisconnectRequest, Request
from tests import models
from tests.daemon import until


def test_status_top_and_the_log_show_a_clients_user_job_and_rank(daemon, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in {"SLURM_JOB_ID": "4711", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}.items():
            patch.setenv(name, value)
        client = daemon.connect("cpu")
    with client:
        wanted = f" {os.getpid()} {pwd.getpwuid(os.geteuid()).pw_name} 4711 0 "
        for command in (["status"], ["top", "--interval", "0.1"]):
            assert wanted in " ".join(daemon.cli(*command).stdout.split())
    [began] = [entry for entry in daemon.events("a client began work") if entry.get("job") == "4711"]
    assert (began["user"], began["client_pid"], began["rank"]) == (f"uid-{os.geteuid()}", os.getpid(), 0)


def test_a_disconnected_client_loses_its_work_and_stays_out_and_the_others_go_on(daemon, transport):
    def clients():
        return {each["id"]: each for each in other.status()["clients"]}

    with daemon.connect("cpu") as other, ThreadPoolExecutor(1) as pool:
        before = clients()
        with daemon.connect("cpu", transport) as client:
            endless = pool.submit(client.load(models.COUNT).run, models.count(models.FOREVER))
            [target] = until(
                lambda: [n for n, each in clients().items() if n not in before and each["usage"]["queued"]]
            )
            assert f"disconnected client {target}" in daemon.cli("disconnect", target).stdout
            for call in (lambda: endless.result(30), client.status):
                with pytest.raises(cotile.PermissionDenied, match="an administrator has disconnected this client"):
                    call()
            assert target not in clients()
        until(lambda: not any(device["usage"]["queued"] for device in other.status()["devices"]))
        assert other.load(models.add(1)).run({"x": [1]})["y"] == [2]
        with pytest.raises(cotile.NotFound, match=f"no client {target}"):
            other._ask(Request(disconnect=DisconnectRequest(client=target)))


def test_a_drain_serves_the_present_clients_and_newcomers_wait_for_the_next_daemon(start):
    daemon = start()
    present, onlooker = daemon.connect("cpu"), daemon.connect()
    stuck = daemon.spawn("import cotile; client = cotile.connect(device='cpu'); print(); input()")
    try:
        stuck.stdout.readline()
        stuck.send_signal(signal.SIGSTOP)
        late = daemon.cli("drain", "--timeout", "0")
        assert late.returncode == 1 and "goes on draining" in late.stderr
        command = [sys.executable, "-m", "cotile", "drain", "--address", daemon.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as drain, ThreadPoolExecutor(1) as pool:
            try:
                assert "draining" in drain.stdout.readline()
                status = onlooker.status()
                assert status["draining"] and [each["kind"] for each in status["warning_details"]] == ["drain"]
                with grpc.insecure_channel(daemon.address) as channel:
                    assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING
                with pytest.raises(cotile.Unavailable, match="draining"):
                    daemon.connect("cpu", reconnect=0)
                patient = pool.submit(lambda: onlooker.load(models.add(2)).run({"x": [1]})["y"])
                assert present.load(models.add(1)).run({"x": [1]})["y"] == [2]
                present.close()
                assert "disconnected" in daemon.cli("disconnect", "--pid", stuck.pid).stdout
                assert daemon.process.wait(30) == drain.wait(30) == 0
            finally:
                drain.kill()
            assert not patient.done()
            daemon.start()
            assert patient.result(30) == [3]
    finally:
        stuck.kill()
        stuck.communicate()
        onlooker.close()
