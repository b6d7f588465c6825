"""Run epochs for a long time, and end them in every awkward way.

    python benchmarks/soak.py --minutes 60

Each round is a whole epoch, an epoch of training, an early exit, an exception, Ctrl-C at a random moment, two loaders
at once, a fork or a resumed pass. Its loader is that of a pipe, with large or small batches, or one of PyG's if that
is installed. Every batch, and every trained weight, is compared with one made without threads. The run fails if a
round hangs, if a thread or a descriptor is left behind, if memory grows, or if the process is slow to exit with
iterators still alive. It needs Linux.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import faulthandler
import functools
import gc
import importlib.util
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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

import gbpipes as gb
from gbpipes import pyg

MOST_GROWTH_MB = 24
MOST_EXIT_SECONDS = 10
MOST_ROUND_SECONDS = 600
ROUNDS = ("whole", "train", "early_exit", "stage_error", "loop_error", "ctrl_c", "two_loaders", "fork", "resume")
WIDTH = 32
HAS_PYG = importlib.util.find_spec("torch_geometric") is not None


class PlantedError(Exception):
    """What a stage or a loop raises on purpose."""


class Passing(gb.Pipe):
    """A stage with an ``__iter__`` of its own."""

    def __init__(self, upstream: gb.Pipe) -> None:
        self.upstream = upstream

    def __iter__(self) -> Iterator[Any]:
        yield from self.upstream


class Model(torch.nn.Module):
    """gbpipes' layers for a `MiniBatch`, and PyG's for a ``Data``. Its loss needs no labels."""

    def __init__(self) -> None:
        super().__init__()
        self.sage, self.gat = gb.nn.SAGEConv(WIDTH, 16, "mean"), gb.nn.GATConv(16, 8, 2, allow_zero_in_degree=True)
        self.gcn = gb.nn.GraphConv(16, 16, allow_zero_in_degree=True)
        self.pyg = importlib.import_module("torch_geometric.nn").SAGEConv(WIDTH, 16) if HAS_PYG else None

    def forward(self, batch: Any) -> torch.Tensor:
        if not isinstance(batch, gb.MiniBatch):
            return self.pyg(batch.x.sin(), batch.edge_index).square().mean()
        outer, inner = batch.sampled_subgraphs
        x = self.sage(outer, batch.node_features["x"].sin()).relu()
        return gb.masked_mean((self.gat(inner, x).flatten(1) + self.gcn(inner, x)).square(), batch.seeds_mask)


class Family(NamedTuple):
    """Long-lived loaders that all give the batches of ``reference``, which has no threads."""

    loaders: list[Any]
    reference: Any
    new: Callable[[], Any]
    """Builds another, with another seed."""


class Soak:
    """The data, some families of loaders, and a method for each kind of round."""

    def __init__(self, seed: int, nodes: int) -> None:
        self.rng = random.Random(seed)
        self.edges = torch.from_numpy(np.random.default_rng(seed).integers(nodes, size=(2, 12 * nodes)))
        self.graph, self.x = gb.from_edges(self.edges, nodes), torch.arange(float(nodes))[:, None].repeat(1, WIDTH)
        self.store = gb.BasicFeatureStore({("node", None, "x"): self.x})
        self.count = min(nodes // 3, 1000)
        self.fail_in: list[int] = []
        self.batches: collections.Counter[str] = collections.Counter()
        self.model, self.steps = Model(), 0
        middles = [gb.EndMarker, Passing, gb.Bufferer, gb.Pipe.prefetch]
        builders = {"pipe": [functools.partial(self._pipe, middle) for middle in middles], "small": [self._small]}
        builders |= {"pyg nodes": [self._pyg_nodes], "pyg links": [self._pyg_links]} if HAS_PYG else {}
        self.families = {
            name: Family(
                [build(seed, n) for build in own for n in ((None, None) if name == "small" else (None, 0, 1, 4))],
                own[0](seed, 0),
                functools.partial(own[0], seed + 1, None if name == "small" else 2),
            )
            for name, own in builders.items()
        }
        self.family = "pipe"

    def _pipe(self, middle: Any, seed: int, threads: int | None) -> gb.DataLoader:
        pipe = gb.ItemSampler(gb.ItemSet(self.count, "seeds"), 128, shuffle=True, seed=seed)
        pipe = gb.pipe(middle(pipe.sample_neighbor(self.graph, [5, 5]).transform(self._maybe_fail)))
        return gb.DataLoader(pipe.fetch_feature(self.store, ["x"]).pad_to_fixed_size(), threads)

    def _small(self, seed: int, threads: int | None) -> gb.DataLoader:
        """With the default threads, these batches are sampled in chunks."""
        pipe = gb.ItemSampler(gb.ItemSet(self.count, "seeds"), 18, shuffle=True, seed=seed)
        pipe = pipe.sample_neighbor(self.graph, [3, 3]).fetch_feature(self.store, ["x"])
        return gb.DataLoader(pipe.transform(self._maybe_fail).pad_to_fixed_size(), threads)

    def _pyg_nodes(self, seed: int, threads: int | None) -> Any:
        return self._pyg(pyg.NeighborLoader, torch.arange(self.count), seed=seed, num_workers=threads, sizes="auto")

    def _pyg_links(self, seed: int, threads: int | None) -> Any:
        options = {"neg_sampling": "binary", "strict_negatives": True, "exclude_seed_edges": True}
        return self._pyg(pyg.LinkNeighborLoader, self.edges[:, : self.count], seed=seed, num_workers=threads, **options)

    def _pyg(self, kind: Any, inputs: torch.Tensor, **options: Any) -> Any:
        data = importlib.import_module("torch_geometric.data").Data(x=self.x, edge_index=self.edges)
        return kind(data, [3, 3], inputs, batch_size=128, shuffle=True, transform=self._maybe_fail, **options)

    def _maybe_fail(self, batch: Any) -> Any:
        if self.fail_in and self.fail_in.pop() == 0:
            raise PlantedError
        return batch

    def start(self) -> tuple[Any, list[Any]]:
        """One of the current family's loaders, set to a random epoch, and that epoch's batches."""
        loaders, reference, _ = self.families[self.family]
        loader, epoch = self.rng.choice(loaders), self.rng.randrange(10**6)
        for pipe in (loader, reference):
            state = {**pipe.state_dict(), "cursor": None}
            state["saved"] = [{**entry, "epoch": epoch} if "epoch" in entry else entry for entry in state["saved"]]
            pipe.load_state_dict(state)
        return loader, list(reference)

    def check(self, found: Iterable[Any], expected: list[Any]) -> None:
        for batch, twin in zip(found, expected, strict=True):
            pairs = zip(tensors_of(batch), tensors_of(twin), strict=True)
            assert all(itertools.starmap(torch.equal, pairs)), "a batch differs"
            if isinstance(batch, gb.MiniBatch):
                x, ids, real = batch.node_features["x"], batch.input_nodes, batch.input_nodes_mask
            else:
                x, ids, real = batch.x, batch.n_id, batch.get("nodes_mask", slice(None))
            assert torch.equal(x[real, -1].long(), ids[real].long())
            self.batches[self.family] += 1

    def train(self) -> None:
        """One model trains beside the loader's threads, and its copy on the batches made without. They stay equal."""
        (loader, expected), twin = self.start(), copy.deepcopy(self.model)
        torch.set_num_threads(2)  # on which gbpipes' layers pass their messages too
        for model, batches in ((self.model, loader), (twin, expected)):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for batch in batches:
                model(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.set_num_threads(1)
        assert all(map(torch.equal, self.model.parameters(), twin.parameters())), "training gave other weights"
        self.steps += len(expected)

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
        fresh = self.families[self.family].new()
        fresh = loader if len(fresh.state_dict()["stages"]) != len(loader.state_dict()["stages"]) else fresh
        fresh.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        self.check(fresh, expected[count:])


def tensors_of(batch: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(batch if isinstance(batch, gb.MiniBatch) else batch.to_dict())
    return [torch.as_tensor(leaf) for leaf in leaves]


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def system_threads() -> int:
    return len(os.listdir("/proc/self/task"))


def stray_threads(kind: str) -> list[threading.Thread]:
    """Ctrl-C can cut short the very code that waits for the threads, which then end a moment later."""
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("gbpipes_")]
    if ours and kind == "ctrl_c":
        gc.collect()
        deadline = time.monotonic() + MOST_EXIT_SECONDS
        while any(thread.is_alive() for thread in ours) and time.monotonic() < deadline:
            time.sleep(0.01)
    return [thread for thread in ours if thread.is_alive()]


def run(seed: int, seconds: float, least_rounds: int, share: float, nodes: int) -> list[Iterator[Any]]:
    """Soak, and return iterators whose threads are still at work."""
    warnings.filterwarnings("ignore", "To choose fixed sizes")
    soak = Soak(seed, nodes)
    for name, family in soak.families.items():
        soak.family = name
        for loader in family.loaders:
            list(loader)
        soak.train()
    every_round = list(itertools.product(soak.families, ROUNDS))
    lost: list[Any] = []  # Python drops a KeyboardInterrupt that lands in a finaliser
    sys.unraisablehook = lambda event: lost.append(event.exc_type)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    counts: collections.Counter[str] = collections.Counter()
    memory, threads, most_descriptors = [], [], descriptors()
    start = reported = time.monotonic()
    while counts.total() < least_rounds or time.monotonic() < start + seconds:
        soak.family, kind = (
            every_round[counts.total()] if counts.total() < len(every_round) else soak.rng.choice(every_round)
        )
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
        threads.append(system_threads())
        assert descriptors() <= most_descriptors, f"a descriptor outlived a round of kind {kind}"
        assert set(lost) <= {KeyboardInterrupt}, f"a finaliser raised {lost}"
        time.sleep(used * (1 / share - 1))
        if time.monotonic() > reported + 60:
            reported = time.monotonic()
            print(f"{(reported - start) / 60:.0f} min: {counts.total()} rounds, {memory[-1]:.0f} MB", flush=True)
    quarter = len(memory) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    print(f"{counts.total()} rounds in {(time.monotonic() - start) / 60:.1f} min: {dict(counts)}")
    print(f"batches right: {dict(soak.batches)}; {soak.steps} training steps right")
    print(f"no stray thread or descriptor; {len(lost)} Ctrl-C lost in finalisers")
    print(f"resident memory: {early:.0f} MB in the second quarter, {late:.0f} MB in the last", flush=True)
    print(f"the system's threads: at most {max(threads[: 2 * quarter])} in the first half, {threads[-1]} at the end")
    assert late < early + MOST_GROWTH_MB, "memory grew"
    assert statistics.median(threads[-quarter:]) <= max(threads[: 2 * quarter]), "the system's threads grew in number"
    live = [iter(family.loaders[-1]) for family in soak.families.values()]
    for iterator in live:
        next(iterator)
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
    print(f"exit with live iterators: {waited:.1f} s")
    if waited > MOST_EXIT_SECONDS:
        sys.exit("FAILED: the exit was slow")
    print("PASSED")
    return None


if __name__ == "__main__":
    kept_until_exit = main()
