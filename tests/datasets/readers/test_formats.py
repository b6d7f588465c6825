"""Formats other than delimited text, and graphs from several files."""

import datetime
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gbpipes as gb
from gbpipes.datasets.readers import streams
from tests.datasets.files import parts_of, rows_of, write
from tests.support import assert_same

EDGES = [(5, 1), (2, 7), (7, 3)]
ARRAY = np.array(EDGES)


@pytest.mark.parametrize(
    "array",
    [
        ARRAY,
        ARRAY.T,
        np.asfortranarray(ARRAY),
        ARRAY.astype(">u2"),
        ARRAY.astype(np.float32),
        np.array(EDGES, [("src", "i4"), ("dst", "i8")]),
    ],
)
def test_npy_in_any_layout(tmp_path, array):
    np.save(tmp_path / "e.npy", array)
    assert rows_of(gb.read_edges(tmp_path / "e.npy")) == EDGES
    packed = write(tmp_path, gzip.compress((tmp_path / "e.npy").read_bytes()), "e.npy.gz")
    assert rows_of(gb.read_edges(packed)) == EDGES


def test_npz_by_its_keys(tmp_path):
    weights = np.array([1, 2, 3.0])
    for arrays in ({"edge_index": ARRAY.T, "x": np.ones((8, 2))}, {"dst": ARRAY[:, 1], "src": ARRAY[:, 0]}):
        np.savez_compressed(tmp_path / "e.npz", edge_weight=weights, **arrays)
        assert rows_of(gb.read_edges(tmp_path / "e.npz"), "weight") == [(5, 1, 1), (2, 7, 2), (7, 3, 3)]


def test_numpy_files_that_are_not_edges(tmp_path):
    path = tmp_path / "e.npy"
    for array, message in (np.eye(12), "from_scipy"), (np.array([{}, {}]), "Python objects"), (ARRAY / 2, "row 0"):
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            gb.read_edges(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="e.npy is cut short"):
        gb.read_edges(path)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "mtx", "symmetric mtx"])
def test_matrices_as_scipy_saves_them(tmp_path, layout):
    sparse, io = pytest.importorskip("scipy.sparse"), pytest.importorskip("scipy.io")
    dense = np.zeros((9, 9))
    dense[[0, 3, 3, 4], [2, 3, 1, 0]] = [0.5, 2, 3, 4]
    if layout.endswith("mtx"):
        dense = dense + dense.T if layout != "mtx" else dense
        path = tmp_path / "m.mtx"
        io.mmwrite(path, sparse.coo_matrix(dense), symmetry="general" if layout == "mtx" else "symmetric")
    else:
        path = tmp_path / "m.npz"
        sparse.save_npz(path, sparse.coo_matrix(dense).asformat(layout))
    edges = gb.read_edges(path)
    assert edges.graph.num_nodes == 9
    assert sorted(rows_of(edges, "weight")) == [(i, j, dense[i, j]) for i, j in zip(*dense.nonzero())]
    assert (gb.read_nodes(path).features.read().numpy() == dense).all()


def test_matrix_market_is_held_to_its_header(tmp_path):
    banner = "%%MatrixMarket matrix coordinate pattern general\n% remark\n"
    graph = gb.read_edges(write(tmp_path, banner + "2 5 2\n1 4\n2 1\n")).graph
    assert graph.num_nodes == {"left": 2, "right": 5}
    for body, message in ("3 3 2\n1 2\n", "declares 2 entries but has 1"), ("3 3 1\n0 2\n", "line 4.*outside"):
        with pytest.raises(ValueError, match=message):
            gb.read_edges(write(tmp_path, banner + body))
    symmetric = write(tmp_path, banner.replace("general", "symmetric") + "3 3 2\n2 1\n3 3\n")
    assert gb.read_edges(symmetric).graph.num_edges == gb.read_edges(symmetric, undirected=True).graph.num_edges == 3


def test_konect(tmp_path):
    edges = gb.read_edges(write(tmp_path, "% asym positive\n% 2 3 3\n1 2 5 100\n2 3 1 200 \n", "out.x"))
    assert rows_of(edges, "weight", "timestamp") == [(1, 2, 5, 100), (2, 3, 1, 200)]
    graph = gb.read_edges(write(tmp_path, "% bip unweighted\n1 1\n2 1\n"), relabel=True).graph
    assert graph.num_nodes == {"left": 2, "right": 1}
    with pytest.warns(gb.GBWarning, match="undirected=True"):
        gb.read_edges(write(tmp_path, "% sym unweighted\n1 2\n"))


def test_parquet_keeps_its_types(tmp_path):
    day = datetime.datetime(1970, 1, 2, tzinfo=datetime.timezone.utc)
    columns = {"to": pa.array(["b", "c"]).dictionary_encode(), "from": ["a", "b"], "time": [day, day], "n": [2**60, 1]}
    (tmp_path / "parts").mkdir()
    for i in range(2):
        pq.write_table(pa.table(columns).slice(i, 1), tmp_path / "parts" / f"part-{i}.parquet")
    edges = gb.read_edges(tmp_path / "parts", attributes=["n"])
    assert rows_of(edges, "timestamp", "n") == [("a", "b", 86400, 2**60), ("b", "c", 86400, 1)]
    path = tmp_path / "e.parquet"
    pq.write_table(pa.table({"src": [1, None], "dst": [2, 3]}), path)
    with pytest.raises(ValueError, match="row 1, column 'src': an empty cell"):
        gb.read_edges(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="e.parquet is cut short"):
        gb.read_edges(path)


