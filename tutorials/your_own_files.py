# %% [markdown]
# # From your own CSV files to a classifier
#
# You have a list of links between pages, the words on each page, and a table with each page's type.
# This lesson reads the three files, joins them by name, and trains GraphSAGE to tell a page's type.
#
# It writes small files of its own. For real ones in the same layout, pass `--data` the folder of the Facebook
# page graph from MUSAE (Rozemberczki, Allen and Sarkar, 2021).

# %%
import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, help="a folder with *edges*, *features* and *target* files")
folder = parser.parse_known_args()[0].data

if folder is None:
    scratch = tempfile.TemporaryDirectory()
    folder, rng = Path(scratch.name), random.Random(0)
    types = ["company", "government", "politician", "tvshow"]
    links = [f"page{i},page{(i + rng.choice([4, 4, 4, 1]) * rng.randrange(500)) % 2000}" for i in [*range(2000)] * 4]
    words = {f"page{i}": [i % 4 * 5 + rng.randrange(15) for _ in range(rng.randint(1, 4))] for i in range(2000)}
    (folder / "edges.csv").write_text("\n".join(["source,target", *links]))
    (folder / "features.json").write_text(json.dumps(words))
    (folder / "target.csv").write_text("\n".join(["id,page_type", *(f"page{i},{types[i % 4]}" for i in range(2000))]))

# %% [markdown]
# ## Read the edges
# Delimiter, header, encoding and compression are worked out from the file. Integer IDs stay as they are.
# Names get numbers, and `node_names` leads back to them.

# %%
edges = gb.read_edges(next(folder.glob("*edges*")), undirected=True)
print(edges.graph, edges.node_names, sep="\n")

# %% [markdown]
# ## Join the features and labels
# Rows may come in any order. A node without a row, or a row without a node, would get a warning.
# Lists of words become a sparse feature, which is made dense only a batch at a time.

# %%
words = gb.read_nodes(next(folder.glob("*features*")), edges).features
pages = gb.read_nodes(next(folder.glob("*target*")), edges, label="page_type")
store = gb.BasicFeatureStore({("node", None, "words"): words})
split = gb.split_nodes(pages.labelled, (0.8, 0.0, 0.2), seed=0)
print(words, pages.classes, sep="\n")


# %% [markdown]
# ## Make batches


# %%
def loader(ids):
    items = gb.ItemSet((ids, pages.labels[ids]), names=("seeds", "labels"))
    pipe = gb.ItemSampler(items, 128, shuffle=True, seed=0).sample_neighbor(edges.graph, [5, 5])
    return gb.DataLoader(pipe.fetch_feature(store, ["words"]))


# %% [markdown]
# ## Train
# In each layer, a node mixes its own row with the mean of its sampled neighbours' rows.


# %%
class GraphSAGE(nn.Module):
    def __init__(self, num_words, num_classes):
        super().__init__()
        self.embed = nn.Linear(num_words, 64)
        self.layers = nn.ModuleList([gb.nn.SAGEConv(64, 64, "mean"), gb.nn.SAGEConv(64, num_classes, "mean")])

    def forward(self, batch):
        x = self.embed(batch.node_features["words"])
        for conv, layer in zip(self.layers, batch.sampled_subgraphs):
            x = conv(layer, x.relu())
        return x


torch.manual_seed(0)
model, train = GraphSAGE(words.size()[0], len(pages.classes)), loader(split.train)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(2):
    for batch in train:
        optimizer.zero_grad()
        functional.cross_entropy(model(batch), batch.labels).backward()
        optimizer.step()

# %% [markdown]
# ## Test
# For files that are larger than memory, `gb.convert_files` or `gbpipes convert` does the same reading on disk.

# %%
with torch.no_grad():
    correct = sum(int((model(batch).argmax(1) == batch.labels).sum()) for batch in loader(split.test))
accuracy = correct / len(split.test)
print(f"Test accuracy: {accuracy:.1%}")
