"""The source for training on several processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gbpipes.core.errors import BadTypeError, BadValueError, check_flag
from gbpipes.pipes.item_sampler import ItemSampler
from gbpipes.pipes.minibatcher import minibatcher_default


class DistributedItemSampler(ItemSampler):
    """An `ItemSampler` that yields only this rank's share of the items. No item is ever repeated.

    Give every rank the whole set. All ranks shuffle it alike, with rank 0's seed, so building one is a collective
    call. By default each rank takes one stretch of that order, as many items as it would get if whole batches were
    dealt out in turn, and some ranks may then take one step more than others.

    Args:
        item_set, batch_size, minibatcher, shuffle, seed, buffer_size: As for `ItemSampler`. The batch size is
            each rank's.
        drop_last: Leave out the short last batch.
        drop_uneven_inputs: Leave out the batches beyond the smallest rank's number.
        even_steps: Give all ranks the same number of steps and leave nothing out. The batches, and what is sampled
            for them, are then exactly those of one process, dealt out in turn. A rank that would miss the last
            step gets an empty batch, which `FixedSizePadder` turns into all padding.
        rank, world_size: Use these and no process group. They need a ``seed``.

    >>> from gbpipes import ItemSet
    >>> for rank in range(2):
    ...     pipe = DistributedItemSampler(ItemSet(9, "seeds"), 4, seed=0, even_steps=True, rank=rank, world_size=2)
    ...     print([batch.seeds.tolist() for batch in pipe])
    [[0, 1, 2, 3], [8]]
    [[4, 5, 6, 7], []]
    """

    def __init__(
        self,
        item_set: Any,
        batch_size: int,
        minibatcher: Callable[..., Any] | None = minibatcher_default,
        drop_last: bool = False,
        shuffle: bool = False,
        drop_uneven_inputs: bool = False,
        seed: int | None = None,
        *,
        buffer_size: int = -1,
        even_steps: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(seed, bool):
            raise BadTypeError(f"seed must be an integer, but is {seed}. Pass even_steps by keyword.")
        super().__init__(item_set, batch_size, minibatcher, drop_last, shuffle, seed, buffer_size)
        self._drop_uneven_inputs = check_flag("drop_uneven_inputs", drop_uneven_inputs)
        self._even_steps = check_flag("even_steps", even_steps)
        if self._even_steps and (self._drop_last or self._drop_uneven_inputs):
            raise BadValueError("even_steps leaves nothing out, so drop_last and drop_uneven_inputs must be False.")
        if not self._indexed:
            raise BadTypeError(
                "Items can be dealt out to ranks only if the set has a length and can be indexed. "
                "Turn its iterables into lists or tensors."
            )
        self._join_ranks(seed, len(item_set), rank, world_size)
        self._first, self._count = self._stretch()

    def __len__(self) -> int:
        if self._even_steps:
            return -(-len(self._item_set) // (self._batch_size * self.world_size))
        return self._batches_in(self._count)

    def _stretch(self) -> tuple[int, int]:
        """Where this rank's items begin, and how many it yields if a short batch is wanted."""
        rounds, rest = divmod(len(self._item_set), self._batch_size * self.world_size)

        def before(rank: int) -> int:
            return rank * rounds * self._batch_size + min(rest, rank * self._batch_size)

        count = before(self.rank + 1) - before(self.rank)
        if self._drop_uneven_inputs:
            fewest = self._batches_in(before(self.world_size) - before(self.world_size - 1))
            count = min(count, fewest * self._batch_size)
        return before(self.rank), count

    def _span(self, position: int) -> slice:
        if self._even_steps:
            return super()._span(position * self.world_size + self.rank)
        return self._batch_from(self._first + position * self._batch_size, self._first + self._count)

    def _describe(self) -> dict[str, Any]:
        dealing = {"drop_uneven_inputs": self._drop_uneven_inputs, "even_steps": self._even_steps}
        return {**super()._describe(), **dealing, "world_size": self.world_size}
