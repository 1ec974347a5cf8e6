"""Made-up rows in the layouts of public data sets."""

import gzip

import numpy as np
import pytest

from shardwright.planner.files.profiles import load_profile, save_profile
from shardwright.planner.traffic import array_logs
from shardwright.planner.traffic.columns import parse_column_names
from shardwright.planner.traffic.errors import TrafficError
from shardwright.planner.traffic.logs import LogReader
from shardwright.planner.traffic.profile import TrafficProfile
from shardwright.planner.traffic.tables import ProfiledTable
from tests.planner.traffic.logs_helpers import TABLES, read_log, write_log

CRITEO = [ProfiledTable(f"t{index}", 1000 + index, (f"cat_{index}",)) for index in range(26)]
NAMES = ("user", "item_ids")


def read_criteo_rows(log):
    runs = [features for features, _ in log.read(CRITEO)]
    return [np.concatenate([table.map_ids(run[table.features[0]])[0] for run in runs]) for table in CRITEO]


@pytest.mark.parametrize(
    "text, options",
    [
        ("user item_ids\n1 7\n2 9\n", {}),
        ('\ufeff  "user"   "item_ids"\r\n 1   7 \r\n  \r\n2\t9', {}),
        ("user and item_ids\nuser,item_ids\n1,7\n2,9\n", {}),
        ("user::title::item_ids\n1::Up: a film, too::7\n\n2::::9\n", {}),
        ("user:token\titem_ids:token\trating:float\n1\t7\t3.5\n2\t9\t4\n", {}),
        ("user#item_ids\n1#7\n2#9\n", {"delimiter": "#"}),
        ("user→item_ids\n1→7\n2→9\n", {"delimiter": "→"}),
        ("\ufeff1\t7\n2\t9\n", {"columns": NAMES}),
        ("\ufeff1 7\n2 9\n", {"columns": NAMES}),
        ("\n1::7::5::978300760\n2::9::3::978302109\n", {"columns": (*NAMES, "", "")}),
        ("a,b,c|1|7\nd|2|9\n", {"columns": ("tags", *NAMES), "delimiter": "|"}),
    ],
)
def test_delimiters_and_headers(tmp_path, text, options):
    assert read_log(write_log(tmp_path, text, "ratings.dat"), **options) == ([[1], [2]], [[7], [9]])


def test_recboles_types_say_which_cells_are_lists(tmp_path):
    text = "user:token\titem_ids:token_seq\nNew York, NY\tred wine\nNew York, NY\twine\n"
    write_log(tmp_path, text, "shop.inter")
    write_log(tmp_path, "item_ids:token\nred\n", "shop.item")
    users, items = read_log(tmp_path)
    assert users[0] == users[1] and len(users[0]) == 1
    assert items[0][0] != items[0][1] == items[1][0]


def test_raw_criteo_days_and_a_replay_that_reads_them_alike(tmp_path):
    days = tmp_path / "days"
    days.mkdir()
    for day, ids in {2: ["12345678", "12345e78", "12345678"], 10: ["68fd1e64", ""]}.items():
        lines = ["\t".join(["0", "", *["-1"] * 12, *[cell] * 26]) + "\n" for cell in ids]
        (days / f"day_{day}.gz").write_bytes(gzip.compress("".join(lines).encode()))
    log = LogReader([days], columns=parse_column_names("label,int_0..12,cat_0..25"))
    save_profile(log.profile(CRITEO), tmp_path / "traffic.json")
    profile = load_profile(TrafficProfile, tmp_path / "traffic.json")
    table = profile.tables["t25"]
    assert (table.samples, table.ids_seen) == (5, 3)
    assert table.features["cat_25"].model_dump() == {"ids": 4, "empty": 1, "missing": 1, "out_of_range": 0}
    np.testing.assert_equal(read_criteo_rows(LogReader.from_profile(profile, [days])), read_criteo_rows(log))
    with pytest.raises(TrafficError, match="does not exist"):
        LogReader.from_profile(profile, [tmp_path / "day_3"])


