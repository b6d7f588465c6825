# %% [markdown]
# # Packing molecules
#
# A batch of molecules has a different number of atoms every time. Here we see what it costs to give all batches one
# shape, first by padding and then by packing, and train a graph isomorphism network (GIN) that compiles once.
#
#     python packing_molecules.py                      # generated molecules
#     python packing_molecules.py --data NCI1          # a folder in the TU format, with node and graph labels
#     python packing_molecules.py --backend inductor   # generate fast code, which on a CPU takes a while

# %%
import argparse

import numpy as np
import torch
import torch.nn.functional as F

import gbpipes as gb

device = "cuda" if torch.cuda.is_available() else "cpu"
parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a folder in the TU format")
parser.add_argument("--backend", default="inductor" if device == "cuda" else "eager", help="for torch.compile")
parser.add_argument("--epochs", type=int, default=6)
options, _ = parser.parse_known_args()
torch.manual_seed(0)

# %% [markdown]
# ## A set of graphs
#
# A `GraphSet` holds all graphs end to end, with a count of nodes and of edges for each. Our molecules are chains of
# four kinds of atom. A chain is active if two atoms of kind 0 are bonded, which a model can tell only by passing
# messages. For a PyG dataset you would call `gb.GraphSet.from_pyg(dataset)`.


# %%
def generated_molecules(count):
    rng = np.random.default_rng(0)
    chains = [rng.choice(4, length, p=[0.2, 0.4, 0.2, 0.2]) for length in 4 + rng.geometric(1 / 20, count)]
    bonds = [np.stack([np.arange(len(chain) - 1), np.arange(1, len(chain))]) for chain in chains]
    return gb.GraphSet.from_arrays(
        num_nodes=[len(chain) for chain in chains],
        num_edges=[2 * (len(chain) - 1) for chain in chains],
        edge_index=np.concatenate([np.concatenate([pairs, pairs[::-1]], 1) for pairs in bonds], 1),
        node_label=np.concatenate(chains),
        y=[int((chain[:-1] + chain[1:] == 0).any()) for chain in chains],
    )


molecules = gb.read_tu(options.data) if options.data else generated_molecules(1500)
order = torch.randperm(len(molecules))
test, train = molecules[order[: len(order) // 5]], molecules[order[len(order) // 5 :]]
print(molecules)

# %% [markdown]
# ## Three ways to one shape
#
# Padding a batch of 32 molecules needs room for an unlucky draw. Packing turns that round: it fixes the room, and takes
# as many molecules as fit. `pack` takes them in order, and so works on any stream. `PackedSampler` sees the whole set,
# and closes each pack with the molecules that fit the rest best.

# %%
sizes = gb.FixedSizeOptions.suggest(molecules, graphs_per_pack=32)
pipes = {
    "padded": gb.ItemSampler(train, 32, shuffle=True, seed=0).pad_to_fixed_size(),
    "packed in order": gb.ItemSampler(train, 32, shuffle=True, seed=0).pack(sizes),
    "packed by best fit": gb.PackedSampler(train, sizes, shuffle=True, seed=0),
}
for name, pipe in pipes.items():
    steps = sum(1 for _ in pipe)
    print(f"{name}: {steps} steps of {pipe.sizes.num_nodes} nodes, and {pipe.stats.waste:.1%} of slots are padding")

# %% [markdown]
# ## A model that ignores padding
#
# Padding nodes belong to a graph of their own, and their edges stay inside it, so messages and pooling need no care.
# Batch normalisation does, because it takes statistics across rows: the masked version counts only real nodes.


# %%
class GIN(torch.nn.Module):
    def __init__(self, kinds, classes, width=32, layers=2):
        super().__init__()
        self.embedding = torch.nn.Embedding(kinds, width)
        self.updates = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, width))
            for _ in range(layers)
        )
        self.norms = torch.nn.ModuleList(gb.MaskedBatchNorm(width) for _ in range(layers))
        self.head = torch.nn.Linear(width, classes)

    def forward(self, pack):
        x, (sources, targets) = self.embedding(pack.node_label), pack.edge_index
        for update, norm in zip(self.updates, self.norms):
            x = norm(update(x.index_add(0, targets, x[sources])), pack.nodes_mask).relu()
        return self.head(gb.masked_pool(x, pack.batch, pack.num_graphs, pack.nodes_mask, reduce="max"))


everything = molecules.batch()
model = GIN(int(everything.node_label.max()) + 1, int(everything.y.max()) + 1).to(device)
compiled = torch.compile(model, backend=options.backend, fullgraph=True, dynamic=False)

# %% [markdown]
# ## Training
#
# Each epoch has new packs, all of one shape. Padding graphs have the label -100, which cross-entropy ignores.

# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = gb.DataLoader(pipes["packed by best fit"].copy_to(device))
for _ in range(options.epochs):
    for pack in loader:
        optimizer.zero_grad()
        F.cross_entropy(compiled(pack), pack.y).backward()
        optimizer.step()

# %% [markdown]
# ## A prediction for each molecule
#
# Packing changes the order, so `graph_ids` says where each result belongs, and `graphs_mask` which ones are real.

# %%
model.eval()
predictions = torch.empty(len(test), dtype=torch.int64, device=device)
with torch.no_grad():
    for pack in gb.PackedSampler(test, sizes).copy_to(device):
        predictions[pack.graph_ids[pack.graphs_mask]] = model(pack).argmax(1)[pack.graphs_mask]
print(f"Test accuracy: {(predictions.cpu() == test.batch().y).double().mean():.1%}")
