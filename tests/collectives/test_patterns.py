import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpucheck.collectives.patterns import PERIOD, Pattern
from gpucheck.device.host import HostDevice


@given(st.integers(0, 1000), st.integers(1, 40).flatmap(lambda n: st.permutations(range(n))))
def test_the_sum_is_exact_in_any_order_and_needs_every_rank(seed, order):
    pattern = Pattern(seed, len(order), count=50)
    inputs = [pattern.input(rank).view(np.float32) for rank in order]
    assert (sum(inputs) == pattern.reduced().view(np.float32)).all()
    assert all(values.all() for values in inputs)


@given(st.integers(1, 40 * PERIOD), st.data())
def test_one_changed_element_is_counted(count, data):
    device, tile = HostDevice(), Pattern(0, 2, count).reduced()
    address = device.allocate(4 * count)
    device.fill(address, count, tile)
    assert device.count_wrong(address, count, tile) == 0
    device.fill(address + 4 * data.draw(st.integers(0, count - 1)), 1, np.zeros(1, np.uint32))
    assert device.count_wrong(address, count, tile) == 1
