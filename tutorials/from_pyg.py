# %% [markdown]
# # A PyG program, with one import changed
#
# We train PyG's own `GraphSAGE` on a citation graph. The only line that is not plain PyG is the import of the loader,
# and it needs neither pyg-lib nor torch-sparse.
#
#     python from_pyg.py                          # a generated graph
#     python from_pyg.py --data cora.npz          # Cora, with the arrays that `read` names
#     python from_pyg.py --data cora.npz --pyg    # the same with PyG's loader, where pyg-lib is installed

# %%
import argparse
import statistics

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a .npz file of edges, sparse features, labels and splits")
parser.add_argument("--pyg", action="store_true", help="use PyG's loader")
parser.add_argument("--runs", type=int, default=1, help="how many seeds to train with")
options, _ = parser.parse_known_args()

if options.pyg:
    from torch_geometric.loader import NeighborLoader
else:
    from gbpipes.pyg import NeighborLoader

# %% [markdown]
# ## The data
#
# An ordinary `Data`. With PyG's datasets this cell is `data = Planetoid(root, "Cora")[0]`.


# %%
def generate(count=600, classes=4):
    torch.manual_seed(0)
    y, sources = torch.arange(count) % classes, torch.randint(count, (5 * count,))
    hops = torch.randint(count, sources.shape)
    hops -= (hops % classes) * (torch.rand(hops.shape) < 0.8)  # a multiple of `classes` stays in the class
    edges = torch.stack([sources, (sources + hops) % count])
    x = 0.7 * F.one_hot(y, 16) + torch.randn(count, 16)
    return Data(x, torch.cat([edges, edges.flip(0)], 1), y=y), torch.randperm(count).split([128, 128, count - 256])


def read(path):
    file = {name: torch.from_numpy(array) for name, array in np.load(path).items() if array.dtype.kind in "iu"}
    x = torch.zeros(file["feat_shape"].tolist())
    x[torch.repeat_interleave(file["feat_indptr"].long().diff()), file["feat_indices"].long()] = 1
    data = Data(F.normalize(x, p=1), file["edge_index"].long(), y=file["labels"].long())
    return data, [file[f"{part}_idx"].long() for part in ("train", "val", "test")]


data, (train_ids, validation_ids, test_ids) = read(options.data) if options.data else generate()

# %% [markdown]
# ## Training
#
# A batch is a `Data` whose first `batch_size` nodes are the seeds. The others follow hop by hop, and with the counts
# of each hop the model leaves out the rows that a later layer no longer needs.


# %%
def train(seed, epochs):
    torch.manual_seed(seed)  # before the loader is built, which is when it draws its seed
    loader = NeighborLoader(data, num_neighbors=[10, 10], input_nodes=train_ids, batch_size=64, shuffle=True)
    model = GraphSAGE(data.num_features, 64, num_layers=2, out_channels=int(data.y.max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    results = []
    for _ in range(epochs):
        model.train()
        for batch in loader:
            out = model(
                batch.x,
                batch.edge_index,
                num_sampled_nodes_per_hop=batch.num_sampled_nodes,
                num_sampled_edges_per_hop=batch.num_sampled_edges,
            )
            optimizer.zero_grad()
            F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size]).backward()
            optimizer.step()
        with torch.no_grad():  # this graph is small enough to evaluate whole
            right = (model.eval()(data.x, data.edge_index).argmax(1) == data.y).float()
        results.append((right[validation_ids].mean().item(), right[test_ids].mean().item()))
    return max(results, key=lambda result: result[0])[1]


scores = [train(seed, 40 if options.data else 10) for seed in range(options.runs)]
spread = f" ± {100 * statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
print(f"test accuracy at the best epoch: {100 * statistics.fmean(scores):.1f}{spread}%")

# %% [markdown]
# ## What else the loader can do
#
# `seed=` fixes every batch, `loader.state_dict()` resumes in mid-epoch, `sizes="auto"` gives every batch one shape,
# and `distributed=True` deals the nodes out over ranks. "From PyG" in the migration page describes them.
