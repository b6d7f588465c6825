import datetime
import decimal
import json
import pickle
import types
import uuid
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

import gbpipes as gb
from gbpipes.datasets.relational import column

pytestmark = pytest.mark.filterwarnings("error::gbpipes.GBWarning")

DAY = 86_400
SCHEMA = {"keys": {"person": "id"}, "links": {"visit.who": "person"}, "times": {"visit": "at"}}


def clinic():
    people = {
        "id": [30, 10, 20, 40],
        "name": ["Cy, Jr.", "Zoë", "Bob", None],
        "town": ["Oslo", "Bern", "Oslo", "Oslo"],
        "height": [1.5, None, 1.75, 2.0],
        "member": [True, False, True, True],
        "born": [datetime.date(1970, 1, day) for day in (1, 2, 3, 4)],
        "likes": ["tea|jam", "", "jam", "tea | ale"],
    }
    visits = {
        "who": [10, 30, None, 10, 10],
        "at": [datetime.datetime(1970, 1, day) for day in (5, 2, 3, 2, 4)],
        "cost": [5, 4, 3, 2, -1],
    }
    return {"person": pa.table(people), "visit": pa.table(visits)}


def in_form(form, name, table, folder):
    if form in ("csv", "parquet"):
        path = folder / f"{name}.{form}"
        (pyarrow.csv.write_csv if form == "csv" else pyarrow.parquet.write_table)(table, path)
        return path
    if form == "pandas":
        pytest.importorskip("pandas")
        return table.to_pandas()
    if form == "polars":
        return pytest.importorskip("polars").from_arrow(table)
    return table.to_pydict() if form == "dict" else table


def edges_of(dataset, edge_type):
    """The (source, destination) pairs in the order in which they are stored."""
    graph, (source, _, destination) = dataset.graph, edge_type.split(":")
    first = {name: int(graph.node_type_offset[i]) for name, i in graph.node_type_to_id.items()}
    columns = torch.repeat_interleave(graph.csc_indptr.diff().long())
    own = graph.type_per_edge == graph.edge_type_to_id[edge_type]
    return list(zip((graph.indices[own] - first[source]).tolist(), (columns[own] - first[destination]).tolist()))


def times_of(dataset, table):
    i, offsets = dataset.graph.node_type_to_id[table], dataset.graph.node_type_offset
    return dataset.graph.node_attributes["timestamp"][offsets[i] : offsets[i + 1]].tolist()


def read(dataset, table, name):
    return dataset.feature.read("node", table, name)


def one_column(values, **options):
    return gb.from_tables({"t": {"x": values}}, **options)


def csv_column(tmp_path, cells, **options):
    (tmp_path / "t.csv").write_text("n;x\n" + "".join(f"{i};{cell}\n" for i, cell in enumerate(cells)))
    return gb.from_tables({"t": tmp_path / "t.csv"}, **options)


def check_clinic(dataset):
    assert dataset.graph.num_nodes == {"person": 4, "visit": 5}
    assert edges_of(dataset, "visit:who:person") == [(1, 0), (3, 1), (4, 1), (0, 1)]
    assert edges_of(dataset, "person:rev_who:visit") == [(1, 0), (0, 1), (1, 3), (1, 4)]
    assert times_of(dataset, "visit") == [4 * DAY, DAY, 2 * DAY, DAY, 3 * DAY]
    assert dataset.graph.time_unit("node", "timestamp") == "s"
    assert dataset.graph.attribute_types("node", "timestamp") == ["visit"]
    assert dataset.node_names["person"].ids([10, 40]).tolist() == [1, 3] and dataset.node_names["visit"] is None
    assert {key[2] for key in dataset.feature.keys()} == {"town", "height", "member", "born", "likes", "cost"}  # noqa: SIM118
    assert dataset.text["person"]["name"][[1, 0, 3]] == ["Zoë", "Cy, Jr.", ""]
    assert read(dataset, "person", "town").tolist() == [1, 0, 1, 1]
    assert dataset.categories["person"] == {"town": ["Bern", "Oslo"], "likes": ["ale", "jam", "tea"]}
    np.testing.assert_array_equal(read(dataset, "person", "height"), [1.5, np.nan, 1.75, 2.0])
    assert read(dataset, "person", "member").tolist() == [True, False, True, True]
    assert read(dataset, "person", "member").dtype == torch.bool
    assert read(dataset, "person", "born").tolist() == [0, DAY, 2 * DAY, 3 * DAY]
    assert isinstance(dataset.feature["node", "person", "likes"], gb.SparseFeature)
    assert read(dataset, "person", "likes").tolist() == [[0, 1, 1], [0, 0, 0], [0, 1, 0], [1, 0, 1]]
    assert read(dataset, "visit", "cost").tolist() == [5, 4, 3, 2, -1]
    assert read(dataset, "visit", "cost").dtype == torch.int64


