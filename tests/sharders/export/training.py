"""Trains under our sharders. `released/` is from `train(folder, "row_wise", ROW_STATE, False)` under 672d48e."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed.sharding_plan import column_wise, row_wise, table_wise

from shardwright import sharders
from support.models import ROW_EXCHANGE
from tests.sharders.export.torchrec_side import IDS, POLICIES, Job, Model, fused_params, look_up

ROW_STATE, FULL_STATE = "exact_row_wise_adagrad", "exact_adagrad"
STEPS = 6


def train(directory, layout, optimizer, exchange=True):
    """Saves a checkpoint, and what every id reads then and after one more step."""
    torch.manual_seed(0)
    placements = dict.fromkeys(IDS, row_wise()) | {"whole": table_wise(1), "columns": column_wise([1, 0])}
    if layout == "table_wise":
        placements |= {name: table_wise(number % 2) for number, name in enumerate(POLICIES)}
    if exchange:
        placements["exchanged"] = ROW_EXCHANGE
    job = Job(Model(), placements, sharders.default_sharders(fused_params(optimizer)))
    for step in range(STEPS):  # Later ids are seen more often and more recently, so no two rows' states are alike.
        job.step({name: ids[step * 7 :] for name, ids in IDS.items()})
    if layout == "row_wise" and exchange:
        sharders.save_checkpoint(directory / "checkpoint", job.model, job.optimizer, extra={"steps": STEPS})
    else:
        dcp.save(job.state() | {"steps": STEPS}, checkpoint_id=directory / "checkpoint")
    expected = {"saved": look_up(job.model)}
    job.step(IDS)
    expected["stepped"] = look_up(job.model)
    if dist.get_rank() == 0:
        torch.save(expected, directory / "expected.pt")


def train_each(root, runs):
    for name, run in runs.items():
        train(root / name, *run)


def resume(directory, slots):
    job = Job(Model(slots=slots), dict.fromkeys(IDS, row_wise()), sharders.default_sharders(fused_params(ROW_STATE)))
    sharders.load_checkpoint(directory, job.model, job.optimizer)
    return look_up(job.model)
