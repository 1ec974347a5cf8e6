"""Matches the settings of parameter groups, such as `lr`, with a checkpoint's. Settings follow their parameters."""

from collections.abc import Callable, Container
from typing import Any

from .layout import OPTIMIZER, describe_key
from .loading import LoadPlan
from .optimizers import FUSED_PREFIX, FlatOptimizer, get_group_settings

# What torch's schedulers add to a group.
_SCHEDULER_NAMES = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def _read_settings(plan: LoadPlan, get_key: Callable[[str], str]) -> dict[tuple[bool, str], dict[str, Any]]:
    """By whether the group is marked as fused, and by key in the model. Only `save_checkpoint` marks groups."""
    reader = plan.reader
    settings = reader.notes.settings
    if not settings and (paths := [path for path in reader.entries if path[:2] == (OPTIMIZER, "param_groups")]):
        groups = reader.read_nested(paths)[OPTIMIZER]["param_groups"]
        settings = {str(key): group for group in groups for key in group["params"]}
    return {
        (key.startswith(FUSED_PREFIX), get_key(key.removeprefix(FUSED_PREFIX))): get_group_settings(values)
        for key, values in settings.items()
    }


def _find_fused_rates(group: dict[str, Any], keys: list[str], saved_settings: dict[Any, Any]) -> list[Any]:
    """For a scheduled dense group of tables that were fused: their saved rates, if the schedule began equally."""
    candidates = (saved_settings.get((True, key), {}) for key in keys if "initial_lr" in group)
    return [settings["lr"] for settings in candidates if settings.get("initial_lr") == group["initial_lr"]]


def match_group_settings(
    plan: LoadPlan, optimizer: FlatOptimizer, get_key: Callable[[str], str], new_keys: Container[str]
) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each parameter group that has saved settings, with those settings. `new_keys` are not in the checkpoint."""
    saved_settings, matches = _read_settings(plan, get_key), []
    for group, optimizer_keys, is_fused in optimizer.iterate_groups():
        keys = [key for key in map(get_key, optimizer_keys) if key not in new_keys]
        names = get_group_settings(group).keys() - _SCHEDULER_NAMES
        settings_by_key = {key: saved_settings[True, key] for key in keys if is_fused and (True, key) in saved_settings}
        # Other names mean another optimizer, as for a table that has moved between the fused and the dense one.
        settings_by_key = settings_by_key or {
            key: settings
            for key in keys
            if (settings := saved_settings.get((False, key))) and settings.keys() - _SCHEDULER_NAMES == names
        }
        if len({repr(sorted(settings.items())) for settings in settings_by_key.values()}) > 1:
            plan.validation.problems.append(
                f"{', '.join(settings_by_key)} now share a parameter group, but differed in settings."
            )
        elif settings_by_key:
            settings = dict(next(iter(settings_by_key.values())))
            if "initial_lr" in group and "initial_lr" not in settings:
                del settings["lr"]  # The scheduler is new, and has already set its first rate.
            matches.append((group, settings))
        elif learning_rates := _find_fused_rates(group, keys, saved_settings):
            matches.append((group, {"lr": learning_rates[0]}))
        elif keys and (optimizer.saves_param_groups or "initial_lr" in group):
            plan.validation.warnings.append(
                f"The checkpoint has no settings, such as the learning rate, for the optimizer of "
                f"{describe_key(keys[0])}. It keeps its present ones."
            )
    return matches
