"""What each caller may do, where the daemon's user is not root."""

import os

import pytest

from cotile import PermissionDenied
from cotiled.config.settings import Settings
from cotiled.front.identity import Identity

SETTINGS = Settings(administrators=["7", "@70"], native_code=["8", "@80"])


@pytest.mark.parametrize(
    ("caller", "manages", "trusted"),
    [
        (Identity(500), True, True),
        (Identity(0), True, False),
        (Identity(7), True, False),
        (Identity(8), False, True),
        (Identity(9, groups=frozenset({70, 80})), True, True),
        (Identity(70, groups=frozenset({7, 8})), False, False),
        (Identity(), False, False),
    ],
    ids=["own", "root", "administrator", "trusted", "by groups", "uids are not gids", "guest"],
)
def test_managing_and_native_code_are_granted_separately(monkeypatch, caller, manages, trusted):
    monkeypatch.setattr(os, "geteuid", lambda: 500)
    assert caller.is_administrator(SETTINGS) == manages
    if trusted:
        caller.require_trust(SETTINGS, "a kernel")
    else:
        with pytest.raises(PermissionDenied, match="native_code"):
            caller.require_trust(SETTINGS, "a kernel")
