"""One sharder for each supported collection."""

from typing import Any

from ..kernels import stack  # noqa: F401  (says what to install before TorchRec's import can fail)

# isort: split
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, QuantizedCommCodecs

from .optim.options import add_accumulation_params
from .plain import (
    BagSharder,
    FeatureProcessedSharder,
    FusedBagSharder,
    SequenceSharder,
    TowerCollectionSharder,
    TowerSharder,
)
from .zch.sharders import ZchEmbeddingBagCollectionSharder, ZchEmbeddingCollectionSharder


def default_sharders(
    fused_params: dict[str, Any] | None = None,
    qcomm_codecs_registry: dict[str, QuantizedCommCodecs] | None = None,
    use_index_dedup: bool = False,
    *,
    optimizer_in_backward: bool = True,
    micro_batch_count: int = 1,
) -> list[ModuleSharder]:
    """Sharders for pooled, sequence, ZCH, feature-processed and tower collections, and TorchRec's for the rest.

    `fused_params` are arguments of FBGEMM's TBE. A table's own optimizer and the plan's cache settings win over them.
    `use_index_dedup` is for key-value sequence tables, and needs CUDA. Other sequences always send distinct ids.
    With `optimizer_in_backward=False`, gradients accumulate until the fused optimizer's `step()`, and the planner
    reserves memory for `micro_batch_count` backward passes per step.
    """
    fused_params = add_accumulation_params(fused_params, optimizer_in_backward, micro_batch_count)
    shared = {"fused_params": fused_params, "qcomm_codecs_registry": qcomm_codecs_registry}
    sharders: list[ModuleSharder] = [
        BagSharder(**shared),
        SequenceSharder(**shared, use_index_dedup=use_index_dedup),
        ZchEmbeddingBagCollectionSharder(fused_params, qcomm_codecs_registry),
        ZchEmbeddingCollectionSharder(fused_params, qcomm_codecs_registry),
        FeatureProcessedSharder(BagSharder(**shared), qcomm_codecs_registry),
        TowerSharder(**shared),
        TowerCollectionSharder(**shared),
        FusedBagSharder(**shared),
    ]
    covered = {sharder.module_type for sharder in sharders}
    # The rest are for quantised collections, whose TBE takes other arguments than `fused_params`.
    return sharders + [sharder for sharder in get_default_sharders() if sharder.module_type not in covered]
