"""Packs a rank's requests into one int32 message for each owner, and unpacks the messages received by stack.

A message has one section for each field, and a section lists the stacks in order.
"""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...kernels.routing.routes import STATUS_COUNT, RouteTable


class MessageFormat:
    """The fields are the ids, `id_field_count` more words for each id, and then any requests' lengths."""

    def __init__(self, table: RouteTable, id_field_count: int, local_stack_indices: Sequence[int]) -> None:
        stack_count = table.stack_count
        id_columns = STATUS_COUNT + np.arange(stack_count)
        columns = [id_columns] * (1 + id_field_count) + [id_columns + stack_count] * table.has_bag_requests
        self._columns = np.array(columns)  # In a header, by field and stack.
        self._words = np.array([table.id_dtype.itemsize // 4] + [1] * (len(columns) - 1))[:, None]
        self._local_stack_indices = np.array(local_stack_indices, np.int64)
        shape = table.world_size, len(columns), len(local_stack_indices)
        self._is_in_order = len(columns) * len(local_stack_indices) <= 1
        if not self._is_in_order:
            self._reorder_parts = itemgetter(*np.arange(np.prod(shape)).reshape(shape).transpose(1, 2, 0).flatten())

    def count_words(self, header: ndarray) -> ndarray:
        """Return the sizes of the sections, by direction (sent, received), rank, field and stack."""
        return header[:, :, self._columns] * self._words

    def pack_fields(self, fields: Sequence[Tensor], word_counts: ndarray) -> Tensor:
        """`word_counts` is by field and rank. Each of `fields` is int32, and may be longer than its counts."""
        counts = word_counts.tolist()
        if len(fields) == 1:
            return fields[0][: sum(counts[0])]
        parts = [
            field.split_with_sizes([*sizes, field.shape[0] - sum(sizes)])[:-1] for field, sizes in zip(fields, counts)
        ]
        return torch.cat(tuple(chain.from_iterable(zip(*parts))))

    def unpack_fields(self, messages: Tensor, word_counts: ndarray) -> Sequence[Tensor]:
        """Return each field, ordered by stack and then rank. `word_counts` is by rank, field and stack."""
        if self._is_in_order:
            return [messages] * len(self._columns)
        counts = word_counts[:, :, self._local_stack_indices]
        words = torch.cat(self._reorder_parts(messages.split_with_sizes(counts.ravel().tolist())))
        return words.split_with_sizes(counts.sum((0, 2)).tolist())


def transpose_parts(tensors: Sequence[Tensor], sizes: ndarray) -> Tensor:
    """Concatenate the first parts of all `tensors`, then the second parts, and so on. `sizes` is by tensor and part."""
    if len(tensors) == 1:
        return tensors[0]
    parts = map(Tensor.split_with_sizes, tensors, sizes.tolist())
    return torch.cat(tuple(chain.from_iterable(zip(*parts))))
