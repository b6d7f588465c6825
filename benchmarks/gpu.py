"""Sampling, fetching and training on a GPU, against sampling written with torch operations and eager training.

python benchmarks/gpu.py

It exits with 1 if a target is missed. check_gpu.sh runs all of its stages, and the tests.
"""

import dataclasses
import functools
import itertools
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

import graphs
import models
import torch
import torch.nn.functional as F
from cases import CASES, graphbolt_size
from measure import endless, steady_state
from run import TINY, common_arguments
from torch import cuda
from torch.utils._pytree import tree_leaves

import gbpipes as gb

LOADING_TARGETS = {"neighbor": 0.25, "fetch": 0.5, "labor": 0.6}
"""The most milliseconds a batch on an H100 or H200."""
TRAINING_TARGETS = {128: 7.0, 1024: 1.8}
"""The least ratio to the baseline, by the number of seeds."""
THREADS = (1, 2, 4, 8, 16)
FUSED_ADAM = True


@dataclasses.dataclass(frozen=True)
class Size:
    """How much is run. The targets are for the defaults."""

    scale: float = 1.0
    most_seeds: int = 1024
    fanouts: tuple = (10, 10, 10)
    width: int = 256
    padding: str = "auto"
    calls: int = 200
    rounds: int = 5
    seconds: float = 1.5


SMOKE = Size(TINY, most_seeds=128)
SMALLEST = Size(TINY / 20, most_seeds=2, fanouts=(2, 2), width=8, padding="worst_case", calls=2, rounds=1, seconds=0.01)


class MeanSage(torch.nn.Module):
    """The baseline's model, on a list of edges."""

    def __init__(self, size):
        super().__init__()
        widths = [graphs.FEATURES, *[size.width] * (len(size.fanouts) - 1), models.CLASSES]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(2 * a, b) for a, b in itertools.pairwise(widths))

    def forward(self, x, layers):
        for i, (linear, (sources, targets, degrees)) in enumerate(zip(self.layers, layers)):
            x = x.relu() if i else x
            own = x[: len(degrees)]
            total = torch.zeros_like(own).index_add_(0, targets, x.index_select(0, sources))
            x = linear(torch.cat([own, total / degrees.clamp(min=1)[:, None]], 1))
        return x


