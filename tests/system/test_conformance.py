import pytest

from tests import conformance


@pytest.mark.slow
def test_a_seeded_sample_of_onnx_node_cases_passes_on_both_transports(daemon):
    counted, failures = conformance.check(conformance.sample(conformance.all_cases(), 150), daemon)
    assert not failures
    assert counted["plain"] > 60
    assert counted["bound"] > 5
