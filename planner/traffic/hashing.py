"""Hashes ids, and finds the repeats among them."""

import numpy as np

from ...kernels.compiling.jit import compiled


@compiled
def _finalize(keys: np.ndarray) -> np.ndarray:
    hashes = np.empty_like(keys)
    for index, key in enumerate(keys):
        key = (key ^ (key >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
        key = (key ^ (key >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
        hashes[index] = key ^ (key >> np.uint64(33))
    return hashes


def hash_ids(ids: np.ndarray) -> np.ndarray:
    """Murmur3's 64-bit finalizer, with which FBGEMM picks a row's cache set. Distinct ids stay distinct."""
    return _finalize(np.ascontiguousarray(ids, np.int64).view(np.uint64))


def select_sampled_keys(keys: np.ndarray, bits: int) -> np.ndarray:
    """The indices of 1 in 2^bits of the hashed `keys`. The sample for `bits` contains that for `bits + 1`."""
    return np.flatnonzero(keys < np.uint64(1 << (64 - bits)))


@compiled
def hash_texts(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """FNV-1a of each `data[offsets[i]:offsets[i + 1]]`."""
    hashes = np.empty(len(offsets) - 1, np.int64)
    for text in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for index in range(np.uint64(offsets[text]), np.uint64(offsets[text + 1])):
            state = (state ^ np.uint64(data[index])) * np.uint64(0x100000001B3)
        hashes[text] = np.int64(state)
    return hashes


@compiled
def find_previous_uses(keys: np.ndarray) -> np.ndarray:
    """For each hashed key, the index of its previous occurrence, or -1."""
    size = 64
    while size < 2 * len(keys):
        size *= 2
    # Chain each use to the last in its hash slot. With no branch on what a slot holds, cache misses overlap.
    latest = np.full(size, -1, np.int32)
    in_slot = np.empty(len(keys), np.int32)
    for index, key in enumerate(keys):
        slot = key & np.uint64(size - 1)
        in_slot[index], latest[slot] = latest[slot], index
    previous = in_slot.copy()
    collided = np.empty(len(keys), np.uint32)
    count = 0
    for index, previous_index in enumerate(in_slot):
        collided[count] = index
        count += (previous_index >= 0) & (keys[previous_index] != keys[index])
    for index in collided[:count]:
        while previous[index] >= 0 and keys[previous[index]] != keys[index]:
            previous[index] = in_slot[previous[index]]
    return previous
