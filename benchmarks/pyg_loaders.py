"""Times gbpipes.pyg's neighbour loaders beside PyG's on pyg-lib, up to a finished Data, with one program for both.

python benchmarks/pyg_loaders.py --peer pyg=ENV/bin/python
"""

import contextlib
import importlib
import json
import statistics
import subprocess
import sys
import threading
import time
import warnings

import graphs
import measure
import numpy as np
import run
import torch
from cases import CASES as SAMPLING_CASES
from cases import Case, make_items, pyg_size

CASES = {name: SAMPLING_CASES[name] for name in ("neighbor", "fetch", "small", "link")}
CASES["relational"] = Case((), seeds=512, fanouts=(32, 32))
ORDERS = ("sorted", "shuffled")


def relational(scale):
    """Customers, products and 10 million orders with times. A few products are in most orders."""
    from torch_geometric.data import HeteroData

    rng, data = np.random.default_rng(4), HeteroData()
    counts = {name: int(count * scale) for name, count in {"customer": 5e5, "product": 5e4, "order": 1e7}.items()}
    for name, count in counts.items():
        data[name].num_nodes = count
    data["order"].time = torch.from_numpy(rng.integers(graphs.LATEST, size=counts["order"]))
    for name, skew in (("customer", 1.5), ("product", 3)):
        rows = rng.permutation(counts[name])[(rng.random(counts["order"]) ** skew * counts[name]).astype(np.int64)]
        edge_index = torch.from_numpy(np.stack([np.arange(counts["order"]), rows]))
        data["order", "to", name].edge_index = edge_index
        data[name, "rev_to", "order"].edge_index = edge_index.flip(0)
    times = torch.from_numpy(rng.integers(graphs.LATEST // 2, graphs.LATEST, size=counts["customer"]))
    return data, {"input_nodes": "customer", "input_time": times, "time_attr": "time"}


def products(case, arrays, order):
    """The graph of the other benchmarks, with its edges sorted by destination or in random order."""
    from torch_geometric.data import Data

    edge_index = np.empty((2, len(arrays["indices"])), np.int64)
    edge_index[0], edge_index[1] = arrays["indices"], graphs.destinations(arrays["indptr"])
    for row in edge_index if order == "shuffled" else ():
        np.random.default_rng(5).shuffle(row)
    data = Data(edge_index=torch.from_numpy(edge_index), num_nodes=len(arrays["indptr"]) - 1)
    data.x = torch.from_numpy(arrays["features"]) if "features" in arrays else None
    items, options = make_items(case, arrays)[0].long(), {"is_sorted": order == "sorted"}
    if case.link:
        return data, options | {"edge_label_index": items.T.contiguous(), "neg_sampling": "binary"}
    return data, options | {"input_nodes": items}


def with_peak_memory(build):
    """``build()``, its seconds, and the most MiB by which the process grew meanwhile."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    result = build()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return result, seconds, (max(*seen, process.memory_info().rss) - seen[0]) / 2**20


def serve(args):
    """Build one library's loader, and then time a round for each line of input."""
    warnings.simplefilter("ignore")
    loaders = importlib.import_module("gbpipes.pyg" if args.serve == "gbpipes" else "torch_geometric.loader")
    case, scale = CASES[args.case[0]], args.scale * (run.TINY if args.tiny else 1)
    kind = loaders.LinkNeighborLoader if case.link else loaders.NeighborLoader

    def builder(scale):
        arrays = graphs.load(*(graphs.prepare(args.cache, name, scale) for name in case.inputs))
        data, options = products(case, arrays, args.order) if case.inputs else relational(scale)
        return lambda: kind(data, list(case.fanouts), batch_size=case.seeds, shuffle=True, drop_last=True, **options)

    builder(run.TINY)()  # imports, and loads the kernels
    loader, seconds, memory = with_peak_memory(builder(scale))
    print(json.dumps({"seconds": seconds, "memory": memory}), flush=True)
    measure.take_turns(loader, pyg_size, args.seconds)


def compare(libraries, name, args):
    """For each library, what building took and its rounds. They take turns, since a machine's speed drifts."""
    seconds, turns = (0.01, 1) if args.tiny else (args.seconds / args.turns, args.turns)
    options = [
        "--case",
        name,
        "--cache",
        args.cache,
        "--order",
        args.order,
        "--scale",
        args.scale,
        "--seconds",
        seconds,
    ]
    processes, results = {}, {library: [] for library in libraries}
    with contextlib.ExitStack() as stack:
        for turn in range(turns + 1):
            for library, python in libraries.items():
                if turn:
                    print(file=processes[library].stdin, flush=True)
                else:
                    command = [python, __file__, "--serve", library, *map(str, options), *["--tiny"] * args.tiny]
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                    processes[library] = stack.enter_context(subprocess.Popen(command, env=run.ENVIRONMENT, **pipes))
                line = next((line for line in processes[library].stdout if line.startswith("{")), None)
                if line is None:
                    sys.exit(f"{library} failed on {name}.")
                results[library].append(json.loads(line))
    return results


def main():
    parser = run.common_arguments(__doc__)
    run.add_peers(parser)
    parser.add_argument("--case", action="append", choices=CASES, help="only these cases")
    parser.add_argument("--order", choices=ORDERS, default="sorted", help="of edge_index; sorted passes is_sorted=True")
    parser.add_argument("--scale", type=float, default=1.0, help="of the graphs")
    parser.add_argument("--seconds", type=float, default=6, help="for each measurement")
    parser.add_argument("--turns", type=int, default=run.TURNS, help="into which those seconds are cut")
    parser.add_argument("--serve", choices=["gbpipes", "pyg"], help="be one library's process")
    args = parser.parse_args()
    if args.serve:
        return serve(args)
    if any(name != "pyg" for name, _ in args.peer):
        parser.error("the only peer here is pyg")
    libraries = {"gbpipes": sys.executable, **dict(args.peer)}
    names = [run.PEERS.get(name, name) for name in libraries]

    print("Milliseconds a batch (nodes, edges a batch), and the seconds and peak MiB of building the loader\n")
    print(f"| Case | {' | '.join(names)} | Ratio | {' | '.join(f'Building, {name}' for name in names)} |")
    print("|---" * (2 * len(names) + 2) + "|")
    for name in args.case or CASES:
        results = compare(libraries, name, args)
        medians = {
            library: {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
            for library, (_, *rounds) in results.items()
        }
        ratio = ""
        if "pyg" in results:
            turns = [theirs["ms"] / ours["ms"] for ours, theirs in zip(results["gbpipes"][1:], results["pyg"][1:])]
            ratio = f"{medians['pyg']['ms'] / medians['gbpipes']['ms']:.1f}× ({min(turns):.1f} to {max(turns):.1f})"
        built = [f"{found[0]['seconds']:.2f} s, {found[0]['memory']:,.0f} MiB" for found in results.values()]
        print(f"| {name} | {' | '.join([*map(run.cell, medians.values()), ratio, *built])} |", flush=True)
    return None


if __name__ == "__main__":
    main()
