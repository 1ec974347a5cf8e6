import weakref

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    EmainplaceModeDefinition,
    WeightDecayMode,
)
from torch.utils.checkpoint import checkpoint

from shardwright.kernels.cache.tbe import AdaptiveCacheTbe
from support.cache_scenarios import Scenario, build_tbe_pair, get_row_tensors

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
COUNTER_DECAY = CounterBasedRegularizationDefinition(CounterWeightDecayMode.L2, 5, max_counter_update_freq=7)
OPTIMIZERS = {
    "sgd": {"optimizer": EmbOptimType.EXACT_SGD},
    "adagrad": {"optimizer": EmbOptimType.EXACT_ADAGRAD},
    "rowwise_adagrad": {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD},
    "ema": {
        "optimizer": EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD,
        "emainplace_mode": EmainplaceModeDefinition(5, 0, 0.5),
    },
    "counter": {
        "weight_decay": 0.1,
        "weight_decay_mode": WeightDecayMode.COUNTER,
        "counter_based_regularization": COUNTER_DECAY,
    },
}


def create_batch(rows):
    return torch.tensor(list(rows), device=DEVICE), torch.tensor([0, len(rows)], device=DEVICE)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_random_operations_match_an_ordinary_tbe(optimizer, dtype):
    for seed in range(3):
        Scenario(seed + len(optimizer), DEVICE, dtype=dtype, **OPTIMIZERS[optimizer]).check_operations(200)


def test_prefetched_batch_is_fetched_once_and_counted_by_table():
    tbe, _ = build_tbe_pair(DEVICE, 640, 4, 0.1)
    tbe.set_table_offsets([0, 100, 100])
    for rows in ([1, 1, 2, 100], [2, 99, 100, 639]):
        batch = create_batch(rows)
        tbe.prefetch(*batch)
        tbe.prefetch(*batch)
        tbe(*batch).sum().backward()
    assert tbe.slot_map.step_count == 2
    assert tbe.get_cache_counts() == [(4, 3, 0), (0, 0, 0), (3, 2, 0)]


def test_only_a_batch_larger_than_the_cache_bypasses_it():
    tbe, _ = build_tbe_pair(DEVICE, 640, 4, 0.1)
    outputs = [tbe(*create_batch(range(start, start + 64))) for start in (0, 64, 128)]
    for output in outputs:
        output.sum().backward()
    assert tbe.get_cache_counts()[0].bypasses == 0
    tbe(*create_batch(range(65)))
    assert tbe.get_cache_counts()[0].bypasses == 65


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_matches_an_ordinary_tbe(use_reentrant):
    tbes = build_tbe_pair(DEVICE, 640, 4, 0.1)
    scale = torch.ones((), device=DEVICE, requires_grad=True)
    for tbe in tbes:

        def compute_loss(scale, start, tbe=tbe):
            return (scale * tbe(*create_batch(range(start, start + 50)))).square().sum()

        for loss in [checkpoint(compute_loss, scale, start, use_reentrant=use_reentrant) for start in (0, 30, 200)]:
            loss.backward()
    torch.testing.assert_close(*map(get_row_tensors, tbes))


def test_output_does_not_keep_the_batch_after_backward():
    tbe, _ = build_tbe_pair(DEVICE, 640, 4, 0.1)
    rows, offsets = create_batch(range(10))
    output, reference = tbe(rows, offsets), weakref.ref(rows)
    output.sum().backward()
    del rows
    assert reference() is None


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"cache_load_factor": 0}, "cache_load_factor must be"),
        ({"cache_load_factor": float("nan")}, "cache_load_factor must be"),
        ({"optimizer": EmbOptimType.NONE}, "needs a fused optimizer"),
        ({"cache_sets": 2**26}, "slot_count must be"),
    ],
)
def test_invalid_settings_are_rejected(params, message):
    with pytest.raises(ValueError, match=message):
        AdaptiveCacheTbe(100, 4, DEVICE, **params)


def test_invalid_rows_and_offsets_are_corrected_as_by_an_ordinary_tbe():
    actual, expected = (
        tbe(torch.tensor([5, -2, 640, 7], device=DEVICE), torch.tensor([0, 2, 9], device=DEVICE))
        for tbe in build_tbe_pair(DEVICE, 640, 4, 0.1)
    )
    torch.testing.assert_close(actual, expected)
