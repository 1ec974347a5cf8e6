"""Chooses a candidate and ranks for every table: relax, pack, improve, and solve what is small exactly."""

from .cost_groups import CostGroups, CostGroupSearch
from .host_times import HostTimes
from .overlap import OverlapSearch
from .packing import Packing
from .space import SearchSpace, TableGroup
from .strategy import Effort, SearchResult, search
from .synchronous import estimate_synchronous_step_ms, search_synchronous

__all__ = [
    "CostGroupSearch",
    "CostGroups",
    "Effort",
    "HostTimes",
    "OverlapSearch",
    "Packing",
    "SearchResult",
    "SearchSpace",
    "TableGroup",
    "estimate_synchronous_step_ms",
    "search",
    "search_synchronous",
]
