"""Times one library on one case, in that library's environment, and prints the result as JSON."""

import argparse
import dataclasses
import importlib
import itertools
import json
import statistics
import sys
import time
import warnings

import cases
import graphs
import relational


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def steady_state(loader, size_of, seconds, num_rounds=5):
    """Milliseconds a batch (the median of the rounds), and the mean size of the batches that warmed up."""
    batches = endless(loader)
    sizes = [size_of(next(batches))]  # this one may compile
    start = time.perf_counter()
    while len(sizes) < 3 or time.perf_counter() < start + seconds / 3:
        sizes.append(size_of(next(batches)))
    rounds, cpu, total = [], time.process_time(), 0
    for _ in range(num_rounds):
        start, count = time.perf_counter(), 0
        while count < 2 or time.perf_counter() < start + seconds / num_rounds:
            next(batches)
            count += 1
        rounds.append(1000 * (time.perf_counter() - start) / count)
        total += count
    nodes, edges = map(statistics.fmean, zip(*sizes))
    cpu = 1000 * (time.process_time() - cpu) / total
    return {"ms": statistics.median(rounds), "cpu_ms": cpu, "nodes": nodes, "edges": edges}


def slowdown(loader, plain, seconds):
    """The ratio of two loaders' times. They take turns, since a machine's speed drifts by more than they differ."""
    rounds = [
        [steady_state(each, cases.graphbolt_size, seconds / 4)["ms"] for each in (loader, plain)] for _ in range(5)
    ]
    return statistics.median(ours / theirs for ours, theirs in rounds)


def take_turns(loader, size_of, seconds, further_figures=dict):
    """Time one round for each line of input, and leave the cores free in between.

    Each round warms up first, which uses up the batches that threads made ahead during the pause.
    """
    batches = endless(loader)
    for _ in sys.stdin:
        result = steady_state(batches, size_of, seconds, num_rounds=1)
        used = 0
        while time.process_time() > used + 0.005:
            used = time.process_time()
            time.sleep(0.05)
        print(json.dumps(result | further_figures()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["gbpipes", "gb21", "gb23", "pyg", "kumo"])
    parser.add_argument("case", choices=cases.CASES)
    parser.add_argument("inputs", nargs="+", help="folders of arrays")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--workers", type=int, help="gbpipes' threads")
    parser.add_argument("--turns", action="store_true", help="time a round for each line of input")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    case, arrays = cases.CASES[args.case], graphs.load(*args.inputs)
    if args.library == "pyg":
        loader, size_of = cases.pyg_loader(case, arrays), cases.pyg_size
    elif args.library == "kumo":
        loader, size_of = relational.KumoLoader(case, arrays, args.inputs[0]), relational.kumo_size
    else:
        gb = importlib.import_module("gbpipes" if args.library == "gbpipes" else "dgl.graphbolt")
        pipe = cases.graphbolt_pipe(gb, case, arrays, old=args.library == "gb21")
        loader = gb.DataLoader(pipe, args.workers) if args.library == "gbpipes" else gb.DataLoader(pipe)
        size_of = cases.graphbolt_size
    if args.turns:
        take_turns(loader, size_of, args.seconds)
        return
    result = steady_state(loader, size_of, args.seconds)
    result |= {"waste": pipe.stats.waste} if case.padded else {}
    if case.padded or case.strict or case.against_edges:
        plain = cases.graphbolt_pipe(gb, dataclasses.replace(case, padded=False, strict=False, on_edges=True), arrays)
        result["slowdown"] = slowdown(loader, gb.DataLoader(plain, args.workers), args.seconds)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
