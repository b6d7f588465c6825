"""Times a whole training step in gbpipes beside GraphBolt 2.1 with DGL's layers, taking turns on the same input.

python benchmarks/training.py --peer gb21=ENV/bin/python
"""

import argparse
import statistics
import sys
import warnings

import graphs
import models
from cases import graphbolt_size
from measure import take_turns
from run import TURNS, add_peers, common_arguments, inputs_of, rounds_in_turn


def peak_memory():
    """The most memory that this process has held, in MB."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


def measure(library, name, *inputs, seconds):
    """Time a round for each line of input, in the library's own environment."""
    warnings.simplefilter("ignore")
    workload, arrays = models.WORKLOADS[name], graphs.load(*inputs)
    work = models.products_alone(workload, arrays) if library == "floor" else models.steps(library, workload, arrays)
    take_turns(work, graphbolt_size, seconds, lambda: {"peak_mb": peak_memory()})


def main():
    parser = common_arguments(__doc__)
    add_peers(parser)
    parser.add_argument("--case", action="append", choices=models.WORKLOADS, help="only these cases")
    parser.add_argument("--seconds", type=float, default=12, help="for each measurement")
    parser.add_argument("--turns", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("measured", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.turns:
        measure(*args.measured, seconds=args.seconds)
        return
    if dict(args.peer).keys() - {"gb21"}:
        parser.error("the peer for training is gb21")
    print("Milliseconds a step (peak memory of the process, graph and features included)\n")
    print("| Case | gbpipes | GraphBolt 2.1 and DGL | Matrix products alone | Ratio |\n|---|---|---|---|---|")
    for name in args.case or models.WORKLOADS:
        workload, libraries = models.WORKLOADS[name], {"gbpipes": sys.executable, **dict(args.peer)}
        libraries |= {"floor": sys.executable} if workload.layer == "sage" else {}
        seconds = 0.001 if args.tiny else args.seconds / TURNS
        rounds = rounds_in_turn(libraries, name, inputs_of(workload.case, args), seconds, "training.py")
        ms = {library: statistics.median(each["ms"] for each in found) for library, found in rounds.items()}
        cells = {library: f"{ms[library]:.3g} ({rounds[library][-1]['peak_mb']:,.0f} MB)" for library in rounds}
        cells["floor"] = f"{ms['floor']:.3g}" if "floor" in ms else ""
        if "gb21" in ms:
            turns = [theirs["ms"] / ours["ms"] for ours, theirs in zip(rounds["gbpipes"], rounds["gb21"])]
            cells["ratio"] = f"{ms['gb21'] / ms['gbpipes']:.1f}× ({min(turns):.1f} to {max(turns):.1f})"
        print(f"| {name} |", *(f"{cells.get(key, '')} |" for key in ("gbpipes", "gb21", "floor", "ratio")), flush=True)


if __name__ == "__main__":
    main()
