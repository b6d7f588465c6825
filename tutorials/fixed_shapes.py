# %% [markdown]
# # Fixed shapes, torch.compile and CUDA graphs
#
# A sampled batch has a different size every time. A compiler then has to start again or keep its code general, and a
# CUDA graph cannot be used at all. Here we pad every batch to one shape, check that the model learns exactly what it
# did before, and compile it once.
#
#     python fixed_shapes.py                      # a generated graph
#     python fixed_shapes.py --data edges.csv     # any file of edges
#     python fixed_shapes.py --backend inductor   # generate fast code, which on a CPU takes a while
#     python fixed_shapes.py --plot padding.png   # keep the picture

# %%
import argparse
import importlib.util

import torch

import gbpipes as gb
from gbpipes.testing import TrainingStepper

device = "cuda" if torch.cuda.is_available() else "cpu"
parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a file of edges, in any format that read_edges takes")
parser.add_argument("--backend", default="inductor" if device == "cuda" else "aot_eager", help="for torch.compile")
parser.add_argument("--plot", help="the file to save the picture in")
options, _ = parser.parse_known_args()
torch.manual_seed(0)

# %% [markdown]
# ## A task for any graph
#
# Each node gets random features, and its class is the feature that is largest in the sum over its neighbours. So a
# model can do well only by passing messages.

# %%
if options.data:
    graph = gb.read_edges(options.data, undirected=True).graph
else:
    graph = gb.from_edges(torch.randint(20_000, (2, 60_000)), 20_000, undirected=True)
features = torch.randn(graph.num_nodes, 4)


def add_neighbours(layer, x):
    return gb.aggregate(layer, x, "sum")


labels = gb.layerwise_inference(graph, features, [add_neighbours]).argmax(1)
ids = torch.randperm(graph.num_nodes)[:2000]

# %% [markdown]
# ## One more stage
#
# `pad_to_fixed_size` looks at a sample of batches to choose its sizes. Should a later batch be larger, it is padded to
# a larger shape, so nothing is ever lost.

# %%
padder = (
    gb.ItemSampler(gb.ItemSet((ids, labels[ids]), names=("seeds", "labels")), batch_size=128, shuffle=True)
    .sample_neighbor(graph, [10, 10])
    .fetch_feature(gb.BasicFeatureStore({("node", None, "x"): features}), ["x"])
    .pad_to_fixed_size()
)
batches = list(gb.DataLoader(padder))
real_nodes = [int(batch.input_nodes_mask.sum()) for batch in batches]
print(f"{min(real_nodes)} to {max(real_nodes)} real nodes in {padder.sizes.nodes[0]} slots")

# %% [markdown]
# On the left is that epoch, with its short last batch. On the right is the one layer of a tiny batch. Real entries
# come first, and the padding edges join only padding nodes, which is why no real node notices them.

# %%
if importlib.util.find_spec("matplotlib"):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    left.bar(range(len(batches)), [len(batch.input_nodes) for batch in batches], color="lightgrey", label="padding")
    left.bar(range(len(batches)), real_nodes, label="real")
    left.set(xlabel="batch", ylabel="input nodes", xticks=range(0, len(batches), 5))
    left.legend(loc="lower left")

    tiny = gb.ItemSampler(gb.ItemSet(ids[:5], names="seeds"), 5).sample_neighbor(graph, [3])
    (batch,) = tiny.pad_to_fixed_size(gb.FixedSizes(nodes=[26, 8], edges=[21]))
    (layer,) = batch.sampled_subgraphs
    _, (rows, columns), _ = layer.to_pyg(batch.input_nodes)
    right.axvspan(layer.rows_mask.sum() - 0.5, 25.5, color="whitesmoke")
    right.axhspan(layer.columns_mask.sum() - 0.5, 7.5, color="whitesmoke")
    right.scatter(rows, columns, marker="s", c=["C0" if real else "darkgrey" for real in layer.edges_mask])
    right.set(xlabel="row (source)", ylabel="column (destination)", xlim=(-0.5, 25.5), ylim=(7.5, -0.5))
    if options.plot:
        figure.savefig(options.plot)

# %% [markdown]
# ## The model
#
# Message passing needs no change. Whatever reads *across* rows does: batch normalisation, pooling, and the mean in a
# loss. Those have masked versions. An unpadded batch has `None` for its masks, so the same model takes both.


# %%
class Model(torch.nn.Module):
    def __init__(self, masked=True):
        super().__init__()
        self.masked = masked
        self.first, self.last = torch.nn.Linear(4, 32, bias=False), torch.nn.Linear(32, 4)
        self.neighbours, self.norm = torch.nn.Linear(4, 32, bias=False), gb.MaskedBatchNorm(32)

    def forward(self, batch):
        outer, inner = batch.sampled_subgraphs
        x = batch.node_features["x"]
        total = add_neighbours(outer, x)
        x = self.first(x[: len(total)]) + self.neighbours(total)
        x = self.norm(x, outer.columns_mask if self.masked else None).tanh()
        total = add_neighbours(inner, x)
        scores = self.last(x[: len(total)] + 0.1 * total)
        return scores, gb.masked_cross_entropy(scores, batch.labels, batch.seeds_mask)


# %% [markdown]
# ## Is it the same model?
#
# The stepper trains two copies side by side, here one on unpadded batches and one on padded ones, and compares every
# output, gradient and weight after every step. With the mask they agree. Without it, the stepper says where they part.

# %%
for masked in (True, False):
    stepper = TrainingStepper(Model(masked), optimizer=torch.optim.SGD, compile=False)
    try:
        for batch in batches:
            stepper.step(batch.unpad(), batch)
        print(f"masked={masked}: the same for {stepper.steps} steps")
    except AssertionError as error:
        print(f"masked={masked}: {str(error).splitlines()[0]}")

# %% [markdown]
# ## Compile once, and replay
#
# `fullgraph=True, dynamic=False` asks for one graph that is specialised to these shapes. We wrap the back end to count
# how often it is called. `gb.capture` then records the whole step, optimiser included, as a CUDA graph, so that a step
# costs one launch. On a CPU it simply calls the step.

# %%
compilations = []


def counting_backend(traced, inputs):
    compilations.append(traced)
    return torch._dynamo.lookup_backend(options.backend)(traced, inputs)


model = Model().to(device)
compiled = torch.compile(model, backend=counting_backend, fullgraph=True, dynamic=False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)


def step(batch):
    optimizer.zero_grad()
    scores, loss = compiled(batch)
    loss.backward()
    optimizer.step()
    return gb.masked_mean(scores.argmax(1) == batch.labels, batch.seeds_mask)


step = gb.capture(step, optimizers=[optimizer])
loader = gb.DataLoader(padder.copy_to(device))
for _ in range(3):
    accuracy = torch.stack([step(batch) for batch in loader]).mean()

print(
    f"training accuracy {accuracy:.1%}; {len(compilations)} compilation for {3 * len(loader)} steps; "
    f"{padder.stats.waste:.0%} of slots were padding"
)
