"""Converts batches with no samples, or with variable batch size per feature, to one number of bags for all keys."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from ...kernels.batches import on_device


def add_empty_sample(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    lengths = features.lengths().new_zeros(len(features.keys()))
    return KeyedJaggedTensor(features.keys(), features.values(), features.weights_or_none(), lengths)


def pad_variable_batch(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Append empty bags to each key, which make no requests."""
    if features.inverse_indices_or_none() is None:
        raise ValueError("A batch with variable batch size per feature needs inverse_indices.")
    bag_counts, lengths = features.stride_per_key(), features.lengths()
    stride = max(bag_counts)
    is_bag = torch.arange(stride, device=lengths.device) < on_device(bag_counts, lengths.device)[:, None]
    return KeyedJaggedTensor(
        features.keys(),
        features.values(),
        features.weights_or_none(),
        lengths.new_zeros(is_bag.shape).masked_scatter_(is_bag, lengths).view(-1),
        stride=stride,
        length_per_key=features.length_per_key_or_none(),
    )


def get_sample_bags(features: KeyedJaggedTensor, keys: Sequence[str]) -> Tensor:
    """For each of `keys` and each sample of a variable batch, return the sample's index among the key's bags."""
    names, inverse_indices = features.inverse_indices()
    rows = {name: row for row, name in enumerate(names)}
    return inverse_indices.index_select(0, on_device([rows[key] for key in keys], inverse_indices.device)).long()
