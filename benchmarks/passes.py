"""Where a batch's time goes: each pass beside its floor, and the cost at ten times the size.

A pass's floor is what its memory accesses alone would take: its scattered reads, at the rate at which this machine
makes them with prefetching, and its sequential bytes, at the rate of a plain copy.
"""

import collections
import sys
import time
import unittest.mock
import warnings

import graphs
import numba
import numpy as np
from cases import CASES, graphbolt_pipe
from measure import endless
from run import common_arguments, inputs_of, run_json

import gbpipes as gb
from gbpipes.engine.ranks import usable_cores
from gbpipes.kernels.cpu import hops
from gbpipes.kernels.cpu.gather import read_sources

SHOWN = ("neighbor", "labor", "fetch", "link", "small", "typed", "weighted", "temporal")


def lines(positions, itemsize):
    return int(np.count_nonzero(np.diff(positions // (64 // itemsize)))) + 1


def columns_and_bytes(ranges, itemsize):
    return ranges.shape[1], 0, int((ranges[1] - ranges[0]).sum()) * itemsize


# For each kernel: the pass that it belongs to, and from its arguments (reads in the graph, reads in a table with an
# entry for each node, sequential bytes).
KERNELS = {
    "read_offsets": ("offsets", lambda a: (0, len(a[1]), 0)),
    "count_picks": ("offsets", None),
    "_cut_by_type": ("type ranges", lambda a: (a[0].shape[1], 0, 0)),
    "_search": ("time ranges", lambda a: (a[0].shape[1], 0, 0)),
    "_all_in_time": ("time ranges", lambda a: (lines(a[1], 8), 0, 0)),
    "pick_few": ("draw", lambda a: (0, 0, a[-1].nbytes)),
    "_pick_many": ("draw", lambda a: (0, 0, a[-1].nbytes)),
    "pick_labor": ("draw", lambda a: columns_and_bytes(a[0], a[1].itemsize)),
    "_filter_weights": ("draw", lambda a: (len(a[0]) - 1, 0, int(a[0][-1]) * a[2].itemsize)),
    **dict.fromkeys(("_list_edges", "_count_eligible", "_rank_edges", "_choose_by_rank", "_emit"), ("draw", None)),
    "read_sources": ("sources", lambda a: (lines(a[0], a[1].itemsize), 0, 0)),
    "compact_direct": ("relabel", lambda a: (0, len(a[0]) + len(a[1]), 0)),
    "compact_marked": ("relabel", lambda a: (0, 0, a[2] // 4 + 3 * a[1].nbytes)),
    "compact_hashed": ("relabel", lambda a: (0, 0, a[3].nbytes)),
    "_drop_links": ("exclude", lambda a: (0, 0, a[2].nbytes + int(a[2][a[0].max() + 1]) * 2 * a[3].itemsize)),
    "_sort_by_region": ("gather", None),
    "_take": ("gather", lambda a: (len(a[4]), 0, len(a[4]) * a[3])),
}


def fastest(call):
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def memory_costs(arrays):
    """Seconds for a scattered read in the graph, for one in a table by node, and for a copied byte."""
    rng, indices, out = np.random.default_rng(0), arrays["indices"], np.ones(1_000_000, np.int32)

    def scattered(array):
        places = iter(rng.integers(len(array), size=(5, len(out)), dtype=np.int32))
        return fastest(lambda: read_sources(next(places), array, 0, 2**31, out)) / len(out)

    copy = indices.copy()
    byte = fastest(lambda: np.copyto(copy, indices)) / indices.nbytes
    return np.array([scattered(indices), scattered(arrays["indptr"]), byte])


def time_passes(pipe, costs, seconds):
    """Seconds a batch on one thread, in all and for each pass, and each pass's floor."""
    batches = endless(pipe)
    spent, floors = collections.Counter(), collections.Counter()

    def mean_time():
        start, count = time.perf_counter(), 0
        while count < 3 or time.perf_counter() < start + seconds:
            next(batches)
            count += 1
        return (time.perf_counter() - start) / count, count

    def timed(kernel, name, accesses):
        def call(*arguments):
            start = time.perf_counter()
            result = kernel(*arguments)
            spent[name] += time.perf_counter() - start
            floors[name] += costs @ accesses(arguments) if accesses else 0
            return result

        return call

    mean_time()  # warms up
    total = mean_time()[0]
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("gbpipes.kernels.cpu.")]
    kernels = [(m, n, m[n]) for m in modules for n in KERNELS if isinstance(m.get(n), numba.core.dispatcher.Dispatcher)]
    for module, name, kernel in kernels:
        module[name] = timed(kernel, *KERNELS[name])
    with unittest.mock.patch.object(hops, "_MOST_ROWS", 0):  # so the same passes are called one by one
        mean_time()  # warms up
        spent.clear(), floors.clear()
        count = mean_time()[1]
    for module, name, kernel in kernels:
        module[name] = kernel
    return total, {name: (spent[name] / count, floors[name] / count) for name in spent}


def main():
    parser = common_arguments(__doc__)
    parser.add_argument("--case", action="append", choices=SHOWN, help="only these cases")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    seconds, cores = 0.01 if args.tiny else 1.5, usable_cores()
    costs = memory_costs(graphs.load(*inputs_of(CASES["neighbor"], args)))
    print("A scattered read takes {:.1f} ns in the graph and {:.1f} ns in a table by node.".format(*costs * 1e9))
    print(f"A copy moves {1e-9 / costs[2]:.1f} GB/s. Times are milliseconds a batch.\n")
    print(f"| Case | Passes (floor) | 1 thread | {cores} threads | Ten times the graph |")
    print("|---" * 5 + "|")
    for name in args.case or SHOWN:
        case = CASES[name]
        total, passes = time_passes(graphbolt_pipe(gb, case, graphs.load(*inputs_of(case, args))), costs, seconds)
        shown = [f"{key} {t * 1e3:.2g} ({floor * 1e3:.2g})" for key, (t, floor) in passes.items() if t > total / 100]
        threaded, large = (
            run_json(sys.executable, "measure.py", "gbpipes", name, *inputs_of(case, args, times), "--seconds", seconds)
            for times in (1, 10)
        )
        slower, larger = (large[key] / threaded[key] for key in ("ms", "nodes"))
        grown = f"{large['ms']:.3g} ({slower:.2f}×, for {larger:.2f}× the nodes)"
        print(
            f"| {name} | {', '.join(shown)} | {total * 1e3:.3g} | {threaded['ms']:.3g} | {grown} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
