"""Sampling small batches in chunks, on a thread beside the consumer's.

A small batch takes about as long in Python as in its kernel, and handing it to a thread costs as much again. A chunk
shares one hand-over and one kernel call, which holds no GIL, so it runs while the consumer takes the chunk before.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools

from gbpipes.core.keys import BatchContext
from gbpipes.core.sample import Sample
from gbpipes.engine.step import BatchStream, Boundary, RunOptions, Upstream
from gbpipes.engine.threads import Job, Threads
from gbpipes.steps.base import SampleStep

CHUNK = 16
"""Batches that are sampled together."""
MOST_ROWS = 8192
"""The most input nodes that a batch may be able to have, to count as small."""


@dataclasses.dataclass(frozen=True)
class SampleInChunks(Boundary):
    """Takes the place of a sampler's step, and gives its results."""

    takes = Sample
    gives: type = Sample

    @classmethod
    def of(cls, step: SampleStep) -> SampleInChunks:
        def start(upstream: Upstream, options: RunOptions) -> BatchStream:
            return _in_chunks(step, upstream(options))

        return cls(f"{step} in chunks of {CHUNK}", start, gives=step.gives)


def _in_chunks(step: SampleStep, stream: BatchStream) -> BatchStream:
    ahead: list[tuple[list[BatchContext], Job]] = []
    with Threads(1) as threads, contextlib.closing(stream):  # type: ignore[type-var]
        while True:
            threads.check_process()
            while len(ahead) < 2 and (chunk := [*itertools.islice(stream, CHUNK)]):
                contexts, values = map(list, zip(*chunk))
                ahead.append((contexts, threads.submit(functools.partial(step.together, values, contexts))))
            if not ahead:
                return
            contexts, job = ahead.pop(0)
            yield from zip(contexts, job.result())
