"""The job in second_release.tar.xz. Run under 4880432, this writes the archived files to `checkpoint`:

torchrun --standalone --nproc-per-node 2 -m tests.sharders.checkpoint.second_release
"""

import torch
import torch.distributed as dist

from shardwright.sharders import save_checkpoint
from tests.sharders.checkpoint import first_release

EXTRA = {"step": 2, "loader": {0: [], "files": ("a", "b")}}


def train_job(step_count):
    torch.manual_seed(0)
    model, optimizer = first_release.build(first_release.TODAY)
    optimizer.save_param_groups(True)
    for _ in range(step_count):
        first_release.train(model, optimizer)
    return model, optimizer


if __name__ == "__main__":
    dist.init_process_group("gloo")
    later, (model, optimizer) = first_release.outputs(train_job(3)[0]), train_job(2)
    outputs = {"outputs": first_release.outputs(model), "outputs one step later": later}
    save_checkpoint("checkpoint", model, optimizer, extra=EXTRA | outputs)
    dist.destroy_process_group()
