"""Flipped bits, incomplete tensors and pickles that call functions are refused by loads and by exports."""

import pickle
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, TensorStorageMetadata

from shardwright.sharders import CheckpointError, load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint import checksums
from shardwright.sharders.checkpoint.manifest import check_coverage
from shardwright.sharders.export import export_unsharded
from tests.sharders.checkpoint.durability_helpers import save_with_torch
from tests.sharders.checkpoint.fault_injection import build_model, load_version, save_version

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize(("save", "pattern"), [(save_version, "*"), (save_with_torch, "*.distcp")])
def test_flipped_bit_is_refused_or_changes_nothing(tmp_path, monkeypatch, save, pattern):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 512)
    save(directory := tmp_path / "checkpoint", 1)
    generator, outcomes = random.Random(0), Counter()
    for path in sorted(path for path in directory.glob(pattern) if path.stat().st_size):
        original = path.read_bytes()
        for position in [*generator.sample(range(len(original)), 100), *range(-30, 0)]:
            corrupt = bytearray(original)
            corrupt[position] ^= 1 << generator.randrange(8)
            path.write_bytes(corrupt)
            try:
                assert load_version(directory) == 1
                outcomes[path.suffix, "loaded"] += 1
            except CheckpointError:
                outcomes[path.suffix, "refused"] += 1
        path.write_bytes(original)
    assert outcomes[".distcp", "refused"] >= (130 if save is save_version else 40)


@pytest.mark.parametrize("save", [save_version, save_with_torch])
def test_corrupt_weights_are_not_exported(tmp_path, save):
    save(directory := tmp_path / "checkpoint", 1)
    (path,) = directory.glob("*.distcp")
    data = bytearray(path.read_bytes())
    data[data.index(build_model(1)[0].weight[20].detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{path.name} is corrupt"):
        export_unsharded(directory, tmp_path / "output")
    assert list(tmp_path.iterdir()) == [directory]


def test_corrupt_metadata_without_its_copy_is_refused(tmp_path):
    save_version(tmp_path, 1)
    for path in (tmp_path / ".metadata", *tmp_path.glob("*.manifest")):
        path.write_bytes(path.read_bytes().replace(b"weight", b"weighu"))
    with pytest.raises(CheckpointError, match="checksum mismatch"):
        load_version(tmp_path)


def test_plain_checkpoint_without_crcs_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        save_with_torch(tmp_path, 1)
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_version(tmp_path) == 1


def edit_metadata(directory, edit):
    edit(metadata := dcp.FileSystemReader(directory).read_metadata())
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda metadata: metadata.state_dict_metadata["model.0.weight"].chunks.clear(), "saved only in part"),
        (
            lambda metadata: setattr(metadata.state_dict_metadata["model.0.weight"].properties, "dtype", torch.int32),
            "metadata is corrupt",
        ),
        (
            lambda metadata: setattr(next(iter(metadata.storage_data.values())), "relative_path", "../other"),
            "other is missing",
        ),
    ],
)
def test_inconsistent_plain_metadata_is_refused(tmp_path, edit, message):
    save_with_torch(tmp_path / "checkpoint", 1)
    (tmp_path / "other").write_bytes((tmp_path / "checkpoint/__0_0.distcp").read_bytes())
    edit_metadata(tmp_path / "checkpoint", edit)
    with pytest.raises(CheckpointError, match=message):
        load_version(tmp_path / "checkpoint")


def test_coverage_check_equals_counting_each_element():
    generator, outcomes = random.Random(0), Counter()
    for _ in range(3000):
        counts, chunks = np.zeros((3, 2), int), []
        for _ in range(generator.randint(1, 3)):
            (top, bottom), (left, right) = (sorted(generator.sample(range(size + 1), 2)) for size in counts.shape)
            counts[top:bottom, left:right] += 1
            chunks.append(ChunkStorageMetadata((top, left), (bottom - top, right - left)))
        try:
            check_coverage(Metadata({"key": TensorStorageMetadata(None, counts.shape, chunks)}))
            outcomes[True, bool((counts == 1).all())] += 1
        except CheckpointError:
            outcomes[False, bool((counts == 1).all())] += 1
    assert outcomes.keys() == {(True, True), (False, False)}


@dataclass
class TouchesFileWhenUnpickled:
    path: Path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("key", [".metadata", "version", "shardwright"])
def test_pickle_that_calls_a_function_is_not_run(tmp_path, key):
    directory, value = tmp_path / "checkpoint", TouchesFileWhenUnpickled(tmp_path / "touched")
    dcp.save({"model": build_model(1).state_dict(), key: value}, checkpoint_id=directory)
    if key == ".metadata":
        (directory / key).write_bytes(pickle.dumps(value))
    model = build_model(2)
    with pytest.raises(CheckpointError, match=r"not allowed|add_safe_globals"):
        load_checkpoint(directory, model)
    assert torch.equal(model[0].weight, build_model(2)[0].weight)
    if key == "version":
        export_unsharded(directory, tmp_path / "output")  # It copies the bytes.
    else:
        with pytest.raises(CheckpointError, match=r"not allowed|add_safe_globals"):
            export_unsharded(directory, tmp_path / "output")
    assert not value.path.exists()


@dataclass
class LoaderPosition:
    offset: int


def test_user_class_needs_the_allow_list_to_be_saved_and_loaded(tmp_path):
    extra = {"position": LoaderPosition(7)}
    with pytest.raises(CheckpointError, match=r"'position' contains .*LoaderPosition.*add_safe_globals"):
        save_checkpoint(tmp_path, build_model(1), extra=extra)
    with torch.serialization.safe_globals([LoaderPosition]):
        save_checkpoint(tmp_path, build_model(1), extra=extra)
        assert load_checkpoint(tmp_path, build_model(2)) == extra


def test_numpy_learning_rate_is_saved(tmp_path):
    model = build_model(1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=rate) for rate in (np.float64(0.25), 1.0)]
    save_checkpoint(tmp_path, model, optimizers[0])
    load_checkpoint(tmp_path, model, optimizers[1])
    assert optimizers[1].param_groups[0]["lr"] == 0.25
