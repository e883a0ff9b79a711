"""Who can reach the HTTP server, and how much they can make it hold. Every daemon here listens on loopback."""

import json
import os
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

import pytest

import cotile
from cotiled.config import load
from cotiled.config.settings import Settings
from tests import certificates, models
from tests.daemon import Daemon, until
from tests.kserve.support import HTTP, document, fetch, http_address, name

TOKEN = {"Authorization": f"Bearer {certificates.TOKEN}"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Sec-Fetch-Site": "none"}, 200),
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "example.org:8000", "Origin": "http://example.org:8000", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.example.org"}, 403),
        ({"Host": "localhost.example.org"}, 403),
    ],
    ids=str,
)
def test_a_web_page_cannot_reach_it(served, headers, status):
    assert fetch(served, "/v2/health/live", None, headers)[0] == status
    assert fetch(served, "/v2/models/add/infer", document(), headers | {"Content-Type": "text/plain"})[0] == status


def test_the_token_and_client_certificates_are_demanded_as_on_grpc(start, tmp_path):
    keys = certificates.make(tmp_path)
    flags = {"tls-cert": "server.pem", "tls-key": "server.key", "tls-client-ca": "ca.pem", "token-file": "token"}
    daemon = start(*HTTP, *(f"--{flag}={keys / file}" for flag, file in flags.items()))

    def status(path, headers, holder="client"):
        context = ssl.create_default_context(cafile=keys / "ca.pem")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if holder:
            context.load_cert_chain(keys / f"{holder}.pem", keys / f"{holder}.key")
        with closing(HTTPSConnection(http_address(daemon), context=context, timeout=30)) as connection:
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

    assert status("/v2", TOKEN) == status("/v2", TOKEN | {"Host": "gpu1.example.org"}) == 200
    assert status("/v2/health/live", {}) == status("/v2/health/ready", {}) == 200
    assert status("/v2", {}) == status("/v2/models/stats", {"Authorization": "Bearer \xff"}) == 401
    assert status("/v2", TOKEN | {"Origin": "https://example.org"}) == 403
    for refused in (
        lambda: status("/v2", TOKEN, None),
        lambda: status("/v2", TOKEN, "stranger"),
        lambda: fetch(daemon, "/v2"),
    ):
        with pytest.raises((OSError, HTTPException)):
            refused()
    assert daemon.stop() == 0


def test_it_does_not_start_unguarded_without_its_extra_or_on_a_taken_port(served, monkeypatch):
    with pytest.raises(cotile.InvalidArgument, match=r"http_listen: .* beyond loopback, which needs TLS"):
        load.consistent(Settings(http_listen="0.0.0.0:8000"))
    with closing(Daemon("--http-listen", http_address(served))) as second:
        failed = subprocess.run(second.command, capture_output=True, text=True, timeout=60)
    assert failed.returncode == os.EX_CONFIG and failed.stderr.endswith("address already in use\n")
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(cotile.InvalidArgument, match=r"aiohttp is not installed; run: .*\[http\]"):
        load.consistent(Settings(http_listen="127.0.0.1:8000"))


def test_connections_and_unfinished_bodies_count_against_their_sender(start):
    daemon = start(*HTTP, "--max-user-connections", 3, "--max-client-memory", "1MiB")
    name(daemon, add=models.add())
    padded = json.dumps(document()).ljust(60_000)

    def error():
        with suppress(ConnectionError):
            return fetch(daemon, "/v2/models/add/infer", padded)[1].get("error", "none")
        return ""

    def half_a_body_counts(connection):
        """It is itself refused if it meets the other request's body, so it is sent afresh each time."""
        connection.close()
        with suppress(ConnectionError):
            connection.request("POST", "/v2/models/add/infer", bytes(1_000_000), {"Content-Length": "2000000"})
        time.sleep(0.1)
        return "max_client_memory" in error()

    with ExitStack() as stack:
        connections = [stack.enter_context(closing(HTTPConnection(http_address(daemon)))) for _ in range(3)]
        until(lambda: half_a_body_counts(connections[0]))
        for connection in connections[1:] * 10:
            if "max_user_connections" not in error():
                connection.close()
                time.sleep(0.05)
                connection.connect()
        assert "max_user_connections (3)" in error()
    until(lambda: error() == "none")
