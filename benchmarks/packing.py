"""Loading and packing many small graphs: time beside PyG's loader, the share of slots filled, and planning time.

python benchmarks/packing.py --data FOLDER

FOLDER holds hiv/graphs.npz and qm9/sizes.csv.gz. Without it the graphs are random, with similar sizes.
"""

import argparse
import functools
import importlib.util
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import gbpipes as gb
from gbpipes.kernels.cpu.packing import best_fit

BATCH_SIZE = 256


def random_sizes(count, median, largest):
    rng = np.random.default_rng(0)
    nodes = np.clip(rng.lognormal(np.log(median), 0.4, count), 2, largest).astype(np.int64)
    return nodes, 2 * (nodes - 1 + rng.binomial(nodes // 4, 0.5))


def loops(nodes, edges, **attributes):
    """Graphs of which only the sizes matter."""
    return gb.GraphSet.from_arrays(nodes, edges, np.zeros((2, edges.sum()), np.int32), **attributes)


def molecules(args):
    """HIV, with the 9 node and 3 edge columns of int64 that OGB gives it."""
    if args.data is None:
        nodes, edges = random_sizes(600 if args.tiny else 41_127, 23, 200)
        ends, labels = np.zeros((2, edges.sum()), np.int32), np.zeros(len(nodes))
        atoms, bonds = np.ones(nodes.sum()), np.ones(edges.sum())
    else:
        file = np.load(args.data / "hiv" / "graphs.npz")
        names = "num_nodes", "num_edges", "edge_index", "labels", "atomic_number", "bond_type"
        nodes, edges, ends, labels, atoms, bonds = (file[name] for name in names)
    x, edge_attr = (column.astype(np.int64)[:, None].repeat(width, 1) for column, width in ((atoms, 9), (bonds, 3)))
    graphs = gb.GraphSet.from_arrays(nodes, edges, ends, x=x, edge_attr=edge_attr, y=labels.astype(np.int64))
    return graphs[:600] if args.tiny else graphs


def timed(works, rounds):
    """The median wall and CPU seconds of each of ``works``. They take turns, and a first round warms up."""
    times = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, own in zip(works, times):
            wall, cpu = time.perf_counter(), time.process_time()
            work()
            own.append((time.perf_counter() - wall, time.process_time() - cpu))
    return [[statistics.median(column) for column in zip(*own[1:])] for own in times]


def loaders(graphs):
    if importlib.util.find_spec("torch_geometric"):
        from torch_geometric.data import Data
        from torch_geometric.loader import DataLoader

        from gbpipes import pyg

        data = [Data(x=one.x, edge_index=one.edge_index, edge_attr=one.edge_attr, y=one.y) for one in graphs]
        yield "PyG `DataLoader`, over a list", DataLoader(data, BATCH_SIZE, shuffle=True)
        yield "`pyg.DataLoader`", pyg.DataLoader(data, BATCH_SIZE, shuffle=True)
        sizes = gb.ItemSampler(graphs, BATCH_SIZE, shuffle=True).pad_to_fixed_size().sizes
        yield "`pyg.FixedSizeDataLoader`", pyg.FixedSizeDataLoader(data, BATCH_SIZE + 1, True, sizes)
    yield "`ItemSampler`", gb.DataLoader(gb.ItemSampler(graphs, BATCH_SIZE, shuffle=True))
    yield "`ItemSampler`, padded", gb.DataLoader(gb.ItemSampler(graphs, BATCH_SIZE, shuffle=True).pad_to_fixed_size())
    options = gb.FixedSizeOptions.suggest(graphs, BATCH_SIZE)
    yield "`ItemSampler`, packed", gb.DataLoader(gb.ItemSampler(graphs, BATCH_SIZE, shuffle=True).pack(options))
    yield "`PackedSampler`, planning included", gb.DataLoader(gb.PackedSampler(graphs, options, shuffle=True))


def report_loading(graphs, rounds):
    print(f"\nA shuffled epoch of {len(graphs):,} graphs, about {BATCH_SIZE} in a batch\n")
    print("| Loader | Batches | Nodes, edges a batch | Wall ms | CPU ms | Speed-up |\n|---|---|---|---|---|---|")
    first, named = None, dict(loaders(graphs))
    times = timed([lambda loader=loader: sum(1 for _ in loader) for loader in named.values()], rounds)
    for (name, loader), (wall, cpu) in zip(named.items(), times):
        shapes = [(len(batch.x), batch.edge_index.shape[1]) for batch in loader]
        first = first or wall
        nodes, edges = np.mean(shapes, 0)
        cells = (
            len(shapes),
            f"{nodes:.0f}, {edges:.0f}",
            f"{1e3 * wall:.1f}",
            f"{1e3 * cpu:.1f}",
            f"{first / wall:.1f}×",
        )
        print("|", " | ".join(map(str, (name, *cells))), "|")


def fewest_packs(sizes, room):
    """Martello and Toth's lower bound L2, for one dimension."""
    large = sizes[2 * sizes > room]
    bounds = []
    for small in np.unique(np.append(sizes[2 * sizes <= room], 0)):
        rest = sizes[(sizes >= small) & (2 * sizes <= room)].sum() - (room - large[large <= room - small]).sum()
        bounds.append(len(large) + max(0, -(-rest // room)))
    return max(bounds)


def report_fill(cases, epochs):
    print(f"\nSlots filled, not counting the one kept for padding; the worst of {epochs} shuffled epochs\n")
    print(
        "| Graphs | Real nodes, edges | Packs | Lower bound | Nodes | At the bound | Edges | Nodes in order | Plan ms |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for name, graphs, nodes, edges in cases:
        options = gb.FixedSizeOptions(nodes + 1, edges + 1, 257)
        sampler, plans, seconds = gb.PackedSampler(graphs, options, shuffle=True, seed=0), [], []
        for _ in range(epochs):
            start = time.process_time()
            len(sampler)
            seconds.append(time.process_time() - start)
            plans.append([frozenset(pack.graph_ids.tolist()) for pack in sampler])
        assert len({frozenset(plan) for plan in plans}) == epochs, "every epoch must have new packs"
        packs, in_order = max(map(len, plans)), sum(1 for _ in gb.ItemSampler(graphs, 4096, shuffle=True).pack(options))
        bound = max(fewest_packs(graphs.num_nodes.numpy(), nodes), fewest_packs(graphs.num_edges.numpy(), edges))
        node_packs, edge_packs = int(graphs.num_nodes.sum()) / nodes, int(graphs.num_edges.sum()) / edges
        shares = node_packs / packs, node_packs / bound, edge_packs / packs, node_packs / in_order
        print(
            f"| {name} | {nodes}, {edges} | {packs:,} | {bound:,} | {' | '.join(f'{share:.2%}' for share in shares)} "
            f"| {1e3 * statistics.median(seconds):.0f} |"
        )


def report_planning(graphs, copies, rounds):
    print("\nPlanning one epoch of HIV's sizes, repeated\n\n| Graphs | Wall ms | CPU ns a graph |\n|---|---|---|")
    sizes = torch.stack([graphs.num_nodes, graphs.num_edges, torch.ones(len(graphs), dtype=torch.int64)], 1).numpy()
    for times in copies:
        many = np.tile(sizes, (times, 1))
        order = np.random.default_rng(0).permutation(len(many))
        ((wall, cpu),) = timed([functools.partial(best_fit, many, np.array([222, 502, 256]), order)], rounds)
        print(f"| {len(many):,} | {1e3 * wall:.1f} | {1e9 * cpu / len(many):.0f} |")


def fill_cases(args, hiv):
    if args.data is None:
        heavy, whole = (random_sizes(600 if args.tiny else 133_885, *shape) for shape in ((8, 9), (18, 24)))
    else:
        table = np.loadtxt(args.data / "qm9" / "sizes.csv.gz", np.int64, delimiter=",", skiprows=1)
        heavy, whole = table[: 600 if args.tiny else None].T.reshape(2, 2, -1)
    yield "HIV", hiv, 222, 502
    for name, graphs in (("HIV", hiv), ("QM9", loops(*whole)), ("QM9, heavy atoms", loops(*heavy))):
        if name == "QM9":
            yield name, graphs, int(graphs.num_nodes.max()), int(graphs.num_edges.max())
        best = gb.FixedSizeOptions.suggest(graphs, None if name == "HIV" else 16)
        yield f"{name}, suggested", graphs, best.num_nodes - 1, best.num_edges - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder of real datasets")
    parser.add_argument("--only", choices=["loading", "fill", "planning"])
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    args = parser.parse_args()
    graphs, rounds = molecules(args), 1 if args.tiny else 7
    if args.data is None:
        print("These are random stand-ins for the datasets named. Pass --data for the real ones.")
    if args.only in (None, "loading"):
        report_loading(graphs, rounds)
    if args.only in (None, "fill"):
        report_fill(fill_cases(args, graphs), 2)
    if args.only in (None, "planning"):
        report_planning(graphs, (1, 10, 100), min(rounds, 3))


if __name__ == "__main__":
    main()
