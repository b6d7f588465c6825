"""`gbpipes.nn` in a captured step, against eager training on the CPU."""

import copy

import pytest
import torch

import gbpipes as gb
from tests.nn.batches import EDGE_TYPES, sampled


class Typed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = gb.nn.HeteroEmbedding({"user": 40, "item": 40}, 4)
        self.conv = gb.nn.HeteroGraphConv({name: gb.nn.SAGEConv(4, 2, "mean") for name in EDGE_TYPES[:2]})
        self.conv.mods[EDGE_TYPES[2]] = gb.nn.SAGEConv(4, 2, "gcn")
        self.out = gb.nn.HeteroLinear({"user": 2, "item": 2}, 2)

    def forward(self, layer, _):
        return self.out(self.conv(layer, self.embed(layer.original_row_node_ids)))["item"]


LAYERS = {
    "mean": lambda: gb.nn.SAGEConv(4, 2, "mean"),
    "pool": lambda: gb.nn.SAGEConv(4, 2, "pool"),
    "gcn": lambda: gb.nn.GraphConv(4, 2),
    "gat": lambda: gb.nn.GATConv(4, 2, 2),
    "typed": Typed,
}


def train(model, layer, inputs, device):
    model, layer = copy.deepcopy(model).to(device), copy.deepcopy(layer).to(device)
    optimizer, calls = torch.optim.SGD(model.parameters(), lr=0.1), []

    def step(layer, x):
        calls.append(None)
        optimizer.zero_grad()
        loss = model(layer, x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    captured = gb.capture(step, optimizers=[optimizer])
    losses = [captured(layer, x.to(device)) for x in inputs]
    return [tensor.detach().cpu() for tensor in (*losses, *model.parameters())], len(calls)


@pytest.mark.parametrize("name", LAYERS)
def test_a_captured_layer_trains_as_on_the_cpu(cuda, name):
    if name == "typed":
        layer, rows = sampled(typed=True, padded=True).sampled_subgraphs[-1], 1
    else:  # every real column has an edge, so the layers' own check passes
        graph = gb.from_edges(torch.stack([torch.randint(20, (60,)), torch.arange(60) % 20]))
        pipe = gb.ItemSampler(gb.ItemSet(torch.arange(4), names="seeds"), 4).sample_neighbor(graph, [2])
        (layer,) = next(iter(pipe.pad_to_fixed_size("worst_case"))).sampled_subgraphs
        rows = len(layer.original_row_node_ids)
    model, inputs = LAYERS[name](), [torch.randn(rows, 4) for _ in range(6)]
    (actual, calls), (expected, _) = (train(model, layer, inputs, device) for device in ("cuda", "cpu"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert calls < len(inputs)
