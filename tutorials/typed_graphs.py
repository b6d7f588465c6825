# %% [markdown]
# # Typed graphs
#
# Papers have authors and subjects, and we want each paper's field. With several kinds of node and edge, the pipe
# stays the same, and what was a tensor becomes a dict by type.
#
#     python typed_graphs.py              # a generated graph
#     python typed_graphs.py --data acm   # a folder with the files that `read` names

# %%
import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, help="a folder with pa.txt, ps.txt and nodes.npz")
options, _ = parser.parse_known_args()
torch.manual_seed(0)

# %% [markdown]
# ## Edges by type
#
# An edge type is named `"source:relation:destination"`, and IDs count from 0 within each node type. Only papers have
# features. In our graph they are mostly noise, but an author tends to stay in one field.


# %%
def generate(papers=3000, authors=600):
    fields = torch.arange(papers) % 3
    written = torch.arange(papers).repeat(3)
    their_field = torch.where(torch.rand(written.shape) < 0.9, fields[written], torch.randint(3, written.shape))
    by = written, 3 * torch.randint(authors // 3, written.shape) + their_field
    on = torch.arange(papers), torch.randint(20, (papers,))
    split = gb.split_nodes(papers, (0.4, 0.0, 0.6))
    words = gb.TorchBasedFeature(0.7 * F.one_hot(fields, 8) + torch.randn(papers, 8))
    return by, on, words, fields, (split.train, split.test)


def read(folder):
    by, on = (np.loadtxt(folder / name, np.int64).T for name in ("pa.txt", "ps.txt"))
    file = np.load(folder / "nodes.npz")
    parts = tuple(file[f"paper_feat_{part}"] for part in ("indptr", "indices"))
    fields, *ids = (torch.from_numpy(file[name]).long() for name in ("labels", "train_idx_60", "test_idx_60"))
    return by, on, gb.SparseFeature((*parts, None), int(file["paper_feat_shape"][1])), fields, ids


by, on, words, fields, (train_ids, test_ids) = read(options.data) if options.data else generate()

# %% [markdown]
# A seed samples its *in*-edges. With edges only from papers to authors, a paper would hear from nobody, so
# `undirected=True` adds a reverse type for each.

# %%
graph = gb.from_edges({"paper:by:author": by, "paper:on:subject": on}, undirected=True)
store = gb.BasicFeatureStore({("node", "paper", "words"): words})
print(graph.num_nodes, graph.num_edges, sep="\n")

# %% [markdown]
# ## The pipe
#
# Items and feature names are dicts by type. A fanout that is one number is a budget for all of a node's edges
# together. A dict gives each edge type its own, so that a paper's many authors cannot crowd out its subject.

# %%
items = gb.HeteroItemSet({"paper": gb.ItemSet((train_ids, fields[train_ids]), names=("seeds", "labels"))})
fanout = dict.fromkeys(graph.num_edges, 10)
pipe = gb.ItemSampler(items, batch_size=64, shuffle=True).sample_neighbor(graph, [fanout, fanout])
loader = gb.DataLoader(pipe.fetch_feature(store, node_feature_keys={"paper": ["words"]}))

batch = next(iter(loader))
print({name: len(ids) for name, ids in batch.input_nodes.items()}, list(batch.node_features), sep="\n")

# %% [markdown]
# ## The model
#
# A layer has its own weights for each relation, and a node adds up what reaches it through each. Every type is
# present in every batch, if need be with no rows, so the model needs no special cases. Authors and subjects start from
# learned vectors, looked up at the layer's row IDs.


# %%
class RelationalLayer(torch.nn.Module):
    def __init__(self, widths, outputs):
        super().__init__()
        self.own = torch.nn.ModuleDict({name: torch.nn.Linear(width, outputs) for name, width in widths.items()})
        self.relations = torch.nn.ModuleDict(
            {name: torch.nn.Linear(widths[name.split(":")[0]], outputs, bias=False) for name in graph.num_edges}
        )

    def forward(self, layer, x):
        out = {name: self.own[name](x[name][: len(ids)]) for name, ids in layer.original_column_node_ids.items()}
        for name, csc in layer.sampled_csc.items():
            source, _, destination = gb.etype_str_to_tuple(name)
            out[destination] = out[destination] + self.relations[name](gb.aggregate(csc, x[source]))
        return out


class FirstLayer(RelationalLayer):
    def __init__(self, outputs):
        super().__init__({"paper": words.size()[0], "author": 8, "subject": 8}, outputs)
        self.vectors = torch.nn.ParameterDict(
            {name: torch.zeros(graph.num_nodes[name], 8) for name in ("author", "subject")}
        )

    def forward(self, layer, x):
        learned = {name: table[layer.original_row_node_ids[name]] for name, table in self.vectors.items()}
        out = super().forward(layer, x | learned)
        return {name: F.dropout(rows.relu(), 0.5, self.training) for name, rows in out.items()}


model = torch.nn.ModuleList([FirstLayer(64), RelationalLayer(dict.fromkeys(graph.num_nodes, 64), 3)])

# %% [markdown]
# ## Training and testing
#
# Features are keyed by `(type, name)`, and labels by type.

# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
for _ in range(6):
    for batch in loader:
        x = {"paper": batch.node_features["paper", "words"]}
        for conv, layer in zip(model, batch.sampled_subgraphs):
            x = conv(layer, x)
        optimizer.zero_grad()
        F.cross_entropy(x["paper"], batch.labels["paper"]).backward()
        optimizer.step()

predictions = gb.layerwise_inference(graph, {"paper": words}, model)["paper"].argmax(1)
print(f"test accuracy: {(predictions == fields)[test_ids].float().mean():.1%}")
