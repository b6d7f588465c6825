# %% [markdown]
# # Recommending from what was known at the time
#
# Which film will a user rate next? A model that sees the user's later ratings scores well in a test and fails in
# use. So each training pair carries its time, and the sampler hands out only edges from strictly before it. One
# graph then serves for training and for testing.
#
# This runs on generated ratings. For real ones, pass `--data ratings.dat.gz` from MovieTweetings (Dooms, De Pessemier
# and Martens, 2013), or any file of `user::film::rating::time` lines.

# %%
import argparse

import numpy as np
import torch
import torch.nn.functional as F

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a file of user::film::rating::time lines")
options, _ = parser.parse_known_args()
torch.manual_seed(0)


# %% [markdown]
# ## Ratings in time order
#
# Our users mostly keep to one of ten genres, but move on to another twice. So their recent ratings say far more
# than their old ones.


# %%
def generate(count=20_000):
    rng = np.random.default_rng(0)
    users, times = rng.integers(300, size=count), np.arange(count)
    genres = rng.integers(10, size=(300, 3))[users, times * 3 // count]
    films = np.where(rng.random(count) < 0.9, genres * 20 + rng.integers(20, size=count), rng.integers(200, size=count))
    return users, films, times


def load(path):
    users, films, times = np.loadtxt(path, np.int64, delimiter=":", usecols=(0, 2, 6), unpack=True)
    order = np.argsort(times, kind="stable")
    return *(np.unique(ids[order], return_inverse=True)[1] for ids in (users, films)), times[order]


users, films, times = map(torch.from_numpy, load(options.data) if options.data else generate())

# %% [markdown]
# ## The graph
#
# Edges given in time order stay so within each node, and the sampler then finds the latest by binary search.
# `undirected` adds the type `film:rev_rates:user`, along which a user hears from films. A node's own time is that of
# its first rating.

# %%
RATES, RATED = "user:rates:film", "film:rev_rates:user"
first_seen = {
    name: torch.full((int(ids.max()) + 1,), int(times[-1])).scatter_reduce(0, ids, times, "amin")
    for name, ids in (("user", users), ("film", films))
}
graph = gb.from_edges(
    {RATES: (users, films)},
    undirected=True,
    node_attributes={"first_seen": first_seen},
    edge_attributes={"time": times},
)

# %% [markdown]
# ## The pipe
#
# We train on the first 85% of the ratings and test on the rest. A negative must be a film that somebody had rated
# by then, or the model would learn to spot films from the future. To be fair, positives must be such films too.
#
# Nothing has to exclude the rating that we predict: it is not before its own time.

# %%
known = (first_seen["film"][films] < times).nonzero()[:, 0]
train, test = known[: len(known) * 85 // 100], known[len(known) * 85 // 100 :]


def loader(rows, strategy, shuffle=False):
    pairs = gb.ItemSet((torch.stack([users[rows], films[rows]], 1), times[rows]), names=("seeds", "timestamp"))
    return gb.DataLoader(
        gb.ItemSampler(gb.HeteroItemSet({RATES: pairs}), 1024, shuffle=shuffle, seed=0)
        .sample_uniform_negative(graph, 1, node_timestamp_attr_name="first_seen")
        .temporal_sample_neighbor(graph, [{RATED: 5, RATES: 20}], edge_timestamp_attr_name="time", strategy=strategy)
    )


# %% [markdown]
# ## The model
#
# A user is the mean of the films that were sampled for them, so new users need no training. A film has an
# embedding, and gains or loses by the age of its sampled ratings, which tells whether it is in fashion.
#
# Temporal sampling never merges nodes, since one node at two times has two pasts. `compacted_seeds` says which
# column belongs to which end of which pair.


# %%
class Recommender(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.films = torch.nn.Embedding(graph.num_nodes["film"], width)
        torch.nn.init.normal_(self.films.weight, std=0.03)
        self.fashion = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def forward(self, batch):
        (layer,) = batch.sampled_subgraphs
        user, film = batch.compacted_seeds[RATES].t()
        x = self.films(batch.input_nodes["film"])
        seen, raters = layer.sampled_csc[RATED], layer.sampled_csc[RATES]
        taste = F.embedding_bag(seen.indices, x, seen.indptr, include_last_offset=True)

        # Each film column belongs to one pair, and a negative has the time of its positive.
        now = torch.empty(len(film), dtype=torch.int64)
        now[film] = batch.timestamp[RATES][batch.indexes[RATES]]
        column = gb.expand_indptr(raters.indptr).long()
        ages = now[column] - times[layer.original_edge_ids[RATES]]
        fashion = torch.zeros(len(film)).index_add(0, column, self.fashion(ages.log()[:, None] / 4 - 2)[:, 0])
        return (taste[user] * x[film]).sum(1) + fashion[film]


def fit_and_test(strategy):
    """The share of test ratings that score above their negative."""
    model = Recommender()
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=1e-4)
    batches = loader(train, strategy, shuffle=True)
    for _ in range(max(60 // len(batches), 1)):  # any longer, and the embeddings learn the ratings by heart
        for batch in batches:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(batch), batch.labels[RATES]).backward()
            optimizer.step()
    with torch.no_grad():
        scores = torch.cat([model(batch).view(2, -1) for batch in loader(test, strategy)], 1)
    return float((scores[0] - scores[1]).sign().mean() + 1) / 2


# %% [markdown]
# ## Any earlier ratings, or the latest?
#
# That depends on the data. Our users' tastes move, so the latest win. On MovieTweetings a uniform sample does a
# little better.

# %%
results = {strategy: fit_and_test(strategy) for strategy in ("uniform", "last")}
for strategy, share in results.items():
    print(f"With strategy={strategy!r}, {share:.1%} of later ratings score above a random film.")
