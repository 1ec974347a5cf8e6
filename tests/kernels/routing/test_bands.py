import numpy as np
import pytest

from shardwright.kernels.routing.bands import get_band_ranges


def get_row_owners(name, row_count, world_size):
    starts, owners = get_band_ranges(name, row_count, world_size)
    assert starts[0] == 0
    return np.repeat(owners, np.diff(starts, append=row_count))


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_ranks_own_equal_shares(world_size):
    for row_count in (*range(1, 70), 1000, 4097):
        counts = np.bincount(get_row_owners("table", row_count, world_size), minlength=world_size)
        assert counts.sum() == row_count
        assert counts.max() - counts.min() <= 1


@pytest.mark.parametrize("world_size", [2, 8, 64])
@pytest.mark.parametrize("skew", [0.0, 0.7, 1.05])
def test_ids_numbered_by_popularity_are_balanced(world_size, skew):
    row_count = 1_000_000
    probabilities = np.arange(1.0, row_count + 1) ** -skew
    is_requested = -np.expm1(-20_000 * probabilities / probabilities.sum())
    requests = np.bincount(get_row_owners("t", row_count, world_size), is_requested)
    assert requests.max() < 1.1 * requests.mean()


def test_names_spread_the_first_rows():
    assert {get_row_owners(f"table{index}", 100, 4)[0] for index in range(20)} == {0, 1, 2, 3}
