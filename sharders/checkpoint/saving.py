"""Each rank's part of a save."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from ..collections.blocks import Block
from .coalescing import Coalescer, partition_blocks
from .commit import check_directory_is_shared, get_data_file_name
from .coordinator import Assignment, Coordinator, IncrementSummary, ItemKey, Proposal
from .directory import Directory
from .increments import ChangeTracker, Increment
from .layout import NOTES
from .local_state import LocalState
from .ranks import Ranks
from .writer import DataFileInfo, create_data_file


class Save:
    """Call `prepare`, then `finish`, on every rank."""

    def __init__(self, location: Any, model: nn.Module, is_incremental: bool, is_async: bool) -> None:
        self._location, self._model, self._is_incremental, self._is_async = location, model, is_incremental, is_async
        self._increment: Increment | None = None
        self._patched_keys: set[str] = set()  # Empty in a full save.
        self._coordinator = Coordinator()  # Used on the first rank only.

    @contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        """`Ranks.coordinate` aborts by itself, unless a collective fails or the process is interrupted."""
        try:
            yield
        except BaseException:
            self._coordinator.abort()
            raise

    def prepare(self, ranks: Ranks, collect_state: Callable[[], LocalState]) -> None:
        """Decide what this rank writes. Under `is_async`, also copy it to host memory."""
        coordinator = self._coordinator
        with self._abort_on_error():
            propose = partial(self._propose, collect_state)
            begin = partial(coordinator.begin, self._location, self._is_incremental)
            self._assignment: Assignment = ranks.coordinate(propose, begin, coordinator.abort)
            if parent_id := self._assignment.parent_id:
                find_increment = partial(self._find_increment, parent_id, ranks.rank)
                self._patched_keys = ranks.coordinate(find_increment, coordinator.accept_increments, coordinator.abort)
            ranks.coordinate(self._stage, list, coordinator.abort)

    def _propose(self, collect_state: Callable[[], LocalState]) -> Proposal:
        self._directory, state = Directory(self._location), collect_state()
        self._state, self._changes = state, ChangeTracker(self._model, state, self._directory)
        item_bytes: dict[ItemKey, int] = {(key, None): len(data) for key, data in state.objects.items()}
        self._small_blocks: dict[str, list[Block]] = {}
        for key, blocks in state.blocks.items():
            direct_blocks, small_blocks = partition_blocks(blocks, state.specs[key])
            item_bytes |= {(key, offsets): tensor.nbytes for offsets, tensor in direct_blocks}
            if small_blocks:
                self._small_blocks[key] = small_blocks
        location, options = self._directory.location.rstrip("/"), (self._is_incremental, self._is_async)
        return Proposal(
            location, options, self._changes.layout, state.notes, state.specs, item_bytes, list(self._small_blocks)
        )

    def _find_increment(self, parent_id: str, rank: int) -> IncrementSummary | None:
        self._increment = increment = self._changes.find_increment(parent_id, rank)
        if increment is None:
            return None
        counts = {key: sum(block.tensor.numel() for block in self._state.blocks[key]) for key in increment.patches}
        return IncrementSummary(increment.patches, increment.specs, increment.byte_count, counts)

    def _stage(self) -> None:
        patched_keys, increment = self._patched_keys, self._increment if self._patched_keys else None
        item_keys = dict.fromkeys(self._assignment.item_keys)
        self._objects = {key: data for key, data in self._state.objects.items() if (key, None) in item_keys}
        direct_blocks = [
            (key, block)
            for key, blocks in self._state.blocks.items()
            for block in blocks
            if key not in patched_keys and (key, block.offsets) in item_keys
        ]
        self._small_blocks = {key: blocks for key, blocks in self._small_blocks.items() if key not in patched_keys}
        patch_blocks: Iterable[tuple[str, Block]] = increment.iter_blocks() if increment else ()
        if self._is_async:
            direct_blocks, patch_blocks = (
                [(key, _copy_block(block)) for key, block in direct_blocks],
                list(patch_blocks),
            )
            self._small_blocks = {key: list(map(_copy_block, blocks)) for key, blocks in self._small_blocks.items()}
        self._blocks = chain(direct_blocks, patch_blocks)
        self._changes.set_baseline(self._assignment.save_id, keeps_zch_snapshot=self._is_incremental)

    def finish(self, ranks: Ranks) -> None:
        """Write and commit. After an asynchronous `prepare`, this touches no live tensor."""
        with self._abort_on_error():
            ranks.coordinate(partial(self._write, ranks), self._coordinator.commit, self._coordinator.abort)

    def _write(self, ranks: Ranks) -> DataFileInfo:
        save_id = self._assignment.save_id
        specs = {key: spec for key, spec in self._assignment.coalesced_specs.items() if key not in self._patched_keys}
        coalescer = Coalescer(specs, ranks.group, ranks.world_size, ranks.get_collective_device())
        coalesced_blocks = coalescer.exchange_blocks(self._small_blocks)
        try:
            check_directory_is_shared(self._directory, save_id)
            with create_data_file(self._directory, get_data_file_name(save_id, ranks.rank)) as writer:
                if ranks.rank == 0:
                    writer.write_bytes(NOTES, self._coordinator.serialized_notes)
                for key, data in self._objects.items():
                    writer.write_bytes(key, data)
                for key, block in chain(coalesced_blocks, self._blocks):
                    writer.write_block(key, block)
        except Exception:
            deque(coalesced_blocks, maxlen=0)  # The other ranks wait in its collectives.
            raise
        return writer.info


def _copy_block(block: Block) -> Block:
    return Block(block.offsets, block.tensor.to("cpu", copy=True))
