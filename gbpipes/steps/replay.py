"""Running `BoundedSteps` ahead of the consumer, on a CUDA stream of their own and as a CUDA graph.

The host waits only for the event that follows a batch's report, and never for the consumer's stream. A batch
whose report shows an overflow or a fault is made again by the ordinary steps, from the same context. So the
overflow policies and the errors are theirs.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.core.record import tensors_in
from gbpipes.engine.pool import apply_all, calls_of
from gbpipes.engine.run import close
from gbpipes.engine.step import BatchStream, RunOptions, Step, Upstream
from gbpipes.kernels import streams
from gbpipes.steps.bounded import BoundedSteps, GpuBatch

_MOST_GRAPHS = 4
_AHEAD = 2  # batches


@dataclasses.dataclass(frozen=True)
class Replay:
    """A copy to the GPU and the `BoundedSteps` after it, as one boundary."""

    bounded: BoundedSteps
    fallback: Sequence[Step]
    """The same work, step by step."""
    runs_ahead: bool
    """Whether the steps before may be asked for batches that the consumer has not."""
    pools_upstream: bool
    """Whether they may use the loader's threads. They may not if a later step must run in batch order."""

    def open(self, upstream: Upstream, options: RunOptions) -> BatchStream:
        """Start a pass."""
        stream = upstream(dataclasses.replace(options, workers=options.workers * self.pools_upstream, buffered=True))
        return _Replayer(self).map(stream, _AHEAD if options.workers and self.runs_ahead else 0)

    def __str__(self) -> str:
        return f"Replay({', '.join(str(step) for step in self.fallback if not step.is_conversion)})"


class _CudaGraph:
    """A CUDA graph that samples and pads batches of one signature (shapes and dtypes), with its input and output."""

    def __init__(self, bounded: BoundedSteps, signature: Any, inputs: list[Any], kinds: list[str]) -> None:
        self.signature, self.checked = signature, False
        self._inputs, self._kinds = inputs, kinds
        # Triton compiles anew for a pointer that is not a multiple of 16, which must not happen while recording.
        self._keys = torch.zeros((len(kinds), 2), dtype=torch.int64, device=bounded.device)
        keys, batch = iter(self._keys), pytree.tree_unflatten(inputs, signature[-1])
        self._replay, made = streams.record(
            lambda: bounded.sample(batch, BatchContext(0, 0, 0), lambda _: next(keys)[:1]),
            streams.side(bounded.device, "record"),
        )
        assert made is not None  # the batch before had this signature
        self.made = made
        self._leaves, self._structure = pytree.tree_flatten(made.batch)
        self._outputs = tensors_in(self._leaves)

    def run(self, leaves: list[Any], context: BatchContext) -> MiniBatch:
        """Replay, and return a copy of the batch, which the next replay leaves alone."""
        for own, leaf in zip(self._inputs, leaves):
            if isinstance(leaf, torch.Tensor):
                streams.upload(leaf, own)
        streams.upload(torch.tensor([[context.next_key(kind), 0] for kind in self._kinds], device="cpu"), self._keys)
        self._replay()
        copies = [torch.empty_like(tensor) for tensor in self._outputs]
        streams.copy_all(copies, self._outputs)
        by_id = dict(zip(map(id, self._outputs), copies))
        batch: MiniBatch = pytree.tree_unflatten([by_id.get(id(leaf), leaf) for leaf in self._leaves], self._structure)
        return batch


@dataclasses.dataclass
class ReplayCache:
    """The CUDA graphs of one pipe, kept from pass to pass."""

    settings: Any = None
    """The options and addresses that the graphs were captured with."""
    graphs: list[_CudaGraph] = dataclasses.field(default_factory=list)
    last: tuple[Any, list[str]] = (None, [])
    """The signature and the kinds of key of the last batch that ran without a graph."""
    checked: bool = False
    given_up: bool = False
    lock: Any = dataclasses.field(default_factory=threading.Lock)


