# %% [markdown]
# # From CSV tables to a trained model
#
# Will an order be sent back? A shop has four tables: customers, products, orders and returns. We turn them into a
# graph in one call, and train a typed GraphSAGE that sees, for each order, only what was known when it was placed.
#
# The score comes from torchmetrics: `pip install torchmetrics`.

# %%
import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torchmetrics.functional.classification import binary_auroc

import gbpipes as gb
from gbpipes.nn import HeteroGraphConv, HeteroLinear, SAGEConv

torch.manual_seed(0)

# %% [markdown]
# ## The tables
#
# Ours are made up. Some customers send much back, and some products are often faulty, but no column says which. That
# shows only in earlier returns. A return comes 2 to 9 days after its order.

# %%
scratch = tempfile.TemporaryDirectory()
folder, rng = Path(scratch.name), np.random.default_rng(0)


def write(name, **columns):
    with open(folder / f"{name}.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values())])


emails, buyer, bought = (
    np.array([f"c{i}@example.com" for i in range(150)]),
    *rng.integers([[150], [60]], size=(2, 3000)),
)
placed = np.datetime64("2024-01-01T00:00:00") + rng.integers(365 * 86_400, size=3000)
fussy, faulty = rng.random(150) < 0.25, rng.random(60) < 0.2
back = rng.random(3000) < 0.05 + 0.45 * fussy[buyer] + 0.45 * faulty[bought]
arrived = placed + rng.integers(2, 10, 3000) * 86_400

write("customer", email=emails, town=rng.choice(["Bern", "Graz", "Oslo"], 150))
write("product", id=range(60), title=map("Model {}".format, range(60)), tags=rng.choice(["a|b", "b|c", "c", ""], 60))
write("order", id=range(3000), by=emails[buyer], of=bought, at=placed, price=rng.integers(5, 99, 3000), returned=back)
write("return", order=back.nonzero()[0], at=arrived[back], opened=rng.random(back.sum()) < 0.5)

# %% [markdown]
# ## The graph
#
# Each row becomes a node, and each link an edge type with its reverse. The other columns become features: numbers as
# they are, `town` as codes, and `tags` as a column for each tag. Titles are kept as text.

# %%
dataset = gb.from_tables(
    {name: folder / f"{name}.csv" for name in ("customer", "product", "order", "return")},
    keys={"customer": "email", "product": "id", "order": "id"},
    links={"order.by": "customer", "order.of": "product", "return.order": "order"},
    times={"order": "at", "return": "at"},
    lists=["product.tags"],
)
scratch.cleanup()
graph = dataset.graph
print(graph.num_edges, dataset.categories, dataset.text, sep="\n")

# %% [markdown]
# ## The split and the pipe
#
# We train on the first 70% of the orders, and test on the last 15%. Each seed carries its order's time, and the
# sampler takes only rows from strictly before it. So an order's own return, which is in the graph, is never seen.
# Customers and products have no time, and are always seen.
#
# Three hops lead from an order to its customer and product, to their latest orders, and to those orders' returns.
# The column `returned` is the label, and is not fetched: it was filled in after the order's time.

# %%
labels = dataset.feature.read("node", "order", "returned")
split = gb.split_nodes({"order": len(labels)}, (0.7, 0.15, 0.15), time="timestamp", graph=graph)
columns = {"customer": ["town"], "product": ["tags"], "order": ["price"], "return": ["opened"]}


def loader(ids, times, shuffle=False):
    items = gb.ItemSet((ids["order"], times["order"], labels[ids["order"]]), names=("seeds", "timestamp", "labels"))
    return gb.DataLoader(
        gb.ItemSampler(gb.HeteroItemSet({"order": items}), 128, shuffle=shuffle, seed=0)
        .temporal_sample_neighbor(graph, [12, 12, 12], node_timestamp_attr_name="timestamp", strategy="last")
        .fetch_feature(dataset.feature, node_feature_keys=columns)
    )


# %% [markdown]
# ## The model
#
# Each table's columns are mapped to one width. Then each layer has a `SAGEConv` for every edge type, and a node adds
# up what reaches it through each.


# %%
class Model(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.towns, tags = len(dataset.categories["customer"]["town"]), len(dataset.categories["product"]["tags"])
        self.encode = HeteroLinear({"customer": self.towns, "product": tags, "order": 1, "return": 1}, width)
        self.convs = torch.nn.ModuleList(
            HeteroGraphConv({name: SAGEConv(width, width, "mean") for name in graph.num_edges}) for _ in range(3)
        )
        self.score = torch.nn.Linear(width, 1)

    def forward(self, batch):
        cells = batch.node_features
        x = {
            "customer": F.one_hot(cells["customer", "town"], self.towns).float(),
            "product": cells["product", "tags"],
            "order": cells["order", "price"][:, None] / 100,
            "return": cells["return", "opened"][:, None].float(),
        }
        x = self.encode(x)
        for conv, layer in zip(self.convs, batch.sampled_subgraphs):
            x = {name: F.layer_norm(rows, rows.shape[1:]).relu() for name, rows in conv(layer, x).items()}
        return self.score(x["order"])[:, 0]


# %% [markdown]
# ## Training and testing
#
# The area under the ROC curve is 0.5 for a guess. Nothing in an order's own row could do better than that.


# %%
@torch.no_grad()
def auroc(ids, times):
    return float(
        binary_auroc(torch.cat([model(batch).sigmoid() for batch in loader(ids, times)]), labels[ids["order"]])
    )


model = Model()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
batches = loader(split.train, split.times.train, shuffle=True)
for epoch in range(3):
    for batch in batches:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(batch), batch.labels["order"].float()).backward()
        optimizer.step()
    print(f"epoch {epoch}: validation AUROC {auroc(split.validation, split.times.validation):.3f}")
print(f"test AUROC: {auroc(split.test, split.times.test):.3f}")
