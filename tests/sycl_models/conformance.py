"""ONNX's numeric node cases on a sycl device: `python -m tests.sycl_models.conformance [--sample N] [DAEMON FLAGS]`.

Of the cases that onnxruntime passes, at least 70% must be right and the rest refused.
"""

import argparse
import random
import re
import sys
from collections import defaultdict

from onnx import TensorProto

import cotile
from tests import conformance
from tests.daemon import Daemon


def is_numeric(case):
    ports = (*case.model.graph.input, *case.model.graph.output)
    return all(port.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING) for port in ports)


def counted(cases, count=None):
    """The cases that count: all, or so many drawn with a fixed seed."""
    cases = [case for case in cases if is_numeric(case)]
    random.Random(0).shuffle(cases)
    return [
        case for case, _ in zip(filter(conformance.passes_in_process, cases), range(count or len(cases)), strict=False)
    ]


def outcome(case, client):
    """Whether it is right, refused or wrong, and why."""
    try:
        with client.load(case.model.SerializeToString()) as model:
            right = conformance._passes(case, lambda feeds: list(model.run(feeds).values()))
    except (cotile.Unsupported, cotile.CompileError) as error:
        return "wrong" if "the compile process" in str(error) else "refused", str(error)  # A crash is no refusal.
    except cotile.Error as error:
        return "wrong", repr(error)
    return ("right", "") if right else ("wrong", "another answer")


def check(cases, client, show=lambda *_: None):
    """The cases' names, by outcome."""
    names = defaultdict(list)
    for case in cases:
        verdict, why = outcome(case, client)
        names[verdict].append(case.name)
        show(verdict, case.name, why)
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="Only this many cases, drawn with a fixed seed.")
    parser.add_argument("--only", default="", help="Only the cases whose names match this regular expression.")
    parser.add_argument("--device", default="sycl:cpu")
    arguments, flags = parser.parse_known_args()
    cases = counted(
        [case for case in conformance.all_cases() if re.search(arguments.only, case.name)], arguments.sample
    )
    with Daemon(*flags) as daemon, daemon.connect(arguments.device) as client:
        names = check(cases, client, lambda verdict, *rest: verdict == "right" or print(verdict, *rest, flush=True))
    right, refused, wrong = (len(names[verdict]) for verdict in ("right", "refused", "wrong"))
    print(f"Of {len(cases)} cases, {right} are right ({right / len(cases):.0%}), {refused} refused and {wrong} wrong.")
    sys.exit(bool(wrong) or right < 0.7 * len(cases))


if __name__ == "__main__":
    main()
