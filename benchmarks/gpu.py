"""Sampling, fetching and training on a GPU, against sampling written with torch operations and eager training.

python benchmarks/gpu.py
"""

import itertools
import statistics
import sys
import time

import graphs
import torch
import torch.nn.functional as F
from cases import CASES
from measure import endless
from run import common_arguments, inputs_of

import gbpipes as gb

FANOUTS, WIDTH, CLASSES = (10, 10, 10), 256, 47
LOADING_TARGETS = {"neighbor": 0.25, "fetch": 0.5, "labor": 0.6}
"""The most milliseconds a batch on an H100 or H200."""
TRAINING_TARGETS = {128: 7.0, 1024: 1.8}
"""The least ratio to the baseline, by the number of seeds."""


class MeanSage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        widths = [graphs.FEATURES, *[WIDTH] * (len(FANOUTS) - 1), CLASSES]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(2 * a, b) for a, b in itertools.pairwise(widths))

    def forward(self, x, layers):
        for i, (linear, (sources, targets, degrees)) in enumerate(zip(self.layers, layers)):
            x = x.relu() if i else x
            own = x[: len(degrees)]
            total = torch.zeros_like(own).index_add_(0, targets, x.index_select(0, sources))
            x = linear(torch.cat([own, total / degrees.clamp(min=1)[:, None]], 1))
        return x


class Workload:
    """The graph, features and labels, on the GPU."""

    def __init__(self, arrays):
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self.graph = gb.fused_csc_sampling_graph(tensors["indptr"], tensors["indices"]).to("cuda")
        self.features = tensors["features"].cuda()
        self.seeds = torch.arange(self.graph.num_nodes, dtype=torch.int32)

    def loader(self, size, labor=False, fetch=False):
        items = gb.ItemSet((self.seeds, self.seeds.long() % CLASSES), names=("seeds", "labels"))
        pipe = gb.ItemSampler(items, size, shuffle=True, drop_last=True, seed=0).copy_to("cuda")
        pipe = (pipe.sample_layer_neighbor if labor else pipe.sample_neighbor)(self.graph, FANOUTS).pad_to_fixed_size()
        store = gb.BasicFeatureStore({("node", None, "x"): self.features})
        loader = gb.DataLoader(pipe.fetch_feature(store, ["x"]) if fetch else pipe)
        return endless(loader), pipe.stats

    def baseline(self, size):
        """Batches as ``(seeds, input nodes, layers)``. It draws with replacement, which is easier."""
        while True:
            order = torch.randperm(len(self.seeds), device="cuda")
            for seeds in order[: len(order) // size * size].split(size):
                nodes, layers = seeds, []
                for fanout in reversed(FANOUTS):
                    nodes, layer = self._hop(nodes, fanout)
                    layers.insert(0, layer)
                yield seeds, nodes, layers

    def _hop(self, columns, fanout):
        starts = self.graph.csc_indptr[columns]
        degrees = self.graph.csc_indptr[columns + 1] - starts
        counts = degrees.clamp(max=fanout)
        targets = torch.repeat_interleave(counts.long())
        offsets = (torch.rand(len(targets), device="cuda") * degrees[targets] * (1 - 2**-20)).long()
        nodes, places = torch.cat([columns, self.graph.indices[starts[targets] + offsets]]).unique(return_inverse=True)
        is_new = torch.ones_like(nodes, dtype=torch.bool).index_fill_(0, places[: len(columns)], False)
        rows = is_new.cumsum(0) + (len(columns) - 1)
        rows[places[: len(columns)]] = torch.arange(len(columns), device="cuda")
        return torch.empty_like(nodes).scatter_(0, rows, nodes), (rows[places[len(columns) :]], targets, counts)


def milliseconds(work, calls):
    """For one call, in the median of five rounds after one that warms up. The GPU finishes each round."""
    rounds = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        rounds.append(1000 * (time.perf_counter() - start) / calls)
    return statistics.median(rounds[1:])


def time_loading(workload, case, size, calls):
    """The baseline's time and work, which LABOR lacks, and then ours."""
    theirs, (ours, stats) = workload.baseline(size), workload.loader(size, case == "labor", case == "fetch")
    _, nodes, layers = next(theirs)
    read = (lambda: workload.features[next(theirs)[1]]) if case == "fetch" else theirs.__next__
    baseline = "" if case == "labor" else cell(milliseconds(read, calls), len(nodes), sum(len(s) for s, *_ in layers))
    ms = milliseconds(ours.__next__, calls)
    return baseline, ms, cell(ms, stats.real_nodes / stats.batches, stats.real_edges / stats.batches)


def cell(ms, nodes, edges):
    return f"{ms:.3f} ({nodes / 1000:.0f}k, {edges / 1000:.0f}k)"


def new_step():
    model = MeanSage().to("cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(x, layers, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(x, layers), labels).backward()
        optimizer.step()

    return step, optimizer


def time_training(workload, size, calls):
    """Milliseconds a step with its loading: the baseline's, and ours."""
    theirs, (ours, _) = workload.baseline(size), workload.loader(size, fetch=True)
    (eager, _), (step, optimizer) = new_step(), new_step()

    def baseline():
        seeds, nodes, layers = next(theirs)
        eager(workload.features[nodes], layers, seeds % CLASSES)

    def on_batch(batch):
        x = batch.node_features["x"]
        layers = [(*layer.to_pyg(x).edge_index, layer.sampled_csc.indptr.diff()) for layer in batch.sampled_subgraphs]
        step(x, layers, batch.labels)

    captured = gb.capture(on_batch, optimizers=[optimizer])
    return milliseconds(baseline, calls), milliseconds(lambda: captured(next(ours)), calls)


def main():
    args = common_arguments(__doc__).parse_args()
    if not torch.cuda.is_available():
        print(f"There is no CUDA GPU for torch {torch.__version__}, so nothing was measured.")
        sys.exit(0 if args.tiny else 1)
    workload, calls = Workload(graphs.load(*inputs_of(CASES["fetch"], args))), 8 if args.tiny else 200
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; {workload.graph.num_nodes:,} nodes")
    print(
        "Milliseconds a batch (nodes, edges a batch)\n\n| Case | Baseline | gbpipes | Target | Met |"
        + "\n"
        + "|---" * 5
    )
    for case, most in LOADING_TARGETS.items():
        baseline, ms, ours = time_loading(workload, case, 1024, calls)
        print(f"| {case}, padded | {baseline} | {ours} | {most} | {'yes' if ms <= most else 'NO'} |", flush=True)
    for size, least in TRAINING_TARGETS.items():
        baseline, ms = time_training(workload, size, calls)
        met = "yes" if baseline / ms >= least else "NO"
        print(
            f"| training, {size} seeds | {baseline:.2f} | {ms:.2f} ({baseline / ms:.1f}×) | {least}× | {met} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
