import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.types import ShardedTensor

from shardwright.sharders import default_sharders
from support.models import random_batch, retyped, shard
from support.ranks import run_ranks
from tests.sharders.defaults_helpers import MODULES, ROWS, values


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict(), "progress": {"step": 1}}


def whole_on(rank, name):
    return retyped(place.column_wise(ranks=[rank]), "table_column_wise") if "tower" in name else place.table_wise(rank)


def move_each_kind_of_table(folder):
    batch, gathered = random_batch(ROWS, 40, seed=dist.get_rank()), []
    for name, build in MODULES.items():
        saved, loaded = (shard(build(), {"a": whole_on(rank, name)}, default_sharders()) for rank in (0, 1))
        values(saved(batch)).sum().backward()
        expected = values(saved(batch))
        assert not torch.equal(values(loaded(batch)), expected)
        dcp.save(state_of(saved), checkpoint_id=folder / name)
        state = state_of(loaded)
        dcp.load(state, checkpoint_id=folder / name)
        loaded.load_state_dict(state["model"])
        loaded.fused_optimizer.load_state_dict(state["optimizer"])
        torch.testing.assert_close(values(loaded(batch)), expected, msg=name)

        if "tower" in name:  # Tensors that are not the model's own, so nothing is loaded in place.
            twin = shard(build(), {"a": whole_on(0, name)}, default_sharders())
            for weight in twin.parameters():
                weight.detach().zero_()
            assert twin.load_state_dict(saved.state_dict()) == ([], [])
            torch.testing.assert_close(values(twin(batch)), expected, msg=name)

        (weights,) = (value for value in state["model"].values() if isinstance(value, ShardedTensor))
        whole = torch.zeros(weights.size()) if dist.get_rank() == 0 else None
        weights.gather(out=whole)
        gathered.append(whole is not None and bool(whole.any(1).all()))
    relabel_a_whole_table(folder / "relabelled", batch)
    return gathered


def relabel_a_whole_table(folder, batch):
    """A replan lists a column-wise table of one block as table-wise, and its row-wise state must follow."""
    sharders = default_sharders({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1})
    layouts = place.column_wise(ranks=[1], compute_kernel="fused"), place.table_wise(rank=0)
    saved, loaded = (shard(MODULES["bags"](), {"a": layout}, sharders) for layout in layouts)
    values(saved(batch)).sum().backward()
    dcp.save(state_of(saved), checkpoint_id=folder)
    dcp.load(state_of(loaded), checkpoint_id=folder)
    for model in (saved, loaded):
        values(model(batch)).sum().backward()
    torch.testing.assert_close(values(loaded(batch)), values(saved(batch)))


def test_a_rank_with_no_shard_of_a_table_loads_beside_an_empty_optimizer_state(tmp_path):
    gathered, _ = run_ranks(move_each_kind_of_table, tmp_path)
    assert gathered == [True] * len(MODULES)
