import pytest

from gpucheck.model.errors import InputError
from gpucheck.model.sweep import make_sweep
from gpucheck.model.units import MIB, parse_size_bytes


def sizes(first=None, last=None, factor=None, step=None):
    return make_sweep(first, last, factor, step, collective="allreduce").sizes_bytes()


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("8", 8), ("1.5k", 1536), ("128M", 2**27), ("128MB", 2**27), ("2GiB", 2**31), ("8 B", 8)],
)
def test_sizes_are_powers_of_1024(text, size_bytes):
    assert parse_size_bytes(text) == size_bytes


@pytest.mark.parametrize("text", ["", "M", "-8", "1T", "1,5M", "8iB", "nan"])
def test_what_is_not_a_size(text):
    with pytest.raises(InputError):
        parse_size_bytes(text)


def test_the_size_doubles_unless_told_otherwise():
    assert sizes(8, 128 * MIB) == [2**power for power in range(3, 28)]
    assert sizes(8, 100, factor=3) == sizes(8, 100, factor=3, step=8) == [8, 24, 72]
    assert sizes(8, 30, step=8) == [8, 16, 24]
    assert sizes(MIB, 3 * MIB, factor=1) == [MIB, 2 * MIB, 3 * MIB]


def test_one_bound_alone_is_never_a_contradiction():
    assert (sizes(), sizes(last=MIB), sizes(first=64 * MIB)) == ([32 * MIB], [MIB], [64 * MIB])


@pytest.mark.parametrize("flags", [(16, 8), (8, 2**30, None, 1)])
def test_impossible_sweeps(flags):
    with pytest.raises(InputError):
        sizes(*flags)
