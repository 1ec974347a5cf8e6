"""The schema of a table list. Its keys are a stored format: add new ones, and never rename one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..common.records import SCALAR_AS_LIST, InputRecord, Integer, Number, create_choice_validator
from ..dense.towers import TowerFigures
from ..inputs.cluster import MAX_RANKS
from ..inputs.problem import MAX_TABLES
from ..inputs.tables import MAX_COLUMNS, MAX_IDS, MAX_ROWS
from ..inputs.tbe import DTYPE_BYTES, OPTIMIZERS, WEIGHT_BYTES
from ..inputs.zch import POLICY_BYTES
from ..schemes.compute_kernels import KERNELS
from ..schemes.registry import SCHEMES

FORMAT = "shardwright-tables"
VERSION = 2
MAX_FEATURES = 4096  # per table

_BOUNDS_CHECK_MODES = ("fatal", "warning", "ignore", "none", "v2_ignore", "v2_warning", "v2_fatal")
_OPTIMIZER_ALIASES = {"sgd": "exact_sgd", "adagrad": "exact_adagrad", "row_wise_adagrad": "exact_row_wise_adagrad"}
_DTYPE_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def _create_alias_validator(aliases: dict[str, str]) -> BeforeValidator:
    return BeforeValidator(lambda name: aliases.get(name, name))


# Pydantic runs such validators from right to left.
Dtype = Annotated[
    str, _create_alias_validator(_DTYPE_ALIASES), create_choice_validator([*DTYPE_BYTES, *_DTYPE_ALIASES])
]
WeightDtype = Annotated[
    str, _create_alias_validator(_DTYPE_ALIASES), create_choice_validator([*WEIGHT_BYTES, *_DTYPE_ALIASES])
]
OptimizerName = Annotated[
    str, _create_alias_validator(_OPTIMIZER_ALIASES), create_choice_validator([*OPTIMIZERS, *_OPTIMIZER_ALIASES])
]
ShardingName = Annotated[str, create_choice_validator(SCHEMES)]
KernelName = Annotated[str, create_choice_validator(KERNELS)]
Name = Annotated[str, Field(min_length=1, max_length=1000, coerce_numbers_to_str=True)]
Count = Annotated[Integer, Field(ge=1, le=MAX_IDS)]
Size = Annotated[Integer, Field(ge=0, le=2**62)]
Amount = Annotated[Number, Field(ge=0, le=MAX_IDS)]
LoadFactor = Annotated[Number, Field(gt=0, le=1)]
_PER_FEATURE = Field(min_length=1, max_length=MAX_FEATURES)


class MultipassPrefetch(InputRecord):
    num_passes: Count
    min_splitable_pass_size: Size


class PlanSettings(InputRecord):
    """The fused params that a TorchRec `ParameterSharding` can carry."""

    cache_algorithm: Annotated[str, create_choice_validator(("lru", "lfu"))] | None = None
    cache_reserved_memory: Annotated[Number, Field(ge=0)] | None = None
    cache_precision: Dtype | None = None
    prefetch_pipeline: bool | None = None
    multipass_prefetch_config: MultipassPrefetch | None = None
    enforce_hbm: bool | None = None
    stochastic_rounding: bool | None = None
    bounds_check_mode: Annotated[str, create_choice_validator(_BOUNDS_CHECK_MODES)] | None = None
    output_dtype: Dtype | None = None


class FusedParams(PlanSettings):
    optimizer: OptimizerName | None = None
    learning_rate: Amount | None = None
    gradient_clipping: bool | None = None
    cache_load_factor: LoadFactor | None = None
    cache_sets: Size | None = None
    uvm_non_rowwise_momentum: bool | None = None
    use_one_tbe_per_table: bool | None = None
    # The memory effects of FBGEMM's less common arguments. See TbeSettings.
    moment_bytes: tuple[Count, Count] | None = None
    row_counters: Annotated[Integer, Field(ge=0, le=16)] | None = None
    micro_batch_count: Count | None = None
    wire_bytes: Annotated[Number, Field(gt=0, le=8)] | None = None

    def with_overrides(self, overrides: "FusedParams") -> "FusedParams":
        changes = {key: getattr(overrides, key) for key in overrides.model_fields_set}
        return self.model_copy(update=changes) if changes else self


class ZchEntry(InputRecord):
    policy: Annotated[Name, create_choice_validator(POLICY_BYTES, or_any=True)] = "lfu"  # another needs its entry_bytes
    eviction_interval: Count = 1
    entry_bytes: tuple[Size, Size] | None = None
    training: bool = True
    runs_on: Annotated[str, create_choice_validator(("shardwright", "own_code", "torchrec"))] = "shardwright"


def expand_zch_shorthand(value: Any) -> Any:
    """True, or a policy's name."""
    word = str(value).lower() if isinstance(value, str | int) else None
    if word in ("false", "no", "n", "0", "none"):
        return None
    return {} if word in ("true", "yes", "y", "1") else value if word is None else {"policy": word}


