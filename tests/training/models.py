"""PyG's six standard models, and harnesses that return (output, loss) as the stepper asks."""

import pytest
import torch

import gbpipes as gb
from tests.padding.pipelines import EDGE_TYPES, WIDTH, ends, typed

nn = pytest.importorskip("torch_geometric.nn")

NAMES = ("GCN", "GraphSAGE", "GIN", "GAT", "PNA", "EdgeCNN")


def pyg_model(name, sizes, degrees, **options):
    """Two layers, without the options that add or remove edges, which would also hide misplaced padding."""
    torch.manual_seed(0)
    own = {
        "GCN": {"normalize": False},
        "GAT": {"add_self_loops": False},
        "PNA": {"aggregators": ["sum", "mean"], "scalers": ["linear"], "deg": degrees.long().bincount()},
    }
    return getattr(nn, name)(sizes[0], sizes[1], 2, sizes[2], **{**own.get(name, {}), **options})


class TypedModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convs = torch.nn.ModuleList(
            nn.HeteroConv({gb.etype_str_to_tuple(key): nn.SAGEConv(*sizes) for key in EDGE_TYPES})
            for sizes in [(WIDTH, 8), (8, 3)]
        )

    def forward(self, x, edge_index):
        return self.convs[1]({key: rows.relu() for key, rows in self.convs[0](x, edge_index).items()}, edge_index)


class Harness(torch.nn.Module):
    """Runs a model on a MiniBatch, layer by layer or in its flat form, for the seeds' classes or links' scores."""

    def __init__(self, model, flat):
        super().__init__()
        self.model, self.flat = model, flat

    def forward(self, batch):
        if self.flat:
            flat = batch if isinstance(batch, gb.FlatBatch) else batch.to_flat()
            x = {key: rows.to(self.dtype) for key, rows in typed(flat.x).items()}
            out, seeds = typed(self.model(x.get(None, x), flat.edge_index)), typed(flat.compacted_seeds)
        else:
            out, seeds = self.by_layer(batch), typed(batch.compacted_seeds)
            seeds = typed(batch.seeds) if batch.compacted_seeds is None else seeds
        masks = None if batch.seeds_mask is None else typed(batch.seeds_mask)
        if next(iter(seeds.values())).ndim == 1:
            out = {key: out[key][rows] if self.flat else out[key] for key, rows in seeds.items()}
            return out, gb.masked_cross_entropy(out, typed(batch.labels), masks)
        scores = {k: (out[ends(k)[0]][rows[:, 0]] * out[ends(k)[1]][rows[:, 1]]).sum(1) for k, rows in seeds.items()}
        old = batch.labels is None  # then padded positives lie between the real positives and negatives
        labels = batch.node_pairs_with_labels[1] if old else batch.labels
        labels = {key: values.to(self.dtype) for key, values in typed(labels).items()}  # the loss takes their dtype
        return None if old else scores, gb.masked_binary_cross_entropy_with_logits(scores, labels, masks)

    @property
    def dtype(self):
        return next(self.parameters()).dtype

    def by_layer(self, batch):
        x = {key[0] if key != "x" else None: rows.to(self.dtype) for key, rows in batch.node_features.items()}
        for i, (conv, layer) in enumerate(zip(self.model.convs, batch.sampled_subgraphs)):
            x = {key: rows.relu() if i else rows for key, rows in x.items()}
            pair, edge_index, size = layer.to_pyg(x.get(None, x))
            if None not in x:
                x = self.typed_layer(conv, pair, edge_index)
            elif isinstance(conv, (nn.GCNConv, nn.PNAConv)):  # these refuse a pair
                x = {None: conv(pair[0], edge_index)[: size[1]]}
            else:
                x = {None: conv(pair, edge_index)}
        return x

    @staticmethod
    def typed_layer(conv, pair, edge_index):
        out = {}
        for key, edges in edge_index.items():
            source, destination = ends(key)
            part = conv.convs[gb.etype_str_to_tuple(key)]((pair[0][source], pair[1][destination]), edges)
            out[destination] = out.get(destination, 0) + part
        return out
