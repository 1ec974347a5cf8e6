import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.planner.traffic import logs, text_blocks
from shardwright.planner.traffic.errors import TrafficError
from shardwright.planner.traffic.logs import LogReader
from shardwright.planner.traffic.summary import summarize_profile
from shardwright.planner.traffic.tables import ProfiledTable
from tests.planner.traffic.logs_helpers import TABLES, read_log, write_log

USERS = [[1], [], [1200]]
ITEMS = [[7, 8, 1000], [9], []]
CLEAN = "label,user,item_ids\n0,1,7|8|1000\n1,,9\n0,1200,\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("|", " "),
        'Clicks, May\n\nLabel; User ;Item IDs\n0;1;"7,8,1000"\n;;\n\n1;NA;9\n0;1200;[]',
        ',user,item_ids\n0,1.0,"[7, 8, 1000]"\n1,,[9]\n2,1200.0,[]\n',
        "user,item_ids\n+1,[   7    8\n 1000]\n".replace("[", '"[').replace("]", ']"') + "null,[9]\n1200,\n",
        "user,item_ids\n1,7;8;1000;\n,9;\n1200,\n",
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    assert read_log(write_log(tmp_path, text)) == (USERS, ITEMS)


@pytest.mark.parametrize(
    "users, items",
    [
        (pa.array([1, None, 1200], pa.int32()), pa.array([[7, 8, None, 1000], [9], None])),
        (pa.array([1.0, float("nan"), 1200.0]), pa.array(ITEMS, pa.large_list(pa.uint64()))),
        (pa.array(["1", None, "1200"]).dictionary_encode(), pa.array([["7", "8", "1000"], ["9"], []])),
    ],
)
def test_parquet_types(tmp_path, users, items):
    parquet.write_table(pa.table({"user": users, "item_ids": items}), tmp_path / "log.parquet", row_group_size=2)
    assert read_log(tmp_path / "log.parquet") == (USERS, ITEMS)


def test_text_ids_get_the_same_keys_from_either_format(tmp_path):
    table = pa.table({"user": ["zoë", "12", "zoë"], "item_ids": [["a b", "c"], ["c"], []]})
    parquet.write_table(table, tmp_path / "log.parquet")
    users, items = read_log(write_log(tmp_path, "user,item_ids\nzoë,\"['a b', 'c']\"\n12,['c']\nzoë,[]\n"))
    assert (users, items) == read_log(tmp_path / "log.parquet")
    assert users[0] == users[2] != users[1] and items[0][0] != items[0][1] == items[1][0]


def test_a_directory_is_read_in_natural_order(tmp_path):
    write_log(tmp_path, "user\n2\n", "day_2.csv")
    (tmp_path / "day_10.csv.gz").write_bytes(gzip.compress(b"user\n10\n"))
    write_log(tmp_path, "", "_SUCCESS")
    assert read_log(tmp_path)[0] == [[2], [10]]


def test_chunks_do_not_change_the_profile_or_the_row_numbers(tmp_path, monkeypatch):
    ids = np.random.default_rng(0).integers(5000, size=20_000)
    path = write_log(tmp_path, "user\n" + "\n".join(map(str, ids)))
    unchunked = LogReader([path]).profile(TABLES).tables["users"]
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 2**15)
    chunked = LogReader([path]).profile(TABLES).tables["users"]
    assert chunked.miss_per_lookup == unchunked.miss_per_lookup
    assert chunked.distinct_per_batch == pytest.approx(len(set(ids[:4096])), rel=0.02)
    write_log(tmp_path, path.read_text() + "\nguest")
    with pytest.raises(TrafficError, match="column 'user', data row 20001: 'guest' is text"):
        read_log(path)
    assert len(read_log(path, hash_ids=True)[0]) == 20_001


