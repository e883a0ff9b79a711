"""Certificates and a token, for a daemon on loopback."""

import subprocess

import pytest

TOKEN = "a-token-of-some-length"


def make(folder):
    """An authority with a server and a client certificate, and a stranger that signs its own."""
    for name in ("ca", "stranger", "server", "client"):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -days 2"
        command += f" -keyout {name}.key -out {name}.pem -addext subjectAltName=IP:127.0.0.1"
        if name in ("server", "client"):
            command += " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
        try:
            subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        except FileNotFoundError:
            pytest.skip("openssl is not installed")
    (folder / "token").write_text(TOKEN + "\n")
    return folder
