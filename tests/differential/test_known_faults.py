"""Regression cases: models that a plan once trained incorrectly, and that the generator is unlikely to produce."""

from dataclasses import replace

import pytest

from support.differential.cases import Case, Collection, Optimizer, Table
from support.differential.layouts import Trial

from .launch import run_trials, summarize_failures

ROWWISE = Optimizer("rowwise_adagrad", 0.1)


def create_table(name, row_count, embedding_dim, **options):
    return Table(name, row_count, embedding_dim, (f"f{name}",), **options)


def create_pooled_case(*tables, variable_batch=False, **options):
    return Case(0, (Collection(tables, variable_batch=variable_batch),), **options)


def create_empty_shard_case(first_dim, second_dim):
    tables = create_table("a", 4, first_dim), create_table("b", 10_000, second_dim, pooling_factor=20.0)
    return create_pooled_case(*tables, fused_optimizer=ROWWISE, planned_batch_size=4096, sample_count=96)


def create_wide_case(init="default", **options):
    return create_pooled_case(create_table("a", 100_000, 96, init=init), **options)


def create_small_tables_case(**options):
    return create_pooled_case(create_table("a", 1000, 16, **options), create_table("b", 1000, 16, **options))


LONG_BAGS = create_table("a", 100_000, 20, pooling_factor=20.0)
MEAN_AND_SUM = create_table("a", 40, 8, pooling="mean"), create_table("b", 40, 8)
WEIGHT_DECAY_CASE = create_pooled_case(
    create_table("a", 40, 8, init="kaiming"), fused_optimizer=replace(ROWWISE, weight_decay=0.5)
)
# Name: (case, topology, layouts).
REGRESSIONS = {
    "empty row shard before a wider table": (create_empty_shard_case(4, 32), "3", ["tuned", "row_wise"]),
    "empty row shard before a narrower table": (create_empty_shard_case(24, 8), "3", ["tuned", "row_wise"]),
    "equal column blocks": (create_wide_case(), "3", ["default", "stock:default", "column_wise"]),
    "init_fn on column blocks": (create_wide_case("kaiming"), "3", ["default", "column_wise"]),
    "row-wise optimizer on column blocks": (create_wide_case(fused_optimizer=ROWWISE), "3", ["default"]),
    "fp16 replicas with no optimizer": (create_small_tables_case(dtype="fp16"), "2", ["default", "stock:default"]),
    "fp32 replicas with no optimizer": (create_small_tables_case(), "2", ["default", "stock:default"]),
    "replicas frozen by a rate of 0": (
        create_small_tables_case(table_optimizer=Optimizer(learning_rate=0.0)),
        "2",
        ["stock:default"],
    ),
    "frozen table": (
        create_pooled_case(create_table("a", 1000, 8, frozen=True), create_table("b", 1000, 8)),
        "2",
        ["default", "data_parallel"],
    ),
    "uneven last batch": (create_pooled_case(LONG_BAGS, split="uneven", sample_count=7), "2", ["tuned", "row_wise"]),
    "variable batch in row shards": (create_pooled_case(LONG_BAGS, variable_batch=True), "2", ["tuned", "row_wise"]),
    "variable batch with mean and sum": (create_pooled_case(*MEAN_AND_SUM, variable_batch=True), "2", ["row_wise"]),
}


@pytest.fixture(scope="module")
def results():
    trials = [Trial(case, topology, layout) for case, topology, layouts in REGRESSIONS.values() for layout in layouts]
    return run_trials([*trials, Trial(WEIGHT_DECAY_CASE, "2", "default")])


@pytest.mark.parametrize("name", REGRESSIONS)
def test_trains_as_the_unsharded_model(name, results):
    case, _, layouts = REGRESSIONS[name]
    case_results = [result for result in results if result.trial.generated_case == case]
    assert not (failures := summarize_failures(case_results)), failures
    assert len(case_results) == len(layouts)
    for result in case_results:
        if result.trial.layout in ("row_wise", "column_wise"):
            assert {sharding_type for sharding_type, _ in result.plan.values()} == {result.trial.layout}


def test_weight_decay_is_applied_or_refused_when_planning(results):
    (result,) = (result for result in results if result.trial.generated_case == WEIGHT_DECAY_CASE)
    for cause, detail in result.problems.items():
        assert "PlannerError" in cause and "weight_decay" in detail.partition("PlannerError: ")[2], summarize_failures(
            [result]
        )
