"""Times one variant's step under TorchRec's training pipeline. No timed batch has been trained on before."""

import time
from collections.abc import Sequence
from itertools import cycle

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist, TrainPipelineSparseDist
from torchrec.optim.optimizers import in_backward_optimizer_filter

from support.harness import max_over_ranks, release_memory

from .links import LINKS
from .models import Batch
from .replay import CollectiveReplay, ReplayMode, wait_for_turn
from .variants import ModelFactory
from .workloads import Workload

SETUP_STEPS = 4  # DistributedDataParallel and TorchRec run extra collectives in their first steps.
ROUND_COUNT = 4  # When replaying, the rounds alternate between the links.
PIPELINE_DEPTH = 4


def count_batches(workload: Workload, round_steps: int) -> int:
    return SETUP_STEPS + workload.warmup_steps + ROUND_COUNT * (1 + round_steps) + PIPELINE_DEPTH


class TrainingRun:
    """A new model and its pipeline, after the setup steps."""

    def __init__(
        self, factory: ModelFactory, batches: Sequence[KeyedJaggedTensor], replay: CollectiveReplay | None = None
    ) -> None:
        self._device = factory.device
        self._warmup_steps = factory.workload.warmup_steps
        model = factory.build_model()
        if replay is not None:
            replay.replace_all_reduce(model)
        named_weights = in_backward_optimizer_filter(model.named_parameters())
        weights = [weight for _, weight in named_weights] or [torch.nn.Parameter(torch.zeros(()))]
        prefetches = "prefetch" in factory.variant.options
        pipeline_type = PrefetchTrainPipelineSparseDist if prefetches else TrainPipelineSparseDist
        self._pipeline = pipeline_type(model, torch.optim.SGD(weights, lr=0.01), self._device)
        self._batches = iter([Batch(_copy_without_caches(features)) for features in batches])
        self._time_steps(SETUP_STEPS)

    def warm_up(self) -> None:
        self._time_steps(self._warmup_steps)

    def time_round(self, step_count: int) -> float:
        """Milliseconds per step."""
        self._time_steps(1)
        return self._time_steps(step_count)

    def _time_steps(self, step_count: int) -> float:
        device_module = torch.get_device_module(self._device)
        device_module.synchronize()
        start = time.perf_counter()
        for _ in range(step_count):
            self._pipeline.progress(self._batches)
        device_module.synchronize()
        return (time.perf_counter() - start) * 1000 / step_count

    def close(self) -> None:
        self._pipeline.detach()
        del self._pipeline
        release_memory()


def _copy_without_caches(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(
        features.keys(), features.values(), lengths=features.lengths(), length_per_key=features.length_per_key()
    )


def time_live_ranks(factory: ModelFactory, batches: Sequence[KeyedJaggedTensor], round_steps: int) -> dict:
    """All ranks run together, and everything is measured."""
    run = TrainingRun(factory, batches)
    run.warm_up()
    step_ms = min(max_over_ranks(run.time_round(round_steps)) for _ in range(ROUND_COUNT))
    run.close()
    return {"step_ms": {"measured": step_ms}}


def time_replayed_ranks(
    factory: ModelFactory, batches: Sequence[KeyedJaggedTensor], round_steps: int, replay: CollectiveReplay
) -> dict:
    """One model records. A second one replays, so that its caches and ZCH tables see each batch once."""
    replay.mode = ReplayMode.RECORD
    run = TrainingRun(factory, batches, replay)
    replay.messages.clear()
    run.warm_up()
    for _ in range(ROUND_COUNT):
        run.time_round(round_steps)
    messages, replay.messages = replay.messages, type(replay.messages)()
    run.close()

    run = TrainingRun(factory, batches, replay)
    replay.mode, replay.messages = ReplayMode.REPLAY, messages
    step_ms = dict.fromkeys(LINKS, torch.inf)
    for _ in wait_for_turn():
        run.warm_up()
        for _, link in zip(range(ROUND_COUNT), cycle(LINKS)):
            replay.link = link
            step_ms[link] = min(step_ms[link], run.time_round(round_steps))
    step_count = factory.workload.warmup_steps + ROUND_COUNT * (1 + round_steps)
    result = {
        "step_ms": {link: max_over_ranks(milliseconds) for link, milliseconds in step_ms.items()},
        "sent_mb": sum(message.byte_count for message in messages) / step_count / 1e6,
        "collectives": len(messages) / step_count,
    }
    replay.mode = ReplayMode.TRANSPORT
    run.close()
    dist.barrier()
    replay.messages.clear()
    return result
