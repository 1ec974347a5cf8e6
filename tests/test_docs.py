"""Runs the manual. A page's Python snippets run in order, in one namespace, on a gloo rank in an empty folder."""

import json
import re
import traceback
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec, patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

import shardwright.planner
from examples.resume import BATCH_SIZE, Model, synthetic_batch
from shardwright.planner import Planner, calibrate
from shardwright.planner.files.schema import FusedParams, TableEntry, TableList
from shardwright.sharders import default_sharders
from support.ranks import run_ranks
from tests.docs_helpers import PAGES, snippets
from tests.planner.cli.conftest import run  # noqa: F401


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))

    def forward(self, history, labels):
        return torch.nn.functional.cross_entropy(self.layers(history).mean(1), labels)


def model_with_tower():
    model = Model()
    model.tower = Tower()
    return model


def saved_checkpoint(job):
    dcp.save({"model": job["model"].state_dict(), "optimizer": job["optimizer"].state_dict()}, checkpoint_id="saved")
    return "saved"


# What a page may take for granted, each made when it is first used.
ASSUMED = {
    "torch": lambda job: torch,
    "DistributedModelParallel": lambda job: DistributedModelParallel,
    "EmbeddingShardingPlanner": lambda job: EmbeddingShardingPlanner,
    "Planner": lambda job: Planner,
    "Model": lambda job: Model,
    "model": lambda job: model_with_tower(),
    "sharders": lambda job: default_sharders(),
    "topology": lambda job: Topology(world_size=1, compute_device="cpu", ddr_cap=2**36),
    "device": lambda job: torch.device("cpu"),
    "group": lambda job: dist.group.WORLD,
    "batch_size": lambda job: BATCH_SIZE,
    "constraints": lambda job: {},
    "plan": lambda job: Planner(job["topology"]).plan(job["model"], job["sharders"]),
    "batches": lambda job: [synthetic_batch(seed)[0] for seed in range(10)],
    "other_batches": lambda job: [synthetic_batch(seed)[0] for seed in range(10, 20)],
    "optimizer": lambda job: job["model"].fused_optimizer,
    "folder": saved_checkpoint,
    "logger": lambda job: SimpleNamespace(log=json.dumps),
}


class Job(dict):
    def __missing__(self, name):
        self[name] = ASSUMED[name](self)
        return self[name]


def run_page(page):
    job = Job(__name__="snippet")
    if any('load(model, sharders, "plan.json")' in snippet for snippet in snippets(page)):
        Planner(job["topology"]).save(job["model"], job["sharders"], job["plan"], "plan.json")
    for snippet in snippets(page):
        exec(compile(snippet, PAGES[page], "exec"), job)


def run_pages(folder):
    failures, machine = {}, calibrate(seconds=1)  # The pages would each spend minutes on it.
    with patch.object(shardwright.planner, "calibrate", create_autospec(calibrate, return_value=machine), create=True):
        for page in filter(snippets, PAGES):
            (folder / page).mkdir()
            try:
                with chdir(folder / page):
                    run_page(page)
                failures[page] = None
            except (Exception, dcp.CheckpointException):
                failures[page] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_ranks(run_pages, tmp_path_factory.mktemp("pages"), world=1)[0]


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)))
def test_the_snippets_run(failures, page):
    if failures[page]:
        pytest.fail(failures[page], pytrace=False)


@pytest.mark.parametrize(
    ("suffix", "language", "start", "count"), [("yaml", "yaml", "batch_size", 2), ("csv", "", "name,", 2)]
)
def test_the_example_lists_plan(run, suffix, language, start, count):  # noqa: F811
    (example,) = (text.lstrip() for text in snippets("formats.md", language) if text.lstrip().startswith(start))
    Path(f"example.{suffix}").write_text(example)
    assert json.loads(run(f"plan example.{suffix} --json -").out)["summary"]["tables"] == count


def test_every_key_of_a_table_list_is_described():
    text = PAGES["formats.md"].read_text()
    keys = [key for record in (TableList, TableEntry, FusedParams) for key in record.model_fields]
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize("package", ["planner", "planner.dense", "sharders", "sharders.export"])
def test_every_public_name_is_listed(package):
    section = PAGES["api.md"].read_text().partition(f"## `shardwright.{package}`\n")[2].partition("\n## ")[0]
    members = [name for name in vars(Planner) if package == "planner" and not name.startswith("_")]
    names = [*import_module(f"shardwright.{package}").__all__, *members]
    assert [name for name in names if not re.search(rf"`{name}[(`]", section)] == []
