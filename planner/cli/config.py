"""The settings of a run, and the presets that come with the package.

A setting is a field of `PlanConfig`. A config group is an entry of `GROUPS`, with a field of the same name.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from ..calibration.hardware_profile import load_hardware
from ..common.errors import InvalidInputError
from ..common.records import InputRecord, Integer, Number, create_choice_validator
from ..dense.config import REMAT_PRESETS, SHARDING_PRESETS, DenseSettings, RematConfig, ShardingConfig
from ..dense.towers import TowerOverrides
from ..files.schema import Amount, Count, FusedParams, Name
from ..inputs.cluster import MAX_RANKS
from ..inputs.hardware import GIB, PRESETS, Hardware
from ..inputs.replicas import ShardingGroups

Ranks = Annotated[Integer, Field(ge=1, le=MAX_RANKS)]
Bandwidth = Annotated[Number, Field(gt=0)]
Gib = Annotated[Number, Field(ge=0, le=2**24)]
GrowthFactor = Annotated[Number, Field(gt=0, le=10**6)]
_BANDWIDTHS = ("memory_bandwidth", "host_link_bandwidth", "intra_host_bandwidth", "inter_host_bandwidth")


class ClusterConfig(InputRecord):
    """Memory and bandwidths (GB/s) are per rank. What is left out is the `base` hardware's."""

    name: Name | None = None
    base: Annotated[str, create_choice_validator(PRESETS)] | None = None
    profile: Name | None = None  # a file from `shardwright calibrate`, in place of `base`
    ranks_per_host: Ranks = 8
    pod_size: Ranks = 1
    hbm_gib: Gib | None = None
    host_gib: Gib = 128  # as in TorchRec's Topology
    memory_bandwidth: Bandwidth | None = None
    host_link_bandwidth: Bandwidth | None = None
    intra_host_bandwidth: Bandwidth | None = None
    inter_host_bandwidth: Bandwidth | None = None

    def build_hardware(self) -> Hardware:
        changes = {key: value for key in ("name", *_BANDWIDTHS) if (value := getattr(self, key)) is not None}
        if self.hbm_gib is not None:
            changes["hbm_bytes"] = int(self.hbm_gib * GIB)
        if self.profile:
            return replace(load_hardware(self.profile), **changes)
        if not self.base:
            raise InvalidInputError("A cluster needs a base, such as base: h100-80, or a calibrated profile")
        return replace(PRESETS[self.base], **changes)


class GrowthConfig(InputRecord):
    """Factors on every table of the list."""

    rows: GrowthFactor = 1.0
    traffic: GrowthFactor = 1.0  # ids per sample

    def describe(self) -> str | None:
        factors = {"rows": self.rows, "ids per sample": self.traffic}
        changes = [f"{factor:g} times the {name}" for name, factor in factors.items() if factor != 1]
        return f"Every table has {' and '.join(changes)} that the list gives." if changes else None


class PlanConfig(InputRecord):
    cluster: ClusterConfig
    world_size: Ranks = 8
    local_world_size: Ranks | None = None  # the cluster's ranks_per_host, or all ranks if they are fewer
    sharding_group_size: Ranks | None = None  # for DMPCollection
    sync_interval: Count = 1
    use_inter_host_allreduce: bool = False
    batch_size: Count | None = None  # per rank; otherwise from the table list
    batch_size_global: Count | None = None
    reserved_share: Annotated[Number, Field(ge=0, lt=1)] | None = None  # of the device's memory
    traffic: Name | None = None  # a file from `shardwright profile`
    growth: GrowthConfig = GrowthConfig()
    effort: Amount = 1.0
    keep_data_parallel: bool = True
    allow_training_changes: bool = False
    fused_params: FusedParams = FusedParams.model_construct()
    sharding: ShardingConfig | None = None
    remat: RematConfig | None = None
    dense: DenseSettings | None = None
    dense_tower: TowerOverrides | None = None

    def build_sharding_groups(self) -> ShardingGroups:
        size = self.sharding_group_size or self.world_size
        return ShardingGroups(size, self.sync_interval, self.use_inter_host_allreduce)

    def list_input_files(self) -> list[Path]:
        return [Path(name) for name in (self.traffic, self.cluster.profile) if name]


class ConfigGroup(NamedTuple):
    default: str | None  # None leaves the group out until it is asked for
    presets: dict[str, dict[str, Any]]
    # The key that takes the value where it is a file's name rather than a preset's, as in cluster=calibrated.json.
    file_key: str | None = None


def _create_cluster_preset(hardware: Hardware) -> dict[str, Any]:
    bandwidths = {key: getattr(hardware, key) for key in _BANDWIDTHS}
    return {"base": hardware.name, "hbm_gib": hardware.hbm_bytes // GIB, **bandwidths}


GROUPS = {
    "cluster": ConfigGroup(
        "h100-80", {name: _create_cluster_preset(hardware) for name, hardware in PRESETS.items()}, "profile"
    ),
    "sharding": ConfigGroup(None, SHARDING_PRESETS),
    "remat": ConfigGroup(None, REMAT_PRESETS),
}
