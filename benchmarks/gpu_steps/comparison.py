"""Runs several variants on one workload, and compares their times and what they learn."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import ShardedTensor

from support.harness import max_over_ranks, release_memory

from .models import wait_for_output
from .replay import CollectiveReplay
from .timing import count_batches, time_live_ranks, time_replayed_ranks
from .variants import ModelFactory, Variant
from .workloads import Workload, generate_features

ROUND_STEPS = 20


def compare_variants(
    workload: Workload, variants: Sequence[Variant], device: torch.device, replays: bool, round_steps: int = ROUND_STEPS
) -> Iterator[dict]:
    """Yields each variant's result, on every rank.

    `error` is the largest difference of the outputs after two steps from those under TorchRec's table-wise or row-wise
    sharding, relative to the largest output. ZCH, replicas and column shards train differently, and have none.
    """
    batches = generate_features(workload, count_batches(workload, round_steps), dist.get_rank(), device)
    expected_outputs: dict[Variant, Tensor] = {}
    with CollectiveReplay(device) if replays else nullcontext() as replay:
        for variant in variants:
            factory = ModelFactory(variant, workload, device)
            result = {"variant": str(variant), "plan": dict(factory.count_sharding_types())}
            if not workload.zch_size and not {"data_parallel", "column_wise"} & result["plan"].keys():
                reference = Variant("torchrec", ("exact", "uncached", *{"adam"}.intersection(variant.options)))
                if reference not in expected_outputs:
                    expected_outputs[reference] = _train_and_evaluate(
                        ModelFactory(reference, workload, device), batches
                    )
                expected, actual = expected_outputs[reference], _train_and_evaluate(factory, batches)
                error = ((expected - actual).abs().max() / expected.abs().max()).nan_to_num(torch.inf)
                result["error"] = max_over_ranks(float(error))
            if replay is None:
                yield result | time_live_ranks(factory, batches, round_steps)
            else:
                yield result | time_replayed_ranks(factory, batches, round_steps, replay)


def _train_and_evaluate(factory: ModelFactory, batches: Sequence[KeyedJaggedTensor]) -> Tensor:
    release_memory()
    sparse = factory.build_model().module.sparse
    _set_weights(sparse, factory.device)
    for features in (batches[0], batches[1], batches[0]):
        output = wait_for_output(sparse(features))
        parts = [output[key] for key in features.keys()]  # noqa: SIM118
        values = torch.cat([(part if torch.is_tensor(part) else part.values()).flatten() for part in parts])
        (3 * values).sin().sum().backward()
    values = values.detach()
    del sparse, output, parts
    release_memory()
    return values


@torch.no_grad()
def _set_weights(sparse: torch.nn.Module, device: torch.device) -> None:
    """Each weight becomes a function of its row and column, so that every layout starts equal."""
    for value in sparse.state_dict().values():
        assert isinstance(value, ShardedTensor)
        for shard in value.local_shards():
            (first_row, first_column), (row_count, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            if row_count:
                rows = torch.arange(first_row, first_row + row_count, device=device)
                columns = torch.arange(first_column, first_column + width, device=device)
                torch.mul((rows % 997).sin()[:, None], (columns + 1).cos() / 10, out=shard.tensor)