caches: weakref.WeakKeyDictionary[Any, dict[Any, ReplayCache]] = weakref.WeakKeyDictionary()
"""Keyed by the padding stage's `ShapeCounter`, which lives as long as the stage, and then by the fetched features."""


class PendingBatch(NamedTuple):
    """A batch that the GPU is working on."""

    batch: MiniBatch
    context: BatchContext
    made: GpuBatch
    report: torch.Tensor
    done: Any
    held: Any
    """The tensors that the GPU reads, kept alive until ``done``."""


class _Replayer:
    """One pass of a `Replay`."""

    def __init__(self, replay: Replay) -> None:
        bounded, padder = replay.bounded, replay.bounded.padder
        self._bounded, self._fallback = bounded, calls_of(replay.fallback)
        self._stream = streams.side(bounded.device, "load")
        features = bounded.fetcher and bounded.fetcher.keys
        self._cache = caches.setdefault(padder.shapes, {}).setdefault(features, ReplayCache())
        self._settings = bounded.sampling, padder.sizes, dict(padder.pad_values)
        self._versions: Any = None

    def map(self, stream: BatchStream, ahead: int) -> BatchStream:
        """The steps' results for ``stream``, with up to ``ahead`` further batches under way."""
        queue: collections.deque[tuple[BatchContext, Any, Any]] = collections.deque()
        try:
            while True:
                try:
                    context, batch = next(stream)
                except StopIteration:
                    break
                except Exception:  # the source's error takes its turn like any other
                    while queue:
                        yield self._finish(*queue.popleft())
                    raise
                queue.append((context, batch, self._start(batch, context, in_step=not ahead)))
                if len(queue) > ahead:
                    yield self._finish(*queue.popleft())
            while queue:
                yield self._finish(*queue.popleft())
        finally:
            for *_, pending in queue:
                if isinstance(pending, PendingBatch):
                    pending.done.synchronize()  # before what it reads can be freed
            close(stream)

    def _start(self, batch: Any, context: BatchContext, in_step: bool) -> PendingBatch | Exception | None:
        """Launch one batch on the GPU. Any result but a `PendingBatch` leaves the batch to the ordinary steps."""
        cache, tables = self._cache, self._bounded.tables()
        if cache.given_up or tables is None or not _has_only_seeds(batch):
            return None
        leaves, structure = pytree.tree_flatten(batch)
        if not all(leaf is None or (isinstance(leaf, torch.Tensor) and not leaf.requires_grad) for leaf in leaves):
            return None
        try:
            with cache.lock:
                pending, maker = self._launch(leaves, structure, tables, _copy_of(context), in_step)
            if pending is not None and not maker.checked:
                maker.checked = self._check(pending, batch, context)
        except Exception as error:  # most likely bad input, of which the steps tell when the batch's turn comes
            return error
        return pending

    def _launch(
        self, leaves: list[Any], structure: Any, tables: dict[Any, torch.Tensor], context: BatchContext, in_step: bool
    ) -> tuple[PendingBatch | None, _CudaGraph | ReplayCache]:
        bounded, cache, graph_tensors = self._bounded, self._cache, self._bounded.graph_tensors()
        settings = self._settings, [(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in graph_tensors]
        if cache.settings != settings:
            cache.settings, cache.graphs, cache.last, cache.checked = settings, [], (None, []), False
        held = [*graph_tensors, *tables.values()]
        versions = [(id(tensor), streams.version(tensor)) for tensor in held]
        if in_step or versions != self._versions or any(leaf is not None and not leaf.is_cpu for leaf in leaves):
            self._stream.wait_stream(streams.current(bounded.device))  # it may still be writing what we read
            self._versions = versions
        shapes = [None if leaf is None else (leaf.shape, leaf.dtype) for leaf in leaves]
        signature = shapes, torch.is_inference_mode_enabled(), structure
        with streams.on(self._stream):
            graph = next((graph for graph in cache.graphs if graph.signature == signature), None)
            if graph is None and signature == cache.last[0] and len(cache.graphs) < _MOST_GRAPHS:
                graph = _CudaGraph(bounded, signature, self._uploaded(leaves), cache.last[1])
                cache.graphs.append(graph)
            if graph is not None:
                made, batch, cache.last = graph.made, graph.run(leaves, context), (None, [])
            else:
                kinds: list[str] = []
                given = pytree.tree_unflatten(self._uploaded(leaves), structure)
                found = bounded.sample(given, context, self._key_maker(context, kinds))
                if found is None:
                    return None, cache
                made, batch, cache.last = found, found.batch, (signature, kinds)
            batch = bounded.fetch(batch, made, tables)
            report = streams.pinned(tuple(made.report.shape), torch.int64).copy_(made.report, non_blocking=True)
        return PendingBatch(batch, context, made, report, self._stream.record_event(), held), graph or cache

    def _uploaded(self, leaves: list[Any]) -> list[Any]:
        return [None if leaf is None else streams.uploaded(leaf, self._bounded.device) for leaf in leaves]

    def _key_maker(self, context: BatchContext, kinds: list[str]) -> Callable[[str], torch.Tensor]:
        def key_of(kind: str) -> torch.Tensor:
            kinds.append(kind)
            return torch.full((1,), context.next_key(kind), dtype=torch.int64, device=self._bounded.device)

        return key_of

    def _check(self, pending: PendingBatch, batch: Any, context: BatchContext) -> bool:
        """Raise if ``pending`` differs from the ordinary steps' batch. Returns false after an overflow or a fault."""
        pending.done.synchronize()
        if pending.made.lengths(pending.report.tolist()) is None:
            return False
        ours, structure = pytree.tree_flatten(pending.batch)
        theirs, expected = pytree.tree_flatten(apply_all(self._fallback, batch, _copy_of(context)))
        if structure != expected or not all(map(_same_bits, ours, theirs)):
            raise RuntimeError("a batch made under fixed bounds differs from the one made step by step")
        return True

    def _finish(
        self, context: BatchContext, batch: Any, pending: PendingBatch | Exception | None
    ) -> tuple[BatchContext, Any]:
        if isinstance(pending, PendingBatch):
            pending.done.synchronize()
            lengths = pending.made.lengths(pending.report.tolist())
            if lengths is not None and not self._cache.given_up:
                consumer = streams.current(self._bounded.device)
                for tensor in tensors_in(pending.batch):
                    streams.keep_for(tensor, consumer)
                context.draws = pending.context.draws
                context.on_delivery += pending.context.on_delivery
                self._bounded.padder.count(pending.made.sample, pending.made.capacity.usage(lengths), context)
                return context, pending.batch
        result = apply_all(self._fallback, batch, context)
        if isinstance(pending, Exception) and not self._cache.given_up:
            self._cache.given_up, self._cache.graphs = True, []
            gb_warning(
                f"This pipe cannot be replayed as a CUDA graph ({type(pending).__name__}: {pending}). From now on it "
                "runs stage by stage, which gives the same batches more slowly."
            )
        return context, result


def _has_only_seeds(batch: Any) -> bool:
    """Whether the batch has only seeds and what goes with them."""
    later = ("sampled_subgraphs", "input_nodes", "node_features", "edge_features", "seeds_mask", "timestamp")
    return isinstance(batch, MiniBatch) and all(vars(batch).get(name) is None for name in later)


def _copy_of(context: BatchContext) -> BatchContext:
    return dataclasses.replace(context, draws=dict(context.draws), on_delivery=[])


def _same_bits(left: Any, right: Any) -> bool:
    if not isinstance(left, torch.Tensor) or not isinstance(right, torch.Tensor):
        return left is right
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    return bool(((left == right) | ((left != left) & (right != right))).all())  # NaN pads labels
