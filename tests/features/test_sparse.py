import pickle

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.support import assert_same, random_graph


def mostly_zeros(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return (
        torch.randint(1, 9, (200, 300), generator=generator) * (torch.rand(200, 300, generator=generator) < 0.02)
    ).to(dtype)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_rows_equal_the_dense_ones_in_any_input_form(dtype):
    dense, ids = mostly_zeros(dtype), torch.arange(400).int() * 7 % 200
    csr = dense.to_sparse_csr()
    forms = (dense,), (dense.to_sparse(),), (csr,), ((csr.crow_indices(), csr.col_indices(), csr.values()), 300)
    for form in forms:
        feature = pickle.loads(pickle.dumps(gb.SparseFeature(*form)))
        assert (feature.count(), feature.size()) == (200, (300,))
        assert_same([feature.read(ids), feature.read(), feature.read(ids[:0])], [dense[ids], dense, dense[:0]])


def test_scipy_with_repeated_and_unsorted_entries():
    matrix = pytest.importorskip("scipy.sparse").coo_matrix((np.float32([1, 2, 4]), ([1, 0, 1], [2, 1, 2])), (3, 4))
    assert gb.SparseFeature(matrix).read().tolist() == matrix.toarray().tolist()


def test_in_a_padded_pipe_beside_a_one_dimensional_feature():
    dense = mostly_zeros()
    store = gb.BasicFeatureStore({("node", None, "x"): gb.SparseFeature(dense), ("node", None, "n"): torch.arange(200)})
    pipe = gb.ItemSampler(gb.ItemSet(200, "seeds"), 64).sample_neighbor(random_graph(), [3]).pad_to_fixed_size()
    for batch in gb.DataLoader(pipe.fetch_feature(store, ["x", "n"]), 2):
        real = batch.input_nodes_mask
        assert torch.equal(batch.node_features["x"], dense[batch.input_nodes] * real[:, None])
        assert torch.equal(batch.node_features["n"], batch.input_nodes * real)


def test_bad_arrays_and_ids_are_refused():
    for parts, message in (([0, 2, 1], [0], None), "indptr must rise"), (([0, 1], [5], None), "Column 5"):
        with pytest.raises(ValueError, match=message):
            gb.SparseFeature(parts, 3)
    feature = gb.SparseFeature(([0, 1], [2], None))
    for bad in (1, -1):
        with pytest.raises(IndexError, match=str(bad)):
            feature.read(torch.tensor([0, bad]))
    feature._indices[0] = 99  # as a mapped file could change
    with pytest.raises(ValueError, match="out of range"):
        feature.read()


def test_a_store_that_holds_one_can_be_moved():
    store = gb.BasicFeatureStore({("node", None, "x"): gb.SparseFeature(torch.eye(2))})
    assert torch.equal(store.to("cpu").read("node", None, "x"), torch.eye(2))
    with pytest.warns(gb.GBWarning, match="stays in ordinary memory"):
        assert store.to("meta").read("node", None, "x").is_cpu
    with pytest.warns(gb.GBWarning, match="move it to pinned"):
        assert not store.pin_memory_().is_pinned()


def test_a_tensor_that_is_sparse_only_in_its_rows_is_refused():
    with pytest.raises(ValueError, match="both dimensions"):
        gb.SparseFeature(torch.eye(2).to_sparse(1))


def test_it_cannot_be_updated():
    with pytest.raises(NotImplementedError, match="read-only"):
        gb.SparseFeature(torch.eye(2)).update(torch.eye(2))
