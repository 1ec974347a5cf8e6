"""The dense tower's options, validated when built."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ..common.errors import InvalidInputError, suggest_name
from ..common.records import (
    SCALAR_AS_LIST,
    InputRecord,
    Integer,
    Location,
    Number,
    create_choice_validator,
    format_location,
)
from ..inputs.cluster import MAX_RANKS

ParallelDegree = Annotated[Integer, Field(ge=1, le=MAX_RANKS)]
Names = Annotated[tuple[str, ...], SCALAR_AS_LIST]

AUTO = "auto"

SHARDING_PRESETS: dict[str, dict[str, Any]] = {
    "replicated": {"strategy": "replicated"},
    "fsdp": {"strategy": "fsdp"},
    "fsdp_tp": {"strategy": "fsdp", "tensor_parallel": 2},
}
REMAT_PRESETS: dict[str, dict[str, Any]] = {
    "for_loop": {},
    "checkpoint": {"activation_checkpoint_layers": [AUTO]},
    "scan": {"activation_checkpoint_layers": [AUTO], "scan_layers": AUTO},
    "scan_offload": {"activation_checkpoint_layers": [AUTO], "scan_layers": AUTO, "offload_tensors": ["layer_input"]},
}

# Tensors of a parameter's size that torch.optim keeps for it.
OPTIMIZER_STATES = {"sgd": 0, "momentum": 1, "adagrad": 1, "rmsprop": 1, "adam": 2, "adamw": 2}


class DenseError(InvalidInputError, ValueError):
    """The tower's options are invalid, alone or for this model and cluster."""


class DenseRecord(InputRecord):
    @classmethod
    def parse(cls, value: object, format_path: Callable[[Location], str] = format_location) -> Self:
        try:
            return super().parse(value, format_path)
        except InvalidInputError as error:
            raise DenseError(str(error)) from None


def _resolve_preset(value: object, presets: dict[str, dict[str, Any]]) -> object:
    if isinstance(value, str) and value not in presets:
        raise ValueError(f"there is no preset {value!r}. {suggest_name(value, presets)}")
    return presets[value] if isinstance(value, str) else value


class ShardingConfig(DenseRecord):
    """How the tower's parameters are spread over the ranks of a pipeline stage."""

    strategy: Annotated[str, create_choice_validator(("replicated", "fsdp"))] = "replicated"
    tensor_parallel: ParallelDegree = 1
    # Linear modules within a layer, with only elementwise work between them, so the activation can stay split.
    tensor_parallel_pairs: tuple[tuple[str, str], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _expand_preset(cls, value: object) -> object:
        return _resolve_preset(value, SHARDING_PRESETS)


class RematConfig(DenseRecord):
    """Which activations are recomputed or moved to the host. "auto" stands for the tower's stack of layers."""

    activation_checkpoint_layers: Names = ()
    checkpoint_every: ParallelDegree = 1  # of the modules that those classes pick, only every nth is recomputed
    scan_layers: str | None = None
    offload_tensors: Names = ()

    @model_validator(mode="before")
    @classmethod
    def _expand_preset(cls, value: object) -> object:
        return _resolve_preset(value, REMAT_PRESETS)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.checkpoint_every > 1 and (self.scanned or not self.activation_checkpoint_layers):
            raise ValueError(
                f"checkpoint_every={self.checkpoint_every} needs checkpointing without scan, whose layers share one "
                "body; use it with the checkpoint preset"
            )
        if self.offload_tensors and not self.scanned:
            raise ValueError(
                f"offload_tensors={list(self.offload_tensors)} needs scan_layers; set it to 'auto', "
                "or use the scan_offload preset"
            )
        if self.offload_tensors and len(self.activation_checkpoint_layers) != 1:
            raise ValueError(
                "offload_tensors needs exactly 1 class in activation_checkpoint_layers, and there are "
                f"{len(self.activation_checkpoint_layers)}; set it to ['auto'], the scanned layer's class"
            )
        return self

    @property
    def scanned(self) -> bool:
        return self.scan_layers is not None

    @property
    def mode(self) -> str:
        """The name of the equivalent preset."""
        if not self.scanned:
            sparse = f", checkpoint_every={self.checkpoint_every}" if self.checkpoint_every > 1 else ""
            return "checkpoint" + sparse if self.activation_checkpoint_layers else "for_loop"
        if self.offload_tensors:
            return "scan_offload"
        return "scan" if self.activation_checkpoint_layers else "scan without checkpointing"


class DenseSettings(DenseRecord):
    """The options outside the `sharding` and `remat` presets."""

    module_granularity_threshold: Annotated[Integer, Field(ge=0)] = 0
    choose: bool = False

    pipeline_stages: ParallelDegree = 1
    virtual_stages: ParallelDegree = 1
    microbatches: ParallelDegree | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    pipe_partitioned: bool | Literal["auto"] = "auto"
    grad_partitioned: bool | Literal["auto"] = "auto"

    layers: str | None = None
    optimizer: Annotated[str, create_choice_validator(OPTIMIZER_STATES)] = "adam"
    autocast: Annotated[str, create_choice_validator(("bfloat16", "float16"))] | None = None
    # The fraction of HBM for untraced memory: the CUDA context, NCCL's buffers and fragmentation.
    headroom: Number = Field(0.05, ge=0, lt=1)
    tflops: Number | None = Field(None, gt=0)


class DenseConfig(DenseSettings):
    """Every option of the dense tower; docs/dense.md describes them."""

    sharding: ShardingConfig = ShardingConfig.model_construct()
    remat: RematConfig = RematConfig.model_construct()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.virtual_stages > 1 and self.pipeline_stages == 1:
            raise ValueError(
                f"virtual_stages={self.virtual_stages} needs a pipeline; set pipeline_stages=2 or virtual_stages=1"
            )
        if self.autocast == "float16" and self.scheduled:
            raise ValueError(
                "pipelines, microbatches and tensor parallelism run the backward pass before the loss is scaled, so "
                "float16 gradients would underflow. Nearest valid: autocast='bfloat16'"
            )
        if self.layers and self.remat.scan_layers not in (None, AUTO, self.layers):
            raise ValueError(
                f"layers={self.layers!r} and remat.scan_layers={self.remat.scan_layers!r} must name one stack; "
                "set scan_layers to 'auto'"
            )
        return self

    def is_partitioned(self, setting: bool | str) -> bool:
        """Whether `pipe_partitioned` or `grad_partitioned` takes effect: never without tensor parallelism."""
        return self.sharding.tensor_parallel > 1 and setting is not False

    @property
    def replica_ranks(self) -> int:
        """The ranks that together hold one copy of the tower."""
        return self.pipeline_stages * self.sharding.tensor_parallel

    @property
    def scheduled(self) -> bool:
        """Whether a step runs as a schedule of microbatches, rather than as one forward and backward."""
        return self.replica_ranks > 1 or (self.microbatches or 1) > 1
