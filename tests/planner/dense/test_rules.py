"""The options' rules, against examples worked by hand."""

import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn

from shardwright.planner.dense import DenseConfig, DenseError, coalesced_modules, pipeline_layout
from shardwright.planner.dense.pipeline import PipelineAction, build_schedule, compute_slice_sizes, simulate_makespan


def compute_layout(layers, stages, virtual=1, embedding=False, loss=False):
    return pipeline_layout(
        layers,
        stages,
        virtual_stages=virtual,
        account_for_embedding_in_pipeline_split=embedding,
        account_for_loss_in_pipeline_split=loss,
    )


@pytest.mark.parametrize(
    ("arguments", "counts"),
    [
        ((8, 4), [2, 2, 2, 2]),
        ((6, 4, 1, True, True), [1, 2, 2, 1]),
        ((7, 4, 1, True, False), [1, 2, 2, 2]),
        ((7, 4, 1, False, True), [2, 2, 2, 1]),
        ((2, 4, 1, True, True), [0, 1, 1, 0]),
        ((126, 16, 1, True, True), [7, *[8] * 14, 7]),
    ],
)
def test_layers_per_stage(arguments, counts):
    stages = compute_layout(*arguments)
    assert [len(chunk) for (chunk,) in stages] == counts
    assert [layer for (chunk,) in stages for layer in chunk] == list(range(arguments[0]))


def test_virtual_stages_interleave():
    assert compute_layout(6, 2, 2, True, True) == [[[0], [3, 4]], [[1, 2], [5]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((8, 4, 1, True, True), r"make 10 slots.*4 stages.*embedding_in_pipeline_split=False with .*pipeline_stages=5"),
        ((10, 4, 2, True, True), r"make 12 slots.*pipeline_stages=4 with virtual_stages=1"),
        ((7, 4), r"account_for_embedding_in_pipeline_split=True; or account_for_loss_in_pipeline_split=True"),
        ((4, 0), r"stages must be .* got 0"),
    ],
)
def test_uneven_splits_are_refused(arguments, message):
    with pytest.raises(DenseError, match=message):
        compute_layout(*arguments)


def test_first_ranks_take_the_remainder():
    assert compute_slice_sizes(10, 4) == [3, 3, 2, 2]


@pytest.mark.parametrize(("stages", "virtual", "microbatches"), [(1, 1, 3), (4, 1, 8), (4, 1, 2), (2, 2, 4), (4, 3, 8)])
def test_schedules_have_the_published_bubble(stages, virtual, microbatches):
    schedules = [build_schedule(stage, stages, virtual, microbatches) for stage in range(stages)]
    assert simulate_makespan(schedules, lambda action: 1 + action.backward) == 3 * (microbatches * virtual + stages - 1)


def test_schedules_cannot_deadlock_when_a_gradient_waits_for_the_one_before():
    for stages, virtual, groups in itertools.product(range(2, 7), range(1, 4), range(1, 4)):
        queues = [build_schedule(stage, stages, virtual, groups * stages) for stage in range(stages)]
        done = set()
        received = set()
        unclaimed = {}
        while any(queues):
            before = len(done), len(received)
            for stage, queue in enumerate(queues):
                for backward, chunk, microbatch in queue[:1]:
                    source = PipelineAction(backward, chunk + (1 if backward else -1), microbatch)
                    if 0 <= source.chunk < stages * virtual and source not in done:
                        continue
                    received.add(source)
                    if backward and chunk:
                        if stage in unclaimed and unclaimed[stage] not in received:
                            continue
                        unclaimed[stage] = queue[0]
                    done.add(queue.pop(0))
            assert (len(done), len(received)) != before, (stages, virtual, groups)


class ParameterContainer(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


def create_blocks():
    return nn.ModuleList(
        ParameterContainer(linears=nn.ModuleList(nn.Linear(32, 32) for _ in range(16))) for _ in range(8)
    )


@pytest.mark.parametrize(
    ("threshold", "chosen"),
    [
        (0, []),
        (992, []),
        (993, [f"blocks.{n}" for n in range(8)]),
        (1957, [f"blocks.{n}" for n in range(8)]),
        (1958, [""]),
    ],
)
def test_coalescing(threshold, chosen):
    assert coalesced_modules(ParameterContainer(blocks=create_blocks(), head=nn.Linear(32, 4096)), threshold) == chosen


def test_the_root_is_taken_first():
    assert coalesced_modules(ParameterContainer(blocks=create_blocks()), 985) == []
    assert coalesced_modules(ParameterContainer(blocks=create_blocks()), 993) == [""]


def test_what_is_never_coalesced():
    with torch.device("meta"):
        huge = ParameterContainer(
            a=nn.Linear(40_000, 40_000), idle=ParameterContainer(relu=nn.ReLU()), row=nn.Sequential(nn.Linear(2, 2))
        )
    assert coalesced_modules(huge, 10**12) == []


@pytest.mark.parametrize(("setting", "ranks"), list(itertools.product([True, False, "auto"], [1, 2])))
def test_partitioning_needs_tensor_parallelism(setting, ranks):
    config = DenseConfig.parse({"pipe_partitioned": setting, "sharding": {"tensor_parallel": ranks}})
    assert config.is_partitioned(config.pipe_partitioned) == (ranks == 2 and setting in (True, "auto"))
    assert config.is_partitioned(config.grad_partitioned) == (ranks == 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remat": "scan_ofload"}, "Did you mean 'scan_offload'"),
        ({"pipeline_stage": 2}, "Did you mean 'pipeline_stages'"),
        ({"optimizer": "adagard"}, "Did you mean 'adagrad'"),
        ({"module_granularity_threshold": -1}, "module_granularity_threshold.*not -1"),
        ({"tflops": float("nan")}, "tflops.*not nan"),
        ({"virtual_stages": 2}, "needs a pipeline"),
        ({"pipeline_stages": 2, "autocast": "float16"}, "bfloat16"),
        ({"remat": {"offload_tensors": ["layer_input"]}}, "needs scan_layers"),
        ({"remat": {"offload_tensors": ["layer_input"], "scan_layers": "auto"}}, "exactly 1 class.*there are 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DenseError, match=message):
        DenseConfig.parse(options)


def test_deciding_needs_no_torch():
    code = "import sys, shardwright.planner.planning.joint; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
