"""Extracts the sparse features of a training loop's batches."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from ..common.progress import open_progress_bar
from ..traffic.errors import TrafficError
from ..traffic.tables import FeatureIds

_MAX_DEPTH = 8


def _list_members(value: object) -> Iterable[tuple[str, object]]:
    """The items or attributes of `value`, each with the expression suffix that selects it."""
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, tuple | list):
        return ((f"[{index}]", item) for index, item in enumerate(value) if not isinstance(item, str | int | float))
    if dataclasses.is_dataclass(value):
        return ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()


def _find_kjts(value: object, path: str, depth: int = 0) -> Iterator[tuple[str, KeyedJaggedTensor]]:
    if isinstance(value, KeyedJaggedTensor):
        yield path, value
    elif depth < _MAX_DEPTH:
        if hasattr(value, "sparse_features"):
            yield from _find_kjts(value.sparse_features, f"{path}.sparse_features", depth + 1)
        for suffix, member in _list_members(value):
            yield from _find_kjts(member, path + suffix, depth + 1)


def _split_features(kjt: KeyedJaggedTensor, batch_number: int) -> dict[str, FeatureIds]:
    # Copies, since a data loader may reuse the same tensors for the next batch.
    ids, lengths = (tensor.to("cpu", torch.int64, copy=True).numpy() for tensor in (kjt.values(), kjt.lengths()))
    if lengths.min(initial=0) < 0:
        raise TrafficError(f"Batch {batch_number} has the negative length {lengths.min()}.")
    if lengths.sum() != len(ids):
        raise TrafficError(f"Batch {batch_number} has {len(ids):,} ids, but its lengths add up to {lengths.sum():,}.")
    features = {}
    for key, feature_lengths in zip(kjt.keys(), np.split(lengths, np.cumsum(kjt.stride_per_key())[:-1])):
        feature_ids, ids = np.split(ids, [feature_lengths.sum()])
        features[key] = FeatureIds(feature_ids.copy(), feature_lengths)
    return features


def _read_batch(batch: object, batch_number: int, feature_names: Collection[str]) -> tuple[dict[str, FeatureIds], int]:
    """`batch.sparse_features` takes precedence for a repeated feature, and for the number of samples."""
    primary = getattr(batch, "sparse_features", None)
    kjts = {id(kjt): (path, kjt) for path, kjt in _find_kjts(batch, "batch")}.values()
    if not kjts:
        raise TrafficError(
            f"Batch {batch_number} is a {type(batch).__name__}, not a KeyedJaggedTensor or a dict, tuple or dataclass "
            "that contains one."
        )
    # If no key is a feature, the profiler's error lists all keys.
    relevant = [(path, kjt) for path, kjt in kjts if not set(kjt.keys()).isdisjoint(feature_names)] or list(kjts)
    features: dict[str, FeatureIds] = {}
    sources: dict[str, tuple[str, KeyedJaggedTensor]] = {}
    for path, kjt in relevant:
        for name, bags in _split_features(kjt, batch_number).items():
            first_path, first_kjt = sources.setdefault(name, (path, kjt))
            if first_kjt is kjt:
                features[name] = bags
            elif name in feature_names and first_kjt is not primary:
                raise TrafficError(
                    f"Batch {batch_number} has the feature {name!r} in both {first_path} and {path}. Pass only the one "
                    "that the model looks up, or each as a batch of its own."
                )
    sample_count = primary.stride() if isinstance(primary, KeyedJaggedTensor) else max(k.stride() for _, k in relevant)
    return features, sample_count


def read_batches(
    batches: Iterable[object], feature_names: Collection[str], description: str
) -> Iterator[tuple[dict[str, FeatureIds], int]]:
    """Yield each batch's features as arrays, and its number of samples."""
    if isinstance(batches, KeyedJaggedTensor | Mapping) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TrafficError("Pass an iterable of batches, such as [batch], rather than one batch.")
    try:
        total = len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over a stream has __len__ but no length.
        total = None
    with open_progress_bar(description, total) as set_progress:
        for batch_number, batch in enumerate(batches, 1):
            yield _read_batch(batch, batch_number, feature_names)
            set_progress(batch_number)
