"""Converting a large edge list from text, and sampling from the result under a cap on private memory. Linux only.

    python benchmarks/files.py [--peer gb21=PYTHON] [--inputs FOLDER] [--tiny]

The graph has the size of ogbn-products. Its text takes 1.9 GB, its features 5 GB, and results about 5 GB more.
Each step runs in a process of its own, whose time to import its libraries is left out.
"""

import argparse
import itertools
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CONVERSION_CAP = 2 * 10**9
SAMPLING_CAP = 10**9
BATCH_SIZE, FANOUTS = 256, [10, 10]


def write_edges(folder, num_nodes, num_edges):
    """A folder that GraphBolt can preprocess, with log-normal degrees and edges in no order."""
    import pyarrow as pa
    import pyarrow.csv

    if (folder / "metadata.yaml").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    urn = np.repeat(np.arange(num_nodes, dtype=np.int32), np.ceil(rng.lognormal(1.6, 1.15, num_nodes)).astype(int))
    with open(folder / "edges.csv", "wb") as file:
        for start in range(0, num_edges, 1 << 22):
            ends = urn[rng.integers(len(urn), size=(2, min(1 << 22, num_edges - start)))]
            table = pa.table({"source": ends[0], "target": ends[1]})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
    graph = {"nodes": [{"num": num_nodes}], "edges": [{"format": "csv", "path": "edges.csv"}]}
    (folder / "metadata.yaml").write_text(json.dumps({"dataset_name": "edges", "graph": graph}))


def write_features(path, num_nodes, width):
    """Row i is filled with i, so that what is fetched can be checked."""
    if path.exists():
        return
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (num_nodes, width)}
        )
        for start in range(0, num_nodes, 1 << 14):
            np.repeat(np.arange(start, min(start + (1 << 14), num_nodes), dtype=np.float32), width).tofile(file)
    partial.rename(path)


def convert(edges, out, num_nodes):
    import gbpipes as gb

    start = time.perf_counter()
    dataset = gb.convert_files(edges, out, num_nodes=int(num_nodes), progress=False)
    return {"seconds": time.perf_counter() - start, "edges": dataset.graph.num_edges}


def preprocess(folder):
    from dgl import graphbolt

    start = time.perf_counter()
    graphbolt.OnDiskDataset(folder, force_preprocess=True)
    return {"seconds": time.perf_counter() - start}


def open_folder(folder):
    import gbpipes as gb

    start = time.perf_counter()
    gb.load_dataset(folder)
    return {"seconds": time.perf_counter() - start}


