# %% [markdown]
# # Training on several machines
#
# The same script runs as one process, as several on one machine, and on a cluster:
#
#     python several_machines.py
#     torchrun --nproc-per-node 2 several_machines.py
#     torchrun --nnodes 4 --nproc-per-node 8 --node-rank 0 --master-addr FIRST_MACHINE several_machines.py
#
# The last command runs on each machine, with `--node-rank` from 0 to 3.
#
# Each process, or *rank*, holds a share of the graph and of the features, and trains on a share of the seeds. The
# batches are those that one process would make. Add `--data cora.npz` for a real graph, with the arrays that `load`
# below reads.

# %%
import argparse
import itertools
import os

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a .npz file of edges, sparse features, labels and splits")
options, _ = parser.parse_known_args()

if "RANK" in os.environ:  # torchrun sets this
    dist.init_process_group("gloo")
else:  # a job of one, which needs no network
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


# %% [markdown]
# ## The data
#
# Ours has five communities. Most edges stay inside one, and a node's features are a noisy hint at its own, so a
# model does well only if it listens to the neighbours.


# %%
def generate(count=3000):
    rng = np.random.default_rng(0)
    labels, sources = np.arange(count) % 5, rng.integers(count, size=8 * count)
    shifts = 5 * rng.integers(count // 5, size=len(sources)) + (rng.random(len(sources)) < 0.2) * (1 + sources % 4)
    features = (np.eye(5, 16)[labels] + rng.normal(size=(count, 16))).astype(np.float32)
    return np.stack([sources, (sources + shifts) % count]), features, labels, np.arange(999), np.arange(999, count)


def load(path):
    data = np.load(path)
    features = np.zeros(data["feat_shape"], np.float32)
    rows = np.repeat(np.arange(len(features)), np.diff(data["feat_indptr"]))
    features[rows, data["feat_indices"]] = data["feat_data"]
    return data["edge_index"], features, data["labels"].astype(np.int64), data["train_idx"], data["test_idx"]


edges, features, labels, train_ids, test_ids = load(options.data) if options.data else generate()
width = features.shape[1]

# %% [markdown]
# ## Splitting the graph
#
# `ShardedGraph.split` keeps the in-edges of this rank's nodes, and the ranks then sample for each other. There is no
# partitioning step. A large graph is built once and saved with `graph.save(folder)`; given that folder, each rank
# reads only its share. If the graph fits each machine, use `gb.load_graph(folder)` here instead, which is faster.

# %%
graph = gb.ShardedGraph.split(gb.from_edges(edges, len(labels)))
del edges

# %% [markdown]
# ## Dealing out the seeds
#
# Ranks wait for each other at every step, so all must take equally many. With `even_steps=True` a rank that has
# run out gets a batch that is all padding. No seed is dropped, and none counts twice.


# %%
def sampled(ids, fanouts):
    items = gb.ItemSet((ids, labels[ids]), names=("seeds", "labels"))
    return gb.DistributedItemSampler(items, 64, shuffle=True, seed=0, even_steps=True).sample_neighbor(graph, fanouts)


# %% [markdown]
# ## Splitting the features
#
# `ShardedFeature.split` keeps this rank's share of the rows, and asks the others for the rest, batch by batch.
# Given the path of a `.npy` file, it never reads more than its share. Those rows are most of the traffic, so every
# rank also keeps the 5% that batches need most often.

# %%
sharded = gb.ShardedFeature.split(features, replicate=gb.hot_nodes(sampled(train_ids, [10, 10]), 0.05))
store = gb.BasicFeatureStore({("node", None, "x"): sharded})
del features
print(f"rank {dist.get_rank()} holds the edges into {graph.local_nodes} and the features of {sharded.local_rows}")


def loader(ids, fanouts):
    return gb.DataLoader(sampled(ids, fanouts).fetch_feature(store, ["x"]).pad_to_fixed_size())


# %% [markdown]
# ## Training
#
# The ranks may have different numbers of real seeds in a step. `across_ranks=True` divides the loss by their
# total, which makes the gradients those of one process on all the batches, in a model without batch norm.


# %%
class Sage(torch.nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.layers = torch.nn.ModuleList(gb.nn.SAGEConv(a, b, "mean") for a, b in itertools.pairwise(widths))

    def forward(self, batch):
        x = batch.node_features["x"]
        for depth, (conv, layer) in enumerate(zip(self.layers, batch.sampled_subgraphs)):
            x = conv(layer, x.relu() if depth else x)
        return x


torch.manual_seed(0)
model = DistributedDataParallel(Sage(width, 32, int(labels.max()) + 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
train = loader(train_ids, [10, 10])
for _ in range(8):
    for batch in train:
        optimizer.zero_grad()
        gb.masked_cross_entropy(model(batch), batch.labels, across_ranks=True).backward()
        optimizer.step()

# %% [markdown]
# ## Testing
#
# Each rank counts over its own real seeds, and then all add up.

# %%
counts = torch.zeros(2)
with torch.no_grad():
    for batch in loader(test_ids, [-1, -1]):
        right = model.module(batch).argmax(1) == batch.labels
        counts += torch.stack([right[batch.seeds_mask].sum(), batch.seeds_mask.sum()])
dist.all_reduce(counts)
rank, world_size = dist.get_rank(), dist.get_world_size()
graph.close()
sharded.close()
dist.destroy_process_group()
if rank == 0:
    print(f"test accuracy {counts[0] / counts[1]:.1%} on {counts[1]:.0f} nodes, with {world_size} rank(s)")
