"""Runs one trial on one rank, and records its observable state and outputs."""

import tempfile
from dataclasses import dataclass, field, replace
from itertools import count

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from shardwright.kernels.collectives import broadcast_object
from shardwright.sharders import load_checkpoint, save_checkpoint

from . import layouts
from .cases import LEARNING_RATE_DECAY, create_position_weights, generate_batches, get_sample_boundaries
from .models import Model, build_features

DENSE_LEARNING_RATE = 1.0  # No table has this rate, so a table that the dense optimizer trains is detected.
SCHEDULERS = {
    "exponential": lambda optimizer: ExponentialLR(optimizer, LEARNING_RATE_DECAY),  # Continues from each group's `lr`.
    # Identifies groups by index.
    "lambda": lambda optimizer: LambdaLR(optimizer, lambda step: LEARNING_RATE_DECAY**step),
}


@dataclass
class RankRecord:
    """States are {key: [(offsets, array)]}. Arrays are NumPy's, which pickle faster than tensors."""

    plan: dict  # {table: (sharding type, column blocks)}
    constrained_tables: set
    rng_state: bytes
    sharded_state: dict  # as the sharders initialized it
    initial_state: dict  # when training began
    final_state: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)  # for each batch and collection, ({key: array}, values or lengths)
    sample_weight_gradients: list = field(default_factory=list)  # for each step, {feature: this rank's part}


def run_trial(trial):
    case = trial.case
    torch.manual_seed(case.seed + (0 if case.ranks_share_seed else 1000 * dist.get_rank()))
    model, constrained_tables = _build_model(trial)
    rng_state, sharded_state = torch.get_rng_state().numpy().tobytes(), copy_state(model)
    if trial.uses_torchrec_sharders:
        _load_seeded_weights(case, model)
    shardings = {
        name: describe_sharding(entry) for tables in model.plan.plan.values() for name, entry in tables.items()
    }
    record = RankRecord(
        shardings,
        constrained_tables,
        rng_state,
        sharded_state,
        copy_state(model) if trial.uses_torchrec_sharders else sharded_state,
    )
    record.final_state = copy_state(_train(trial, model, record))
    return record


def _build_model(trial):
    """The sharded model, and the names of the tables whose sharding type was constrained."""
    model, sharders = Model(trial.case), layouts.build_sharders(trial)
    plan, constrained_tables = layouts.create_plan(trial, model, sharders)
    return shard_on_device(torch.device(trial.device), model, plan, list(sharders.values())), constrained_tables


def shard_on_device(device, module, plan, sharders):
    """Places the shards of every rank on `device`."""
    for entry in (entry for tables in plan.plan.values() for entry in tables.values()):
        if spec := entry.sharding_spec:
            spec.shards = [replace(shard, placement=f"rank:{shard.placement.rank()}/{device}") for shard in spec.shards]
    return DistributedModelParallel(module, device=device, plan=plan, sharders=sharders)


def describe_sharding(sharding):
    shards = getattr(sharding.sharding_spec, "shards", ())
    return sharding.sharding_type, len({shard.shard_offsets[1] for shard in shards}) or 1


def _list_shards(value):
    if isinstance(value, ShardedTensor):
        return [(shard.metadata.shard_offsets, shard.tensor.detach()) for shard in value.local_shards()]
    return [([0] * value.dim(), value.detach())]


def copy_state(model):
    state = model.state_dict()
    return {key: [(offsets, _copy_to_array(shard)) for offsets, shard in _list_shards(state[key])] for key in state}


def _copy_to_array(tensor):
    return tensor.detach().cpu().numpy().copy()


def _load_seeded_weights(case, model):
    state, generator = model.state_dict(), torch.Generator().manual_seed(case.seed)
    for table in (table for collection in case.collections if not collection.zch for table in collection.tables):
        weights = torch.rand(table.row_count, table.embedding_dim, generator=generator) - 0.5
        (key,) = (key for key in state if key.endswith(f".{table.name}.weight"))
        for (row, column), shard in _list_shards(state[key]):
            shard.copy_(weights[row : row + shard.shape[0], column : column + shard.shape[1]])
    for key in state:  # TorchRec initializes feature processors again when it moves them to a GPU.
        if ".position_weights." in key:
            state[key].copy_(torch.from_numpy(create_position_weights(key.rpartition(".")[2])))
    model.load_state_dict(state)


