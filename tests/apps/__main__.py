"""Real packages, plain and under `cotile exec`: `python -m tests.apps [--light] [--publish] [NAME...]`."""

import argparse
import os
import sys
from importlib import metadata

from benchmarks.figures import publish, row
from tests.apps.cases import CASES
from tests.apps.check import Failed, check

HEADING = "| package | version | what ran | where | result |\n|---|---|---|---|---|"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.apps", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Run only the programs whose names start with these.")
    parser.add_argument("--light", action="store_true", help="Run only the programs that need no PyTorch.")
    parser.add_argument("--publish", action="store_true", help="Write the table to docs/migrating.md.")
    arguments = parser.parse_args()
    cases = [case for case in CASES if case.light or not arguments.light]
    for name in arguments.names:
        if not any(case.name.startswith(name) for case in cases):
            parser.error(f"{name!r} is none of {', '.join(sorted({case.name for case in cases}))}")
    cases = [case for case in cases if case.name.startswith(tuple(arguments.names) or "")]
    if arguments.publish and cases != CASES:
        parser.error("--publish writes the whole table, so it needs every program")

    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    print(HEADING)
    rows, failures = [], []
    for case in cases:
        try:
            runs = check(case)
            where = f"{runs} run{'s' * (runs > 1)} served" + (case.in_process and f"; {case.in_process} in-process")
            result = "bit-identical"
        except Failed as error:
            where, result = "", "**failed**"
            failures.append(f"\n{case.name} ({case.what}): {error}")
        rows.append(row(case.package, metadata.version(case.package), case.what, where, result))
        print(rows[-1], flush=True)
    if arguments.publish:
        publish("packages", "\n".join([HEADING, *rows]))
    sys.exit("\n".join(failures) or 0)


main()