def test_missing_values_are_counted_and_names_stay_text(tmp_path):
    tables = [ProfiledTable("[red]users\x1b", 1000, ("user",)), TABLES[1]]
    profile = LogReader([write_log(tmp_path, CLEAN)]).profile(tables)
    user = profile.tables[tables[0].name].features["user"]
    assert (user.ids, user.empty, user.missing, user.out_of_range) == (2, 1, 1, 1)
    text = summarize_profile(profile)
    assert "[red]users" in text and "\x1b" not in text and "count as row 0" in text
    assert "row 0" not in summarize_profile(LogReader([tmp_path / "log.csv"], hash_ids=True).profile(tables))


@pytest.mark.parametrize(
    "text, cause",
    [
        ("uid,sku\n1,2\n", "It has: 'uid', 'sku'. The features are: 'user', 'item_ids'"),
        ("user\n1\n2.5\n", "column 'user', data row 2: '2.5' is not an integer"),
        ("user\n(id)\n1\n2\n3\n", "data row 1: 'id' is text in a column of numbers"),
        ("user\n1.23457E+18\n", "decimal digits"),
        ("user\n99999999999999999999999\n", "64 bits"),
        ('user\n7\n"1,200"\n', "data row 2: '1,200' could be one number or a list"),
        ("user\nNew York\n", "could be one id or a list"),
        ("user,user\n1,2\n", "more than one column"),
        ("user,item_ids\n1,2\n1,2,3\n", "line 3: Expected 2 columns, got 3"),
        ('user,note\r\n1,"a\r\nb"\r\n\r\n2\r\n', "line 5: Expected 2 columns, got 1"),
        ('user,title\n1,a\n2,"Weird\n3,b\n\n4,vinyl 12"\n5,c\n', "line 3 opens a quote"),
        ('user\n"ann\nbob\neve"\n', "line 2 opens a quote"),
        ("user\nN1^N2\nN3\n", "column 'user', data row 1: .*--separator '\\^'"),
        ("user\n1/2/3\n4/5\n6\n", "column 'user', data row 1: .*--separator '/'"),
        ("user\n6\n1##2\n4##5\n", "column 'user', data row 2: .*--separator '##'"),
        ("user\n17:1\n120:345\n", "column 'user', data row 2: '120:345' could be index:value"),
        ("", "is empty"),
        ("user\n", "no samples|could not be read"),
    ],
)
def test_bad_csv_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(TrafficError, match=cause):
        LogReader([write_log(tmp_path, text)]).profile(TABLES)


def test_a_separator_resolves_ambiguous_cells(tmp_path):
    assert read_log(write_log(tmp_path, 'user\n"1,200"\n'), separator=",")[0] == [[1, 200]]
    assert len(read_log(write_log(tmp_path, "user\nNew York\n"), separator="|")[0][0]) == 1


def test_bad_parquet_is_refused(tmp_path):
    with pytest.raises(TrafficError, match="could not be read"):
        read_log(write_log(tmp_path, CLEAN, "log.parquet"))
    parquet.write_table(pa.table({"user": [1.0, 2.0**60]}), tmp_path / "log.parquet")
    with pytest.raises(TrafficError, match=r"data row 2.*lost digits"):
        read_log(tmp_path / "log.parquet")


def test_a_wide_log_read_in_passes_gives_the_same_profile(tmp_path, monkeypatch):
    parquet.write_table(pa.table({"user": USERS, "item_ids": ITEMS}), tmp_path / "log.parquet")
    tables = [ProfiledTable("other", 10, ("other",)), *TABLES]
    log = LogReader([tmp_path / "log.parquet"])
    at_once = log.profile(tables)
    monkeypatch.setattr(logs, "TABLES_PER_PASS", 1)
    assert log.profile(tables) == at_once and at_once.absent == ("other",)