class Workload:
    """The graph and its features, on one device."""

    def __init__(self, arrays, size, device):
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self.graph = gb.fused_csc_sampling_graph(tensors["indptr"], tensors["indices"]).to(device)
        self.features, self.size, self.device = tensors["features"].to(device), size, device
        self.seeds = torch.arange(self.graph.num_nodes, dtype=torch.int32)

    def pipe(self, case, seeds=1024, padded=True):
        items = gb.ItemSet((self.seeds, self.seeds.long() % models.CLASSES), names=("seeds", "labels"))
        pipe = gb.ItemSampler(items, min(seeds, self.size.most_seeds), shuffle=True, drop_last=True, seed=0)
        pipe = pipe if self.device == "cpu" else pipe.copy_to(self.device)
        pipe = (pipe.sample_layer_neighbor if case == "labor" else pipe.sample_neighbor)(self.graph, self.size.fanouts)
        if case == "fetch":
            pipe = pipe.fetch_feature(gb.BasicFeatureStore({("node", None, "x"): self.features}), ["x"])
        return pipe.pad_to_fixed_size(self.size.padding) if padded else pipe

    def captured_step(self):
        """A training step of `gbpipes.nn`'s GraphSAGE. Each has the same first weights."""
        torch.manual_seed(0)
        case = dataclasses.replace(CASES["fetch"], fanouts=self.size.fanouts)
        model = models.Model(gb.nn, models.Workload(case, self.size.width)).to(self.device)
        step, optimizer = training_step(model)
        return gb.capture(lambda b: step(b.labels, b.sampled_subgraphs, b.node_features), optimizers=[optimizer])

    def baseline(self, count=1024):
        """Batches as ``(seeds, input nodes, layers)``. It draws with replacement, which is easier."""
        count = min(count, self.size.most_seeds)
        while True:
            order = torch.randperm(len(self.seeds), device="cuda")
            for seeds in order[: len(order) // count * count].split(count):
                nodes, layers = seeds, []
                for fanout in reversed(self.size.fanouts):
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


def training_step(model):
    optimizer = torch.optim.Adam(model.parameters(), fused=FUSED_ADAM)

    def step(labels, *inputs):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(*inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, optimizer


def milliseconds(work, size):
    """For one call, in the median round after one that warms up. The GPU finishes each round."""
    rounds = []
    for _ in range(size.rounds + 1):
        cuda.synchronize()
        start = time.perf_counter()
        for _ in range(size.calls):
            work()
        cuda.synchronize()
        rounds.append(1000 * (time.perf_counter() - start) / size.calls)
    return statistics.median(rounds[1:])


def with_costs(work, size):
    """`milliseconds`, and cells for the host's share of them and for the GPU's memory, which the graph is part of."""
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    ms, host = milliseconds(work, size), []
    for _ in range(size.calls):
        cuda.synchronize()  # so that the call waits for nothing
        start = time.perf_counter()
        work()
        host.append(1000 * (time.perf_counter() - start))
    return ms, f"{statistics.median(host):.3f} | {cuda.max_memory_reserved() / 2**30:.1f}"


def cell(ms, nodes, edges):
    return f"{ms:.3f} ({nodes / 1000:.0f}k, {edges / 1000:.0f}k)"


def time_loading(workload, case):
    """The cells of one case, and whether it met its target. LABOR has no baseline."""
    theirs, pipe, size = workload.baseline(), workload.pipe(case), workload.size
    _, nodes, layers = next(theirs)
    read = (lambda: workload.features[next(theirs)[1]]) if case == "fetch" else theirs.__next__
    baseline = "" if case == "labor" else cell(milliseconds(read, size), len(nodes), sum(len(s) for s, *_ in layers))
    (ms, costs), stats = with_costs(endless(gb.DataLoader(pipe)).__next__, size), pipe.stats
    ours, most = cell(ms, stats.real_nodes / stats.batches, stats.real_edges / stats.batches), LOADING_TARGETS[case]
    return f"{case}, padded | {baseline} | {ours} | {costs} | {most}", ms <= most


def time_training(workload, seeds):
    """As `time_loading`, for a training step with its loading."""
    theirs, ours = workload.baseline(seeds), endless(gb.DataLoader(workload.pipe("fetch", seeds)))
    (eager, _), captured = training_step(MeanSage(workload.size).to("cuda")), workload.captured_step()

    def step():
        ids, nodes, layers = next(theirs)
        eager(ids % models.CLASSES, workload.features[nodes], layers)

    baseline, least = milliseconds(step, workload.size), TRAINING_TARGETS[seeds]
    ms, costs = with_costs(lambda: captured(next(ours)), workload.size)
    cells = f"training, {seeds} seeds | {baseline:.2f} | {ms:.2f} ({baseline / ms:.1f}×) | {costs} | {least}×"
    return cells, baseline / ms >= least


def benchmark(arrays, size):
    """Print each case beside its target, and return whether any missed it. Only the full size is judged."""
    workload, missed = Workload(arrays, size, "cuda"), False
    print("Milliseconds a batch (nodes, edges a batch)\n")
    print("| Case | Baseline | gbpipes | Of that, the host | GiB reserved | Target | Met |\n" + "|---" * 7 + "|")
    cases = [functools.partial(time_loading, workload, case) for case in LOADING_TARGETS]
    for measure in cases + [functools.partial(time_training, workload, seeds) for seeds in TRAINING_TARGETS]:
        cells, met = measure()
        verdict = "" if size != Size() else "yes" if met else "NO"
        print(f"| {cells} | {verdict} |", flush=True)
        missed |= verdict == "NO"
    return missed


def smoke(arrays, size):
    """Raise unless replayed batches and captured steps on the GPU are the CPU's."""
    warnings.filterwarnings("error", category=gb.GBWarning)  # such as that a pipe does not replay
    workloads = [Workload(arrays, size, device) for device in ("cuda", "cpu")]
    for case in LOADING_TARGETS:
        count = 6 if case == "fetch" else 3  # enough for a graph to be recorded and replayed
        batches = [list(itertools.islice(gb.DataLoader(workload.pipe(case)), count)) for workload in workloads]
        ours, theirs = ([leaf.cpu() for leaf in tree_leaves(own) if torch.is_tensor(leaf)] for own in batches)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        print(f"{case}: {count} batches are the CPU's", flush=True)
        if case == "fetch":
            losses = [list(map(workload.captured_step(), own)) for workload, own in zip(workloads, batches)]
            torch.testing.assert_close(*(torch.stack(own).cpu() for own in losses), rtol=0.01, atol=0)
            print(f"training: {count} losses are the CPU's", flush=True)


def cpu_loading(arrays, size):
    """Print the time of unpadded batches that the CPU makes, by the number of threads."""
    workload = Workload(arrays, size, "cpu")
    pipes = {case: workload.pipe(case, padded=False) for case in ("neighbor", "fetch")}
    pipes["fetch, copied to the GPU"] = workload.pipe("fetch", padded=False).copy_to("cuda")
    print(f"Milliseconds a batch on the CPU, by threads\n\n| Case | {' | '.join(map(str, THREADS))} |")
    print("|---" * (len(THREADS) + 1) + "|")
    for name, pipe in pipes.items():
        print(f"| {name} |", end="")
        for threads in THREADS:
            ms = steady_state(gb.DataLoader(pipe, threads), graphbolt_size, size.seconds, size.rounds)["ms"]
            print(f" {ms:.2f} |", end="", flush=True)
        print()


def main():
    stages = {"benchmark": benchmark, "smoke": smoke, "cpu": cpu_loading}
    parser = common_arguments(__doc__)
    parser.add_argument(
        "--stage",
        choices=[*stages, "inputs"],
        default="benchmark",
        help="smoke compares a few batches and steps with the CPU's, cpu times loading on the CPU by the number of "
        "threads, and inputs only builds the graph",
    )
    args = parser.parse_args()
    if not cuda.is_available():
        print(f"There is no CUDA GPU for torch {torch.__version__}, so nothing was measured.")
        sys.exit(0 if args.tiny else 1)
    size = SMALLEST if args.tiny else SMOKE if args.stage == "smoke" else Size()
    cache = Path(args.cache) / "smoke" if args.stage == "smoke" else args.cache  # the inputs may be built meanwhile
    folders = [graphs.prepare(cache, name, size.scale) for name in CASES["fetch"].inputs]
    print(f"{cuda.get_device_name()}, {os.cpu_count()} CPUs, torch {torch.__version__}; inputs in {cache}")
    if args.stage != "inputs" and stages[args.stage](graphs.load(*folders), size):
        sys.exit(1)


if __name__ == "__main__":
    main()
