import json
import os
import re
import subprocess
import sys

import pytest

from shardwright.planner.common.errors import InvalidInputError
from shardwright.planner.files.plan_file import read_plan
from shardwright.planner.files.storage import write_files
from tests.planner.files.plan_files_helpers import FIRST_VERSION


def test_the_first_version_still_opens():
    stored = read_plan(FIRST_VERSION)
    placements = {table.name: placed for table, placed in zip(stored.problem.tables, stored.placements)}
    assert (placements["wide"].kernel.name, placements["wide"].load_factor) == ("fused_uvm_caching", 0.1)
    assert placements["small"].ranks == (1,)
    assert stored.evaluate().step_ms > 0


def test_numbers_and_kernels_may_be_respelled(tmp_path):
    text = FIRST_VERSION.read_text().replace('"ranks": [1]', '"ranks": [1.0]').replace('"fused"', '"FUSED"')
    (tmp_path / "respelled.json").write_text(text)
    assert read_plan(tmp_path / "respelled.json").placements == read_plan(FIRST_VERSION).placements


def test_a_file_cut_anywhere_is_refused_as_truncated(tmp_path):
    text = FIRST_VERSION.read_text().rstrip()
    for length in range(1, len(text), 7):
        (tmp_path / "cut.json").write_text(text[:length])
        with pytest.raises(InvalidInputError, match=r"cut\.json: it is truncated"):
            read_plan(tmp_path / "cut.json")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"version": 1', '"version": 4, "novelty": 1', "version 4.*Upgrade"),
        ("shardwright-plan", "shardwright-tables", "other kind of file"),
        ('"ranks": [1]', '"ranks": [4]', "ranks 4 do not match"),
        ('"ranks": [1]', '"ranks": ["0-99999999999"]', r"ranks: .*65,536"),
        ('"shard_rows": [100]', '"shard_rows": [99]', "'small': its shards cover 99"),
        ('"name": "small", "rows"', '"name": "tiny", "rows"', "small"),
        ('"world_size": 4', '"world_size": 8', "each of its 8 ranks"),
        ('"memory_bandwidth": 1555.0', '"memory_bandwidth": 0', "memory_bandwidth must be above 0"),
    ],
)
def test_a_wrong_file_is_refused_with_the_reason(tmp_path, old, new, expected):
    (tmp_path / "wrong.json").write_text(FIRST_VERSION.read_text().replace(old, new))
    with pytest.raises(InvalidInputError, match=expected):
        read_plan(tmp_path / "wrong.json")


@pytest.mark.parametrize("value", ["0", "-1", "null", "[]", "1e300"])
def test_any_number_may_be_damaged_without_a_crash(tmp_path, value):
    text, refused = FIRST_VERSION.read_text(), 0
    for number in re.finditer(r"(?<=[ \[])[0-9.]+(?=[,\]}\n])", text):
        (tmp_path / "damaged.json").write_text(text[: number.start()] + value + text[number.end() :])
        try:
            read_plan(tmp_path / "damaged.json").evaluate()
        except InvalidInputError:
            refused += 1
    assert refused > 20


def test_no_file_is_replaced_unless_all_can_be(tmp_path):
    (tmp_path / "plan.json").write_text("old")
    with pytest.raises(InvalidInputError, match="cannot be written"):
        write_files({tmp_path / "plan.json": "new", tmp_path / "missing/page.html": "new"})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"plan.json": "old"}


def test_replacing_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    write_files({tmp_path / "link.json": json.dumps("new")})
    assert (tmp_path / "real.json").read_text() == '"new"'
    assert os.stat(tmp_path / "real.json").st_mode & 0o777 == 0o600


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    target = tmp_path / "plan[1].json"
    killed = "import os, sys; from shardwright.planner.files.storage import *; os.fsync = os._exit; write_files"
    for _ in range(2):
        subprocess.run([sys.executable, "-c", f"{killed}({{sys.argv[1]: 'lost'}})", target])
    abandoned, recent = tmp_path.iterdir()
    users = tmp_path / ".plan[1].json.mine.tmp"
    users.touch()
    for path in (abandoned, users):
        os.utime(path, (0, 0))
    write_files({target: "new"})
    assert set(tmp_path.iterdir()) == {target, recent, users}
