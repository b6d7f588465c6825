"""Running inside torch's ``DataLoader``, or torchdata's ``StatefulDataLoader``, whose workers have copies of the pipe.

Neither tells a pipe that its copies have begun an epoch, and both hide a pipe's ``state_dict`` behind a wrapper.
The one call that reaches a pipe is ``set_seed``, so `Epochs` learns the rest from that call's stack. All that
depends on those loaders' internals is in this module.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from gbpipes.core.errors import gb_warning
from gbpipes.core.keys import current_context, derive_key
from gbpipes.pipes import state as states
from gbpipes.pipes.chain import (
    all_pipes,
    epochs_of,
    sources_of,
)
from gbpipes.pipes.progress import INSIDE, bookmark_of

if TYPE_CHECKING:
    from gbpipes.pipes.base import Pipe


class Epochs(IterDataPipe):
    """A source's count of epochs. It is a datapipe so that torch finds it when it walks a pipe."""

    def __init__(self) -> None:
        self.upcoming = 0
        self.made_in_worker = get_worker_info() is not None
        self.counted_by_parent = self.made_in_worker

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def set_seed(self, seed: int) -> None:
        """Torch calls this before it starts workers, in each worker, and from ``_reset`` once they begin a pass."""
        walk = sys._getframe(1)
        caller = walk.f_back or walk
        pipe = _show_state(walk.f_locals.get("datapipe"))
        if caller.f_code.co_name == "_worker_loop":
            self.counted_by_parent = True
        elif caller.f_code.co_name == "_reset":
            # The workers of a StatefulDataLoader load a state, from which the next epoch's workers must go on.
            state = _state_in(getattr(caller.f_locals.get("loader"), "next_iter_state", None))
            if state is not None and pipe is not None:
                for part, saved in zip(states.described(all_pipes(pipe)).values(), state["saved"]):
                    if epochs_of(part) in (None, self):
                        part._restore(saved)
            self.upcoming += 1
            if pipe is not None:
                bookmark_of(pipe).progress = None  # the workers have taken up a loaded state


def enter_worker(pipe: Pipe) -> tuple[int, int] | None:
    """Get ready for a pass in a worker of torch's loader, if this is one, and return the `RunOptions.shard`."""
    worker = get_worker_info()
    # A pipe that a stage, or an item of a map-style dataset, iterates for its own ends is no part of the loader's pass.
    if worker is None or not isinstance(worker.dataset, IterableDataset) or current_context.get() is not None:
        return None
    sources = sources_of(pipe)
    for source, epochs in sources.items():
        if epochs.counted_by_parent:
            continue
        epochs.counted_by_parent = True
        if source.world_size == 1:  # the workers share nothing else that changes from pass to pass
            epochs.upcoming += derive_key(worker.seed - worker.id) >> 32
        else:
            gb_warning(
                "Inside another dataset, a distributed pipe repeats its first epoch unless the loader has "
                "persistent_workers=True. Give the loader the pipe itself, or use gbpipes' DataLoader."
            )
    if sources and all(epochs.made_in_worker for epochs in sources.values()):
        return None
    return worker.id, worker.num_workers


def datapipes_in(values: Iterable[Any]) -> Iterator[IterDataPipe]:
    """The datapipes among a pipe's attributes, or directly inside them."""
    for value in values:
        inside = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        for item in inside:
            if isinstance(item, IterDataPipe):
                yield item
            elif not isinstance(value, dict):
                break  # a list of data, which may be long


def is_sharder(datapipe: IterDataPipe) -> bool:
    """Whether torch's loader makes ``datapipe`` keep only its worker's share, as it does ``sharding_filter``."""
    return hasattr(type(datapipe), "apply_sharding")


def _show_state(wrapper: Any) -> Pipe | None:
    """Give torch's wrapper the state methods of the pipe inside, and return that pipe."""
    from gbpipes.pipes.base import as_pipe

    if type(wrapper).__name__ != "_IterDataPipeSerializationWrapper":
        return None
    pipe = wrapper._datapipe = as_pipe(wrapper._datapipe)
    # torchdata takes a finished pass up again, and then starts the next one by itself.
    wrapper.state_dict = functools.partial(states.save, pipe, stay_in_pass=True)
    wrapper.load_state_dict = functools.partial(_load_once, pipe)
    return pipe


def _load_once(pipe: Pipe, state: Mapping[str, Any]) -> None:
    """torchdata loads the state into the dataset, starts the pass, and loads it again into the iterator."""
    if bookmark_of(pipe).progress in (None, INSIDE) or states.save(pipe, stay_in_pass=True) != state:
        states.load(pipe, state)


def _state_in(nested: Any) -> Mapping[str, Any] | None:
    """The first state of ours in torchdata's."""
    if not isinstance(nested, Mapping):
        return None
    return (
        nested if nested.get("format") == states.FORMAT else next(filter(None, map(_state_in, nested.values())), None)
    )
