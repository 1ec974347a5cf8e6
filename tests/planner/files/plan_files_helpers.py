"""What test_plan_files.py shares with other test files."""

from pathlib import Path

# Written by the first release, which every later one must read. Never regenerate it.
FIRST_VERSION = Path(__file__).with_name("plan_version_1.json")
