"""NetworkX's graphs."""

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.datasets.files import rows_of

networkx = pytest.importorskip("networkx")
pytestmark = pytest.mark.filterwarnings("error::gbpipes.GBWarning")


def test_the_karate_club():
    graph = networkx.karate_club_graph()
    dataset = gb.from_networkx(graph)
    assert dataset.node_names is None
    assert sorted(rows_of(dataset, "weight")) == sorted(graph.to_directed().edges(data="weight"))
    classes = dataset.feature.metadata("node", None, "club")["classes"]
    assert [classes[i] for i in dataset.feature.read("node", None, "club")] == [c for _, c in graph.nodes(data="club")]


@pytest.mark.parametrize("names", [["c", "a", "b"], [30, 4, 10], [(1, 0), (0, 0), (0, 1)]])
def test_names_parallel_edges_and_arrays(names, tmp_path):
    graph = networkx.MultiDiGraph()
    graph.add_nodes_from((name, {"x": torch.full((2,), float(i))}) for i, name in enumerate(names))
    graph.add_edges_from([(*names[:2], {"weight": 3}), names[:2]])
    gb.from_networkx(graph).save(tmp_path)
    dataset, spelled = gb.load_dataset(tmp_path), [str(n) if isinstance(n, tuple) else n for n in names]
    assert dataset.node_names == sorted(spelled)
    assert rows_of(dataset, "weight") == [(*spelled[:2], 3), (*spelled[:2], 1)]
    assert dataset.feature.read("node", None, "x")[:, 0].tolist() == [1, 2, 0]


def test_what_cannot_be_kept():
    assert gb.from_networkx(networkx.Graph()).graph.num_nodes == 0
    with pytest.warns(gb.GBWarning, match="edge attribute 'colour', edge attribute 'v'"):
        gb.from_networkx(networkx.Graph([(0, 1, {"colour": "red", "v": np.ones(2)}), (1, 2, {"v": np.ones(3)})]))
    with pytest.raises(ValueError, match="both written '1'"):
        gb.from_networkx(networkx.Graph([(1, "1")]))
    with pytest.raises(TypeError, match="read_edges"):
        gb.from_networkx("graph.gml")
