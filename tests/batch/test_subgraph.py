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


def sampled_pipe(typed):
    """Batches with parallel edges and empty columns."""
    generator = torch.Generator().manual_seed(0)
    ends = [torch.randint(12, (2, 30), generator=generator) for _ in range(3)]
    graph = gb.from_edges(dict(zip(["u:f:u", "u:b:i", "i:r:u"], ends)) if typed else ends[0])
    kinds, seeds = ("u", "i") if typed else (None,), gb.ItemSet(5, names="seeds")
    store = gb.BasicFeatureStore({("node", kind, "x"): torch.randn(12, 4, generator=generator) for kind in kinds})
    pipe = gb.ItemSampler(gb.HeteroItemSet({"u": seeds}) if typed else seeds, 5, seed=0)
    keys = {kind: ["x"] for kind in kinds} if typed else ["x"]
    return pipe.sample_neighbor(graph, [4, 4], replace=True).fetch_feature(store, keys)


@pytest.mark.parametrize("padded", [False, True])
def test_to_sparse_stands_for_edge_index(padded):
    nn = pytest.importorskip("torch_geometric.nn")
    (batch,) = sampled_pipe(False).pad_to_fixed_size() if padded else sampled_pipe(False)
    layer, x = batch.sampled_subgraphs[0], batch.node_features["x"].double().requires_grad_()
    pair, edge_index, size = layer.to_pyg(x)
    matrix = layer.to_sparse(dtype=x.dtype)
    assert matrix.layout == torch.sparse_csr and matrix.shape == size[::-1]
    convs = [nn.SAGEConv(4, 3, aggr) for aggr in ("mean", "sum", "max")]
    for conv in [*convs, nn.GraphConv(4, 3), nn.GATConv((4, 4), 3, add_self_loops=False)]:
        results = [conv.double()(pair, edges) for edges in (matrix, edge_index)]
        torch.testing.assert_close(*results)
        if conv.aggr != "max":  # whose ties may go either way
            torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in results))


def test_to_sparse_checks_the_layer():
    with pytest.raises(ValueError, match="Compact it first"):
        gb.SampledSubgraphImpl(csc([0, 1], [0])).to_sparse()
    with pytest.raises(IndexError, match="Row 5"):
        gb.SampledSubgraphImpl(csc([0, 1], [5]), tensor([0]), tensor([0])).to_sparse()
    with pytest.raises(ValueError, match="indptr must rise"):
        gb.SampledSubgraphImpl(csc([0, 2, 1], [0]), tensor([0, 1]), tensor([0, 1])).to_sparse()
    typed = gb.SampledSubgraphImpl({"a:r:b": csc([0, 2], [1, 1])}, {"b": tensor([0])}, {"a": tensor([4, 5, 6])})
    assert (typed.to_sparse()["a", "r", "b"] @ torch.eye(3)).tolist() == [[0, 2, 0]]


@pytest.mark.parametrize("sparse", [False, True])
def test_hetero_conv_takes_typed_layers_padded_or_not(sparse):
    nn = pytest.importorskip("torch_geometric.nn")
    (batch,), (padded,) = sampled_pipe(True), sampled_pipe(True).pad_to_fixed_size()
    triples = [("u", "f", "u"), ("u", "b", "i"), ("i", "r", "u")]
    conv = nn.HeteroConv({triple: nn.SAGEConv(4, 4) for triple in triples})
    expected = {kind: rows for (kind, _), rows in batch.node_features.items()}
    for layer in batch.sampled_subgraphs:
        (rows, columns), edges, _ = layer.to_pyg(expected)
        expected = {"u": 0, "i": 0}
        for s, r, d in triples:
            expected[d] += conv.convs[s, r, d]((rows[s], columns[d]), edges[f"{s}:{r}:{d}"])
    for own in (batch, padded):
        x = own.node_features
        for layer in own.sampled_subgraphs:
            x = conv(*layer.to_pyg_hetero(x, sparse=sparse))
        torch.testing.assert_close(x["u"][:5], expected["u"])


def test_to_pyg_hetero_says_what_is_missing_or_ambiguous():
    (batch,) = sampled_pipe(True)
    layer, x = batch.sampled_subgraphs[0], batch.node_features
    with pytest.raises(KeyError, match="to_pyg_hetero"):
        layer.to_pyg(x)
    several = {**x, ("u", "y"): x["u", "x"] + 1}
    with pytest.raises(ValueError, match="Choose one with name"):
        layer.to_pyg_hetero(several)
    with pytest.raises(KeyError, match="both node types"):
        layer.to_pyg_hetero(several, name="y")
    pairs, edges = layer.to_pyg_hetero(several, name="y", edge_types=["u:f:u"])
    assert list(edges) == [("u", "f", "u")] and pairs["u", "f", "u"][0] is several["u", "y"]
