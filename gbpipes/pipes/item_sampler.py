"""The usual source: batches of an item set."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gbpipes._errors import BadTypeError, BadValueError, check_flag, check_int, describe
from gbpipes._types import TypeName
from gbpipes.batch.itemset import HeteroItemSet, ItemSet
from gbpipes.kernels.cpu.buffers import release_idle
from gbpipes.kernels.cpu.random import permutation
from gbpipes.kernels.keys import Ticket, current_ticket, derive_key, seed_or_fresh
from gbpipes.pipes.execution import Flow, Pass
from gbpipes.pipes.minibatcher import collate, minibatcher_default
from gbpipes.pipes.source import CALIBRATION_BATCHES, Source

Index = slice | torch.Tensor
Groups = dict[TypeName, Any]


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
        use_indexing: If ``False``, iterate the set instead of indexing it. A set without a length is
            always iterated.
        buffer_size: Shuffle only within runs of this many items, rounded up to whole batches. -1 means the
            whole set, or 10 batches of one without a length.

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
        if not hasattr(item_set, "_seekable"):
            raise BadTypeError(
                f"item_set must be an ItemSet, a HeteroItemSet or a GraphSet, but is {describe(item_set)}. "
                "Wrap IDs as ItemSet(ids, names='seeds')."
            )
        if minibatcher is not None and not callable(minibatcher):
            raise BadTypeError(
                f"minibatcher must be callable, but is {describe(minibatcher)}. Pass shuffle and drop_last by keyword."
            )
        self._item_set = item_set
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._minibatcher = minibatcher or minibatcher_default
        self._names_by_keyword = _takes_names_by_keyword_only(self._minibatcher)
        self._drop_last = check_flag("drop_last", drop_last)
        self._shuffle = check_flag("shuffle", shuffle)
        self._indexed = check_flag("use_indexing", use_indexing) and item_set._seekable
        if check_int("buffer_size", buffer_size, -1) == 0:
            raise BadValueError("buffer_size must be positive, or -1 for the whole set, but is 0.")
        self._window = None if buffer_size == -1 else -(-buffer_size // self._batch_size) * self._batch_size
        super().__init__(seed_or_fresh(seed))
        self._read_ahead: tuple[list[Any], Iterator[Any]] | None = None
        weakref.finalize(self, release_idle)

    def __len__(self) -> int:
        return self._batches_in(len(self._item_set))

    @property
    def _is_users(self) -> bool:
        return self._minibatcher is not minibatcher_default

    def _batches_in(self, count: int) -> int:
        return count // self._batch_size if self._drop_last else -(-count // self._batch_size)

    def _emit(self, run: Pass) -> Flow:
        if run.calibrating:
            samples = map(self._take, self._sample_indexes()) if self._indexed else self._look_ahead()
            return (self._finish(g, Ticket(self.seed, -1, i, calibrating=True)) for i, g in enumerate(samples))
        return self._epoch(self._take_epoch(run), run.cursor or 0)

    def _epoch(self, epoch: int, start: int) -> Flow:
        length = None
        batches: Iterator[tuple[Groups, dict[TypeName, int]]]
        if self._indexed:
            length = len(self)
            order = self._order(epoch, len(self._item_set))
            batches = (self._take(self._index(order, position)) for position in range(start, length))
        else:
            batches = itertools.islice(self._stream(epoch), start, None)
        for position, batch in enumerate(batches, start):
            yield self._finish(batch, Ticket(self.seed, epoch, position, length, cursor=position + 1))

    def _order(self, epoch: int, count: int) -> torch.Tensor | None:
        if not self._shuffle or not count:
            return None
        window = self._window or count
        runs = [self._shuffled(epoch, at, min(window, count - at)) + at for at in range(0, count, window)]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def _shuffled(self, epoch: int, first: int, count: int) -> torch.Tensor:
        return permutation(derive_key(self.seed, epoch, "shuffle", first), count)

    def _index(self, order: torch.Tensor | None, position: int) -> Index:
        first = position * self._batch_size
        run = slice(first, min(first + self._batch_size, len(self._item_set)))
        return run if order is None else order[run]

    def _take(self, index: Index) -> tuple[Groups, dict[TypeName, int]]:
        """The items at ``index`` and their number, by type."""
        if isinstance(index, slice):  # a slice would be a view, through which a stage could change the set
            index = torch.arange(index.start, index.stop, device="cpu")
        parts: Any
        sets: Any
        if isinstance(self._item_set, HeteroItemSet):
            parts, sets = self._item_set._split(index), self._item_set._itemsets
        else:
            parts, sets = {None: index}, {None: self._item_set}
        return {key: sets[key]._take(part) for key, part in parts.items()}, {
            key: p.shape[0] for key, p in parts.items()
        }

    def _finish(self, taken: tuple[Groups, dict[TypeName, int]], ticket: Ticket) -> tuple[Ticket, Any]:
        groups, ticket.items = taken
        ticket.batch_size = self._batch_size
        groups = {key: tuple(map(collate, v)) if isinstance(v, tuple) else collate(v) for key, v in groups.items()}
        batch = groups.get(None, groups)
        if self._minibatcher is minibatcher_default:
            plain = isinstance(self._item_set, (ItemSet, HeteroItemSet))  # a GraphSet makes its own batches
            return ticket, minibatcher_default(batch, self._item_set.names) if plain else batch
        token = current_ticket.set(ticket)
        try:
            names = getattr(self._item_set, "names", None)
            return ticket, self._minibatcher(batch, names=names) if self._names_by_keyword else self._minibatcher(
                batch, names
            )
        finally:
            current_ticket.reset(token)

    def _sample_indexes(self) -> Iterator[Index]:
        """Full batches like an epoch's, spread over all items and types, and a short one of each type."""
        count, size = len(self._item_set), self._batch_size
        bounds = self._item_set._offsets() if isinstance(self._item_set, HeteroItemSet) else [0, count]
        spans = [(first, end) for first, end in itertools.pairwise(bounds) if first < end]
        if self._shuffle and self._window is None and count:
            per_epoch = max(count // size, 1)
            for i in range(CALIBRATION_BATCHES):
                if i % per_epoch == 0:
                    order = self._order(-1 - i, count)
                yield self._index(order, i % per_epoch)
        else:
            for first, end in spans:
                number = max(CALIBRATION_BATCHES // len(spans), 8)
                for i in range(number):
                    start = min(first + max(end - first - size, 0) * i // (number - 1), max(count - size, 0))
                    yield slice(start, min(start + size, count))
        # Short batches show every type, and tell what grows with the items from what has a constant size.
        yield from (slice(first, min(first + max(size // 3, 1), end)) for first, end in spans)

    def _stream(self, epoch: int) -> Iterator[tuple[Groups, dict[TypeName, int]]]:
        """Batches of a set that is iterated."""
        items = self._items()
        sized = self._item_set._seekable
        window = self._window or (len(self._item_set) if sized else 10 * self._batch_size)
        window = window if self._shuffle else self._batch_size
        first = 0
        while run := list(itertools.islice(items, window)):
            if self._shuffle:
                run = [run[i] for i in self._shuffled(epoch, first, len(run)).tolist()]
            first += len(run)
            for position in range(self._batches_in(len(run))):
                yield self._grouped(run[position * self._batch_size : (position + 1) * self._batch_size])

    def _items(self) -> Iterator[Any]:
        held, self._read_ahead = self._read_ahead, None
        return iter(self._item_set) if held is None else itertools.chain(*held)

    def _look_ahead(self) -> Iterator[tuple[Groups, dict[TypeName, int]]]:
        """Calibrate on the next pass's first items and keep them for it, as an iterable may be read only once."""
        if self._read_ahead is None:
            rest = iter(self._item_set)
            self._read_ahead = list(itertools.islice(rest, CALIBRATION_BATCHES * self._batch_size)), rest
        held = self._read_ahead[0]
        return (self._grouped(held[at : at + self._batch_size]) for at in range(0, len(held), self._batch_size))

    def _grouped(self, items: list[Any]) -> tuple[Groups, dict[TypeName, int]]:
        """Single items as columns, by type."""
        typed = isinstance(self._item_set, HeteroItemSet)
        sets = self._item_set._itemsets if typed else {None: self._item_set}
        rows = {key: [item[key] for item in items if key in item] for key in sets} if typed else {None: items}
        rows = {key: found for key, found in rows.items() if found}
        columns = {
            key: tuple(map(list, zip(*found))) if len(sets[key]._columns) > 1 else found for key, found in rows.items()
        }
        return columns, {key: len(found) for key, found in rows.items()}


def _takes_names_by_keyword_only(minibatcher: Callable[..., Any]) -> bool:
    try:
        inspect.signature(minibatcher).bind(None, None)
    except TypeError:
        return True
    except ValueError:  # no signature to be had
        pass
    return False
