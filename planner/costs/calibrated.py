"""The cost model of calibrated hardware: a time is a sum of counts, each at a measured cost."""

from functools import cached_property

import numpy as np

from ..inputs.hardware import NS_PER_MS, PRESETS, KernelCosts
from ..inputs.zch import Zch
from ..schemes.data_flow import DataFlow, PhaseValues
from ..schemes.request_flows import BLOCK_REQUEST_FLOW
from ..schemes.work import Demand, Work
from .builtin import BuiltinCostModel
from .kernel_counts import (
    count_lookup_events,
    count_requester_events,
    count_zch_events,
    find_nearest_kind,
    get_lookup_kind,
    get_routing_kind,
    get_zch_kind,
    sum_costs_ms,
)
from .shards import Candidates

_INPUT_EVENTS = ("shards", "bags", "ids", "rows", "entries", "hashed_entries", "samples")  # The rest are the outputs'.


class CalibratedCostModel(BuiltinCostModel):
    """ZCH and routing that the profile has no costs for take the analytic formulas."""

    follows_memory_bandwidth = False
    is_synchronous = True

    @cached_property
    def _costs(self) -> dict[str, KernelCosts]:
        """A CPU that was calibrated without whole steps takes the preset's, so that schemes still compare fairly."""
        preset_costs = PRESETS["cpu"].kernel_costs if self._hardware.device == "cpu" else {}
        return {kind: costs for kind, costs in preset_costs.items() if "routing" in kind} | self._hardware.kernel_costs

    @cached_property
    def _lookup_kinds(self) -> np.ndarray:
        """Per table, on the fused and on the dense kernel: the index of its costs in `_costs`."""
        kinds = [(get_lookup_kind(table), get_lookup_kind(table, dense=True)) for table in self.workload.tables]
        names = list(self._costs)
        indices = {kind: names.index(find_nearest_kind(kind, names)) for kind in set().union(*kinds)}
        return np.array([(indices[fused], indices[dense]) for fused, dense in kinds])

    def _estimate_lookup_ms(self, shards: Candidates, work: Work) -> tuple[np.ndarray, np.ndarray]:
        counts, all_costs = count_lookup_events(self.workload, shards, work), list(self._costs.values())
        kinds = self._lookup_kinds[shards.table, shards.kernel_traits.dense.astype(int)]
        ms = np.zeros((2, len(shards)))
        for kind in np.unique(kinds):
            has_kind, costs = kinds == kind, all_costs[kind]
            kind_counts = {name: count[has_kind] for name, count in counts.items()}
            ms[:, has_kind] = sum_costs_ms(costs.forward, kind_counts), sum_costs_ms(costs.backward, kind_counts)
        return ms[0], ms[1]

    def _estimate_zch_ms(self, zch: Zch, slots: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if costs := self._costs.get(get_zch_kind(zch)):
            return sum_costs_ms(costs.forward, count_zch_events(zch, slots, ids))
        return super()._estimate_zch_ms(zch, slots, ids)

    def _estimate_copy_ms(self, flow: DataFlow, demand: Demand, work: Work) -> PhaseValues:
        if costs := self._costs.get(get_routing_kind(flow, demand.sequence)):
            return _sum_by_phase_ms(costs, flow.count_routing_events(demand, work), demand.gets_gradients)
        return super()._estimate_copy_ms(flow, demand, work)

    def _estimate_requester_ms(self) -> np.ndarray:
        workload, ms = self.workload, super()._estimate_requester_ms()
        for sequence in (False, True):
            if costs := self._costs.get(get_routing_kind(BLOCK_REQUEST_FLOW, sequence)):
                measured_ms = _sum_by_phase_ms(costs, count_requester_events(workload), workload.gets_gradients)
                ms = np.where(workload.sequence == sequence, np.array(measured_ms), ms)
        return ms

    def _get_fixed_routing_ms(self, flow: DataFlow, sequence: bool) -> float:
        costs = self._costs.get(get_routing_kind(flow, sequence))
        return costs.forward.get("calls", 0.0) / NS_PER_MS if costs else 0.0


def _sum_by_phase_ms(costs: KernelCosts, counts: dict[str, np.ndarray], gets_gradients: np.ndarray) -> PhaseValues:
    ns = np.zeros((2, len(gets_gradients)))
    for name, count in counts.items():
        ns[int(name not in _INPUT_EVENTS)] += costs.forward.get(name, 0) * count
    return ns[0] / NS_PER_MS, ns[1] * (1 + gets_gradients) / 2 / NS_PER_MS
