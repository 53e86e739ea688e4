"""Which host is blamed for lost packets."""

from itertools import permutations

import pytest

from gpucheck.checks.network.loss import check_loss
from gpucheck.model.network import HopSpeed
from tests.builders import host, surveyed


@pytest.mark.parametrize(
    ("names", "is_lossy", "blamed"),
    [
        ("abcd", lambda source, target: target == "c", [["c"]]),
        ("abcd", lambda source, target: "c" in (source, target), [["c"], ["c"]]),
        ("abcd", lambda source, target: target in "bc", [["b"], ["c"]]),
        ("abcd", lambda source, target: {source, target} == {"a", "b"}, []),  # no host's own link
        ("abcd", lambda source, target: True, []),  # a cloud's rate limiter
        ("ab", lambda source, target: target == "b", [["b", "a"]]),
    ],
)
def test_only_the_lossy_end_is_blamed(names, is_lossy, blamed):
    network = surveyed(names, lambda *_: True)
    hosts = {n: host(n, nics={"eth0": f"{network.endpoints[n].address}/24"}) for n in names}
    network.hops = [
        HopSpeed(*pair, 5.0 + run, 1000, 50 * is_lossy(*pair))
        for pair in permutations(names, 2)
        for run in range(3)
    ]
    assert [found.hosts for found in check_loss(network, hosts, 0.5, is_planned=True)] == blamed
