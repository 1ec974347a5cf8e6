"""Reads a `KeyedJaggedTensor` for the routing primitives, and reports what they find invalid."""

import warnings

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torchrec import KeyedJaggedTensor

from ...kernels.batches import on_device
from ...kernels.routing import routes
from ...kernels.routing.routes import RouteInputs
from .layout import CollectionLayout

ERROR_STATUS_COUNT = routes.WARNED_ID + 1  # The first columns of a status row, which need a reaction.


class BatchReader:
    """A batch may have its keys in any order, and keys that the collection does not read."""

    def __init__(self, layout: CollectionLayout) -> None:
        self._layout = layout
        self._route_key_names = [layout.features[index].key for index in layout.route_features]
        self._keys: list[str] | None = None
        table = layout.route_table
        self._max_entry_count = (2**31 - 1) // (1 if layout.is_local else table.max_width // table.address_unit)
        self._has_warned = False

    def _index_keys(self, keys: list[str]) -> None:
        key_indices = {key: index for index, key in enumerate(keys)}
        if len(key_indices) < len(keys):
            raise ValueError(f"A batch's keys must be unique, but they are {keys}.")
        if missing_keys := [key for key in self._route_key_names if key not in key_indices]:
            raise KeyError(f"The batch lacks the feature {missing_keys[0]!r}. Its keys are {keys}.")
        indices = [key_indices[key] for key in self._route_key_names]
        self._host_route_keys = np.array(indices)
        self._route_keys = on_device(indices, self._layout.device)
        self._is_identity = indices == list(range(len(keys)))
        self._is_permutation = sorted(indices) == list(range(len(keys)))
        self._keys = list(keys)

    def read_batch(self, features: KeyedJaggedTensor, routing_keys: Tensor | None) -> RouteInputs:
        """It synchronizes with the device only if some key is unread or read twice, and `length_per_key` is unset."""
        if (keys := features.keys()) != self._keys:
            self._index_keys(keys)
        ids, offsets, batch_size = features.values().contiguous(), features.offsets().contiguous(), features.stride()
        if offsets.shape[0] != len(keys) * batch_size + 1:
            raise ValueError(f"The batch has {len(offsets) - 1} lengths for {len(keys)} keys and {batch_size} samples.")
        if ids.is_floating_point():
            ids = ids.long()
        route_starts = offsets[::batch_size]
        if not self._is_identity:
            route_starts = torch.ops.fbgemm.asynchronous_complete_cumsum(route_starts.diff()[self._route_keys])
        entry_count = ids.shape[0] if self._is_permutation else max(int(self.count_route_entries(features).sum()), 0)
        if entry_count > self._max_entry_count or len(self._route_key_names) * batch_size >= 2**31:
            raise ValueError(
                f"The batch has {entry_count:,} lookups in {len(self._route_key_names) * batch_size:,} bags, but this "
                f"collection takes at most {self._max_entry_count:,} lookups and {2**31 - 1:,} bags on one rank."
            )
        return RouteInputs(ids, offsets, batch_size, self._route_keys, route_starts, entry_count, routing_keys)

    def count_route_entries(self, features: KeyedJaggedTensor) -> ndarray:
        """`features` must be the batch that was read last."""
        return np.array(features.length_per_key())[self._host_route_keys]

    def report_status(self, status: ndarray, source: str, inputs: RouteInputs) -> None:
        """`source` names the batch that `status` describes. `inputs` are this rank's latest."""
        keys = [self._route_key_names[route - 1] for route in status[:ERROR_STATUS_COUNT]]
        if status[routes.NEGATIVE_LENGTH]:
            raise ValueError(f"Feature {keys[routes.NEGATIVE_LENGTH]!r} has a negative length in {source}.")
        if status[routes.LENGTH_MISMATCH]:
            if (total_length := int(inputs.offsets[-1])) != len(inputs.ids):
                raise ValueError(f"The batch's lengths add up to {total_length}, but it has {len(inputs.ids)} values.")
            raise ValueError(f"The lengths in {source} do not add up to its number of values, or to length_per_key.")
        for column in (routes.FATAL_ID, routes.WARNED_ID):
            table = self._layout.route_blocks[status[column] - 1].table
            message = f"Feature {keys[column]!r} in {source} has an id outside the {table.shape[0]} rows of its table"
            if status[column] and column == routes.FATAL_ID:
                raise RuntimeError(f"{message}, and bounds_check_mode is FATAL.")
            if status[column] and not self._has_warned:
                self._has_warned = True
                warnings.warn(f"{message}. Such ids read row 0.", stacklevel=2)
