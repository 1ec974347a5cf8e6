"""Each option, and a spread of combinations, must train exactly as the unsharded model does on the global batch."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

from shardwright.planner.dense import DenseError, DenseTower
from shardwright.sharders import default_sharders
from shardwright.sharders.dense import shard_tower
from support.ranks import run_ranks
from tests.planner.dense.towers import plan_for

WORLD_SIZE = 4
BATCH = 3
ROWS = 24
RATE = 0.1
STEPS = 3
# With a width of 5 and 3 samples, the tensors between stages do not divide evenly among 2 ranks.
WIDTH = 5


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.up = nn.Linear(WIDTH, 8)
        self.down = nn.Linear(8, WIDTH)

    def forward(self, x, first, *, gain):
        return x + gain * first * self.dropout(self.down(torch.tanh(self.up(self.norm(x)))))


class Tower(nn.Module):
    """Has what makes cutting hard: a value that every layer reads, an input read at both ends, its own parameter."""

    def __init__(self, depth, dropout):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(WIDTH))
        self.embed = nn.Linear(16, WIDTH)
        self.layers = nn.ModuleList(Block(dropout) for _ in range(depth))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, pooled, labels, weights=None):
        x = first = self.embed(pooled) + self.shift
        for layer in self.layers:
            x = layer(x, first, gain=0.5)
        scores = self.head(x).view(first.shape[0]) + pooled[:, 0]
        return F.mse_loss(scores if weights is None else scores * weights, labels), scores.detach()


class Model(nn.Module):
    def __init__(self, depth, dropout=0.0):
        super().__init__()
        self.tables = EmbeddingBagCollection(
            [EmbeddingBagConfig(name=name, embedding_dim=8, num_embeddings=ROWS, feature_names=[name]) for name in "ab"]
        )
        self.outside = nn.Linear(16, 16)
        self.tower = Tower(depth, dropout)

    def forward(self, ids, labels):
        lengths = torch.full((2 * len(labels),), 2)
        pooled = self.tables(KeyedJaggedTensor(["a", "b"], ids.transpose(0, 1).flatten(), lengths=lengths))
        return self.tower(self.outside(torch.cat([pooled["a"], pooled["b"]], 1)), labels)


PAIRED = {"strategy": "fsdp", "tensor_parallel": 2, "tensor_parallel_pairs": [["up", "down"]]}
ENDS = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}
CASES = {
    "replicated": {},
    "checkpoint": {"remat": "checkpoint"},
    "every other layer": {
        "sharding": "fsdp",
        "remat": {"activation_checkpoint_layers": "Block", "checkpoint_every": 2},
    },
    "scan_offload": {"remat": "scan_offload"},
    "microbatches": {"microbatches": 3},
    "fsdp": {"sharding": "fsdp"},
    "fsdp, blocks coalesced": {"sharding": "fsdp", "module_granularity_threshold": 27},
    "fsdp, all coalesced": {"sharding": "fsdp", "module_granularity_threshold": 1000},
    "fsdp, a class checkpointed": {"sharding": "fsdp", "remat": {"activation_checkpoint_layers": ["LayerNorm"]}},
    "fsdp_tp": {"sharding": "fsdp_tp", "remat": "checkpoint"},
    "replicated, tensor-parallel": {"sharding": PAIRED | {"strategy": "replicated"}},
    "2 stages, replicated": {"pipeline_stages": 2},
    "2 stages, fsdp": {"pipeline_stages": 2, "sharding": "fsdp", "remat": "checkpoint"},
    "4 stages, two of them without layers": {"pipeline_stages": 4, **ENDS},
    "virtual stages": {"depth": 6, "pipeline_stages": 2, "virtual_stages": 2, "sharding": "fsdp", **ENDS},
    "4 virtual stages": {
        "depth": 7,
        "pipeline_stages": 4,
        "virtual_stages": 2,
        "account_for_loss_in_pipeline_split": True,
    },
    "everything": {"depth": 4, "pipeline_stages": 2, "sharding": PAIRED, "remat": "scan_offload"},
    **{
        f"pipe_partitioned={pipe}, grad_partitioned={grad}": {
            "pipeline_stages": 2,
            "microbatches": 4,
            "sharding": PAIRED,
            "pipe_partitioned": pipe,
            "grad_partitioned": grad,
        }
        for pipe in (False, True)
        for grad in (False, True)
    },
}


PIPELINE_CASES = ["2 stages, fsdp", "4 stages, two of them without layers", "virtual stages", "4 virtual stages"]


def distribute(reference, options):
    model = copy.deepcopy(reference)
    if dist.get_rank():
        nn.init.zeros_(model.tower.head.weight)  # rank 0's values must win
    examples = torch.empty(BATCH, 16, requires_grad=True), torch.empty(BATCH)
    dense = plan_for(DenseTower(model.tower, examples, **options), WORLD_SIZE, BATCH, path="tower")
    sharders = default_sharders({"learning_rate": RATE})
    sharder = next(sharder for sharder in sharders if sharder.module_type is EmbeddingBagCollection)
    placements = {"a": table_wise(WORLD_SIZE - 1, compute_kernel="fused"), "b": row_wise(compute_kernel="fused")}
    plan = construct_module_sharding_plan(model.tables, placements, sharder, WORLD_SIZE, WORLD_SIZE, "cpu")
    model = DistributedModelParallel(
        model, plan=ShardingPlan({"tables": plan}), sharders=sharders, init_data_parallel=False
    )
    shard_tower(model, dense)
    for local, full_weight in iter_table_shards(model, reference):
        local.copy_(full_weight)
    return model, dense


def iter_table_shards(model, reference):
    for name, weight in model.module.tables.state_dict().items():
        for shard in weight.local_shards():
            full_weight = reference.tables.state_dict()[name]
            yield shard.tensor, full_weight.narrow(0, shard.metadata.shard_offsets[0], len(shard.tensor))


def gather_full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compute_max_error(actual, expected):
    return (actual - expected).abs().max().item() if actual.numel() else 0.0  # a small table's last row shard is empty


def compare(options):
    options = dict(options)
    torch.manual_seed(0)
    reference = Model(options.pop("depth", 2))
    model, dense = distribute(reference, options)
    owned = {name: weight for name, weight in model.module.named_parameters() if not name.startswith("tables")}
    optimizers = torch.optim.SGD(reference.parameters(), RATE), torch.optim.SGD(owned.values(), RATE)
    errors = {"loss": [], "scores": [], "dense gradients": [], "tables": [0.0]}
    torch.manual_seed(1)
    # The last batch is short, as an epoch's is. Scan would compile again for it.
    for step, size in enumerate([BATCH] * (STEPS - 1) + [BATCH - ("scan" not in str(options))]):
        ids = torch.randint(ROWS, (WORLD_SIZE, size, 2, 2))
        labels = torch.randn(WORLD_SIZE, size)
        if step == 1:
            with torch.no_grad():
                local_batch = ids[dist.get_rank()], labels[dist.get_rank()]
                errors["evaluation"] = [compute_max_error(model.eval()(*local_batch)[1], reference(*local_batch)[1])]
            model.train()
        expected, scores = reference(ids.flatten(0, 1), labels.flatten())
        loss, local_scores = model(ids[dist.get_rank()], labels[dist.get_rank()])
        for optimizer, value in zip(optimizers, (expected, loss)):
            optimizer.zero_grad()
            (0.5 * value).backward()
            optimizer.step()
        mean = loss.detach() / WORLD_SIZE
        dist.all_reduce(mean)
        errors["loss"].append(compute_max_error(mean, expected))
        errors["scores"].append(compute_max_error(local_scores, scores.view(WORLD_SIZE, size)[dist.get_rank()]))
        errors["dense gradients"] += [
            compute_max_error(gather_full_tensor(w.grad), reference.get_parameter(name).grad)
            for name, w in owned.items()
        ]
        errors["tables"] += [
            compute_max_error(local, expected) for local, expected in iter_table_shards(model, reference)
        ]
    allocated = sum(getattr(weight, "_local_tensor", weight).nbytes for weight in model.module.tower.parameters())
    return {
        "gaps": {name: max(values) for name, values in errors.items()},
        "names": set(owned),
        "all names": {name for name, _ in reference.named_parameters() if not name.startswith("tables")},
        "bytes": (allocated, dense.get_budget(dist.get_rank()).parameters),
    }


def check_guards():
    torch.manual_seed(0)
    model, dense = distribute(Model(2, dropout=0.5), {"sharding": PAIRED})
    torch.manual_seed(dist.get_rank())
    model(torch.randint(ROWS, (BATCH, 2, 2)), torch.randn(BATCH))[0].backward()
    with pytest.raises(DenseError, match="init_data_parallel=False"):
        shard_tower(model, dense)
    size = BATCH + dist.get_rank() % 2
    with pytest.raises(ValueError, match="padded to the same shapes"):
        model.module.tower(torch.randn(size, 16), torch.randn(size))
    return gather_full_tensor(model.module.tower.embed.weight.grad)


def compare_in_bfloat16():
    torch.manual_seed(0)
    reference = Model(2)
    batch = (torch.randint(ROWS, (BATCH, 2, 2)), torch.randn(BATCH))
    model, _ = distribute(
        reference, {"pipeline_stages": 2, "sharding": "fsdp", "remat": "checkpoint", "autocast": "bfloat16"}
    )
    for module in reference, model:
        with torch.autocast("cpu", torch.bfloat16):
            loss, _ = module(*batch)
        loss.backward()
    pairs = [(w.grad, reference.tower.get_parameter(name).grad) for name, w in model.module.tower.named_parameters()]
    return max(((gather_full_tensor(actual) - expected).norm() / expected.norm()).item() for actual, expected in pairs)


def resume_checkpoint(directory):
    """The scores before a checkpoint, and after loading it under other options."""
    batch = torch.randint(ROWS, (BATCH, 2, 2)), torch.randn(BATCH)
    saved, _ = distribute(Model(2), {"pipeline_stages": 2, "sharding": PAIRED})
    loaded, _ = distribute(Model(2), {"sharding": "fsdp"})
    checkpoint.save(saved.state_dict(), checkpoint_id=directory)
    checkpoint.load(state := loaded.state_dict(), checkpoint_id=directory)
    loaded.load_state_dict(state)
    with torch.no_grad():
        return saved(*batch)[1], loaded(*batch)[1]


@contextmanager
def record_links():
    """Collect the (group, peer, direction) of each point-to-point transfer."""
    links = set()

    def wrap(function, direction):
        def record_transfer(tensor, peer, group):
            links.add((group.group_name, peer, direction))
            return function(tensor, peer, group)

        return record_transfer

    directions = {"send": "out", "isend": "out", "recv": "in"}
    with mock.patch.multiple(dist, **{name: wrap(getattr(dist, name), value) for name, value in directions.items()}):
        yield links


def record_setup_and_step_links(case):
    options = dict(CASES[case])
    with record_links() as setup_links:
        model, _ = distribute(Model(options.pop("depth", 2)), options)
    with record_links() as step_links:
        model(torch.randint(ROWS, (BATCH, 2, 2)), torch.randn(BATCH))[0].backward()
    return setup_links, step_links


def run_all(directory):
    # Inductor would take a quarter of a minute on each rank; tests/planner/dense/test_footprint.py runs it.
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        results = {}
        for name, options in CASES.items():
            torch.compiler.reset()
            results[name] = compare(options)
    results["links"] = {case: record_setup_and_step_links(case) for case in PIPELINE_CASES}
    return results | {
        "dropout": check_guards(),
        "bfloat16": compare_in_bfloat16(),
        "resumed": resume_checkpoint(directory),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(run_all, tmp_path_factory.mktemp("checkpoint"), world=WORLD_SIZE)


@pytest.mark.parametrize("case", CASES)
def test_trains_like_the_unsharded_model(ranks, case):
    for rank in ranks:
        assert max(rank[case]["gaps"].values()) < 1e-5, rank[case]["gaps"]
    assert set().union(*(rank[case]["names"] for rank in ranks)) == ranks[0][case]["all names"]


@pytest.mark.parametrize("case", CASES)
def test_ranks_hold_the_planned_parameters(ranks, case):
    allocated, planned = zip(*(rank[case]["bytes"] for rank in ranks))
    # FSDP shards by rows, so the last ranks may hold less.
    assert all(map(int.__le__, allocated, planned))
    assert allocated[0] == planned[0]


@pytest.mark.parametrize("case", PIPELINE_CASES)
def test_exactly_the_links_of_a_step_are_opened_before_it(ranks, case):
    for rank in ranks:
        setup_links, step_links = rank["links"][case]
        assert step_links and setup_links == step_links


def test_tensor_parallel_peers_drop_out_alike(ranks):
    assert ranks[0]["dropout"].abs().sum() > 0
    torch.testing.assert_close(ranks[0]["dropout"], ranks[1]["dropout"])


def test_autocast_loses_no_microbatch_s_gradient(ranks):
    assert max(rank["bfloat16"] for rank in ranks) < 0.03


def test_checkpoints_load_under_other_options(ranks):
    for rank in ranks:
        torch.testing.assert_close(*rank["resumed"])
