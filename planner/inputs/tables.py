"""An embedding table as the planner sees it: shape, traffic, kernel settings and constraints."""

from dataclasses import dataclass
from typing import Literal

from ..common.errors import InvalidInputError, require_known, require_number, require_positive
from .sharder_support import SharderSupport
from .tbe import TbeSettings
from .zch import Zch

MAX_ROWS = 2**53  # beyond this, byte counts lose precision
MAX_COLUMNS = 2**20
MAX_IDS = 10**12


CollectionKind = Literal["bags", "sequences", "zch", "towers"]


@dataclass(frozen=True)
class Feature:
    pooling: float = 1.0  # ids per bag
    poolings: float = 1.0  # bags per sample
    batch_size: int | None = None  # per rank, where it differs from the model's


@dataclass(frozen=True)
class MissCurve:
    """The share of a global batch's distinct ids that miss the cache, by ascending load factor."""

    load_factors: tuple[float, ...]
    miss_rates: tuple[float, ...]
    distinct_ids: float
    judged_load_factor: float = 1.0  # beyond this the sample was too short, and the curve is extrapolated
    lfu_gaps: tuple[float, ...] = ()  # per load factor, the steps between lookups of an LFU cache's coldest row
    distinct_in_parts: tuple[float, ...] = ()  # distinct ids in a half, a quarter, ... of the batch, before any ZCH
    # A profile gives a range. Plans are priced by its cautious end, `miss_rates`; these are its middle and other end.
    likely_miss_rates: tuple[float, ...] = ()
    least_miss_rates: tuple[float, ...] = ()
    range_cause: str = ""  # why the range is wide, if it is
    # Per load factor, the lower of LRU's and LFU's miss rates over this curve's. The adaptive cache approaches it.
    adaptive_miss_ratios: tuple[float, ...] = ()


@dataclass(frozen=True)
class Constraints:
    """The user's limits on one table. None leaves the choice to the planner."""

    sharding_types: tuple[str, ...] | None = None
    compute_kernels: tuple[str, ...] | None = None
    min_partition: int | None = None
    load_factor: float | None = None
    ranks: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    dim: int
    features: tuple[Feature, ...] = (Feature(),)
    collection: str = ""  # the path of the module that holds it
    dtype: str = "fp32"
    pooling_mode: str = "sum"  # "none" for a sequence table
    weighted: bool = False
    feature_processed: bool = False
    embedding_tower: str | None = None  # the tables of one EmbeddingTower share a host
    buckets: int | None = None  # row shards must be whole buckets
    settings: TbeSettings = TbeSettings()
    zch: Zch | None = None
    miss_curve: MissCurve | None = None
    frozen: bool = False  # its weight has requires_grad=False
    constraints: Constraints = Constraints()
    support: SharderSupport = SharderSupport()
    inference: bool = False  # in one of TorchRec's quantised collections, whatever its dtype
    deduplicated: bool = False  # by use_index_dedup

    def __post_init__(self) -> None:
        try:
            self._validate()
        except InvalidInputError as error:
            raise InvalidInputError(f"Table {self.name!r}: {error}") from None

    def _validate(self) -> None:
        require_number("rows", self.rows, 1, MAX_ROWS, integer=True)
        require_number("dim", self.dim, 1, MAX_COLUMNS, integer=True)
        require_known("pooling mode", self.pooling_mode, ("sum", "mean", "none"))
        if not self.features:
            raise InvalidInputError("it has no feature")
        for feature in self.features:
            require_number("a pooling factor", feature.pooling, 0, MAX_IDS)
            require_number("num_poolings", feature.poolings, 0, MAX_IDS)
            if feature.batch_size is not None:
                require_number("a feature's batch size", feature.batch_size, 1, MAX_IDS, integer=True)
        if self.constraints.min_partition is not None:
            require_number("min_partition", self.constraints.min_partition, 1, integer=True)
        for factor in (self.constraints.load_factor, self.settings.cache_load_factor):
            if factor is not None:
                require_positive("the cache load factor", factor, 1)
        if self.miss_curve:
            require_number("the cache statistics' expected_lookups", self.miss_curve.distinct_ids, 0)
            for rate in self.miss_curve.miss_rates:
                # A difference of cumulative sums may overshoot by a rounding error.
                if not -1e-6 <= rate <= 1 + 1e-6:
                    raise InvalidInputError(f"the cache statistics' miss rate must be from 0 to 1, not {rate!r}")
        if self.deduplicated and not self.is_sequence:
            raise InvalidInputError("use_index_dedup is only for sequence tables")
        if self.zch and self.zch.slots != self.rows:
            raise InvalidInputError(f"its ZCH module has {self.zch.slots:,} slots but the table has {self.rows:,} rows")

    @property
    def key(self) -> tuple[str, str]:
        return self.collection, self.name

    @property
    def is_sequence(self) -> bool:
        return self.pooling_mode == "none"

    @property
    def collection_kind(self) -> CollectionKind:
        if self.zch:
            return "zch"
        if self.embedding_tower is not None:
            return "towers"
        return "sequences" if self.is_sequence else "bags"

    @property
    def is_trained(self) -> bool:
        """TorchRec's sharders train a frozen table too."""
        return not (self.inference or (self.frozen and self.support.capabilities.keeps_tables_frozen))

    @property
    def needs_variable_batch_kernel(self) -> bool:
        """TorchRec's sharders hand batch sizes per feature to the TBE of a pooled table."""
        varies = not self.is_sequence and any(feature.batch_size for feature in self.features)
        return varies and not self.support.capabilities.expands_variable_batches

    @property
    def load_factor(self) -> float | None:
        """The factor that the user set: the table's constraint, else the sharder's."""
        return self.constraints.load_factor or self.settings.cache_load_factor
