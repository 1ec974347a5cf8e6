import os
import subprocess
import sys

# Root may write anywhere, so the package's directory is mocked as read-only.
PROGRAM = """
import os, numpy, numba
access = os.access
os.access = lambda path, mode: mode != os.W_OK and access(path, mode)
from shardwright.planner.traffic import hashing
hashing.hash_ids(numpy.arange(3))
print(sum(hashing._finalize.stats.cache_hits.values()))
"""


def test_a_read_only_install_keeps_compiled_loops_in_numbas_cache_directory(tmp_path):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True) for _ in range(2)]
    assert hits == ["0\n", "1\n"]