@pytest.mark.parametrize("form", ["arrow", "dict", "csv", "parquet", "pandas", "polars"])
def test_every_form_of_table_gives_the_same_dataset(form, tmp_path, monkeypatch):
    monkeypatch.setattr(column, "_CHUNK_ROWS", 2)
    tables = {name: in_form(form, name, table, tmp_path) for name, table in clinic().items()}
    check_clinic(gb.from_tables(tables, **SCHEMA, lists=["person.likes"]))


def test_a_relbench_database_needs_no_other_argument():
    def table(df, links, key=None, time=None):
        return types.SimpleNamespace(df=df, fkey_col_to_pkey_table=links, pkey_col=key, time_col=time)

    own = {
        "person": table(clinic()["person"], {}, "id"),
        "visit": table(clinic()["visit"], {"who": "person"}, None, "at"),
    }
    database = types.SimpleNamespace(table_dict=own)
    assert gb.from_tables(database).graph.num_edges["visit:who:person"] == 4
    check_clinic(gb.from_tables(database, lists={"person.likes": "|"}))


@pytest.mark.parametrize("mmap", [True, False])
def test_a_saved_dataset_keeps_names_categories_and_text(tmp_path, mmap):
    dataset = gb.from_tables(clinic(), **SCHEMA, lists="person.likes", name="clinic")
    dataset.save(tmp_path)
    loaded = gb.load_dataset(tmp_path, mmap=mmap, verify=True)
    for copy in (loaded, pickle.loads(pickle.dumps(loaded)), pickle.loads(ForkingPickler.dumps(loaded.categories))):
        if isinstance(copy, dict):
            assert copy == dataset.categories and copy["person"]["town"][-1] is None
        else:
            check_clinic(copy)
    assert loaded.notes == dataset.notes and loaded.dataset_name == "clinic"
    assert loaded.feature.metadata("node", "person", "town") == {"kind": "category", "num_categories": 2}


@pytest.mark.parametrize(
    ("table", "key", "version"),
    [
        ({"a": ["x", "y"], "b": [1, 1]}, "a", 1),
        ({"a": ["x", "y"], "b": [1, 1]}, ("a", "b"), 2),
        ({"a": [1, 2], "b": ["x", "x"]}, "a", 2),
        ({"a": [1, 2], "b": ["", ""]}, "a", 2),
        ({"a": [1, 2], "b": ["x", "y"]}, "a", 2),
    ],
)
def test_version_2_is_written_only_when_needed(tmp_path, table, key, version):
    dataset = gb.from_tables({"t": table}, keys={"t": key})
    dataset.save(tmp_path)
    assert json.loads((tmp_path / "gbpipes.json").read_text())["version"] == version
    loaded = gb.load_dataset(tmp_path)
    assert (loaded.node_names, loaded.categories, loaded.text) == (dataset.node_names, dataset.categories, dataset.text)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kinds", ["i", "w", "s", "is", "sis"])
