"""Features and labels, joined to a graph by name."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gbpipes as gb
from tests.datasets.files import write

pytestmark = pytest.mark.filterwarnings("error::gbpipes.GBWarning")


@pytest.fixture
def edges(tmp_path):
    return gb.read_edges(write(tmp_path, "src,dst\nann,bo\nbo,NA\n"))


@pytest.mark.parametrize(
    "contents",
    [
        "id,age,pay,label\nbo,2,0.5,dog\nNA,1,1,cat\nann,3,2,cat\n",
        "Staff\n\nlabel;age;pay;Name\r\ndog;2;0,5;bo\r\ncat;1;1;NA\r\ncat;3;2;ann\r\n".encode("utf-16"),
        ",who,age,pay,class\n0,bo,2,.5,dog\n1,NA,TRUE,1,cat\n2,ann,3,2,cat\n",
        'user_id,team_id,age,pay,note,label\nbo,7,2,0.5,"a,\nb",dog\nNA,7,1,1,x,cat\nann,8,3,2,,cat\n',
    ],
)
def test_rows_follow_the_ids(tmp_path, edges, contents):
    nodes = gb.read_nodes(write(tmp_path, contents, "nodes.csv"), edges)
    assert nodes.features.tolist() == [[1, 1], [3, 2], [2, 0.5]] and nodes.features.dtype == torch.float32
    assert (nodes.feature_names, nodes.labels.tolist(), nodes.classes) == (["age", "pay"], [0, 0, 1], ["cat", "dog"])


def test_missing_and_unknown_nodes_are_accounted_for(tmp_path, edges):
    path = write(tmp_path, "id,x,label\nbo,2,1\ncy,5,0\nann,3,\n", "nodes.csv")
    with pytest.warns(gb.GBWarning) as caught:
        nodes = gb.read_nodes(path, edges)
    assert "no row for 1 of the 3 nodes ('NA')" in str(caught[0].message) and "('cy')" in str(caught[1].message)
    assert (nodes.missing.tolist(), nodes.unknown, nodes.labelled.tolist()) == ([0], ["cy"], [2])
    assert (nodes.features.tolist(), nodes.labels.tolist()) == ([[0], [3], [2]], [-1, -1, 1])
    for options, message in ({"on_missing": "error"}, "no row for"), ({"on_unknown": "error"}, "graph lacks"):
        with pytest.raises(ValueError, match=message):
            gb.read_nodes(path, edges, **options)
    whole = gb.read_edges(tmp_path / "edges.csv", nodes=path)
    assert gb.read_nodes(path, whole, on_missing="ignore").features.tolist() == [[0], [3], [2], [5]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("id,x\nann,1\nbo,2\nann,3\n", "line 4, column 'id': 'ann' has an earlier row"),
        ("id,x\nann,1\nbo,two\nNA,3\n", "line 3, column 'x': 'two' is not a number"),
        ("id,x\n0,1\n1,2\n", "No row.*is about a node"),
        ("0.5,1\n1.5,2\n2.5,3\n", "no column of them"),
        ('{"ann": [1], "bo": [2, 3], "ann": []}', "entry 3.*earlier row"),
        ('{"ann": [1],\n "bo": }', "line 2 is not valid JSON"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, edges, contents, message):
    with pytest.raises(ValueError, match=message):
        gb.read_nodes(write(tmp_path, contents, "nodes"), edges)


def test_gaps_among_features_are_counted(tmp_path, edges):
    path = write(tmp_path, "id,x\nann,\nbo,n/a\nNA,3\n", "nodes.csv")
    with pytest.warns(gb.GBWarning, match="2 missing feature values became 0.*line 2"):
        assert gb.read_nodes(path, edges).features.tolist() == [[3], [0], [0]]
    assert gb.read_nodes(path, edges, fill=-1).features.tolist() == [[3], [-1], [-1]]


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        ("2,0,NA", [2, 0, -1], [0, 1, 2]),
        ("1.0,-1,0.0", [1, -1, 0], [0, 1]),
        ("1,-1,1", [1, 0, 1], [-1, 1]),
        ("EU,NA,AS", [1, 2, 0], ["AS", "EU", "NA"]),
        ("0.5,,2", [0.5, np.nan, 2], None),
    ],
)
def test_labels(tmp_path, cells, labels, classes):
    path = write(tmp_path, "id,y\n" + "".join(f"{i},{cell}\n" for i, cell in enumerate(cells.split(","))))
    nodes = gb.read_nodes(path, gb.from_edges(([0], [2])), label="y")
    np.testing.assert_array_equal(nodes.labels, labels)
    assert nodes.classes == classes and nodes.features is None


def test_json_lists_are_sparse_or_dense(tmp_path, edges):
    sparse = gb.read_nodes(write(tmp_path, '{"bo": [2, 0, 2], "ann": [], "NA": [1]}', "n.json"), edges).features
    assert isinstance(sparse, gb.SparseFeature) and sparse.read().tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 1]]
    dense = gb.read_nodes(write(tmp_path, '{"bo": [2, 0.5], "ann": [1, 1], "NA": [0, 0]}', "n.json"), edges).features
    assert dense.tolist() == [[0, 0], [1, 1], [2, 0.5]]
    assert gb.read_nodes(write(tmp_path, '{"bo": 2, "ann": 0, "NA": 1}', "n.json"), edges).labels.tolist() == [1, 0, 2]


def test_arrays_have_a_row_for_each_id_in_the_files(tmp_path):
    edges = gb.read_edges(write(tmp_path, "3,1\n"), relabel=True)
    np.save(tmp_path / "x.npy", np.arange(4, dtype=np.float16))
    nodes = gb.read_nodes(tmp_path / "x.npy", edges, on_unknown="ignore")
    assert (nodes.features.tolist(), nodes.features.dtype, nodes.unknown) == ([1, 3], torch.float16, [0, 2])
    assert gb.read_nodes(tmp_path / "x.npy", edges, label=0, on_unknown="ignore").labels.tolist() == [1, 3]


def test_parquet_with_a_column_of_vectors(tmp_path, edges):
    table = pa.table({"id": ["bo", "NA", "ann"], "v": [[1.0, 2], [3, 4], [5, 6]], "on": [True, False, True]})
    pq.write_table(table, tmp_path / "n.parquet")
    nodes = gb.read_nodes(tmp_path / "n.parquet", edges)
    assert nodes.features.tolist() == [[3, 4, 0], [5, 6, 1], [1, 2, 1]]
    assert nodes.feature_names == ["v[0]", "v[1]", "on"]


def test_a_guess_between_two_columns_of_ids_is_announced(tmp_path):
    edges = gb.read_edges(write(tmp_path, "src,dst\n0,1\n1,2\n"))
    path = write(tmp_path, "rank,user_id,x\n1,2,20\n2,0,0\n0,1,10\n", "nodes.csv")
    with pytest.warns(gb.GBWarning, match="by column 'rank', not by 'user_id'"):
        gb.read_nodes(path, edges)
    assert gb.read_nodes(path, edges, id="user_id", features=["x"]).features.tolist() == [[0], [10], [20]]


def test_a_table_that_gives_nothing_says_so(tmp_path, edges):
    with pytest.warns(gb.GBWarning, match="Not read.*'topic'"):
        gb.read_nodes(write(tmp_path, "id,topic\nann,art\nbo,law\nNA,art\n", "nodes.csv"), edges)


def test_a_class_that_may_mean_no_label_is_announced(tmp_path, edges):
    with pytest.warns(gb.GBWarning, match="label 'nan', which counts as a class"):
        table = gb.read_nodes(write(tmp_path, "id,label\nann,EU\nbo,nan\nNA,EU\n", "nodes.csv"), edges)
    assert table.classes == ["EU", "nan"]


def test_what_an_archive_cannot_give_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "nodes.npz", x=np.eye(2), train_idx=np.arange(1))
    assert any("('train_idx') is not read" in note for note in gb.read_nodes(tmp_path / "nodes.npz").notes)
    with pytest.raises(ValueError, match="Leave fill out"):
        gb.read_nodes(tmp_path / "nodes.npz", fill=1)


@pytest.mark.parametrize("name", [None, "user"])
@pytest.mark.parametrize("index", [[2, 0, 1], range(2, -1, -1)])
def test_a_data_frames_index_names_the_nodes_in_parquet_as_in_csv(tmp_path, index, name):
    frame = pytest.importorskip("pandas").DataFrame({"count": [1, 1, 2], "x": [10.0 * i for i in index]}, index=index)
    frame.rename_axis(name).to_parquet(tmp_path / "n.parquet")
    frame.rename_axis(name).to_csv(tmp_path / "n.csv")
    for file in ("n.parquet", "n.csv"):
        nodes = gb.read_nodes(tmp_path / file, gb.from_edges(([0], [2])))
        assert nodes.feature_names == ["count", "x"] and nodes.features[:, 1].tolist() == [0, 10, 20]


def test_an_index_beside_a_column_of_nodes_is_announced(tmp_path):
    with pytest.warns(gb.GBWarning, match="not by 'account_no'"):
        gb.read_nodes(write(tmp_path, ",account_no,x\n1,0,5\n0,1,6\n"), gb.from_edges(([0], [1])))


def test_ids_in_an_array_are_not_silently_passed_over(tmp_path):
    graph = gb.from_edges(([0], [1]))
    np.save(tmp_path / "x.npy", [[1, 10], [0, 20]])
    with pytest.raises(ValueError, match="id is 0, but"):
        gb.read_nodes(tmp_path / "x.npy", graph, id=0)
    np.savez(tmp_path / "x.npz", x=np.eye(2), node_id=[1, 0])
    with pytest.warns(gb.GBWarning, match="'node_id' in .* was not read"):
        gb.read_nodes(tmp_path / "x.npz", graph)
    np.savez(tmp_path / "x.npz", x=np.eye(2), node_id=[0, 1])
    assert gb.read_nodes(tmp_path / "x.npz", graph).features.tolist() == [[1, 0], [0, 1]]


def test_json_obeys_id_and_label(tmp_path):
    graph, path = gb.from_edges(([0], [1])), write(tmp_path, '{"1": 2, "0": 3}', "n.json")
    assert gb.read_nodes(path, graph).labels.tolist() == [3, 2]
    assert gb.read_nodes(path, graph, id=False).labels.tolist() == [2, 3]
    assert gb.read_nodes(path, graph, label=False).labels is None
    with pytest.raises(ValueError, match="no columns to choose from"):
        gb.read_nodes(path, graph, label=0)


def test_a_column_of_nodes_is_no_feature_when_rows_keep_their_order(tmp_path):
    nodes = gb.read_nodes(write(tmp_path, "node,x\n2,5\n0,6\n", "nodes.csv"))
    assert (nodes.feature_names, nodes.features.tolist()) == (["x"], [[5], [6]])


def test_files_of_nodes_are_not_silently_taken_for_names(tmp_path, edges):
    path = write(tmp_path, "id,x\ncy,1\n", "nodes.csv")
    with pytest.warns(gb.GBWarning, match="taken for names"):
        gb.read_edges(tmp_path / "edges.csv", nodes=[str(path)])
    assert gb.read_edges(tmp_path / "edges.csv", nodes=[path]).node_names == ["NA", "ann", "bo", "cy"]
