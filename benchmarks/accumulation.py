"""Times an embedding-only training step with optimizer_in_backward=False against the default, at two sizes.

With one micro-batch, the goal is a step that is at most 15% slower. The last column is that step with TorchRec's
clipping by global norm, which sums the gradients by row first. The second size has ten times the rows and the samples.
"""

from functools import partial

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tabulate import tabulate
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer

from shardwright.planner import Planner
from shardwright.sharders import default_sharders
from support.harness import create_parser, print_versions, time_interleaved
from support.ranks import run_benchmark

TABLE_NAMES = [f"table_{index}" for index in range(8)]
EMBEDDING_DIM, BAG_LENGTH, BATCH_COUNT, WARM_UP_STEPS = 64, 5, 4, 5
# By name: `optimizer_in_backward`, and whether the gradient is clipped.
VARIANTS = {"in backward": (True, False), "in step": (False, False), "in step, clipped": (False, True)}


def build_step(variant, sharding_type, row_count, batch_size, device):
    optimizer_in_backward, is_clipped = VARIANTS[variant]
    configs = [EmbeddingBagConfig(row_count, EMBEDDING_DIM, name, feature_names=[name]) for name in TABLE_NAMES]
    model = torch.nn.Sequential(EmbeddingBagCollection(configs, device=torch.device("meta")))
    fused_params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    sharders = default_sharders(fused_params, optimizer_in_backward=optimizer_in_backward)
    constraints = {name: ParameterConstraints([sharding_type], ["fused"]) for name in TABLE_NAMES}
    planner = Planner(Topology(dist.get_world_size(), device.type), batch_size, constraints=constraints, quiet=True)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    optimizer = model.fused_optimizer
    if is_clipped:
        optimizer = GradientClippingOptimizer(optimizer, GradientClipping.NORM, 1.0)
    output_gradient = torch.randn(batch_size, len(TABLE_NAMES) * EMBEDDING_DIM, device=device)

    def run_step(batch):
        optimizer.zero_grad()
        model(batch).values().backward(output_gradient)
        optimizer.step()

    return run_step


def create_batch(row_count, batch_size, device):
    lengths = torch.full((len(TABLE_NAMES) * batch_size,), BAG_LENGTH, dtype=torch.int32)
    skewed_ids = (torch.rand(len(lengths) * BAG_LENGTH) ** 3 * row_count).long().clamp_(max=row_count - 1)
    return KeyedJaggedTensor(TABLE_NAMES, skewed_ids, lengths=lengths).to(device)


def measure_steps(options):
    device = torch.device("cuda", torch.cuda.current_device()) if options.gpu else torch.device("cpu")
    torch.manual_seed(dist.get_rank())
    result_rows = []
    for sharding_type in ("table_wise", "row_exchange")[: 1 + (dist.get_world_size() > 1)]:
        for scale in (1, 10):
            sizes = options.rows * scale, options.batch_size * scale
            steps = {variant: build_step(variant, sharding_type, *sizes, device) for variant in VARIANTS}
            batches = [create_batch(*sizes, device) for _ in range(BATCH_COUNT)]
            rounds = (batches[index % BATCH_COUNT] for index in range(WARM_UP_STEPS + options.steps))
            baseline, timing, clipped_timing = time_interleaved(steps, rounds, WARM_UP_STEPS).values()
            slowdown = f"{timing.median / baseline.median - 1:+.1%}"
            result_rows.append(
                (dist.get_world_size(), sharding_type, *sizes, baseline, timing, slowdown, clipped_timing)
            )
    return result_rows


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--gpu", action="store_true", help="one GPU for each rank, under NCCL")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rows", type=int, default=10_000, help="of each table, at the first size")
    parser.add_argument("--batch-size", type=int, default=512, help="of each rank, at the first size")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    print_versions(options.gpu)
    run = partial(run_benchmark, measure_steps, options, backend="nccl" if options.gpu else "gloo")
    result_rows = [row for world_size in options.ranks for row in run(world=world_size)[0]]
    headers = "ranks", "sharding", "rows", "batch", "in backward, ms", "in step, ms", "slower by", "clipped, ms"
    print(tabulate(result_rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
