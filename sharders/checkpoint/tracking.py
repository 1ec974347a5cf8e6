"""Records which rows of a TBE have changed, for incremental saves and for `iter_embeddings`."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.types import ShardedTensor

from ...kernels import private
from ...kernels.tbe.stacked import StackedTbe
from ..collections.blocks import Block
from ..walk import fused_tbes, named_modules

# Each row has one flag byte. A change sets all bits, and each consumer clears its own.
ALL_BITS, SAMPLE_BIT, PUBLISH_BIT = 0xFF, 0x80, 0x40
DIRECTORY_BITS = (0x01, 0x02, 0x04, 0x08, 0x10, 0x20)
SAMPLED_ROWS_PER_TABLE = 8
_SCAN_CHUNK_SIZE = 2**24
_WHOLE_TABLE_OPTIMIZERS = EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD, EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD


class RowRange(NamedTuple):
    """A state dict's block as rows of a TBE's `tensor`."""

    block: Block
    tensor: Tensor
    first_row: int


class RowTracker:
    """Flags rows in the backward pass, when they are updated, so a save may come between a forward and its backward.

    Writes from outside the TBE, such as `load_state_dict`, flag every row once `detect_external_writes` notices them.
    """

    def __init__(self, tbe: Any) -> None:
        states = tbe.split_optimizer_states() if tbe.get_optimizer_state() else [[]]
        weights = tbe.split_embedding_weights()[0].data
        self.tensors = [weights, *(state.data for state in states[0] if len(state) == len(weights))]
        with torch.inference_mode(False):
            self._flags = torch.full((len(weights),), ALL_BITS, dtype=torch.uint8, device=tbe.current_device)
            self._all_bits = self._flags.new_full((), ALL_BITS)
        self._baselines: dict[str, tuple[int, Hashable]] = {}  # By directory, least recently used first.
        self._versions: dict[Hashable, int] = {}
        self._sampled_rows = torch.empty(0, dtype=torch.int64, device="cpu")
        self._sampled_values = self._read_rows_as_bytes(self._sampled_rows)
        for name in ("row_reset_hooks", "row_update_hooks"):  # Called by ZCH, and before an update.
            vars(tbe).setdefault(name, []).append(self.flag_rows)

    def flag_rows(self, rows: Tensor) -> None:
        self._flags.index_put_((rows,), self._all_bits)

    def flag_all_rows(self) -> None:
        self._flags.fill_(ALL_BITS)

    def find_changed_rows(self, bit: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the rows in `start:stop` that have `bit` set, in ascending order."""
        chunks = enumerate(self._flags[start:stop].split(_SCAN_CHUNK_SIZE))
        return np.concatenate(
            [_find_nonzero((flags & bit).bool()) + start + index * _SCAN_CHUNK_SIZE for index, flags in chunks]
        )

    def clear_bit(self, bit: int, start: int = 0, stop: int | None = None) -> None:
        self._flags[start:stop] &= ALL_BITS ^ bit

    def get_baseline(self, directory: str) -> tuple[int, Hashable]:
        """Return the bit that tracks changes for `directory`, and the token of the state that they are relative to."""
        return self._baselines.get(directory, (0, None))

    def set_baseline(self, directory: str, token: Hashable) -> None:
        if directory in self._baselines:
            bit, _ = self._baselines.pop(directory)
        elif len(self._baselines) < len(DIRECTORY_BITS):
            bit = DIRECTORY_BITS[len(self._baselines)]
        else:
            bit, _ = self._baselines.pop(next(iter(self._baselines)))
        self._baselines[directory] = bit, token
        self.clear_bit(bit)

    def detect_external_writes(self, views: Mapping[Hashable, Tensor]) -> None:
        """Flag all rows if one of `views` has a new autograd version, or a sampled row changed while unflagged."""
        versions = {name: private.write_count(view) for name, view in views.items() if not view.is_inference()}
        is_written = any(self._versions.get(name, version) != version for name, version in versions.items())
        is_unflagged = (self._flags[self._sampled_rows] & SAMPLE_BIT).cpu() == 0
        is_different = (self._read_rows_as_bytes(self._sampled_rows) != self._sampled_values).any(1)
        if is_written or (is_different & is_unflagged).any():
            self.flag_all_rows()
        self._versions |= versions
        if not len(self._sampled_rows):
            self._sampled_rows = self._choose_sample(views.values())
        self._sampled_values = self._read_rows_as_bytes(self._sampled_rows)
        self._flags[self._sampled_rows] &= ALL_BITS ^ SAMPLE_BIT

    def _choose_sample(self, views: Iterable[Tensor]) -> Tensor:
        ranges = filter(None, (self.locate_block(Block((), view)) for view in views))
        bounds = np.array([(first_row, len(block.tensor)) for block, _, first_row in ranges], np.int64).reshape(-1, 2)
        rows = bounds[:, :1] + bounds[:, 1:] * np.arange(SAMPLED_ROWS_PER_TABLE) // SAMPLED_ROWS_PER_TABLE
        return torch.from_numpy(np.unique(rows))

    def _read_rows_as_bytes(self, rows: Tensor) -> Tensor:
        matrices = (tensor[:, None] if tensor.dim() == 1 else tensor for tensor in self.tensors)
        return torch.cat([gather_rows(matrix, rows).view(torch.uint8) for matrix in matrices], 1)

    def locate_block(self, block: Block) -> RowRange | None:
        """Return None unless `block` is a view of whole rows of the TBE's weights or optimizer state."""
        view = block.tensor
        for tensor in self.tensors if view.numel() and view.dim() and view.is_contiguous() else ():
            if 0 <= (offset := view.data_ptr() - tensor.data_ptr()) < tensor.nbytes and view.dtype == tensor.dtype:
                first_row, remainder = divmod(offset, row_bytes := tensor.nbytes // tensor.shape[0])
                if not remainder and view.nbytes == view.shape[0] * row_bytes:
                    return RowRange(block, tensor, first_row)
        return None


def _find_nonzero(mask: Tensor) -> np.ndarray:
    return np.flatnonzero(mask.numpy()) if mask.is_cpu else mask.nonzero().squeeze(1).cpu().numpy()


def gather_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of `tensor[rows]` in host memory."""
    return tensor.index_select(0, rows.to(tensor.device)).cpu()


class ModelTrackers:
    """The trackers of a model's stacked TBEs, which this attaches on first use. Other tables are not tracked.

    `blocks` are the state dict's, by key, taken just before, so that caches have been written back.
    """

    def __init__(self, model: nn.Module, blocks: Mapping[str, list[Block]]) -> None:
        self.trackers = [_get_tracker(tbe) for tbe in _find_tracked_tbes(model)]
        by_storage = {_get_storage_pointer(tensor): tracker for tracker in self.trackers for tensor in tracker.tensors}
        by_storage.pop(0, None)
        self._by_storage, self._blocks = by_storage, blocks
        views: dict[RowTracker, dict[Hashable, Tensor]] = {tracker: {} for tracker in self.trackers}
        named_views = [
            *((key, max((block.tensor for block in blocks[key]), key=Tensor.numel)) for key in blocks if blocks[key]),
            *((("parameter", name), parameter) for name, parameter in model.named_parameters() if self.trackers),
        ]
        for name, view in named_views:
            if tracker := by_storage.get(_get_storage_pointer(view)):
                views[tracker][name] = view
        for tracker in self.trackers:
            tracker.detect_external_writes(views[tracker])

    def locate_blocks(self, key: str) -> list[tuple[RowTracker, RowRange]] | None:
        """Return None unless this rank has blocks of `key`, and all are tracked."""
        located = []
        for block in self._blocks[key]:
            tracker = self._by_storage.get(_get_storage_pointer(block.tensor))
            if tracker is None or (row_range := tracker.locate_block(block)) is None:
                return None
            located.append((tracker, row_range))
        return located or None

    def is_tracked(self, key: str) -> bool:
        return any(_get_storage_pointer(block.tensor) in self._by_storage for block in self._blocks[key][:1])


def _get_storage_pointer(tensor: Tensor) -> int:
    """Return 0 for a tensor without memory of its own, such as a sharded or a sparse one."""
    has_storage = not isinstance(tensor, ShardedTensor | DTensor) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if has_storage else 0


def _find_tracked_tbes(model: nn.Module) -> list[Any]:
    """A stack's TBE has one table and is called with valid rows, unlike those of TorchRec's sharders."""
    if any(isinstance(module, DMPCollection) for _, module in named_modules(model)):
        return []  # Its `sync` changes rows without a backward pass.
    collections = (module for _, module in named_modules(model) if isinstance(module, ShardedEmbeddingModule))
    parts = (part for module in collections for lookup in private.lookups_of(module) for part in lookup.modules())
    stacked_tbes = {part.tbe for part in parts if isinstance(part, StackedTbe)}
    tbes = (tbe for tbe in fused_tbes(model) if tbe in stacked_tbes and tbe.current_device.type != "meta")
    return [tbe for tbe in tbes if tbe.optimizer not in _WHOLE_TABLE_OPTIMIZERS]


def flag_all_rows(model: nn.Module) -> None:
    for tbe in fused_tbes(model):
        if "row_tracker" in vars(tbe):
            tbe.row_tracker.flag_all_rows()


def _get_tracker(tbe: Any) -> RowTracker:
    if "row_tracker" not in vars(tbe):
        tbe.row_tracker = RowTracker(tbe)
    return tbe.row_tracker