def sample(folder, features, batches):
    import gbpipes as gb

    dataset = gb.load_dataset(folder)
    store = gb.BasicFeatureStore({("node", None, "x"): gb.DiskBasedFeature(features)})
    source = gb.ItemSampler(dataset.all_nodes_set, BATCH_SIZE, shuffle=True, seed=0)
    stream = iter(gb.DataLoader(source.sample_neighbor(dataset.graph, FANOUTS).fetch_feature(store, ["x"])))
    next(stream)
    start, nodes = time.perf_counter(), []
    for batch in itertools.islice(stream, int(batches)):
        assert (batch.node_features["x"][:, -1] == batch.input_nodes).all()
        nodes.append(len(batch.input_nodes))
    return {"seconds": (time.perf_counter() - start) / len(nodes), "nodes": sum(nodes) // len(nodes)}


STEPS = {step.__name__: step for step in (convert, preprocess, open_folder, sample)}


def run(step, *arguments, python=sys.executable, cap=None):
    """A step's report, with the most private memory that its process reserved (``data``) and touched (``anon``)."""
    child = subprocess.Popen(
        [python, __file__, "--step", step.__name__, *map(str, arguments)],
        stdout=subprocess.PIPE,
        env={**os.environ, "DGLBACKEND": "pytorch"},
        preexec_fn=None if cap is None else lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    peaks = {"VmData": 0, "RssAnon": 0}
    while child.poll() is None:
        for name, size in re.findall(r"(VmData|RssAnon):\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
            peaks[name] = max(peaks[name], 1024 * int(size))
        time.sleep(0.02)
    if child.returncode:
        sys.exit(f"The step {step.__name__} failed.")
    return {**json.loads(child.stdout.read().splitlines()[-1]), "data": peaks["VmData"], "anon": peaks["RssAnon"]}


def memory(report):
    return f"private memory {report['anon'] / 1e9:.2f} GB touched, {report['data'] / 1e9:.2f} GB reserved"


def evict(paths):
    """Drop files from the system's cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(paths):
    for path in paths:
        with open(path, "rb") as file:
            while file.read(1 << 24):
                pass


def measure(args, inputs, results):
    num_nodes, num_edges, width = (20_000, 200_000, 16) if args.tiny else (2_449_029, 124_000_000, 512)
    sizes = [(num_nodes // 10, num_edges // 10), (num_nodes, num_edges)][args.tiny :]
    seconds = []
    for nodes, edges in sizes:
        folder = inputs / f"edges-{edges}"
        write_edges(folder, nodes, edges)
        if not args.tiny and not seconds:  # so that no timed run compiles a kernel
            run(convert, folder / "edges.csv", results / "dataset", nodes)
        warm([folder / "edges.csv"])
        shutil.rmtree(results / "dataset", ignore_errors=True)
        ours = run(convert, folder / "edges.csv", results / "dataset", nodes, cap=CONVERSION_CAP)
        assert ours["edges"] == edges
        seconds.append(ours["seconds"])
        print(f"convert {edges:,} edges, capped at {CONVERSION_CAP / 1e9:g} GB: {seconds[-1]:.1f} s; {memory(ours)}")
    if len(seconds) == 2:
        print(f"ten times the input: {seconds[1] / seconds[0]:.1f} times as long")
    for name, python in (peer.split("=", 1) for peer in args.peer):
        if name.startswith("gb"):
            theirs = run(preprocess, folder, python=python)
            ratio = theirs["seconds"] / seconds[-1]
            shutil.rmtree(folder / "preprocessed")
            print(f"{name} preprocessing: {theirs['seconds']:.1f} s, {ratio:.1f} times ours; {memory(theirs)}")

    arrays = list((results / "dataset").glob("*/*.npy"))
    evict(arrays)
    print(f"open: {1000 * run(open_folder, results / 'dataset')['seconds']:.1f} ms")
    features = inputs / f"features-{num_nodes}x{width}.npy"
    write_features(features, num_nodes, width)
    print(
        f"sample and fetch, {BATCH_SIZE} seeds, fanouts {FANOUTS}, capped at {SAMPLING_CAP / 1e9:g} GB; graph "
        f"{sum(path.stat().st_size for path in arrays) / 1e9:.1f} GB, features {features.stat().st_size / 1e9:.1f} GB"
    )
    for state, prepare, batches in (("on disk", evict, 20), ("in the system's cache", warm, 200))[args.tiny :]:
        prepare([*arrays, features])
        report = run(sample, results / "dataset", features, 5 if args.tiny else batches, cap=SAMPLING_CAP)
        print(
            f"  files {state}: {1000 * report['seconds']:.1f} ms a batch of {report['nodes']:,} nodes; {memory(report)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small input, to check that this works")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON", help="gb21 or gb23")
    parser.add_argument("--inputs", type=Path, metavar="FOLDER", help="keep the generated files here, and reuse them")
    parser.add_argument("--step", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        print(json.dumps(STEPS[args.step[0]](*args.step[1:])))
        return
    sys.stdout.reconfigure(line_buffering=True)
    if args.inputs:
        args.inputs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.inputs) as results:
        measure(args, args.inputs or Path(results), Path(results))


if __name__ == "__main__":
    main()
