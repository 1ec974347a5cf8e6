"""`strict=False`: which entries a load skips, and why."""

from collections.abc import Mapping, Sequence
from typing import Any

from .layout import MODEL, OPTIMIZER, describe_key, get_zch_table
from .loading import EntryKey, ValidationResult
from .optimizers import get_model_key
from .reader import CheckpointReader


class WarmStartResult(dict[str, Any]):
    """The checkpoint's other values. `skipped` has a reason for each `"model.KEY"` and `"optimizer.KEY"` not loaded."""

    def __init__(self, extra: Mapping[str, Any], skipped: dict[str, str]) -> None:
        super().__init__(extra)
        self.skipped = skipped


def find_skipped_entries(
    results: Sequence[ValidationResult],
    unused: Mapping[EntryKey, str],
    reader: CheckpointReader,
    has_optimizer: bool,
    allow_growth: bool,
) -> dict[EntryKey, str]:
    """`results` has one for each rank, and `unused` the saved entries that no rank matched."""
    reasons = dict(unused)
    for result in results:
        reasons |= {(MODEL, key): f"{describe_key(key)} is not in the checkpoint." for key in result.new_keys}
        for key in () if allow_growth else result.grown_keys:
            reasons[MODEL, key] = f"{describe_key(key)} has more rows. Pass allow_growth=True to load the saved ones."
        reasons |= result.rejections
    model_keys = {path[1] for path in reader.entries if path[0] == MODEL} | {
        key for part, key in reasons if part == MODEL
    }
    reasons = {(part, get_model_key(key, model_keys)): reason for (part, key), reason in sorted(reasons.items())}
    # A ZCH table's rows mean nothing without its ids, nor the reverse.
    zch_tables = {key: table for key in sorted(model_keys) if (table := get_zch_table(key))}
    zch_reasons = {
        zch_tables[key]: reason for (part, key), reason in reasons.items() if part == MODEL and key in zch_tables
    }
    for key, table in zch_tables.items():
        if table in zch_reasons:
            reasons.setdefault((MODEL, key), f"Another entry of its ZCH table is skipped. {zch_reasons[table]}")
    for path in filter(_is_optimizer_state, reader.entries if has_optimizer else ()):
        if (MODEL, key := get_model_key(path[2], model_keys)) in reasons:
            reasons[OPTIMIZER, key] = f"The weights of {describe_key(key)} are skipped."
    return reasons


def _is_optimizer_state(path: tuple[Any, ...]) -> bool:
    return path[:2] == (OPTIMIZER, "state") and len(path) > 3


def hide_entries(reader: CheckpointReader, skipped: Mapping[EntryKey, str]) -> None:
    """Remove the `skipped` entries from `reader`, so that they match as if they had never been saved."""
    model_keys = {path[1] for path in reader.entries if path[0] == MODEL}
    for path in list(reader.entries):
        is_skipped_state = _is_optimizer_state(path) and (OPTIMIZER, get_model_key(path[2], model_keys)) in skipped
        if is_skipped_state or (path[0] == MODEL and path[:2] in skipped):
            del reader.entries[path]


def describe_skipped_entries(location: Any, skipped: Mapping[str, str]) -> str:
    return "\n".join([f"These entries of {location} were not loaded:", *map(": ".join, skipped.items())])
