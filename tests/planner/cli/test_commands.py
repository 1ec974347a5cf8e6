import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from shardwright.planner.cli import app
from tests.planner.cli.conftest import AWKWARD_NAMES, TABLES

HUGE = "name,rows,dim\nbig,4000000000,128\n"  # 1.9 TiB


def test_a_process_plans_without_torch_or_colour_and_always_alike(run):
    blocked = "import sys; sys.modules['torch'] = None; from shardwright.planner.cli import main; main()"
    for seed in "12":
        arguments = [
            sys.executable,
            "-c",
            blocked,
            "plan",
            "tables.json",
            "--out",
            f"{seed}.json",
            "--html",
            "page.html",
        ]
        process = subprocess.run(arguments, capture_output=True, text=True, env={**os.environ, "PYTHONHASHSEED": seed})
        assert (process.returncode, process.stderr) == (0, f"Wrote {seed}.json\nWrote page.html\n")
        assert process.stdout.startswith("Shardwright plan: 3 tables on 8 ranks") and "\x1b" not in process.stdout
    assert Path("1.json").read_text() == Path("2.json").read_text()


def test_help_loads_nothing_heavy():
    code = "import sys, shardwright.planner.cli; print(*{'numpy', 'pydantic', 'hydra', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_version_is_shown(run):
    assert run("--version").out.startswith("shardwright 0.")


@pytest.mark.parametrize(
    ("line", "code", "expected"),
    [
        ("plan huge.csv world_size=1 --out kept.json", 3, "Does not fit"),
        ("plan missing.csv --out kept.json", 2, "missing.csv"),
        ("plan tables.json --out kept.json --html nowhere/page.html", 2, "no such directory"),
        ("plan tables.json --out kept.json --json kept.json", 2, "another output"),
        ("plan kept.json --out kept.json", 2, "an input"),
        ("plan tables.json --json world_size=4", 2, "looks like a setting"),
        ("plan tables.json --out kept.json --previous tables.json", 2, "other kind of file"),
        ("plan world_size=4 --out kept.json", 2, "the table list comes first"),
        ("report huge.csv --json kept.json", 2, "A plan file is JSON"),
        ("plan tables.json growth.rows=0 --out kept.json", 2, "growth.rows"),
        ("sweep tables.json --price h100=2 --json kept.json", 2, "Did you mean 'h100-80'"),
        ("sweep tables.json --price h100-80=2,5 --json kept.json", 2, "takes a number"),
        ("sweep tables.json --price nan --json kept.json", 2, "--price must be above 0"),
        ("sweep tables.json --price 1 --price 2 --json kept.json", 2, "two prices"),
        ("sweep tables.json cluster=h200,b200 --price h200=3 --json kept.json", 2, "no price for b200"),
        ("sweep tables.json --target-step-ms 0 --json kept.json", 2, "--target-step-ms must be above 0"),
        ("sweep tables.json world_size=4,x --json kept.json", 2, "'x'"),
        ("sweep tables.json world_size=4,8 traffic=kept.json --json kept.json", 2, "an input"),
    ],
)
def test_a_failure_has_its_code_and_leaves_files_alone(run, line, code, expected):
    Path("huge.csv").write_text(HUGE)
    Path("kept.json").write_text("precious")
    result = run(line)
    assert (result.code, result.out, Path("kept.json").read_text()) == (code, "", "precious")
    assert expected in result.err