def test_types_share_their_nodes_across_files(tmp_path):
    files = {
        ("user", "follows", "user"): write(tmp_path, "src,dst\ncy,ann\n", "follows.csv"),
        "user:rates:item": {"path": write(tmp_path, "4 bo 2\n0 ann 5\n"), "source": 1, "target": 0, "weight": 2},
    }
    with pytest.warns(gb.GBWarning, match="follows.csv has no weight"):
        edges = gb.read_edges(files, undirected=True, nodes={"user": ["di"]})
    assert edges.node_names == {"item": None, "user": ["ann", "bo", "cy", "di"]}
    expected = gb.from_edges(
        {"user:follows:user": ([2], [0]), "user:rates:item": (np.int32([1, 0]), np.int32([4, 0]))},
        {"user": 4},
        undirected=True,
        edge_attributes={"weight": {"user:follows:user": torch.ones(1), "user:rates:item": torch.tensor([2.0, 5])}},
    )
    assert_same(parts_of(edges.graph), parts_of(expected))


def test_names_far_down_a_file_of_integers(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)
    edges = gb.read_edges(write(tmp_path, "7,1\n" * 400 + "007,1\n"))
    assert rows_of(edges) == [("7", "1")] * 400 + [("007", "1")]


def test_sparse_ids_are_kept_only_on_request(tmp_path):
    path = write(tmp_path, "0,200000\n" * 30_000)
    with pytest.raises(ValueError, match="at most 2 of them.*relabel=True"):
        gb.read_edges(path)
    assert gb.read_edges(path, relabel=False).graph.num_nodes == 200_001
    assert gb.read_edges(path, relabel=True).node_names == [0, 200_000]
    with pytest.raises(MemoryError, match="relabel"):
        gb.read_edges(write(tmp_path, f"0,{2**62}\n"), relabel=False)


def test_node_names_go_both_ways(tmp_path):
    names = gb.read_edges(write(tmp_path, "src,dst\ncy,ann\nbo,cy\n")).node_names
    assert (names[0], names[-1], names[torch.tensor(1)], names[1:]) == ("ann", "cy", "bo", ["bo", "cy"])
    assert names[names.ids(["cy", "ann"])] == ["cy", "ann"]
    assert list(names) == np.asarray(names).tolist() == ["ann", "bo", "cy"]
    with pytest.raises(KeyError, match="'di'"):
        names.ids(["di"])
    with pytest.raises(IndexError):
        names[[3]]


@pytest.mark.parametrize("users", [[5, 0, 1], [3, 2, 1]])
def test_a_data_frames_index_can_hold_the_sources(tmp_path, users):
    frame = pytest.importorskip("pandas").DataFrame({"user": users, "friend": [7, 8, 9]}, index=[4, 9, 2])
    for saved in (frame, frame.set_index("user")):
        saved.to_parquet(tmp_path / "e.parquet")
        assert rows_of(gb.read_edges(tmp_path / "e.parquet")) == list(zip(users, [7, 8, 9]))
    assert rows_of(gb.read_edges(tmp_path / "e.parquet", source="friend", target="user"))[0] == (7, users[0])


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
@pytest.mark.parametrize("arrays", [{"edge_index": ARRAY.T}, {"e": ARRAY}, {"src": ARRAY[:, 0], "dst": ARRAY[:, 1]}])
def test_an_npz_may_state_its_number_of_nodes(tmp_path, arrays):
    path = tmp_path / "e.npz"
    for count in (12, [12], 12.0):
        np.savez(path, num_nodes=count, **arrays)
        edges = gb.read_edges(path)
        assert (rows_of(edges), edges.graph.num_nodes) == (EDGES, 12)
    assert gb.convert_files(path, tmp_path / "out").graph.num_nodes == 12
    assert gb.read_edges(path, num_nodes=9).graph.num_nodes == 9
    np.savez(path, num_nodes=7, **arrays)
    with pytest.warns(gb.GBWarning, match="num_nodes is 7, but the graph has 8 nodes"):
        gb.read_edges(path)
    for count in (-1, 1.5, np.nan, [4, 8], "8"):
        np.savez(path, num_nodes=count, **arrays)
        with pytest.raises(ValueError, match="e.npz has num_nodes, which must be one whole number"):
            gb.read_edges(path)


def test_the_weights_in_an_npz_are_read_or_missed_aloud(tmp_path):
    np.savez(tmp_path / "e.npz", edge_index=ARRAY.T, edge_weight=[[1], [2], [3]])
    assert rows_of(gb.read_edges(tmp_path / "e.npz"), "weight") == [(5, 1, 1), (2, 7, 2), (7, 3, 3)]
    np.savez(tmp_path / "e.npz", edge_index=ARRAY.T, edge_weight=[1, 2])
    with pytest.warns(gb.GBWarning, match="'edge_weight' in .* was not read.*3 edges"):
        gb.read_edges(tmp_path / "e.npz")


@pytest.mark.parametrize("read", [gb.read_edges, gb.read_nodes])
def test_options_for_text_are_not_silently_dropped_for_other_files(tmp_path, read):
    np.save(tmp_path / "e.npy", ARRAY)
    pq.write_table(pa.table({"src": [0], "dst": [1]}), tmp_path / "e.parquet")
    for name in ("e.npy", "e.parquet"):
        with pytest.warns(gb.GBWarning, match="read without skip_rows and encoding"):
            read(tmp_path / name, skip_rows=1, encoding="utf-8")
