"""The HTML report, in headless Chromium."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from shardwright.planner.common.formatting import format_bytes
from tests.planner.cli.conftest import AWKWARD_NAMES, TABLES

CACHED = {"dim": 64, "compute_kernels": "fused_uvm_caching", "load_factor": 0.25}
CURVE = {"load_factors": [0, 0.1, 1], "miss_rates": [1, 0.5, 0.05], "distinct_ids": 500, "judged_load_factor": 0.15}
RANGE = {"likely_miss_rates": [1, 0.4, 0.04], "least_miss_rates": [1, 0.2, 0], "range_cause": "the log drifts"}
MIXED = [
    {"name": "ranged", "rows": 10**6, **CACHED, "sharding_types": "row_wise", "miss_curve": CURVE | RANGE},
    {"name": "measured", "rows": 2 * 10**6, **CACHED, "load_factor": 0.1, "miss_curve": CURVE},
    {"name": "assumed", "rows": 3 * 10**6, **CACHED, "pooling": 30},
    {"name": "unread", "rows": 10**6, **CACHED, "pooling": 0},
    {"name": "managed", "rows": 50_000, "dim": 16, "zch": True},
    *TABLES,
]
MANY = [{"name": f"t{n}", "rows": 1000 + n, "dim": 8, "pooling": 1 + n} for n in range(150)]


def get_table_names(page):
    return page.locator("#rows td:first-child").all_text_contents()


def get_cells(page, table):
    """Each row's texts, by heading."""
    script = """(table) => [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent.trim()))"""
    headings, *rows = page.locator(table).evaluate(script)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def get_listed_tables(page):
    return {row["Table"]: row for row in get_cells(page, "#list table")}


def parse_text_rows(text, title):
    """The cells of a table in the text report."""
    lines = next(part for part in text.split("\n\n") if part.startswith(title)).splitlines()
    rule = next(number for number, line in enumerate(lines) if line.startswith("--"))
    spans = [match.span() for match in re.finditer("-+", lines[rule])]
    return [[line[start:stop].strip() for start, stop in spans] for line in lines[rule + 1 :]]


def get_readout(page, chart):
    return page.locator(f"#{chart} .readout li").all_text_contents()


def get_painted_series(page, chart, across, down):
    """For each point, given as shares of the plot's width and height, the series whose box covers it."""
    script = """([chart, across, down]) => {
        const box = document.querySelector(`#${chart} .surface`).getBBox();
        const covers = (x, y) => (path) => path.isPointInFill({ x: box.x + x * box.width, y: box.y + y * box.height });
        const paths = [...document.querySelectorAll(`#${chart} .plot g path`)];
        return across.map((x) => down.map((y) => paths.find(covers(x, y))?.parentNode.ariaLabel));
    }"""
    return page.evaluate(script, [chart, compute_centres(across), compute_centres(down)])


def compute_centres(count):
    return [(index + 0.5) / count for index in range(count)]


def move_pointer(page, chart, share, action="hover"):
    surface = page.locator(f"#{chart} .surface")
    getattr(surface, action)(position={"x": share * surface.bounding_box()["width"], "y": 80})
    return get_readout(page, chart)


def test_charts_show_the_metrics_and_names_stay_text(open_page):
    page, metrics, _ = open_page([{"name": name, "rows": 10**6, **CACHED} for name in AWKWARD_NAMES], "world_size=4")
    for chart, key in (("time", "step_ms"), ("memory", "hbm_bytes")):
        totals = [rank[key] for rank in metrics["ranks"]]
        bar_pixels = [sum(map(bool, column)) for column in get_painted_series(page, chart, 4, 500)]
        assert [pixels / max(bar_pixels) for pixels in bar_pixels] == pytest.approx(
            [t / max(totals) for t in totals], abs=0.01
        )
    assert move_pointer(page, "time", 0.6)[:2] == ["rank 2", f"step {metrics['ranks'][2]['step_ms']:.3f}"]
    covered = {
        (name, rank, sharding)
        for name, column in zip(get_table_names(page), get_painted_series(page, "map", 7, 4))
        for rank, sharding in enumerate(column)
        if sharding
    }
    assert covered == {
        (table["name"], rank, table["sharding"]) for table in metrics["tables"] for rank in table["ranks"]
    }
    assert [move_pointer(page, "map", share)[0] for share in compute_centres(7)] == get_table_names(page)
    for shown in ("#rows td:first-child", "#map .tick"):
        assert sorted(page.locator(shown).all_text_contents()) == sorted(AWKWARD_NAMES)
    assert page.locator("#curves .legend li").all_text_contents() == get_table_names(page)[:6]
    assert page.locator("img, b").count() == 0


