"""Who may connect, and who may do what, with real other users."""

import json
import os
import stat

import pytest

from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")

USERS, ADMINS = 61000, 61001
ORDINARY, ADMIN, BY_GROUP, TRUSTED, STRANGER = range(62000, 62005)

#: Imports first: the interpreter may live where the other user cannot read.
AS_USER = """
import json, os, sys, encodings.idna, numpy as np, cotile, cotile._transport.grpc.link, grpc, grpc._channel
from cotile_proto.v1.service_pb2 import CacheRequest, Request, StopRequest
uid, groups, transport, deeds, mine, other = json.loads(sys.argv[1])
mine, other = bytes.fromhex(mine), bytes.fromhex(other)
with cotile.connect(transport="direct") as client:
    client.load(other).run({"x": np.zeros(1, np.float32)})
os.setgroups(groups); os.setgid(uid); os.setuid(uid)
def attempt(code):
    try:
        exec(code, globals())
        return "done"
    except (cotile.Error, grpc.RpcError) as error:
        return f"{type(error).__name__}: {error}"
def unary(method):
    return grpc.insecure_channel(os.environ["COTILE_ADDRESS"]).unary_unary("/cotile.v1.Cotile/" + method)(b"")
print(json.dumps([attempt(code) for code in [f"client = cotile.connect(transport={transport!r})", *deeds]]))
"""

MANAGING = [
    "client.policy(sync_each_submission=False)",
    "client._ask(Request(cache=CacheRequest(action=CacheRequest.PRUNE, keep_bytes=1 << 40)))",
    "client.load(mine, 'shared')",
    "client.rollback('shared')",
    "client.unload('shared')",
]


def act(daemon, uid, groups, *deeds, transport="direct"):
    """How connecting and then each deed ended."""
    arguments = [uid, groups, transport, deeds, models.add(1).hex(), models.add(2).hex()]
    ended = daemon.python("-c", AS_USER, json.dumps(arguments))
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


@pytest.fixture(scope="module")
def shared():
    flags = ["--socket-group", USERS, "--administrators", f"{ADMIN},@{ADMINS}", "--native-code", TRUSTED]
    with Daemon(*flags) as own:
        own.folder.chmod(0o755)
        yield own
        assert not internal_errors(own)


@pytest.fixture(autouse=True)
def named(shared):
    with shared.connect() as client:
        client.load(models.add(2), "shared")


def test_the_group_may_connect_and_nobody_else(shared):
    for path in (shared.socket, f"{shared.socket}.direct"):
        assert (stat.S_IMODE(os.stat(path).st_mode), os.stat(path).st_gid) == (0o660, USERS)
    refused, by_grpc = act(shared, STRANGER, [], "unary('GetStatus')")
    assert refused.startswith("PermissionDenied") and "join its group" in refused
    assert "Permission denied" in by_grpc


def test_an_ordinary_user_runs_models_and_manages_nothing(shared, transport):
    allowed = [
        "assert client.model('shared').run({'x': np.zeros(1, np.float32)})['y'] == 2",
        "assert client.load(mine, 'own').run({'x': np.zeros(1, np.float32)})['y'] == 1",
        "assert (os.getpid(), uid) in [(c['pid'], c['uid']) for c in client.status()['clients']]",
    ]
    denied = [*MANAGING, "client._ask(Request(stop=StopRequest()))", "unary('Stop')"]
    denied += ["unary('Drain')", "unary('Disconnect')"]
    outcomes = act(shared, ORDINARY, [USERS], *allowed, *denied, transport=transport)
    assert outcomes[:4] == ["done"] * 4
    assert all("those in its setting `administrators`" in outcome for outcome in outcomes[4:]), outcomes


@pytest.mark.parametrize(
    ("uid", "groups", "transport"), [(ADMIN, [USERS], "grpc"), (BY_GROUP, [USERS, ADMINS], "direct")]
)
def test_an_administrator_manages(shared, uid, groups, transport):
    assert set(act(shared, uid, groups, *MANAGING, transport=transport)) == {"done"}
    assert shared.events("a name was removed")[-1]["user"] == f"uid-{uid}"


def test_whoever_gave_a_name_may_change_it_even_after_an_administrator_has(shared):
    changes = ["client.load(mine, 'hers')", "client.rollback('hers')", "client.unload('hers')"]
    assert act(shared, ORDINARY, [USERS], changes[0]) == ["done"] * 2
    with shared.connect() as client:
        client.load(models.add(2), "hers")
    assert json.loads((shared.cache / "names-v1/hers.json").read_text())["owner"] == f"uid-{ORDINARY}"
    assert all("the user who gave it" in outcome for outcome in act(shared, STRANGER, [USERS], *changes)[1:])
    assert act(shared, ORDINARY, [USERS], *changes) == ["done"] * 4


def test_another_users_model_is_not_shown_and_its_digest_opens_nothing(shared):
    with shared.connect() as client, client.load(models.add(7)) as secret:
        by_digest = f"Request(load=dict(source=dict(main=dict(digest={secret.digest!r}, size={len(models.add(7))}))))"
        deeds = [
            f"assert {secret.digest!r} not in str(client.status())",
            f"assert client._ask({by_digest}).need.digests",
        ]
        assert set(act(shared, ORDINARY, [USERS], *deeds)) == {"done"}


def test_another_users_shared_buffer_is_not_there_and_its_name_is_free(shared):
    with shared.connect() as client, client.alloc(4) as table:
        table.share("lookup")
        deeds = [
            "assert 'lookup' not in str(client.status())",
            "client.open_buffer('lookup', timeout=0)",
            "own = client.alloc(9); own.share('lookup'); assert client.open_buffer('lookup').shape == (9,)",
        ]
        outcomes = [outcome.partition(":")[0] for outcome in act(shared, ORDINARY, [USERS], *deeds)]
        assert outcomes == ["done", "done", "Timeout", "done"]


def test_native_code_is_for_those_named_and_not_even_for_administrators(shared):
    context = models.parse(
        'g (float[1] x) => (float[1] y) { y = com.microsoft.EPContext <ep_cache_context = "code", '
        'embed_mode = 1, source = "QNNExecutionProvider"> (x) }'
    )
    load = f"client.load({context!r})"
    assert "those in its setting `native_code`" in act(shared, ADMIN, [USERS], load)[1]
    assert "PermissionDenied" not in act(shared, TRUSTED, [USERS], load)[1]


def test_a_private_socket_admits_no_other_user(daemon):
    daemon.folder.chmod(0o755)
    try:
        refused, by_grpc = act(daemon, ORDINARY, [USERS], "unary('GetStatus')")
    finally:
        daemon.folder.chmod(0o700)
    assert refused.startswith("PermissionDenied") and "Permission denied" in by_grpc
