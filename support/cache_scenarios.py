"""Runs random operation sequences on an adaptive cache and on an ordinary TBE, and compares them."""

import random

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

from shardwright.kernels.cache.tbe import AdaptiveCacheTbe

OPERATION_WEIGHTS = {
    "prefetch": 10,
    "forward": 12,
    "backward": 10,
    "evaluate": 2,
    "drop_graph": 1,
    "drop_prefetch": 1,
    "write_rows": 2,
    "save": 1,
    "load": 1,
    "set_learning_rate": 1,
}


def build_tbe_pair(device, row_count, embedding_dim, load_factor, **params):
    """An adaptive cache, and an ordinary TBE with the same weights."""
    params = {"learning_rate": 0.05, "eps": 0.1, "stochastic_rounding": False, **params}
    on_cpu = device.type == "cpu"
    location = (EmbeddingLocation.HOST, ComputeDevice.CPU) if on_cpu else (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    reference = SplitTableBatchedEmbeddingBagsCodegen([(row_count, embedding_dim, *location)], device=device, **params)
    cached = AdaptiveCacheTbe(row_count, embedding_dim, device, load_factor, **params)
    cached.split_embedding_weights()[0].copy_(reference.split_embedding_weights()[0].uniform_(-1, 1))
    return cached, reference


def get_row_tensors(tbe):
    states = next(iter(tbe.split_optimizer_states()), [])
    return [tensor.data for tensor in (tbe.split_embedding_weights()[0], *states)]


class Scenario:
    """Compares only at the end, so that on a GPU nothing but the cache itself orders the streams."""

    def __init__(self, seed, device, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, dtype="fp32", scale=1, **params):
        self.random, self.device, self.scale = random.Random(seed), device, scale
        torch.manual_seed(seed)
        self.row_count, self.feature_count = 600 * scale, self.random.choice([1, 2])
        self.tbes = build_tbe_pair(
            device,
            self.row_count,
            params.pop("embedding_dim", None) or self.random.choice([4, 12]),
            self.random.choice([0.1, 0.2, 0.5]),
            optimizer=optimizer,
            weights_precision=SparseType(dtype),
            feature_table_map=[0] * self.feature_count,
            **params,
        )
        self.tolerance = 0 if device.type == "cpu" else 1e-4 if dtype == "fp32" else 1e-2
        self.prefetched, self.graphs, self.results = [], [], []
        self.saved = [tensor.clone() for tensor in get_row_tensors(self.tbes[1])]
        self.input_stream = torch.cuda.Stream() if device.type == "cuda" else None

    def generate_batch(self):
        index_count = self.random.choice([0, 1, 20, 20, 40, 40, 60, 150]) * self.scale
        bag_count = 4 * self.scale * self.feature_count
        dtype = self.random.choice([torch.int32, torch.int64])
        rows = (torch.rand(index_count, device=self.device) ** 2 * self.row_count).long() * 7 % self.row_count
        offsets = torch.arange(bag_count + 1, device=self.device) * index_count // bag_count
        weights = torch.rand(index_count, device=self.device) if self.random.random() < 0.3 else None
        return rows.to(dtype), offsets.to(dtype), weights

    def run_prefetch(self):
        with torch.cuda.stream(self.input_stream):
            self.prefetched.append(self.generate_batch())
            self.tbes[0].prefetch(*self.prefetched[-1][:2])

    def take_batch(self):
        if not self.prefetched:
            return self.generate_batch()
        batch = self.prefetched.pop(0)
        if self.input_stream is not None:
            torch.cuda.current_stream().wait_stream(self.input_stream)
            for tensor in (tensor for tensor in batch if tensor is not None):
                tensor.record_stream(torch.cuda.current_stream())
        return batch

    def run_forward(self):
        rows, offsets, weights = self.take_batch()
        leaves = [None if weights is None else weights.clone().requires_grad_() for _ in self.tbes]
        outputs = [tbe(rows, offsets, leaf) for tbe, leaf in zip(self.tbes, leaves)]
        self.results.append([output.detach() for output in outputs])
        self.graphs.append((outputs, leaves))

    def run_backward(self):
        if not self.graphs:
            return
        index, retain_graph = self.random.randrange(len(self.graphs)), self.random.random() < 0.1
        outputs, leaves = self.graphs[index] if retain_graph else self.graphs.pop(index)
        gradient = torch.randn_like(outputs[0])
        for output in outputs:
            output.backward(gradient, retain_graph=retain_graph)
        if leaves[0] is not None and leaves[0].numel():
            self.results.append([leaf.grad.clone() for leaf in leaves])

    def run_evaluate(self):
        batch = self.take_batch()
        with torch.no_grad():
            self.results.append([tbe(*batch) for tbe in self.tbes])

    def run_drop_graph(self):
        del self.graphs[:1]

    def run_drop_prefetch(self):
        del self.prefetched[:1]

    def run_write_rows(self):
        rows = torch.randperm(self.row_count, device=self.device)[: 100 * self.scale]
        expected_tensors = get_row_tensors(self.tbes[1])
        with self.tbes[0].access_rows(rows) as actual_tensors:
            for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
                self.results.append([actual[rows], expected[rows]])
                actual[rows] = expected[rows] = torch.rand_like(expected[rows])

    def run_save(self):
        actual, self.saved = ([tensor.clone() for tensor in get_row_tensors(tbe)] for tbe in self.tbes)
        self.results += zip(actual, self.saved, strict=True)

    def run_load(self):
        """Loads the weights, and sometimes the optimizer state."""
        saved = self.saved[: self.random.choice([1, None])]
        for tbe in self.tbes:
            for tensor, saved_tensor in zip(get_row_tensors(tbe), saved):
                tensor.copy_(saved_tensor)
            tbe.reset_cache_states()

    def run_set_learning_rate(self):
        learning_rate, eps = self.random.uniform(0.01, 0.1), self.random.uniform(0.1, 0.2)
        for tbe in self.tbes:
            tbe.set_learning_rate(learning_rate)
            tbe.update_hyper_parameters({"eps": eps})

    def check_operations(self, operation_count):
        for name in self.random.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()), k=operation_count):
            if self.input_stream is not None and self.random.random() < 0.3:  # Delays expose missing dependencies.
                with torch.cuda.stream(self.random.choice([None, self.input_stream])):
                    torch.cuda._sleep(5_000_000)
            getattr(self, f"run_{name}")()
        self.run_save()
        for actual, expected in [*self.results, [tbe.iter for tbe in self.tbes]]:
            torch.testing.assert_close(actual, expected, atol=self.tolerance, rtol=self.tolerance)
