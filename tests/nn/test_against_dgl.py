"""Each layer's outputs and gradients beside those of DGL's, whose ``state_dict`` it loads."""

import pytest
import torch

import gbpipes as gb
from gbpipes.batch.light_block import Block
from tests.nn.batches import EDGE_TYPES, sampled

dgl = pytest.importorskip("dgl")
theirs = pytest.importorskip("dgl.nn")

ANY_DEGREE = {"allow_zero_in_degree": True}
LAYERS = {
    **{f"sage {kind}": ("SAGEConv", (5, 4, kind), {}) for kind in ("mean", "gcn", "pool", "lstm")},
    "sage, bare": ("SAGEConv", (5, 4, "gcn"), {"bias": False, "norm": torch.tanh, "activation": torch.exp}),
    **{f"gcn {norm}": ("GraphConv", (5, 6, norm), ANY_DEGREE) for norm in ("both", "right", "left", "none")},
    "gcn, narrowing": ("GraphConv", (5, 1), {"activation": torch.tanh, **ANY_DEGREE}),
    "gcn, bare": ("GraphConv", (5, 5), {"weight": False, "bias": False, **ANY_DEGREE}),
    "gat": ("GATConv", (5, 6, 3), {"negative_slope": 0.4, "activation": torch.tanh, **ANY_DEGREE}),
    "gat, narrowing": ("GATConv", (5, 1, 2), {"bias": False, **ANY_DEGREE}),
    "gat, mapped residual": ("GATConv", (5, 6, 2), {"residual": True, **ANY_DEGREE}),
    "gat, plain residual": ("GATConv", (5, 5, 1), {"residual": True, **ANY_DEGREE}),
}


def twins(make):
    """DGL's module, with no parameter left at zero, and ours with its state."""
    torch.manual_seed(0)
    original, ours = make(theirs).double(), make(gb.nn).double()
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(original.state_dict())
    assert list(ours.state_dict()) == list(original.state_dict())
    return original, ours


def named(name):
    kind, arguments, options = LAYERS[name]
    return twins(lambda nn: getattr(nn, kind)(*arguments, **options))


def gradients(module, out, *inputs):
    loss = sum(part.sin().sum() for part in (out.values() if isinstance(out, dict) else [out]))
    given = [*module.parameters(), *inputs]
    return out, torch.autograd.grad(loss, given, allow_unused=True, materialize_grads=True)


def table(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_a_padded_layer_and_both_kinds_of_block(name, weighted):
    (original, ours), plain, padded = named(name), sampled(), sampled(padded=True)
    features, weights, columns = table(40, 5), table(100), len(plain.sampled_subgraphs[0].original_column_node_ids)

    def run(module, graph, batch):
        options = {"edge_weight": weights[batch.sampled_subgraphs[0].original_edge_ids]} if weighted else {}
        return gradients(module, module(graph, features[batch.input_nodes], **options)[:columns], features, weights)

    wanted, layer = run(original, plain.blocks[0], plain), plain.sampled_subgraphs[0]
    assert (layer.sampled_csc.indptr.diff() == 0).any()
    for graph in (layer, Block(layer), plain.blocks[0]):
        torch.testing.assert_close(run(ours, graph, plain), wanted)
    for graph in (padded.sampled_subgraphs[0], padded.blocks[0]):
        torch.testing.assert_close(run(ours, graph, padded), wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_a_dgl_graph_whose_edges_are_in_another_order(name):
    original, ours = named(name)
    graph, x, weights = dgl.graph(tuple(torch.randint(9, (2, 30))), num_nodes=9), table(9, 5), table(30)
    results = [gradients(module, module(graph, x, edge_weight=weights), x, weights) for module in (ours, original)]
    torch.testing.assert_close(*results)
    if name.startswith("gat"):
        torch.testing.assert_close(*(module(graph, x, weights, get_attention=True) for module in (ours, original)))


@pytest.mark.parametrize("name", ["sage mean", "sage pool", "gcn both", "gat", "gat, narrowing"])
def test_features_with_further_dimensions(name):
    (original, ours), batch = named(name), sampled()
    x = table(len(batch.input_nodes), 2, 5)
    torch.testing.assert_close(*(gradients(module, module(batch.blocks[0], x), x) for module in (ours, original)))


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.SAGEConv((5, 3), 4, "mean"),
        lambda nn: nn.SAGEConv((5, 3), 4, "lstm"),
        lambda nn: nn.GATConv((5, 3), 4, 2, residual=True, **ANY_DEGREE),
        lambda nn: nn.GraphConv(5, 4, **ANY_DEGREE),
    ],
)
def test_rows_and_columns_with_features_of_their_own(make):
    (original, ours), (block, _) = twins(make), sampled().blocks
    pair = table(block.num_src_nodes(), 5), table(block.num_dst_nodes(), 3)
    torch.testing.assert_close(*(gradients(module, module(block, pair), *pair) for module in (ours, original)))


