"""Measure the memory and traffic of several ranks on one host, on a scale model of ogbn-papers100M.

    python benchmarks/scaling.py --ranks 4

The ranks map one saved graph, shard its features, and talk over the loopback interface, whose counter gives the
traffic: keep other loopback traffic low meanwhile. It needs Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import gbpipes as gb

NODES, EDGES, WIDTH = 111_059_956, 1_615_685_872, 128
BATCH_SIZE, FANOUTS, STEPS = 1024, [10, 10, 10], 4


def write_data(folder: Path, nodes: int, edges: int) -> None:
    gb.from_edges(np.random.default_rng(0).integers(nodes, size=(2, edges), dtype=np.int32), nodes).save(
        folder / "graph"
    )
    np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (nodes, WIDTH))[:] = 1


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def mapped_bytes(folder: Path) -> int:
    """The memory that holds files of ``folder``, with each page divided among the processes that map it."""
    pattern = re.escape(str(folder)) + r"/[^\n]*\n.*?^Pss:\s+(\d+)"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL | re.MULTILINE)))


def loopback_bytes() -> int:
    dist.barrier()
    return int(re.findall(r"^\s*lo:\s*(\d+)", Path("/proc/net/dev").read_text(), re.MULTILINE)[0])


def work(rank: int, ranks: int, folder: Path, batch_size: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks)
    graph = gb.load_graph(folder / "graph")
    before = private_bytes()
    feature = gb.ShardedFeature.split(folder / "x.npy")
    share = private_bytes() - before

    items = gb.ItemSet(STEPS * batch_size * ranks, "seeds")
    pipe = gb.DistributedItemSampler(items, batch_size, seed=0, even_steps=True).sample_neighbor(graph, FANOUTS)
    loader = gb.DataLoader(pipe.fetch_feature(gb.BasicFeatureStore({("node", None, "x"): feature}), ["x"]))
    before = loopback_bytes()
    rows = sum(len(batch.node_features["x"]) for batch in loader)
    traffic = loopback_bytes() - before
    totals = torch.tensor([mapped_bytes(folder / "graph"), share, rows])
    dist.all_reduce(totals)
    mapped, shares, rows = totals.tolist()
    if rank == 0:
        saved = sum(path.stat().st_size for path in (folder / "graph").rglob("*") if path.is_file())
        expected = rows * (ranks - 1) / ranks * (4 * WIDTH + 8)
        print(f"{graph.total_num_nodes:,} nodes, {graph.total_num_edges:,} edges, {ranks} ranks")
        print(f"graph: {saved / 1e6:.1f} MB saved, {mapped / 1e6:.1f} MB resident in all ranks together")
        print(f"features: {feature.count() * WIDTH * 4 / 1e6:.1f} MB in all, {shares / ranks / 1e6:.1f} MB a rank")
        print(f"a batch of {batch_size} seeds: {rows / STEPS / ranks:,.0f} input nodes")
        per_batch = 1e-6 / (STEPS * ranks)
        print(f"traffic a batch: {traffic * per_batch:.1f} MB, calculated {expected * per_batch:.1f} MB")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--scale", type=int, default=100, help="divide the nodes and edges by this")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    ranks, scale, batch_size = (2, 20_000, 16) if options.tiny else (options.ranks, options.scale, BATCH_SIZE)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        write_data(folder, NODES // scale, EDGES // scale)
        start = multiprocessing.get_context("fork").Process
        processes = [start(target=work, args=(rank, ranks, folder, batch_size)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
