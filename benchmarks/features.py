"""Times feature reads from memory, disk and the CPU cache, and preprocessing and opening an OnDiskDataset.

python benchmarks/features.py --peer gb21=PYTHON --peer gb23=PYTHON
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

METADATA = """
graph:
  nodes: [{num: %d}]
  edges: [{format: numpy, path: edges.npy}]
feature_data:
  - {domain: node, name: x, format: numpy, in_memory: false, path: x.npy}
"""


def write_dataset(folder, rows):
    rng = np.random.default_rng(0)
    folder.mkdir()
    np.save(folder / "x.npy", rng.random((rows, 100), np.float32))
    np.save(folder / "edges.npy", rng.integers(rows, size=(2, 10 * rows)))
    (folder / "metadata.yaml").write_text(METADATA % rows)


def milliseconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return 1000 * (time.perf_counter() - start)


def evict(path):
    """Drop a file that nobody has mapped from the system's cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(gb, folder):
    """Milliseconds by case. A batch is a twentieth of the rows, and half of its IDs fall on the hottest eighth."""
    path = str(folder / "x.npy")
    table = torch.from_numpy(np.load(path))
    rng, rows = np.random.default_rng(1), len(table)
    order = rng.permutation(rows)
    batches = [torch.from_numpy(order[(rows * rng.random(rows // 20) ** 3).astype(int)]) for _ in range(30)]

    def steady(feature):
        return statistics.median([milliseconds(feature.read, ids) for ids in batches][15:])

    def cold():
        evict(path)
        return milliseconds(gb.DiskBasedFeature(path).read, batches[0][: rows // 400])

    results = {"read a batch from memory": steady(gb.TorchBasedFeature(table))}
    if hasattr(gb, "cpu_cached_feature"):
        for policy in ("sieve", "s3-fifo", "lru", "clock"):
            feature = gb.cpu_cached_feature(gb.TorchBasedFeature(table), table.nbytes // 4, policy)
            results[f"read a batch through a {policy} cache of a quarter"] = steady(feature)
    if hasattr(gb, "DiskBasedFeature"):
        try:
            results["read a batch from a warm file"] = steady(gb.DiskBasedFeature(path))
            if hasattr(os, "posix_fadvise"):
                results["read a twentieth of a batch from a cold file"] = statistics.median(cold() for _ in range(3))
        except RuntimeError as error:  # GraphBolt needs io_uring
            print(f"no disk reads: {error}", file=sys.stderr)
    for _ in range(2):  # the first time may compile
        shutil.rmtree(folder / "preprocessed", ignore_errors=True)
        results["preprocess"] = milliseconds(gb.OnDiskDataset, str(folder))
    results["open and load again"] = milliseconds(lambda: gb.OnDiskDataset(str(folder)).load())
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON", help="gb21 or gb23")
    parser.add_argument("--graphbolt", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.graphbolt:
        from dgl import graphbolt

        print(json.dumps(measure(graphbolt, args.graphbolt)))
        return

    import gbpipes

    rows = 4000 if args.tiny else 2_000_000
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "dataset")
        write_dataset(folder, rows)
        results = {"gbpipes": measure(gbpipes, folder)}
        for name, python in (peer.split("=", 1) for peer in args.peer if peer.startswith("gb")):
            run = subprocess.run([python, __file__, "--graphbolt", folder], stdout=subprocess.PIPE, check=True)
            results[name] = json.loads(run.stdout.splitlines()[-1])
    print(f"Milliseconds, for {rows:,} rows of 400 bytes and {10 * rows:,} edges\n")
    print(f"| | {' | '.join(results)} |\n|---|{'---:|' * len(results)}")
    for case in results["gbpipes"]:
        cells = [f"{times[case]:,.1f}" if case in times else "" for times in results.values()]
        print(f"| {case} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