def test_joins_agree_with_a_dict(seed, kinds, monkeypatch):
    monkeypatch.setattr(column, "_CHUNK_ROWS", 16)
    rng, spell = np.random.default_rng(seed), {"i": lambda n: n - 2, "w": lambda n: n * 10**15, "s": "k{}".format}

    def draw(count):
        numbers = rng.integers(12 // len(kinds), size=(count, len(kinds))).tolist()
        return [tuple(spell[kind](n) for kind, n in zip(kinds, row)) for row in numbers]

    keys, names = list(dict.fromkeys(draw(3 ** len(kinds) + 3))), [f"c{i}" for i in range(len(kinds))]
    foreign = [tuple(None if rng.random() < 0.1 else part for part in key) for key in draw(60)]
    times = rng.integers(10, size=60).tolist()
    tables = {"a": dict(zip(names, zip(*keys))), "b": {**dict(zip(names, zip(*foreign))), "t": times}}
    unknown = sum(None not in key and key not in keys for key in foreign)
    with pytest.warns(
        gb.GBWarning, match=f": {unknown} of {sum(None not in key for key in foreign)} keys match no row"
    ):
        dataset = gb.from_tables(
            tables, keys={"a": names}, links={tuple(f"b.{name}" for name in names): "a"}, times={"b": "t"}
        )
    expected = [(row, keys.index(key)) for row, key in enumerate(foreign) if key in keys]
    assert edges_of(dataset, f"b:{'+'.join(names)}:a") == sorted(expected, key=lambda e: (e[1], times[e[0]]))
    spelt = keys if len(kinds) > 1 else [key[0] for key in keys]
    assert dataset.node_names["a"] == spelt and dataset.node_names["a"][1] == spelt[1]
    assert dataset.node_names["a"].ids(spelt[::-1]).tolist() == list(range(len(keys)))[::-1]


@pytest.mark.parametrize(
    ("keys", "foreign"),
    [
        ([7, 8], [8.0, float("nan"), 7.0]),
        ([7, 8], ["8", "", "007"]),
        (["7", "8"], [8, None, 7]),
        (["007", "008"], [8.0, None, 7.0]),
        (["7", "x"], pa.array(["x", None, "7"]).dictionary_encode()),
        ([2**63 - 2, 2**63 - 1], [2**63 - 1, None, 2**63 - 2]),
        (pa.array([2**64 - 2, 2**64 - 1], pa.uint64()), pa.array([2**64 - 1, None, 2**64 - 2], pa.uint64())),
        ([decimal.Decimal(7), decimal.Decimal(8)], [8, None, 7]),
        ([b"\xff", b"\xfe"], [b"\xfe", None, b"\xff"]),
        ([uuid.UUID(int=7).bytes, uuid.UUID(int=8).bytes], [uuid.UUID(int=8).hex, None, uuid.UUID(int=7).hex]),
        (
            [datetime.date(2020, 1, 1), datetime.date(2020, 1, 10)],
            [datetime.datetime(2020, 1, 10), None, datetime.datetime(2020, 1, 1)],
        ),
        (["NA", "EU"], ["EU", None, "NA"]),
    ],
)
def test_keys_match_across_types_and_an_empty_one_gives_no_edge(keys, foreign):
    dataset = gb.from_tables({"a": {"id": keys}, "b": {"to": foreign}}, keys={"a": "id"}, links={"b.to": "a"})
    assert edges_of(dataset, "b:to:a") == [(2, 0), (0, 1)]


@pytest.mark.parametrize("keys", [("7", "8"), ("NA", "EU"), ("007", "7")])
def test_words_for_nothing_in_a_file_are_empty_keys_unless_a_row_has_them(tmp_path, keys):
    (tmp_path / "a.csv").write_text(f"id,x\n{keys[0]},1\n{keys[1]},2\n")
    (tmp_path / "b.csv").write_text(f"to,x\n{keys[1]},1\nNULL,1\n{keys[0]},1\n,1\n\\N,1\n")
    tables = {name: tmp_path / f"{name}.csv" for name in "ab"}
    assert edges_of(gb.from_tables(tables, keys={"a": "id"}, links={"b.to": "a"}), "b:to:a") == [(2, 0), (0, 1)]


def test_links_within_a_table_and_lists_of_links():
    staff = {"id": [1, 2, 3], "boss": [None, 1, 1], "friends": ["2|3", "", "1"]}
    links = {"p.boss": "p", "p.friends": "p"}
    dataset = gb.from_tables({"p": staff}, keys={"p": "id"}, links=links, lists=["p.friends"])
    assert edges_of(dataset, "p:boss:p") == [(1, 0), (2, 0)] and edges_of(dataset, "p:rev_boss:p") == [(0, 1), (0, 2)]
    assert edges_of(dataset, "p:friends:p") == [(2, 0), (0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("table", "key", "message"),
    [
        ({"a": [5, 6, 7, 6]}, "a", "6 is repeated: Table 't', row 1 and 3"),
        ({"a": ["x", "y", "x"]}, "a", "'x' is repeated"),
        ({"a": ["x", "y", "y"], "b": [1, 2, 2]}, ["a", "b"], r"\('y', 2\) is repeated"),
        ({"a": [1, None]}, "a", "row 1, column 'a': an empty cell is no key"),
    ],
)
def test_a_repeated_or_empty_primary_key_is_named(table, key, message):
    with pytest.raises(ValueError, match=message):
        gb.from_tables({"t": table}, keys={"t": key})


@pytest.mark.parametrize(
    ("values", "unit", "expected"),
    [
        (["2020-01-01T01:00:00+01:00", "2020-01-01 00:00:01"], "s", [1577836800, 1577836801]),
        (["31/01/2020", "1 Feb 2020 00:00:00.5"], "ms", [1580428800_000, 1580515200_500]),
        (["2020-01-01 00:00:00.000000001"], "ns", [1577836800_000000001]),
        (["9999-12-31"], "s", [253402214400]),
        (pa.array([1500, -1500], pa.timestamp("ms", "Asia/Tokyo")), "s", [1, -2]),
        (np.array(["1970-02"], "datetime64[M]"), "s", [31 * DAY]),
        ([1577836800, 1577836801], "ms", [1577836800_000, 1577836801_000]),
        ([1577836800.25, 1577836800.001], "ms", [1577836800_250, 1577836800_001]),
    ],
)
def test_times_count_the_unit_since_1970(values, unit, expected):
    dataset = one_column(values, times={"t": "x"}, time_unit=unit)
    assert times_of(dataset, "t") == expected and dataset.graph.time_unit("node", "timestamp") == unit


def test_one_column_is_no_table():
    with pytest.raises(TypeError, match="must be a pandas, Polars or Arrow table"):
        gb.from_tables({"t": pa.chunked_array([[1]])})


def test_times_that_are_not_dates():
    with pytest.raises(TypeError, match="times of day"):
        one_column([datetime.time(1)], times={"t": "x"})
    years = one_column([2001, 1999], times={"t": "x"})
    assert times_of(years, "t") == [2001, 1999] and years.graph.time_unit("node", "timestamp") is None
    with pytest.warns(gb.GBWarning, match="rounded down"):
        one_column([0.25, 0.5], times={"t": "x"})
    with pytest.warns(gb.GBWarning, match="'a' are numbers that do not look like seconds"):
        gb.from_tables({"a": {"x": [2001]}, "b": {"x": ["2001-01-01"]}}, times={"a": "x", "b": "x"})
    with pytest.raises(ValueError, match=r"row 1, column 'x': 'soon' is not a date. Write dates such as [-\d :]+\.$"):
        one_column(["2020-01-01", "soon"], times={"t": "x"})
    with pytest.raises(ValueError, match="too far from 1970"):
        one_column(["9999-12-31"], times={"t": "x"}, time_unit="ns")


def test_a_row_without_a_time_is_never_old_without_a_word():
    tables = {"person": {"id": [1]}, "visit": {"who": [1, 1, 1], "at": ["2020-01-01", None, "2020-01-03"]}}

    def seen(dataset):
        items = gb.ItemSet((torch.tensor([0]), torch.tensor([1577836801])), names=("seeds", "timestamp"))
        source = gb.ItemSampler(gb.HeteroItemSet({"person": items}), 1)
        (batch,) = source.temporal_sample_neighbor(dataset.graph, [-1], node_timestamp_attr_name="timestamp")
        return sorted(batch.input_nodes["visit"].tolist())

    with pytest.warns(gb.GBWarning, match="'visit.at' has no time in 1 row"):
        assert seen(gb.from_tables(tables, **SCHEMA)) == [0]
    assert seen(gb.from_tables(tables, **SCHEMA, missing_times="future")) == [0]
    assert seen(gb.from_tables(tables, **SCHEMA, missing_times="past")) == [0, 1]
    with pytest.raises(ValueError, match="row 1"):
        gb.from_tables(tables, **SCHEMA, missing_times="error")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([1, 2], np.int8), torch.tensor([1, 2], dtype=torch.int8)),
        (np.array([1, 2], np.uint32), torch.tensor([1, 2])),
        (np.array([1, 2], np.float32), torch.tensor([1.0, 2.0])),
        ([2**40 + 1, None], torch.tensor([2**40 + 1, np.nan], dtype=torch.float64)),
        ([None, None], torch.tensor([np.nan, np.nan], dtype=torch.float64)),
        ([True, None], torch.tensor([1, np.nan])),
        ([decimal.Decimal("1.25")], torch.tensor([1.25], dtype=torch.float64)),
        ([datetime.timedelta(minutes=1), None], torch.tensor([60, -(2**63)])),
        ([datetime.time(0, 1)], torch.tensor([60])),
        (torch.eye(2), torch.eye(2)),
        (np.eye(2, dtype=np.int64), torch.eye(2).long()),
        ([[0.5], None, [1.0, 2.0]], torch.tensor([[0.5, 0], [0, 0], [1, 2]], dtype=torch.float64)),
        ([[70, 5, 70], [], None, [None, 5]], torch.tensor([[1.0, 2], [0, 0], [0, 0], [1, 0]])),
        (pa.DictionaryArray.from_arrays([1, None, 0], ["low", "high", "none"]), torch.tensor([1, -1, 0])),
        (["b", "", "b", None, "a", "b"], torch.tensor([1, -1, 1, -1, 0, 1])),
    ],
)
def test_a_column_keeps_its_values(values, expected):
    torch.testing.assert_close(read(one_column(values), "t", "x"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.0", "2.0"], torch.tensor([1, 2], dtype=torch.float64)),
        (["1,5", "NA", "-2"], torch.tensor([1.5, np.nan, -2], dtype=torch.float64)),
        ([str(2**62 + 1), "-3"], torch.tensor([2**62 + 1, -3])),
        (["TRUE", "", "false"], torch.tensor([1, np.nan, 0])),
        (["1970-01-02", "NULL"], torch.tensor([DAY, -(2**63)])),
        (["13/01/1970 00:01", "2 Jan 1970"], torch.tensor([12 * DAY + 60, DAY])),
        (["10.2.1000.1", "10.2.1000.1"], torch.tensor([0, 0])),
        (["0123", "4567", "0123"], torch.tensor([0, 1, 0])),
        (["NA", "EU", "NA"], torch.tensor([1, 0, 1])),
    ],
)
def test_the_kind_of_a_files_column_is_worked_out(tmp_path, cells, expected):
    torch.testing.assert_close(read(csv_column(tmp_path, cells), "t", "x"), expected, rtol=0, atol=0, equal_nan=True)


