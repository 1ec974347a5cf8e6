"""The commit protocol. It relies only on creating, listing and deleting files: no lock and no rename.

A save has an id that sorts after every id in the directory. It creates these files, in order:

1. `__ID.started`, empty. The save then deletes the data of earlier saves that have no manifest.
2. `__RANK_ID.distcp`, the data.
3. `__ID.manifest`. The save then aborts if a later save has started, or if a data file is missing. Each side writes
   before it lists, so either this save sees the later one, or the later one sees this manifest and keeps the data.
4. `__ID.committed`, empty, so that it cannot be torn.
5. `.metadata`, a copy of the manifest. The save then deletes the files of all earlier saves but its ancestors.

An incremental save may extend only the last save that has a manifest, since a later one could delete its ancestors.

Readers use `.metadata`. If it is torn, or a slower writer has replaced it with a stale copy, they use the manifest of
the last committed save, whose files are deleted only after a later commit.
"""

import re
import secrets
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch

from .directory import Directory
from .errors import CheckpointError, describe_error
from .manifest import MAGIC, Manifest, parse_manifest, parse_plain_metadata

METADATA = ".metadata"
STARTED, DATA, MANIFEST, COMMITTED, TEMPORARY = "started", "distcp", "manifest", "committed", "tmp"
_FILE_NAME = re.compile(r"__(?:\d+_)?(?P<save_id>\d{10}-[0-9a-f]{16})\.(?P<kind>[a-z]+)")
_PLAIN_DATA_FILES = "__*.distcp"  # Of `dcp.save` and earlier releases.


def get_file_name(save_id: str, kind: str) -> str:
    return f"__{save_id}.{kind}"


def get_data_file_name(save_id: str, rank: int) -> str:
    return f"__{rank}_{save_id}.{DATA}"


def _group_by_save(names: Iterable[str]) -> dict[str, list[str]]:
    saves = defaultdict(list)
    for match in filter(None, map(_FILE_NAME.fullmatch, names)):
        saves[match["save_id"]].append(match.string)
    return saves


def _find_last_save(names: Iterable[str], kind: str) -> str:
    """Return the highest id that has a file of this `kind`, or "" if there is none."""
    matches = filter(None, map(_FILE_NAME.fullmatch, names))
    return max((match["save_id"] for match in matches if match["kind"] == kind), default="")


def read_manifest(directory: Directory) -> Manifest:
    """Return the manifest of the directory's checkpoint, after checking that its data files exist."""
    data = directory.read_file(METADATA) if directory.has_file(METADATA) else None
    file_sizes = directory.list_files()
    committed_id = _find_last_save(file_sizes, COMMITTED)
    committed_name = get_file_name(committed_id, MANIFEST)
    if data is None:
        if not committed_id:
            raise CheckpointError(f"It holds no finished checkpoint: there is no {METADATA}.")
    elif data.endswith(MAGIC):
        try:
            return _parse_and_check(METADATA, data, file_sizes)
        except CheckpointError:
            if not committed_id:
                raise
    elif not committed_id or (data.endswith(b".") and not directory.read_file(committed_name).startswith(data)):
        manifest = parse_plain_metadata(data)  # A complete pickle ends with ".".
        manifest.check_files(file_sizes)
        return manifest
    return _parse_and_check(committed_name, directory.read_file(committed_name), file_sizes)


def _parse_and_check(name: str, data: bytes, file_sizes: dict[str, int]) -> Manifest:
    manifest = parse_manifest(name, data)
    manifest.check_files(file_sizes)
    return manifest


def check_directory_is_shared(directory: Directory, save_id: str) -> None:
    """Raise unless this rank sees the file that the first rank created."""
    directory.create()  # This also refreshes a network file system's cached lookup of the directory.
    if not directory.has_file(get_file_name(save_id, STARTED)):
        raise CheckpointError(
            f"The first rank's file {get_file_name(save_id, STARTED)} is not in this rank's {directory.location}. "
            "The path must be one shared directory on all ranks (is a mount missing?), with no other job saving to it."
        )


