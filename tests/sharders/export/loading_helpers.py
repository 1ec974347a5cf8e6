"""What test_loading.py shares with other test files."""

from pathlib import Path

RELEASED = Path(__file__).with_name("released")
