"""Assigns layers to pipeline stages, and builds each stage's schedule."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .config import DenseConfig, DenseError

MAX_PASSES = 2**18  # in one step; the planner simulates each


class PipelineAction(NamedTuple):
    """One microbatch's pass through one chunk. Chunk c runs on stage c % stages."""

    backward: bool
    chunk: int
    microbatch: int


def list_divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, int(number**0.5) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def find_closest(target: int, valid: Iterable[int]) -> int:
    return min(valid, key=lambda value: (abs(value - target), value))


def pipeline_layout(
    layers: int,
    stages: int,
    *,
    virtual_stages: int = 1,
    account_for_embedding_in_pipeline_split: bool = False,
    account_for_loss_in_pipeline_split: bool = False,
) -> list[list[list[int]]]:
    """Per stage, per chunk, the layer numbers. Each flag makes its end of the tower count as one layer."""
    for name, value in ("layers", layers), ("stages", stages), ("virtual_stages", virtual_stages):
        if not isinstance(value, int) or value < 1:
            raise DenseError(f"{name} must be a whole number of at least 1, got {value!r}")
    embedding = bool(account_for_embedding_in_pipeline_split)
    loss = bool(account_for_loss_in_pipeline_split)
    slots = layers + embedding + loss
    chunks = stages * virtual_stages
    if slots % chunks:
        raise DenseError(_explain_uneven_split(layers, stages, virtual_stages, embedding, loss))
    size = slots // chunks
    numbers = [
        [layer for layer in range(chunk * size - embedding, (chunk + 1) * size - embedding) if 0 <= layer < layers]
        for chunk in range(chunks)
    ]
    return [numbers[stage::stages] for stage in range(stages)]


def _explain_uneven_split(layers: int, stages: int, virtual: int, embedding: bool, loss: bool) -> str:
    slots = layers + embedding + loss
    fixes = []
    for new_embedding, new_loss in (not embedding, loss), (embedding, not loss), (not embedding, not loss):
        if (layers + new_embedding + new_loss) % (stages * virtual) == 0:
            changes = ("embedding", embedding, new_embedding), ("loss", loss, new_loss)
            fixes.append(
                " with ".join(f"account_for_{end}_in_pipeline_split={new}" for end, old, new in changes if old != new)
            )
    new_stages = find_closest(stages, list_divisors(slots))
    new_virtual = find_closest(virtual, list_divisors(slots // new_stages)) if new_stages > 1 else 1
    fixes.append(f"pipeline_stages={new_stages} with virtual_stages={new_virtual}")
    counted = f"{layers} layers" + (" + the embedding" if embedding else "") + (" + the loss" if loss else "")
    return (
        f"{counted} make {slots} slots, which do not divide into {stages} stages x {virtual} virtual stages. "
        f"Nearest valid: {'; or '.join(fixes)}"
    )


def list_chunk_segments(layout: list[list[list[int]]]) -> list[list[int]]:
    """Each chunk's segments, in execution order: 0 precedes the layers, 1 + i is layer i, the last is the loss."""
    chunks = [[layer + 1 for layer in layers] for round_ in zip(*layout) for layers in round_]
    last = sum(map(len, chunks)) + 1
    chunks[0].insert(0, 0)
    chunks[-1].append(last)
    return chunks


def compute_slice_sizes(elements: int, ranks: int) -> list[int]:
    """Each tensor-parallel rank's share of a flattened tensor; the first ranks take the remainder."""
    return [elements // ranks + (rank < elements % ranks) for rank in range(ranks)]


def list_microbatch_counts(config: DenseConfig, samples: int) -> list[int]:
    """The microbatch counts that the schedule supports for `samples` per tower replica."""
    group = config.pipeline_stages if config.virtual_stages > 1 else 1
    return [count for count in list_divisors(samples) if count % group == 0]


def resolve_microbatch_count(config: DenseConfig, world_size: int, batch_size: int) -> int:
    """Check the parallel sizes against the cluster and the batch, and choose the number of microbatches."""
    stages = config.pipeline_stages
    tensor_parallel = config.sharding.tensor_parallel
    if world_size % config.replica_ranks:
        new_tensor = find_closest(tensor_parallel, list_divisors(world_size))
        raise DenseError(
            f"{stages} pipeline stages x {tensor_parallel} tensor-parallel ranks = {config.replica_ranks}, which does "
            f"not divide the world size {world_size}. Nearest valid: "
            f"pipeline_stages={find_closest(stages, list_divisors(world_size // new_tensor))} with "
            f"tensor_parallel={new_tensor}"
        )
    samples = batch_size * config.replica_ranks
    valid = list_microbatch_counts(config, samples)
    if config.microbatches is None:
        # GPipe found the bubble negligible from four microbatches a stage (arXiv:1811.06965, section 2.3).
        return find_closest(4 * stages, valid) if stages > 1 else 1
    if config.microbatches not in valid:
        raise DenseError(
            f"microbatches={config.microbatches} must divide the {samples} samples of a copy of the tower "
            f"({config.replica_ranks} ranks x batch size {batch_size})"
            + (f" and, with virtual stages, be a multiple of the {stages} stages" if config.virtual_stages > 1 else "")
            + f". Nearest valid: microbatches={find_closest(config.microbatches, valid)}"
        )
    if (passes := config.microbatches * stages * config.virtual_stages) > MAX_PASSES:
        raise DenseError(f"microbatches x stages x virtual stages is {passes:,}, over the limit of {MAX_PASSES:,}")
    return config.microbatches


def build_schedule(stage: int, stages: int, virtual_stages: int, microbatches: int) -> list[PipelineAction]:
    """One stage's 1F1B order; with virtual stages, the interleaved order of arXiv:2104.04473."""
    group = stages if virtual_stages > 1 else microbatches
    chunks = range(stage, stages * virtual_stages, stages)

    def list_passes(backward: bool) -> list[PipelineAction]:
        return [
            PipelineAction(backward, chunk, microbatch)
            for first in range(0, microbatches, group)
            for chunk in (reversed(chunks) if backward else chunks)
            for microbatch in range(first, first + group)
        ]

    forwards = list_passes(False)
    backwards = list_passes(True)
    later_stages = stages - stage - 1
    warm_up = later_stages if virtual_stages == 1 else 2 * later_stages + (virtual_stages - 1) * stages
    steady = [action for pair in zip(forwards[warm_up:], backwards) for action in pair]
    return forwards[:warm_up] + steady + backwards[len(steady) // 2 :]


def simulate_makespan(schedules: list[list[PipelineAction]], duration: Callable[[PipelineAction], float]) -> float:
    """The finish time of the last stage, if each action starts once its stage is idle and its input is ready."""
    last = max(action.chunk for action in schedules[-1])
    finish_times: dict[PipelineAction, float] = {}
    clock = [0.0] * len(schedules)
    position = [0] * len(schedules)
    for _ in range(sum(map(len, schedules))):
        for stage, actions in enumerate(schedules):
            while position[stage] < len(actions):
                action = actions[position[stage]]
                source = action.chunk + (1 if action.backward else -1)
                arrival = finish_times.get(action._replace(chunk=source)) if 0 <= source <= last else 0.0
                if arrival is None:
                    break
                clock[stage] = finish_times[action] = max(clock[stage], arrival) + duration(action)
                position[stage] += 1
        if all(next_index == len(actions) for next_index, actions in zip(position, schedules)):
            return max(clock)
    raise AssertionError("the pipeline's schedule deadlocks")
