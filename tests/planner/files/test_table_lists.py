import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.planner.common.errors import InvalidInputError
from shardwright.planner.files import storage
from shardwright.planner.files.schema import FusedParams
from shardwright.planner.files.table_list import read_table_list
from shardwright.planner.inputs.problem import MAX_TABLES

HEADER = "name,rows,dim,pooling\n"
CLEAN = HEADER + "café,40000000,128,2.5\nno,1500,16,1\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lists")

    def read_tables(text, suffix="csv"):
        path = directory / f"list.{suffix}"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table_list(path).build_tables(FusedParams())

    return read_tables


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        (CLEAN, "csv"),
        (CLEAN + "Total,40001500,144,3.5\n", "csv"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "CSV"),
        (CLEAN.replace("\n", "\r"), "csv"),
        ("sep=;\nname;rows;dim;pooling\ncafé;4E+07;128;2,5\nno;1.500;16,0;1\n", "csv"),
        (
            "Tables, Q3,,\n,,,\n Table Name , ROWS,Dim, Pooling factor\n\n"
            'café, "40,000,000",128,2.50\n,,,\nno,"1,500",16,1\n',
            "csv",
        ),
        ("dim\tname\tpooling\trows\towner\n128\tcafé\t2,5\t40\u00a0000\u00a0000\tana\n16\tno\t1\t1 500\n", "tsv"),
        (",name,rows,dim,pooling,\n0,café,4.00E+07,128,2.5,\n1,no,1500.0,16,,\n", "csv"),
        ("- {name: café, rows: 4E+07, dim: 128, pooling: 2.5}\n- {name: no, rows: 1_500, dim: 016, zch: ~}\n", "yaml"),
        (
            "tables:\n- &a {name: café, rows: 4e7, dim: 128, pooling: 2.5}\n"
            "- {<<: *a, name: no, rows: 1500, dim: 16, pooling: [1]}",
            "yml",
        ),
        (
            '\ufeff[{"name": "café", "rows": 4E+07, "dim": 128, "pooling": [2.5]}, '
            '{"name": "no", "rows": "1500", "dim": 16}]',
            "json",
        ),
    ],
)
def test_lists_as_people_save_them(read, text, suffix):
    actual = [(table.name, table.rows, table.dim, table.features[0].pooling) for table in read(text, suffix)]
    assert actual == [("café", 40_000_000, 128, 2.5), ("no", 1500, 16, 1)]


def test_a_spreadsheet_says_what_json_says(read, tmp_path):
    sheet = (
        "name,rows,dim,pooling,dtype,sequence,zch,eviction_interval,sharding_types,load_factor,pin,optimizer,apart\n"
        "a,100,8,1|30,FP16,TRUE,lru,5,row_wise|Table-Wise,10%,0|1,Adagrad,x\n"
        'b,200,8,"[2, 3]",,no,,,,,,,x\n'
    )
    first = {"name": "a", "rows": 100, "dim": 8, "pooling": [1, 30], "dtype": "fp16", "sequence": True, "pin": [0, 1]}
    first |= {"zch": {"policy": "lru", "eviction_interval": 5}, "sharding_types": ["row_wise", "table_wise"]}
    first |= {"load_factor": 0.1, "fused_params": {"optimizer": "exact_adagrad"}}
    assert read(sheet) == read(json.dumps([first, {"name": "b", "rows": 200, "dim": 8, "pooling": [2, 3]}]), "json")
    (tmp_path / "rules.csv").write_text(sheet)
    assert read_table_list(tmp_path / "rules.csv").content.apart == (("a", "b"),)


