import pytest

from tests.soak import FAULTS, soak


@pytest.mark.slow
def test_a_short_soak_with_every_kind_of_fault():
    soak(faults=len(FAULTS), seed=0, clients=4)
