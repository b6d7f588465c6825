"""A cache of feature rows in main memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import (
    BadValueError,
    check_choice,
    check_fits_memory,
    check_flag,
    check_int,
)
from gbpipes.core.types import as_id_vector
from gbpipes.features.cached import MOST_KEYS, CachedFeature, RowCache, wrap_with_cached_feature
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.cache import MOST_ROWS, POLICIES, Slots, exchange_rows
from gbpipes.kernels.cpu.jit import Array


class CPUFeatureCache(RowCache):
    """Holds up to ``cache_shape[0]`` rows by integer key. Any number of threads may use it at once.

    Args:
        cache_shape: The number of rows, then the shape of one.
        dtype: The rows' dtype.
        policy: Which row leaves when the cache is full: ``"sieve"`` (the default), ``"s3-fifo"``, ``"lru"``
            or ``"clock"``.
        num_parts: No effect. GraphBolt splits its cache among threads; this one is shared whole.
        pin_memory: Return rows in pinned memory, from which they reach a GPU sooner.

    Each method takes an ``offset`` that is added to its keys, so that several features can share the cache.
    """

    def __init__(
        self,
        cache_shape: Sequence[int],
        dtype: torch.dtype,
        policy: str | None = None,
        num_parts: int | None = None,
        pin_memory: bool = False,
    ) -> None:
        super().__init__(cache_shape, dtype)
        if self._shape[0] > MOST_ROWS:
            raise BadValueError(f"A cache holds at most {MOST_ROWS:,} rows, but {self._shape[0]:,} were asked for.")
        if num_parts is not None:
            check_int("num_parts", num_parts, 1)
        self._policy = check_choice("policy", "sieve" if policy is None else policy, POLICIES)
        self._pinned = check_flag("pin_memory", pin_memory)
        if self._pinned and not torch.cuda.is_available():
            raise BadValueError("pin_memory=True needs a CUDA GPU, and torch finds none. Leave it out.")
        check_fits_memory(self.max_size_in_bytes, f"A cache of {self._shape[0]:,} rows", "Ask for a smaller one.")
        size = self.max_size_in_bytes + dtype.itemsize
        memory = buffers.allocate(lambda: np.empty(size, np.uint8))  # unlike torch, NumPy asks for huge pages
        self._rows = torch.from_numpy(memory).view(dtype)[:-1].view(self._shape)
        self._slots = Slots(self._shape[0], self._policy)
        self._lock = threading.Lock()
        self._updates = 0

    def is_pinned(self) -> bool:
        """Whether rows are returned in pinned memory."""
        return self._pinned

    def query(self, keys: torch.Tensor, offset: int = 0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, None]:
        """Look ``keys`` up, and return ``(values, missing_index, missing_keys, None)`` on the CPU.

        ``values[missing_index]`` is uninitialised. The last result stands for GraphBolt's offsets of its parts.
        """
        keys = as_id_vector("keys", keys).cpu()
        values, missing = self._query(_shifted(keys, offset))
        index = torch.from_numpy(missing)
        return values, index, cpu.take_rows(keys, index), None

    def replace(self, keys: torch.Tensor, values: torch.Tensor, offsets: Any = None, offset: int = 0) -> None:
        """Store ``values`` under ``keys``. ``offsets``, the last result of `query`, has no effect."""
        shifted = _shifted(keys, offset)
        values = self._checked(values, len(shifted))
        with self._lock:
            self._updates += 1
            exchange_rows(self._rows, self._slots.assign(shifted), values, into_table=True)

    def query_and_replace(
        self, keys: torch.Tensor, reader_fn: Callable[[torch.Tensor], torch.Tensor], offset: int = 0
    ) -> torch.Tensor:
        """The rows of ``keys``, on their device. Missing ones come from ``reader_fn(missing_keys)``, and are kept."""
        self._check_reader(reader_fn)
        keys = as_id_vector("keys", keys)
        host_keys, updates = keys.cpu(), self._updates
        shifted = _shifted(host_keys, offset)
        values, missing = self._query(shifted)
        if len(missing):
            missing_keys = buffers.keep_for(self, cpu.take_rows(host_keys, torch.from_numpy(missing)))
            fetched = self._checked(reader_fn(missing_keys), len(missing))
            exchange_rows(values, missing, fetched, into_table=True)
            with self._lock:
                if self._updates == updates:  # or else these rows may be out of date already
                    exchange_rows(self._rows, self._slots.assign(shifted[missing]), fetched, into_table=True)
        return values.to(keys.device, non_blocking=self._pinned)

    def _query(self, keys: Array) -> tuple[torch.Tensor, Array]:
        shape = (len(keys), *self._shape[1:])
        if self._pinned:
            values = torch.empty(shape, dtype=self._dtype, device="cpu", pin_memory=True)
        else:
            values = buffers.keep_for(self, buffers.empty(shape, self._dtype))
        with self._lock:
            slots, writes = self._slots.look_up(keys), self._slots.writes
        # Threads copy their hits side by side. A row that was overwritten meanwhile then counts as a miss.
        exchange_rows(self._rows, slots, values, into_table=False)
        with self._lock:
            if self._slots.writes != writes:
                self._slots.drop_rewritten(slots, writes)
            missing = np.flatnonzero(slots < 0)
            self.total_queries += len(keys)
            self.total_miss += len(missing)
        return values, missing

    def _checked(self, values: Any, count: int) -> torch.Tensor:
        self._check_rows(values, count)
        return values.cpu().resolve_conj().resolve_neg().contiguous()

    def _forget(self, keys: torch.Tensor, offset: int) -> None:
        shifted = _shifted(keys, offset)
        with self._lock:
            self._updates += 1
            self._slots.forget(shifted)

    def _forget_range(self, first: int, end: int) -> None:
        with self._lock:
            self._updates += 1
            self._slots.forget_range(first, end)

    def _like(self, cache_shape: Sequence[int], dtype: torch.dtype) -> CPUFeatureCache:
        return type(self)(cache_shape, dtype, self._policy, None, self._pinned)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return type(self), (self._shape, self._dtype, self._policy, None, self._pinned)


def _shifted(keys: torch.Tensor, offset: int) -> Array:
    keys = as_id_vector("keys", keys).cpu()
    cpu.check_ids(keys, MOST_KEYS - check_int("offset", offset, 0), "Cache key")
    shifted: Array = np.add(keys.numpy(), offset, dtype=np.int64)
    return shifted


class CPUCachedFeature(CachedFeature):
    """A feature behind a `CPUFeatureCache`. `cpu_cached_feature` makes both."""

    _cache_type = CPUFeatureCache

    def is_pinned(self) -> bool:
        """Whether rows are returned in pinned memory."""
        return bool(self._feature.is_pinned())


def cpu_cached_feature(
    fallback_features: Any, max_cache_size_in_bytes: int, policy: str | None = None, pin_memory: bool = False
) -> Any:
    """Put a cache in main memory before a slow feature, or one shared cache before a dict of them.

    No value changes. ``policy`` and ``pin_memory`` are those of `CPUFeatureCache`.

    >>> import gbpipes as gb
    >>> feature = cpu_cached_feature(gb.TorchBasedFeature(torch.eye(100)), max_cache_size_in_bytes=4000)
    >>> for _ in range(4):
    ...     rows = feature.read(torch.tensor([3, 7]))
    >>> feature.miss_rate
    0.25
    """
    return wrap_with_cached_feature(
        CPUCachedFeature, fallback_features, max_cache_size_in_bytes, policy=policy, pin_memory=pin_memory
    )