class MissCurveEntry(InputRecord):
    load_factors: Annotated[tuple[Amount, ...], Field(min_length=1, max_length=4096)]
    miss_rates: Annotated[tuple[Number, ...], Field(max_length=4096)]
    distinct_ids: Annotated[Number, Field(ge=0)]
    judged_load_factor: Amount = 1.0
    lfu_gaps: Annotated[tuple[Amount, ...], Field(max_length=4096)] = ()
    distinct_in_parts: Annotated[tuple[Annotated[Number, Field(ge=0)], ...], Field(max_length=64)] = ()
    likely_miss_rates: Annotated[tuple[Annotated[Number, Field(ge=0, le=1)], ...], Field(max_length=4096)] = ()
    least_miss_rates: Annotated[tuple[Annotated[Number, Field(ge=0, le=1)], ...], Field(max_length=4096)] = ()
    range_cause: Annotated[str, Field(max_length=1000)] = ""
    adaptive_miss_ratios: Annotated[tuple[Annotated[Number, Field(ge=0, le=1)], ...], Field(max_length=4096)] = ()


class TableEntry(InputRecord):
    name: Name
    rows: Annotated[Integer, Field(ge=1, le=MAX_ROWS)]
    dim: Annotated[Integer, Field(ge=1, le=MAX_COLUMNS)]
    pooling: Annotated[tuple[Amount, ...], _PER_FEATURE, SCALAR_AS_LIST] | None = None
    feature_names: Annotated[tuple[Name, ...], _PER_FEATURE, SCALAR_AS_LIST] | None = None  # its columns in a log
    num_poolings: Annotated[tuple[Amount, ...], _PER_FEATURE, SCALAR_AS_LIST] | None = None
    batch_sizes: Annotated[tuple[Count, ...], _PER_FEATURE, SCALAR_AS_LIST] | None = None
    collection: str | None = None
    dtype: WeightDtype = "fp32"
    sequence: bool = False
    pooling_mode: Annotated[str, create_choice_validator(("sum", "mean"))] = "sum"
    weighted: bool = False
    feature_processed: bool = False
    frozen: bool = False
    inference: bool = False
    use_index_dedup: bool = False
    tower: str | None = None
    buckets: Count | None = None
    zch: Annotated[ZchEntry | None, BeforeValidator(expand_zch_shorthand)] = None
    sharding_types: Annotated[tuple[ShardingName, ...], Field(max_length=64), SCALAR_AS_LIST] | None = None
    compute_kernels: Annotated[tuple[KernelName, ...], Field(max_length=64), SCALAR_AS_LIST] | None = None
    min_partition: Count | None = None
    load_factor: LoadFactor | None = None
    pin: Annotated[tuple[Size, ...], Field(max_length=MAX_RANKS), SCALAR_AS_LIST] | None = None
    fused_params: FusedParams = FusedParams.model_construct()
    miss_curve: MissCurveEntry | None = None
    # What an export says about sharders other than ours, and about settings that the keys above do not cover.
    offers: dict[ShardingName, tuple[str, ...]] | None = None
    sharder: Annotated[str, create_choice_validator(("shardwright", "torchrec"))] = "shardwright"
    tbe_group: Size = 0
    output_group: Size = 0


class TableList(InputRecord):
    format: Literal["shardwright-tables"] | None = None
    version: Annotated[Integer, Field(ge=1, le=VERSION)] | None = None
    name: object = None
    source: object = None
    licence: object = None
    notes: object = None
    batch_size: Count | None = None
    batch_size_global: Count | None = None
    inference: bool = False  # for all tables
    dense_parameter_bytes: Size = 0
    dense_tower: TowerFigures | None = None
    fused_params: FusedParams = FusedParams.model_construct()
    together: tuple[tuple[Name, ...], ...] = ()
    apart: tuple[tuple[Name, ...], ...] = ()
    tables: Annotated[tuple[TableEntry, ...], Field(max_length=MAX_TABLES)]
