"""The adaptive cache: its kernels, its streams, and sharded training under each pipeline."""

from functools import partial
from itertools import product

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from shardwright.kernels.cache.backends import get_slot_map_type
from shardwright.kernels.cache.slot_map import SlotMap
from shardwright.kernels.cache.tbe import ADAPTIVE_CACHE
from support.cache_scenarios import Scenario
from support.cache_slot_checks import check_matches_reference

from .caches import check_eviction_reset, hit_rates
from .checks import Check, OnCpu, Outcome, rehearse_if
from .jobs import PLAIN, PREFETCH, SPARSE_DIST, Setup
from .training import MODELS, check_training

OPTIMIZERS = "exact_row_wise_adagrad", "exact_sgd", "exact_adagrad", "adam", "lamb"
LAYOUTS = {1: "table_wise", 2: "mixed"}
# A batch reads up to a fifth of the rows, so under the first factor some batches bypass the cache.
LOAD_FACTORS = 0.2, 0.5


def check_slot_map(device: torch.device) -> Outcome:
    """Triton's slot map must equal torch's after every step."""
    slot_map_type = get_slot_map_type(device)
    if device.type == "cuda" and slot_map_type is SlotMap:
        return Outcome(errors=["Triton's kernels did not load"])
    check_matches_reference(slot_map_type(70_001, 2500, device), step_count=24, max_index_count=2100)
    return Outcome()


def check_random_operations(optimizer: str, dtype: str, device: torch.device) -> Outcome:
    """Compares with a TBE in HBM, while random delays on each stream expose missing dependencies."""
    for scale in (1, 100) if device.type == "cuda" else (1,):
        Scenario(scale, device, EmbOptimType(optimizer), dtype, scale, embedding_dim=16).check_operations(200)
    return Outcome()


def list_checks(_device: torch.device) -> list[Check]:
    result = [Check("slot map", check_slot_map, OnCpu.REHEARSES)]
    for optimizer, dtype in [*product(OPTIMIZERS, ["fp32"]), (OPTIMIZERS[0], "fp16")]:
        check = partial(check_random_operations, optimizer, dtype)
        result.append(Check(f"random operations, {optimizer}, {dtype}", check, rehearse_if(dtype == "fp16")))
    for loop in (PLAIN, SPARSE_DIST, PREFETCH):
        setup = Setup("table_wise", ADAPTIVE_CACHE, loop, load_factor=1.0)
        result.append(Check(f"eviction, {setup}", partial(check_eviction_reset, setup), rehearse_if(loop == PLAIN)))
    setup = Setup("table_wise", ADAPTIVE_CACHE, SPARSE_DIST, load_factor=0.1)
    result.append(Check(f"hit rate, {setup}", partial(hit_rates, setup), OnCpu.SKIPS))
    for (rank_count, layout), model in product(LAYOUTS.items(), MODELS):
        for loop, factor in [(PLAIN, LOAD_FACTORS[0]), *product((SPARSE_DIST, PREFETCH), LOAD_FACTORS)]:
            setup = Setup(layout, ADAPTIVE_CACHE, loop, factor)
            on_cpu = rehearse_if(model != "adam" and (loop, factor) == (SPARSE_DIST, LOAD_FACTORS[1]))
            name = f"{rank_count} ranks, {model}, {setup}, load factor {factor}"
            result.append(Check(name, partial(check_training, model, setup), on_cpu, rank_count))
        saved = Setup(layout, ADAPTIVE_CACHE, PREFETCH, LOAD_FACTORS[1])
        loaded = Setup("row_exchange", ADAPTIVE_CACHE, SPARSE_DIST, LOAD_FACTORS[1])
        check = partial(check_training, model, saved, resumed=loaded)
        result.append(Check(f"{rank_count} ranks, {model}, saved and loaded", check, OnCpu.SKIPS, rank_count))
    return result
