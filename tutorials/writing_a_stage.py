# %% [markdown]
# # Writing a stage
#
# A stage turns one batch into another. We write one that hides some feature values at random, a common
# augmentation: first as a function, then as a class with a method of its own. It will give the same batches on any
# number of threads and after a restart, without our writing a line for either.
#
# Run it as it is, or with `--data edges.csv` on an edge list of your own.

# %%
import argparse
import json

import torch

import gbpipes as gb

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="an edge list, in any form that gb.read_edges reads")
options, _ = parser.parse_known_args()

torch.manual_seed(0)
graph = gb.read_edges(options.data).graph if options.data else gb.from_edges(torch.randint(2000, (2, 20000)), 2000)
store = gb.BasicFeatureStore({("node", None, "x"): torch.ones(graph.num_nodes, 16)})


def fetched():
    """The pipe that our stage will follow."""
    nodes = gb.ItemSet(graph.num_nodes, names="seeds")
    return gb.ItemSampler(nodes, 256, shuffle=True, seed=0).sample_neighbor(graph, [5, 5]).fetch_feature(store, ["x"])


# %% [markdown]
# ## A function
#
# `transform` calls a function on each batch. Two habits make it repeatable: keep no state, and draw random numbers
# from `gb.batch_generator()`, which is seeded by the pipe's seed, the epoch and the batch's place in it. The function
# gets a shallow copy of the batch: set its attributes freely, but make new tensors rather than writing into the old.


# %%
def hide(batch, share=0.25):
    x = batch.node_features["x"]
    hidden = torch.rand(x.shape, generator=gb.batch_generator()) < share
    batch.node_features = {"x": x.masked_fill(hidden, 0)}
    batch.hidden = hidden  # a batch takes any attribute
    return batch


batch = next(iter(fetched().transform(hide)))
print(f"{batch.hidden.float().mean():.0%} of the values are hidden")

# %% [markdown]
# ## A class, and a method on every pipe
#
# A class holds the options, and `functional_datapipe` lets it chain like the built-in stages. The loader calls
# your code on one batch at a time unless you say that it is `thread_safe`, as ours is: it shares nothing.


# %%
@gb.functional_datapipe("hide_features")
class FeatureHider(gb.MiniBatchTransformer):
    def __init__(self, datapipe, share):
        super().__init__(datapipe, self.hide, thread_safe=True)
        self.share = share

    def hide(self, batch):
        return hide(batch, self.share)


def loader(num_workers):
    return gb.DataLoader(fetched().hide_features(0.25), num_workers)


def same(first, second):
    return all(torch.equal(a.hidden, b.hidden) for a, b in zip(first, second, strict=True))


epoch = list(loader(0))
same_on_threads = same(loader(4), epoch)

# %% [markdown]
# ## Stopping and going on
#
# We leave the loop after three batches, save the loader's state as JSON, and give it to a new loader.

# %%
first = loader(4)
for done, _ in enumerate(first, start=1):
    if done == 3:
        break
second = loader(2)
second.load_state_dict(json.loads(json.dumps(first.state_dict())))
same_after_restart = same(second, epoch[3:])

# %% [markdown]
# ## A stage that regroups
#
# To yield more or fewer batches than come in, subclass `gb.Pipe` and write `__iter__`. This one repeats each batch.
# Later stages treat the copies as different batches, so each gets its own mask: two views of one subgraph, as
# contrastive learning wants, for the price of sampling it once.


# %%
@gb.functional_datapipe("echo")
class Echo(gb.Pipe):
    def __init__(self, datapipe, times):
        self.datapipe, self.times = datapipe, times

    def __iter__(self):
        for batch in self.datapipe:
            yield from [batch] * self.times


one, other, *_ = gb.DataLoader(fetched().echo(2).hide_features(0.25))
two_views = torch.equal(one.input_nodes, other.input_nodes) and not torch.equal(one.hidden, other.hidden)

print(f"same on 4 threads: {same_on_threads}; same after a restart: {same_after_restart}; two views: {two_views}")