@pytest.mark.parametrize(
    ("text", "suffix", "expected"),
    [
        ("name;rows;dim;pooling\na;100;8;1,234\n", "csv", "row 2, pooling: '1,234' could be 1.234 or 1234"),
        (HEADER + "\na,ten,8,1\n", "csv", r"row 3 \('a'\), rows: .*'ten'"),
        (HEADER + "a,10.5,8,1\n", "csv", r"rows: .*'10.5'"),
        (HEADER + "a,10,8,nan\n", "csv", "pooling.*finite"),
        (HEADER + "a,1,000,8,1\n", "csv", "row 2 has the value '1' under no heading"),
        (HEADER + "a,10,8,1\nb,10,8,1\na,20,8,1\n", "csv", "'a' is a duplicate: row 2 and row 4"),
        (HEADER + 'a,10,8,"1\nb,10,8,1\n', "csv", "row 2"),
        ("name,rows,dim,poolng\na,10,8,3\n", "csv", "'poolng' is unknown. Did you mean 'pooling'"),
        ("name,rows (millions),dim\na,10,8\n", "csv", "has a unit"),
        ("name,height,dim\na,10,8\n", "csv", "lacks rows"),
        (HEADER, "csv", "no table"),
        (CLEAN.encode("cp1252"), "csv", "line 2 is not UTF-8"),
        ('[{"name": "a", "rows": 10, "dim": 8, "poolin": 2}]', "json", r"tables\[0\] \('a'\).*Did you mean 'pooling'"),
        ('[{"name": "a", "rows": true, "dim": 8}]', "json", "rows: .*True"),
        ('[{"name": "a", "rows": 10, "rows": 20, "dim": 8}]', "json", "'rows' is given twice"),
        ('[{"name": "a", "rows": 10, "dim": 8, "zch": "lur"}]', "json", "'a'.*Did you mean 'lru'"),
        (
            '[{"name": "a", "rows": 10, "dim": 8, "pooling": [1, 2], "batch_sizes": [4]}]',
            "json",
            "one value per feature",
        ),
        ('[{"name": "a\\ud800", "rows": 10, "dim": 8}]', "json", "name"),
        ('name,rows,dim,note\na,10,8,"big\nb,10,8,small\n', "csv", "row 2 opens a quote"),
        ('{"dataset_id": "a", "features": []}', "json", "not a table list.*dataset_id, features.*name, rows and dim"),
        ('[{"name": "a", "vocab_size": 9}]', "json", "not a table list.*vocab_size.*name, rows and dim"),
        ("tables: {a: {rows: 10, dim: 8}}", "yaml", 'not a table list: it has no list under "tables"'),
        ("some notes", "yaml", "not a table list"),
        ('{"version": 99, "tables": []}', "json", "version 99"),
        ("- {name: a, rows: 10, dim: 8, dim: 4}", "yaml", "'dim' is given twice"),
        ("- !!python/object/apply:builtins.len [[]]", "yaml", "line 1 is not YAML"),
        pytest.param("[" * 100_000, "yaml", "YAML", id="deep-yaml"),
        pytest.param("[" * 100_000, "json", "cannot be read", id="deep-json"),
        pytest.param("- {name: a, rows: 1, dim: 4}\n" * (MAX_TABLES + 1), "yaml", "limit of 200,000", id="long"),
        ("", "xlsx", "as CSV"),
    ],
)
def test_a_fault_is_named_with_its_file(read, text, suffix, expected):
    with pytest.raises(InvalidInputError, match=rf"(?s)list\.{suffix}: .*{expected}"):
        read(text, suffix)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(storage.MAX_FILE_BYTES + 1)
    with pytest.raises(InvalidInputError, match="limit of 256"):
        read_table_list(tmp_path / "huge.csv")


SAMPLES = {
    "csv": "name,rows,dim,pooling,zch,eviction_interval,pin,together\na,4E+07,8,1|2.5,lru,3,0|1,x\n",
    "json": '{"tables": [{"name": "a", "rows": 10, "dim": 8, "zch": {"policy": "lru"}, "pooling": [1]}], "apart": []}',
    "yaml": "tables:\n- &a {name: a, rows: 4e7, dim: 8, fused_params: {optimizer: adam}}\n- {<<: *a, name: b}\n",
}


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.sampled_from(sorted(SAMPLES)),
    st.integers(0, 110),
    st.integers(0, 9),
    st.text("0e9.,;|-%\"'[]{}:*&!\n\0 ", max_size=4),
)
def test_a_damaged_list_gives_tables_or_bad_input(read, suffix, start, length, noise):
    text = SAMPLES[suffix]
    try:
        assert read(text[:start] + noise + text[start + length :], suffix)
    except InvalidInputError as error:
        assert f"list.{suffix}: " in str(error)


@pytest.mark.parametrize("zch", ["DistanceLFU", "{policy: DistanceLFU}", "{policy: Distance LFU}"])
def test_a_policy_may_be_spelled_as_in_torchrec(tmp_path, zch):
    (tmp_path / "list.yaml").write_text(f"- {{name: a, rows: 10, dim: 4, zch: {zch}}}")
    assert read_table_list(tmp_path / "list.yaml").content.tables[0].zch.policy == "distance_lfu"
