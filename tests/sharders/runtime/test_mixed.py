"""Tables that TorchRec's module runs, beside stacked ones. Plain tables replace key-value ones, which need CUDA."""

from unittest import mock

import torch
import torch.distributed as dist
from torchrec.distributed import sharding_plan

from shardwright.sharders import default_sharders, load_checkpoint, save_checkpoint
from shardwright.sharders.runtime import mixed
from support.models import CPU, ROW_EXCHANGE, Model, by_key, collection, random_batch, shard, train
from support.ranks import run_ranks

ROW_COUNTS = dict.fromkeys("abc", 20)
LAYOUT = {"a": sharding_plan.row_wise(), "b": ROW_EXCHANGE, "c": sharding_plan.table_wise(rank=1)}


def build_model(torchrec_tables, sequence):
    def build_collection(**options):
        sparse = collection(ROW_COUNTS, sequence, features={"a": ["x", "y"], "b": ["x"], "c": ["z"]}, **options)
        (sparse.embeddings if sequence else sparse.embedding_bags)["c"].requires_grad_(False)
        return sparse

    with mock.patch.object(mixed, "_needs_torchrec_module", lambda config, _: config.name in torchrec_tables):
        model = shard(build_collection(), LAYOUT, default_sharders({"learning_rate": 0.5}))
    torch.manual_seed(0)
    assert model.load_state_dict(Model(build_collection(device=CPU)).state_dict()) == ([], [])
    return model


def compare_with_stacked_tables(directory):
    batch = random_batch("xyz", 20, seed=dist.get_rank())
    for sequence in (False, True):
        actual, expected = build_model("ac", sequence), build_model("", sequence)
        assert len(actual.module.sparse.parts) == 3
        assert list(actual.state_dict()) == list(expected.state_dict())
        for model in (actual, expected):
            train(model, batch)
        save_checkpoint(directory, actual, actual.fused_optimizer)
        resumed = build_model("ac", sequence)
        load_checkpoint(directory, resumed, resumed.fused_optimizer)
        for model in (actual, resumed):
            assert list(by_key(model(batch))) == ["x@a", "y", "x@b", "z"]
            torch.testing.assert_close(by_key(model(batch)), by_key(expected(batch)))


def test_a_mixed_collection_trains_and_resumes_as_a_stacked_one(tmp_path):
    run_ranks(compare_with_stacked_tables, tmp_path)
