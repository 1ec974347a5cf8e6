import statistics

import torch

from examples.sequential_recommender import train
from support.ranks import run_ranks


def run_example():
    torch.manual_seed(0)
    return train(30, 32, 2, torch.device("cpu"), pipeline_stages=2, microbatches=2, remat="checkpoint")


def test_the_example_learns_through_a_pipeline_and_a_zch_table():
    first, second = run_ranks(run_example)
    assert first == second
    assert statistics.mean(first[-5:]) < 0.85 * statistics.mean(first[:5])
