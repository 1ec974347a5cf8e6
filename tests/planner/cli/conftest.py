import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from shardwright.planner.cli import main

TABLES = [
    {"name": "user", "rows": 40_000_000, "dim": 128, "pooling": 3},
    {"name": "item", "rows": 9_000_000, "dim": 64, "pooling": [20, 1.5]},
    {"name": "country", "rows": 250, "dim": 16, "pooling": 1},
]
AWKWARD_NAMES = [
    "<img src=x>",
    "</script><b>",
    "[bold]a[/]",
    "${oc.env:HOME}",
    "=SUM(A1)",
    "'a' \"b\"",
    "{{7}}%{x}&lt;",
]


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in a folder that holds tables.json."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables.json").write_text(json.dumps({"tables": TABLES}))

    def run_command(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return Result(stopped.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, run):
    """Runs a command on a table list, and gives its page, its JSON and its text. The page may log no error."""
    page_errors = []
    contexts = []

    def run_command(tables, settings, name="plan", phone=False):
        Path("list.json").write_text(json.dumps(tables))
        text = run(f"{name} list.json {settings} --html page.html --json figures.json").out
        device = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True} if phone else {}
        contexts.append(browser.new_context(offline=True, **device))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("console", lambda message: message.type == "error" and page_errors.append(message.text))
        page.on("request", lambda sent: sent.url.startswith("file:") or page_errors.append(sent.url))
        page.goto(Path("page.html").resolve().as_uri())
        return page, json.loads(Path("figures.json").read_text()), text

    yield run_command
    for context in contexts:
        context.close()
    assert not page_errors
