import numpy as np
import pytest
import torch

import gbpipes as gb

sparse = pytest.importorskip("scipy.sparse")

DENSE = np.array([[0, 2, 0, 0], [0, 3, 0, 0], [4, 5, 0, 0], [0, 0, 0, 0]])


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "lil", "dok"])
def test_an_entry_is_an_edge_from_its_row_to_its_column(layout):
    graph = gb.from_scipy(sparse.coo_matrix(DENSE).asformat(layout))
    found = torch.zeros(4, 4)
    found[graph.indices, gb.expand_indptr(graph.csc_indptr)] = graph.edge_attributes["weight"]
    assert found.tolist() == DENSE.tolist() and (graph.num_nodes, graph.num_edges) == (4, 4)


def test_matrices_by_type():
    ratings = sparse.csr_array(DENSE[:3])
    graph = gb.from_scipy({("user", "rates", "item"): ratings}, weight=None, undirected=True)
    assert graph.num_nodes == {"item": 4, "user": 3} and "weight" not in graph.edge_attributes
    assert graph.num_edges == {"item:rev_rates:user": 4, "user:rates:item": 4}
    for bad, message in (ratings, "two kinds of node"), ({"a:r:b": ratings, "b:s:a": ratings}, "elsewhere there are"):
        with pytest.raises(ValueError, match=message):
            gb.from_scipy(bad)
    with pytest.raises(TypeError, match="coo_array"):
        gb.from_scipy(DENSE)
