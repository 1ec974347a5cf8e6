"""TorchRec models and planners for the planner's tests."""

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import CacheParams, CacheStatistics

from shardwright.planner import Planner
from shardwright.sharders import default_sharders
from support.models import META


def create_bags(**tables):
    """Each table is (rows, dim) or (rows, dim, other config)."""
    configs = [
        EmbeddingBagConfig(rows, dim, name, **{"feature_names": [name], **(rest[0] if rest else {})})
        for name, (rows, dim, *rest) in tables.items()
    ]
    return EmbeddingBagCollection(configs, device=META)


def create_model(**collections):
    return nn.ModuleDict(collections)


def create_topology(world=2, device="cuda", **options):
    return Topology(world, device, created_by_factory=True, **options)


def constrain_to(sharding=None, kernel=None, factor=None, cache=None, **fields):
    cache_params = CacheParams(load_factor=factor, **(cache or {})) if factor is not None or cache else None
    return ParameterConstraints(sharding and [sharding], kernel and [kernel], cache_params=cache_params, **fields)


def create_planner(cluster=None, batch_size=64, **options):
    options = {"storage_reservation": FixedPercentageStorageReservation(0), "quiet": True, "effort": 0.05, **options}
    return Planner(cluster or create_topology(), batch_size, **options)


def plan_collection(sparse, cluster=None, fused_params=None, sharders=None, **options):
    """The plan's entries and the report's figures for one collection."""
    planner = create_planner(cluster, **options)
    plan = planner.plan(create_model(sparse=sparse), sharders or default_sharders(fused_params))
    return plan.plan["sparse"], planner.report.as_dict()


class PowerLawMisses(CacheStatistics):
    expected_lookups = 100.0
    cacheability = 0.5

    def __init__(self, exponent):
        self._exponent = exponent

    def expected_miss_rate(self, clf):
        return 1 - clf**self._exponent
