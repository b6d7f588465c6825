"""A cache of feature rows on a GPU."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gbpipes.core.errors import BadTypeError, TooLargeError, check_int, describe
from gbpipes.core.finished import as_requested
from gbpipes.core.positions import flag_in_place_of
from gbpipes.core.types import as_id_vector
from gbpipes.features.base import Feature, is_built_in
from gbpipes.features.cached import (
    MOST_KEYS,
    CachedFeature,
    RowCache,
    checked_feature,
    count_or,
    fitting_shape,
    sample_row,
    wrap_with_cached_feature,
)
from gbpipes.features.memory import ROW_ID, TorchBasedFeature
from gbpipes.kernels import gather_backend, gpu_kernels, has_gpu_kernels, streams
from gbpipes.kernels.bounds import Bounds, fault_word
from gbpipes.kernels.rules import bad_id

_WAYS = 16
_MOST_BYTES = 2**48  # below this, torch itself says that the GPU is too small
_KEY = "Cache key"
_EMPTY = -1
_NEVER = torch.iinfo(torch.int64).max


class GPUFeatureCache(RowCache):
    """Holds up to ``cache_shape[0]`` rows by integer key, on the current GPU. Threads and streams may share it.

    A key belongs to one set of at most 16 rows, from which the least recently used leaves. Consecutive keys
    spread evenly, so a table that is no larger than the cache never loses a row. Bookkeeping takes 16 bytes a row.

    Args:
        cache_shape: The number of rows, then the shape of one.
        dtype: The rows' dtype.

    Each method takes an ``offset`` that is added to its keys, so that several features can share the cache.
    """

    def __init__(self, cache_shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(cache_shape, dtype)
        if self.max_size_in_bytes + 16 * self._shape[0] >= _MOST_BYTES:
            raise TooLargeError(
                f"No GPU holds a cache of shape {self._shape} and dtype {dtype}. Ask for a smaller one."
            )
        self._device = streams.resolve(torch.device("cuda"))
        self._sets = max(-(-self._shape[0] // _WAYS), 1)
        with torch.inference_mode(False):
            # Way w of set s is row w * sets + s. Ways beyond the last row are never the least recently used.
            # A spare row and a spare set take the writes that are not wanted, so the host need not count the others.
            self._rows = torch.zeros((self._shape[0] + 1, *self._shape[1:]), dtype=dtype, device=self._device)
            self._keys = torch.full((self._sets + 1, _WAYS), _EMPTY, dtype=torch.int64, device=self._device)
            beyond = self._shape[0] <= torch.arange(_WAYS * self._sets, device=self._device).view(_WAYS, -1).T
            self._used = torch.zeros_like(self._keys)
            self._used[:-1].masked_fill_(beyond, _NEVER)
        self._clock = self._updates = 0
        self._lock = threading.Lock()
        self._last_use = streams.current(self._device).record_event()

    @flag_in_place_of("offset", "async_op")  # DGL 2.4
    def query(self, keys: torch.Tensor, offset: int = 0, async_op: bool = False) -> Any:
        """Look ``keys`` up, and return ``(values, missing_index, missing_keys)`` on the GPU.

        ``values[missing_index]`` is arbitrary. With ``async_op`` the result comes from the ``wait()`` of an object.
        """
        return as_requested(self._query(as_id_vector("keys", keys), offset, _most_keys(offset), _KEY), async_op)

    def replace(self, keys: torch.Tensor, values: torch.Tensor, offset: int = 0) -> None:
        """Store ``values`` under ``keys``. Of a repeated key the last value counts."""
        shifted = self._shifted(keys, offset)
        values = self._checked(values, len(shifted))
        with self._exclusive():
            self._updates += 1
            self._store(shifted, values)

    def query_and_replace(
        self, keys: torch.Tensor, reader_fn: Callable[[torch.Tensor], torch.Tensor], offset: int = 0
    ) -> torch.Tensor:
        """The rows of ``keys``, on their device. Missing ones come from ``reader_fn(missing_keys)``, and are kept."""
        self._check_reader(reader_fn)
        return self._read(as_id_vector("keys", keys), reader_fn, offset, _most_keys(offset), _KEY)

    def _query(
        self, keys: torch.Tensor, offset: int, count: int, what: str
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """`query`, for keys that must be in ``range(count)``. It waits for the GPU once."""
        keys = streams.uploaded(keys, self._device) if keys.is_cpu else keys.to(self._device)
        wide = keys.long()
        outside = (wide < 0) | (wide >= count)
        with self._exclusive():
            sets, ways, found = self._find(wide + offset)
            hits, bad = torch.stack([found, outside]).sum(1).tolist()
            if bad:
                raise bad_id(what, int(wide[outside][0]), count)
            values = self._rows[ways * self._sets + sets]
            self._used.view(-1).scatter_reduce_(0, sets * _WAYS + ways, found * self._clock, "amax")
            self.total_queries += len(keys)
            self.total_miss += len(keys) - hits
        missing = found.byte().argsort(stable=True)[: len(keys) - hits]
        return values, missing, keys[missing]

    def _read(
        self, keys: torch.Tensor, reader: Callable[[torch.Tensor], torch.Tensor], offset: int, count: int, what: str
    ) -> torch.Tensor:
        updates = self._updates
        values, missing, missing_keys = self._query(keys, offset, count, what)
        if len(missing):
            values[missing] = fetched = self._checked(reader(missing_keys), len(missing))
            with self._exclusive():
                if self._updates == updates:  # or else these rows may be out of date already
                    self._store(missing_keys.long() + offset, fetched)
        return values.to(keys.device)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """A context that serialises uses of the cache, between threads and between streams."""
        with self._lock:
            stream = streams.current(self._device)
            stream.wait_event(self._last_use)
            self._clock += 1
            try:
                yield
            finally:
                self._last_use = stream.record_event()

    def _find(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each key's set, its way there (0 if it has none), and whether it has one."""
        sets = keys % self._sets
        found, ways = (self._keys[sets] == keys[:, None]).max(1)
        return sets, ways * found, found

    def _store(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        keys, given = keys.sort(stable=True)
        self._drop(keys)
        repeated = torch.zeros_like(keys, dtype=torch.bool)
        repeated[:-1] = keys[:-1] == keys[1:]  # only the last of equal keys is stored
        sets, order = (keys % self._sets).masked_fill_(repeated, self._sets).sort(stable=True)
        turn = torch.arange(len(sets), device=self._device) - torch.searchsorted(sets, sets)  # among those of its set
        ways = self._used[sets].argsort(dim=1, stable=True).gather(1, turn.clamp(max=_WAYS - 1)[:, None]).view(-1)
        rows = ways * self._sets + sets
        unfit = (sets == self._sets) | (turn >= _WAYS) | (rows >= self._shape[0])
        places = sets.masked_fill(unfit, self._sets) * _WAYS + ways
        self._keys.view(-1)[places] = keys[order].masked_fill_(unfit, _EMPTY)
        self._used.view(-1).index_fill_(0, places, self._clock)
        self._rows[rows.masked_fill_(unfit, self._shape[0])] = values[given[order]]

    def _drop(self, keys: torch.Tensor) -> None:
        sets, ways, found = self._find(keys)
        places = sets.masked_fill(~found, self._sets) * _WAYS + ways
        self._keys.view(-1).index_fill_(0, places, _EMPTY)
        self._used.view(-1).index_fill_(0, places, 0)

    def _shifted(self, keys: torch.Tensor, offset: int) -> torch.Tensor:
        keys = as_id_vector("keys", keys).to(self._device)
        gather_backend(keys).check_ids(keys, _most_keys(offset), _KEY)
        return keys.long() + offset

    def _checked(self, values: Any, count: int) -> torch.Tensor:
        self._check_rows(values, count)
        return values.to(self._device)

    def _forget(self, keys: torch.Tensor, offset: int) -> None:
        shifted = self._shifted(keys, offset)
        with self._exclusive():
            self._updates += 1
            self._drop(shifted)

    def _forget_range(self, first: int, end: int) -> None:
        with self._exclusive():
            self._updates += 1
            gone = (self._keys >= first) & (self._keys < end)
            self._keys.masked_fill_(gone, _EMPTY)
            self._used.masked_fill_(gone, 0)

    def _like(self, cache_shape: Sequence[int], dtype: torch.dtype) -> GPUFeatureCache:
        with streams.using(self._device):
            return type(self)(cache_shape, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return type(self), (self._shape, self._dtype)


GPUCache = GPUFeatureCache


def _most_keys(offset: int) -> int:
    return MOST_KEYS - check_int("offset", offset, 0)


class GPUCachedFeature(CachedFeature):
    """A feature behind a `GPUFeatureCache`. Rows that miss are read from the fallback, with IDs on the GPU.

    Args:
        fallback_feature: The feature, best in pinned memory.
        cache: The cache, or the number of rows for a new one. That number may also be given as ``cache_size``.
        offset: Added to IDs to make their keys in a shared cache.
        max_cache_size_in_bytes: In place of ``cache``, the room for the rows of a new one.
    """

    _cache_type = GPUFeatureCache

    def __init__(
        self,
        fallback_feature: Feature,
        cache: GPUFeatureCache | int | None = None,
        offset: int = 0,
        *,
        cache_size: int | None = None,
        max_cache_size_in_bytes: int | None = None,
    ) -> None:
        if sum(value is not None for value in (cache, cache_size, max_cache_size_in_bytes)) != 1:
            raise BadTypeError("GPUCachedFeature needs exactly one of cache, cache_size and max_cache_size_in_bytes.")
        if cache is not None and not isinstance(cache, (GPUFeatureCache, numbers.Integral)):
            raise BadTypeError(f"cache must be a GPUFeatureCache or a number of rows, but is {describe(cache)}.")
        if not isinstance(cache, GPUFeatureCache):
            row = sample_row(checked_feature(fallback_feature))
            if max_cache_size_in_bytes is None:
                shape = (
                    check_int("The cache's number of rows", cache_size if cache is None else cache, 0),
                    *row.shape[1:],
                )
            else:
                shape = fitting_shape(max_cache_size_in_bytes, row, count_or(fallback_feature, MOST_KEYS))
            cache = GPUFeatureCache(shape, row.dtype)
        super().__init__(fallback_feature, cache, offset)

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at ``ids``, on their device. The whole table is read past the cache."""
        cache: GPUFeatureCache = self._feature
        if ids is None or not is_built_in(cache):
            return super().read(ids)
        count = min(self._num_keys, _most_keys(self._offset))
        return cache._read(as_id_vector("ids", ids), self._read_missing, self._offset, count, ROW_ID)

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Update the fallback, and drop the cached copies. A table of another size gets a cache of its own."""
        self._feature._last_use.synchronize()  # the rows that last missed may still be on their way
        super().update(value, ids)

    def _read_missing(self, ids: torch.Tensor) -> torch.Tensor:
        """The fallback's rows. A plain table's are gathered without waiting to check the IDs a second time."""
        fallback = self._fallback_feature
        if type(fallback) is not TorchBasedFeature or fallback.count() < self._num_keys or not has_gpu_kernels():
            return fallback.read(ids)
        if not (streams.is_readable(fallback._tensor, ids.device) and gpu_kernels().gather.is_plain(fallback._tensor)):
            return fallback.read(ids)
        with Bounds(0, 0, fault_word(ids.device)).in_force():
            return fallback.read(ids)


def gpu_cached_feature(fallback_features: Any, max_cache_size_in_bytes: int) -> Any:
    """Keep the hot rows of a feature on the GPU, or those of a dict of features in one shared cache.

    No value changes. The room is rounded up to a whole row.
    """
    return wrap_with_cached_feature(GPUCachedFeature, fallback_features, max_cache_size_in_bytes)
