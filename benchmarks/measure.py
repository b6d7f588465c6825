"""Times one library on one case, in that library's environment, and prints the result as JSON."""

import argparse
import dataclasses
import itertools
import json
import statistics
import time
import warnings

import cases
import graphs


def steady_state(loader, size_of, seconds):
    """Milliseconds a batch (the median of five rounds), and the mean size of the batches that warmed up."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    sizes = [size_of(next(batches))]  # this one may compile
    start = time.perf_counter()
    while len(sizes) < 3 or time.perf_counter() < start + seconds / 3:
        sizes.append(size_of(next(batches)))
    rounds, cpu, total = [], time.process_time(), 0
    for _ in range(5):
        start, count = time.perf_counter(), 0
        while count < 2 or time.perf_counter() < start + seconds / 5:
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["gbpipes", "gb21", "gb23", "pyg"])
    parser.add_argument("case", choices=cases.CASES)
    parser.add_argument("inputs", nargs="+", help="folders of arrays")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--workers", type=int, help="gbpipes' threads")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    case, arrays = cases.CASES[args.case], graphs.load(*args.inputs)
    if args.library == "pyg":
        result = steady_state(cases.pyg_loader(case, arrays), cases.pyg_size, args.seconds)
    elif args.library == "gbpipes":
        import gbpipes as gb

        pipe = cases.graphbolt_pipe(gb, case, arrays)
        result = steady_state(gb.DataLoader(pipe, args.workers), cases.graphbolt_size, args.seconds)
        result |= {"waste": pipe.stats.waste} if case.padded else {}
        if case.padded or case.strict:
            plain = cases.graphbolt_pipe(gb, dataclasses.replace(case, padded=False, strict=False), arrays)
            result["slowdown"] = slowdown(*(gb.DataLoader(each, args.workers) for each in (pipe, plain)), args.seconds)
    else:
        import dgl.graphbolt as gb

        pipe = cases.graphbolt_pipe(gb, case, arrays, old=args.library == "gb21")
        result = steady_state(gb.DataLoader(pipe), cases.graphbolt_size, args.seconds)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
