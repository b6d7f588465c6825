"""The share of a batch's time in which the GIL is held, and the ceiling on threads that follows.

A loader with one thread runs while a compiled loop, which needs no GIL, looks some thousand times a second whether any
thread holds it. Threads take turns in that share, so together they are at most its inverse as fast as one. It needs
Python 3.10 or 3.11 and POSIX: in later versions a thread cannot see who holds the GIL.
"""

import concurrent.futures
import ctypes
import sys
import warnings

import graphs
import numba
from cases import CASES, graphbolt_pipe
from measure import endless
from run import common_arguments, inputs_of

import gbpipes as gb

SHOWN = ("neighbor", "labor", "fetch", "link", "typed", "weighted", "temporal")


@numba.njit(nogil=True)
def share_held(samples, holder, sleep):
    held = 0
    for i in range(samples):
        sleep(100 + i * 61 % 100)  # microseconds, uneven so as not to fall in step with the batches
        held += holder() != 0
    return held / samples


def measure(loader, samples):
    holder = ctypes.CFUNCTYPE(ctypes.c_size_t)(("_PyThreadState_UncheckedGet", ctypes.pythonapi))
    sleep = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(("usleep", ctypes.CDLL(None)))
    share_held(1, holder, sleep)  # compiles
    batches = endless(loader)
    for _ in range(8):
        next(batches)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        share = pool.submit(share_held, samples, holder, sleep)
        while not share.done():
            next(batches)
    return share.result()


def main():
    parser = common_arguments(__doc__)
    parser.add_argument("--case", action="append", choices=SHOWN, help="only these cases")
    args = parser.parse_args()
    if sys.version_info >= (3, 12):
        parser.error("this needs Python 3.10 or 3.11")
    warnings.simplefilter("ignore")
    print("| Case | GIL held | Ceiling, in threads |\n|---|---|---|")
    for name in args.case or SHOWN:
        pipe = graphbolt_pipe(gb, CASES[name], graphs.load(*inputs_of(CASES[name], args)))
        share = measure(gb.DataLoader(pipe, num_workers=1), 2000 if args.tiny else 20_000)
        print(f"| {name} | {share:.1%} | {1 / share:.0f} |", flush=True)


if __name__ == "__main__":
    main()
