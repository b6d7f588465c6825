"""Running `BoundedSteps` ahead of the consumer, on a CUDA stream of their own and as a CUDA graph.

The host waits for the event that follows a batch's report, and for the consumer's stream only as far as `Throttle`
asks. A batch whose report shows an overflow or a fault is made again by the ordinary steps, from the same context. So
the overflow policies and the errors are theirs.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from gbpipes.batch.minibatch import MiniBatch
from gbpipes.core.errors import gb_warning
from gbpipes.core.keys import BatchContext
from gbpipes.core.record import tensors_in
from gbpipes.core.trees import Outline, flatten, unflatten
from gbpipes.engine.pool import apply_all, calls_of
from gbpipes.engine.run import close
from gbpipes.engine.step import BatchStream, Boundary, RunOptions, Step, Upstream
from gbpipes.kernels import streams
from gbpipes.kernels.flat_buffer import FlatLayout
from gbpipes.steps.bounded import BoundedSteps, GpuBatch
from gbpipes.steps.move import MoveToDevice

_MOST_GRAPHS = 4
_AHEAD = 2  # batches
_MOST_SHARED = 16  # batches alive at once whose tensors share a buffer
_MOST_FAILURES = 3  # batches in a row
_LATER_FIELDS = "sampled_subgraphs", "input_nodes", "node_features", "edge_features", "seeds_mask", "timestamp"
_context_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(BatchContext)))


@dataclasses.dataclass(frozen=True)
class Replay:
    """A copy to the GPU and the `BoundedSteps` after it, as one boundary."""

    bounded: BoundedSteps
    fallback: Sequence[Step]
    """The same work, step by step."""
    throttle: streams.Throttle
    runs_ahead: bool
    """Whether the steps before may be asked for batches that the consumer has not."""
    pools_upstream: bool
    """Whether they may use the loader's threads. They may not if a later step must run in batch order."""

    def open(self, upstream: Upstream, options: RunOptions) -> BatchStream:
        """Start a pass."""
        stream = upstream(dataclasses.replace(options, workers=options.workers * self.pools_upstream, buffered=True))
        return _Replayer(self).map(stream, _AHEAD if (options.workers or options.buffered) and self.runs_ahead else 0)


@dataclasses.dataclass(frozen=True)
class Replayed(Boundary):
    """The step of a `Replay`."""

    move: MoveToDevice = dataclasses.field(kw_only=True)
    """The copy that it has taken in."""


class _NotReplayableError(RuntimeError):
    """A failure that trying again would not mend."""


