"""The usual source: batches of an item set."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from gbpipes.batch.convert import to_sample
from gbpipes.batch.itemset import (
    HeteroItemSet,
    ItemSet,
    item_columns,
    sets_by_type,
    take_by_type,
    take_items,
    type_offsets,
)
from gbpipes.core.errors import BadTypeError, BadValueError, check_flag, check_int, describe, gb_warning
from gbpipes.core.keys import BatchContext, derive_key, seed_or_fresh
from gbpipes.core.sample import Sample
from gbpipes.core.types import CANONICAL_ETYPE_DELIMITER, TypeName, of_type
from gbpipes.engine.step import BatchStream, Read, RunOptions, Step
from gbpipes.kernels.cpu.buffers import release_with
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.random import permutation
from gbpipes.packing.collate import Selection
from gbpipes.packing.graph_set import GraphSet, graph_contents, select_graphs, without_subset
from gbpipes.pipes.minibatcher import PlainColumns, collate, minibatcher_default
from gbpipes.pipes.source import CALIBRATION_BATCHES, Source, Stream, check_replayed
from gbpipes.pipes.state import fingerprint
from gbpipes.steps.base import Call
from gbpipes.steps.small_graphs import Collate

Index = slice | torch.Tensor
Taken = tuple[dict[TypeName, Any], dict[TypeName, int]]
"""A batch's columns and its number of items, by type."""


