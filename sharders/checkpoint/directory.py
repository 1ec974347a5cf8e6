"""The file operations of a checkpoint directory, on any fsspec file system."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem


class Directory:
    """A flat directory. A write is durable when it returns, and the file's name after `sync`."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        if "://" in self.location:
            self._filesystem, self._path = fsspec.url_to_fs(self.location)
        else:  # fsspec would interpret "~" and "::" in a plain path.
            self._filesystem, self._path = LocalFileSystem(), str(Path(location).absolute())
        self.is_local = isinstance(self._filesystem, LocalFileSystem)
        self.url = self._filesystem.unstrip_protocol(self._path).rstrip("/")

    def get_path(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def create(self) -> None:
        if self._filesystem.async_impl:  # Object stores have no directories, and this would create a mistyped bucket.
            return
        is_new = self.is_local and not os.path.isdir(self._path)
        self._filesystem.makedirs(self._path, exist_ok=True)
        if is_new:
            Directory(Path(self._path).parent).sync()

    def list_files(self) -> dict[str, int]:
        """Return each file's size by name, bypassing fsspec's listing cache."""
        self._filesystem.invalidate_cache()
        try:
            entries = self._filesystem.ls(self._path, detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(entry["name"]): entry["size"] for entry in entries if entry["type"] != "directory"}

    def has_file(self, name: str) -> bool:
        self._filesystem.invalidate_cache()
        return self._filesystem.isfile(self.get_path(name))

    def open_file(self, name: str) -> Any:
        return self._filesystem.open(self.get_path(name), "rb", cache_type="none")

    def read_file(self, name: str) -> bytes:
        return self._filesystem.cat_file(self.get_path(name))

    @contextmanager
    def create_file(self, name: str) -> Iterator[Any]:
        with self._filesystem.open(self.get_path(name), "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    def write_file(self, name: str, data: bytes = b"") -> None:
        with self.create_file(name) as file:
            file.write(data)

    def replace_file(self, name: str, data: bytes, temporary_name: str) -> None:
        """Overwrite `name`. This is atomic on local file systems and on object stores."""
        if not self.is_local:
            self.write_file(name, data)
            return
        self.write_file(temporary_name, data)
        os.replace(self.get_path(temporary_name), self.get_path(name))
        self.sync()

    def remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(self.get_path(name))

    def sync(self) -> None:
        if self.is_local:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
