"""The training workloads: one program for gbpipes and for GraphBolt 2.1 with DGL's layers."""

import dataclasses

import torch
import torch.nn.functional as F
from cases import EDGE_TYPES, Case, graphbolt_pipe
from graphs import FEATURES

CLASSES, HEADS = 47, 4


@dataclasses.dataclass(frozen=True)
class Workload:
    case: Case
    width: int
    layer: str = "sage"


_PRODUCTS = ("products", "features")
WORKLOADS = {
    "large": Workload(Case(_PRODUCTS), 256),
    "small": Workload(Case(_PRODUCTS, fanouts=(10, 10)), 128),
    "gat": Workload(Case(_PRODUCTS, fanouts=(10, 10)), 128, "gat"),
    "typed": Workload(Case(("typed", "features"), 0.25, fanouts=(5, 5)), 128, "typed"),
}


class Model(torch.nn.Module):
    """Mean GraphSAGE, GAT, or GraphSAGE for each edge type, with ReLU between the layers."""

    def __init__(self, nn, workload):
        super().__init__()
        self.kind = workload.layer
        self.widths = [FEATURES, *[workload.width] * (len(workload.case.fanouts) - 1), CLASSES]
        self.layers = torch.nn.ModuleList(self.layer(nn, *sizes) for sizes in zip(self.widths, self.widths[1:]))

    def layer(self, nn, given, made):
        if self.kind == "gat":
            heads = 1 if made == CLASSES else HEADS
            return nn.GATConv(given, made // heads, heads, allow_zero_in_degree=True)
        if self.kind == "typed":
            return nn.HeteroGraphConv({name.split(":")[1]: nn.SAGEConv(given, made, "mean") for name in EDGE_TYPES})
        return nn.SAGEConv(given, made, "mean")

    def forward(self, layers, features):
        typed = self.kind == "typed"
        x = {name: rows for (name, _), rows in features.items()} if typed else features["x"]
        for i, (conv, layer) in enumerate(zip(self.layers, layers)):
            if i:
                x = {name: F.relu(rows) for name, rows in x.items()} if typed else F.relu(x)
            x = conv(layer, x) if typed else conv(layer, x).flatten(1)
        return x["a"] if typed else x


def steps(library, workload, arrays, workers=None):
    """Endless training steps: load a batch, forward, backward and Adam. Each yields its batch."""
    if library == "gbpipes":
        import gbpipes as gb
        from gbpipes import nn
    else:
        import dgl.graphbolt as gb
        from dgl import nn
    pipe = graphbolt_pipe(gb, workload.case, arrays, old=library == "gb21")
    loader, model = gb.DataLoader(pipe, workers) if library == "gbpipes" else gb.DataLoader(pipe), Model(nn, workload)
    optimizer, labels = torch.optim.Adam(model.parameters()), torch.arange(workload.case.seeds) % CLASSES
    while True:
        for batch in loader:
            optimizer.zero_grad()
            out = model(batch.sampled_subgraphs if library == "gbpipes" else batch.blocks, batch.node_features)
            F.cross_entropy(out[: len(labels)], labels).backward()
            optimizer.step()
            yield batch


def products_alone(workload, arrays):
    """Endless repeats of the matrix products of one GraphSAGE step, into memory that is already there."""
    batch = next(steps("gbpipes", workload, arrays))
    widths, products = [FEATURES, *[workload.width] * (len(workload.case.fanouts) - 1), CLASSES], []
    for i, layer in enumerate(batch.sampled_subgraphs):
        columns, given, made = len(layer.original_column_node_ids), 2 * widths[i], widths[i + 1]
        x, weight, grad = torch.rand(columns, given), torch.rand(made, given), torch.rand(columns, made)
        products += [(x, weight.T), (grad.T, x), (grad, weight)][: 3 if i else 2]
    results = [left @ right for left, right in products]
    while True:
        for (left, right), out in zip(products, results):
            torch.mm(left, right, out=out)
        yield batch
