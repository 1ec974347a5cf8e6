from itertools import islice

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner import Planner, profile_traffic
from shardwright.planner.traffic.simulator import CacheSimulator
from shardwright.planner.traffic.synthetic import generate_steady_batches
from shardwright.sharders import default_sharders

pytestmark = pytest.mark.filterwarnings("ignore:The sample")

ROWS = 60_000
SAMPLED = 384
STEPS = 256
SKEWS = {"flat": 0.3, "steep": 1.2}
IDS = {name: list(islice(generate_steady_batches(ROWS, skew, SAMPLED), STEPS)) for name, skew in SKEWS.items()}
BATCHES = [
    KeyedJaggedTensor(list(IDS), torch.tensor(np.concatenate(ids)), lengths=torch.ones(2 * SAMPLED, dtype=torch.long))
    for ids in zip(*IDS.values())
]


def create_plan(sharding, world, batch_size, sample=BATCHES, factor=0.08, **fused_params):
    configs = [EmbeddingBagConfig(ROWS, 16, name, feature_names=[name]) for name in SKEWS]
    model = torch.nn.Sequential(EmbeddingBagCollection(configs, device=torch.device("meta")))
    constraints = profile_traffic(model, sample)
    for constraint in constraints.values():
        constraint.sharding_types = [sharding]
        constraint.compute_kernels = ["fused_uvm_caching"]
    sharders = default_sharders({"cache_load_factor": factor, **fused_params})
    planner = Planner(Topology(world, "cuda"), batch_size, constraints=constraints, quiet=True)
    return planner, (model, sharders, planner.plan(model, sharders))


@pytest.mark.parametrize("sharding, world", [("table_wise", 1), ("row_wise", 4)])
def test_predicted_rates_in_a_shared_cache_match_the_replay(sharding, world):
    planner, plan = create_plan(sharding, world, 1024 // world)
    report = planner.evaluate(*plan, replay=BATCHES)
    for table in report.as_dict()["cached_tables"]:
        assert table["shared_with"] == 1 and table["simulated"]["warm"]
        assert table["likely_hit_rate"] == pytest.approx(table["simulated"]["hit_rate"], abs=0.02)
        assert table["hit_rate"] <= table["simulated"]["hit_rate"] <= table["hit_rate_range"][1]
        assert table["fetched_bytes_per_step"] == pytest.approx(table["simulated"]["fetched_bytes"], rel=0.05)
        assert f"{table['simulated']['hit_rate']:.1%}" in str(report)
    assert max(map(len, str(report).splitlines())) <= 120


def test_replay_cuts_the_traffic_into_the_plans_global_batches():
    planner, plan = create_plan("table_wise", 1, 1536)
    cache = CacheSimulator([ROWS] * 2, 0.08 * 2 * ROWS)
    for step, batch in enumerate(zip(*(np.concatenate(ids).reshape(-1, 1536) for ids in IDS.values()))):
        if step == 32:
            cache.reset_counters()
        cache.step(batch)
    tables = planner.evaluate(*plan, replay=BATCHES).as_dict()["cached_tables"]
    assert [1 - table["simulated"]["hit_rate"] for table in tables] == pytest.approx(cache.miss_rates)


def test_the_report_says_when_the_traffic_was_too_short():
    planner, plan = create_plan("table_wise", 1, 512, BATCHES[:8], factor=0.5)
    assert {table["hit_rate_source"] for table in planner.report.as_dict()["cached_tables"]} == {"extrapolated"}
    assert "too short to fill" in str(planner.evaluate(*plan, replay=BATCHES[:8]))
    with pytest.raises(PlannerError, match="two global batches of 512"):
        planner.evaluate(*plan, replay=BATCHES[:2])


def test_an_lfu_cache_is_priced_by_its_own_curve_and_keeps_it_in_a_plan_file(tmp_path):
    planner, plan = create_plan("table_wise", 1, 1024, factor=0.03, cache_algorithm=CacheAlgorithm.LFU)
    tables = planner.evaluate(*plan, replay=BATCHES).as_dict()["cached_tables"]
    lru = create_plan("table_wise", 1, 1024, factor=0.03)[0].report.as_dict()["cached_tables"]
    predicted = [table["hit_rate"] for table in tables]
    for table in tables:
        assert table["hit_rate"] < table["simulated"]["hit_rate"] == pytest.approx(table["likely_hit_rate"], abs=0.03)
    assert "near the end of the profiled sample" in " ".join(planner.report.as_dict()["assumptions"])
    assert tables[1]["likely_hit_rate"] > lru[1]["likely_hit_rate"] + 0.05

    planner.save(*plan, tmp_path / "plan.json")
    reader = Planner(Topology(1, "cuda"), quiet=True)
    reader.load(*plan[:2], tmp_path / "plan.json")
    assert [table["hit_rate"] for table in reader.report.as_dict()["cached_tables"]] == pytest.approx(predicted)
