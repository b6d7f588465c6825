import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import plain


def csc(indptr, indices):
    return gb.CSCFormatBase(tensor(indptr, dtype=torch.int32), tensor(indices, dtype=torch.int32))


def test_records_are_checked():
    with pytest.raises(AssertionError, match="which is 1, but ends at 2"):
        csc([0, 2], [0])
    for key in ("a:b", ("a", "r", "b")):
        with pytest.raises(AssertionError):
            gb.SampledSubgraphImpl({key: csc([0], [])})


def test_records_move_in_place():
    layer = gb.SampledSubgraphImpl({"a:r:b": csc([0, 1], [0])}, original_edge_ids={"a:r:b": tensor([3])})
    assert layer.to("meta") is layer
    assert layer.sampled_csc["a:r:b"].indptr.is_meta and layer.original_edge_ids["a:r:b"].is_meta
    edges = csc([0, 1], [0])
    assert edges.to("meta") is edges and edges.indices.is_meta


def test_to_pyg():
    x = torch.arange(4.0)
    layer = gb.SampledSubgraphImpl(csc([0, 2, 2, 3], [3, 1, 0])).to_pyg(x)
    assert layer._fields == ("x", "edge_index", "size") and layer.x[0] is x and layer.edge_index.dtype == torch.int64
    assert plain(layer) == [[[0, 1, 2, 3], [0, 1, 2]], [[3, 1, 0], [0, 0, 2]], [4, 3]]


def test_typed_to_pyg():
    layer = gb.SampledSubgraphImpl({"a:r:b": csc([0, 2], [2, 0]), "b:s:a": csc([0], [])})
    x = {"a": torch.arange(3.0), "b": torch.arange(2.0)}
    (sources, targets), edge_index, sizes = layer.to_pyg(x)
    assert sources is x and plain(targets) == {"a": [], "b": [0]}
    assert plain(edge_index) == {"a:r:b": [[2, 0], [0, 0]], "b:s:a": [[], []]}
    assert sizes == {"a:r:b": (3, 1), "b:s:a": (2, 0)}
    with pytest.raises(TypeError, match="dict by node type"):
        layer.to_pyg(x["a"])
    with pytest.raises(KeyError, match="both node types"):
        layer.to_pyg({"a": x["a"]})


def test_expand_indptr():
    indptr = tensor([0, 2, 2, 3])
    columns = gb.expand_indptr(indptr, torch.int32, output_size=3)
    assert (columns.tolist(), columns.dtype) == ([0, 0, 2], torch.int32)
    ids = gb.expand_indptr(indptr, node_ids=tensor([7, 8, 9], dtype=torch.int32))
    assert (ids.tolist(), ids.dtype) == ([7, 7, 9], torch.int32)
    with pytest.raises(ValueError, match="one entry more"):
        gb.expand_indptr(indptr, node_ids=tensor([7]))
    with pytest.raises(ValueError, match="decrease"):
        gb.expand_indptr(tensor([0, 2, 1]))
    with pytest.raises(ValueError, match="spans 3 edges"):
        gb.expand_indptr(indptr, output_size=4)
    with pytest.raises(MemoryError):
        gb.expand_indptr(tensor([0, 2**60]))


def test_type_names():
    assert gb.etype_str_to_tuple("a:r:b") == gb.etype_str_to_tuple(("a", "r", "b")) == ("a", "r", "b")
    assert gb.etype_tuple_to_str(("a", "r", "b")) == "a:r:b"
    for function, value in [(gb.etype_str_to_tuple, "a:r"), (gb.etype_tuple_to_str, ("a", "r"))]:
        with pytest.raises(AssertionError):
            function(value)
    assert gb.seed_type_str_to_ntypes("a:r:b", 2) == ["a", "b"]
    assert gb.seed_type_str_to_ntypes("a:b:c", 3) == gb.seed_type_str_to_ntypes("a:r:b:s:c", 3) == ["a", "b", "c"]
    with pytest.raises(AssertionError):
        gb.seed_type_str_to_ntypes("a:r:b", 4)
