"""The TBEs that a sharder would build on one rank, from a plan and with no process group.

On "meta" nothing is allocated, and the buffers are those of a CUDA rank.
"""

import copy
from dataclasses import astuple, dataclass, fields

import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import group_tables
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, ShardedEmbeddingTable
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv, ShardingType
from torchrec.modules.mc_modules import ManagedCollisionCollection

from shardwright.kernels.cache.tbe import AdaptiveCacheTbe
from shardwright.kernels.tbe.build import build_tbe
from shardwright.kernels.timing.lookups import TbeInput, initialize_weights
from shardwright.sharders.runtime.layout import CollectionLayout
from shardwright.sharders.runtime.lookup import StackedLookup
from shardwright.sharders.runtime.tables import RawIdRouting, ShardingGroup, create_table_spec, replace_adaptive_kernels

OPTIMIZER_STATES = ("momentum1", "momentum2", "prev_iter", "row_counter")
CACHE_BOOKKEEPING = ("cache_index_table_map", "lxu_cache_state", "lxu_state", "lxu_cache_locking_counter")


@dataclass(frozen=True)
class TbeBytes:
    """Bytes in a TBE's buffers. Its few words of offsets and counters per table are left out."""

    hbm_weights: int = 0
    hbm_optimizer: int = 0
    cache: int = 0
    cache_bookkeeping: int = 0
    host_weights: int = 0
    host_optimizer: int = 0

    @property
    def hbm(self) -> int:
        return self.hbm_weights + self.hbm_optimizer + self.cache + self.cache_bookkeeping

    @property
    def host(self) -> int:
        return self.host_weights + self.host_optimizer

    def __add__(self, other: "TbeBytes") -> "TbeBytes":
        return TbeBytes(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other))))


def measure_tbe_bytes(tbe, device):
    """On CPU all bytes are on the host. On CUDA and meta they are placed as on a CUDA rank."""
    if is_dense(tbe):
        return TbeBytes(**{"host_weights" if device.type == "cpu" else "hbm_weights": tbe.weights.nbytes})

    def split_bytes(prefix):
        if not hasattr(tbe, f"{prefix}_physical_offsets"):  # This optimizer keeps only a placeholder.
            return 0, 0
        hbm, host, unified = (getattr(tbe, f"{prefix}_{part}").nbytes for part in ("dev", "host", "uvm"))
        # FBGEMM passes `enforce_hbm` on for these two buffers only: Adam's second moment stays on the host.
        if getattr(tbe, "requested_params", {}).get("enforce_hbm") and prefix in ("weights", "momentum1"):
            return hbm + unified, host
        return hbm, host + unified

    hbm_weights, host_weights = split_bytes("weights")
    hbm_optimizer, host_optimizer = map(sum, zip(*map(split_bytes, OPTIMIZER_STATES)))
    cache = tbe.lxu_cache_weights.nbytes
    bookkeeping = sum(getattr(tbe, name).nbytes for name in CACHE_BOOKKEEPING) if cache else 0
    if isinstance(tbe, AdaptiveCacheTbe):
        cache = measure_tbe_bytes(tbe.cache_tbe, device).hbm
        attributes = (value for owner in (tbe.slot_map, tbe.slot_map.policy) for value in vars(owner).values())
        bookkeeping = sum(value.nbytes for value in attributes if isinstance(value, torch.Tensor))
    return TbeBytes(hbm_weights, hbm_optimizer, cache, bookkeeping, host_weights, host_optimizer)


def is_dense(tbe):
    return not hasattr(tbe, "lxu_cache_weights")


def select_entries(feature, row_ranges, batch_parts):
    """The ids of `feature` in `row_ranges` as local rows, with bag lengths and weights, for each part of the batch."""
    sample_count = len(feature.lengths())
    samples, ids = torch.repeat_interleave(feature.lengths().long()), feature.values().long()
    weights = torch.ones(len(ids)) if feature.weights_or_none() is None else feature.weights().float()
    rows, first_row = torch.full_like(ids, -1), 0
    for row_range in row_ranges:
        rows = torch.where((ids >= row_range.start) & (ids < row_range.stop), ids - row_range.start + first_row, rows)
        first_row += len(row_range)
    for index, count in batch_parts:
        start, stop = sample_count * index // count, sample_count * (index + 1) // count
        is_kept = (rows >= 0) & (samples >= start) & (samples < stop)
        yield rows[is_kept], torch.bincount(samples[is_kept] - start, minlength=stop - start), weights[is_kept]


