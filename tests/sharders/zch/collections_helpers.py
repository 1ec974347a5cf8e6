"""What test_collections.py shares with other test files."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.sharding_plan import row_wise, table_wise
from torchrec.streamable import Pipelineable

MIXED = {"a": table_wise(rank=1), "b": row_wise(), "c": table_wise(rank=1), "d": row_wise()}
SGD = {"learning_rate": 0.01}
INITIAL_WEIGHT = 0.25
init_constant = partial(nn.init.constant_, val=INITIAL_WEIGHT)
ID_TRANSFORMS = {
    "sequential": lambda ids: ids,
    "negative": lambda ids: -ids,
    "even": lambda ids: 2 * ids,
    "strided": lambda ids: ids << 32,
    "top bits": lambda ids: ids << 46,
    "fibonacci strides": lambda ids: ids * 832_040,
    "hashed": lambda ids: ids * 0x2545F4914F6CDD1D,
}


def get_slot_modules(model):
    return model.module.sparse._managed_collision_collection._managed_collision_modules


def concatenate_batches(batches):
    features = {key: [batch[key] for batch in batches] for key in batches[0].keys()}  # noqa: SIM118
    parts = [part for item in features.values() for part in item]
    weights = None if batches[0].weights_or_none() is None else torch.cat([part.weights() for part in parts])
    values, lengths = torch.cat([part.values() for part in parts]), torch.cat([part.lengths() for part in parts])
    return KeyedJaggedTensor(list(features), values, weights, lengths)


def prefetch_batch(sparse, batch):
    context = sparse.create_context()
    received = sparse.input_dist(context, batch).wait().wait()
    sparse.prefetch(ctx=context, dist_input=received, forward_stream=None)
    return context, received


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking):
        return self

    def record_stream(self, stream):
        pass