class Transaction:
    """One save, on the rank that coordinates it. Call `begin`, write the data, `commit`; or `abort` on any failure."""

    def __init__(self, directory: Directory) -> None:
        self.directory, self.save_id = directory, ""
        self._may_be_committed = False

    def begin(self, is_incremental: bool = False) -> Manifest | None:
        """If `is_incremental`, return the manifest that this save may extend, if there is one."""
        self.directory.create()
        last_id = max(_group_by_save(self.directory.list_files()), default="0")
        self.save_id = f"{int(last_id.partition('-')[0]) + 1:010d}-{secrets.token_hex(8)}"
        self.directory.write_file(get_file_name(self.save_id, STARTED))
        file_sizes = self.directory.list_files()
        for save_id, names in _group_by_save(file_sizes).items():
            data_names = {name for name in names if name.endswith(DATA)}
            if save_id < self.save_id and data_names and get_file_name(save_id, MANIFEST) not in names:
                # Its `started` file stays, since an even earlier writer may still have to see it.
                self._remove_files(data_names - self._list_published_files())
        last_id, save_count = _find_last_save(file_sizes, MANIFEST), len(_group_by_save(file_sizes))
        if last_id and (is_incremental or save_count > 2) and (manifest := self._read_published(last_id, file_sizes)):
            self._remove_files(_list_superseded_files(file_sizes, manifest))
            return manifest
        return None

    def _list_published_files(self) -> set[str]:
        """A copy of only `.metadata` and the data files loads, although it has no manifest file."""
        with suppress(FileNotFoundError, CheckpointError):
            return set(parse_manifest(METADATA, self.directory.read_file(METADATA)).file_sizes)
        return set()

    def _read_published(self, save_id: str, file_sizes: dict[str, int]) -> Manifest | None:
        """Return None unless `.metadata` is this save's, and its files are complete."""
        with suppress(FileNotFoundError, CheckpointError):
            manifest = _parse_and_check(METADATA, self.directory.read_file(METADATA), file_sizes)
            if manifest.save_id == save_id and get_file_name(save_id, COMMITTED) in file_sizes:
                return manifest
        return None

    def commit(self, manifest: Manifest) -> None:
        data = manifest.serialize()
        self.directory.write_file(get_file_name(self.save_id, MANIFEST), data)
        self.directory.sync()
        if max(_group_by_save(self.directory.list_files()), default="") > self.save_id:
            raise CheckpointError("Another job started a save to this directory meanwhile, and takes precedence.")
        # A second listing: a later save may have deleted the data and then aborted, during the first.
        manifest.check_files(self.directory.list_files())
        self._may_be_committed = True
        self.directory.write_file(get_file_name(self.save_id, COMMITTED))
        self.directory.sync()
        self._publish(data)
        file_sizes = self.directory.list_files()
        if (last_id := _find_last_save(file_sizes, COMMITTED)) != self.save_id:
            self._publish(self.directory.read_file(get_file_name(last_id, MANIFEST)))
            raise CheckpointError("Another job's save to this directory has replaced this one.")
        plain_names = [name for name in file_sizes if fnmatch(name, _PLAIN_DATA_FILES) and not _FILE_NAME.match(name)]
        self._remove_files([*_list_superseded_files(file_sizes, manifest), *plain_names])

    def _publish(self, data: bytes) -> None:
        self.directory.replace_file(METADATA, data, get_file_name(self.save_id, TEMPORARY))

    def abort(self) -> None:
        """Delete this save's files, unless readers may depend on them."""
        if self.save_id and not self._may_be_committed:
            with suppress(Exception):  # The caller reports the first error, and the next save deletes the rest.
                names = _group_by_save(self.directory.list_files())[self.save_id]
                self._remove_files(sorted(names, key=lambda name: (name.endswith(STARTED), name.endswith(DATA))))

    def _remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self.directory.remove_file(name)
            except OSError as error:
                warnings.warn(f"Cannot delete {self.directory.get_path(name)}: {describe_error(error)}", stacklevel=1)


def _list_superseded_files(names: Iterable[str], committed: Manifest) -> list[str]:
    saves = _group_by_save(names)
    superseded_ids = (save_id for save_id in saves.keys() - committed.ancestor_ids if save_id < committed.save_id)
    return [name for save_id in sorted(superseded_ids) for name in saves[save_id]]


def read_ancestor_manifests(directory: Directory, manifest: Manifest) -> list[Manifest]:
    names = (get_file_name(save_id, MANIFEST) for save_id in manifest.ancestor_ids)
    return [parse_manifest(name, directory.read_file(name)) for name in names]


def has_only_uncommitted_files(names: Iterable[str]) -> bool:
    """Whether all `names` are leftovers of saves that were interrupted before their manifest."""
    return all((match := _FILE_NAME.fullmatch(name)) and match["kind"] in (STARTED, DATA) for name in names)
