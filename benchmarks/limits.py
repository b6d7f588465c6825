"""Building a graph from an edge list, scratch memory, and the time to the first batch. Memory is read from /proc."""

import json
import sys
import tempfile
import time
from pathlib import Path

import graphs
import numpy as np
import torch
from cases import CASES
from run import PEERS, add_peers, common_arguments, inputs_of, run_json


def memory(field):
    """Bytes of one of the kernel's counters for this process."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def with_peak(call):
    """The result of ``call``, its seconds, and how far it raised the resident memory at the most."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    result = call()
    return result, time.perf_counter() - start, memory("VmHWM") - before


def build(library, folder):
    """CSC arrays and edge IDs from edges in no order."""
    arrays = graphs.load(folder)
    count, edges = len(arrays["indptr"]) - 1, np.stack([arrays["indices"], graphs.destinations(arrays["indptr"])])
    order = np.arange(edges.shape[1]) * 2_654_435_761 % edges.shape[1]
    edges = torch.from_numpy(np.stack([edges[0][order], edges[1][order]]))
    del arrays, order
    if library == "gbpipes":
        import gbpipes as gb

        gb.from_edges(edges[:, :10], count)  # compiles
        graph, seconds, peak = with_peak(lambda: gb.from_edges(edges, count))
        size = sum(t.nbytes for t in (graph.csc_indptr, graph.indices, *graph.edge_attributes.values()))
        return {"seconds": seconds, "peak": peak, "output": size}
    if library == "pyg":
        from torch_geometric.data import Data
        from torch_geometric.sampler.utils import to_csc

        data = Data(edge_index=edges.long(), num_nodes=count)
        _, seconds, peak = with_peak(lambda: to_csc(data))
    else:
        import dgl
        import dgl.graphbolt as gb

        _, seconds, peak = with_peak(lambda: gb.from_dglgraph(dgl.graph(tuple(edges), num_nodes=count), True, True))
    return {"seconds": seconds, "peak": peak}


def scratch(nodes):
    """The most memory that one thread takes beyond its batch, in the neighbor case on a huge graph of degree 12."""
    import gbpipes as gb
    from gbpipes.core.record import tensors_in

    nodes = int(nodes)
    indices = np.random.default_rng(0).integers(nodes, size=12 * nodes, dtype=np.int32)
    graph = gb.fused_csc_sampling_graph(
        torch.arange(0, len(indices) + 1, 12, dtype=torch.int32), torch.from_numpy(indices)
    )

    def sample(size):
        pipe = gb.ItemSampler(gb.ItemSet(20 * size, names="seeds"), size).sample_neighbor(graph, [10, 10, 10])
        return max(map(lambda batch: sum(tensor.nbytes for tensor in tensors_in(batch)), pipe))  # noqa: C417

    sample(256)  # compiles
    batch, _, peak = with_peak(lambda: sample(1024))
    return {"batch": batch, "peak": peak}


def first_batch():
    """Seconds from after importing torch to the first batch of the whole chain."""
    edges, features = torch.randint(100_000, (2, 1_000_000)), torch.rand(100_000, 16)
    start = time.perf_counter()
    import gbpipes as gb

    graph, store = gb.from_edges(edges), gb.BasicFeatureStore({("node", None, "x"): features})
    pipe = gb.ItemSampler(gb.ItemSet(edges.T, names="seeds"), 512, shuffle=True).sample_uniform_negative(graph, 1)
    pipe = pipe.sample_neighbor(graph, [10, 10]).exclude_seed_edges().fetch_feature(store, ["x"]).pad_to_fixed_size()
    next(iter(gb.DataLoader(pipe)))
    return {"seconds": time.perf_counter() - start}


def main():
    parser = common_arguments(__doc__)
    add_peers(parser)
    args = parser.parse_args()
    (folder,) = inputs_of(CASES["neighbor"], args)
    print("| Building CSC | Seconds | Peak memory beyond the input, MB |\n|---|---|---|")
    for library, python in {"gbpipes": sys.executable, **dict(args.peer)}.items():
        result = run_json(python, "limits.py", "build", library, folder)
        ratio = f" ({result['peak'] / result['output']:.2f}× the output)" if "output" in result else ""
        print(
            f"| {PEERS.get(library, library)} | {result['seconds']:.1f} | {result['peak'] / 1e6:.0f}{ratio} |",
            flush=True,
        )
    nodes = 100_000 if args.tiny else 100_000_000
    result = run_json(sys.executable, "limits.py", "scratch", nodes)
    print(
        f"\nOn {nodes:,} nodes, a thread takes {result['peak'] / 1e6:.0f} MB, "
        f"batches of {result['batch'] / 1e6:.0f} MB included."
    )
    with tempfile.TemporaryDirectory() as cache:
        for state in ("warm",) if args.tiny else ("cold", "warm"):
            result = run_json(
                sys.executable, "limits.py", "first_batch", **({} if args.tiny else {"NUMBA_CACHE_DIR": cache})
            )
            print(f"First batch with a {state} kernel cache: {result['seconds']:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (build, scratch, first_batch)}
    if sys.argv[1:2] and sys.argv[1] in parts:
        print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
