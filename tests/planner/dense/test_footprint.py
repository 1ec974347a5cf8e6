"""Traced footprints, against torch's profiler and FLOP counter on real tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode
from torchrec import KeyedTensor

from shardwright.kernels.dense import remat
from shardwright.planner.dense import REMAT_PRESETS, DenseError, DenseTower
from support.dense_towers import Cross, Hstu, Tower, Transformer, create_inputs, measure_peak_bytes
from tests.planner.dense.towers import plan_for

EVERY_OTHER = {"activation_checkpoint_layers": "auto", "checkpoint_every": 2}
KINDS = {"hstu": (Hstu, (8, 64, 32)), "transformer": (Transformer, (8, 64, 32)), "dcn": (Cross, (1024, 32))}


@pytest.mark.parametrize(
    ("kind", "mode"),
    # Inductor is slow, so the other compiled cases are left to benchmarks/dense_memory.py.
    [
        *((kind, mode) for kind in KINDS for mode in ("for_loop", "checkpoint")),
        ("dcn", "scan_offload"),
        ("hstu", EVERY_OTHER),
    ],
)
def test_peak_activations(kind, mode):
    layer, shape = KINDS[kind]
    tower = Tower(layer, shape[-1], 6)
    batch = create_inputs(*shape)
    plan = plan_for(DenseTower(tower, batch, remat=mode), 1, shape[0])
    remat.apply_remat(
        tower,
        plan.setup.layers,
        plan.setup.checkpointed,
        mode == "scan_offload",
        plan.setup.config.remat.offload_tensors,
        remat.HostLink(torch.device("cpu")),
    )
    tower(*batch).backward()
    with profile(profile_memory=True) as profiler:
        tower(*batch).backward()
    assert plan.stages[0].activations == pytest.approx(measure_peak_bytes(profiler), rel=0.05)
    assert plan.stages[0].host == (mode == "scan_offload") * 6 * batch[0].nbytes


def test_a_gpu_s_tower_is_traced_under_cuda_s_autocast_even_without_one():
    dtypes = []

    class Normed(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            dtypes.append((x.dtype, x.softmax(-1).dtype, nn.functional.layer_norm(x, [8]).dtype))
            return x

    for hardware in "a100-40", "cpu":
        plan_for(DenseTower(Normed(8, 8), torch.empty(4, 8), autocast="bfloat16"), 1, 4, hardware=hardware)
    assert dtypes == [(torch.bfloat16, torch.float32, torch.float32), (torch.bfloat16,) * 3]


def test_each_offloaded_tensor_takes_a_pinned_block_of_its_own():
    class Layer(nn.Linear):
        def forward(self, x, first, gate):
            return super().forward(x) * first * gate

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Layer(9, 9)])

        def forward(self, x, first, gate):
            return self.layers[0](x, first, gate).sum()

    mode = {**REMAT_PRESETS["scan_offload"], "offload_tensors": ["x", "first", "gate"]}
    tower = DenseTower(Gated(), [torch.empty(8, 9) for _ in range(3)], remat=mode)
    stage = plan_for(tower, 1, 8, hardware="a100-40").stages[0]
    assert (stage.link_bytes, stage.host) == (3 * 288, 3 * 512)


@pytest.mark.parametrize("kind", KINDS)
def test_flops(kind):
    layer, shape = KINDS[kind]
    tower = Tower(layer, shape[-1], 2)
    batch = create_inputs(*shape)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        tower(*batch).backward()
    # Fused attention recomputes its scores, which the plain kernel stores.
    assert plan_for(DenseTower(tower, batch), 1, shape[0]).flops == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_a_tower_too_large_to_allocate_is_measured_and_left_alone():
    with torch.device("meta"):
        tower = Tower(Transformer, 16384, 4)
    state = torch.get_rng_state()
    stage = plan_for(DenseTower(tower, create_inputs(64, 8192, 16384, device="meta")), 1, 64).stages[0]
    assert stage.parameters == stage.gradients == stage.optimizer // 2 == sum(p.nbytes for p in tower.parameters())
    assert stage.activations > 2**40
    assert all(p.is_meta and p.grad is None for p in tower.parameters())
    assert "forward" not in vars(tower.layers[0])
    assert torch.equal(state, torch.get_rng_state())


def test_each_option_changes_the_budgets():
    tower = Tower(Transformer, 32, 6)
    batch = create_inputs(8, 64, 32)

    def plan_stages(**options):
        return plan_for(DenseTower(tower, batch, **options), 8, 8).stages

    replicated = plan_stages()[0]
    fsdp = plan_stages(sharding="fsdp")[0]
    assert fsdp.optimizer < replicated.optimizer / 7
    assert plan_stages(sharding="fsdp", module_granularity_threshold=10**6)[0].buffers > fsdp.buffers
    assert plan_stages(autocast="bfloat16")[0].activations < replicated.activations
    ends = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}
    first, second, third, last = plan_stages(pipeline_stages=4, **ends)
    assert first.parameters < second.parameters == third.parameters > last.parameters
    assert second.activations > third.activations > last.activations
    split = {"pipeline_stages": 2, "sharding": "fsdp_tp"}
    both = plan_stages(**split)
    pipe = plan_stages(**split, grad_partitioned=False)
    grad = plan_stages(**split, pipe_partitioned=False)
    assert [stage.sent_bytes for stage in pipe] == [both[0].sent_bytes, 2 * both[1].sent_bytes]
    assert [stage.sent_bytes for stage in grad] == [2 * both[0].sent_bytes, both[1].sent_bytes]
    assert grad[0].hbm > both[0].hbm
    assert pipe[1].hbm > both[1].hbm


class StandardTransformer(nn.Module):
    """Torch's own layers, whose parents read their children's weights, and a weight that both ends share."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.last = nn.Linear(8, 8)
        self.last.weight = self.first.weight
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)))

    def forward(self, x):
        return self.last(self.layers(self.first(x))).mean()


