"""What test_defaults.py shares with other test files."""

import torch
from torch import nn
from torchrec.distributed import sharding_plan as place
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from support.models import CPU, DIM, ROW_EXCHANGE, by_key, collection, retyped

ROWS = {"a": 40}
PLACEMENTS = {
    "data_parallel": place.data_parallel(),
    "table_wise": place.table_wise(rank=1),
    "column_wise": place.column_wise(ranks=[1, 0]),
    "table_column_wise": retyped(place.column_wise(ranks=[0, 1]), "table_column_wise"),
    "row_exchange": ROW_EXCHANGE,
    "row_wise": place.row_wise(),
    "table_row_wise": place.table_row_wise(host_index=0),
    "grid_shard": place.grid_shard(host_indexes=[0]),
}


class Interaction(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(DIM))

    def forward(self, pooled):
        return pooled.values() * self.scale


def processed():
    positions = PositionWeightedModuleCollection({"a": 4}, device=CPU)
    return FeatureProcessedEmbeddingBagCollection(collection(ROWS, weighted=True, device=CPU), positions)


def tower():
    return EmbeddingTower(collection(ROWS, device=CPU), Interaction(), device=CPU)


MODULES = {
    "bags": lambda: collection(ROWS, device=CPU),
    "sequences": lambda: collection(ROWS, sequence=True, device=CPU),
    "processed": processed,
    "tower": tower,
    "towers": lambda: EmbeddingTowerCollection([tower()], device=CPU),
}


def sharder_of(module, sharders):
    return next(sharder for sharder in sharders if sharder.module_type is type(module))


def values(output):
    output = output.wait() if hasattr(output, "wait") else output
    return output if isinstance(output, torch.Tensor) else by_key(output)["a"]
