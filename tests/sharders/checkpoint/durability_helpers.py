"""What test_durability.py shares with other test files."""

import errno
import tempfile
from pathlib import Path

import torch.distributed.checkpoint as dcp

from shardwright.sharders.checkpoint.directory import Directory
from tests.sharders.checkpoint.fault_injection import (
    build_model,
)

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


def save_with_torch(location, version):
    with tempfile.TemporaryDirectory() as source:
        dcp.save({"model": build_model(version).state_dict(), "version": version}, checkpoint_id=source)
        (directory := Directory(location)).create()
        for path in Path(source).iterdir():
            directory.write_file(path.name, path.read_bytes())


def count_data_files(location):
    return sum(name.endswith(".distcp") for name in Directory(location).list_files())
