"""The sharding types, kernels and features that a table's sharder supports."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SharderCapabilities:
    """The defaults describe TorchRec's sharders. One that differs has an attribute `abilities`."""

    initialises_by_position: bool = False  # initial weights do not depend on the layout
    keeps_tables_frozen: bool = False  # and gives them TBEs of their own, with no optimizer
    trains_any_row_shards: bool = False  # empty ones, uneven batches, and mean pooling beside other tables
    exchanges_rows: bool = False
    uses_runtime: bool = False  # `sharders/runtime`: one TBE per shard width, and four all-to-alls per collection
    expands_variable_batches: bool = False  # so they train under any optimizer
    streams_checkpoints: bool = False  # its jobs use save_checkpoint and load_checkpoint, not plain `dcp` calls


TORCHREC_CAPABILITIES = SharderCapabilities()
SHARDWRIGHT_CAPABILITIES = SharderCapabilities(
    initialises_by_position=True,
    keeps_tables_frozen=True,
    trains_any_row_shards=True,
    exchanges_rows=True,
    uses_runtime=True,
    expands_variable_batches=True,
    streams_checkpoints=True,
)


@dataclass(frozen=True)
class SharderSupport:
    options: tuple[tuple[str, str], ...] | None = None  # sharding types and kernels; None is default_sharders()'
    capabilities: SharderCapabilities = SHARDWRIGHT_CAPABILITIES
    excluded_types: tuple[
        tuple[str, str], ...
    ] = ()  # sharding types and kernels that something else rules out, and why

    def exclude_types(self, reasons: dict[str, str]) -> "SharderSupport":
        return replace(self, excluded_types=(*self.excluded_types, *reasons.items()))
