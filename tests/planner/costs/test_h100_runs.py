"""Predicted steps against recorded runs of TorchRec's plans under TorchRec's sharders.

Source: one H100 80GB on PCIe 5 with a Xeon host; torch 2.11, TorchRec 1.8 and FBGEMM 1.6's kernels; row-wise Adagrad
under `TrainPipelineSparseDist`, as in docs/benchmarks.md. Each of 8 ranks ran alone against its recorded messages, so
host and kernel times are measured and link times modelled: NVLink by published NCCL curves, a network at 45 GB/s.
The H100 preset's host times were fitted to these runs, so this test guards the fit and is no held-out check.
"""

from dataclasses import replace

import pytest
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints

from shardwright.planner.inputs.zch import Zch
from shardwright.planner.report import Report
from support.models import META
from tests.planner.cases import create_model, create_planner, create_topology
from tests.planner.costs.h100_runs import H100, WORKLOADS
from tests.planner.problems import GIB

# Workload, ranks, option, and by link: the milliseconds, and what bound the step if the run shows that.
RUNS = [
    ("criteo-128", 1, "", {"nvlink": (1.93, "host")}),
    ("criteo-128", 8, "", {"nvlink": (3.30, "host"), "network": (7.02, "links")}),
    ("criteo-multi-hot", 8, "", {"nvlink": (5.26, "host"), "network": (12.25, "links")}),
    ("histories", 8, "", {"nvlink": (6.29, None), "network": (26.71, "links")}),
    ("histories", 8, "dedup", {"nvlink": (4.52, "host"), "network": (4.73, "host")}),
    ("cached", 1, "", {"nvlink": (7.26, "links")}),
    ("cached", 1, "prefetch", {"nvlink": (8.8, "links")}),
    ("zch", 1, "", {"nvlink": (14.23, "host")}),
]


def estimate_torchrec_plan(name, world_size, option):
    """The report's summary, by link."""
    workload, is_cached = WORKLOADS[name], name == "cached"
    config_type = EmbeddingConfig if workload.sequence else EmbeddingBagConfig
    collection_type = EmbeddingCollection if workload.sequence else EmbeddingBagCollection
    tables = workload.create_tables(world_size)
    configs = [config_type(table.rows, table.dim, table.name, feature_names=[table.name]) for table in tables]
    model = create_model(sparse=collection_type(configs, device=META))
    fused_params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    fused_params |= {"cache_load_factor": 0.1, "prefetch_pipeline": option == "prefetch"} if is_cached else {}
    sharders = [
        EmbeddingBagCollectionSharder(fused_params),
        EmbeddingCollectionSharder(fused_params, use_index_dedup=option == "dedup"),
    ]
    kernels = ["fused_uvm_caching" if is_cached else "fused"]
    constraints = {
        table.name: ParameterConstraints(
            ["table_wise", "row_wise"], kernels, pooling_factors=[table.features[0].pooling]
        )
        for table in tables
    }
    cluster = create_topology(world_size, hbm_cap=78 * GIB, ddr_cap=1024 * GIB, local_world_size=world_size)
    plan = EmbeddingShardingPlanner(cluster, workload.batch_size, constraints=constraints).plan(model, sharders)
    job = create_planner(cluster, workload.batch_size, constraints=constraints, hardware=H100)._job_for(model, sharders)

    def revise(problem, link):
        tables = workload.add_statistics(problem.tables, world_size)
        if name == "zch":
            tables = tuple(replace(table, zch=Zch(table.rows, "distance_lfu", 10)) for table in tables)
        local_world_size = 1 if link == "network" else world_size
        return replace(problem, tables=tables, cluster=replace(problem.cluster, local_world_size=local_world_size))

    plans = {
        link: job.evaluate(plan, lambda problem, link=link: revise(problem, link)) for link in ("nvlink", "network")
    }
    return {link: Report.from_plan(plan).as_dict()["summary"] for link, plan in plans.items()}


@pytest.mark.parametrize(("name", "world_size", "option", "recorded"), RUNS)
def test_predicted_steps_are_within_a_quarter_of_the_recorded_ones(name, world_size, option, recorded):
    summaries = estimate_torchrec_plan(name, world_size, option)
    for link, (step_ms, bound_by) in recorded.items():
        assert summaries[link]["step_ms"] == pytest.approx(step_ms, rel=0.25), link
        assert bound_by in (None, summaries[link]["bound_by"]), link