def test_kinds_overrule_guesses_and_doubts_are_told(tmp_path):
    with pytest.warns(gb.GBWarning, match="read as 'category', not 'number'.*line 11.*'many'"):
        assert csv_column(tmp_path, ["1"] * 9 + ["many"]).categories["t"]["x"] == ["1", "many"]
    with pytest.raises(ValueError, match="line 3"):
        csv_column(tmp_path, ["1", "many"], kinds={"t.x": "number"})
    with pytest.warns(gb.GBWarning, match="left out"):
        one_column([{"a": 1}])
    with pytest.warns(gb.GBWarning, match="rounds 1 integer"):
        one_column([2**60 + 1, None])
    assert one_column([{"a": 1}, 3], kinds={"t.x": "skip"}).graph.num_nodes == {"t": 2}
    assert one_column(["a", "a"], kinds={"t.x": "text"}).text["t"]["x"] == ["a", "a"]
    assert read(one_column(["yes", "No"], kinds={"t.x": "flag"}), "t", "x").tolist() == [True, False]
    dataset = one_column([30, None, 4], kinds={"t.x": "category"})
    names = dataset.categories["t"]["x"]
    assert names[read(dataset, "t", "x")] == [30, None, 4] and names.ids([30]).tolist() == [1]
    assert csv_column(tmp_path, ["10", "9"], kinds={"t.x": "category"}).categories["t"]["x"] == ["10", "9"]


