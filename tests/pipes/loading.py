"""Pipes, stages and checks that the loader's tests share."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import torch

import gbpipes as gb

ROOT = Path(__file__).resolve().parents[2]


def items(count=10, batch_size=2, *, shuffle=True, seed=0, **options):
    return gb.ItemSampler(gb.ItemSet(count, names="seeds"), batch_size, shuffle=shuffle, seed=seed, **options)


def small_graphs():
    return gb.GraphSet.from_arrays(num_nodes=[1 + 7 * i % 5 for i in range(24)])


PACK = gb.FixedSizeOptions(12, num_graphs=6)


def draw(batch):
    """A user's stage whose result shows the batch's key."""
    batch.drawn = torch.randint(2**40, (2,), generator=gb.batch_generator())
    return batch


def seeds_of(batches):
    return [batch.seeds.tolist() for batch in batches]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("gbpipes_")]


class Passing(gb.Pipe):
    """A user's stage with an ``__iter__`` of its own, which never calls our constructor."""

    def __init__(self, upstream):
        self.upstream = upstream

    def __iter__(self):
        yield from self.upstream


def run_python(source, *arguments):
    """Run a script in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
