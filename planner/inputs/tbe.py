"""The settings that reach a table's FBGEMM TBE, and the state that they make it allocate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

DTYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "nfp8": 1, "int8": 1}
WEIGHT_BYTES = {**DTYPE_BYTES, "int4": 0.5, "int2": 0.25}
# From FBGEMM's IntNBitTableBatchedEmbeddingBagsCodegen: the dtypes that it serves, and what their widths divide by.
SERVED_WIDTHS = {"fp32": 1, "fp16": 2, "int8": 4, "int4": 8, "int2": 16}
SCALE_AND_BIAS_BYTES = 4  # in each row of integers
SERVED_ROW_ALIGNMENT = {"cuda": 16, "cpu": 1}
SERVED_SHARD_ALIGNMENT = 128

# The fused params that apply to each sample's ids and output. Under our sharders they do not reach the TBE.
OUTPUT_PARAMS = ("gradient_clipping", "max_gradient", "output_dtype", "bounds_check_mode")


class Optimizer(NamedTuple):
    first_moment: str | None  # "row": one value per row; "element": one per weight
    second_moment: str | None
    runs_on_cpu: bool
    scales_by_row_norm: bool = False
    takes_variable_batches: bool = False  # on CUDA


# From the constructor of FBGEMM's SplitTableBatchedEmbeddingBagsCodegen, under EmbOptimType's names.
OPTIMIZERS = {
    "exact_sgd": Optimizer(None, None, True, takes_variable_batches=True),
    "exact_adagrad": Optimizer("element", None, True),
    "exact_row_wise_adagrad": Optimizer("row", None, True, takes_variable_batches=True),
    "ema_in_place_row_wise_adagrad": Optimizer("row", None, True, takes_variable_batches=True),
    "ensemble_row_wise_adagrad": Optimizer("row", "element", False, takes_variable_batches=True),
    "lars_sgd": Optimizer("element", None, False, scales_by_row_norm=True),
    "adam": Optimizer("element", "element", False, takes_variable_batches=True),
    "lamb": Optimizer("element", "element", False, scales_by_row_norm=True),
    "partial_row_wise_adam": Optimizer("element", "row", False),
    "partial_row_wise_lamb": Optimizer("element", "row", False, scales_by_row_norm=True),
    "none": Optimizer(None, None, False, takes_variable_batches=True),
}
UNUSABLE_OPTIMIZERS = {
    "lars_sgd": "TorchRec cannot read the state of FBGEMM's lars_sgd optimizer",
    "none": "TorchRec cannot run a TBE whose optimizer is none; set requires_grad=False to freeze a table",
}


@dataclass(frozen=True)
class TbeSettings:
    """A sharder's `fused_params`, after the table's own optimizer and constraints have overridden them."""

    optimizer: str = "exact_sgd"
    optimizer_set_by: str | None = None  # "fused_params" or "apply_optimizer_in_backward"
    gradient_clipping: bool = False
    moment_bytes: tuple[int, int] = (4, 4)
    row_counters: int = 0  # fp32 values per row kept by weight decay or bias correction
    moments_on_host: bool = False  # uvm_non_rowwise_momentum
    enforce_hbm: bool = False
    cache_load_factor: float | None = None  # the sharder's; a table's own is in its constraints
    cache_algorithm: str = "lru"
    cache_precision: str | None = None
    cache_sets: int = 0  # when above 0, FBGEMM ignores the load factor
    prefetch_pipeline: bool = False
    output_dtype: str = "fp32"
    wire_bytes: float | None = None  # per output element, when collectives are quantised
    group: str = ""  # everything else that TorchRec compares before putting two tables in one TBE
    output_group: str = ""  # and the same for OUTPUT_PARAMS
    micro_batch_count: int = 0  # backward passes per step under optimizer_in_backward=False, and otherwise 0
    rejected: str | None = None  # why FBGEMM would refuse, or ignore, settings not modelled above

    @property
    def sends_narrow_outputs(self) -> bool:
        """Quantised collectives convert every rank's outputs to one dtype of their own."""
        return self.output_dtype != "fp32" and self.wire_bytes in (None, 4)

    @property
    def needs_whole_rows(self) -> bool:
        """The optimizer keeps state for a row, or takes its norm. Only such optimizers have `max_norm`."""
        return (
            bool(self.count_state_bytes()[2]) or OPTIMIZERS.get(self.optimizer, OPTIMIZERS["none"]).scales_by_row_norm
        )

    def count_state_bytes(self) -> tuple[int, int, int]:
        """Optimizer bytes per weight in the first and second moments, and per row."""
        shapes = OPTIMIZERS.get(self.optimizer, OPTIMIZERS["none"])[:2]
        first, second = (size * (shape == "element") for shape, size in zip(shapes, self.moment_bytes))
        per_row = sum(size for shape, size in zip(shapes, self.moment_bytes) if shape == "row")
        return first, second, per_row + 4 * self.row_counters


def find_ignored_setting(fused_params: Mapping[str, Any], device: str, fp32_bags: bool = True) -> str | None:
    """Why FBGEMM would take these arguments of a TBE and then train without one of them; None if it would not.

    `fp32_bags` is whether the table is pooled and has fp32 weights.
    """

    def get_member_name(member: Any) -> str:
        return "none" if member is None else member.name.lower()

    optimizer = fused_params["optimizer"].value if "optimizer" in fused_params else "exact_sgd"
    shapes = OPTIMIZERS.get(optimizer, OPTIMIZERS["none"])
    row_wise_adagrad = shapes.first_moment == "row"
    mode = get_member_name(fused_params.get("weight_decay_mode"))
    counting = fused_params.get("counter_based_regularization") or fused_params.get("cowclip_regularization")
    counts = optimizer == "exact_row_wise_adagrad" and counting is not None
    if fused_params.get("momentum") and optimizer != "lars_sgd":
        return f"FBGEMM ignores momentum under {optimizer}; remove it, or on CUDA use adam, whose beta1 is a momentum"
    if "max_gradient" in fused_params and "gradient_clipping" not in fused_params:
        return "FBGEMM ignores max_gradient without gradient_clipping=True"
    if fused_params.get("max_norm") and (device == "cpu" or counts or not row_wise_adagrad):
        return "FBGEMM ignores max_norm, except under row-wise Adagrad on CUDA with no counter-based weight decay"
    if not fused_params.get("weight_decay"):
        return None
    if optimizer in ("exact_sgd", "exact_adagrad", "none"):
        return f"FBGEMM ignores weight_decay under {optimizer}"
    if not row_wise_adagrad:
        return None
    if counts:
        unset = get_member_name(getattr(counting, "counter_weight_decay_mode", None)) == "none"
        return "FBGEMM ignores weight_decay without a counter_weight_decay_mode" if unset else None
    if mode not in ("l2", "decouple", "decouple_global"):
        return (
            f"FBGEMM ignores weight_decay under {optimizer} with weight_decay_mode {mode.upper()}; try L2 or DECOUPLE"
        )
    if device == "cpu" and (fp32_bags or mode == "decouple_global"):
        return f"FBGEMM ignores this weight_decay under {optimizer} on CPU"
    return None