def test_fsdp_units_cover_every_use_of_their_parameters():
    plan = plan_for(DenseTower(StandardTransformer(), torch.empty(4, 3, 8), sharding="fsdp"), 2, 4)
    parts = ("self_attn", "linear1", "linear2", "norm1", "norm2")
    assert set(plan.units) == {"", *(f"layers.{layer}.{part}" for layer in range(2) for part in parts)}


def test_inputs_may_be_torchrec_s_own_types():
    class Top(nn.Linear):
        def forward(self, pooled):
            return super().forward(pooled["b"].relu())

    pooled = KeyedTensor(["a", "b"], [4, 8], torch.empty(16, 12, device="meta"))
    assert plan_for(DenseTower(Top(8, 2), pooled), 1, 16).flops == 3 * 2 * 16 * 8 * 2


class Odd(Tower):
    def __init__(self, body):
        super().__init__(Hstu, 8, 2)
        self.body = body

    def forward(self, x, labels):
        return self.body(self, x)


def create_mixed_tower():
    tower = Tower(Hstu, 8, 2)
    tower.layers[1] = Transformer(8)
    return tower


def create_stack(tower, x):
    return tower.layers[1](tower.layers[0](x))


SCAN = {"scan_layers": "layers"}


@pytest.mark.parametrize(
    ("tower", "options", "message"),
    [
        (None, {"remat": {"activation_checkpoint_layers": ["HSTu"]}}, "no module of class 'HSTu'.*'Hstu'"),
        (None, {"remat": SCAN | {"activation_checkpoint_layers": ["Linear"]}}, r"Nearest valid: .*\['Hstu'\]"),
        (None, {"remat": {"scan_layers": "layer"}}, "Did you mean 'layers'"),
        (None, {"remat": SCAN | {"activation_checkpoint_layers": ["Hstu"], "offload_tensors": ["xs"]}}, "mean 'x'"),
        (None, {"pipeline_stages": 3}, "world size 4. Nearest valid: pipeline_stages=2"),
        (None, {"pipeline_stages": 2, "microbatches": 5}, "12 samples.*Nearest valid: microbatches=4"),
        (None, {"sharding": {"tensor_parallel": 2, "tensor_parallel_pairs": [["projct", "out"]]}}, "mean 'project'"),
        (None, {"sharding": {"tensor_parallel": 2, "tensor_parallel_pairs": [["project", "out"]]}}, "Check tensor_par"),
        (create_mixed_tower(), {"remat": "scan"}, "identical layers.*remat=checkpoint"),
        (nn.Bilinear(8, 3, 1), {"remat": "scan"}, "Bilinear has none"),
        (Odd(lambda tower, x: x[x > 0].sum()), {}, "depend on its data"),
        (Odd(create_stack), {"pipeline_stages": 2}, "must return its mean loss"),
        (Odd(lambda tower, x: tower.layers[0](x).sum()), {"pipeline_stages": 2}, "each of its 2 layers once"),
        (Odd(lambda tower, x: create_stack(tower, x).sum() if x.dim() else x), {"pipeline_stages": 2}, "child module"),
        (
            Odd(lambda tower, x: tower.embed(create_stack(tower, tower.embed(x))).sum()),
            {"pipeline_stages": 2},
            "drift apart",
        ),
    ],
)
def test_refusals(tower, options, message):
    with pytest.raises(DenseError, match=message):
        plan_for(DenseTower(copy.deepcopy(tower) or Tower(Hstu, 8, 2), create_inputs(6, 3, 8), **options), 4, 6)


def test_examples_must_be_a_whole_batch():
    with pytest.raises(DenseError, match="full batch of 512"):
        plan_for(DenseTower(Tower(Hstu, 8, 2), create_inputs(6, 3, 8)), 1, 512)
