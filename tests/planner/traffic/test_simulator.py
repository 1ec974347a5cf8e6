from collections import Counter

import numpy as np
import pytest

from shardwright.planner.traffic.hashing import hash_ids
from shardwright.planner.traffic.simulator import CacheSimulator
from shardwright.planner.traffic.synthetic import sample_zipf_ranks


def finalize(key):
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        key = (key ^ key >> 33) * multiplier % 2**64
    return key ^ key >> 33


def simulate_reference_cache(batches, sets, ways, algorithm):
    """Misses per step, sorting each set's slots and newcomers and pairing them off as the CUDA kernels do."""
    cached_rows = [[None] * ways for _ in range(sets)]
    stamps = {}
    counts = Counter()
    for step, batch in enumerate(batches):
        counts.update(batch)
        missed = [row for row in sorted(set(batch)) if row not in cached_rows[finalize(row) % sets]]
        stamps.update(dict.fromkeys(batch, step))
        yield len(missed)
        worth = stamps if algorithm == "lru" else counts
        for index, slots in enumerate(cached_rows):
            newcomers = sorted((row for row in missed if finalize(row) % sets == index), key=lambda row: -worth[row])
            victims = sorted((-1 if row is None else worth[row], way) for way, row in enumerate(slots))
            for row, (cost, way) in zip(newcomers, victims):
                if cost == step if algorithm == "lru" else cost > counts[row]:
                    break
                slots[way] = row


def test_sets_come_from_murmur3s_finalizer():
    ids = [0, 1, 12345, 2**40 + 7]
    assert hash_ids(np.array(ids)).tolist() == [finalize(key) for key in ids]


@pytest.mark.parametrize("algorithm", ["lru", "lfu"])
@pytest.mark.parametrize("load_factor", [0.02, 0.3])
def test_misses_equal_a_plain_implementation(algorithm, load_factor):
    random = np.random.default_rng(0)
    batches = [(sample_zipf_ranks(random, 1000, 1.0, 80), sample_zipf_ranks(random, 500, 0.3, 40)) for _ in range(40)]
    cache = CacheSimulator([1000, 500], 1500 * load_factor, algorithm, ways=8)
    merged = [[*first.tolist(), *(second + 1000).tolist()] for first, second in batches]
    expected = simulate_reference_cache(merged, -(-int(1500 * load_factor) // 8), 8, algorithm)
    for batch, misses in zip(batches, expected):
        cache.reset_counters()
        cache.step(batch)
        assert cache.misses.sum() == misses
        assert cache.lookups.tolist() == [len(set(ids)) for ids in batch]


def test_lru_keeps_the_rows_of_this_step_and_lfu_survives_a_scan():
    hot = np.arange(32)
    scan = np.arange(100, 132)
    lru, lfu = (CacheSimulator([320], 32, algorithm) for algorithm in ("lru", "lfu"))
    for cache in (lru, lfu):
        for batch in (hot, np.concatenate([scan + 100, hot]), hot):
            cache.reset_counters()
            cache.step([batch])
        assert cache.misses[0] == 0
        cache.step([scan])
        cache.reset_counters()
        cache.step([hot])
    assert (lru.misses[0], lfu.misses[0]) == (32, 0)


@pytest.mark.parametrize("arguments, cause", [((-5,), "-5"), ((10, "fifo"), "fifo")])
def test_nonsense_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        CacheSimulator([100], *arguments)