def test_the_page_and_the_text_show_the_same_values(open_page):
    page, _, text = open_page(MIXED, "world_size=4 local_world_size=2 --full --limits")
    summary = text.split("\n\n")[0].replace("=" * 120, "")
    assert " ".join(page.locator("h1, dt, dd").all_text_contents()).split() == summary.split()
    sheets = {"time-table": "Time per", "memory-table": "Memory per r", "host-table": "Memory per h", "limits": "What"}
    for table, title in sheets.items():
        assert [list(row.values()) for row in get_cells(page, f"#{table}")] == parse_text_rows(text, title)
    rows = get_listed_tables(page)
    for row in rows.values():
        row["Size"] = f"{row['Rows']}x{row['Dim']}"
    sections = {
        "Tables": (8, "Size, Sharding, Kernel, Ranks, HBM, ms, Why"),
        "UVM-cached": (4, "Load factor, Set by, Effective factor, Cache rows, HBM, Host, Hit rate, Fetched"),
        "ZCH tables": (1, "Slots, ZCH, Eviction interval, ZCH state"),
    }
    for title, (count, headings) in sections.items():
        assert len(parse_text_rows(text, title)) == count
        for name, *expected in parse_text_rows(text, title):
            assert [rows[name][heading] for heading in headings.split(", ")] == expected
    ((name, planned, *rest),) = parse_text_rows(text, "Hit-rate ranges")
    shown = [rows[name][heading] for heading in ("Hit rate", "Likely", "Range", "Why the range is wide")]
    assert shown == [f"{planned} extrapolated", *rest] and rest[-1] == "the log drifts"
    for name in ("ranged", "measured", "assumed"):
        page.fill("#filter", name)
        factor, reading = get_readout(page, "curves")
        assert factor == f"load factor {rows[name]['Load factor']}"
        assert reading.split(", or ")[0] == f"{name}: {rows[name]['Hit rate']}"


def test_a_listed_miss_curve_is_read_as_the_planner_reads_it(open_page):
    page, _, _ = open_page(MIXED[1:2], "world_size=1")
    page.press("#curves", "Home")
    readings = {}
    for _ in range(20):
        readings.update([get_readout(page, "curves")])
        page.keyboard.press("ArrowRight")
    assert readings["load factor 0"] == "measured: 0.0% measured"
    assert readings["load factor 0.05"] == "measured: 25.0% measured"
    assert readings["load factor 0.15"] == "measured: 52.5% measured"
    assert readings["load factor 0.5"] == "measured: 70.0% extrapolated"
    assert [line.get_attribute("class") for line in page.locator("#curves polyline").all()] == ["line", "dashed"]
    dot = page.locator("#curves circle").bounding_box()
    tick = page.locator("#curves .tick", has_text="0.1").bounding_box()
    half = page.locator("#curves text", has_text="50%").bounding_box()
    assert dot["x"] + dot["width"] / 2 == pytest.approx(tick["x"] + tick["width"] / 2, abs=2)
    assert dot["y"] + dot["height"] / 2 == pytest.approx(half["y"] + half["height"] / 2, abs=2)


def test_blanks_sort_last_and_a_rank_shows_its_share(open_page):
    page, metrics, _ = open_page(MIXED, "world_size=4")
    rates = {table["name"]: table["hit_rate"] for table in metrics["cached_tables"] if table["name"] != "unread"}
    for descending in (True, False):
        page.click("th >> text=Hit rate")
        assert get_table_names(page)[:4] == [*sorted(rates, key=rates.get, reverse=descending), "unread"]
    assert get_listed_tables(page)["unread"]["Hit rate"] == "never read"
    page.fill("#rank", "3")
    rows = get_listed_tables(page)
    assert set(rows) == {table["name"] for table in metrics["tables"] if 3 in table["ranks"]}
    assert rows["ranged"]["Host"] == format_bytes(10**6 * 64 * 4 / 4)


