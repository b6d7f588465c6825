"""The share of a batch's time in which the GIL is held, and the ceiling on threads that follows. It needs py-spy.

A loader with one thread runs twice for the same time under py-spy, which first takes every sample, and then only those
in which a thread holds the GIL. Threads take turns in that share, so together they are at most its inverse as fast.
"""

import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path

import graphs
from cases import CASES, graphbolt_pipe
from measure import endless
from run import ENVIRONMENT, common_arguments, inputs_of

SHOWN = ("neighbor", "labor", "fetch", "link", "typed", "weighted", "temporal")
PY_SPY = Path(sysconfig.get_path("scripts"), "py-spy")


def consume(loader, seconds):
    end = time.perf_counter() + seconds
    for _ in endless(loader):
        if time.perf_counter() > end:
            return


def load(name, seconds, *inputs):
    import gbpipes as gb

    warnings.simplefilter("ignore")
    pipe = graphbolt_pipe(gb, CASES[name], graphs.load(*inputs))
    for _ in zip(range(8), pipe):  # loads the kernels and takes the memory, outside the functions that are counted
        pass
    consume(gb.DataLoader(pipe, num_workers=1), float(seconds))
    print("finished", flush=True)
    sys.stdin.read()  # py-spy can hang if the process ends while it is sampled


def count_samples(option, functions, *arguments):
    """How many of py-spy's samples of `load` are within one of the functions."""
    with tempfile.TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks")
        spy = [PY_SPY, "record", option, "--format=raw", "--rate=400", "-o", stacks]
        command = [*spy, "--", sys.executable, __file__, "load", *map(str, arguments)]
        with subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            if b"finished\n" not in process.stdout:
                sys.exit("py-spy or the loader failed.")
            process.send_signal(signal.SIGINT)
            process.wait()
        lines = [line.rpartition(" ") for line in stacks.read_text().splitlines()]
    return sum(int(count) for stack, _, count in lines if any(f";{name} (" in stack for name in functions))


def main():
    parser = common_arguments(__doc__)
    parser.add_argument("--case", action="append", choices=SHOWN, help="only these cases")
    args = parser.parse_args()
    print("| Case | GIL held | Ceiling, in threads |\n|---|---|---|")
    for name in args.case or SHOWN:
        arguments = name, 0.5 if args.tiny else 10, *inputs_of(CASES[name], args)
        total = count_samples("--idle", ["consume"], *arguments)
        held = count_samples("--gil", ["consume", "_serve"], *arguments)
        print(f"| {name} | {held / total:.1%} | {total / max(held, 1):.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["load"]:
        load(*sys.argv[2:])
    else:
        main()
