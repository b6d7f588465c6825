# %% [markdown]
# # Node classification
#
# We train GraphSAGE to tell which community each node belongs to. The graph may be far too large for one forward
# pass, so each step sees only a batch of *seeds* and a sample of their neighbours.
#
#     python node_classification.py                   # a generated graph
#     python node_classification.py --data cora.npz   # a real one, with the arrays that `read` names

# %%
import argparse

import numpy as np
import torch
import torch.nn.functional as F

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a .npz file of edges, sparse features, labels and splits")
options, _ = parser.parse_known_args()
torch.manual_seed(0)  # this also seeds every pipe that has no seed of its own

# %% [markdown]
# ## A graph, features and labels
#
# The graph holds only who points at whom. Features live beside it, in a store, so that they can later move to a
# disk or a GPU on their own. Ours are so noisy that a node alone says little about its class, but most of its
# neighbours share that class.


# %%
def generate(count=4000, classes=5):
    labels = torch.arange(count) % classes
    sources = torch.randint(count, (6 * count,))
    hops = torch.randint(count, sources.shape)
    hops -= (hops % classes) * (torch.rand(hops.shape) < 0.7)  # a multiple of `classes` stays in the class
    graph = gb.from_edges((sources, (sources + hops) % count), count, undirected=True)
    feature = gb.TorchBasedFeature(0.6 * F.one_hot(labels, 16) + torch.randn(count, 16))
    split = gb.split_nodes(count, (0.25, 0.25, 0.5))
    return graph, feature, labels, split.train, split.test


def read(path):
    file = np.load(path)
    words = gb.SparseFeature((file["feat_indptr"], file["feat_indices"], None), int(file["feat_shape"][1]))
    labels, train, test = (torch.from_numpy(file[name]).long() for name in ("labels", "train_idx", "test_idx"))
    return gb.from_edges(file["edge_index"], len(labels)), words, labels, train, test


graph, feature, labels, train_ids, test_ids = read(options.data) if options.data else generate()
store = gb.BasicFeatureStore({("node", None, "feat"): feature})

# %% [markdown]
# ## The pipe
#
# Each stage adds to the batch. `ItemSampler` cuts the training nodes into seeds and labels. `sample_neighbor` picks up
# to 10 in-edges of each seed, then 10 of every node so far. `fetch_feature` reads the rows of all those nodes. The
# loader runs several batches at once, and gives the same ones as a plain loop would.

# %%
items = gb.ItemSet((train_ids, labels[train_ids]), names=("seeds", "labels"))
pipe = gb.ItemSampler(items, batch_size=64, shuffle=True).sample_neighbor(graph, [10, 10])
loader = gb.DataLoader(pipe.fetch_feature(store, node_feature_keys=["feat"]))

for number, layer in enumerate(next(iter(loader)).sampled_subgraphs):
    rows, columns = len(layer.original_row_node_ids), len(layer.original_column_node_ids)
    print(f"layer {number}: {len(layer.sampled_csc.indices)} edges from {rows} rows to {columns} columns")

# %% [markdown]
# ## The model
#
# Layer 0 is the outermost hop, so the layers come in the order in which a model needs them. Each turns a tensor
# over its *rows* into a smaller one over its *columns*, which are the first of those rows. The last layer's columns
# are the seeds.
#
# The layers of `gb.nn` read a sampled layer as it is. For one of your own, `gb.aggregate(layer, x)` gives the mean of
# each column's neighbours, and PyG's layers take `layer.to_sparse()` in place of `edge_index`.

# %%
model = torch.nn.ModuleList(
    [
        gb.nn.SAGEConv(feature.size()[0], 64, "mean", activation=F.relu),
        gb.nn.SAGEConv(64, int(labels.max()) + 1, "mean", feat_drop=0.5),
    ]
)

# %% [markdown]
# ## Training
#
# Each pass over the loader is a new epoch, with a new order and new neighbours.

# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
for epoch in range(1, 11):
    total = 0
    for batch in loader:
        x = batch.node_features["feat"]
        for conv, layer in zip(model, batch.sampled_subgraphs):
            x = conv(layer, x)
        loss = F.cross_entropy(x, batch.labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.3f}")

# %% [markdown]
# ## Testing
#
# A test should not depend on the luck of a sample. `layerwise_inference` uses every edge, but goes one layer and one
# batch at a time, so it needs little memory.

# %%
predictions = gb.layerwise_inference(graph, feature, model).argmax(1)
print(f"test accuracy: {(predictions == labels)[test_ids].float().mean():.1%}")
