# %% [markdown]
# # Link prediction
#
# We hide some of a graph's edges and learn to tell them from pairs that are not linked. The model gives each node a
# vector, and scores a pair by their dot product.
#
#     python link_prediction.py                    # a generated graph
#     python link_prediction.py --data edges.csv   # any file of edges

# %%
import argparse

import torch

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a file of edges, in any format that read_edges takes")
options, _ = parser.parse_known_args()
torch.manual_seed(0)

if options.data:
    whole = gb.read_edges(options.data, undirected=True).graph
else:  # 2,000 nodes on a ring, each linked to some that are near it
    sources = torch.randint(2000, (8000,))
    whole = gb.from_edges((sources, (sources + torch.randint(1, 30, (8000,))) % 2000), 2000, undirected=True)

# %% [markdown]
# ## Hiding the answers
#
# A model that can see the edge it is asked about learns only to look for it. That can happen in two places. First, the
# test links must leave the graph, in both directions: `split_edges` returns a graph without them.

# %%
split = gb.split_edges(whole, (0.9, 0.0, 0.1))
graph = split.graph
print(f"{len(split.train):,} links to train on, {len(split.test):,} to test on")

# %% [markdown]
# Second, the training links are still in the graph, so `exclude_seed_edges` takes each batch's own out of its layers.
#
# ## Negatives
#
# The seeds are now pairs. `sample_uniform_negative` adds a random pair for each, and labels: 1 for a link, 0 for a
# negative. Its place in the pipe matters:
#
# - *Before* the neighbour sampler, negatives are any nodes, and get neighbourhoods of their own.
# - *After* it, they are borrowed from the batch's other pairs, which costs no more sampling but favours popular nodes.


# %%
def training_pipe(negatives):
    pipe = gb.ItemSampler(gb.ItemSet(split.train, names="seeds"), batch_size=512, shuffle=True)
    if negatives == "before":
        pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, [10, 10])
    else:
        pipe = pipe.sample_neighbor(graph, [10, 10]).sample_uniform_negative(graph, 1)
    return pipe.exclude_seed_edges(include_reverse_edges=True)


# %% [markdown]
# ## The model
#
# These nodes have no features, so each starts from a learned vector. A layer averages a node's vector with the mean
# of its neighbours'. The output has a row for each distinct node among the seeds, and `compacted_seeds` spells the
# pairs as those rows.


# %%
def smooth(layer, x):
    mean = gb.aggregate(layer, x, "mean")
    return (x[: len(mean)] + mean) / 2


def score(vectors, pairs):
    return (vectors[pairs[:, 0]] * vectors[pairs[:, 1]]).sum(1)


def train(negatives, epochs=3):
    embedding = torch.nn.Embedding(graph.num_nodes, 32)
    optimizer = torch.optim.Adam(embedding.parameters(), lr=0.02)
    loader = gb.DataLoader(training_pipe(negatives))
    for _ in range(epochs):
        for batch in loader:
            x = embedding(batch.input_nodes)
            for layer in batch.sampled_subgraphs:
                x = smooth(layer, x)
            # After the sampler, a pair with nothing to borrow gets a masked negative. Before it, the mask is None.
            loss = gb.masked_binary_cross_entropy_with_logits(
                score(x, batch.compacted_seeds), batch.labels, batch.seeds_mask
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return gb.layerwise_inference(graph, embedding.weight.detach(), [smooth, smooth])


# %% [markdown]
# ## Testing
#
# The AUC is the chance that a hidden link outscores a negative; guessing gives 0.5. Test negatives should be drawn
# from all nodes, and `strict=True` makes sure that none is a link of the whole graph.

# %%
test_pipe = gb.ItemSampler(gb.ItemSet(split.test, names="seeds"), batch_size=len(split.test))
(test,) = test_pipe.sample_uniform_negative(whole, 1, strict=True)


def auc(vectors):
    links, negatives = score(vectors, test.seeds).chunk(2)
    return torch.searchsorted(negatives.sort().values, links).float().mean() / len(negatives)


before, after = auc(train("before")), auc(train("after"))
print(f"test AUC: {before:.3f} with negatives before the sampler, {after:.3f} with negatives after it")
