"""Each rank's part of a load: all ranks validate the checkpoint against the job, and only then overwrite anything."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...kernels import private
from ...planner.common.errors import require_number
from ..walk import fused_tbes
from .directory import Directory
from .increments import ChangeTracker
from .layout import MODEL, OPTIMIZER, RESERVED_KEYS, KeyPath, describe_key
from .loading import EntryKey, LoadPlan, ValidationResult
from .local_state import LocalState
from .optimizers import flatten_optimizer
from .rank_state import read_rank_state, restore_rank_state
from .ranks import Ranks
from .reader import CheckpointReader
from .states import WITHOUT_OPTIMIZER, OptimizerStateMatcher
from .tracking import flag_all_rows
from .warm_start import describe_skipped_entries, find_skipped_entries, hide_entries
from .weights import WeightMatcher, find_zch_tables


class Restore:
    def __init__(
        self, location: Any, model: nn.Module, optimizer: Optimizer | None, optimizer_step: int | None, ranks: Ranks
    ) -> None:
        self._location, self._model, self._ranks = location, model, ranks
        self._provided_optimizer, self._optimizer_step = optimizer, optimizer_step
        self._files, self._allocated_state = ExitStack(), ExitStack()
        self._skipped_entries: dict[EntryKey, str] = {}
        self.warnings: list[str] = []

    @property
    def skipped(self) -> dict[str, str]:
        return {".".join(entry): reason for entry, reason in self._skipped_entries.items()}

    def close(self) -> None:
        self._allocated_state.close()
        self._files.close()

    def validate(self, strict: bool, allow_growth: bool) -> None:
        if len(set(self._ranks.all_gather(self._open))) > 1:
            self._ranks.raise_problems(
                ["The ranks found different checkpoints. A mount is missing, or a save is running."]
            )
        results = self._ranks.all_gather(self._match)
        unused = self._find_unused_entries(results)
        if strict:
            problems = [*(problem for result in results for problem in result.problems), *unused.values()]
            if not allow_growth and (growth := [line for result in results for line in result.growth]):
                problems += ["Pass allow_growth=True to keep what was trained and initialize the rest:", *growth]
            self._ranks.raise_problems(
                [*problems, "To load only the entries that match, pass strict=False."] * bool(problems)
            )
        elif skipped := find_skipped_entries(results, unused, self._reader, bool(self._optimizer), allow_growth):
            # Match again without them, so that no rank reads a part of an entry that another rank rejected.
            self._skipped_entries = skipped
            self._allocated_state.close()
            hide_entries(self._reader, skipped)
            results = self._ranks.all_gather(self._match)
            self.warnings.append(describe_skipped_entries(self._location, self.skipped))
        self.warnings += dict.fromkeys(warning for result in results for warning in result.warnings)

    def _open(self) -> str | None:
        if self._optimizer_step is not None:
            require_number("optimizer_step", self._optimizer_step, 0, integer=True)
        self._directory = Directory(self._location)
        self._reader = reader = CheckpointReader(self._directory)
        self._files.callback(reader.close)
        if MODEL not in (top_level_keys := {path[0] for path in reader.entries}):
            raise ValueError(f"It has no key {MODEL!r}, only {sorted(top_level_keys)}.")
        self.extra = reader.read_nested([path for path in reader.entries if path[0] not in RESERVED_KEYS])
        self._rank_state = read_rank_state(reader, self._ranks.rank, self._ranks.world_size)
        self._optimizer = (
            None if self._provided_optimizer is None else flatten_optimizer(self._provided_optimizer, self._model)
        )
        return reader.save_id

    def _match(self) -> ValidationResult:
        self._plan = plan = LoadPlan(self._reader, {key for _, key in self._skipped_entries})
        plan.state[MODEL] = self._model.state_dict()  # This also writes cached rows back.
        weights = WeightMatcher(plan, self._model)
        plan.validation.new_keys, plan.validation.grown_keys = weights.new_keys, weights.grown_keys
        if self._optimizer is not None:
            states = OptimizerStateMatcher(plan, weights, self._model, self._optimizer, self._optimizer_step)
            self._allocated_state.callback(states.free_allocated_state)
            states.match()
        return plan.validation

    def _find_unused_entries(self, results: Sequence[ValidationResult]) -> dict[EntryKey, str]:
        used_paths, unused = set[KeyPath]().union(*(result.used_paths for result in results)), {}
        for path in (path for path in self._reader.entries if path not in used_paths):
            if path[0] == MODEL:
                unused[MODEL, path[1]] = f"{describe_key(path[1])} is in the checkpoint, but not in the model."
            elif self._optimizer and path[:2] == (OPTIMIZER, "state") and len(path) > 3:
                unused[OPTIMIZER, path[2]] = (
                    f"{describe_key(path[2])} has saved optimizer state, but the optimizer has no such parameter. "
                    + WITHOUT_OPTIMIZER
                )
        return unused

    def run(self) -> None:
        self._allocated_state.pop_all()
        self._ranks.all_gather(self._read)
        self._ranks.all_gather(self._load_state_dicts)
        for tables in find_zch_tables(self._model):
            tables.finalize_load()

    def _read(self) -> None:
        flag_all_rows(self._model)
        self._plan.run()

    def _load_state_dicts(self) -> None:
        """Most values were read in place, but some are copies, and modules and optimizers may have hooks."""
        state = self._plan.state
        for tbe in fused_tbes(self._model):
            tbe.reset_cache_states()
        for tables in find_zch_tables(self._model):
            tables.checkpointer.record_load(self._optimizer is not None)
        self._model.load_state_dict(state[MODEL])
        if self._optimizer is not None:
            self._optimizer.load_state_dict(state[OPTIMIZER])
        has_skipped_zch = any(private.ZCH_MODULES in key for _, key in self._skipped_entries)
        restore_rank_state(self._model, {} if has_skipped_zch else self._rank_state)
        if self._reader.manifest.layouts and not self._skipped_entries:
            self._start_tracking()

    def _start_tracking(self) -> None:
        """Let an incremental save extend this checkpoint."""
        state, local_state = self._plan.state, LocalState()
        optimizer_state = {OPTIMIZER: {"state": state[OPTIMIZER]["state"]}} if self._optimizer else {}
        local_state.add_state({MODEL: state[MODEL], **optimizer_state}, includes_objects=False)
        ChangeTracker(self._model, local_state, self._directory).set_baseline(self._reader.manifest.save_id)
