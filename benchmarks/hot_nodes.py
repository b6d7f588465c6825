"""Measure the traffic that replicating the rows of `hot_nodes` saves, on real graphs.

    python benchmarks/hot_nodes.py --data FOLDER

The ranks run on this machine. Keep other loopback traffic low meanwhile. It needs Linux.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from ranks import cost_of_epoch, run_job

import gbpipes as gb

WIDTH = 128
EDGE_LISTS = {  # with whether a line stands for both directions
    "Facebook": ("musae-facebook/musae_facebook_edges.csv.gz", True),
    "GitHub": ("musae-github/musae_git_edges.csv.gz", True),
    "Slashdot": ("soc-Slashdot0902/soc-Slashdot0902.txt.gz", False),
}


def graphs_in(data):
    if data is None:
        yield "generated", gb.from_edges(np.random.default_rng(0).zipf(1.3, (2, 2000)) % 200, 200)
        return
    yield "Cora", gb.from_edges(np.load(data / "cora" / "cora.npz")["edge_index"])
    for name, (path, undirected) in EDGE_LISTS.items():
        ends = np.loadtxt(data / path, np.int64, delimiter="," if undirected else None, skiprows=int(undirected))
        yield name, gb.from_edges(ends.T, undirected=undirected)


def savings(graph, batch_size, fanouts, fractions):
    """For each fraction, the shares saved: of bytes, of remote reads, and of those by the best list for this epoch."""
    table = torch.zeros(graph.num_nodes, WIDTH)

    def sampled():
        items = gb.ItemSet(graph.num_nodes, "seeds")
        source = gb.DistributedItemSampler(items, batch_size, shuffle=True, seed=0, even_steps=True)
        return source.sample_neighbor(graph, fanouts)

    def traffic(feature):
        pipe = sampled().fetch_feature(gb.BasicFeatureStore({("node", None, "x"): feature}), ["x"])
        return cost_of_epoch(gb.DataLoader(pipe)).bytes

    plain, reads = gb.ShardedFeature.split(table), torch.zeros(graph.num_nodes, dtype=torch.int64)
    for batch in sampled():
        reads += torch.bincount(batch.input_nodes, minlength=graph.num_nodes)
    reads[plain.local_rows.start : plain.local_rows.stop] = 0
    dist.all_reduce(reads)
    before, results = traffic(plain), []
    for fraction in fractions:
        hot = gb.hot_nodes(sampled(), fraction)
        avoided, best = reads[hot].sum(), reads.topk(round(fraction * graph.num_nodes)).values.sum()
        after = traffic(gb.ShardedFeature.split(table, replicate=hot))
        results.append((1 - after / before, float(avoided / reads.sum()), float(best / reads.sum())))
    return results


def measure(data, workloads, fractions):
    return [
        (name, *workload, savings(graph, *workload, fractions))
        for name, graph in graphs_in(data)
        for workload in workloads
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder of real datasets")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.05, 0.2])
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs")
    args = parser.parse_args()
    if args.ranks < 2 or not (args.data or args.tiny):
        parser.error("it needs --data, and two or more ranks")
    workloads = [(64, [10, 10])] if args.tiny else [(64, [10, 10]), (1024, [10, 10, 10])]
    ranks = 2 if args.tiny else args.ranks
    rows = run_job(measure, ranks, args.data, workloads, args.fractions)
    print(f"Saved in an epoch on {ranks} ranks, with {WIDTH} float32 a row\n")
    print("| Graph | Seeds | Fanouts | Rows kept | Bytes | Remote reads | Remote reads, at best |")
    print("|---|---:|---|---:|---:|---:|---:|")
    for name, batch_size, fanouts, results in rows:
        for fraction, shares in zip(args.fractions, results):
            saved = " | ".join(f"{share:.1%}" for share in shares)
            print(f"| {name} | {batch_size} | {fanouts} | {fraction:.0%} | {saved} |")


if __name__ == "__main__":
    main()