def test_a_file_without_a_header_takes_names(tmp_path):
    (tmp_path / "films.dat").write_text(
        "0002844::Fantômas, 2 (1913)::Crime|Drama\n0004936::The Bank (1915)::\n", "utf-8"
    )
    film = {"path": tmp_path / "films.dat", "names": ["id", "title", "genres"]}
    dataset = gb.from_tables({"film": film}, keys={"film": "id"}, lists=["film.genres"], delimiter="::")
    assert dataset.text["film"]["title"][dataset.node_names["film"].ids(["0004936"])] == ["The Bank (1915)"]
    assert read(dataset, "film", "genres").tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("form", ["arrow", "csv", "parquet"])
def test_tables_without_rows(form, tmp_path):
    tables = {name: in_form(form, name, table[:0], tmp_path) for name, table in clinic().items()}
    gb.from_tables(tables, **SCHEMA, lists=["person.likes"]).save(tmp_path / "saved")
    assert gb.load_dataset(tmp_path / "saved").graph.num_nodes == {"person": 0, "visit": 0}


def test_a_data_frames_named_index_and_categories_are_kept(tmp_path):
    pd = pytest.importorskip("pandas")
    size = pd.Categorical(["S", "L", None], ["S", "M", "L"])
    frame = pd.DataFrame({"size": size, "n": pd.array([1, None, 3], "Int64")}, pd.RangeIndex(5, 8, name="id"))
    frame.to_parquet(tmp_path / "t.parquet")
    for table in (frame, pa.Table.from_pandas(frame), tmp_path / "t.parquet"):
        dataset = gb.from_tables({"t": table}, keys={"t": "id"})
        assert dataset.node_names["t"] == [5, 6, 7] and dataset.categories["t"]["size"] == ["S", "M", "L"]
        assert read(dataset, "t", "size").tolist() == [0, 2, -1]


