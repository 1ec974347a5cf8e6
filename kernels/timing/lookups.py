"""A TBE with initialized weights and no process group, for timing its lookups."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig
from torchrec.distributed.types import ShardingType

from ..tbe.build import build_tbe
from ..tbe.initial import Piece, initialise


class TbeInput(NamedTuple):
    indices: torch.Tensor
    offsets: torch.Tensor
    per_sample_weights: torch.Tensor | None


def initialize_weights(tbe: Any) -> None:
    """Untouched pages all map to one page of zeros, which would make lookups look fast."""
    for weights in tbe.split_embedding_weights():
        # torch cannot draw fp8 values itself.
        initialise([Piece(weights, 0, 0)], weights.shape, partial(torch.nn.init.uniform_, a=-0.01, b=0.01), seed=0)


def create_initialized_tbe(config: GroupedEmbeddingConfig, device: torch.device) -> Any:
    tbe = build_tbe(config, device, ShardingType.TABLE_WISE)
    initialize_weights(tbe)
    return tbe
