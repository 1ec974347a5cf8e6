"""The tower's options on one GPU under NCCL, against the plain tower."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from support.dense_towers import Cross, Tower, Transformer, create_inputs, plan_tower

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = torch.device("cuda", 0)
# Copying a layer's input takes longer than the layer does, so a missing wait shows in the gradients.
SAMPLES = 2**18
WIDTH = 64
LAYERS = 8


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Dropping(Transformer):
    def forward(self, x):
        return torch.dropout(super().forward(x), 0.5, True)


def create_towers(**options):
    torch.compiler.reset()
    torch.manual_seed(0)
    reference = Tower(Cross, WIDTH, LAYERS).to(DEVICE)
    return reference, *plan_tower(copy.deepcopy(reference), create_inputs(SAMPLES, WIDTH, device=DEVICE), **options)


def compute_gradients(model, batch):
    model.zero_grad()
    batch[0].grad = None
    model(*batch).backward()
    tensors = [batch[0].grad, *(weight.grad for weight in model.parameters())]
    return [(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone() for tensor in tensors]


@pytest.mark.parametrize(
    "options",
    [
        {"remat": "checkpoint"},
        {"remat": "scan"},
        {"remat": "scan_offload"},
        {"remat": "scan_offload", "sharding": "fsdp"},
        {"remat": "scan_offload", "microbatches": 4},
    ],
    ids=str,
)
def test_gradients_equal_the_unsharded_towers(options):
    reference, model, _ = create_towers(**options)
    batches = [create_inputs(SAMPLES, WIDTH, device=DEVICE) for _ in range(3)]
    for actual_gradients, batch in zip([compute_gradients(model, batch) for batch in batches], batches):
        for actual, expected in zip(actual_gradients, compute_gradients(reference, batch), strict=True):
            assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_scan_recomputes_attention_and_dropout_as_the_forward_pass_ran_them():
    def compute_gradients_under(mode):
        torch.compiler.reset()
        torch.manual_seed(0)
        tower = Tower(Dropping, WIDTH, 3).to(DEVICE)
        batch = create_inputs(4, 32, WIDTH, device=DEVICE)
        model, _ = plan_tower(tower, batch, remat=mode)
        torch.manual_seed(1)
        return compute_gradients(model, batch)

    without_recomputation = compute_gradients_under({"scan_layers": "auto"})
    for mode in "scan", "scan_offload":
        torch.testing.assert_close(compute_gradients_under(mode), without_recomputation, rtol=1e-3, atol=1e-5)


def test_offloading_frees_memory_while_the_host_runs_ahead():
    batch = create_inputs(SAMPLES, WIDTH, device=DEVICE)
    reserved = {}
    for mode in "scan", "scan_offload":
        _, model, plan = create_towers(remat=mode)
        for _ in range(3):
            model(*batch).backward()
        batch[0].grad = None
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        torch.cuda._sleep(10**9)
        model(*batch).backward()
        assert torch.cuda.max_memory_allocated() - before[0] == pytest.approx(plan.get_budget(0).activations, rel=0.05)
        reserved[mode] = torch.cuda.max_memory_reserved() - before[1]
    assert reserved["scan"] - reserved["scan_offload"] >= (LAYERS - 4) * batch[0].nbytes