def test_memory_marks_the_fullest_rank_and_adds_up_each_host(open_page):
    # The table on the host takes more than one rank's part of the host's memory, and less than the host has.
    big = {"name": "big", "rows": 3 * 2**22, "dim": 256, "compute_kernels": "fused_uvm", "pin": 3}
    tables = [big, {"name": "small", "rows": 10**6, "dim": 64, "pin": 1}]
    page, _, text = open_page(tables, "world_size=4 local_world_size=2 cluster.host_gib=8")
    assert "HBM (rank 1, stepping)" in text and "fullest host 12.0 GiB of 15.2 GiB (host 1, stepping)" in text
    assert "fullest: rank 1" in page.text_content("#memory .legend") and get_readout(page, "memory")[0] == "rank 1"
    page.select_option("#resource", "host")
    assert get_readout(page, "memory") == [
        "host 1",
        "used 12.0 GiB",
        "peak 12.0 GiB",
        "while stepping",
        "budget 15.2 GiB",
        "full 79%",
    ]
    bar, line = (page.locator(f"#memory {shape}").evaluate("(s) => s.getBBox().y") for shape in ("g path", "polyline"))
    assert line < bar


def test_memory_shows_the_peak_and_its_phase(open_page):
    table = {"name": "t", "rows": 2**25, "dim": 16, "compute_kernels": "fused_uvm_caching"}
    page, _, _ = open_page([table], "world_size=1")
    page.select_option("#resource", "host")
    assert get_readout(page, "memory")[1:4] == ["used 2.0 GiB", "peak 2.8 GiB", "while initializing"]
    assert "more while initializing" in page.text_content("#memory .legend")


def test_the_list_sorts_filters_turns_pages_and_survives_back(open_page):
    page, _, _ = open_page(MANY, "cluster=cpu")
    page.fill("#filter", "T1")
    assert get_table_names(page)[0] == "t1" and len(get_table_names(page)) == 61
    page.fill("#filter", "nothing of the kind")
    assert page.text_content("#count") == "0 of 150 tables"
    page.fill("#filter", "t")
    page.click("th >> text=Rows")
    assert get_table_names(page) == [f"t{n}" for n in range(149, 49, -1)]
    page.click("#later")
    assert 0 < page.locator("#rows tr").first.bounding_box()["y"] < 200
    page.fill("#filter", "t1")
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#filter") == "t1" and get_table_names(page)[:3] == ["t1", "t149", "t148"]
    page.fill("#filter", "")
    page.click("#later")
    page.reload()
    assert get_table_names(page) == [f"t{n}" for n in range(49, -1, -1)] and page.text_content("#page") == "Page 2 of 2"


def test_everything_can_be_reached_by_keyboard(open_page):
    page, metrics, _ = open_page(MANY, "world_size=4")

    def press_tab_until(selector):
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return page.keyboard
        raise AssertionError(f"Tab never reaches {selector}")

    press_tab_until("#time").press("End")
    page.keyboard.press("ArrowLeft")
    assert get_readout(page, "time")[:2] == ["rank 2", f"step {metrics['ranks'][2]['step_ms']:.3f}"]
    press_tab_until("summary").press("Enter")
    assert page.is_visible("#time-table")
    press_tab_until("#zoom").press("Enter")
    assert page.locator("#map .tick").all_text_contents() == get_table_names(page)[:64]
    press_tab_until("#map").press("Shift+ArrowRight")
    assert get_readout(page, "map")[0] == get_table_names(page)[10]
    press_tab_until("th button").press("Enter")
    press_tab_until("#later").press("Enter")
    page.keyboard.press("Enter")
    assert (
        get_table_names(page) == [f"t{n}" for n in range(100, 150)]
        and page.evaluate("document.activeElement.id") == "later"
    )


def assert_fits_the_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for chart in page.locator(".chart").all():
        script = """(chart) => [...chart.querySelectorAll('.tick')].map((tick) => {
            const place = tick.transform.baseVal.consolidate().matrix;
            return [place.e, place.b ? tick.getBBox().height : tick.getBBox().width];
        })"""
        ticks = chart.evaluate(script)
        assert len(ticks) > 1 and all(b[0] - a[0] >= (a[1] + b[1]) / 2 for a, b in pairwise(ticks))


