"""A scheme that is only registered is planned, priced and checked by what it says itself."""

from dataclasses import replace

import numpy as np
import pytest
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator

from shardwright.planner.common.errors import InvalidInputError, PlanningError
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.sharder_support import SharderSupport
from shardwright.planner.inputs.tables import Feature, Table
from shardwright.planner.planning.core import plan_tables
from shardwright.planner.planning.replanning import count_moved_bytes
from shardwright.planner.report import Report
from shardwright.planner.schemes.block_scheme import BlockShardingScheme
from shardwright.planner.schemes.registry import SCHEMES
from shardwright.planner.schemes.request_flows import RowExchangeFlow
from shardwright.planner.schemes.row_wise import ROW_WISE, RowWise
from shardwright.planner.schemes.scheme import Scheme
from tests.planner.cases import constrain_to, create_bags, create_topology, plan_collection
from tests.planner.problems import GIB, create_cluster


class Striped(RowWise):
    """Two ranges on each rank, and only distinct rows are sent."""

    traits = replace(
        RowWise.traits, name="striped", purpose="few distinct ids", runtime_flow=RowExchangeFlow(), torchrec_flow=None
    )

    def list_row_ranges(self, placed):
        return [row_count // 2 for row_count in placed.row_counts] * 2, [*range(len(placed.row_counts))] * 2


def plan_with(scheme, monkeypatch, sharding_types=("table_wise", "row_wise")):
    monkeypatch.setitem(SCHEMES, scheme.name, scheme)
    support = SharderSupport(tuple((name, "fused") for name in sharding_types))
    return plan_tables(Problem((Table("a", 800, 64, (Feature(2),), support=support),), create_cluster(4, GIB), 8192))


def test_it_is_chosen_on_its_own_costs_and_only_where_it_is_offered(monkeypatch):
    without = plan_with(Striped(), monkeypatch)
    plan = plan_with(Striped(), monkeypatch, ("table_wise", "row_wise", "striped"))
    (table,), (placed,) = plan.problem.tables, plan.placements
    assert (without.placements[0].scheme, placed.scheme.name) == (ROW_WISE, "striped")
    assert plan.step_ms < without.step_ms
    assert Report.from_plan(plan).as_dict()["tables"][0]["reason"] == "few distinct ids"
    # Stripes of 100 rows: only the first and the last stay on their ranks.
    assert count_moved_bytes(table, without.placements[0], placed) == 600 * 64 * 4


def test_it_reaches_a_sharding_plan_unless_torchrecs_estimators_price_it(monkeypatch):
    class Offering(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type):
            return ["table_wise", "striped"]

    monkeypatch.setitem(SCHEMES, "striped", Striped())
    cluster = create_topology(4)
    job = {
        "cluster": cluster,
        "sharders": [Offering()],
        "batch_size": 8192,
        "constraints": {"a": constrain_to(kernel="fused")},
    }
    estimators = [EmbeddingPerfEstimator(cluster), EmbeddingStorageEstimator(cluster)]
    assert plan_collection(create_bags(a=(800, 64)), **job)[0]["a"].sharding_type == "striped"
    assert plan_collection(create_bags(a=(800, 64)), **job, estimators=estimators)[0]["a"].sharding_type == "table_wise"


def test_ranges_that_do_not_tile_the_table_fail_validation(monkeypatch):
    class Lopsided(Striped):
        traits = replace(Striped.traits, name="lopsided")

        def list_row_ranges(self, placed):
            return placed.row_counts, np.zeros(len(placed.row_counts), int)

    with pytest.raises(PlanningError, match="exactly one shard"):
        plan_with(Lopsided(), monkeypatch, ("lopsided",))


def test_a_type_with_no_scheme_is_not_planned(monkeypatch):
    with pytest.raises(InvalidInputError, match="no placement"):
        plan_with(Striped(), monkeypatch, ("made_up",))


@pytest.mark.parametrize("base", [Scheme, BlockShardingScheme])
def test_a_scheme_that_lacks_a_part_cannot_be_created(base):
    with pytest.raises(TypeError, match="count_row_shards"):
        type("Partial", (base,), {"traits": Striped.traits})()
