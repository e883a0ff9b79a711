"""sync-each-submission, however it is asked for. Work that waits for events is in the conformance suite."""

from contextlib import nullcontext

import pytest

import cotile
from tests.tile.rigs import KernelRig, needs, two_cores, value

pytestmark = [needs("sycl:cpu"), two_cores]


def check_passing(holder, passer, *, allowed, block=nullcontext):
    """One client's launch is submitted while another's runs. Either it passes that, or it waits for it."""
    first, second = KernelRig(holder), KernelRig(passer)
    x, queue = second.buffer(), passer.queue()
    second.step(queue, x, x).wait(30)
    with first.hold(holder.queue()):
        with block():
            event = second.step(queue, x, x)
        if allowed:
            event.wait(30)
        else:
            with pytest.raises(cotile.Timeout):
                event.wait(0.15)
    assert value(x) == 2


def test_the_daemons_flag_keeps_every_submission_apart_and_implies_no_lts(daemon_with):
    daemon = daemon_with("--sync-each-submission")
    assert daemon.status()["policy"] == {"lts": False, "sync_each_submission": True}
    with daemon.connect("sycl:cpu") as one, daemon.connect("sycl:cpu") as other:
        check_passing(one, other, allowed=False)


def test_the_owner_switches_it_while_the_daemon_runs(daemon_with):
    daemon = daemon_with()
    with daemon.connect("sycl:cpu") as one, daemon.connect("sycl:cpu") as other:
        check_passing(one, other, allowed=True)
        try:
            assert daemon.cli("policy", "--sync-each-submission", "ON").returncode == 0
            assert daemon.status()["policy"]["sync_each_submission"]
            check_passing(one, other, allowed=False)
        finally:
            one.policy(sync_each_submission=False)
        check_passing(one, other, allowed=True)


@pytest.mark.parametrize("how", ["argument", "COTILE_SYNC_EACH_SUBMISSION", "ONEAPI_SYNC_EACH_SUBMISSION"])
def test_a_client_that_asks_gets_it_for_its_own_work_from_a_daemon_without_it(daemon_with, monkeypatch, how):
    daemon = daemon_with()
    with daemon.connect("sycl:cpu") as other:
        monkeypatch.setenv(how, "on")
        with daemon.connect("sycl:cpu", sync_each_submission=True if how == "argument" else None) as careful:
            check_passing(careful, other, allowed=False)
            check_passing(other, careful, allowed=False)


def test_a_with_block_covers_the_submissions_made_inside_it(daemon_with, transport):
    daemon = daemon_with()
    with daemon.connect("sycl:cpu") as other, daemon.connect("sycl:cpu", transport) as client:
        check_passing(other, client, allowed=False, block=client.sync_each_submission)
        check_passing(other, client, allowed=True)
