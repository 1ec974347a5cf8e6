"""What test_layouts.py shares with other test files."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


def read_with_torch(directory):
    whole = directory.with_name(f"{directory.name}.{dist.get_rank()}.pt")
    dcp_to_torch_save(directory, whole)
    return torch.load(whole, weights_only=False)


def save_and_read(job, directory):
    dcp.save(job.state(), checkpoint_id=directory)
    return read_with_torch(directory)
