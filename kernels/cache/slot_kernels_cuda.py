"""Triton kernels of the slot map. Bitmaps deduplicate and sort the rows to fetch and to evict, without a sort."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from . import policy, slot_map

COUNT_BITS, COUNT_MASK = tl.constexpr(policy.COUNT_BITS), tl.constexpr(policy.COUNT_MASK)
COUNT_UNIT, CLOCK_MASK = tl.constexpr(policy.COUNT_UNIT), tl.constexpr(policy.CLOCK_MASK)
COUNT_SHIFT, FIRST_COUNT_BIN = tl.constexpr(policy.COUNT_SHIFT), tl.constexpr(policy.FIRST_COUNT_BIN)
AGE_SHIFT, FIRST_AGE_BIN = tl.constexpr(policy.AGE_SHIFT), tl.constexpr(policy.FIRST_AGE_BIN)
AGE_BINS, CLASS_COUNT, MAX_AGE = map(tl.constexpr, (policy.AGE_BINS, policy.CLASS_COUNT, policy.MAX_AGE))
PRIORITY_COUNT, PROTECTED_PRIORITY = tl.constexpr(policy.PRIORITY_COUNT), tl.constexpr(policy.PROTECTED_PRIORITY)
MAX_SEGMENT_COUNT = tl.constexpr(slot_map.MAX_SEGMENT_COUNT)
SAMPLE_MULTIPLIER = tl.constexpr(slot_map.SAMPLE_MULTIPLIER)


def compile_once(function):
    """`triton.jit` without specialization on integer arguments, or on the alignment of row and slot lists."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    aligned = "host_ptr", "cache_ptr", "bitmaps_ptr", "priority_counts_ptr"
    return triton.jit(function, do_not_specialize=[name for name in names if name.islower() and name not in aligned])


@triton.jit
def get_ages(histories, clock):
    return (clock - (histories >> COUNT_BITS)) & CLOCK_MASK


@triton.jit
def get_reuse_classes(histories, clock):
    count_bits = tl.maximum(histories & COUNT_MASK, COUNT_UNIT).to(tl.float32).to(tl.int32, bitcast=True)
    age_bits = tl.maximum(get_ages(histories, clock), 1).to(tl.float32).to(tl.int32, bitcast=True)
    age_bins = tl.minimum((age_bits >> AGE_SHIFT) - FIRST_AGE_BIN, AGE_BINS - 1)
    return ((count_bits >> COUNT_SHIFT) - FIRST_COUNT_BIN) * AGE_BINS + age_bins


