import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "dlrm_zch.py"


def test_the_demo_reports_cached_tables_and_lowers_the_loss():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", DEMO, "--steps=25"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout
    assert printed.count("Shardwright plan") == 2
    assert "UVM-cached tables" in printed
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+) in", printed).groups())
    assert last < 0.9 * first
