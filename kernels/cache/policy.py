"""The eviction policy: evict the rows that are least likely to be used in the next step.

Every row, cached or not, has a 31-bit access history: the step of its last use and a decayed count of its uses. A
history maps to one of 512 reuse classes (16 count bins by 32 age bins). The policy measures each class's reuse
probability on the live traffic, so it ranks rows by frequency when popularity is steady and by recency when it is not.
"""

import torch
from torch import Tensor

COUNT_BITS = 7
COUNT_MASK = 2**COUNT_BITS - 1  # A count of 0 marks an empty slot, or a row that was never used.
COUNT_UNIT = 8  # One use, in fixed point.
CLOCK_MASK = 2**24 - 1
MAX_AGE = 2**22  # Slot scans clamp ages to this, so that the age of a cached row never wraps around.
COUNT_BINS, AGE_BINS = 16, 32
CLASS_COUNT = COUNT_BINS * AGE_BINS
# Bins are the leading bits of a float32: four per octave of the count, and two per octave of the age.
COUNT_SHIFT, FIRST_COUNT_BIN = 21, (127 + 3) << 2
AGE_SHIFT, FIRST_AGE_BIN = 22, 127 << 1
PRIORITY_COUNT = 256  # Priority 0 is an empty slot, and is evicted first.
PROTECTED_PRIORITY = PRIORITY_COUNT - 1

UPDATE_INTERVAL = 8  # Steps between updates of the priorities.
MAX_SAMPLE_SIZE = 2**14  # Rows sampled per step to estimate the size of each class.
PRIORITIES_PER_OCTAVE = 8
PRIOR_SAMPLE_COUNT = 4  # The weight of the prior, in sampled rows.
# Time constants, in turnovers: the steps whose misses would fill the cache.
COUNT_DECAY_TURNOVERS = 16
STATISTICS_DECAY_TURNOVERS = 4


def get_ages(histories: Tensor, clock: int) -> Tensor:
    return (clock - (histories >> COUNT_BITS)) & CLOCK_MASK


def get_reuse_classes(histories: Tensor, clock: int) -> Tensor:
    count_bits = (histories & COUNT_MASK).clamp(min=COUNT_UNIT).float().view(torch.int32)
    age_bits = get_ages(histories, clock).clamp(min=1).float().view(torch.int32)
    age_bins = ((age_bits >> AGE_SHIFT) - FIRST_AGE_BIN).clamp(max=AGE_BINS - 1)
    return ((count_bits >> COUNT_SHIFT) - FIRST_COUNT_BIN) * AGE_BINS + age_bins


def count_reuse_classes(histories: Tensor, clock: int) -> Tensor:
    used_histories = histories[(histories & COUNT_MASK) > 0]
    return torch.bincount(get_reuse_classes(used_histories, clock), minlength=CLASS_COUNT)


def update_histories(histories: Tensor, clock: int, decay_steps: Tensor, use_count: int) -> Tensor:
    """Decay each count by its age, and record `use_count` (0 or 1) uses at `clock`."""
    divisors = decay_steps + get_ages(histories, clock)
    counts = ((histories & COUNT_MASK) * decay_steps + divisors // 2) // divisors
    return (counts + use_count * COUNT_UNIT).clamp(COUNT_UNIT, COUNT_MASK) | (clock << COUNT_BITS)


def _get_bin_starts(bin_count: int, first_bin: int, shift: int, device: torch.device) -> Tensor:
    return (torch.arange(first_bin, first_bin + bin_count, dtype=torch.int32, device=device) << shift).view(
        torch.float32
    )


class EvictionPolicy:
    """Turns measured reuse into `priorities`, by reuse class. Nothing here synchronizes with the device."""

    def __init__(self, row_count: int, slot_count: int, device: torch.device) -> None:
        self.sample_stride = -(-row_count // MAX_SAMPLE_SIZE)
        self.sample_size = -(-row_count // self.sample_stride)
        self._slot_count = slot_count
        # Since the last update: reuses by class, sampled rows by class, and misses.
        self.event_counts = torch.zeros(2 * CLASS_COUNT + 1, dtype=torch.int64, device=device)
        self.priorities = torch.ones(CLASS_COUNT, dtype=torch.int32, device=device)
        self.decay_steps = torch.full((1,), MAX_AGE, dtype=torch.int32, device=device)
        self._decayed_counts = torch.zeros(2 * CLASS_COUNT + 1, device=device)
        self._decayed_step_count = torch.zeros(1, device=device)
        self._bin_counts = _get_bin_starts(COUNT_BINS, FIRST_COUNT_BIN, COUNT_SHIFT, device)[:, None] / COUNT_UNIT
        self._bin_ages = _get_bin_starts(AGE_BINS, FIRST_AGE_BIN, AGE_SHIFT, device)

    def update_priorities(self, step_count: int) -> None:
        """Call once every `UPDATE_INTERVAL` steps. `step_count` is the number of steps so far."""
        counts = self._decayed_counts.add_(self.event_counts)
        self.event_counts.zero_()
        turnover_steps = self._decayed_step_count.add_(UPDATE_INTERVAL) * self._slot_count / counts[-1:].clamp(min=1)
        self.decay_steps.copy_((COUNT_DECAY_TURNOVERS * turnover_steps).clamp(1, MAX_AGE))

        reuses, samples = counts[:-1].view(2, COUNT_BINS, AGE_BINS)
        # The prior decides only in classes with few samples. It rises with the count and falls with the age.
        prior = 0.5 / (1 + self._bin_ages + self.decay_steps.clamp(max=step_count) / self._bin_counts)
        probabilities = (reuses / self.sample_stride + PRIOR_SAMPLE_COUNT * prior) / (samples + PRIOR_SAMPLE_COUNT)
        # A row that will reach an age of high reuse, as under periodic traffic, is worth keeping until then.
        probabilities = probabilities.flip(1).cummax(1).values.flip(1)
        priorities = probabilities.log2() * PRIORITIES_PER_OCTAVE + (PROTECTED_PRIORITY - 1)
        self.priorities.copy_(priorities.clamp(1, PROTECTED_PRIORITY - 1).view(-1))

        retention = torch.exp(-UPDATE_INTERVAL / STATISTICS_DECAY_TURNOVERS / turnover_steps)
        counts.mul_(retention)
        self._decayed_step_count.mul_(retention)
