"""Run epochs for a long time, and end them in every awkward way.

    python benchmarks/soak.py --minutes 60

Each round is a whole epoch, an early exit, an exception, Ctrl-C at a random moment, two loaders at once, a fork or
a resumed pass. Every batch is compared with one made without threads. The run fails if a round hangs, if a thread or
a descriptor is left behind, if memory grows, or if the process is slow to exit with an iterator still alive.
It needs Linux.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import faulthandler
import gc
import itertools
import json
import os
import random
import signal
import statistics
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import gbpipes as gb

MOST_GROWTH_MB = 24
MOST_EXIT_SECONDS = 10
MOST_ROUND_SECONDS = 600
ROUNDS = ("whole", "early_exit", "stage_error", "loop_error", "ctrl_c", "two_loaders", "fork", "resume")


class PlantedError(Exception):
    """What a stage or a loop raises on purpose."""


class Passing(gb.Pipe):
    """A stage with an ``__iter__`` of its own."""

    def __init__(self, upstream: gb.Pipe) -> None:
        self.upstream = upstream

    def __iter__(self) -> Iterator[Any]:
        yield from self.upstream


class Soak:
    """The data, some long-lived loaders, and a method for each kind of round."""

    def __init__(self, seed: int, nodes: int) -> None:
        self.rng = random.Random(seed)
        self.graph = gb.from_edges(np.random.default_rng(seed).integers(nodes, size=(2, 12 * nodes)), nodes)
        self.store = gb.BasicFeatureStore({("node", None, "x"): torch.arange(float(nodes))[:, None].repeat(1, 32)})
        self.items = gb.ItemSet(min(nodes, 1000), "seeds")
        self.fail_in: list[int] = []
        self.batches = 0
        middles = [gb.EndMarker, Passing, gb.Bufferer, gb.Pipe.prefetch]
        self.loaders = [gb.DataLoader(self._pipe(seed, m), n) for m in middles for n in (None, 0, 1, 4)]
        self.reference = self._pipe(seed, gb.EndMarker)
        self.seed = seed

    def _pipe(self, seed: int, middle: Any) -> gb.Pipe:
        pipe = gb.ItemSampler(self.items, 128, shuffle=True, seed=seed).sample_neighbor(self.graph, [5, 5])
        pipe = gb.pipe(middle(pipe.transform(self._maybe_fail)))
        return pipe.fetch_feature(self.store, ["x"]).pad_to_fixed_size()

    def _maybe_fail(self, batch: gb.MiniBatch) -> gb.MiniBatch:
        if self.fail_in and self.fail_in.pop() == 0:
            raise PlantedError
        return batch

    def start(self) -> tuple[gb.DataLoader, list[gb.MiniBatch]]:
        """One of the loaders, set to a random epoch, and that epoch's batches."""
        loader, epoch = self.rng.choice(self.loaders), self.rng.randrange(10**6)
        for pipe in (loader, self.reference):
            state = {**pipe.state_dict(), "cursor": None}
            state["saved"] = [{**entry, "epoch": epoch} if "epoch" in entry else entry for entry in state["saved"]]
            pipe.load_state_dict(state)
        return loader, list(self.reference)

    def check(self, found: Iterable[gb.MiniBatch], expected: list[gb.MiniBatch]) -> None:
        for batch, twin in zip(found, expected, strict=True):
            assert all(map(torch.equal, pytree.tree_leaves(batch), pytree.tree_leaves(twin))), "a batch differs"
            real = batch.input_nodes_mask
            assert torch.equal(batch.node_features["x"][real, -1].long(), batch.input_nodes[real].long())
            self.batches += 1

    def whole(self) -> None:
        self.check(*self.start())

    def early_exit(self) -> None:
        loader, expected = self.start()
        count = self.rng.randrange(len(expected))
        self.check(itertools.islice(loader, count), expected[:count])

    def stage_error(self) -> None:
        loader, expected = self.start()
        count, found = self.rng.randrange(len(expected)), []
        self.fail_in[:] = range(count + 1)
        with contextlib.suppress(PlantedError):
            found.extend(loader)
        self.check(found, expected[:count])

    def loop_error(self) -> None:
        loader, expected = self.start()
        with contextlib.suppress(PlantedError):
            for batch in loader:
                self.check([batch], expected[:1])
                raise PlantedError

    def ctrl_c(self) -> None:
        """A real signal, handled as SIGINT is, lands anywhere in the loader. Then the pass is resumed."""
        loader, expected = self.start()
        start, found = loader.state_dict(), []
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, self.rng.uniform(1e-5, 0.01))
            try:
                found.extend(loader)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        self.check(found, expected[: len(found)])
        loader.load_state_dict({**start, "cursor": len(found)})
        self.check(loader, expected[len(found) :])

    def two_loaders(self) -> None:
        loader, expected = self.start()
        iterator = iter(loader)
        other, others = self.start()
        pairs = list(zip(iterator, other, strict=True))
        self.check(itertools.chain(*pairs), list(itertools.chain(*zip(expected, others))))

    def fork(self) -> None:
        """Fork while threads are at work. The child runs an epoch of its own."""
        loader, expected = self.start()
        iterator = iter(loader)
        first = next(iterator)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(MOST_ROUND_SECONDS)
                self.whole()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        self.check([first, *iterator], expected)
        assert os.waitpid(child, 0)[1] == 0, "a forked child failed"

    def resume(self) -> None:
        loader, expected = self.start()
        count = self.rng.randrange(len(expected) + 1)
        self.check(itertools.islice(loader, count), expected[:count])
        fresh = gb.DataLoader(self._pipe(self.seed + 1, gb.EndMarker), 2)
        fresh = loader if len(fresh.state_dict()["stages"]) != len(loader.state_dict()["stages"]) else fresh
        fresh.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        self.check(fresh, expected[count:])


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def stray_threads(kind: str) -> list[threading.Thread]:
    """Ctrl-C can cut short the very code that waits for the threads, which then end a moment later."""
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("gbpipes_")]
    if ours and kind == "ctrl_c":
        gc.collect()
        deadline = time.monotonic() + MOST_EXIT_SECONDS
        while any(thread.is_alive() for thread in ours) and time.monotonic() < deadline:
            time.sleep(0.01)
    return [thread for thread in ours if thread.is_alive()]


