"""Measure a batch's time and traffic, and a rank's memory, on a scale model of ogbn-papers100M.

    python benchmarks/scaling.py --ranks 1 2 4

All ranks run on this machine and share its cores. Keep other loopback traffic low meanwhile. It needs Linux.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from ranks import cost_of_epoch, mean_over_ranks, run_job

import gbpipes as gb
from gbpipes.core.record import tensors_in

NODES, EDGES, WIDTH = 111_059_956, 1_615_685_872, 128
FANOUTS = [10, 10, 10]
COLUMN_BYTES, EDGE_BYTES, ROW_BYTES = 16, 8, 8 + 4 * WIDTH  # what travels for each that another rank holds


def write_data(folder, nodes, edges):
    folder.mkdir()
    ends = np.random.default_rng(0).integers(nodes, size=(2, edges), dtype=np.int32)
    gb.from_edges(ends, nodes).save(folder / "graph")
    np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (nodes, WIDTH))[:] = 1


def memory(field):
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_during(function, *arguments):
    """The result of a call, and the most resident memory of this process in it."""
    Path("/proc/self/clear_refs").write_text("5")
    return function(*arguments), memory("VmHWM")


def loader(graph, feature, batch_size, steps):
    items = gb.ItemSet(steps * batch_size * dist.get_world_size(), "seeds")
    pipe = gb.DistributedItemSampler(items, batch_size, shuffle=True, seed=0, even_steps=True)
    pipe = pipe.sample_neighbor(graph, FANOUTS)
    if feature is not None:
        pipe = pipe.fetch_feature(gb.BasicFeatureStore({("node", None, "x"): feature}), ["x"])
    return gb.DataLoader(pipe)


def counts_of(batch):
    layers = [layer.sampled_csc for layer in batch.sampled_subgraphs]
    size = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(batch)}.values())
    return (
        sum(len(own.indptr) - 1 for own in layers),
        sum(len(own.indices) for own in layers),
        len(batch.input_nodes),
        size,
    )


def measure(folder, batch_size, steps, rounds):
    """One rank's work. Returns the table's column, with the means over the ranks."""
    small = gb.ShardedGraph.split(folder / "small" / "graph"), gb.ShardedFeature.split(folder / "small" / "x.npy")
    cost_of_epoch(loader(*small, 2, 2))  # loads the kernels
    del small

    model, idle = folder / "model", memory("VmRSS")
    graph, splitting = peak_during(gb.ShardedGraph.split, model / "graph")
    with_graph = memory("VmRSS")
    _, sampling = peak_during(cost_of_epoch, loader(graph, None, batch_size, steps))
    before = memory("VmRSS")
    feature = gb.ShardedFeature.split(model / "x.npy")
    rows = memory("VmRSS") - before
    _, fetching = peak_during(cost_of_epoch, loader(graph, feature, batch_size, steps))

    whole = gb.load_graph(model / "graph")
    counts = [counts_of(batch) for batch in loader(whole, None, batch_size, steps)]
    columns, edges, inputs, size = map(statistics.fmean, zip(*counts))
    pipes = {
        "mapped graph": (whole, None),
        "sharded graph": (graph, None),
        "mapped graph, sharded features": (whole, feature),
        "sharded graph and features": (graph, feature),
    }
    turns = [
        {name: cost_of_epoch(loader(*own, batch_size, steps)) for name, own in pipes.items()} for _ in range(rounds)
    ]
    remote = 1 - 1 / dist.get_world_size()
    structure = remote * (columns * COLUMN_BYTES + edges * EDGE_BYTES)
    saved = sum(path.stat().st_size for path in (model / "graph").rglob("*") if path.is_file())
    sizes = {
        "sent a batch, sharded graph": min(own["sharded graph"].bytes for own in turns),
        "sent a batch, sharded graph, calculated": structure,
        "sent a batch, sharded graph and features": min(own["sharded graph and features"].bytes for own in turns),
        "sent a batch, sharded graph and features, calculated": structure + remote * inputs * ROW_BYTES,
        "the graph's files, divided by the ranks": saved / dist.get_world_size(),
        "memory of a rank after splitting the graph": with_graph - idle,
        "peak memory while splitting it": splitting - idle,
        "a batch without features": size,
        "peak memory while sampling": sampling - idle,
        "the features, divided by the ranks": feature.count() * WIDTH * 4 / dist.get_world_size(),
        "memory added by splitting them": rows,
        "a batch with features": size + inputs * WIDTH * 4,
        "peak memory while sampling and fetching": fetching - idle,
    }
    figures = {"columns a batch": columns, "edges a batch": edges, "input nodes a batch": inputs}
    figures |= {f"ms a batch, {name}": statistics.median(own[name].milliseconds for own in turns) for name in pipes}
    figures |= {f"MB: {name}": value / 1e6 for name, value in sizes.items()}
    return dict(zip(figures, mean_over_ranks(*figures.values())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--scale", type=int, default=100, help="divide the nodes and edges by this")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs")
    args = parser.parse_args()
    jobs, scale, work = ([2], 20_000, (16, 2, 1)) if args.tiny else (args.ranks, args.scale, (args.batch_size, 10, 3))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        write_data(Path(name, "small"), 1000, 15_000)
        write_data(Path(name, "model"), NODES // scale, EDGES // scale)
        results = [run_job(measure, ranks, Path(name), *work) for ranks in jobs]
    print(f"{NODES // scale:,} nodes, {EDGES // scale:,} edges, {work[0]} seeds a batch, fanouts {FANOUTS}\n")
    print(f"| Ranks | {' | '.join(map(str, jobs))} |\n|---|{'---:|' * len(jobs)}")
    for row in results[0]:
        print(f"| {row} | {' | '.join(f'{own[row]:,.2f}' for own in results)} |")


if __name__ == "__main__":
    main()
