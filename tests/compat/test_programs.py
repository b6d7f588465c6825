"""Whole programs, written the way that GraphBolt's users write them."""

import functools

import pytest
import torch
import torch.nn.functional as F

import gbpipes as gb

dgl = pytest.importorskip("dgl")
dglnn = pytest.importorskip("dgl.nn")
COUNT, CLASSES = 120, 3


@pytest.fixture
def world():
    """Three communities, whose features tell them apart only on average."""
    torch.manual_seed(0)
    labels, sources = torch.arange(COUNT) % CLASSES, torch.randint(COUNT, (1200,))
    destinations = (sources + CLASSES * torch.randint(COUNT, (1200,))) % COUNT
    features = F.one_hot(labels).float() + 0.8 * torch.randn(COUNT, CLASSES)
    graph = gb.from_dglgraph(dgl.graph((sources, destinations)), is_homogeneous=True)
    store = gb.BasicFeatureStore({("node", None, "feat"): gb.TorchBasedFeature(features)})
    convs = torch.nn.ModuleList([dglnn.SAGEConv(CLASSES, 8, "mean"), dglnn.SAGEConv(8, CLASSES, "mean")])
    return graph, store, labels, torch.stack([sources, destinations], 1), convs


def train(convs, loader, loss_of, epochs):
    """The mean loss of each epoch."""
    optimizer, means = torch.optim.Adam(convs.parameters(), 0.03), []
    for _ in range(epochs):
        losses = []
        for data in loader:
            h = data.node_features["feat"]
            for conv, block in zip(convs, data.blocks):
                h = conv(block, h)
            loss = loss_of(h, data)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
    return means


@pytest.mark.parametrize("name", ["seed_nodes", "seeds"])
def test_node_classification_with_layerwise_inference(world, name):
    graph, store, labels, _, convs = world
    train_set, test_set = (
        gb.ItemSet((ids, labels[ids]), names=(name, "labels")) for ids in torch.arange(COUNT).chunk(2)
    )

    def loader(items, fanouts, shuffle):
        pipe = gb.ItemSampler(items, batch_size=20, shuffle=shuffle, drop_last=False)
        pipe = pipe.copy_to(device="cpu", **({"extra_attrs": [name]} if name == "seed_nodes" else {}))
        pipe = pipe.sample_layer_neighbor(graph.to("cpu"), fanouts).fetch_feature(store, node_feature_keys=["feat"])
        return gb.DataLoader(pipe, num_workers=2)

    train(convs, loader(train_set, [torch.LongTensor([5])] * 2, True), lambda h, d: F.cross_entropy(h, d.labels), 8)
    everyone = loader(gb.ItemSet(torch.tensor(graph.total_num_nodes), names=name), [-1], False)
    for conv, width in zip(convs, (8, CLASSES)):
        y = torch.empty(graph.total_num_nodes, width)
        for data in everyone:
            seeds = getattr(data, name)
            y[seeds[0] : seeds[-1] + 1] = conv(data.blocks[0], data.node_features["feat"]).detach()
        store.update("node", None, "feat", y)
    assert (y[test_set._items[0]].argmax(1) == test_set._items[1]).float().mean() > 0.9


@pytest.mark.parametrize("name", ["node_pairs", "seeds"])
def test_link_prediction(world, name):
    graph, store, _, pairs, convs = world
    pipe = gb.ItemSampler(gb.ItemSet(pairs[:400], names=name), batch_size=100, shuffle=True)
    pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, [5, 5])
    pipe = pipe.transform(functools.partial(gb.exclude_seed_edges, include_reverse_edges=True))
    pipe = pipe.fetch_feature(store, node_feature_keys=["feat"]).copy_to(torch.device("cpu"))

    def loss_of(h, data):
        ends, labels = data.node_pairs_with_labels if name == "node_pairs" else (data.compacted_seeds.T, data.labels)
        return F.binary_cross_entropy_with_logits((h[ends[0]] * h[ends[1]]).sum(1), labels)

    assert train(convs, gb.DataLoader(pipe), loss_of, 16)[-1] < 0.65  # guessing gives log 2, which is 0.69