def test_128_ranks_can_be_read_on_a_phone_by_touch(open_page):
    long = [
        f"a_long_name_for_the_table_of_{kind}_that_users_clicked_in_a_week" for kind in ("items", "shops", "adverts")
    ]
    tables = [*MIXED, *MANY[:30], *({"name": name, "rows": 999, "dim": 8} for name in long)]
    page, metrics, _ = open_page(tables, "world_size=128 effort=0 --limits", phone=True)
    assert_fits_the_phone(page)
    rank = int(move_pointer(page, "time", 0.75, "tap")[0].split()[1])
    assert 92 < rank < 100 and get_readout(page, "time")[1] == f"step {metrics['ranks'][rank]['step_ms']:.3f}"
    page.tap("summary >> nth=1")
    assert page.is_visible("#memory-table") and len(get_cells(page, "#memory-table")) == 128
    name = move_pointer(page, "map", 0.5, "tap")[0]
    page.tap("#zoom")
    assert get_readout(page, "map")[0] == name and 10 < page.locator("#map .tick").count() < 20
    assert_fits_the_phone(page)
    page.fill("#filter", "long_name")
    assert (
        sorted(get_table_names(page)) == sorted(long) and len(set(page.locator("#map .tick").all_text_contents())) == 3
    )
    assert page.locator("#rows td:first-child").evaluate_all(
        "(all) => all.every((c) => c.scrollWidth <= c.clientWidth)"
    )


def test_a_sweeps_page_draws_cost_against_speed(open_page):
    settings = "cluster=a100-40,h100-80 world_size=1,2,4 --price 2 --target-throughput 1000"
    page, sweep, text = open_page(TABLES, settings, "sweep", phone=True)
    assert_fits_the_phone(page)
    assert [list(row.values()) for row in get_cells(page, "#points")] == parse_text_rows(text, "cluster")
    assert all(line in text for line in page.locator("dd").all_text_contents())
    points = sweep["points"]
    dots = page.locator("#costs .dot[cx]").evaluate_all(
        "(all) => all.map((d) => [d.cx.baseVal.value, d.cy.baseVal.value])"
    )
    bottom = float(page.get_attribute("#costs .plot", "height"))
    drawn = [(x / dots[0][0], (bottom - y) / (bottom - dots[0][1])) for x, y in dots]
    by_line = sorted(points, key=lambda point: (point["hardware"], point["world_size"]))
    keys = ("samples_per_second", "cost_per_billion_samples")
    for position, point in zip(drawn, by_line, strict=True):
        assert position == pytest.approx([point[key] / by_line[0][key] for key in keys], rel=1e-3)
    cheapest = points[sweep["cheapest"][0]["point"]]
    assert get_readout(page, "costs")[:2] == [f"cluster {cheapest['hardware']}", f"ranks {cheapest['world_size']}"]


def test_curves_equal_real_replans_and_name_the_tables_that_share_the_cache(open_page, run):
    tables = [
        {"name": name, "rows": rows, "dim": 64, "pooling": pooling, "compute_kernels": "fused_uvm_caching"}
        for name, rows, pooling in (("small", 10**5, 2), ("large", 10**7, 30), ("medium", 10**6, 5))
    ]
    page, _, _ = open_page(tables, "world_size=1 fused_params.cache_load_factor=0.1")
    assert get_listed_tables(page)["small"]["Shares its cache with"] == "large, medium"
    page.press("#curves", "Home")
    readings = {}
    for _ in range(20):
        factor, *entries = get_readout(page, "curves")
        readings[factor] = entries
        page.keyboard.press("ArrowRight")

    def replan(table_list, factor):
        Path("replan.json").write_text(json.dumps(table_list))
        output = run(f"plan replan.json world_size=1 fused_params.cache_load_factor={factor} --json -").out
        return {table["name"]: table["hit_rate"] for table in json.loads(output)["cached_tables"]}

    for factor in (0.01, 0.2, 0.5):
        all_changed = replan(tables, factor)
        for table in tables:
            name = table["name"]
            one_changed = replan(
                [other | {"load_factor": factor} if other is table else other for other in tables], 0.1
            )
            peers = ", ".join(other["name"] for other in tables if other is not table)
            assert (
                f"{name}: {one_changed[name]:.1%} assumed, or {all_changed[name]:.1%} with its whole cache at this "
                f"factor (shared with {peers})"
            ) in readings[f"load factor {factor}"]


