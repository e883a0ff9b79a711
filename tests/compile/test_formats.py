"""What version 1 of each format put on disk must stay readable. The files in stored/ are never made again."""

import json
import os
import shutil
from pathlib import Path

from cotile_proto import blobs
from tests import models
from tests.compile.support import check, total

STORED = Path(__file__).with_name("stored")


def test_a_stored_package_loads(daemon):
    with daemon.connect() as client:
        check(client.load(STORED / "package"))


def test_a_stored_cache_entry_and_a_stored_model_are_recognised(daemon):
    """An entry's key holds the CPU, so this one can be checked and not hit."""
    shutil.copytree(STORED / "entry", daemon.cache / "compiled-v1" / ("0" * 64))
    found = {entry["key"]: entry for entry in json.loads(daemon.cli("cache", "verify", "--json").stdout)["entries"]}
    assert [found["0" * 64][fact] for fact in ("label", "kind", "damage")] == ["net.onnx", "source_model", ""]

    model = models.matmul(seed=61)
    folder = daemon.cache / "models-v1" / blobs.of_bytes(model).digest
    (folder / "owners").mkdir(parents=True)
    for name, data in (("lock", b""), ("data", model), (f"owners/uid-{os.geteuid()}", b"")):
        (folder / name).write_bytes(data)
    before = total(daemon, "uploaded_bytes")
    with daemon.connect() as client:
        check(client.load(model), seed=61)
    assert total(daemon, "uploaded_bytes") == before
