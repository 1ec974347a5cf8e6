"""The interface between a sharding scheme and the cost model: what a shard computes, sends and buffers."""

from abc import ABC, abstractmethod

import numpy as np

from .work import Demand, Transfer, Work

PhaseValues = tuple[np.ndarray | float, np.ndarray | float]  # for the ids, and for the outputs with their gradients


class DataFlow(ABC):
    """How one runtime executes a scheme. Every method returns one entry per shard of `demand`, for one step."""

    calibration_name: str | None = None  # selects its measured routing costs in a hardware profile

    @abstractmethod
    def estimate_work(self, demand: Demand) -> Work:
        """The input and output of the shard's TBE."""

    @abstractmethod
    def list_transfers(self, demand: Demand, work: Work) -> list[Transfer]:
        """The shard's part in each collective."""

    @abstractmethod
    def estimate_buffer_bytes(self, demand: Demand, work: Work) -> np.ndarray:
        """Device memory beyond the TBE's own, for a batch in which no id repeats."""

    @abstractmethod
    def count_copied_bytes(self, demand: Demand, work: Work) -> PhaseValues:
        """Device memory traffic around the collectives. It is charged where routing was not measured."""

    @abstractmethod
    def count_routing_events(self, demand: Demand, work: Work) -> dict[str, np.ndarray]:
        """The counts that measured routing costs multiply."""

    def estimate_routing_ns(self, demand: Demand, work: Work) -> PhaseValues:
        """Routing operators that have a coefficient of their own in `Hardware`."""
        return 0.0, 0.0

    @abstractmethod
    def estimate_message_bytes(self, demand: Demand) -> np.ndarray:
        """The whole table's bytes in the forward collective, per rank."""
