"""Earlier releases, installed from the git history."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST = "04f8249"
#: Every release's commit, oldest first.
ALL = (FIRST,)


def in_history(commit: str) -> bool:
    return not subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode


def install(commit: str, folder: Path) -> dict[str, str]:
    """Installs a release into `folder`, and returns the variables that make this Python use it."""
    archive, site = folder / "cotile.tar", folder / "site"
    subprocess.run(["git", "archive", "--prefix=cotile/", "-o", archive, commit], cwd=ROOT, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, archive], check=True, capture_output=True)
    return {"PYTHONPATH": str(site)}
