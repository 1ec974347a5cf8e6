"""A save's index: torch's pickled `Metadata`, then a JSON section and a checksum, which torch's reader ignores."""

import json
import math
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import product
from typing import NamedTuple

from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from xxhash import xxh3_64_intdigest

from .checksums import FileChecksum
from .errors import CheckpointError
from .pickles import deserialize_metadata

FORMAT_VERSION = 3  # Versions 1 and 2 are the pickle alone.
MAGIC = b"shardwright\n"
TRAILER = struct.Struct(f"<QQ{len(MAGIC)}s")  # The pickle's length, the checksum of pickle and JSON, and MAGIC.


class Patch(NamedTuple):
    """Changes to the rows `offsets[0]:row_stop` of the parent's tensor, in the columns from `offsets[1:]`.

    `indices_key[index_start:]` has `row_count` ascending indices, for the rows of `values_key[value_start:]`. These
    overwrite the parent's rows. If `is_splice`, they are inserted instead, and the next `row_count` indices are
    the parent's rows that are removed.
    """

    offsets: tuple[int, ...]
    row_stop: int
    row_count: int
    indices_key: str
    index_start: int
    values_key: str
    value_start: int
    is_splice: bool


@dataclass
class Manifest:
    """Only `pickled_metadata` is set for a plain `.metadata` file. The last three fields are an incremental save's."""

    pickled_metadata: bytes
    save_id: str = ""
    checksums: dict[str, FileChecksum] = field(default_factory=dict)
    layouts: list[int] = field(default_factory=list)  # For each rank, a hash of its tracked blocks' geometry.
    ancestor_ids: list[str] = field(default_factory=list)  # From the full save to the parent.
    ancestor_file_sizes: dict[str, int] = field(default_factory=dict)
    patches: dict[str, list[Patch]] = field(default_factory=dict)  # For the keys that `metadata` omits.

    @cached_property
    def metadata(self) -> Metadata:
        return deserialize_metadata(self.pickled_metadata)

    @property
    def file_sizes(self) -> dict[str, int]:
        """The minimum size of each file that a load needs, apart from this manifest."""
        sizes = self.ancestor_file_sizes | {name: checksum.file_bytes for name, checksum in self.checksums.items()}
        for record in () if self.save_id else self.metadata.storage_data.values():
            sizes[record.relative_path] = max(sizes.get(record.relative_path, 0), record.offset + record.length)
        return sizes

    def serialize(self) -> bytes:
        section = {"version": FORMAT_VERSION} | {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        body, pickle_bytes = self.pickled_metadata + json.dumps(section).encode(), len(self.pickled_metadata)
        return body + TRAILER.pack(pickle_bytes, xxh3_64_intdigest(body, seed=pickle_bytes), MAGIC)

    def check_files(self, actual_sizes: Mapping[str, int]) -> None:
        """Raise unless the directory listing `actual_sizes` has every file. This also rejects other directories."""
        for name, size in self.file_sizes.items():
            if actual_sizes.get(name, -1) < size:
                raise CheckpointError(f"Its file {name} is missing or truncated: expected {size:,} bytes.")


def parse_manifest(name: str, data: bytes) -> Manifest:
    if len(data) < TRAILER.size:
        raise CheckpointError(f"Its file {name} is truncated.")
    body = data[: -TRAILER.size]
    pickle_bytes, checksum, magic = TRAILER.unpack_from(data, len(body))
    if magic != MAGIC or xxh3_64_intdigest(body, seed=pickle_bytes) != checksum:
        raise CheckpointError(f"Its file {name} is corrupt: checksum mismatch.")
    section = json.loads(body[pickle_bytes:])
    if (version := section.pop("version")) > FORMAT_VERSION:
        raise CheckpointError(f"Its format version {version} needs a later release of Shardwright.")
    manifest = Manifest(body[:pickle_bytes], **section)
    manifest.checksums = {file_name: FileChecksum(*values) for file_name, values in manifest.checksums.items()}
    manifest.patches = {key: [Patch(*values) for values in patches] for key, patches in manifest.patches.items()}
    return manifest


def parse_plain_metadata(data: bytes) -> Manifest:
    """Parse the `.metadata` of `dcp.save` or of an earlier release."""
    manifest = Manifest(data)
    check_coverage(manifest.metadata)
    return manifest


def check_coverage(metadata: Metadata) -> None:
    """Raise unless each tensor's chunks cover each of its elements exactly once."""
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata) and not _is_tiled(entry):
            element_count = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
            raise CheckpointError(
                f"{key} is saved only in part, or its shards overlap: they hold {element_count:,} of its "
                f"{math.prod(entry.size):,} elements. Every rank that holds a shard must take part in a save."
            )


def _is_tiled(entry: TensorStorageMetadata) -> bool:
    """Boxes tile another exactly if their corners, signed as in inclusion-exclusion, sum to its corners."""
    if not math.prod(entry.size):
        return True
    chunks = [chunk for chunk in entry.chunks if math.prod(chunk.sizes)]
    if len(chunks) == 1:
        return chunks[0].sizes == entry.size and not any(chunks[0].offsets)
    split_dims = [
        dim
        for dim, size in enumerate(entry.size)
        if any(chunk.offsets[dim] or chunk.sizes[dim] != size for chunk in chunks)
    ]
    corners = Counter[tuple[int, ...]]()
    boxes = [(-1, (0,) * len(entry.size), entry.size), *((1, chunk.offsets, chunk.sizes) for chunk in chunks)]
    for sign, offsets, sizes in boxes:
        for ends in product((0, 1), repeat=len(split_dims)):
            corner = tuple(offsets[dim] + end * sizes[dim] for dim, end in zip(split_dims, ends))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())
