"""The sharded `EmbeddingTowerCollection`."""

from functools import partial
from typing import Any

from torch import Tensor
from torchrec.distributed.embedding_tower_sharding import ShardedEmbeddingTowerCollection
from torchrec.optim.keyed import CombinedOptimizer

from ...kernels.collectives import all_gather_objects
from ..optim.towers import build_remote_optimizer
from .columns import ColumnOrder


class ShardedEmbeddingTowers(ShardedEmbeddingTowerCollection):
    """TorchRec joins the towers' outputs host by host. This puts them back in the order of the towers."""

    def __init__(self, module: Any, params: Any, tower_sharder: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(module, params, tower_sharder, *args, **kwargs)
        self._tower_optimizers = [
            self.embeddings[str(index)].fused_optimizer
            if str(index) in self.embeddings
            else build_remote_optimizer(tower.embedding, tower_sharder.fused_params)
            for index, tower in enumerate(module.towers)
        ]
        self._widths: dict[int, int] = {}
        self._columns: ColumnOrder | None = None
        for number, interaction in self.interactions.items():
            interaction.register_forward_hook(partial(self._note_width, int(number)))

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        """Has the parameter groups of every tower, including those on other hosts."""
        return CombinedOptimizer([(f"towers.{i}.embedding", tower) for i, tower in enumerate(self._tower_optimizers)])

    def _note_width(self, tower: int, _interaction: Any, _inputs: Any, output: Tensor) -> None:
        self._widths[tower] = output.shape[1]

    def output_dist(self, ctx: Any, output: Tensor) -> Any:
        if self._columns is None:
            hosts = all_gather_objects(self._widths, self._cross_pg, output.device)
            self._columns = ColumnOrder([[[piece for widths in hosts for piece in widths.items()]]])
        awaitable = super().output_dist(ctx, output)
        awaitable.callbacks.append(self._columns)
        return awaitable