class ItemSampler(Source):
    """Cuts the items, in order or shuffled afresh for each epoch, into batches.

    A typed set is batched as one sequence, so a batch may mix types, and has no key for an absent one.

    Args:
        item_set: An `ItemSet`, a `HeteroItemSet` or a `GraphSet`.
        batch_size: Items in a batch.
        minibatcher: Called as ``minibatcher(batch, names)`` to make what the pipe yields.
        drop_last: Leave out a short last batch.
        shuffle: Use a new order in each epoch.
        seed: Seeds the order and every later stage. By default it is drawn now, from `seed` or else from
            torch's global generator.
        use_indexing: If ``False``, iterate the set instead of indexing it. A set that cannot be indexed is
            always iterated, and a `GraphSet` always indexed.
        buffer_size: Shuffle only within runs of this many items, rounded up to whole batches, and hold the order of
            one run at a time. -1 means the whole set, or 10 batches of one without a length.

    >>> [batch.seeds.tolist() for batch in ItemSampler(ItemSet(5, names="seeds"), 2)]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        item_set: Any,
        batch_size: int,
        minibatcher: Callable[..., Any] | None = minibatcher_default,
        drop_last: bool = False,
        shuffle: bool = False,
        seed: int | None = None,
        buffer_size: int = -1,
        *,
        use_indexing: bool = True,
    ) -> None:
        if isinstance(seed, bool):  # the old dialect has use_indexing in this place
            use_indexing, seed = seed, None
        item_set = without_subset(item_set)
        if not hasattr(item_set, "_seekable"):
            raise BadTypeError(
                f"item_set must be an ItemSet, a HeteroItemSet or a GraphSet, but is {describe(item_set)}. "
                "Wrap IDs as ItemSet(ids, names='seeds'), and convert small graphs with GraphSet.from_pyg or from_dgl."
            )
        if minibatcher is not None and not callable(minibatcher):
            raise BadTypeError(
                f"minibatcher must be callable, but is {describe(minibatcher)}. Pass shuffle and drop_last by keyword."
            )
        self._item_set = item_set
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._minibatcher = minibatcher or minibatcher_default
        self._drop_last = check_flag("drop_last", drop_last)
        self._shuffle = check_flag("shuffle", shuffle)
        self._indexed = (
            check_flag("use_indexing", use_indexing) or isinstance(item_set, GraphSet)
        ) and item_set._seekable
        if check_int("buffer_size", buffer_size, -1) == 0:
            raise BadValueError("buffer_size must be positive, or -1 for the whole set, but is 0.")
        self._window = None if buffer_size == -1 else -(-buffer_size // self._batch_size) * self._batch_size
        super().__init__(seed_or_fresh(seed))
        columns: list[Any] = []
        for key, items in sets_by_type(item_set).items():
            if isinstance(items, ItemSet):
                _warn_of_transposed_links(items, key)
                columns += item_columns(items)
        self._stream = Stream(item_set, any(isinstance(column, Iterator) for column in columns))
        release_with(self)

    def __len__(self) -> int:
        return self._batches_in(len(self._item_set))

    @property
    def _runs_user_code(self) -> bool:
        return self._minibatcher is not minibatcher_default

    def _batches_in(self, count: int) -> int:
        return count // self._batch_size if self._drop_last else -(-count // self._batch_size)

    def _steps(self, options: RunOptions) -> list[Step]:
        name, items = type(self).__name__, self._item_set
        if self._indexed and not (self._runs_user_code or options.calibrating) and (plain := PlainColumns.of(items)):
            return [Read(name, functools.partial(self._emit, plain=plain), Sample, batch_size=self._batch_size)]
        steps: list[Step] = (
            [Read(name, self._emit, Selection), Collate()] if isinstance(items, GraphSet) else [Read(name, self._emit)]
        )
        if self._runs_user_code:
            steps.append(Call("minibatcher", _minibatcher_call(self._minibatcher, getattr(items, "names", None))))
        return steps

    def _emit(self, options: RunOptions, plain: PlainColumns | None = None) -> BatchStream:
        if options.calibrating:
            number = options.sample_size or CALIBRATION_BATCHES
            samples = map(self._take, self._sample_indexes(number)) if self._indexed else self._look_ahead(number)
            return (self._as_batch(g, BatchContext(self.seed, -1, i, calibrating=True)) for i, g in enumerate(samples))
        read = functools.partial(self._index_through, plain) if self._indexed else self._iterate_through
        return read(self._take_epoch(), options.cursor or 0, *options.shard or (0, 1))

    def _index_through(
        self, plain: PlainColumns | None, epoch: int, start: int, worker: int, workers: int
    ) -> BatchStream:
        length = len(self)
        places = self._order(epoch)
        for position in range(start + (worker - start) % workers, length, workers):
            context = BatchContext(self.seed, epoch, position, length, self.rank, self.world_size, cursor=position + 1)
            span = self._span(position)
            if span.start == span.stop:
                context, batch = self._as_batch(self._take(span), context)
                yield context, batch if plain is None else to_sample(batch)
            elif plain is None:
                yield self._as_batch(self._take(torch.from_numpy(places(span))), context)
            else:
                batch, context.items = plain.read(places(span))
                context.batch_size = self._batch_size
                yield context, batch

    def _span(self, position: int) -> slice:
        """The places, in the epoch's order, of the items of this rank's batch at ``position``."""
        return self._batch_from(position * self._batch_size, len(self._item_set))

    def _batch_from(self, first: int, end: int) -> slice:
        return slice(min(first, end), min(first + self._batch_size, end))

    def _order(self, epoch: int) -> Callable[[slice], Array]:
        """A function that gives the items at a batch's places in the epoch's order. It holds one shuffled window."""
        if not self._shuffle:
            return lambda span: np.arange(span.start, span.stop, dtype=np.int64)
        count = len(self._item_set)
        window = self._window or count
        if window >= count:
            return self._shuffled(epoch, 0, count).numpy().__getitem__

        @functools.lru_cache(maxsize=1)
        def shuffled(first: int) -> Array:
            items = self._shuffled(epoch, first, min(window, count - first)).numpy()
            return np.add(items, first, out=items)

        def places(span: slice) -> Array:
            first = span.start - span.start % window
            items = shuffled(first)[span.start - first : span.stop - first]
            rest = span.stop - first - window  # a rank's batch can straddle two windows
            return items if rest <= 0 else np.concatenate([items, shuffled(first + window)[:rest]])

        return places

    def _shuffled(self, epoch: int, first: int, count: int) -> torch.Tensor:
        return permutation(derive_key(self.seed, epoch, "shuffle", first), count)

    def _take(self, index: Index) -> Taken:
        """The items at ``index``. If there are none, every type is present."""
        if isinstance(index, slice):  # a slice would be a view, through which a stage could change the set
            index = torch.arange(index.start, index.stop, device="cpu")
        items, count = self._item_set, index.shape[0]
        if isinstance(items, HeteroItemSet):
            return take_by_type(items, index) if count else _none_of_each_type(items)
        if isinstance(items, GraphSet):
            return {None: select_graphs(items, index)}, {None: count}
        if count:
            return {None: take_items(items, index)}, {None: count}
        return {None: _emptied(take_items(items, torch.zeros(1, dtype=torch.int64, device="cpu")))}, {None: 0}

    def _as_batch(self, taken: Taken, context: BatchContext) -> tuple[BatchContext, Any]:
        groups, context.items = taken
        context.batch_size = self._batch_size
        groups = {key: _collated(columns) for key, columns in groups.items()}
        batch = groups.get(None, groups)
        # A GraphSet makes its own batches, and a user's minibatcher is a stage.
        if self._minibatcher is minibatcher_default and isinstance(self._item_set, (ItemSet, HeteroItemSet)):
            batch = minibatcher_default(batch, self._item_set.names)
        return context, batch

    def _describe(self) -> dict[str, Any]:
        items = self._item_set
        return {
            "stage": type(self).__name__,
            "items": fingerprint(len(items), self._contents) if items._seekable else "unknown",
            "batch_size": self._batch_size,
            "drop_last": self._drop_last,
            "shuffle": self._shuffle,
            "buffer_size": self._window,
        }

    def _contents(self, places: torch.Tensor) -> Iterable[Any]:
        if isinstance(self._item_set, GraphSet):
            return graph_contents(self._item_set, places)
        return [c for part in self._take(places)[0].values() for c in (part if isinstance(part, tuple) else [part])]

    def _sample_indexes(self, num_batches: int) -> Iterator[Index]:
        """Full batches like an epoch's, spread over all items and types, and a short one of each type."""
        count, size = len(self._item_set), self._batch_size
        bounds = type_offsets(self._item_set)
        spans = [(first, end) for first, end in itertools.pairwise(bounds) if first < end]
        if self._shuffle and self._window is None and count:
            per_epoch = max(count // size, 1)
            for i in range(num_batches):
                if i % per_epoch == 0:
                    places = self._order(-1 - i)
                yield torch.from_numpy(places(self._batch_from(i % per_epoch * size, count)))
        else:
            for first, end in spans:
                number = max(num_batches // len(spans), 8)
                for i in range(number):
                    start = min(first + max(end - first - size, 0) * i // (number - 1), max(count - size, 0))
                    yield slice(start, min(start + size, count))
        # Short batches show every type, and tell what grows with the items from what has a constant size.
        yield from (slice(first, min(first + max(size // 3, 1), end)) for first, end in spans)

    def _iterate_through(self, epoch: int, start: int, worker: int, workers: int) -> BatchStream:
        items = self._stream.open(resuming=start > 0)
        try:
            length, window = len(self), self._window or sys.maxsize
        except TypeError:  # the set has no length
            length, window = None, self._window or 10 * self._batch_size
        window = min(window if self._shuffle else self._batch_size, sys.maxsize)
        position = 0
        while run := list(itertools.islice(items, window)):
            if self._shuffle:
                run = [run[i] for i in self._shuffled(epoch, position * self._batch_size, len(run)).tolist()]
            for i in range(self._batches_in(len(run))):
                if position >= start and position % workers == worker:
                    batch = self._grouped(run[i * self._batch_size : (i + 1) * self._batch_size])
                    yield self._as_batch(batch, BatchContext(self.seed, epoch, position, length, cursor=position + 1))
                position += 1
        check_replayed(position, start)

    def _look_ahead(self, num_batches: int) -> Iterator[Taken]:
        """Calibrate on the next pass's first items and keep them for it, as an iterable may be read only once."""
        held = self._stream.peek(num_batches * self._batch_size)
        return (self._grouped(held[at : at + self._batch_size]) for at in range(0, len(held), self._batch_size))

    def _grouped(self, items: list[Any]) -> Taken:
        """Single items as columns, by type."""
        typed = isinstance(self._item_set, HeteroItemSet)
        sets = sets_by_type(self._item_set)
        rows: dict[TypeName, list[Any]] = {key: [] for key in sets}
        for item in items:
            for key, row in item.items() if typed else [(None, item)]:
                rows[key].append(row)
        rows = {key: found for key, found in rows.items() if found}
        columns = {
            key: tuple(map(list, zip(*found))) if len(item_columns(sets[key])) > 1 else found
            for key, found in rows.items()
        }
        return columns, {key: len(found) for key, found in rows.items()}


def _minibatcher_call(minibatcher: Callable[..., Any], names: Any) -> Callable[[Any, BatchContext], Any]:
    if _takes_names_by_keyword_only(minibatcher):
        return lambda batch, context: minibatcher(batch, names=names)
    return lambda batch, context: minibatcher(batch, names)


def _warn_of_transposed_links(items: ItemSet, key: TypeName) -> None:
    """Links in PyG's layout, (2, E), would pass as two hyperlinks."""
    for name, column in zip(items.names or (), item_columns(items)):
        if (
            name not in ("seeds", "node_pairs")
            or not (torch.is_tensor(column) or type(column) is list)
            or len(column) != 2
        ):
            continue
        shape: Any = getattr(column[0], "shape", (len(column[0]),) if isinstance(column[0], (list, tuple)) else ())
        if len(shape) != 1 or shape[0] <= 2:
            continue
        types = key.split(CANONICAL_ETYPE_DELIMITER) if isinstance(key, str) else []
        if len(types) == shape[0] and (len(types) > 3 or types[1] in types[::2]):  # the type is no edge type
            continue
        gb_warning(
            f"The column {name!r}{of_type(key)} has shape (2, {shape[0]}), so it holds 2 items of {shape[0]} nodes "
            f"each. If it is an edge_index of {shape[0]} links, pass its transpose, edge_index.T."
        )


def _collated(columns: Any) -> Any:
    return tuple(map(collate, columns)) if isinstance(columns, tuple) else collate(columns)


def _none_of_each_type(items: HeteroItemSet) -> Taken:
    firsts = [first for first, end in itertools.pairwise(type_offsets(items)) if first < end]
    ones, _ = take_by_type(items, torch.tensor(firsts, dtype=torch.int64, device="cpu"))
    return {key: _emptied(one) for key, one in ones.items()}, dict.fromkeys(ones, 0)


def _emptied(columns: Any) -> Any:
    """A batch of no items, with the dtypes and trailing shapes of ``columns``."""
    if isinstance(columns, tuple):
        return tuple(map(_emptied, columns))
    column = collate(columns)
    return column[:0] if isinstance(column, torch.Tensor) else []


def _takes_names_by_keyword_only(minibatcher: Callable[..., Any]) -> bool:
    try:
        inspect.signature(minibatcher).bind(None, None)
    except TypeError:
        return True
    except ValueError:  # no signature to be had
        pass
    return False