def test_the_memory_readout_equals_the_bar_when_the_peak_is_outside_a_step(open_page):
    table = {"name": "t", "rows": 10**8, "dim": 4, "zch": True}
    page, metrics, _ = open_page([table], "world_size=1 cluster.hbm_gib=20")
    (rank,) = metrics["ranks"]
    assert rank["hbm_peak"]["bytes"] > 1.1 * rank["hbm_bytes"]
    expected = f"{rank['hbm_peak']['bytes'] / rank['hbm_budget']:.0%}"
    assert {f"full {expected}", f"peak {format_bytes(rank['hbm_peak']['bytes'])}"} <= set(get_readout(page, "memory"))
    assert get_cells(page, "#peak-table")[0]["full"] == expected


def test_a_sweep_shows_its_step_target_marks_the_answer_and_sorts(open_page):
    page, sweep, _ = open_page(TABLES, "cluster=a100-40,h100-80 world_size=1,2,16 --target-step-ms 50", "sweep")
    points = sweep["points"]
    target_x = page.locator("#steps [aria-label=target] polyline").evaluate("(line) => line.points[0].x")
    last_x = page.locator("#steps .dot[cx]").evaluate_all("(all) => Math.max(...all.map((d) => d.cx.baseVal.value))")
    assert last_x / target_x == pytest.approx(max(point["step_ms"] for point in points) / 50, rel=1e-3)
    initial_readout = get_readout(page, "costs")
    for descending in (False, True):
        page.click("#points th >> text=samples a second")
        expected = sorted((point["samples_per_second"] for point in points), reverse=descending)
        assert [row["samples a second"] for row in get_cells(page, "#points")] == [
            f"{value:,.0f}" for value in expected
        ]
    answer = points[sweep["cheapest"][0]["point"]]
    marked = [text.strip() for text in page.locator("#points tr.selected td").all_text_contents()]
    assert marked[:2] == [answer["hardware"], str(answer["world_size"])] and marked[-1].endswith("cheapest")
    page.set_viewport_size({"width": 900, "height": 700})
    page.wait_for_function("() => document.querySelector('#costs > svg').viewBox.baseVal.width > 700")
    assert get_readout(page, "costs") == initial_readout


def test_headings_stay_visible_in_a_long_table_and_under_focus_on_a_phone(open_page):
    page, _, _ = open_page([*MIXED, *MANY], "world_size=2 effort=0", phone=True)
    is_visible = """(node) => {
        const box = node.getBoundingClientRect();
        const y = box.y + box.height / 2;
        return [box.left + 2, box.right - 2].every((x) => node.contains(document.elementFromPoint(x, y)));
    }"""
    page.locator("#rows tr").last.scroll_into_view_if_needed()
    assert page.locator("#headings button").first.evaluate(is_visible)
    buttons = page.locator("#headings button").all()
    buttons[0].focus()
    for key, sequence in (("Tab", buttons[1:]), ("Shift+Tab", buttons[-2::-1])):
        for button in sequence:
            page.keyboard.press(key)
            assert button.evaluate(is_visible), button.text_content()


def test_a_right_to_left_name_does_not_reorder_its_readout(open_page):
    name = "טבלה"
    page, _, _ = open_page([{"name": name, "rows": 10**6, **CACHED}], "world_size=1")
    script = """(item) => {
        const walker = document.createTreeWalker(item, NodeFilter.SHOW_TEXT), positions = [];
        while (walker.nextNode()) for (let index = 0; index < walker.currentNode.length; index++) {
            const range = new Range();
            range.setStart(walker.currentNode, index);
            range.setEnd(walker.currentNode, index + 1);
            positions.push(range.getBoundingClientRect().x);
        }
        return positions;
    }"""
    positions = page.locator("#curves .readout li").last.evaluate(script)
    name_positions = positions[: len(name)]
    other_positions = positions[len(name) :]
    assert max(name_positions) < min(other_positions) and other_positions == sorted(other_positions)


def test_an_invalid_rank_is_reported_and_filters_nothing(open_page):
    page, _, _ = open_page(MIXED, "world_size=4")
    for rank in ("1.5", "99", "-1"):
        page.fill("#rank", rank)
        assert page.text_content("#count") == "Enter a rank from 0 to 3" and len(get_table_names(page)) == len(MIXED)
        assert page.text_content("#list-note") == "Sizes are totals over all ranks."
    page.fill("#rank", "02")
    assert page.text_content("#list-note") == "Sizes are the share of rank 2."
