"""One ZCH table behind TorchRec's module interface, for calibration and benchmarks."""

from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from .. import private
from ..batches import joined
from .batched import TableBatchedZch
from .scores import supports_policy


class SlotTable(MCHManagedCollisionModule):
    """A `TableBatchedZch` of one table. It stays on the device that it was built on."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not supports_policy(policy := private.eviction_policy(self)):
            raise ValueError(f"SlotTable does not support eviction_policy={type(policy).__name__}.")
        self.batched = TableBatchedZch({"": self}, [""], {"": private.first_slot(self)}, self.device)
        self._zeros = torch.zeros(0, dtype=torch.int32, device=self.device)
        self._unreported_slots: Tensor | None = None

    def _get_feature_indices(self, ids: Tensor) -> Tensor:
        if len(self._zeros) < len(ids):
            self._zeros = self._zeros.new_zeros(len(ids))
        return self._zeros[: len(ids)]

    def profile(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        ids = joined([_get_ids(feature) for feature in features.values()])
        step_evictions = self.batched.record(ids, self._get_feature_indices(ids))
        if step_evictions is not None:
            slots = step_evictions[0].admissions.rows if step_evictions else ids.new_empty(0)
            earlier = self._unreported_slots
            self._unreported_slots = slots if earlier is None else torch.cat([earlier, slots]).unique()
        return features

    def remap(self, features: dict[str, JaggedTensor], *_: Any, **__: Any) -> dict[str, JaggedTensor]:
        remapped = {}
        for name, feature in features.items():
            slots = self.batched.lookup(ids := _get_ids(feature), self._get_feature_indices(ids))
            bags = feature.lengths_or_none(), feature.offsets_or_none()
            remapped[name] = JaggedTensor(slots, feature.weights_or_none(), *bags)
        return remapped

    def evict(self) -> Tensor | None:
        slots, self._unreported_slots = self._unreported_slots, None
        return slots

    def validate_state(self) -> None:
        super().validate_state()
        self.batched.restart()


def _get_ids(feature: JaggedTensor) -> Tensor:
    return feature.values().long().contiguous()