@pytest.mark.parametrize("order", "CF")
def test_npy_gives_the_rows_that_torchrecs_loader_looks_up(tmp_path, monkeypatch, order):
    monkeypatch.setattr(array_logs, "CHUNK_IDS", 26 * 7)
    ids = np.random.default_rng(0).integers(-(2**31), 2**32, (30, 26))
    np.save(tmp_path / "day_0_sparse.npy", np.asarray(ids, order=order))
    np.save(tmp_path / "day_0_dense.npy", np.ones((30, 13), np.float32))
    np.save(tmp_path / "day_0_labels.npy", np.ones((30, 1), np.int32))
    np.testing.assert_equal(np.array(read_criteo_rows(LogReader([tmp_path]))).T, ids % [table.rows for table in CRITEO])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_multi_hot_npz(tmp_path, monkeypatch, save):
    monkeypatch.setattr(array_logs, "CHUNK_IDS", 500)
    bags = [np.random.default_rng(index).integers(1000, size=(30, 1 + index % 5), dtype="i4") for index in range(26)]
    save(tmp_path / "day_0_sparse_multi_hot.npz", **{str(index): ids for index, ids in enumerate(bags)})
    np.testing.assert_equal(read_criteo_rows(LogReader([tmp_path])), [ids.ravel() for ids in bags])
    assert LogReader([tmp_path]).profile(CRITEO).tables["t14"].pooling_factors == {"cat_14": 5}


def test_arrays_take_other_names(tmp_path):
    np.save(tmp_path / "log.npy", np.array([[7, 0, 1], [9, 0, 2]], ">u2"))
    assert read_log(tmp_path / "log.npy", columns=("item_ids", "", "user")) == ([[1], [2]], [[7], [9]])
    np.savez(tmp_path / "log.npz", user=[1, 2], item_ids=[[7, 8], [9, 9]], price=[0.5, 1])
    assert read_log(tmp_path / "log.npz") == ([[1], [2]], [[7, 8], [9, 9]])


@pytest.mark.parametrize(
    "text, options, cause",
    [
        ("1\t7\n", {}, "It has: '1', '7'.*no header, name its columns with --columns"),
        ("user#item_ids\n1#7\n", {}, "pass --delimiter"),
        ("1\t7\t3\n", {"columns": NAMES}, r"--columns has 2 names.*has 3 cells when split at '\\t'"),
        ("1\t7\n", {"columns": ("user",)}, "has 2 cells"),
        ("1,2|7\n", {"columns": NAMES}, r"any of ',', '\|'. Pass --delimiter"),
        ("user,item_ids\na,b\n", {"columns": NAMES}, "is a header. Leave out --columns"),
        ("user item_ids\n1 7\n2\n", {}, "Expected 2 columns, got 1: 2"),
        ("user\n1\n", {"delimiter": ""}, "cannot be a delimiter"),
    ],
)
def test_a_refusal_names_the_option_that_resolves_it(tmp_path, text, options, cause):
    with pytest.raises(TrafficError, match=cause):
        read_log(write_log(tmp_path, text), **options)


@pytest.mark.parametrize(
    "name, content, options, cause",
    [
        ("log.npy", np.ones((9, 2), int), {}, "name them with --columns"),
        ("log.npy", np.ones((9, 3), int), {"columns": NAMES}, "2 names, but .* has 3 columns"),
        ("log.npy", np.ones((9, 2)), {}, "float64, not integer ids"),
        ("log.npy", np.ones((9, 2, 2), int), {}, r"shape \(9, 2, 2\)"),
        ("log.npy", np.array([{}]), {}, "could not be read"),
        ("log.npz", {"user": [1, 2], "item_ids": [1]}, {}, "have 1 and 2 rows"),
        ("log.npz", {"user": np.array([{}])}, {}, "object, not integer ids"),
        ("log.npz", {"user": np.ones((3, 2), int, "F")}, {}, "column by column"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, name, content, options, cause):
    np.savez(tmp_path / name, **content) if name.endswith("npz") else np.save(tmp_path / name, content)
    with pytest.raises(TrafficError, match=cause):
        LogReader([tmp_path / name], **options).profile(TABLES)


@pytest.mark.parametrize("name, save", [("log.npy", np.save), ("log.npz", np.savez)])
@pytest.mark.parametrize("byte_count", [0, 40, 300])
def test_arrays_that_are_truncated_are_refused(tmp_path, name, save, byte_count):
    save(tmp_path / name, np.arange(100))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:byte_count])
    with pytest.raises(TrafficError, match="could not be read"):
        read_log(tmp_path / name, columns=("user",))


def test_a_directory_with_a_day_in_two_forms_is_refused(tmp_path):
    write_log(tmp_path, "1\t7\n", "day_0")
    np.save(tmp_path / "day_0_sparse.npy", np.ones((1, 26), int))
    with pytest.raises(TrafficError, match="may hold the same samples"):
        read_log(tmp_path)


def test_numbered_columns():
    assert parse_column_names("label, ,C1..3,f08..10") == ("label", "", "C1", "C2", "C3", "f08", "f09", "f10")
    with pytest.raises(TrafficError, match="count upwards"):
        parse_column_names("C3..1")
