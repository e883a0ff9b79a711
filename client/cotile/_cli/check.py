"""`cotile check`."""

import json
import textwrap
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from cotile._cli.common import Address, Device, Json
from cotile._cli.formats import describe_facts, describe_policy, format_duration
from cotile_proto.errors import InvalidArgument, Timeout
from cotile_proto.options import choice
from cotile_proto.text import format_size, parse_seconds, printable

_WIDTH, _LABEL = 80, 11
#: A driver's error can be pages long. `--json` has all of it.
_MOST_LINES = 12


def check(
    device: Device = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="buffers|models|kernels", help="Run only these groups of cases.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long one case may take.")] = "120s",
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Test that a device computes rightly, and measure it. Exits with 1 unless it does."""
    from cotile._check.case import Hung
    from cotile._check.rigs import RIGS
    from cotile._check.runner import FAILED, PASSED, Check

    groups = {choice("--only", word, map(str.upper, RIGS)).lower() for word in only or RIGS}
    if not 0 < (seconds := parse_seconds("--timeout", timeout)) <= 86400:
        raise InvalidArgument(f"--timeout must be more than 0 and at most 24h, not {timeout!r}")
    warnings.filterwarnings("ignore", ".* fall back from ")  # The report names those nodes.
    try:
        checking = Check(address, device, seconds)
    except Hung as error:
        raise Timeout(f"the device could not be opened: {error}; see `cotile doctor`, or raise --timeout") from None
    if as_json:
        list(checking.run(groups))
        print(json.dumps(report := checking.report(), indent=2))
    else:
        _introduce(checking.about)
        group = None
        for result in checking.run(groups):
            if group != (group := result.group):
                print(f"\n{group.capitalize()}")
            outcome = result.outcome.upper() if result.outcome == FAILED else result.outcome
            _line(f"  {outcome}", result.name.replace("_", " ").replace("numpy", "NumPy"))
            _line("", result.detail and f"({result.detail})")
        _conclude(report := checking.report())
    raise typer.Exit(report["verdict"] != PASSED)


def _line(label: str, text: str) -> None:
    indents: dict[str, Any] = {"initial_indent": label.ljust(_LABEL), "subsequent_indent": " " * _LABEL}
    for line in textwrap.wrap(
        printable(text, keep="\n"),
        _WIDTH,
        max_lines=_MOST_LINES,
        break_on_hyphens=False,
        break_long_words=False,
        **indents,
    ):
        print(line, flush=True)


def _introduce(about: Mapping[str, Any]) -> None:
    device = about["device"]
    _line("device", f"{device['name']} ({device['type']}): {device['description']}")
    _line("can do", ", ".join(device["capabilities"]))
    _line("limits", describe_facts(device["limits"]))
    _line("details", describe_facts(device["details"]))
    _line("versions", ", ".join(f"{name} {version}" for name, version in about["versions"].items()))
    _line("policy", describe_policy(about["policy"]))
    _line("transport", f"{about['transport']}; other clients of the device: {about['other_clients']}")


def _conclude(report: Mapping[str, Any]) -> None:
    measured, counts = report["measurements"], Counter(result["outcome"] for result in report["results"])
    times = {what: measured.get(f"{what}_seconds") for what in ("run", "launch")}
    rates = {what: measured.get(f"{what}_bytes_per_second") for what in ("write", "read")}
    print()
    _line("latency", ", ".join(f"{what} {format_duration(time)}" for what, time in times.items() if time))
    _line("bandwidth", ", ".join(f"{what} {format_size(rate)}/s" for what, rate in rates.items() if rate))
    _line("cases", ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "skipped", "failed")))
    verdicts = {"failed": "FAILED", "unchecked": "UNCHECKED: no model or kernel was run"}
    _line("verdict", f"{verdicts.get(report['verdict'], report['verdict'])}, in {report['seconds']:.0f} s")
