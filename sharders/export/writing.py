"""Writes a `torch.distributed.checkpoint` folder a few rows at a time."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from uuid import uuid4

from torch import Tensor

from ...planner.common.errors import InvalidInputError
from ..checkpoint.commit import Transaction, get_data_file_name, has_only_uncommitted_files
from ..checkpoint.directory import Directory
from ..checkpoint.layout import KeyPath
from ..checkpoint.writer import DataFileWriter, EntrySpec, build_manifest, create_data_file
from ..collections.blocks import Block

DROPPED_IDS = "dropped_ids.csv"


def check_destination(output: Directory, checkpoint: Directory) -> None:
    if not output.is_local:
        if f"{output.url}/".startswith(f"{checkpoint.url}/"):
            raise InvalidInputError(f"{output.location} cannot be written: it is the checkpoint's folder, or inside it")
        with _convert_os_errors(output):
            _require_no_checkpoint(output)
        return
    path = Path(output.get_path(""))
    if checkpoint.is_local and path.resolve().is_relative_to(Path(checkpoint.get_path("")).resolve()):
        raise InvalidInputError(f"{output.location} cannot be written: it is the checkpoint's folder, or inside it")
    if os.path.lexists(path):
        raise InvalidInputError(f"{output.location} exists. Give a new folder, so that nothing is overwritten.")
    if not path.resolve().parent.is_dir():
        raise InvalidInputError(
            f"{output.location} cannot be written: there is no folder {Path(output.location).parent}"
        )


def _require_no_checkpoint(output: Directory) -> None:
    if not has_only_uncommitted_files(output.list_files().keys() - {DROPPED_IDS}):
        raise InvalidInputError(f"{output.location} exists. Give a new folder, so that nothing is overwritten.")


@contextmanager
def _convert_os_errors(output: Directory) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"{output.location} cannot be written: {error.strerror or error}") from None


class Writer:
    def __init__(self, directory: Directory, file: DataFileWriter, paths: Mapping[str, KeyPath]) -> None:
        self.directory, self._file, self._paths = directory, file, paths
        self.scratch_directory = Path(directory.get_path("") if directory.is_local else tempfile.gettempdir())
        self.specs: dict[str, EntrySpec] = {}

    def _get_path(self, key: str) -> KeyPath:
        return self._paths.get(key, tuple(key.split(".", 1)))

    def add_pickled(self, key: str, data: bytes) -> None:
        self.specs[key] = EntrySpec(self._get_path(key))
        self._file.write_bytes(key, data)

    def add_rows(self, key: str, shape: tuple[int, ...], first: int, rows: Tensor) -> None:
        self.specs[key] = EntrySpec(self._get_path(key), shape, rows.dtype)
        self._file.write_block(
            key, Block((first, *(0 for _ in shape[1:])), rows) if shape else Block((), rows.view(()))
        )

    def add(self, key: str, shape: tuple[int, ...], blocks: Iterable[Tensor]) -> None:
        first = 0
        for rows in blocks:
            self.add_rows(key, shape, first, rows)
            first += len(rows)

    def add_vector(self, key: str, values: Tensor) -> None:
        self.add_rows(key, (len(values),), 0, values)


@contextmanager
def _stage_output(output: Directory) -> Iterator[Directory]:
    """A local export appears under its name only once it is complete. Any other is written in place."""
    if not output.is_local:
        yield output
        return
    path = Path(output.get_path(""))
    partial = path.with_name(f"{path.name}.partial-{uuid4().hex[:8]}")
    try:
        yield Directory(partial)
        partial.rename(path)  # This fails if another export has filled `path` meanwhile.
        Directory(path.parent).sync()
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def create_checkpoint(output: Directory, paths: Mapping[str, KeyPath]) -> Iterator[Writer]:
    with _convert_os_errors(output), _stage_output(output) as directory, ExitStack() as on_exit:
        transaction = Transaction(directory)
        on_exit.callback(transaction.abort)  # It does nothing after the commit.
        transaction.begin()
        _require_no_checkpoint(directory)  # Another export may have finished since `check_destination`.
        directory.remove_file(DROPPED_IDS)  # An interrupted export's.
        with create_data_file(directory, get_data_file_name(transaction.save_id, 0)) as file:
            yield (writer := Writer(directory, file, paths))
        transaction.commit(build_manifest(transaction.save_id, writer.specs, [file.info]))
