"""What the layers do beyond agreeing with DGL's: compiling, autocast and errors."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune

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
    assert len(conv(first.sampled_subgraphs[0], torch.ones(9, 1))) == len(conv(first.blocks[0], torch.ones(9, 1))) == 6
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


@pytest.mark.parametrize("name", LAYERS)
def test_torch_func_gives_the_gradients_of_each_input(name):
    torch.manual_seed(0)
    conv, batch = LAYERS[name](), sampled()
    layer, inputs = batch.sampled_subgraphs[0], torch.randn(2, len(batch.input_nodes), 5)

    def loss(parameters, x):
        return torch.func.functional_call(conv, parameters, (layer, x)).sin().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(conv.named_parameters()), inputs)
    for i, x in enumerate(inputs):
        wanted = step(conv, conv, layer, x)[1]
        torch.testing.assert_close([part[i] for part in found.values()], wanted, atol=1e-4, rtol=1e-4)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, 2 * self.weight, self.bias)


@pytest.mark.parametrize("change", ["replace", "prune"])
@pytest.mark.parametrize("make", [LAYERS["sage"], LAYERS["pool"], LAYERS["gat"], lambda: SAGEConv(5, 4, "gcn")])
def test_a_linear_part_that_is_more_than_its_weight_is_called(make, change):
    torch.manual_seed(0)
    conv, batch = make(), sampled()
    layer, x, doubled = batch.sampled_subgraphs[0], torch.randn(len(batch.input_nodes), 5), copy.deepcopy(conv)
    for name, part in conv.named_children():
        if isinstance(part, torch.nn.Linear):
            getattr(doubled, name).weight.data *= 2
            if change == "replace":
                part.__class__ = Doubled
            else:
                prune.identity(part, "weight").weight_orig.data *= 2
    for feat in (x, (x, torch.randn(len(layer.original_column_node_ids), 5))):
        torch.testing.assert_close(conv(layer, feat), doubled(layer, feat), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [lambda: GraphConv(1, 1), lambda: SAGEConv(1, 1, "gcn")])
def test_a_hub_does_not_overflow_float16(make):
    torch.manual_seed(0)
    hub = gb.CSCFormatBase(torch.tensor([0, 70_000]).int(), torch.arange(70_000).int())
    conv, x = make(), torch.ones(70_000, 1)
    wanted = conv(hub, (x, x[:1])).half()
    torch.testing.assert_close(conv.half()(hub, (x.half(), x[:1].half())), wanted, atol=0, rtol=0.01)


@pytest.mark.parametrize("conv", [GATConv(2, 2, 1), GraphConv(2, 2), SAGEConv(2, 2, "lstm"), SAGEConv(2, 2, "mean")])
def test_offsets_that_fall_are_refused(conv):
    csc, x = gb.CSCFormatBase(torch.tensor([0, 50_000_000, 3]).int(), torch.tensor([0, 1, 1]).int()), torch.ones(2, 2)
    with pytest.raises(ValueError, match="indptr must rise"):
        conv(csc, (x, x))
    with pytest.raises(ValueError, match="indptr must rise"):
        torch.func.grad(lambda x: gb.aggregate(csc, x).sum())(x)


def test_a_bias_of_one_number_serves_every_output_of_many_rows(monkeypatch):
    monkeypatch.setattr("gbpipes.kernels.cpu.matmul.faster_than_torch", lambda: True)
    loops, conv = gb.CSCFormatBase(torch.arange(1025).int(), torch.arange(1024).int()), GraphConv(2, 1, weight=False)
    torch.nn.init.ones_(conv.bias)
    assert (conv(loops, torch.ones(1024, 2), weight=torch.ones(2, 64)) == 3).all()


def test_mistakes_are_named():
    batch, typed = sampled(), sampled(typed=True)
    (layer, second), x = batch.sampled_subgraphs, torch.randn(len(batch.input_nodes), 5)
    by_type = {name: torch.randn(len(ids), 5) for name, ids in typed.input_nodes.items()}
    sage, hetero = SAGEConv(5, 4, "mean"), HeteroGraphConv({"near": GraphConv(5, 4)})
    for call, error, message in [
        (lambda: GATConv(5, 4, 1, negative_slope=float("nan")), ValueError, "negative_slope must be a number"),
        (lambda: GATConv(5, 4, 1)(layer, x, None, "no"), TypeError, "get_attention must be True or False"),
        (lambda: hetero(typed.blocks[0], by_type, mod_kwargs={"edge_weight": x}), KeyError, "by edge type"),
        (lambda: hetero(typed.blocks[0], by_type, mod_args={"near": x}), TypeError, "must be a tuple of arguments"),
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
