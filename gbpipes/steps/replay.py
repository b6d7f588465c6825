"""Running `BoundedStages` ahead of the consumer, on a stream of their own and as a CUDA graph.

The host waits only for the event that follows a batch's report, and never for the consumer's stream. A batch
whose report shows an overflow or a fault is made again by the stages themselves, from the same ticket. So the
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
from gbpipes.engine.run import BatchStream, apply_all, close
from gbpipes.kernels import streams
from gbpipes.steps.bounded import BoundedStages, Sampled

_MOST_GRAPHS = 4


class _Graph:
    """The sampling and padding of batches of one signature, with the tensors that it reads and writes."""

    def __init__(self, bounded: BoundedStages, signature: Any, inputs: list[Any], kinds: list[str]) -> None:
        self.signature, self.checked = signature, False
        self._inputs, self._kinds = inputs, kinds
        # Triton compiles anew for a pointer that is not a multiple of 16, which must not happen while recording.
        self._keys = torch.zeros((len(kinds), 2), dtype=torch.int64, device=bounded.device)
        keys, batch = iter(self._keys), pytree.tree_unflatten(inputs, signature[-1])
        self._replay, sampled = streams.record(
            lambda: bounded.sample(batch, BatchContext(0, 0, 0), lambda _: next(keys)[:1]),
            streams.side(bounded.device, "record"),
        )
        assert sampled is not None  # the batch before had this signature
        self.sampled = sampled
        self._leaves, self._structure = pytree.tree_flatten(sampled.batch)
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
class _Memory:
    """What is kept of a pipe from pass to pass."""

    settings: Any = None
    graphs: list[_Graph] = dataclasses.field(default_factory=list)
    last: tuple[Any, list[str]] = (None, [])
    """The signature and the kinds of key of the last batch that ran without a graph."""
    checked: bool = False
    given_up: bool = False
    lock: Any = dataclasses.field(default_factory=threading.Lock)


_memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()


class _Flight(NamedTuple):
    """A batch that the card is working on."""

    batch: MiniBatch
    context: BatchContext
    sampled: Sampled
    report: torch.Tensor
    done: Any
    held: Any
    """What the card reads meanwhile."""


class Replayer:
    """One pass of ``copy_to`` and the `BoundedStages` after it."""

    def __init__(self, copy_to: Any, bounded: BoundedStages) -> None:
        self.stages: Sequence[Any] = [copy_to, *bounded.stages]
        self._bounded, self._stream = bounded, streams.side(bounded.device, "load")
        self._memory = _memories.setdefault(bounded.stages[-1], _Memory())
        self._settings = bounded.settings()
        self._versions: Any = None

    def map(self, flow: BatchStream, ahead: int) -> BatchStream:
        """The stages' results for ``flow``, with up to ``ahead`` further batches under way."""
        pending: collections.deque[tuple[BatchContext, Any, Any]] = collections.deque()
        try:
            while True:
                try:
                    context, batch = next(flow)
                except StopIteration:
                    break
                except Exception:  # the source's error takes its turn like any other
                    while pending:
                        yield self._finish(*pending.popleft())
                    raise
                pending.append((context, batch, self._start(batch, context, in_step=not ahead)))
                if len(pending) > ahead:
                    yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())
        finally:
            for *_, flight in pending:
                if isinstance(flight, _Flight):
                    flight.done.synchronize()  # before what it reads can be freed
            close(flow)

    def _start(self, batch: Any, context: BatchContext, in_step: bool) -> _Flight | Exception | None:
        """Set the card going. Anything but a flight leaves the batch to the stages themselves."""
        memory, tables = self._memory, self._bounded.tables()
        if memory.given_up or tables is None or not _is_fresh(batch):
            return None
        leaves, structure = pytree.tree_flatten(batch)
        if not all(leaf is None or (isinstance(leaf, torch.Tensor) and not leaf.requires_grad) for leaf in leaves):
            return None
        try:
            with memory.lock:
                flight, maker = self._launch(leaves, structure, tables, _copy_of(context), in_step)
            if flight is not None and not maker.checked:
                maker.checked = self._check(flight, batch, context)
        except Exception as error:  # most likely bad input, of which the stages tell when the batch's turn comes
            return error
        return flight

    def _launch(
        self, leaves: list[Any], structure: Any, tables: dict[Any, torch.Tensor], context: BatchContext, in_step: bool
    ) -> tuple[_Flight | None, _Graph | _Memory]:
        bounded, memory, graph_tensors = self._bounded, self._memory, self._bounded.graph_tensors()
        settings = self._settings, [(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in graph_tensors]
        if memory.settings != settings:
            memory.settings, memory.graphs, memory.last, memory.checked = settings, [], (None, []), False
        held = [*graph_tensors, *tables.values()]
        versions = [(id(tensor), streams.version(tensor)) for tensor in held]
        if in_step or versions != self._versions or any(leaf is not None and not leaf.is_cpu for leaf in leaves):
            self._stream.wait_stream(streams.current(bounded.device))  # it may still be writing what we read
            self._versions = versions
        shapes = [None if leaf is None else (leaf.shape, leaf.dtype) for leaf in leaves]
        signature = shapes, torch.is_inference_mode_enabled(), structure
        with streams.on(self._stream):
            graph = next((graph for graph in memory.graphs if graph.signature == signature), None)
            if graph is None and signature == memory.last[0] and len(memory.graphs) < _MOST_GRAPHS:
                graph = _Graph(bounded, signature, self._uploaded(leaves), memory.last[1])
                memory.graphs.append(graph)
            if graph is not None:
                sampled, batch, memory.last = graph.sampled, graph.run(leaves, context), (None, [])
            else:
                kinds: list[str] = []
                given = pytree.tree_unflatten(self._uploaded(leaves), structure)
                found = bounded.sample(given, context, self._key_maker(context, kinds))
                if found is None:
                    return None, memory
                sampled, batch, memory.last = found, found.batch, (signature, kinds)
            batch = bounded.fetch(batch, sampled, tables)
            report = streams.pinned(tuple(sampled.report.shape), torch.int64).copy_(sampled.report, non_blocking=True)
        return _Flight(batch, context, sampled, report, self._stream.record_event(), held), graph or memory

    def _uploaded(self, leaves: list[Any]) -> list[Any]:
        return [None if leaf is None else streams.uploaded(leaf, self._bounded.device) for leaf in leaves]

    def _key_maker(self, context: BatchContext, kinds: list[str]) -> Callable[[str], torch.Tensor]:
        def key_of(kind: str) -> torch.Tensor:
            kinds.append(kind)
            return torch.full((1,), context.next_key(kind), dtype=torch.int64, device=self._bounded.device)

        return key_of

    def _check(self, flight: _Flight, batch: Any, context: BatchContext) -> bool:
        """Compare the first batch made in each way with the stages' own. Says whether there was one to compare."""
        flight.done.synchronize()
        if not flight.sampled.fits(flight.report.tolist()):
            return False
        ours, structure = pytree.tree_flatten(flight.batch)
        theirs, expected = pytree.tree_flatten(apply_all(self.stages, batch, _copy_of(context)))
        if structure != expected or not all(map(_same_bits, ours, theirs)):
            raise RuntimeError("a batch made under fixed bounds differs from the one made stage by stage")
        return True

    def _finish(
        self, context: BatchContext, batch: Any, flight: _Flight | Exception | None
    ) -> tuple[BatchContext, Any]:
        if isinstance(flight, _Flight):
            flight.done.synchronize()
            report = flight.report.tolist()
            if flight.sampled.fits(report) and not self._memory.given_up:
                consumer = streams.current(self._bounded.device)
                for tensor in tensors_in(flight.batch):
                    streams.keep_for(tensor, consumer)
                context.draws = flight.context.draws
                context.on_delivery += flight.context.on_delivery
                self._bounded.count(flight.sampled, report, context)
                return context, flight.batch
        result = apply_all(self.stages, batch, context)
        if isinstance(flight, Exception) and not self._memory.given_up:
            self._memory.given_up, self._memory.graphs = True, []
            gb_warning(
                f"This pipe cannot be replayed as a CUDA graph ({type(flight).__name__}: {flight}). From now on it "
                "runs stage by stage, which gives the same batches more slowly."
            )
        return context, result


def _is_fresh(batch: Any) -> bool:
    """Whether the batch has only seeds and what goes with them."""
    later = ("sampled_subgraphs", "input_nodes", "node_features", "edge_features", "seeds_mask", "timestamp", "owners")
    return isinstance(batch, MiniBatch) and all(vars(batch).get(name) is None for name in later)


def _copy_of(context: BatchContext) -> BatchContext:
    return dataclasses.replace(context, draws=dict(context.draws), on_delivery=[])


def _same_bits(left: Any, right: Any) -> bool:
    if not isinstance(left, torch.Tensor) or not isinstance(right, torch.Tensor):
        return left is right
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    return bool(((left == right) | ((left != left) & (right != right))).all())  # NaN pads labels
