"""ONNX's node test cases, through a daemon on both transports: `python -m tests.conformance [--sample N]`.

A case counts if onnxruntime passes it in-process: by `session.run`, or, for the types that that cannot
take or give (bf16, fp8, int4 and the like), bound to raw memory.
"""

import argparse
import ctypes
import os
import random
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.daemon import Daemon

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort


def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return np.asarray(value) if isinstance(value, np.generic) else value


def _is_exotic(value):
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def has_exotic_types(case):
    return any(_is_exotic(_plain(value)) for values in case.data_sets[0] for value in values)


def _matches(got, expected, case):
    if isinstance(expected, list):
        same_length = isinstance(got, list) and len(got) == len(expected)
        return same_length and all(_matches(*pair, case) for pair in zip(got, expected, strict=True))
    if expected is None or got is None:
        return got is expected
    expected = np.asarray(expected)
    if not isinstance(got, np.ndarray) or got.shape != expected.shape:
        return False
    if expected.dtype.kind in "OU":
        return got.tolist() == expected.tolist()
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    with np.errstate(all="ignore"):
        wide = got.astype(np.float64), expected.astype(np.float64)
        return got.dtype == expected.dtype and np.allclose(*wide, rtol, case.atol, equal_nan=True)


def _run_bound(session, feeds):
    """ONNX's own helpers pack and unpack the values, so that none of cotile's code is in the reference."""
    values = {}
    for name, array in feeds.items():
        tensor = numpy_helper.from_array(array)
        values[name] = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
        ctypes.memmove(values[name].data_ptr(), tensor.raw_data, len(tensor.raw_data))
    results = []
    for value in session.run_with_ort_values(None, values):
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        results.append(numpy_helper.to_array(helper.make_tensor("", value.element_type(), value.shape(), raw, True)))
    return results


def _passes(case, run):
    names = [port.name for port in case.model.graph.input]
    return all(
        _matches(run(dict(zip(names, map(_plain, inputs), strict=False))), _plain(list(outputs)), case)
        for inputs, outputs in case.data_sets
    )


def passes_in_process(case):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(case.model.SerializeToString(), options, ["CPUExecutionProvider"])
        bound = has_exotic_types(case)
        return _passes(case, lambda feeds: _run_bound(session, feeds) if bound else session.run(None, feeds))
    except Exception:
        return False


def check(cases, daemon):
    """Returns how many cases counted, by kind, and a line for each failure."""
    counted, failures = Counter(), []
    with daemon.connect(transport="direct") as direct, daemon.connect(transport="grpc") as grpc:
        for case in filter(passes_in_process, cases):
            counted["bound" if has_exotic_types(case) else "plain"] += 1
            for client in (direct, grpc):
                try:
                    with client.load(case.model.SerializeToString()) as model:

                        def run(feeds, model=model):
                            return list(model.run(feeds).values())

                        # A repeat takes the path that reuses the first run's bindings. A random operator
                        # goes on from its last draw, as it does in-process, so it gets a copy of its own.
                        repeats = 1 if _is_random(case) else 2
                        if not all(_passes(case, run) for _ in range(repeats)):
                            failures.append(f"{case.name} ({client.transport}): wrong result")
                except Exception as error:
                    failures.append(f"{case.name} ({client.transport}): {error!r}")
    return counted, failures


def _is_random(case):
    return any(attribute.name == "seed" for node in case.model.graph.node for attribute in node.attribute)


def sample(cases, count):
    """A fifth of the sample has the rarer types."""
    draw, exotic = random.Random(0), [case for case in cases if has_exotic_types(case)]
    return draw.sample(exotic, count // 5) + draw.sample(
        [c for c in cases if not has_exotic_types(c)], count - count // 5
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="Only this many cases, drawn with a fixed seed.")
    count, cases = parser.parse_args().sample, all_cases()
    cases = sample(cases, count) if count else cases
    with Daemon() as daemon:
        counted, failures = check(cases, daemon)
    print(*failures, sep="\n")
    print(
        f"Of {len(cases)} cases, {counted['plain']} pass in-process and {counted['bound']} more when bound. "
        f"Through the daemon, on both transports: {len(failures)} failures."
    )
    sys.exit(bool(failures) or not counted)


if __name__ == "__main__":
    main()
