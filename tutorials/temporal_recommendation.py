# %% [markdown]
# # Recommending from what was known at the time
#
# Which film will a user rate next? A model that sees the user's later ratings scores well in a test and fails in
# use. So each pair carries its time, and the sampler hands out only edges from strictly before it. One graph then
# serves for training and for testing.
#
# This runs on generated ratings. For real ones, pass `--data ratings.dat.gz` from MovieTweetings (Dooms, De Pessemier
# and Martens, 2013), or any file of `user::film::rating::time` lines. The metrics are PyG's.

# %%
import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.metrics import LinkPredMRR

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a file of user::film::rating::time lines")
options, _ = parser.parse_known_args()

# %% [markdown]
# ## The graph
#
# Our users mostly keep to one of ten genres, but move on to another twice. `undirected` adds the type
# `film:rev_rates:user`, along which a user hears from films. `sort_by` puts each node's edges in time order, so the
# sampler finds the latest by binary search. A node's own time is that of its first edge.

# %%
RATES, RATED, DAY = "user:rates:film", "film:rev_rates:user", 86_400


def generate(path, count=8_000):
    rng, steps = np.random.default_rng(0), np.arange(count)
    users = rng.integers(100, size=count)
    genres = rng.integers(10, size=(100, 3))[users, steps * 3 // count]
    films = np.where(rng.random(count) < 0.9, genres * 40 + rng.integers(40, size=count), rng.integers(400, size=count))
    path.write_text("".join(f"u{u}::f{f}::8::{1_700_000_000 + 900 * i}\n" for u, f, i in zip(users, films, steps)))
    return path


with tempfile.TemporaryDirectory() as folder:
    files = {RATES: options.data or generate(Path(folder, "ratings.dat"))}
    edges = gb.read_edges(files, source=0, target=1, time=3, relabel=True, undirected=True, sort_by="timestamp")
graph = edges.graph
graph.add_node_attribute("first_seen", graph.edge_attributes["timestamp"][graph.csc_indptr[:-1]])
first_seen = graph.node_attributes["first_seen"][: graph.num_nodes["film"]]  # types are in alphabetical order

# %% [markdown]
# ## The split
#
# We train on the first 70% of the ratings, keep the next 15% for choosing settings, and test on the rest. Many held-out
# ratings of real data have an end that training never saw, so a model cannot rely on a vector for each user.

# %%
split = gb.split_edges(graph, (0.7, 0.15, 0.15), edge_type=RATES, time="timestamp")
print(f"{split.num_new.test:,} of {len(split.test):,} test ratings have a user or film that is new since training.")

# %% [markdown]
# ## The pipe
#
# A negative is a film that somebody had rated by then, or the model would learn to spot films from the future. To be
# fair, positives must be such films too. `strict` rules out the films that the user had rated, and with the edges'
# times it knows nothing of those that they will rate. With `fixed_seed`, every model meets the same candidates.
#
# `share_sources` samples a user once for all their candidates, and `ages` tells how old each sampled rating was.
# Nothing has to exclude the rating that we predict: it is not before its own time.

# %%
TIMED = {"edge_timestamp_attr_name": "timestamp"}


def source(pairs, times, **options):
    items = gb.ItemSet((pairs, times), names=("seeds", "timestamp"))
    return gb.ItemSampler(gb.HeteroItemSet({RATES: items}), **options)


def candidates(part, count, shuffle=False, **options):
    pairs, times = getattr(split, part), getattr(split.times, part)
    known = first_seen[pairs[:, 1]] < times
    return source(pairs[known], times[known], batch_size=512, shuffle=shuffle, seed=0).sample_uniform_negative(
        graph, count, strict=True, node_timestamp_attr_name="first_seen", **TIMED, **options
    )


def with_history(pipe):
    fanouts = [{RATED: 10, RATES: 20}]
    return gb.DataLoader(
        pipe.temporal_sample_neighbor(graph, fanouts, strategy="last", share_sources=True, ages=True, **TIMED)
    )


def by_query(batch, scores):
    """A row for each rating, with its own score last. A batch has all positives, and then each one's negatives."""
    count = len(batch.timestamp[RATES])
    return torch.cat([scores[count:].view(count, -1), scores[:count, None]], 1)


# %% [markdown]
# ## The model
#
# A user is the mean of their latest films, so new users need no training. A film has an embedding, and gains by the
# ages of its latest ratings, which tell whether it is in fashion.
#
# Temporal sampling never merges nodes, since one node at two times has two pasts. `compacted_seeds` says which
# column belongs to which end of which pair.


# %%
class Recommender(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.films = torch.nn.Embedding(graph.num_nodes["film"], width)
        torch.nn.init.normal_(self.films.weight, std=0.03)
        self.worth = torch.nn.Parameter(torch.full((32,), -1.0))  # of a rating, by the base-2 logarithm of its age

    def forward(self, batch):
        (layer,) = batch.sampled_subgraphs
        user, film = batch.compacted_seeds[RATES].t()
        x = self.films(batch.input_nodes["film"])
        taste = gb.aggregate(layer.sampled_csc[RATED], x, "mean")
        raters = torch.ones(len(batch.input_nodes["user"]), 1)
        worth = self.worth.exp()[layer.edge_ages[RATES].log2().long()]
        fashion = gb.aggregate(layer.sampled_csc[RATES], raters, "sum", edge_weight=worth)[:, 0]
        return (taste[user] * x[film]).sum(1) + (fashion[film] + 0.01).log()


def fit(seed=0):
    torch.manual_seed(seed)
    model, batches = Recommender(), with_history(candidates("train", 9, shuffle=True))
    groups = [{"params": model.films.parameters(), "weight_decay": 1e-4}, {"params": [model.worth], "lr": 0.1}]
    optimizer = torch.optim.Adam(groups, 0.02)
    for _ in range(max(60 // len(batches), 1)):  # any longer, and the embeddings learn the ratings by heart
        for batch in batches:
            optimizer.zero_grad()
            (-F.log_softmax(by_query(batch, model(batch)), 1)[:, -1].mean()).backward()
            optimizer.step()
    return model


# %% [markdown]
# ## The model beside recent popularity
#
# Each test rating is ranked among 49 negatives. The mean reciprocal rank (MRR) is 1 if it always comes first, and
# 0.09 for a guess. The baseline counts each film's ratings in the 30 days before, which a `window` gives. Counts
# often tie, so candidates are shuffled before they are sorted.
#
# Our users have strong tastes, so the model wins. On MovieTweetings the two are about level.


# %%
@torch.no_grad()
def mrr(score, batches):
    metric, generator = LinkPredMRR(k=50), torch.Generator().manual_seed(0)
    for batch in batches:
        scores = by_query(batch, score(batch))
        shuffled = torch.rand(scores.shape, generator=generator).argsort(1)
        ranking = shuffled.gather(1, scores.gather(1, shuffled).argsort(dim=1, descending=True, stable=True))
        metric.update(ranking, (torch.arange(len(scores)), torch.full((len(scores),), scores.shape[1] - 1)))
    return float(metric.compute())


def popularity_mrr(pipe, window):
    def count(batch):
        return batch.sampled_subgraphs[0].sampled_csc[RATES].indptr.diff()[batch.compacted_seeds[RATES][:, 1]]

    return mrr(
        count, gb.DataLoader(pipe.temporal_sample_neighbor(graph, [{RATED: 0, RATES: -1}], window=window, **TIMED))
    )


model, test = fit(), candidates("test", 49, fixed_seed=0)
results = {"the model": mrr(model, with_history(test)), "recent popularity": popularity_mrr(test, 30 * DAY)}
for name, value in results.items():
    print(f"Test MRR of {name}: {value:.3f}")

# %% [markdown]
# ## The best films for one user
#
# A small catalogue can be scored whole. For millions of items, search the embeddings with PyG's `MIPSKNNIndex`, and
# score only what it finds.

# %%
user, now = split.test[-1, 0], split.times.test[-1]
users, films, attributes = graph.edges(RATES)
unseen = torch.arange(graph.num_nodes["film"], dtype=user.dtype)
unseen = unseen[~torch.isin(unseen, films[(users == user) & (attributes["timestamp"] < now)])]
pairs = torch.stack([user.expand_as(unseen), unseen], 1)
(batch,) = with_history(source(pairs, now.repeat(len(pairs)), batch_size=len(pairs)))
print(f"For user {edges.node_names['user'][user]}:", edges.node_names["film"][unseen[model(batch).topk(5).indices]])