@pytest.mark.parametrize("aggregate", ["sum", "mean", "max", "min", "stack", lambda parts, name: parts[-1] * len(name)])
def test_typed_layers(aggregate):
    def make(nn):
        mods = {"likes": nn.SAGEConv(5, 4, "mean"), ("item", "near", "item"): nn.GraphConv(5, 4)}
        return nn.HeteroGraphConv(mods | {"liked": nn.GraphConv(5, 4, "right", weight=False)}, aggregate)

    (original, ours), plain, padded = twins(make), sampled(typed=True), sampled(typed=True, padded=True)
    features, weight = {"user": table(40, 5), "item": table(40, 5)}, table(5, 4)
    columns = plain.sampled_subgraphs[0].original_column_node_ids

    def run(module, graph, batch):
        x = {name: features[name][ids] for name, ids in batch.input_nodes.items()}
        out = module(graph, x, mod_kwargs={"liked": {"weight": weight}})
        return gradients(module, {name: out[name][: len(columns[name])] for name in out}, weight, *features.values())

    wanted = run(original, plain.blocks[0], plain)
    assert set(wanted[0]) == {"user", "item"} and len(plain.blocks[0].etypes) == len(EDGE_TYPES)
    for batch in (plain, padded):
        for graph in (batch.sampled_subgraphs[0], Block(batch.sampled_subgraphs[0]), batch.blocks[0]):
            torch.testing.assert_close(run(ours, graph, batch), wanted)


def test_edge_types_whose_nodes_have_no_input_are_passed_over():
    original, ours = twins(lambda nn: nn.HeteroGraphConv({"near": nn.GraphConv(5, 4)}))
    batch = sampled(typed=True)
    x = {"item": table(len(batch.input_nodes["item"]), 5)}
    torch.testing.assert_close(ours(batch.sampled_subgraphs[0], x), original(batch.blocks[0], x))


def test_embeddings_and_linear_maps_by_type():
    original, ours = twins(lambda nn: nn.HeteroEmbedding({"a": torch.tensor(3), ("a", "r", "a"): 2}, 4))
    ids = {"a": torch.tensor([2, 0]), ("a", "r", "a"): torch.tensor([1])}
    torch.testing.assert_close(gradients(ours, ours(ids)), gradients(original, original(ids)))
    torch.testing.assert_close(ours.weight, original.weight)
    original, ours = twins(lambda nn: nn.HeteroLinear({"a": 3, ("a", "r", "a"): 2}, 4))
    x = {"a": table(2, 3), ("a", "r", "a"): table(5, 2)}
    torch.testing.assert_close(gradients(ours, ours(x)), gradients(original, original(x)))


@pytest.mark.parametrize("name", LAYERS)
def test_new_weights_are_drawn_as_dgl_draws_them(name):
    kind, arguments, options = LAYERS[name]
    states = []
    for nn in (gb.nn, theirs):
        torch.manual_seed(0)
        states.append(getattr(nn, kind)(100, 100, *arguments[2:], **options).state_dict())
    spreads = [{key: value.std() for key, value in state.items()} for state in states]
    torch.testing.assert_close(*spreads, rtol=0.25, atol=0)


def test_typed_results_come_in_the_same_order():
    original, ours = twins(
        lambda nn: nn.HeteroGraphConv({name.split(":")[1]: nn.SAGEConv(5, 4, "mean") for name in EDGE_TYPES})
    )
    batch = sampled(typed=True)
    x = {name: table(len(ids), 5) for name, ids in batch.input_nodes.items()}
    for graph in (batch.sampled_subgraphs[0], batch.blocks[0]):
        assert list(ours(graph, x)) == list(original(batch.blocks[0], x)) == ["item", "user"]