def test_the_dataset_shares_no_memory_with_its_tables():
    values = np.arange(3)
    dataset = gb.from_tables({"t": {"id": values, "x": values, "at": values}}, keys={"t": "id"}, times={"t": "at"})
    values[:] = 9
    assert dataset.node_names["t"] == read(dataset, "t", "x").tolist() == times_of(dataset, "t") == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": {"people": "id"}}, "the tables are"),
        ({"keys": {"person": "ID"}}, "whose columns are 'id', 'name'"),
        ({"keys": {}}, "has no key"),
        ({"keys": {"person": ["id", "town"]}}, "Give a column for each"),
        ({"links": {"who": "person"}}, "needs 'table.column'"),
        ({"links": {("visit.who", "person.id"): "person"}}, "must be in one table"),
        ({"times": {"person": "member"}}, "must hold dates or numbers"),
        ({"kinds": {"visit.at": "date"}}, "both times and kinds"),
        ({"kinds": {"person.member": "date"}}, "must hold dates or numbers"),
        ({"kinds": {"visit.cost": "money"}}, "must be one of"),
        ({"lists": {"person.likes": ""}}, "must be a separator"),
        ({"delimiter": ";"}, "no table is a file"),
        ({"key": {}}, "no option 'key'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gb.from_tables(clinic(), **(SCHEMA | options))


@pytest.mark.parametrize("as_date", [True, False])
@pytest.mark.parametrize(("fraction", "seen"), [(700, [0]), (0, [0, 1])])
def test_rounding_lets_no_later_row_into_a_batch(tmp_path, as_date, fraction, seen):
    start = np.datetime64("2024-01-01T00:00:10", "ms")
    visits = pa.table({"who": [1, 1], "at": start + np.array([-1000, fraction], "timedelta64[ms]")})
    roles = {"keys": {"person": "id"}, "links": {"visit.who": "person"}, "times": {"visit": "at"}}
    gb.from_tables({"person": pa.table({"id": [1]}), "visit": visits}, **roles).graph.save(tmp_path / "graph")
    time = np.array([start + 500])
    items = gb.ItemSet((torch.tensor([0]), time if as_date else time.astype(np.int64) / 1000), ("seeds", "timestamp"))
    (batch,) = gb.ItemSampler(gb.HeteroItemSet({"person": items}), 1).temporal_sample_neighbor(
        gb.load_graph(tmp_path / "graph"), [-1], node_timestamp_attr_name="timestamp"
    )
    assert sorted(batch.input_nodes["visit"].tolist()) == seen
