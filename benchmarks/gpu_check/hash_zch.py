"""HashZch under our sharders against TorchRec's. FBGEMM inserts its ids only on a GPU, so a CPU only evaluates."""

import time
from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import row_wise, table_wise
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from shardwright.sharders import default_sharders
from support.models import Model, by_key, one_id_each, plan_for, stock_sharders, zch

from .checks import Check, Outcome, rehearse_if

SLOT_COUNT, BUCKET_COUNT, INITIAL_WEIGHT = 512, 4, 0.25
PLACEMENTS = {"row_wise": row_wise(), "table_wise": table_wise(rank=0)}


def build_model(sharders, placement, is_sequence: bool, device: torch.device):
    """Table "a" is a HashZch whose ids expire after an hour. Table "b" is an MCH table beside it."""
    init_fn = partial(torch.nn.init.constant_, val=INITIAL_WEIGHT)
    sparse = zch({"a": SLOT_COUNT, "b": 8 * SLOT_COUNT}, is_sequence, init_fn=init_fn)
    eviction = {
        "eviction_policy_name": HashZchEvictionPolicyName.SINGLE_TTL_EVICTION,
        "eviction_config": HashZchEvictionConfig(["a"], single_ttl=1),
    }
    sparse._managed_collision_collection._managed_collision_modules["a"] = HashZchManagedCollisionModule(
        SLOT_COUNT, device, BUCKET_COUNT, **eviction if device.type == "cuda" else {}
    )
    plan = plan_for(sparse, dict.fromkeys("ab", placement), sharders, dist.get_world_size(), device_type=device.type)
    for spec in (entry.sharding_spec for entry in plan.plan["sparse"].values()):
        spec.shards = [replace(shard, placement=f"rank:{shard.placement.rank()}/{device}") for shard in spec.shards]
    return DistributedModelParallel(Model(sparse), None, device, plan, sharders).train(device.type == "cuda")


def train_steps(model, device: torch.device) -> list[dict[str, torch.Tensor]]:
    """Return each step's output. Which slot an id gets depends on the order of GPU threads, but its row does not.

    Every 3 steps all ids expire and 200 new ones arrive, so that the later ones must evict.
    """
    outputs, start_time = [], time.time()
    for step in range(15):
        generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
        ids = (torch.randint(200, (600,), generator=generator) + 200 * (step // 3)) * 0x2545F4914F6CDD1D & 2**62 - 1
        features: KeyedJaggedTensor = one_id_each(a=ids, b=ids).to(device)
        with mock.patch("torchrec.modules.hash_mc_evictions.time") as clock:
            clock.time.return_value = start_time + step // 3 * 10 * 3600
            output = by_key(model(features))
        sum((values - 1).square().sum() for values in output.values()).backward()
        outputs.append({key: values.detach().cpu() for key, values in output.items()})
    return outputs


def compare_with_torchrec(layout: str, is_sequence: bool, device: torch.device) -> Outcome:
    fused_params = {"learning_rate": 0.01}
    expected = train_steps(build_model(stock_sharders(fused_params), row_wise(), is_sequence, device), device)
    actual = train_steps(build_model(default_sharders(fused_params), PLACEMENTS[layout], is_sequence, device), device)
    outcome, tables = Outcome(), "ab" if device.type == "cuda" else "a"  # An empty MCH table has a miss row per shard.
    error = max(float((left[key] - right[key]).abs().max()) for left, right in zip(actual, expected) for key in tables)
    if not error < 1e-4:
        outcome.errors.append(f"outputs differ from those under TorchRec's sharder by {error:.3g}")
    if (actual[-1]["a"] == INITIAL_WEIGHT).all():
        outcome.errors.append("the HashZch table did not train")
    return outcome


def list_checks() -> list[Check]:
    return [
        Check(
            f"{rank_count} rank{'s' * (rank_count > 1)}, hash_zch {'sequences' if is_sequence else 'bags'}, {layout}",
            partial(compare_with_torchrec, layout, is_sequence),
            rehearse_if(layout == "row_wise" and not is_sequence),
            rank_count,
        )
        for rank_count, layout, is_sequence in product((1, 2), PLACEMENTS, (False, True))
    ]