def build_optimizer(case, model, constrained_tables):
    """The optimizer and its scheduler. The dense part is SGD, and a constrained replica gets its table's rate.

    Position weights are not trained: only their gradients are compared.
    """
    learning_rates = {
        table.name: case.get_optimizer(table).learning_rate for table in case.tables if table.name in constrained_tables
    }
    parameters = in_backward_optimizer_filter(model.named_parameters())
    replicas = {name: weight for name, weight in parameters if name.endswith(".weight")}
    groups = [
        {"params": [replicas[name]], "lr": learning_rates.get(name.split(".")[-2], DENSE_LEARNING_RATE)}
        for name in replicas
    ]
    dense_optimizer = KeyedOptimizerWrapper(replicas, lambda _: torch.optim.SGD(groups or [{"params": []}]))
    optimizer = CombinedOptimizer([model.fused_optimizer, dense_optimizer])
    return optimizer, SCHEDULERS[case.scheduler](optimizer) if case.scheduler else None


def _resume(trial, record, model, optimizer, scheduler):
    """A new model, optimizer and scheduler, loaded from a checkpoint of these."""
    has_replicas = any(sharding_type == "data_parallel" for sharding_type, _ in record.plan.values())
    layout = trial.layout if has_replicas else trial.case.resume_layout  # A replica has another optimizer.
    new_model, constrained_tables = _build_model(replace(trial, layout=layout))
    new_optimizer, new_scheduler = build_optimizer(trial.case, new_model, constrained_tables)
    with tempfile.TemporaryDirectory() as local_directory:
        directory = broadcast_object(local_directory, dist.group.WORLD)
        save_checkpoint(directory, model, optimizer, extra={"scheduler": scheduler and scheduler.state_dict()})
        extra = load_checkpoint(directory, new_model, new_optimizer)
        dist.barrier()
    if scheduler:
        new_scheduler.load_state_dict(extra["scheduler"])
    return new_model, new_optimizer, new_scheduler


def _train(trial, model, record):
    """Returns the model that ran the last step."""
    case, device = trial.case, torch.device(trial.device)
    rank, world_size, batch_indices = dist.get_rank(), dist.get_world_size(), count()
    optimizer, scheduler = build_optimizer(case, model, record.constrained_tables)
    for step_index, (step, batches) in enumerate(zip(case.steps, generate_batches(case))):
        if step_index == case.resume_step:
            model, optimizer, scheduler = _resume(trial, record, model, optimizer, scheduler)
        position_weights = {
            name.split(".")[-1]: weight for name, weight in model.named_parameters() if "position_weights" in name
        }
        model.train(step != "evaluate")
        loss = torch.zeros((), requires_grad=True)
        for batch in batches:
            samples = slice(*get_sample_boundaries(case, world_size, next(batch_indices))[rank : rank + 2])
            sample_weights = {
                name: torch.tensor(feature.weights, requires_grad=True) for name, feature in batch.features.items()
            }
            with torch.set_grad_enabled(step != "evaluate"):
                inputs = [
                    build_features(case, collection, batch, samples, sample_weights) for collection in case.collections
                ]
                outputs = model([features.to(device) for features in inputs])
            loss = loss + sum(_compute_loss(*pair, batch, samples) for pair in zip(case.collections, outputs))
            record.outputs.append([copy_output(*pair) for pair in zip(case.collections, outputs)])
        if step != "evaluate":
            (
                loss * world_size
            ).backward()  # TorchRec and DDP average the ranks' gradients, and the reference adds them.
            optimizer.step()
        leaves = {**sample_weights, **position_weights}
        record.sample_weight_gradients.append(
            {name: _copy_to_array(leaf.grad) / world_size for name, leaf in leaves.items() if leaf.grad is not None}
        )
        optimizer.zero_grad()
        for weights in position_weights.values():
            weights.grad = None
        if scheduler and step != "evaluate":  # After `zero_grad`, where TorchRec's optimizer would miss the rate.
            scheduler.step()
    return model


def get_outputs_by_key(collection, output):
    return output.to_dict() if collection.pooled else {key: jagged.values() for key, jagged in output.items()}


def _compute_loss(collection, output, batch, samples):
    loss, outputs_by_key = 0, get_outputs_by_key(collection, output)
    for key, (_, name) in collection.outputs.items():
        rows, feature = samples, batch.features[name]
        if not collection.pooled:
            rows = slice(
                *(sum(feature.get_lengths(feature.bag_indices[:end])) for end in (samples.start, samples.stop))
            )
        loss = loss + (outputs_by_key[key] * outputs_by_key[key].new_tensor(batch.gradients[key][rows])).sum()
    return loss


def copy_output(collection, output):
    outputs_by_key = {key: _copy_to_array(values) for key, values in get_outputs_by_key(collection, output).items()}
    if collection.pooled:
        return outputs_by_key, _copy_to_array(output.values())
    return outputs_by_key, {key: jagged.lengths().tolist() for key, jagged in output.items()}
