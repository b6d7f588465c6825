import gzip

import pytest

import gbpipes as gb
from tests.support import assert_same, plain

FILES = {
    "A": "1, 3\n2, 4\n3, 1\n5, 2\n",
    "graph_indicator": "1\n2\n1\n2\n2\n",
    "graph_labels": "1\n-1\n",
    "node_labels": "10\n20\n30\n40\n50\n",
    "node_attributes": "".join(f"{i}.5, 1e1\n" for i in range(5)),
    "edge_labels": "0\n1\n2\n3\n",
}


def write(folder, encode=str.encode, ending="", name="TOY", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for part, text in {**FILES, **changes}.items():
        if text is not None:
            (folder / f"{name}_{part}.txt{ending}").write_bytes(encode(text))
    return folder


def test_nodes_and_edges_are_gathered_by_graph(tmp_path):
    batch = gb.read_tu(write(tmp_path)).batch()
    assert plain([batch.node_label, batch.edge_index, batch.edge_label, batch.y, batch.ptr]) == [
        [10, 30, 20, 40, 50],
        [[0, 1, 2, 4], [1, 0, 3, 2]],
        [0, 2, 1, 3],
        [1, 0],
        [0, 2, 5],
    ]
    assert batch.x.tolist() == [[i + 0.5, 10] for i in (0, 2, 1, 3, 4)]


def test_regression_targets_and_a_set_without_edges(tmp_path):
    batch = gb.read_tu(write(tmp_path, A="", edge_labels="", graph_labels=None, graph_attributes="0.5\n2\n")).batch()
    assert (batch.y.tolist(), batch.edge_index.shape) == ([[0.5], [2.0]], (2, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"encode": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")},
        {"encode": lambda text: text.replace("\n", "\r").encode()},
        {"encode": lambda text: text.encode("utf-16")},
        {"encode": lambda text: (text.replace(", ", "\t") + "\n\n").encode()},
        {"encode": lambda text: text.rstrip().encode()},
        {"encode": lambda text: gzip.compress(text.encode()), "ending": ".gz"},
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, options):
    write(tmp_path / "other" / "TOY" / "raw", **options)
    assert_same(gb.read_tu(tmp_path / "other").batch(), gb.read_tu(write(tmp_path / "clean")).batch())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": "1, 3\n2, 6\n"}, "Row 2 of .*TOY_A.txt names node 6"),
        ({"A": "0, 2\n"}, "names node 0, but nodes count from 1"),
        ({"A": "1, 2\n"}, "joins graphs 1 and 2"),
        ({"A": "1, 3, 1\n"}, "2 numbers in a row"),
        ({"A": "1, 3\n2"}, "TOY_A.txt cannot be read"),
        ({"A": None}, "TOY_A.txt, which is missing"),
        ({"graph_indicator": None}, "no TU dataset"),
        ({"node_labels": "1\n2\n"}, "has 2 rows, but there are 5 nodes"),
        ({"graph_labels": "0.5\n1\n"}, "whole numbers"),
        ({"graph_labels": "yes\nno\n"}, "TOY_graph_labels.txt cannot be read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, changes, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        gb.read_tu(write(tmp_path, **changes))


def test_one_of_several_datasets_is_chosen_by_name(tmp_path):
    write(write(tmp_path), name="OTHER", graph_labels="3\n4\n")
    with pytest.raises(ValueError, match=r"\['OTHER', 'TOY'\]"):
        gb.read_tu(tmp_path)
    assert gb.read_tu(tmp_path, "OTHER").batch().y.tolist() == [0, 1]


def test_nci1_has_its_published_counts(data_dir):
    batch = gb.read_tu(data_dir / "NCI1").batch()
    assert (batch.num_graphs, batch.num_nodes, batch.num_edges) == (4110, 122_747, 265_506)
    assert (batch.y.bincount().tolist(), len(batch.node_label.unique())) == ([2053, 2057], 37)