class RankLookups:
    """`tbes` has every TBE that `DistributedModelParallel` would build on `rank` from the unsharded `module`."""

    def __init__(self, module, plan, sharders, rank, device):
        self.tbes, self._list_bags = [], []
        self._rank, self._device = rank, torch.device(device)
        entries = [entry for tables in plan.plan.values() for entry in tables.values()]
        self._world_size = 1 + max(rank, *(max(entry.ranks) for entry in entries))
        by_type = {sharder.module_type: sharder for sharder in sharders}
        for path, tables in plan.plan.items():
            planned = module.get_submodule(path)
            sharder = by_type[type(planned)]
            is_zch = any(isinstance(child, ManagedCollisionCollection) for child in planned.modules())
            for collection, infos in list_sharding_infos(planned, tables, getattr(sharder, "fused_params", None)):
                if hasattr(sharder, "abilities"):
                    self._add_stacks(collection, infos, RawIdRouting(True, True) if is_zch else None)
                else:
                    self._add_torchrec_tbes(infos)
        for tbe in self.tbes if self._device.type != "meta" else ():
            initialize_weights(tbe)

    def _add_tbe(self, tbe, fused_params, is_weighted, list_bags):
        if not is_dense(tbe):
            tbe.requested_params = fused_params
        self.tbes.append(tbe)
        self._list_bags.append((list_bags, is_weighted))

    def _add_torchrec_tbes(self, infos_by_type):
        for sharding_type, infos in infos_by_type.items():
            batch_part = (self._rank, self._world_size) if sharding_type == "data_parallel" else (0, 1)
            for config in group_tables([[shard for info in infos for shard in list_local_shards(info, self._rank)]])[0]:

                def list_bags(features, config=config, batch_part=batch_part):
                    for shard in config.embedding_tables:
                        first = shard.local_metadata.shard_offsets[0] if shard.local_metadata else 0
                        for name in shard.feature_names:
                            yield from select_entries(
                                features[name], [range(first, first + shard.local_rows)], [batch_part]
                            )

                tbe = build_tbe(config, self._device, ShardingType(sharding_type))
                self._add_tbe(tbe, config.fused_params or {}, config.is_weighted, list_bags)

    def _add_stacks(self, collection, infos_by_type, raw_id_routing):
        infos = {info.embedding_config.name: info for infos in infos_by_type.values() for info in infos}
        is_pooled = isinstance(collection, EmbeddingBagCollection)
        configs = collection.embedding_bag_configs() if is_pooled else collection.embedding_configs()
        specs = {config.name: create_table_spec(infos[config.name], raw_id_routing) for config in configs}
        group = ShardingGroup(ShardingEnv.from_local(self._world_size, self._rank))
        layout = CollectionLayout(list(specs.values()), group, self._device)
        for stack in StackedLookup(layout).stacks:

            def list_bags(features, stack=stack):
                senders = [self._rank] if stack.is_dense else range(self._world_size)
                for shard in stack.shards:
                    spec, batch_parts = specs[shard.table_name], [(sender, self._world_size) for sender in senders]
                    by_feature = [
                        select_entries(features[key], shard.row_ranges, batch_parts)
                        for key in spec.config.feature_names
                    ]
                    for parts in zip(*by_feature):
                        rows, lengths, weights = map(torch.cat, zip(*parts))
                        if not is_pooled or (spec.sharding.sharding_type == "row_exchange" and not layout.is_local):
                            rows = rows if layout.is_local else rows.unique()
                            lengths, weights = torch.ones_like(rows), torch.ones(len(rows))
                        yield rows + shard.rows.start, lengths if layout.is_local else lengths[lengths > 0], weights

            fused_params = specs[stack.shards[0].table_name].fused_params
            self._add_tbe(stack.tbe, fused_params, is_pooled and collection.is_weighted(), list_bags)

    def measure_bytes(self):
        return sum((measure_tbe_bytes(tbe, self._device) for tbe in self.tbes), TbeBytes())

    def create_inputs(self, batch):
        """Each TBE's share of the global `batch`, of which each rank has an equal part. A ZCH table's ids are slots."""
        inputs, features = [], batch.to_dict()
        for list_bags, is_weighted in self._list_bags:
            rows, lengths, weights = (torch.cat(parts).to(self._device) for parts in zip(*list_bags(features)))
            offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            inputs.append(TbeInput(rows, offsets, weights if is_weighted else None))
        return inputs


def list_sharding_infos(planned, tables, fused_params):
    """Each collection inside `planned`, and by sharding type its tables with their final fused params."""
    for collection in planned.modules():
        if not isinstance(collection, EmbeddingBagCollection | EmbeddingCollection):
            continue
        # TorchRec rewrites the optimizer arguments that it finds on a parameter, so it gets a copy of them.
        tagged = [(p, p._optimizer_kwargs) for p in collection.parameters() if hasattr(p, "_optimizer_kwargs")]
        for parameter, arguments in tagged:
            parameter._optimizer_kwargs = [copy.copy(each) for each in arguments]
        try:
            if isinstance(collection, EmbeddingBagCollection):
                infos = ShardedEmbeddingBagCollection.create_grouped_sharding_infos(
                    collection, replace_adaptive_kernels(tables), "embedding_bags.", fused_params
                )
            else:
                infos = ShardedEmbeddingCollection.create_grouped_sharding_infos(
                    collection, replace_adaptive_kernels(tables), fused_params
                )
        finally:
            for parameter, arguments in tagged:
                parameter._optimizer_kwargs = arguments
        for info in (info for type_infos in infos.values() for info in type_infos):
            info.param_sharding = tables[info.embedding_config.name]
        yield collection, infos


def list_local_shards(info, rank):
    config, placement = info.embedding_config, info.param_sharding
    if placement.sharding_type == ShardingType.DATA_PARALLEL.value:
        pieces = [(None, (config.num_embeddings, config.embedding_dim))]
    else:
        owned = zip(placement.sharding_spec.shards, placement.ranks)
        pieces = [(shard, shard.shard_sizes) for shard, owner in owned if owner == rank]
    for metadata, (rows, columns) in pieces:
        yield ShardedEmbeddingTable(
            **{field.name: getattr(config, field.name) for field in fields(config)},
            local_rows=rows,
            local_cols=columns,
            local_metadata=metadata,
            compute_kernel=EmbeddingComputeKernel(placement.compute_kernel),
            fused_params=info.fused_params,
        )