@triton.jit
def count_reuse_classes(counts_ptr, histories, clock, mask):
    counts = tl.histogram(get_reuse_classes(histories, clock), CLASS_COUNT, mask & ((histories & COUNT_MASK) > 0))
    tl.atomic_add(counts_ptr + tl.arange(0, CLASS_COUNT), counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit
def load_rows(rows_ptr, indices, mask, row_count):
    rows = tl.load(rows_ptr + indices, mask, other=0).to(tl.int64)
    return tl.where((rows >= 0) & (rows < row_count), rows, 0)


@triton.jit
def load_histories(slot_histories_ptr, entries):
    return tl.where(entries >= 0, tl.load(slot_histories_ptr + entries, entries >= 0, other=0), ~entries)


@triton.jit
def mark_rows(bitmap_ptr, segment_counts_ptr, rows, mask, segment_words):
    """Returns which lanes set their bit first."""
    bits = 1 << (rows & 31).to(tl.int32)
    is_first = mask & ((tl.atomic_or(bitmap_ptr + (rows >> 5), bits, mask, sem="relaxed") & bits) == 0)
    tl.atomic_add(segment_counts_ptr + (rows >> 5) // segment_words, 1, is_first, sem="relaxed")
    return is_first


@compile_once
def record_uses_kernel(
    rows_ptr, slot_of_row_ptr, slot_histories_ptr, bitmaps_ptr, segment_counts_ptr, event_counts_ptr, decay_steps_ptr,
    table_offsets_ptr, table_counts_ptr, index_count, row_count, table_count, search_steps, segment_words, clock,
    use_count, BLOCK: tl.constexpr,
):  # fmt: skip
    """Atomics elect one lane for each distinct row, which updates its history and the counters."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = indices < index_count
    rows = load_rows(rows_ptr, indices, mask, row_count)
    entries = tl.load(slot_of_row_ptr + rows, mask, other=-1)
    histories = load_histories(slot_histories_ptr, entries)
    ages, decay_steps = get_ages(histories, clock), tl.load(decay_steps_ptr)
    counts = ((histories & COUNT_MASK) * decay_steps + (decay_steps + ages) // 2) // (decay_steps + ages)
    updated = tl.minimum(tl.maximum(counts + use_count * COUNT_UNIT, COUNT_UNIT), COUNT_MASK) | (clock << COUNT_BITS)
    is_hit = (entries >= 0) & (ages > 0)
    is_hit &= tl.atomic_xchg(slot_histories_ptr + entries, updated, is_hit, sem="relaxed") != updated
    is_miss = mark_rows(bitmaps_ptr, segment_counts_ptr, rows, mask & (entries < 0), segment_words)
    tl.store(slot_of_row_ptr + rows, ~updated, is_miss)
    if use_count > 0:
        count_reuse_classes(event_counts_ptr, histories, clock, is_hit | is_miss)
        tl.atomic_add(event_counts_ptr + 2 * CLASS_COUNT, tl.sum(is_miss.to(tl.int64)), sem="relaxed")
        tables = tl.zeros([BLOCK], tl.int32)
        for step in range(search_steps):
            probes = tables + (1 << (search_steps - 1 - step))
            first_rows = tl.load(table_offsets_ptr + probes, probes < table_count, other=0)
            tables = tl.where((probes < table_count) & (first_rows <= rows), probes, tables)
        tables = tl.where(is_hit | is_miss, tables, table_count)
        table = tl.min(tables)
        while table < table_count:
            tl.atomic_add(table_counts_ptr + table, tl.sum((tables == table).to(tl.int64)), sem="relaxed")
            miss_count = tl.sum((is_miss & (tables == table)).to(tl.int64))
            tl.atomic_add(table_counts_ptr + table_count + table, miss_count, sem="relaxed")
            table = tl.min(tl.where(tables > table, tables, table_count))


@triton.jit
def load_priorities(
    slot_histories_ptr, priorities_ptr, positions, scan_start, scan_size, protected_age, slot_count, clock
):
    """The slots at `positions` in the scan, their histories, and their priorities."""
    mask, slots = positions < scan_size, positions + scan_start
    slots = tl.where(slots < slot_count, slots, slots - slot_count)
    histories = tl.load(slot_histories_ptr + slots, mask, other=0)
    priorities = tl.load(priorities_ptr + get_reuse_classes(histories, clock))
    priorities = tl.where(get_ages(histories, clock) <= protected_age, PROTECTED_PRIORITY, priorities)
    return slots, histories, tl.where(mask, tl.where((histories & COUNT_MASK) == 0, 0, priorities), PROTECTED_PRIORITY)


@compile_once
def count_priorities_kernel(
    slot_histories_ptr, priorities_ptr, priority_counts_ptr, scan_start, scan_size, protected_age, chunk_size,
    slot_count, clock, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program writes the histogram of its chunk of the scan."""
    totals = tl.zeros([PRIORITY_COUNT], tl.int32)
    for offset in range(0, chunk_size, BLOCK):
        positions = tl.program_id(0).to(tl.int64) * chunk_size + offset + tl.arange(0, BLOCK)
        slots, histories, priorities = load_priorities(
            slot_histories_ptr, priorities_ptr, positions, scan_start, scan_size, protected_age, slot_count, clock
        )
        totals += tl.histogram(priorities, PRIORITY_COUNT)
        counts = histories & COUNT_MASK
        is_expired = (get_ages(histories, clock) > 2 * MAX_AGE) & (counts > 0)
        tl.store(slot_histories_ptr + slots, counts | (((clock - MAX_AGE) & CLOCK_MASK) << COUNT_BITS), is_expired)
    tl.store(priority_counts_ptr + tl.program_id(0) * PRIORITY_COUNT + tl.arange(0, PRIORITY_COUNT), totals)


@compile_once
def select_victims_kernel(
    slot_histories_ptr, priorities_ptr, priority_counts_ptr, scan_start, scan_size, protected_age, chunk_size,
    slot_count, clock, row_of_slot_ptr, bitmaps_ptr, segment_counts_ptr, victim_slots_ptr, admission_counts_ptr,
    word_count, segment_words, BLOCK: tl.constexpr,
):  # fmt: skip
    """Victims are all slots below a threshold priority, and the first `tie_limit` slots at the threshold."""
    program, levels = tl.program_id(0), tl.arange(0, PRIORITY_COUNT)
    totals, preceding = tl.zeros([PRIORITY_COUNT], tl.int32), tl.zeros([PRIORITY_COUNT], tl.int32)
    for first in range(0, tl.num_programs(0), 16):
        programs = first + tl.arange(0, 16)[:, None]
        counts = tl.load(
            priority_counts_ptr + programs * PRIORITY_COUNT + levels, programs < tl.num_programs(0), other=0
        )
        totals += tl.sum(counts, 0)
        preceding += tl.sum(tl.where(programs < program, counts, 0), 0)
    miss_count = tl.sum(tl.load(segment_counts_ptr + tl.arange(0, MAX_SEGMENT_COUNT)))
    overflow = miss_count > tl.sum(tl.where(levels < PROTECTED_PRIORITY, totals, 0))
    fetch_count = tl.where(overflow, 0, miss_count)
    if program == 0:
        tl.store(admission_counts_ptr, fetch_count)
        tl.store(admission_counts_ptr + 2, overflow.to(tl.int32))
    threshold = tl.sum((tl.cumsum(totals, 0) < fetch_count).to(tl.int32))
    tie_limit = fetch_count - tl.sum(tl.where(levels < threshold, totals, 0))
    below_count = tl.sum(tl.where(levels < threshold, preceding, 0))
    tie_count = tl.sum(tl.where(levels == threshold, preceding, 0))
    for offset in range(0, chunk_size, BLOCK):
        positions = program.to(tl.int64) * chunk_size + offset + tl.arange(0, BLOCK)
        slots, _, priorities = load_priorities(
            slot_histories_ptr, priorities_ptr, positions, scan_start, scan_size, protected_age, slot_count, clock
        )
        flags = ((priorities < threshold).to(tl.int32) << 16) + (priorities == threshold).to(tl.int32)
        prefixes, flag_sum = tl.cumsum(flags, 0) - flags, tl.sum(flags)  # Two 16-bit counters in one scan.
        tie_indices = tie_count + (prefixes & 0xFFFF)
        is_victim = (priorities < threshold) | ((priorities == threshold) & (tie_indices < tie_limit))
        tl.store(
            victim_slots_ptr + below_count + (prefixes >> 16) + tl.minimum(tie_indices, tie_limit), slots, is_victim
        )
        rows = tl.load(row_of_slot_ptr + slots, is_victim, other=-1)
        mark_rows(bitmaps_ptr + word_count, segment_counts_ptr + MAX_SEGMENT_COUNT, rows, rows >= 0, segment_words)
        below_count += flag_sum >> 16
        tie_count += flag_sum & 0xFFFF


@triton.jit
def count_bits(words):
    """The masks discard the sign bits that the shifts copy."""
    pairs = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@compile_once
def compact_bitmaps_kernel(
    bitmaps_ptr, segment_counts_ptr, lists_ptr, admission_counts_ptr, list_size, word_count, segment_words,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Lists the set bits of the fetch bitmap and of the evict bitmap in ascending order, and clears them."""
    segment, bitmap, segments = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, MAX_SEGMENT_COUNT)
    segment_counts = tl.load(segment_counts_ptr + bitmap * MAX_SEGMENT_COUNT + segments)
    if (segment == 0) & (bitmap == 1):
        tl.store(admission_counts_ptr + 1, tl.sum(segment_counts))
    first_index = bitmap * list_size + tl.sum(tl.where(segments < segment, segment_counts, 0))
    for offset in range(0, segment_words, BLOCK):
        word_indices = segment.to(tl.int64) * segment_words + offset + tl.arange(0, BLOCK)
        word_ptrs = bitmaps_ptr + bitmap * word_count + word_indices
        words = tl.load(word_ptrs, word_indices < word_count, other=0)
        bit_counts = count_bits(words)
        indices = first_index + tl.cumsum(bit_counts, 0) - bit_counts
        first_index += tl.sum(bit_counts)
        for step in range(tl.max(bit_counts)):
            tl.store(lists_ptr + indices + step, word_indices * 32 + count_bits(~words & (words - 1)), words != 0)
            words &= words - 1
        tl.debug_barrier()  # The compiler may load a word in more than one thread.
        tl.store(word_ptrs, 0, bit_counts > 0)


@compile_once
def install_rows_kernel(
    fetch_rows_ptr, victim_slots_ptr, fetch_count_ptr, slot_of_row_ptr, row_of_slot_ptr, slot_histories_ptr,
    segment_counts_ptr, BLOCK: tl.constexpr,
):  # fmt: skip
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = indices < tl.load(fetch_count_ptr)
    rows, slots = tl.load(fetch_rows_ptr + indices, mask, other=0), tl.load(victim_slots_ptr + indices, mask, other=0)
    old_rows = tl.load(row_of_slot_ptr + slots, mask, other=-1)
    old_histories = tl.load(slot_histories_ptr + slots, mask, other=0)
    histories = ~tl.load(slot_of_row_ptr + rows, mask, other=0)
    tl.debug_barrier()  # Every load precedes the stores, whatever layouts the compiler picks.
    tl.store(slot_of_row_ptr + old_rows, ~old_histories, old_rows >= 0)
    tl.store(slot_histories_ptr + slots, histories, mask)
    tl.store(slot_of_row_ptr + rows, slots.to(tl.int32), mask)
    tl.store(row_of_slot_ptr + slots, rows, mask)
    if tl.program_id(0) == 0:
        tl.store(segment_counts_ptr + tl.arange(0, 2 * MAX_SEGMENT_COUNT), 0)


@compile_once
def translate_rows_kernel(
    rows_ptr, slots_ptr, slot_of_row_ptr, slot_histories_ptr, event_counts_ptr, index_count, row_count, sample_size,
    sample_stride, clock, BLOCK: tl.constexpr,
):  # fmt: skip
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = indices < index_count
    tl.store(slots_ptr + indices, tl.load(slot_of_row_ptr + load_rows(rows_ptr, indices, mask, row_count), mask), mask)
    if tl.program_id(0).to(tl.int64) * BLOCK < sample_size:
        sampled_rows = indices * sample_stride + (indices * SAMPLE_MULTIPLIER + clock) % sample_stride
        entries = tl.load(slot_of_row_ptr + sampled_rows, sampled_rows < row_count, other=-1)
        histories = load_histories(slot_histories_ptr, entries)
        count_reuse_classes(event_counts_ptr + CLASS_COUNT, histories, clock + 1, sampled_rows < row_count)


@compile_once
def copy_rows_kernel(
    rows_ptr, count_ptr, slot_of_row_ptr, host_ptr, cache_ptr,
    TO_HOST: tl.constexpr, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    count, columns = tl.load(count_ptr), tl.arange(0, BLOCK_WIDTH)[None, :]
    for first in range(tl.program_id(0) * BLOCK_ROWS, count, tl.num_programs(0) * BLOCK_ROWS):
        indices = first + tl.arange(0, BLOCK_ROWS)
        rows = tl.load(rows_ptr + indices, indices < count, other=-1).to(tl.int64)
        slots = tl.load(slot_of_row_ptr + rows, rows >= 0, other=-1).to(tl.int64)
        mask = (slots >= 0)[:, None] & (columns < WIDTH)
        host_ptrs, cache_ptrs = host_ptr + rows[:, None] * WIDTH + columns, cache_ptr + slots[:, None] * WIDTH + columns
        if TO_HOST:
            tl.store(host_ptrs, tl.load(cache_ptrs, mask), mask)
        else:
            tl.store(cache_ptrs, tl.load(host_ptrs, mask), mask)
