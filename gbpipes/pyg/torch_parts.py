"""What the subclasses of torch's loader share: steps of several mini-batches, and running under Lightning."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from gbpipes.core.keys import derive_key
from gbpipes.pipes.lightning import is_lightning, start_of_pass

_DEAL_OUT = "Pass sampler=DistributedSampler(dataset), or leave the trainer's use_distributed_sampler on."


class Step(list[Any]):
    """The mini-batches of one step."""


class Steps:
    """Groups a batch sampler's lists of indices.

    Attributes:
        loader_attributes: Those of the loader that made this. Lightning rebuilds a loader round its batch sampler,
            and passes only some of the original's arguments.
    """

    def __init__(self, batches: Iterable[Any], count: int, drop_last: bool) -> None:
        self._batches, self._count, self._drop_last = batches, count, drop_last
        self.loader_attributes: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Step]:
        batches = iter(self._batches)
        while step := Step(itertools.islice(batches, self._count)):
            if len(step) == self._count or not self._drop_last:
                yield step

    def __len__(self) -> int:
        steps, rest = divmod(len(self._batches), self._count)  # type: ignore[arg-type]
        return steps + bool(rest and not self._drop_last)


class _BatchSize(int):
    """A batch size that carries what else `SampledSteps` are rebuilt from."""

    count: int
    loader_attributes: dict[str, Any]


class SampledSteps(Steps):
    """`Steps` over a sampler. It has the arguments of torch's ``BatchSampler``, so Lightning can change the sampler."""

    def __init__(self, sampler: Iterable[int], batch_size: _BatchSize, drop_last: bool) -> None:
        super().__init__(BatchSampler(sampler, int(batch_size), drop_last), batch_size.count, drop_last)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last
        self.loader_attributes = batch_size.loader_attributes

    @classmethod
    def of(cls, sampler: Iterable[int], batch_size: int, count: int, drop_last: bool) -> SampledSteps:
        """Steps of ``count`` mini-batches."""
        size = _BatchSize(batch_size)
        size.count, size.loader_attributes = count, {}
        return cls(sampler, size, drop_last)


def init_with_steps(loader: Any, init: Callable[..., None], steps: Any, order: Any, /, **kwargs: Any) -> None:
    """Call ``init``, which is torch's constructor, once ``loader`` has set its own attributes."""
    own = {name: value for name, value in vars(loader).items() if not name.startswith("_")}
    steps.loader_attributes.update(own, dataset=kwargs["dataset"], collate_fn=kwargs["collate_fn"])
    init(**kwargs | {"batch_sampler": steps})
    if order is not None:  # torch keeps an unused sampler, on which ``loader.sampler.set_epoch`` would fail
        vars(loader)["sampler"] = order


def init_as_copy(loader: Any, init: Callable[..., None], kwargs: dict[str, Any]) -> bool:
    """If Lightning is rebuilding a loader round new `Steps`, make ``loader`` that copy and return ``True``."""
    steps = kwargs.get("batch_sampler")
    own = dict(getattr(steps, "loader_attributes", ()))
    if not (own and is_lightning()):
        return False
    kwargs = kwargs | {name: own.pop(name) for name in ("dataset", "collate_fn")}
    vars(loader).update(own)
    init_with_steps(loader, init, steps, getattr(steps, "sampler", None), **kwargs)
    return True


def open_pass(loader: Any, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """``iterate()``, which is torch's. In Lightning's training loop the order depends on only the seed and epoch."""
    order = getattr(loader.batch_sampler, "sampler", loader.sampler)
    start = start_of_pass(loader, lambda: _share(order), _DEAL_OUT)
    return iterate() if start is None else start.rest(_epoch(order, start.epoch, iterate), loader)


def _share(order: Any) -> Any:
    """What tells this rank's graphs from another's. A sampler of the user's own is trusted to deal them out."""
    if type(order) in (RandomSampler, SequentialSampler, WeightedRandomSampler):
        return len(order)
    indices = order.indices if isinstance(order, SubsetRandomSampler) else order
    if isinstance(indices, (Sequence, np.ndarray, torch.Tensor)):
        return hash(frozenset(np.asarray(indices).tolist()))
    return getattr(order, "rank", torch.distributed.get_rank())


def _epoch(order: Any, epoch: int, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    if hasattr(order, "set_epoch"):
        order.set_epoch(epoch)
    if not isinstance(order, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)):
        yield from iterate()
        return
    given = order.generator
    seed = (given or torch.default_generator).initial_seed()
    order.generator = torch.Generator().manual_seed(derive_key(seed, epoch, "shuffle"))
    try:
        batches = iterate()
        first = [*itertools.islice(batches, 1)]  # a sampler takes its generator with the first index
    finally:
        order.generator = given
    yield from itertools.chain(first, batches)
