"""A feature whose rows are spread over the ranks of a job."""

from __future__ import annotations

import itertools
import os
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.collective.group import Call, Group
from gbpipes.collective.messages import by_rank, gather, swap
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.types import as_id_vector, as_tensor
from gbpipes.features.base import Feature
from gbpipes.features.memory import ROW_ID, TorchBasedFeature
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.cache import exchange_rows
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.members import Members
from gbpipes.storage.npy import map_npy


class _Copies(NamedTuple):
    """The rows that every rank keeps."""

    members: Members
    rows: torch.Tensor


class ShardedFeature(Feature):
    """A table of which each rank holds one range of rows, so that it can be larger than any one machine.

    Building one, `read` and `update` are collective: every rank makes the same calls in the same order, each with
    its own IDs, or with none. A pipe does that if its source has ``even_steps=True``. Rows travel between CPUs, in a
    gloo process group of this feature's own, so they never get in the way of a model's gradients.

    Args:
        share: This rank's rows. Rank 0 has the first rows of the table, rank 1 the next, and so on.
        metadata: What `metadata` returns.
        timeout: Seconds to wait for the other ranks, after which building or a call raises ``RuntimeError``.
        replicate: The IDs of rows that every rank keeps a copy of, and so reads without the network, such as those
            from `hot_nodes`. All ranks give the same. `update` reaches every copy.
        group: A process group whose ranks share the table. By default all ranks do.
    """

    _collective = True

    def __init__(
        self,
        share: Any,
        metadata: dict[str, Any] | None = None,
        *,
        timeout: float = 300.0,
        replicate: Any = None,
        group: Any = None,
    ) -> None:
        self._group = Group("ShardedFeature", timeout, group)
        self._copies: _Copies | None = None
        with self._group.building(), self._group.turn():
            self._share = _checked_share(share, metadata)
            table = self._share._tensor
            listed = as_id_vector("replicate", [] if replicate is None else replicate)
            kept = np.unique(listed.cpu().numpy()).astype(np.int64)
            told = len(table), f"{tuple(table.shape[1:])} {table.dtype}", (len(kept), zlib.crc32(kept.data))
            counts, kinds, lists = zip(*gather(self._group, Call.BUILDING, told))
        if len(set(kinds)) > 1:
            raise BadValueError(f"All shares need rows of one shape and dtype, but the ranks have {list(kinds)}.")
        if len(set(lists)) > 1:
            raise BadValueError(
                f"replicate must list the same rows on every rank, but their lists of {[own[0] for own in lists]} rows "
                "differ. hot_nodes gives all the same list if the pipe starts with a DistributedItemSampler."
            )
        self._bounds, self._dtype = np.array([0, *itertools.accumulate(counts)]), table.dtype
        if len(kept):
            cpu.check_ids(torch.from_numpy(kept), self.count(), "replicate's row")
            self._copies = _Copies(Members(kept, self.count()), self.read(torch.from_numpy(kept)).clone())
            buffers.release_idle()
        buffers.release_with(self)

    @classmethod
    def split(
        cls,
        table: Any,
        metadata: dict[str, Any] | None = None,
        *,
        timeout: float = 300.0,
        replicate: Any = None,
        group: Any = None,
    ) -> ShardedFeature:
        """Copy this rank's equal share out of a whole table, and keep no reference to the rest.

        ``table`` is a tensor, an array or the path of a ``.npy`` file, of which only the share is read. The other
        arguments are the class's.
        """
        ranks = Group("ShardedFeature", timeout, group)
        with ranks.building(), ranks.turn():
            whole = _checked_table(table)
            counts = gather(ranks, Call.BUILDING, len(whole))
        if len(set(counts)) > 1:
            raise BadValueError(
                f"split needs the same whole table on every rank, but theirs have {counts} rows. "
                "If each has only its own rows, pass them to ShardedFeature()."
            )
        rows = whole[len(whole) * ranks.rank // ranks.world_size : len(whole) * (ranks.rank + 1) // ranks.world_size]
        share = rows.clone() if isinstance(rows, torch.Tensor) else np.array(rows, order="C")
        given = {name: value for name, value in (("replicate", replicate), ("group", group)) if value is not None}
        return cls(share, metadata, timeout=timeout, **given)  # a subclass need not take the others

    @property
    def local_rows(self) -> range:
        """The IDs of the rows in this rank's share."""
        return range(*self._bounds[self._group.rank : self._group.rank + 2].tolist())

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at ``ids``, on their device. Without IDs, a copy of the whole table."""
        group, copies = self._group, self._copies
        with group.turn():
            wanted = self._checked(ids)
            holders = self._holders(wanted)
            if copies is not None:
                slots = copies.members.places(wanted)
                holders[slots >= 0] = group.world_size
            order, (*asked, copied) = by_rank(holders, group.world_size + 1)
            remote = order[: len(order) - copied]
            with group.call(Call.READING, asked) as served:
                rows = self._share.read(self._ask(wanted[remote], asked, served))
                arrived = group.exchange(rows, served, asked)
            result = buffers.empty((len(wanted), *self.size()), self._dtype)
            if copies is not None:
                exchange_rows(copies.rows, slots, result, into_table=False)
        exchange_rows(result, remote, arrived, into_table=True)
        return result.to(ids.device if isinstance(ids, torch.Tensor) else "cpu")

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Overwrite the rows at ``ids``, wherever they are held. The last row of the highest rank wins."""
        group = self._group
        with group.turn():
            wanted, rows = self._checked(ids), as_tensor("value", value)
            if rows.shape != (shape := (len(wanted), *self.size())) or rows.dtype != self._dtype:
                raise BadValueError(f"value must have shape {shape} and dtype {self._dtype}, but is {describe(rows)}.")
            order, asked = by_rank(self._holders(wanted), group.world_size)
            leaving = cpu.take_rows(rows.detach().cpu().contiguous(), torch.from_numpy(order))
            with group.call(Call.UPDATING, asked) as served:
                places = self._ask(wanted[order], asked, served)
                self._share.update(group.exchange(leaving, asked, served), places)
            if self._copies is not None:
                self._refresh(self._copies, np.unique(places.numpy()))

    def _refresh(self, copies: _Copies, changed: Array) -> None:
        """Send every rank the replicated rows among the ``changed`` ones of this rank's share, and take theirs."""
        slots = copies.members.places(changed + self.local_rows.start)
        message = torch.from_numpy(slots[slots >= 0]), self._share.read(torch.from_numpy(changed[slots >= 0]))
        for places, rows in swap(self._group, Call.UPDATING, [message] * self._group.world_size):
            exchange_rows(copies.rows, places.numpy(), rows, into_table=True)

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

    def _checked(self, ids: Any) -> Array:
        places = torch.arange(self.count(), device="cpu") if ids is None else as_id_vector("ids", ids).cpu()
        cpu.check_ids(places, self.count(), ROW_ID)
        return places.numpy()

    def _holders(self, ids: Array) -> Array:
        return self._bounds[1:].searchsorted(ids, "right")

    def _ask(self, ids: Array, asked: list[int], served: list[int]) -> torch.Tensor:
        """Send each rank its run of ``ids``, and return the rows of this rank's share that they name, rank by rank."""
        theirs = self._group.exchange(torch.from_numpy(ids.astype(np.int64)), asked, served)
        return torch.from_numpy(theirs.numpy() - self.local_rows.start)

    def __reduce__(self) -> Any:
        raise TypeError(self._group.one_process)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.count()} rows of shape {tuple(self.size())}, holding {self.local_rows})"


def _checked_share(share: Any, metadata: dict[str, Any] | None) -> TorchBasedFeature:
    feature = TorchBasedFeature(share, metadata)
    if feature._tensor.requires_grad or not feature._tensor.is_cpu:
        raise BadTypeError("A share must be on the CPU and need no gradient. Pass share.detach().cpu().")
    return feature


def _checked_table(table: Any) -> Any:
    if isinstance(table, (str, os.PathLike)):
        table = map_npy(table)
    if not isinstance(table, (torch.Tensor, np.ndarray)) or table.ndim == 0:
        raise BadTypeError(f"table must be a tensor, an array or a .npy file's path, but is {describe(table)}.")
    if isinstance(table, torch.Tensor) and table.layout != torch.strided:
        raise BadTypeError(f"table must be dense, but has the layout {table.layout}. Pass table.to_dense().")
    return table
