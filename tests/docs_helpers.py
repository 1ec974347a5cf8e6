"""What test_docs.py shares with other test files."""

import re
from pathlib import Path

from tests.planner.cli.conftest import run  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def snippets(page, language="python"):
    """Each is padded with blank lines, so that a traceback gives its line on the page."""
    text = PAGES[page].read_text()
    blocks = re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks if block[1] == language]
