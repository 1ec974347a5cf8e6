from shardwright.planner.dense.estimator import DenseCostEstimator
from shardwright.planner.inputs.cluster import Cluster
from shardwright.planner.inputs.hardware import PRESETS

# At a batch of 4,096: 16 GiB of activations, or 2 GiB of layer inputs.
TOWER_SIZES = {
    "layers": 16,
    "layer_parameters": 10**6,
    "layer_flops": 10**7,
    "layer_activation_bytes": 2**18,
    "layer_input_bytes": 2**15,
    "layer_modules": 8,
}


def plan_for(tower, world_size, batch_size, path="", hardware="cpu"):
    cluster = Cluster.create_uniform(PRESETS[hardware], world_size, min(world_size, 8), 0, 0)
    return DenseCostEstimator(tower, cluster, batch_size, path)(tower.config)
