"""Running a list of steps for one pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Generator, Sequence
from typing import Any

from gbpipes.core.keys import BatchContext
from gbpipes.engine.lockstep import LockstepPool, calls_on_caller
from gbpipes.engine.pool import Pool, apply_all
from gbpipes.engine.step import DROP, BatchStream, Boundary, Placement, Read, RunOptions, Step


def run(steps: Sequence[Step], options: RunOptions) -> Generator[tuple[BatchContext, Any], None, None]:
    """Start a pass. The list is cut at its last boundary, which runs the part before it in the same way."""
    cut = max(i for i, step in enumerate(steps) if isinstance(step, (Read, Boundary)))
    head, upstream = steps[cut], functools.partial(run, steps[:cut])
    if isinstance(head, Read):
        stream = head.open(dataclasses.replace(options, needs_edge_ids=True) if head.needs_edge_ids else options)
    elif isinstance(head, Boundary) and head.regroups:
        stream = head.open(upstream, dataclasses.replace(options, shard=None, buffered=False))
        stream = stream if options.shard is None else _share(stream, *options.shard)
    elif isinstance(head, Boundary):
        stream = head.open(upstream, options)
    if head.placement is Placement.ON_CALLER:  # how far a pool reads ahead would differ between ranks
        options = dataclasses.replace(options, workers=0)
    return _map(stream, steps[cut + 1 :], options)


def close(iterator: Any) -> None:
    """End a generator now, and with it any threads that it owns."""
    if hasattr(iterator, "close"):
        iterator.close()


def _map(
    stream: BatchStream, steps: Sequence[Step], options: RunOptions
) -> Generator[tuple[BatchContext, Any], None, None]:
    """Apply ``steps`` to each batch and yield the results in order. Closing this closes ``stream``."""
    pooled = next((i for i, step in enumerate(steps) if step.placement is Placement.ON_CALLER), len(steps))
    if not options.workers or all(step.is_conversion for step in steps[:pooled]):
        pooled = 0
    pool = LockstepPool if any(step.groups for step in steps[:pooled]) else Pool
    results = pool(steps[:pooled], options).map(stream) if pooled else stream
    rest = calls_on_caller(steps[pooled:])
    try:
        for context, batch in results:
            if rest:
                batch = apply_all(rest, batch, context)
            while context.on_delivery and (batch is DROP or not options.buffered):
                context.on_delivery.pop(0)()
            if batch is not DROP:
                yield context, batch
    finally:
        close(results)
        close(stream)


def _share(stream: BatchStream, worker: int, workers: int) -> BatchStream:
    try:
        yield from (pair for pair in stream if pair[0].position % workers == worker)
    finally:
        close(stream)
