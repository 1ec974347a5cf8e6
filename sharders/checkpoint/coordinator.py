"""The first rank's part of a save: it assigns the work, chooses between an increment and a full save, and commits."""

import math
from collections import Counter
from typing import Any, NamedTuple

from .commit import MANIFEST, Transaction, get_file_name
from .directory import Directory
from .errors import CheckpointError
from .layout import NOTES, Notes
from .local_state import convert_numpy_scalars
from .manifest import Manifest, Patch
from .pickles import serialize_object
from .writer import DataFileInfo, EntrySpec, build_manifest

# A save is full once a chain would exceed either limit.
MAX_INCREMENT_COUNT = 32
MAX_INCREMENT_FRACTION = 0.5  # All increments' bytes, as a fraction of the full save's.

ItemKey = tuple[str, tuple[int, ...] | None]  # A flat key, and a block's offsets or None for a pickled object.


class Proposal(NamedTuple):
    location: str
    options: tuple[bool, ...]
    layout: int
    notes: Notes
    specs: dict[str, EntrySpec]
    item_bytes: dict[ItemKey, int]  # Of the items that this rank can write directly.
    coalesced_keys: list[str]


class Assignment(NamedTuple):
    save_id: str
    parent_id: str | None
    item_keys: list[ItemKey]
    coalesced_specs: dict[str, EntrySpec]


class IncrementSummary(NamedTuple):
    patches: dict[str, list[Patch]]
    specs: dict[str, EntrySpec]
    byte_count: int
    element_counts: dict[str, int]  # Of this rank's blocks of each patched key.


class Coordinator:
    """Each method takes a result from every rank, and returns a reply for each."""

    def __init__(self) -> None:
        self._transaction: Transaction | None = None
        self._patches: dict[str, list[Patch]] | None = None

    def begin(self, location: Any, is_incremental: bool, proposals: list[Proposal]) -> list[Assignment]:
        if len(locations := sorted({proposal.location for proposal in proposals})) > 1:
            raise CheckpointError(f"The ranks were given different folders: {', '.join(locations)}.")
        if len({proposal.options for proposal in proposals}) > 1:
            raise CheckpointError("incremental and async_save must have the same values on every rank.")
        self._specs = {NOTES: EntrySpec((NOTES,)), **_merge_specs(proposals)}
        self._layouts = [proposal.layout for proposal in proposals]
        self.serialized_notes = serialize_object(NOTES, _merge_notes([proposal.notes for proposal in proposals]))
        self._transaction = Transaction(Directory(location))
        self._parent = parent = self._transaction.begin(is_incremental)
        can_extend = parent and parent.layouts == self._layouts and len(parent.ancestor_ids) < MAX_INCREMENT_COUNT
        parent_id = parent.save_id if parent and is_incremental and can_extend else None
        coalesced_specs = {key: self._specs[key] for proposal in proposals for key in proposal.coalesced_keys}
        save_id = self._transaction.save_id
        return [Assignment(save_id, parent_id, item_keys, coalesced_specs) for item_keys in _assign_items(proposals)]

    def accept_increments(self, summaries: list[Any]) -> list[set[str]]:
        """Reply with the patched keys, or with none if the save must be full."""
        if None in summaries or not self._is_worth_extending(summaries):
            return [set()] * len(summaries)
        self._patches = {}
        for summary in summaries:
            self._specs |= summary.specs
            for key, patches in summary.patches.items():
                self._patches.setdefault(key, []).extend(patches)
        self._specs = {key: spec for key, spec in self._specs.items() if key not in self._patches}
        return [set(self._patches)] * len(summaries)

    def _is_worth_extending(self, summaries: list[IncrementSummary]) -> bool:
        assert self._parent
        element_counts = Counter[str]()
        for summary in summaries:
            element_counts.update(summary.element_counts)
        # Under `DMPCollection`, replicas hold the same rows and each changes its own.
        if not element_counts or any(
            count != _count_elements(self._specs[key]) for key, count in element_counts.items()
        ):
            return False
        base_id, file_sizes = (*self._parent.ancestor_ids, self._parent.save_id)[0], self._parent.file_sizes
        base_bytes = sum(size for name, size in file_sizes.items() if base_id in name)
        new_bytes = sum(summary.byte_count for summary in summaries) + sum(
            _count_elements(spec) * spec.dtype.itemsize
            for key, spec in self._specs.items()
            if spec.dtype and key not in element_counts
        )
        return sum(file_sizes.values()) - base_bytes + new_bytes <= MAX_INCREMENT_FRACTION * base_bytes

    def commit(self, files: list[DataFileInfo]) -> list[None]:
        assert self._transaction
        manifest = build_manifest(self._transaction.save_id, self._specs, files)
        manifest.layouts = self._layouts
        if self._parent and self._patches:
            _link_to_parent(manifest, self._parent, self._patches)
        self._transaction.commit(manifest)
        return [None] * len(files)

    def abort(self) -> None:
        if self._transaction:
            self._transaction.abort()
        self._transaction = None


def _link_to_parent(manifest: Manifest, parent: Manifest, patches: dict[str, list[Patch]]) -> None:
    manifest.patches, manifest.ancestor_ids = patches, [*parent.ancestor_ids, parent.save_id]
    manifest.ancestor_file_sizes = parent.file_sizes | {
        get_file_name(parent.save_id, MANIFEST): len(parent.serialize())
    }


def _count_elements(spec: EntrySpec) -> int:
    return math.prod(spec.shape or ())


def _merge_specs(proposals: list[Proposal]) -> dict[str, EntrySpec]:
    specs: dict[str, EntrySpec] = {}
    for proposal in proposals:
        for key, spec in proposal.specs.items():
            known = specs.setdefault(key, spec)
            if known.shape != spec.shape or (known.dtype and spec.dtype and known.dtype != spec.dtype):
                raise CheckpointError(
                    f"{key} differs between ranks: {known.dtype} {known.shape} and {spec.dtype} {spec.shape}."
                )
            if spec.dtype:
                specs[key] = spec
    return specs


def _merge_notes(notes: list[Notes]) -> dict[str, Any]:
    merged = {name: {key: value for item in notes for key, value in vars(item)[name].items()} for name in vars(Notes())}
    return convert_numpy_scalars(merged)


def _assign_items(proposals: list[Proposal]) -> list[list[ItemKey]]:
    """Give each item to one of the ranks that hold it, balancing the bytes of replicated items."""
    holders: dict[ItemKey, list[int]] = {}
    for rank, proposal in enumerate(proposals):
        for item_key in proposal.item_bytes:
            holders.setdefault(item_key, []).append(rank)
    assigned: list[list[ItemKey]] = [[] for _ in proposals]
    assigned_bytes = [0] * len(proposals)
    for item_key, ranks in sorted(holders.items(), key=lambda item: len(item[1]) > 1):
        rank = min(ranks, key=assigned_bytes.__getitem__)
        assigned[rank].append(item_key)
        assigned_bytes[rank] += proposals[rank].item_bytes[item_key]
    return assigned
