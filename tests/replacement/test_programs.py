"""Programs that import DGL as GraphBolt's examples do, and run without it."""

import functools

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.usefixtures("without_dgl")
COUNT, CLASSES = 120, 3


def communities():
    """Labels, edges within each label, and features that tell the labels apart only on average."""
    torch.manual_seed(0)
    labels, sources = torch.arange(COUNT) % CLASSES, torch.randint(COUNT, (1200,))
    destinations = (sources + CLASSES * torch.randint(COUNT, (1200,))) % COUNT
    return labels, torch.stack([sources, destinations]), F.one_hot(labels).float() + 0.8 * torch.randn(COUNT, CLASSES)


def last_loss(model, loader, loss_of, epochs):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(epochs):
        losses = []
        for data in loader:
            loss = loss_of(data)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


def forward(convs, data):
    h = data.node_features["feat"]
    for conv, block in zip(convs, data.blocks):
        assert len(h) == block.num_src_nodes()
        h = conv(block.to(h.device), h)
    return h


@pytest.mark.parametrize("name", ["seed_nodes", "seeds"])
def test_node_classification(name):
    import dgl
    import dgl.graphbolt as gb
    import dgl.nn as dglnn

    dgl.seed(0)
    labels, ends, features = communities()
    store = gb.BasicFeatureStore({("node", None, "feat"): gb.TorchBasedFeature(features)})
    pipe = gb.ItemSampler(gb.ItemSet((torch.arange(COUNT), labels), names=(name, "labels")), 40, shuffle=True)
    pipe = pipe.sample_neighbor(gb.from_edges(ends), [5, 5]).fetch_feature(store, node_feature_keys=["feat"])
    convs = torch.nn.ModuleList([dglnn.SAGEConv(CLASSES, 8, aggregator_type="mean"), dglnn.GraphConv(8, CLASSES)])
    assert last_loss(convs, gb.DataLoader(pipe), lambda d: F.cross_entropy(forward(convs, d), d.labels), 8) < 0.2


def test_link_prediction():
    import dgl.nn.pytorch as dglnn
    from dgl import graphbolt as gb

    _, ends, features = communities()
    graph, store = gb.from_edges(ends), gb.BasicFeatureStore({("node", None, "feat"): gb.TorchBasedFeature(features)})
    pipe = gb.ItemSampler(gb.ItemSet(ends.T[:400], names="seeds"), 100, shuffle=True, seed=0)
    pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, [5, 5])
    pipe = pipe.transform(functools.partial(gb.exclude_seed_edges, include_reverse_edges=True))
    convs = torch.nn.ModuleList([dglnn.SAGEConv(CLASSES, 8, "mean"), dglnn.SAGEConv(8, CLASSES, "mean")])

    def loss_of(data):
        h, (sources, destinations) = forward(convs, data), data.compacted_seeds.T
        return F.binary_cross_entropy_with_logits((h[sources] * h[destinations]).sum(1), data.labels)

    assert last_loss(convs, gb.DataLoader(pipe.fetch_feature(store, ["feat"])), loss_of, 16) < 0.65  # guessing: 0.69


def test_relational_convolution_with_embeddings():
    import dgl
    import dgl.graphbolt as gb
    import dgl.nn as dglnn
    from dgl.nn import HeteroEmbedding

    class Layer(torch.nn.Module):
        def __init__(self, relations, width):
            super().__init__()
            self.conv = dglnn.HeteroGraphConv(
                {name: dglnn.GraphConv(width, CLASSES, norm="right", weight=False, bias=False) for name in relations},
                aggregate="sum",
            )
            self.weights = torch.nn.ModuleDict({name: torch.nn.Linear(width, CLASSES, False) for name in relations})
            self.loop = torch.nn.Linear(width, CLASSES)

        def forward(self, g, inputs):
            g = g.local_var()
            own = {kind: h[: g.number_of_dst_nodes(kind)] for kind, h in inputs.items()}
            hs = self.conv(g, inputs, mod_kwargs={name: {"weight": w.weight.T} for name, w in self.weights.items()})
            return {kind: h + self.loop(own[kind]) for kind, h in hs.items()}

    labels, ends, features = communities()
    graph = gb.from_edges({"author:writes:paper": ends, "paper:by:author": ends.flip(0), "paper:cites:paper": ends})
    store = gb.BasicFeatureStore({("node", "paper", "feat"): gb.TorchBasedFeature(features)})
    items = gb.HeteroItemSet({"paper": gb.ItemSet((torch.arange(COUNT), labels), names=("seeds", "labels"))})
    pipe = gb.ItemSampler(items, 40, shuffle=True, seed=0).sample_neighbor(graph, [torch.full((3,), 5)] * 2)
    embed = HeteroEmbedding({"author": torch.tensor(COUNT)}, CLASSES)
    layers = [Layer(["writes", "by", "cites"], CLASSES) for _ in range(2)]

    def loss_of(data):
        blocks = [block.to("cpu") for block in data.blocks]
        assert blocks[0].srctypes == ["author", "paper"]
        h = {**embed({"author": blocks[0].srcdata[dgl.NID]["author"]}), "paper": data.node_features["paper", "feat"]}
        for layer, block in zip(layers, blocks):
            h = layer(block, h)
        return F.cross_entropy(h["paper"], data.labels["paper"])

    loader = gb.DataLoader(pipe.fetch_feature(store, {"paper": ["feat"]}))
    assert last_loss(torch.nn.ModuleList([embed, *layers]), loader, loss_of, 8) < 0.2
