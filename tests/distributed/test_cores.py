import pytest

from meshwright.distributed import cores


@pytest.mark.parametrize("total", [1, 2, 7, 16])
@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_shares_are_even_and_use_every_core(total, count):
    usable = list(range(10, 10 + total))
    shares = [cores.share(usable, index, count) for index in range(count)]
    handed_out = [core for share in shares for core in share]
    assert set(handed_out) == set(usable)
    assert len(handed_out) == max(total, count)
    assert 1 <= min(map(len, shares)) >= max(map(len, shares)) - 1