@pytest.mark.parametrize("block_bytes", [7, 2**22])
@pytest.mark.parametrize("titles", [{10: '"Weird Al'}, {10: '"Weird Al', 20: 'a "b" c', 30: '"d"', 99: '"'}])
def test_a_stray_quote_drops_no_row(tmp_path, monkeypatch, block_bytes, titles):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", block_bytes)
    text = "user\ttitle\n" + "".join(f"{index}\t{titles.get(index, 'title')}\n" for index in range(100))
    assert read_log(write_log(tmp_path, text))[0] == [[index] for index in range(100)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["a", '"', ", ", "\n", "\r\n", " "]), max_size=6), min_size=1, max_size=6),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 40),
)
def test_valid_csv_is_read_at_any_block_size(tmp_path_factory, notes, line_terminator, block_bytes):
    text = io.StringIO()
    rows = [("".join(note), index, "".join(note)) for index, note in enumerate(notes)]
    csv.writer(text, lineterminator=line_terminator).writerows([("a", "user", "b"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_blocks, "BLOCK_BYTES", block_bytes)
        users, _ = read_log(write_log(tmp_path_factory.getbasetemp(), text.getvalue()))
    assert users == [[index] for index in range(len(notes))]


def test_arrow_receives_no_python_callback_and_whitespace_lines_are_skipped(tmp_path, monkeypatch):
    """Arrow's I/O thread aborts the process if it releases a Python object during interpreter shutdown."""
    read_csv = arrow_csv.read_csv
    calls = []

    def record_call(source, read_options, parse_options, convert_options):
        calls.append((type(source), parse_options.invalid_row_handler))
        return read_csv(source, read_options, parse_options, convert_options)

    monkeypatch.setattr(arrow_csv, "read_csv", record_call)
    assert read_log(write_log(tmp_path, CLEAN.replace("\n1,", "\n \t\n1,"))) == (USERS, ITEMS)
    assert set(calls) == {(pa.BufferReader, None)}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("|", "^"),
        CLEAN.replace("|", "\x02"),
        "user,item_ids\n1:1,7:1 8:1 1000:1\n,9:1\n1200:1,\n",
        "user,item_ids\n0:1:1,7:0.5|8:2|1000:1e-3\n,9:1.0\n0:1200:1,\n",
    ],
)
def test_list_separators_and_index_value_pairs(tmp_path, text):
    assert read_log(write_log(tmp_path, text)) == (USERS, ITEMS)


@pytest.mark.parametrize("first, second", [("12:30", "12:45"), ("2024-01-02", "2024-01-03"), ("1.2", "1.2.3")])
def test_times_dates_and_versions_are_single_text_ids(tmp_path, first, second):
    users, _ = read_log(write_log(tmp_path, f"user\n{first}\n{second}\n{first}\n"))
    assert users[0] == users[2] != users[1] and len(users[1]) == 1


@pytest.mark.parametrize(
    "name", ["log.csv.bak", "log.bak.csv", "log.csv~", "~$log.csv", "a.csv.tmp", ".ipynb/a.csv", "_temporary/0/a.csv"]
)
def test_a_directory_skips_hidden_temporary_and_backup_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    write_log(tmp_path, CLEAN, name)
    write_log(tmp_path, CLEAN)
    assert read_log(tmp_path) == read_log(tmp_path / name) == (USERS, ITEMS)


@pytest.mark.parametrize("name", ["log (1).csv", "log - Copy.csv", "log.csv.gz", "log.parquet", "log.csv.mine"])
def test_a_possible_copy_in_a_directory_is_named(tmp_path, name):
    write_log(tmp_path, CLEAN, name)
    write_log(tmp_path, CLEAN)
    with pytest.raises(TrafficError, match="Name the files to read") as error:
        read_log(tmp_path)
    assert name in str(error.value)


def test_symbolic_links_are_followed_but_never_read_twice(tmp_path):
    for name in "logs", "archive":
        (tmp_path / name).mkdir()
        write_log(tmp_path / name, CLEAN)
    (tmp_path / "logs/older").symlink_to(tmp_path / "archive")
    (tmp_path / "logs/loop").symlink_to(tmp_path / "logs")
    assert read_log(tmp_path / "logs")[0] == USERS * 2
    (tmp_path / "logs/latest.csv").symlink_to("log.csv")
    with pytest.raises(TrafficError, match="may hold the same samples"):
        read_log(tmp_path / "logs")
