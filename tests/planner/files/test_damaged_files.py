"""Whichever part of a stored file is dropped or replaced, it is used or refused with a `InvalidInputError`."""

import json
import math
from dataclasses import replace
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.planner import load_traffic
from shardwright.planner.calibration.hardware_profile import load_hardware
from shardwright.planner.common.errors import InvalidInputError
from shardwright.planner.files.plan_file import read_plan
from shardwright.planner.planning.core import evaluate_plan
from shardwright.planner.report import Report
from shardwright.planner.traffic.profile import TrafficProfile
from shardwright.planner.traffic.table_lists import apply_traffic_profile
from tests.planner.files.plan_files_helpers import FIRST_VERSION

STORED = read_plan(FIRST_VERSION)
DROPPED = object()
DAMAGE = [
    DROPPED,
    None,
    True,
    0,
    -1,
    3,
    0.5,
    1e-300,
    1e300,
    10**30,
    math.nan,
    "",
    "x",
    "1",
    [],
    [0],
    [[]],
    {},
    {"x": 1},
]


def evaluate_plan_file(**changes):
    return evaluate_plan(replace(STORED.problem, **changes), STORED.placements)


def use_plan(path):
    return read_plan(path).evaluate()


def use_hardware(path):
    hardware = load_hardware(path)
    return evaluate_plan_file(cluster=replace(STORED.problem.cluster, hardware=hardware))


def use_traffic(path):
    constraints = load_traffic(path)
    assert str(constraints).startswith("Traffic")
    return evaluate_plan_file(tables=apply_traffic_profile(STORED.problem.tables, constraints.profile, 8192))


def create_hardware_file():
    document = json.loads((FIRST_VERSION.parents[3] / "planner/inputs/cpu_profile.json").read_text())
    costs = document["hardware"]["kernel_costs"]
    kernel_kinds = ["pooled fp32 sgd", *(kind for kind in costs if kind.startswith("zch"))]
    document["hardware"].update(device="cuda", kernel_costs={kind: costs[kind] for kind in kernel_kinds})
    return document


def create_traffic_file():
    def create_table_traffic(table):
        return {
            "rows": table.rows,
            "zch_admission": 0.5 if table.zch else None,
            "features": {table.name: {"ids": 900_000, "empty": 5, "missing": 2, "out_of_range": 1}},
            "samples": 100_000,
            "batch_size": 1000,
            "distinct_per_batch": 4000.0,
            "ids_seen": 200_000,
            "cache_rows": [0, 100, 10_000, 200_000, table.rows],
            "miss_per_lookup": [1, 0.8, 0.4, 0.1, 0],
        }

    tables = {
        table.name: create_table_traffic(table) for table in STORED.problem.tables if table.name == "wide" or table.zch
    }
    return TrafficProfile.model_validate({"tables": tables}).model_dump(mode="json")


FILES = {
    "plan": (json.loads(FIRST_VERSION.read_text()), use_plan),
    "hardware": (create_hardware_file(), use_hardware),
    "traffic": (create_traffic_file(), use_traffic),
}


def list_json_paths(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from list_json_paths(child, (*path, key))


def apply_mutation(document, json_path, damage):
    copy = json.loads(json.dumps(document))
    parent = reduce(getitem, json_path[:-1], copy)
    if damage is DROPPED:
        del parent[json_path[-1]]
    else:
        parent[json_path[-1]] = damage
    return json.dumps(copy)


def is_usable(kind, path, text):
    path.write_text(text)
    try:
        plan = FILES[kind][1](path)
    except InvalidInputError:
        return False
    assert np.isfinite(plan.step_ms) and plan.step_ms >= 0
    return "Shardwright plan" in Report.from_plan(plan).summary()


@pytest.mark.parametrize("kind", FILES)
def test_a_damaged_file_is_used_or_refused(tmp_path, kind):
    document = FILES[kind][0]
    path = tmp_path / "file.json"
    assert is_usable(kind, path, json.dumps(document))

    @settings(max_examples=250, derandomize=True, deadline=None)
    @given(st.sampled_from(list(list_json_paths(document))), st.sampled_from(DAMAGE))
    def check(json_path, damage):
        is_usable(kind, path, apply_mutation(document, json_path, damage))

    check()


@pytest.mark.parametrize(
    ("kind", "json_path", "damage"),
    [
        ("plan", ("cluster", "hardware", "backward_multiplier"), 1e300),
        ("hardware", ("hardware", "collectives", 0, 3), 0),
        ("hardware", ("hardware", "collectives", 0, 0), math.nan),
        ("hardware", ("hardware", "kernel_costs", "pooled fp32 sgd"), DROPPED),
        ("traffic", ("tables",), {}),
        ("traffic", ("tables", "user", "rows"), 10**30),
    ],
)
def test_damage_that_no_field_shows_by_its_type_is_refused(tmp_path, kind, json_path, damage):
    assert not is_usable(kind, tmp_path / "file.json", apply_mutation(FILES[kind][0], json_path, damage))
