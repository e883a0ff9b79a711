from hypothesis import given
from hypothesis import strategies as st

from cotiled.tile.memory.pool import Pool, size_class


@given(st.integers(0, 2**48))
def test_a_size_class_holds_the_size_and_wastes_at_most_an_eighth_or_a_page(size):
    block = size_class(size)
    assert max(size, 1) <= block <= size + max(size // 8, 4096)
    assert size_class(block) == block


def test_the_newest_block_of_a_class_is_reused_and_the_stalest_class_is_trimmed():
    pool = Pool()
    for size, blocks in [(10, "a"), (20, "b"), (10, "cdef")]:
        pool.put(size, blocks)
    assert (pool.take(30, 1), pool.take(10, 1), pool.take(10, 2), pool.size) == ([], ["f"], ["e", "d"], 40)
    assert (pool.trim(40), pool.trim(25), pool.size) == ([], ["b"], 20)
    assert (pool.take(10, 5), pool.size, pool.take(10, 1), pool.trim(0)) == (["c", "a"], 0, [], [])
