"""Modules that a sharder accepts, but that hold no embedding table."""

import pytest
from torch import nn
from torchrec.distributed.mc_modules import ManagedCollisionCollectionSharder
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner import Planner
from support.models import zch


def test_a_lone_zch_collection_is_named_with_the_remedy():
    model = nn.ModuleDict({"remapper": zch({"a": 20})._managed_collision_collection})
    with pytest.raises(PlannerError, match=r"'remapper' is a ManagedCollisionCollection.*Wrap it in"):
        Planner(Topology(2, "cpu"), quiet=True).plan(model, [ManagedCollisionCollectionSharder()])
