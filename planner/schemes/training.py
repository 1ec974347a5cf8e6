"""Which layouts change what a table learns. By default the planner uses none of them."""

from enum import StrEnum


class TrainingChange(StrEnum):
    """The values are the report's keys."""

    DENSE_OPTIMIZER = "dense_optimizer"
    OPTIMIZER_PER_BLOCK = "optimizer_per_block"
    EQUAL_BLOCKS = "equal_blocks"
    CLIPPED_MEANS = "clipped_means"
    EQUAL_BATCHES = "equal_batches"


EXPLANATIONS = {
    TrainingChange.DENSE_OPTIMIZER: "Data-parallel, so trained by your dense optimizer and not by the fused one",
    TrainingChange.OPTIMIZER_PER_BLOCK: "Split by column, so the optimizer treats each part of a row as a whole row",
    TrainingChange.EQUAL_BLOCKS: (
        "Split by column under TorchRec's sharder, which gives the parts equal initial values if ranks share a seed"
    ),
    TrainingChange.CLIPPED_MEANS: "Mean-pooled and split by row, so gradients are clipped after the division by length",
    TrainingChange.EQUAL_BATCHES: (
        "Split by row under TorchRec's sharder, which fails on CPU when the ranks' batches differ in size"
    ),
}
