import json
import pickle

import pytest

from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Table
from shardwright.planner.planning.core import plan_tables
from shardwright.planner.report import Report
from shardwright.planner.schemes.compute_kernels import CACHED
from shardwright.planner.search import Effort
from shardwright.sharders import default_sharders
from support.models import zch
from tests.planner.cases import PowerLawMisses, constrain_to, create_bags, create_model, create_planner
from tests.planner.problems import GIB, create_cluster, draw_problem


def test_it_prints_once_unless_silenced(capsys):
    for quiet, prints in ((False, 1), (True, 0)):
        create_planner(quiet=quiet).plan(create_model(sparse=zch({"a": 99})), default_sharders())
        assert capsys.readouterr().out.count("Shardwright plan") == prints


def test_cached_and_zch_tables_show_their_figures():
    stats = PowerLawMisses(0.5)
    constraints = {
        "a": constrain_to("row_wise", CACHED.name, 0.25, {"stats": stats}),
        "b": constrain_to("row_wise", CACHED.name),
    }
    planner = create_planner(constraints=constraints)
    planner.plan(create_model(sparse=zch({"a": 1000, "b": 3000})), default_sharders({"cache_load_factor": 0.05}))
    first, second = planner.report.as_dict()["cached_tables"]
    assert first["effective_load_factor"] == pytest.approx((0.25 * 1000 + 0.05 * 3000) / 4000)
    assert (first["host_bytes"], second["host_bytes"]) == (1000 * 8 * 4, 3000 * 8 * 4)
    assert first["fetched_bytes_per_step"] == pytest.approx(100 * (1 - first["hit_rate"]) * 8 * 4, abs=1)
    lines = [line.split() for line in str(planner.report).splitlines()]
    assert ["a", "0.25", "constraint", "0.1", "250"] in [line[:5] for line in lines if "measured" in line]
    assert ["b", "0.05", "sharder", "0.1", "150"] in [line[:5] for line in lines if "assumed" in line]
    assert ["b", "3,000", "lfu"] in [line[:3] for line in lines]
    assert "Zipf skew of 0.9, for b" in str(planner.report)
    assert "Pooling factor 1, the default, for a, b" in str(planner.report)


def test_the_summary_stays_short_and_the_full_text_has_everything():
    report = Report.from_plan(plan_tables(draw_problem(0, 2000, 32, hbm_share=0.7, local=8), effort=Effort(0)))
    summary = report.summary().splitlines()
    full = str(report).splitlines()
    metrics = report.as_dict()
    assert len(summary) < 90
    assert max(map(len, summary + full)) <= 120
    assert {table["name"] for table in metrics["tables"]} <= {line.split()[0] for line in full if line.strip()}
    assert max(rank["step_ms"] for rank in metrics["ranks"]) == pytest.approx(metrics["summary"]["step_ms"])
    by_table, by_rank = (sum(row["hbm_bytes"] for row in metrics[part]) for part in ("tables", "ranks"))
    assert by_table == pytest.approx(by_rank, abs=2000)
    assert json.loads(json.dumps(metrics))["summary"] == metrics["summary"]


def test_names_stay_text():
    names = ["\x1b[2Jwipe", "two\nlines", "[red]1e5", "x" * 300]
    report = Report.from_plan(
        plan_tables(Problem(tuple(Table(name, 999, 8) for name in names), create_cluster(2, GIB), 64))
    )
    for text in (report.summary(), str(report)):
        assert "\x1b" not in text
        assert "two\\nlines" in text
        assert "[red]1e5" in text
        assert max(map(len, text.splitlines())) <= 120


def test_long_names_that_differ_anywhere_look_different():
    names = [f"{'x' * 30}{a}{'y' * 30}{b}{'z' * 30}{c}" for a in "ab" for b in "ab" for c in "ab"]
    report = Report.from_plan(
        plan_tables(Problem(tuple(Table(name, 999, 8) for name in names), create_cluster(2, GIB), 64))
    )
    shown = {line.split()[0] for line in report.summary().splitlines() if line.startswith("xxxx")}
    assert len(shown) == 8 and max(map(len, shown)) <= 20


def test_a_report_keeps_its_page_on_the_way_to_other_ranks():
    report = Report.from_plan(plan_tables(draw_problem(0, 20, 4, hbm_share=0.3), effort=Effort(0)))
    assert report.as_dict()["cached_tables"] and pickle.loads(pickle.dumps(report)).html() == report.html()


def test_a_saved_plan_keeps_the_reasons_of_the_tables_that_were_not_edited(tmp_path):
    model = create_model(sparse=create_bags(a=(1000, 16), b=(2000, 16)))
    planner = create_planner(pin={"a": [0], "b": [1]})
    plan = planner.plan(model, default_sharders())
    plan.plan["sparse"]["b"] = create_planner(pin={"b": [0]}).plan(model, default_sharders()).plan["sparse"]["b"]
    planner.save(model, default_sharders(), plan, tmp_path / "plan.json")
    loader = create_planner()
    loader.load(model, default_sharders(), tmp_path / "plan.json")
    assert [table["reason"] for table in loader.report.as_dict()["tables"]] == ["pinned", "as given"]