class _CudaGraph:
    """A CUDA graph that samples and pads batches of one signature (shapes and dtypes).

    Its input, which is the random keys and the seeds' tensors, is one buffer, and so is its output.
    """

    def __init__(self, bounded: BoundedSteps, signature: Any, leaves: list[Any], kinds: list[str]) -> None:
        self.signature, self.checked, self._kinds = signature, False, kinds
        # Triton compiles anew for a pointer that is not a multiple of 16, which must not happen while recording.
        self._input_layout = FlatLayout([torch.empty((len(kinds), 2), dtype=torch.int64, device="cpu"), *leaves])
        self._input = self._input_layout.empty(bounded.device).zero_()
        key_rows, *self._inputs = self._input_layout.views(self._input)
        keys, batch = iter(key_rows), unflatten(self._inputs, signature[-1])

        def work() -> tuple[GpuBatch, list[torch.Tensor], FlatLayout, torch.Tensor]:
            made = bounded.sample(batch, BatchContext(0, 0, 0), lambda _: next(keys)[:1])
            assert made is not None  # the batch before had this signature
            layout = FlatLayout(outputs := sorted(tensors_in(made.batch), key=lambda tensor: str(tensor.dtype)))
            return made, outputs, layout, layout.packed(outputs)

        try:
            self._replay, results = streams.record(work, streams.side(bounded.device, "record"))
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            raise _NotReplayableError(f"recording failed: {error}") from error
        self.made, self._outputs, self._output_layout, self._output = results
        self._outline: tuple[Outline, list[Any]] | None = None
        self._shared: list[StorageWeakRef] = []

    def run(
        self, bounded: BoundedSteps, leaves: list[Any], tables: dict[Any, torch.Tensor], context: BatchContext
    ) -> tuple[MiniBatch, list[torch.Tensor]]:
        """Replay, and fetch. Returns the batch, which the next replay leaves alone, and the memory that it lies in."""
        self._upload(leaves, context)
        self._replay()
        tensors, memory = self._copy_out()
        features = bounded.read_features(self.made, tables)
        if self._outline is None:
            known = [*self._outputs, *features]
            found, outline = flatten(bounded.with_features(self.made, features), known)
            self._outline = outline, found[len(known) :]
            assert not tensors_in(self._outline[1])
        return unflatten([*tensors, *features, *self._outline[1]], self._outline[0]), memory + features

    def _upload(self, leaves: list[Any], context: BatchContext) -> None:
        staging = streams.pinned((self._input_layout.nbytes,), torch.uint8)
        keys, *staged = self._input_layout.views(staging)
        keys.numpy()[:, 0] = [*map(context.next_key, self._kinds)]
        for own, leaf in zip(staged, leaves):
            if leaf.is_cpu:
                own.copy_(leaf)
        self._input.copy_(staging, non_blocking=True)
        for own, leaf in zip(self._inputs, leaves):
            if not leaf.is_cpu:
                own.copy_(leaf)

    def _copy_out(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Copies of the outputs, and the memory that they lie in.

        Any tensor of a buffer keeps all of it. So a loop that collects every batch's labels soon gets separate ones.
        """
        if len(self._shared) >= _MOST_SHARED:
            self._shared = [*itertools.filterfalse(StorageWeakRef.expired, self._shared)]
        if len(self._shared) >= _MOST_SHARED:
            copies = [torch.empty_like(tensor) for tensor in self._outputs]
            streams.copy_all(copies, self._outputs)
            return copies, copies
        buffer = self._output.clone()
        self._shared.append(StorageWeakRef(buffer.untyped_storage()))
        return self._output_layout.views(buffer), [buffer]


@dataclasses.dataclass
class ReplayCache:
    """The CUDA graphs of one pipe, kept from pass to pass."""

    settings: Any = None
    """The options and addresses that the graphs were captured with."""
    graphs: list[_CudaGraph] = dataclasses.field(default_factory=list)
    last: tuple[Any, list[str]] = (None, [])
    """The signature and the kinds of key of the last batch that ran without a graph."""
    checked: bool = False
    failures: int = 0
    """How many batches in a row have failed here, but not in the ordinary steps."""
    given_up: bool = False
    lock: Any = dataclasses.field(default_factory=threading.Lock)


caches: weakref.WeakKeyDictionary[Any, dict[Any, ReplayCache]] = weakref.WeakKeyDictionary()
"""Keyed by the padding stage's `ShapeCounter`, which lives as long as the stage, and then by the fetched features."""


class PendingBatch(NamedTuple):
    """A batch that the GPU is working on."""

    batch: MiniBatch
    memory: list[torch.Tensor]
    """What the tensors of ``batch`` lie in."""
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
        self._watch, self._throttle = streams.WriteWatch(), functools.partial(replay.throttle.wait, bounded.device)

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
        leaves, outline = flatten(batch)
        if [leaf for leaf in leaves if type(leaf) is not torch.Tensor or leaf.requires_grad]:
            return None
        try:
            with cache.lock:
                pending, maker = self._launch(leaves, outline, tables, _copy_of(context), in_step)
            if pending is not None and not maker.checked:
                maker.checked = self._check(pending, batch, context)
        except Exception as error:  # most likely bad input, of which the steps tell when the batch's turn comes
            self._stream.record_event().synchronize()  # before what was launched can lose what it reads
            return error.with_traceback(None)  # which would keep the memory that may have run out
        return pending

    def _launch(
        self, leaves: list[Any], outline: Outline, tables: dict[Any, torch.Tensor], context: BatchContext, in_step: bool
    ) -> tuple[PendingBatch | None, _CudaGraph | ReplayCache]:
        bounded, cache, graph_tensors = self._bounded, self._cache, self._bounded.graph_tensors()
        settings = self._settings, [(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in graph_tensors]
        if cache.settings != settings:
            cache.graphs, cache.last, cache.checked = [], (None, []), False
        cache.settings = settings  # also if equal, since the same objects compare at once
        held = [*graph_tensors, *tables.values()]
        self._watch.wait_if_changed(self._stream, held, in_step or False in [leaf.is_cpu for leaf in leaves])
        signature = [(leaf.shape, leaf.dtype) for leaf in leaves], torch.is_inference_mode_enabled(), outline
        with streams.on(self._stream):
            graph = next((graph for graph in cache.graphs if graph.signature == signature), None)
            if graph is None and signature == cache.last[0] and len(cache.graphs) < _MOST_GRAPHS:
                graph = _CudaGraph(bounded, signature, leaves, cache.last[1])
                cache.graphs.append(graph)
            if graph is not None:
                made, cache.last = graph.made, (None, [])
                batch, memory = graph.run(bounded, leaves, tables, context)
            else:
                kinds: list[str] = []
                given = unflatten([streams.uploaded(leaf, bounded.device) for leaf in leaves], outline)
                found = bounded.sample(given, context, self._key_maker(context, kinds))
                if found is None:
                    return None, cache
                made, cache.last = found, (signature, kinds)
                batch = bounded.with_features(made, bounded.read_features(made, tables))
                memory = tensors_in(batch)
            report = streams.pinned(tuple(made.report.shape), torch.int64).copy_(made.report, non_blocking=True)
        return PendingBatch(batch, memory, context, made, report, self._stream.record_event(), held), graph or cache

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
            raise _NotReplayableError("a batch made under fixed bounds differs from the one made step by step")
        return True

    def _finish(
        self, context: BatchContext, batch: Any, pending: PendingBatch | Exception | None
    ) -> tuple[BatchContext, Any]:
        if isinstance(pending, PendingBatch):
            pending.done.synchronize()
            lengths = pending.made.lengths(pending.report.tolist())
            if lengths is not None and not self._cache.given_up:
                consumer = streams.current(self._bounded.device)
                for tensor in pending.memory:
                    streams.keep_for(tensor, consumer)
                context.draws, self._cache.failures = pending.context.draws, 0
                context.on_delivery += [*pending.context.on_delivery, self._throttle]
                self._bounded.padder.count(pending.made.sample, pending.made.capacity.usage(lengths), context)
                return context, pending.batch
        result = apply_all(self._fallback, batch, context)
        if isinstance(pending, Exception) and not self._cache.given_up:
            self._note_failure(pending)
        return context, result

    def _note_failure(self, error: Exception) -> None:
        """Give up, unless the failure may pass, as running out of memory may."""
        cache, is_final = self._cache, isinstance(error, _NotReplayableError)
        cache.failures += 1
        if is_final or cache.failures >= _MOST_FAILURES:
            cache.given_up, cache.graphs = True, []
            gb_warning(
                f"This pipe cannot be replayed as a CUDA graph ({error if is_final else repr(error)}). From now on it "
                "runs stage by stage, which gives the same batches more slowly."
            )


def _has_only_seeds(batch: Any) -> bool:
    """Whether the batch has only seeds and what goes with them."""
    return isinstance(batch, MiniBatch) and not [own for own in map(vars(batch).get, _LATER_FIELDS) if own is not None]


def _copy_of(context: BatchContext) -> BatchContext:
    copy = BatchContext(*_context_fields(context))
    copy.draws, copy.on_delivery = dict(context.draws), []
    return copy


def _same_bits(left: Any, right: Any) -> bool:
    if not isinstance(left, torch.Tensor) or not isinstance(right, torch.Tensor):
        return left is right
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    return bool(((left == right) | ((left != left) & (right != right))).all())  # NaN pads labels
