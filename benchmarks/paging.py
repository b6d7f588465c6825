"""Time sampling a mapped graph from a cold cache under a memory cap, with and without asking for pages ahead.

    python benchmarks/paging.py --folder FOLDER_ON_THE_DISK

The script keeps the cap itself, and so needs no privileges: once it has read that much from the disk, it drops the
graph from the system's cache before the next batch. A batch can exceed the cap while it runs, which favours page
faults. To use the memory limit of a container instead, pass --cap 0. It needs Linux.
"""

import argparse
import ctypes
import mmap
import os
import re
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gbpipes as gb
from gbpipes.kernels.cpu.paging import Pager

DEGREE, FANOUTS = 50, [10, 10]


def write_graph(folder, nodes):
    """Uniformly random sources, so that no page is hotter than another."""
    sources = np.random.default_rng(0).integers(nodes, size=nodes * DEGREE, dtype=np.int32)
    offsets = torch.arange(nodes + 1, dtype=torch.int32) * DEGREE
    ids = {gb.ORIGINAL_EDGE_ID: torch.arange(len(sources), dtype=torch.int32)}
    gb.fused_csc_sampling_graph(offsets, torch.from_numpy(sources), edge_attributes=ids).save(folder)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def disk_counts():
    """This process's bytes read from disks, and its page faults that waited for one."""
    read = int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])
    return np.array([read, resource.getrusage(resource.RUSAGE_SELF).ru_majflt])


def evict(graph, folder):
    for array in (graph.csc_indptr, graph.indices, *graph.edge_attributes.values()):  # mapped pages would stay
        before = array.data_ptr() % mmap.PAGESIZE
        place = ctypes.c_void_p(array.data_ptr() - before), ctypes.c_size_t(before + array.nbytes)
        ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def per_batch(graph, batch_size, seconds, after_batch=lambda: None):
    """The mean milliseconds, megabytes read and faults of a batch, on one thread."""
    source = gb.ItemSampler(gb.ItemSet(graph.num_nodes, "seeds"), batch_size, shuffle=True, seed=0)
    batches, costs = iter(source.sample_neighbor(graph, FANOUTS)), []
    next(batches)  # shuffles, and loads the kernels
    end = time.perf_counter() + seconds
    while len(costs) < 3 or time.perf_counter() < end:
        after_batch()
        before, start = disk_counts(), time.perf_counter()
        if next(batches, None) is None:
            break
        costs.append([1000 * (time.perf_counter() - start), *(disk_counts() - before) / [1e6, 1]])
    return np.mean(costs, 0)


def cold_per_batch(folder, cap, batch_size, seconds):
    graph = gb.load_graph(folder)
    evict(graph, folder)
    evicted_at = disk_counts()[0]

    def keep_cap():
        nonlocal evicted_at
        if cap and disk_counts()[0] - evicted_at >= cap:
            evict(graph, folder)
            evicted_at = disk_counts()[0]

    try:
        return per_batch(graph, batch_size, seconds, keep_cap)
    finally:
        evict(graph, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="where to write the graph. A file system in memory will not do")
    parser.add_argument("--nodes", type=int, default=5_000_000)
    parser.add_argument("--cap", type=int, default=256, help="megabytes of the graph that may be in memory")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=20, help="for each cold row")
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs")
    args = parser.parse_args()
    nodes, seconds = (2000, 0) if args.tiny else (args.nodes, args.seconds)
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        write_graph(folder := Path(name), nodes)
        size, cold = sum(path.stat().st_size for path in files_in(folder)), (args.cap * 10**6, args.batch_size, seconds)
        per_batch(gb.load_graph(folder), args.batch_size, 0)  # loads the kernels of a graph in memory
        warm = per_batch(gb.load_graph(folder), args.batch_size, seconds / 5)
        results = {"In the system's cache, without a cap": warm}
        with mock.patch.object(Pager, "is_due", lambda self: False):
            results["Cold and capped, pages faulted in"] = cold_per_batch(folder, *cold)
        results["Cold and capped, pages asked for ahead"] = cold_per_batch(folder, *cold)
    print(f"A graph of {size / 1e6:,.0f} MB, a cap of {args.cap} MB, {args.batch_size} seeds, fanouts {FANOUTS}\n")
    print("| A batch | ms | MB read | Faults that waited for the disk |\n|---|---:|---:|---:|")
    for case, figures in results.items():
        print(f"| {case} | {' | '.join(f'{figure:,.1f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
