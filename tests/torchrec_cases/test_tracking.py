"""TorchRec's delta tracker and lookup hooks, compared with the changes in the state dict."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.trackers.raw_id_tracker import RawIdTracker
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig, TrackingMode
from torchrec.distributed.types import ShardingPlan

from shardwright.sharders import default_sharders
from support.models import CPU, by_key, train

from .scenarios import (
    LAYOUTS,
    MODELS,
    build_model,
    copy_local_rows,
    get_table_keys,
    make_batch,
    name_scenario,
    run_scenarios,
)

ROW_WISE_ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


def start_tracker(model, mode=TrackingMode.ID_ONLY, **options):
    return model.init_torchrec_delta_tracker(DeltaTrackerConfig(tracking_mode=mode, **options))


def copy_weights(model):
    """{table FQN: local rows}"""
    state = model.state_dict()
    return {key.removesuffix(".weight"): copy_local_rows(state[key]) for key in get_table_keys(model).values()}


def copy_optimizer_state(model):
    states = {key: next(iter(state.values())) for key, state in model.fused_optimizer.state_dict()["state"].items()}
    return {key.removesuffix(".weight"): copy_local_rows(state) for key, state in states.items()}


def get_changed_rows(before, after):
    changed_rows = {fqn: (before[fqn] != after[fqn]).any(1).nonzero().flatten().tolist() for fqn in before}
    return {fqn: rows for fqn, rows in changed_rows.items() if rows}


def get_tracked_rows(tracker, consumer=None):
    return {fqn: sorted(ids.tolist()) for fqn, ids in tracker.get_unique_ids(consumer).items() if len(ids)}


def check_lists_exactly_the_changed_rows(kind, layout):
    # An eviction every second step resets rows that its own batch does not read.
    options = {"interval": 2} if kind.startswith("zch") else {"features": {"b": ["b", "a"]}}
    model = build_model(kind, layout, **({} if kind == "feature_processed" else options))
    tracker = start_tracker(model, auto_compact=True)
    for steps in ([0], [1], [2, 3, 4], [5]):
        before = copy_weights(model)
        for step in steps:
            train(model, make_batch(step, 1000 if kind.startswith("zch") else 23))
        expected = get_changed_rows(before, copy_weights(model))
        assert expected and get_tracked_rows(tracker) == expected
    assert model.get_delta_tracker() is tracker


def check_lists_the_replica_rows_that_each_rank_read():
    model, batch = build_model("pooled", "data_parallel"), make_batch(0)
    tracker = start_tracker(model)
    train(model, batch)
    expected = {f"sparse.embedding_bags.{key}": batch[key].values().unique().tolist() for key in "abc"}
    assert get_tracked_rows(tracker) == expected


def check_lists_the_same_rows_as_under_torchrec(layout):
    results = []
    for sharders in (default_sharders(), [EmbeddingBagCollectionSharder()]):
        model = build_model("pooled", layout, sharders=sharders)
        tracker = start_tracker(model)
        train(model, make_batch(0))
        results.append(get_tracked_rows(tracker))
    assert results[0] and results[0] == results[1]


def check_serves_each_consumer_and_skips_tables():
    model = build_model("pooled", "row_exchange")
    tracker = start_tracker(model, consumers=["fast", "slow"], fqns_to_skip=["b"])
    snapshots = [copy_weights(model)]
    del snapshots[0]["sparse.embedding_bags.b"]
    for step in range(2):
        train(model, make_batch(step))
        snapshots.append({fqn: rows for fqn, rows in copy_weights(model).items() if fqn in snapshots[0]})
        assert get_tracked_rows(tracker, "fast") == get_changed_rows(*snapshots[-2:])
    assert get_tracked_rows(tracker, "slow") == get_changed_rows(snapshots[0], snapshots[-1])


class TwoCollections(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (build_model("pooled", "row_exchange").module.sparse for _ in range(2))
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, step):
        return self.scale * (self.first(make_batch(step)).values() + self.second(make_batch(step + 1)).values()).sum()


def check_distinguishes_equal_table_names():
    model = DistributedModelParallel(TwoCollections(), device=CPU, plan=ShardingPlan({}))
    tracker, before = start_tracker(model), model.state_dict()
    before = {key.removesuffix(".weight"): copy_local_rows(value) for key, value in before.items() if key != "scale"}
    model(0).backward()
    after = {key.removesuffix(".weight"): copy_local_rows(value) for key, value in model.state_dict().items()}
    assert len(before) == 6 and get_tracked_rows(tracker) == get_changed_rows(before, after)


def check_embedding_mode_gives_the_first_values(layout):
    model = build_model("sequence", layout)
    tracker, before = start_tracker(model, TrackingMode.EMBEDDING), copy_weights(model)
    for step in range(3):
        train(model, make_batch(step))
    tracked = tracker.get_unique()
    assert {fqn: rows.ids.tolist() for fqn, rows in tracked.items()} == get_changed_rows(before, copy_weights(model))
    for fqn, rows in tracked.items():
        torch.testing.assert_close(rows.states, before[fqn][rows.ids])


def check_difference_mode_gives_the_growth_of_the_state(kind, layout, mode):
    model = build_model(kind, layout, ROW_WISE_ADAGRAD)
    train(model, make_batch(0))
    tracker, before = start_tracker(model, mode), copy_optimizer_state(model)
    for step in (0, 0) if kind.startswith("zch") else (1, 2):  # An eviction would reset the state.
        train(model, make_batch(step))
    tracked, after = tracker.get_unique(), copy_optimizer_state(model)
    assert {fqn: rows.ids.tolist() for fqn, rows in tracked.items()} == get_changed_rows(before, after)
    for fqn, rows in tracked.items():
        torch.testing.assert_close(rows.states, (after[fqn] - before[fqn])[rows.ids, 0])


def check_last_mode_gives_the_norm_of_the_state(layout):
    model = build_model("pooled", layout, {"optimizer": EmbOptimType.EXACT_ADAGRAD})
    train(model, make_batch(0))
    tracker, before = start_tracker(model, TrackingMode.MOMENTUM_LAST), copy_optimizer_state(model)
    train(model, make_batch(1))
    tracked, after = tracker.get_unique(), copy_optimizer_state(model)
    assert {fqn: rows.ids.tolist() for fqn, rows in tracked.items()} == get_changed_rows(before, after)
    for fqn, rows in tracked.items():
        torch.testing.assert_close(rows.states, before[fqn][rows.ids].norm(dim=1))


def check_rejects_modes_without_their_state(layout):
    with pytest.raises(ValueError, match=r"MOMENTUM_LAST needs state of a fused optimizer, which table '.' lacks"):
        start_tracker(build_model("pooled", layout), TrackingMode.MOMENTUM_LAST)
    with pytest.raises(ValueError, match="MOMENTUM_DIFF needs row-wise state"):
        model = build_model("pooled", layout, {"optimizer": EmbOptimType.EXACT_ADAGRAD})
        start_tracker(model, TrackingMode.MOMENTUM_DIFF)
    with pytest.raises(AssertionError, match="pooled embeddings"):
        start_tracker(build_model("pooled", layout), TrackingMode.EMBEDDING)


def check_rejects_the_raw_id_tracker(layout):
    with pytest.raises(NotImplementedError, match="raw_id_tracker_config"):
        RawIdTracker(build_model("zch_pooled", layout).module)


def check_calls_registered_functions(kind, layout):
    model, calls = build_model(kind, layout), []
    model.module.sparse.register_post_lookup_tracker_fn(lambda *arguments: calls.append(arguments))
    model.module.sparse.register_post_odist_tracker_fn(lambda: calls.append("output_dist"))
    before = copy_weights(model)
    outputs = by_key(model(make_batch(0)))
    looked_up = copy_weights(model)
    sum((values - 1).square().sum() for values in outputs.values()).backward()
    assert calls.pop() == "output_dist"
    fqns, rows_by_fqn = {fqn[-1]: fqn for fqn in before}, {}
    for features, vectors, _module, _raw_ids in calls:
        (feature_name,) = features.keys()
        rows_by_fqn[fqns[feature_name]] = features.values().tolist()
        if kind.endswith("sequence"):
            torch.testing.assert_close(vectors, looked_up[fqns[feature_name]][features.values()])
    assert rows_by_fqn == get_changed_rows(before, copy_weights(model))


SCENARIOS = [
    *((check_lists_exactly_the_changed_rows, *model) for model in MODELS if model[1] != "data_parallel"),
    (check_lists_the_replica_rows_that_each_rank_read,),
    *((check_lists_the_same_rows_as_under_torchrec, layout) for layout in ("table_wise", "row_wise")),
    (check_serves_each_consumer_and_skips_tables,),
    (check_distinguishes_equal_table_names,),
    *((check_embedding_mode_gives_the_first_values, layout) for layout in LAYOUTS["sequence"]),
    (check_difference_mode_gives_the_growth_of_the_state, "pooled", "table_wise", TrackingMode.MOMENTUM_DIFF),
    (check_difference_mode_gives_the_growth_of_the_state, "sequence", "mixed", TrackingMode.ROWWISE_ADAGRAD),
    (check_difference_mode_gives_the_growth_of_the_state, "zch_pooled", "row_exchange", TrackingMode.MOMENTUM_DIFF),
    *((check_last_mode_gives_the_norm_of_the_state, layout) for layout in ("mixed", "column_wise", "row_exchange")),
    *((check_rejects_modes_without_their_state, layout) for layout in ("table_wise", "row_exchange")),
    *((check_rejects_the_raw_id_tracker, layout) for layout in ("table_wise", "row_exchange")),
    *(
        (check_calls_registered_functions, kind, layout)
        for kind in LAYOUTS
        for layout in ("table_wise", "row_exchange")
    ),
]


@pytest.fixture(scope="module")
def tracebacks(request):
    return run_scenarios(SCENARIOS, request)


@pytest.mark.parametrize("name", [name_scenario(scenario) for scenario in SCENARIOS])
def test_scenario(name, tracebacks):
    assert name not in tracebacks, tracebacks[name]