def run(seed: int, seconds: float, least_rounds: int, share: float, nodes: int) -> Iterator[Any]:
    """Soak, and return an iterator whose threads are still at work."""
    warnings.filterwarnings("ignore", "To choose fixed sizes")
    soak = Soak(seed, nodes)
    for loader in soak.loaders:
        list(loader)
    lost: list[Any] = []  # Python drops a KeyboardInterrupt that lands in a finaliser
    sys.unraisablehook = lambda event: lost.append(event.exc_type)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    counts: collections.Counter[str] = collections.Counter()
    memory, most_descriptors = [], descriptors()
    start = reported = time.monotonic()
    while counts.total() < least_rounds or time.monotonic() < start + seconds:
        kind = ROUNDS[counts.total()] if counts.total() < len(ROUNDS) else soak.rng.choice(ROUNDS)
        faulthandler.dump_traceback_later(MOST_ROUND_SECONDS, exit=True)
        used = -sum(os.times()[:4])
        getattr(soak, kind)()
        used += sum(os.times()[:4])
        faulthandler.cancel_dump_traceback_later()
        counts[kind] += 1
        memory.append(resident_mb())
        if stray_threads(kind):
            faulthandler.dump_traceback()
            raise AssertionError(f"a thread outlived a round of kind {kind}")
        assert descriptors() <= most_descriptors, f"a descriptor outlived a round of kind {kind}"
        assert set(lost) <= {KeyboardInterrupt}, f"a finaliser raised {lost}"
        time.sleep(used * (1 / share - 1))
        if time.monotonic() > reported + 60:
            reported = time.monotonic()
            print(f"{(reported - start) / 60:.0f} min: {counts.total()} rounds, {memory[-1]:.0f} MB", flush=True)
    quarter = len(memory) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    print(f"{counts.total()} rounds in {(time.monotonic() - start) / 60:.1f} min: {dict(counts)}")
    print(f"{soak.batches} batches right; no stray thread or descriptor; {len(lost)} Ctrl-C lost in finalisers")
    print(f"resident memory: {early:.0f} MB in the second quarter, {late:.0f} MB in the last", flush=True)
    assert late < early + MOST_GROWTH_MB, "memory grew"
    live = iter(soak.loaders[-1])
    next(live)
    return live


def main() -> Any:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1, help="pause between rounds, to use this share of one core")
    parser.add_argument("--tiny", action="store_true", help="48 rounds on a small graph")
    options = parser.parse_args()
    if not 0 < options.share <= 1:
        parser.error(f"--share must be above 0 and at most 1, but is {options.share}")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    reading, writing = os.pipe()
    child = os.fork()  # so that someone is left to time the exit
    if not child:
        seconds, nodes = (0, 2000) if options.tiny else (60 * options.minutes, 50000)
        live = run(options.seed, seconds, 48, options.share, nodes)
        os.write(writing, repr(time.monotonic()).encode())
        return live
    os.close(writing)
    if os.waitpid(child, 0)[1]:
        sys.exit("FAILED")
    waited = time.monotonic() - float(os.read(reading, 64))
    print(f"exit with a live iterator: {waited:.1f} s")
    if waited > MOST_EXIT_SECONDS:
        sys.exit("FAILED: the exit was slow")
    print("PASSED")
    return None


if __name__ == "__main__":
    kept_until_exit = main()
