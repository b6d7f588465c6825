"""What the layers do beyond agreeing with DGL's: compiling, autocast and errors."""

import pickle

import pytest
import torch

import gbpipes as gb
from gbpipes.nn import GATConv, GraphConv, HeteroGraphConv, HeteroLinear, SAGEConv
from tests.nn.batches import EDGE_TYPES, sampled

LAYERS = {
    "sage": lambda: SAGEConv(5, 4, "mean"),
    "pool": lambda: SAGEConv(5, 4, "pool"),
    "gcn": lambda: GraphConv(5, 4, allow_zero_in_degree=True),
    "gat": lambda: GATConv(5, 6, 2, residual=True, allow_zero_in_degree=True),
}


def step(module, call, graph, x):
    out = call(graph, x)
    loss = sum(part.sin().sum() for part in (out.values() if isinstance(out, dict) else [out]))
    return out, torch.autograd.grad(loss, list(module.parameters()))


@pytest.mark.parametrize("name", [*LAYERS, "typed"])
def test_a_layer_compiles_whole(name):
    batch = sampled(typed=name == "typed", padded=True)
    if name == "typed":
        conv = HeteroGraphConv({key: LAYERS["sage"]() for key in EDGE_TYPES})
        x = {key: torch.randn(len(ids), 5) for key, ids in batch.input_nodes.items()}
    else:
        conv, x = LAYERS[name](), torch.randn(len(batch.input_nodes), 5)
    compiled, layer = torch.compile(conv, fullgraph=True, backend="aot_eager"), batch.sampled_subgraphs[0]
    torch.testing.assert_close(step(conv, compiled, layer, x), step(conv, conv, layer, x))


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_gives_nearly_the_same(name):
    torch.manual_seed(0)
    conv, batch = LAYERS[name](), sampled()
    layer, x = batch.sampled_subgraphs[0], torch.randn(len(batch.input_nodes), 5)
    with torch.autocast("cpu", torch.bfloat16):
        out = conv(layer, x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and all(parameter.grad.isfinite().all() for parameter in conv.parameters())
    torch.testing.assert_close(out.float(), conv(layer, x), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_on_another_device_and_pickles(name):
    conv, batch = pickle.loads(pickle.dumps(LAYERS[name]())), sampled()
    layer, x = batch.sampled_subgraphs[0], torch.randn(len(batch.input_nodes), 5)
    assert conv(layer, x).shape == conv.to("meta")(layer.to("meta"), x.to("meta")).shape


def test_dropout_is_for_training_only():
    batch = sampled()
    layer, x = batch.sampled_subgraphs[0], torch.randn(len(batch.input_nodes), 5)
    dropping = {"feat_drop": 1.0}, {"attn_drop": 1.0}
    convs = [GATConv(5, 4, 2, allow_zero_in_degree=True, **option) for option in dropping]
    for conv in (SAGEConv(5, 4, "mean", feat_drop=1.0, bias=False), *convs):
        assert not conv(layer, x).any() and conv.eval()(layer, x).any()


@pytest.mark.parametrize("conv", [GraphConv(1, 1), GATConv(1, 1, 1)])
def test_only_a_real_column_without_edges_is_refused(conv):
    ring, seeds = gb.from_edges(([0, 1, 2], [1, 2, 0]), 4), gb.ItemSet(torch.tensor([0, 3]), names="seeds")
    first, second = gb.ItemSampler(seeds, 1).sample_neighbor(ring, [1]).pad_to_fixed_size(gb.FixedSizes([9, 6], [2]))
    assert conv(first.sampled_subgraphs[0], torch.ones(9, 1)).shape[0] == 6
    with pytest.raises(ValueError, match="allow_zero_in_degree=True"):
        conv(second.sampled_subgraphs[0], torch.ones(9, 1))


@pytest.mark.parametrize("name", LAYERS)
def test_layerwise_inference_equals_one_pass_over_the_whole_graph(name):
    torch.manual_seed(0)
    edges, x, conv = torch.randint(30, (3, 2, 90)).int(), torch.randn(30, 5), LAYERS[name]()
    graph = gb.from_edges(edges[0], 30)
    torch.testing.assert_close(gb.layerwise_inference(graph, x, [conv], batch_size=7), conv(graph, x))
    typed = gb.from_edges(dict(zip(EDGE_TYPES, edges)), {"user": 30, "item": 30})
    hetero, inputs = HeteroGraphConv(dict.fromkeys(EDGE_TYPES, conv)), {"user": x, "item": x}
    liked, near, likes = (conv(gb.from_edges(pairs, 30), x) for pairs in edges)
    out = gb.layerwise_inference(typed, inputs, [hetero], batch_size=7)
    torch.testing.assert_close(out, {"user": liked, "item": near + likes})


def test_mistakes_are_named():
    batch, typed = sampled(), sampled(typed=True)
    (layer, second), x = batch.sampled_subgraphs, torch.randn(len(batch.input_nodes), 5)
    by_type = {name: torch.randn(len(ids), 5) for name, ids in typed.input_nodes.items()}
    sage, hetero = SAGEConv(5, 4, "mean"), HeteroGraphConv({"near": GraphConv(5, 4)})
    for call, error, message in [
        (lambda: sage(second, x), ValueError, "first layer"),
        (lambda: sage(layer, x[:, :3]), ValueError, "takes 5 features"),
        (lambda: sage(layer.sampled_csc, x), ValueError, "must be a pair"),
        (lambda: sage(layer, (x, x)), ValueError, r"feat\[1\] must have"),
        (lambda: sage(typed.sampled_subgraphs[0], x), ValueError, "Use HeteroGraphConv"),
        (lambda: SAGEConv(5, 4, "sum"), KeyError, "aggregator_type must be one of"),
        (lambda: LAYERS["gcn"]()(layer, x, weight=torch.ones(5, 4)), ValueError, "weight=False"),
        (lambda: hetero(typed.sampled_subgraphs[0], by_type), KeyError, "no layer for the edge type"),
        (lambda: hetero(typed.sampled_subgraphs[0], {("item", "x"): x}), KeyError, "dict by node type"),
        (lambda: HeteroLinear({"a": 5}, 2)({"b": x}), KeyError, "no type 'b'"),
    ]:
        with pytest.raises(error, match=message):
            call()