def test_names_stay_text(run):
    with open("odd.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [("name", "rows", "dim"), *((name, 100, 8) for name in [*AWKWARD_NAMES, "\x1b[31m"])]
        )
    run("plan tables.json --out plain.json")
    for text in (run("plan odd.csv --out odd.json").out, run("diff plain.json odd.json").out):
        assert all(name in text for name in AWKWARD_NAMES) and "\x1b" not in text
    assert [table["name"] for table in json.loads(Path("odd.json").read_text())["tables"]][:-1] == AWKWARD_NAMES


def test_the_global_batch_is_divided_among_the_ranks(run):
    Path("global.json").write_text(json.dumps({"batch_size_global": 4096, "tables": TABLES}))
    for settings, expected in {"world_size=4": 1024, "batch_size=100": 100, "batch_size_global=80": 10}.items():
        assert json.loads(run(f"plan global.json {settings} --json -").out)["summary"]["batch_size"] == expected


def test_a_plan_file_reports_as_it_was_planned(run):
    table_list = json.loads(Path("tables.json").read_text())
    table_list["tables"][0]["compute_kernels"] = "fused_uvm_caching"
    Path("tables.json").write_text(json.dumps(table_list))
    line = "plan tables.json cluster.hbm_gib=6 world_size=2 fused_params.optimizer=adagrad --out plan.json --json -"
    planned = json.loads(run(line).out)
    priced = json.loads(run("report plan.json --json -").out)
    assert planned["cached_tables"]
    assert all(planned[part] == priced[part] for part in ("ranks", "tables", "cached_tables"))
    stored = json.loads(Path("plan.json").read_text())
    Path("damaged.json").write_text(json.dumps(stored | {"reasons": stored.pop("reasons")[1:]}))
    assert 'one of "reasons" for each' in run("report damaged.json").err
    Path("older.json").write_text(json.dumps(stored))
    assert run("report older.json").out.count("as given") == 3


def test_diff_counts_the_bytes_that_change_rank(run):
    header = "name,rows,dim,sharding,pin\n"
    Path("a.csv").write_text(
        header + "stays,10,8,table_wise,0\nhops,1000,8,table_wise,0\nsplits,100,4,table_wise,0\ngoes,9,4,,\n"
    )
    Path("b.csv").write_text(
        header + "stays,10,8,table_wise,0\nhops,1000,8,table_wise,1\nsplits,100,4,row_wise,\ncomes,9,4,,\n"
    )
    steps = [
        json.loads(run(f"plan {n}.csv world_size=2 --out {n}.json --json -").out)["summary"]["step_ms"] for n in "ab"
    ]
    diff = json.loads(run("diff a.json b.json --json -").out)
    assert [(change["name"], change["change"], change["moved_bytes"]) for change in diff["tables"]] == [
        ("hops", "moved", 1000 * 8 * 4),
        ("splits", "moved", 50 * 4 * 4),
        ("comes", "added", 0),
        ("goes", "removed", 0),
    ]
    assert [diff["before"]["step_ms"], diff["after"]["step_ms"]] == steps
    assert "4 unchanged" in run("diff a.json a.json").out


def test_replanning_keeps_what_can_stay(run):
    run("plan tables.json batch_size=65536 --out old.json")
    Path("more.json").write_text(json.dumps([{"name": "new", "rows": 1000, "dim": 16}, *TABLES[::-1]]))
    replanned = json.loads(run("plan more.json batch_size=65536 --previous old.json --out new.json --json -").out)
    diff = json.loads(run("diff old.json new.json --json -").out)
    assert (replanned["summary"]["moved_bytes"], diff["moved_bytes"], diff["unchanged"]) == (0, 0, 3)


@pytest.mark.parametrize("line", ["plan", "report", "diff a.json", "sweep", "profile tables.json", "measure"])
def test_a_missing_argument_is_named(run, line):
    result = run(line)
    assert result.code == 2 and "Missing argument" in result.err


def test_a_missing_argument_that_typer_lets_through_is_named():
    command = typer.main.get_command(app).commands["plan"]
    context = command.make_context("plan", ["tables.json"])
    context.params["tables"] = None  # as Typer 0.16 leaves it under Click 8.3
    with pytest.raises(Exception, match="Missing argument 'TABLES'"):
        command.invoke(context)


@pytest.mark.parametrize("version, exit_code", [(1, 0), (2, 0), (3, 3)])
def test_report_accepts_an_earlier_releases_plan_that_only_the_buffers_overflow(run, version, exit_code):
    plan = json.loads((Path(__file__).parents[1] / "files/full_plan_version_1.json").read_text())
    Path("full.json").write_text(json.dumps(plan | {"version": version}))
    result = run("report full.json")
    assert result.code == exit_code and "HBM overflows its budget" in result.out
    plan["tables"][0]["load_factor"] = 0.99
    Path("full.json").write_text(json.dumps(plan | {"version": version}))
    assert run("report full.json").code == 3
