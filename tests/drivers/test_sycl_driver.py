import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not find_spec("dpctl"), reason="needs cotile[sycl]")
@pytest.mark.slow
def test_the_bare_driver_in_a_process_of_its_own():
    """OpenCL reads its settings once in a process, and another test's library may have had it do so here."""
    cases = Path(__file__).parent / "sycl/driver_cases.py"
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout
