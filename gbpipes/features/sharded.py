"""A feature whose rows are spread over the ranks of a job."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.keys import current_context
from gbpipes.core.types import as_id_vector, as_tensor
from gbpipes.features.base import Feature
from gbpipes.features.memory import ROW_ID, TorchBasedFeature
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu import buffers
from gbpipes.storage.npy import map_npy

_T = TypeVar("_T")
_REFUSED, _READ, _UPDATE = range(3)


class _Route(NamedTuple):
    """Which rows one call sends between this rank and the others."""

    order: torch.Tensor
    """The permutation that sorts this rank's IDs by the rank that holds them."""
    asked: list[int]
    """How many of them each rank holds."""
    served: list[int]
    """How many of this rank's rows each rank wants."""
    rows: torch.Tensor
    """The indices of those rows in this rank's share, rank by rank."""


class _Group:
    """A gloo process group of all ranks, which is destroyed by `close` or when this object is collected."""

    def __init__(self, timeout: float) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0.001 <= timeout <= 1e9:
            raise BadValueError(f"timeout must be a number of seconds from 0.001 to 1e9, but is {describe(timeout)}.")
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "ShardedFeature needs a process group. Call torch.distributed.init_process_group() first."
            )
        self.rank, self.world_size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        with self._waiting():
            self.handle = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))
        self._destroy = weakref.finalize(self, _destroy, self.handle, os.getpid())
        self._destroy.atexit = False

    def close(self) -> None:
        self.handle = None
        self._destroy()

    def together(self, prepare: Callable[[], tuple[_T, Any]]) -> tuple[_T, list[Any]]:
        """This rank's first result of ``prepare``, and every rank's second. If it fails on one, it fails on all."""
        try:
            own, told = prepare()
        except Exception:
            self._gather(None)
            raise
        heard = self._gather(told)
        if None in heard:
            raise _refused_by(heard.index(None))
        return own, heard

    def _gather(self, value: Any) -> list[Any]:
        heard: list[Any] = [None] * self.world_size
        with self._waiting():
            dist.all_gather_object(heard, value, self.handle)
        return heard

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} could not build a ShardedFeature: another rank has died, or has not made this call "
                f"within {self.timeout:g} s. If a rank may come later than that, raise the timeout."
            ) from error


def _destroy(handle: Any, creator: int) -> None:
    with contextlib.suppress(ValueError, AssertionError):  # it has gone with the default group
        if os.getpid() == creator:
            dist.destroy_process_group(handle)


class ShardedFeature(Feature):
    """A table of which each rank holds one range of rows, so that it can be larger than any one machine.

    Building one, `read` and `update` are collective: every rank makes the same calls in the same order, each with
    its own IDs, or with none. A pipe does that if its source has ``even_steps=True``. Rows travel between CPUs, in a
    gloo process group of this feature's own, so they never get in the way of a model's gradients.

    Args:
        share: This rank's rows. Rank 0 has the first rows of the table, rank 1 the next, and so on.
        metadata: What `metadata` returns.
        timeout: Seconds to wait for the other ranks, after which building or a call raises ``RuntimeError``.
    """

    _collective = True

    def __init__(self, share: Any, metadata: dict[str, Any] | None = None, *, timeout: float = 300.0) -> None:
        self._group = _Group(timeout)
        self._rank = self._group.rank
        self._share, shares = self._group.together(lambda: _checked_share(share, metadata))
        counts, kinds = zip(*shares)
        if len(set(kinds)) > 1:
            raise BadValueError(f"All shares need rows of one shape and dtype, but the ranks have {list(kinds)}.")
        self._bounds = np.array([0, *itertools.accumulate(counts)])
        self._dtype = self._share._tensor.dtype
        self._process, self._busy = os.getpid(), threading.Lock()
        self._broken = False
        buffers.release_with(self)

    @classmethod
    def split(cls, table: Any, metadata: dict[str, Any] | None = None, *, timeout: float = 300.0) -> ShardedFeature:
        """Copy this rank's equal share out of a whole table, and keep no reference to the rest.

        ``table`` is a tensor, an array or the path of a ``.npy`` file, of which only the share is read.
        """
        group = _Group(timeout)
        rank, world_size = group.rank, group.world_size
        whole, counts = group.together(lambda: _checked_table(table))
        if len(set(counts)) > 1:
            raise BadValueError(
                f"split needs the same whole table on every rank, but theirs have {counts} rows. "
                "If each has only its own rows, pass them to ShardedFeature()."
            )
        rows = whole[len(whole) * rank // world_size : len(whole) * (rank + 1) // world_size]
        share = rows.clone() if isinstance(rows, torch.Tensor) else np.array(rows, order="C")
        return cls(share, metadata, timeout=timeout)

    @property
    def local_rows(self) -> range:
        """The IDs of the rows that this rank holds."""
        return range(int(self._bounds[self._rank]), int(self._bounds[self._rank + 1]))

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at ``ids``, on their device. Without IDs, a copy of the whole table."""
        route = self._route(_READ, lambda: self._checked(torch.arange(self.count()) if ids is None else ids))
        arrived = self._exchange(self._share.read(route.rows), route.served, route.asked)
        places = torch.empty_like(route.order)
        places.numpy()[route.order.numpy()] = np.arange(len(places))
        return cpu.take_rows(arrived, places).to(ids.device if isinstance(ids, torch.Tensor) else "cpu")

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Overwrite the rows at ``ids``, wherever they are held. The last row of the highest rank wins."""

        def checked() -> torch.Tensor:
            places = self._checked(torch.arange(self.count()) if ids is None else ids)
            rows, shape = as_tensor("value", value), (len(places), *self.size())
            if rows.shape != shape or rows.dtype != self._dtype:
                raise BadValueError(f"value must have shape {shape} and dtype {self._dtype}, but is {describe(rows)}.")
            return places

        route = self._route(_UPDATE, checked)
        leaving = cpu.take_rows(as_tensor("value", value).detach().cpu().contiguous(), route.order)
        arrived = self._exchange(leaving, route.asked, route.served)
        for rows, places in zip(arrived.split(route.served), route.rows.split(route.served)):
            self._share.update(rows, places)

    def size(self) -> torch.Size:
        """The shape of one row."""
        return self._share.size()

    def count(self) -> int:
        """The number of rows on all ranks together."""
        return int(self._bounds[-1])

    def metadata(self) -> dict[str, Any]:
        """The metadata given at construction."""
        return self._share.metadata()

    def close(self) -> None:
        """Free this rank's connections and threads, as collecting the feature does. No rank can use it afterwards."""
        self._group.close()

    def _checked(self, ids: Any) -> torch.Tensor:
        places = as_id_vector("ids", ids).cpu()
        cpu.check_ids(places, self.count(), ROW_ID)
        return places

    def _route(self, call: int, checked_ids: Callable[[], torch.Tensor]) -> _Route:
        """Tell each rank which of its rows this one means. A rank with bad arguments makes the call fail on all."""
        try:
            ids = checked_ids().numpy()
        except (ValueError, TypeError):
            self._agree(_REFUSED, [0] * (len(self._bounds) - 1))
            raise
        owners = np.searchsorted(self._bounds[1:], ids, side="right")
        asked = np.bincount(owners, minlength=len(self._bounds) - 1).tolist()
        served = self._agree(call, asked)
        order = np.argsort(owners.astype(np.min_scalar_type(len(asked))), kind="stable")  # a radix sort
        rows = self._exchange(torch.from_numpy(ids[order].astype(np.int64)), asked, served)
        return _Route(torch.from_numpy(order), asked, served, rows - self.local_rows.start)

    def _agree(self, call: int, asked: list[int]) -> list[int]:
        """Swap counts, and check that all ranks are making the same call, for the same step of a pipe."""
        context = current_context.get()
        step = [call, -1, -1] if context is None else [call, context.epoch, context.position]
        ones = [1] * len(asked)
        heard = self._exchange(torch.tensor([[count, *step] for count in asked], device="cpu"), ones, ones).tolist()
        for rank, (_, *theirs) in enumerate(heard):
            if theirs == step or call == _REFUSED:
                continue
            if theirs[0] == _REFUSED:
                raise _refused_by(rank)
            raise RuntimeError(
                f"The ranks are out of step: rank {self._rank} is {_doing(*step)}, but rank {rank} is "
                f"{_doing(*theirs)}. All must leave a loop at the same batch, and need even_steps=True."
            )
        return [row[0] for row in heard]

    def _exchange(self, rows: torch.Tensor, sent: list[int], expected: list[int]) -> torch.Tensor:
        """Send ``sent[r]`` rows to each rank r, and return the ``expected[r]`` from each."""
        if os.getpid() != self._process:
            raise RuntimeError(_ONE_PROCESS)
        if self._group.handle is None:
            raise RuntimeError("This ShardedFeature has been closed. Build another.")
        if self._broken:
            raise RuntimeError("This ShardedFeature has lost touch with the other ranks. Restart the job.")
        arrived = buffers.empty((sum(expected), *rows.shape[1:]), rows.dtype)
        width = math.prod(rows.shape[1:]) * rows.element_size()
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("Two threads are using one ShardedFeature, whose calls need one order on all ranks.")
        try:
            self._broken = True  # until it is known that every rank has got this far
            sizes = [count * width for count in expected], [count * width for count in sent]
            dist.all_to_all_single(_as_bytes(arrived), _as_bytes(rows), *sizes, group=self._group.handle)
            self._broken = False
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self._rank} could not exchange rows: another rank has died, or has not made this call within "
                f"{self._group.timeout:g} s. All must take equally many steps (even_steps=True). If a rank may be away "
                "for longer, raise ShardedFeature's timeout."
            ) from error
        finally:
            self._busy.release()
        return arrived

    def __reduce__(self) -> Any:
        raise TypeError(_ONE_PROCESS)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.count()} rows of shape {tuple(self.size())}, holding {self.local_rows})"


_ONE_PROCESS = "A ShardedFeature works only in the process that made it. Use gbpipes' DataLoader, which has threads."


def _checked_share(share: Any, metadata: dict[str, Any] | None) -> tuple[TorchBasedFeature, tuple[int, str]]:
    feature = TorchBasedFeature(share, metadata)
    table = feature._tensor
    if table.requires_grad or not table.is_cpu:
        raise BadTypeError("A share must be on the CPU and need no gradient. Pass share.detach().cpu().")
    return feature, (len(table), f"{tuple(table.shape[1:])} {table.dtype}")


def _checked_table(table: Any) -> tuple[Any, int]:
    if isinstance(table, (str, os.PathLike)):
        table = map_npy(table)
    if not isinstance(table, (torch.Tensor, np.ndarray)) or table.ndim == 0:
        raise BadTypeError(f"table must be a tensor, an array or a .npy file's path, but is {describe(table)}.")
    if isinstance(table, torch.Tensor) and table.layout != torch.strided:
        raise BadTypeError(f"table must be dense, but has the layout {table.layout}. Pass table.to_dense().")
    return table, len(table)


def _refused_by(rank: int) -> RuntimeError:
    return RuntimeError(f"Rank {rank} gave this ShardedFeature bad arguments. Its own error says which.")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Gloo knows only some dtypes."""
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8, device="cpu")


def _doing(call: int, epoch: int, position: int) -> str:
    where = "outside a pipe" if position < 0 else f"for batch {position} of epoch {epoch}"
    return f"{'reading' if call == _READ else 'updating'} {where}"
