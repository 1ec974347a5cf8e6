"""Calls a hook before each file operation of the checkpoint code, and helpers that save and check a small model."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from shardwright.sharders import load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint.directory import Directory


class ProcessKilled(BaseException):
    pass


class _InterceptedFile:
    def __init__(self, file, hook):
        self._file, self._hook = file, hook

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def write(self, data):
        """The hook runs in the middle, so that a failure leaves a torn write."""
        self._file.write(data[: len(data) // 2])
        self._file.flush()
        self._hook("write")
        self._file.write(data[len(data) // 2 :])


class _InterceptedFileSystem:
    def __init__(self, filesystem, hook):
        self._filesystem, self._hook = filesystem, hook

    @property
    def async_impl(self):
        return self._filesystem.async_impl

    def invalidate_cache(self):
        self._filesystem.invalidate_cache()

    def open(self, path, mode, **options):
        self._hook("open")
        file = self._filesystem.open(path, mode, **options)
        return _InterceptedFile(file, self._hook) if "w" in mode else file

    def __getattr__(self, name):
        assert name not in ("mv", "move", "rename", "copy", "cp_file")
        return _intercept(name, getattr(self._filesystem, name), self._hook)


def _intercept(name, function, hook):
    def call(*args, **options):
        hook(name)
        return function(*args, **options)

    return call


@contextmanager
def intercept_file_operations(hook):
    initialize = Directory.__init__

    def initialize_with_hook(directory, location):
        initialize(directory, location)
        directory._filesystem = _InterceptedFileSystem(directory._filesystem, hook)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Directory, "__init__", initialize_with_hook))
        stack.enter_context(mock.patch.object(os, "fsync", lambda _: hook("fsync")))
        stack.enter_context(mock.patch.object(os, "replace", _intercept("replace", os.replace, hook)))
        yield


class FailAt:
    """A hook that raises at one operation. After `ProcessKilled`, no later operation runs either."""

    def __init__(self, index, error):
        self.index, self.error, self.operation_count = index, error, 0
        self.failed_operation = None

    def __call__(self, operation):
        is_killed = self.has_fired and isinstance(self.error, ProcessKilled)
        self.operation_count += 1
        if self.operation_count == self.index + 1:
            self.failed_operation = operation
        if is_killed or self.operation_count == self.index + 1:
            raise self.error

    @property
    def has_fired(self):
        return self.operation_count > self.index


def clear_memory_filesystem():
    """Each of its listings scans all files and directories."""
    MemoryFileSystem.store.clear()
    MemoryFileSystem.pseudo_dirs[:] = [""]


def build_model(version):
    model, generator = nn.Sequential(nn.Embedding(40, 8)), torch.Generator().manual_seed(version)
    model[0].weight.data = torch.rand(40, 8, generator=generator)
    return model


def save_version(location, version):
    save_checkpoint(location, build_model(version), extra={"version": version})


def load_version(location):
    """Return the checkpoint's version, after checking that the weights are that version's."""
    model = build_model(10**6)
    version = load_checkpoint(location, model)["version"]
    assert torch.equal(model[0].weight, build_model(version)[0].weight)
    return version
