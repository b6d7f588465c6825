"""A feature behind a cache, on whichever device the cache lives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_int, describe, gb_warning
from gbpipes.core.types import as_id_vector
from gbpipes.features.base import Feature, is_built_in, requires_grad
from gbpipes.features.memory import ROW_ID, BasicFeatureStore, TorchBasedFeature
from gbpipes.kernels import gather_backend

MOST_KEYS = 2**63 - 1
_FEW_ROWS = 1 << 20
_PRELOAD_PARTS = 16


class RowCache:
    """What the caches on the CPU and on a GPU share: the shape of their rows, their counts and their checks."""

    def __init__(self, cache_shape: Sequence[int], dtype: torch.dtype) -> None:
        if not isinstance(cache_shape, Sequence) or not cache_shape:
            raise BadTypeError(f"cache_shape must be a tuple like (rows, width), but is {describe(cache_shape)}.")
        self._shape = tuple(check_int("An entry of cache_shape", size, 0) for size in cache_shape)
        if not isinstance(dtype, torch.dtype):
            raise BadTypeError(f"dtype must be a torch dtype, but is {describe(dtype)}.")
        self._dtype = dtype
        self.total_queries = self.total_miss = 0

    @property
    def miss_rate(self) -> float:
        """The share of the keys asked for so far that were not there, or 0 before the first."""
        return self.total_miss / max(self.total_queries, 1)

    @property
    def max_size_in_bytes(self) -> int:
        """The bytes that the rows take when the cache is full, without its bookkeeping."""
        return math.prod(self._shape) * self._dtype.itemsize

    def _check_rows(self, values: Any, count: int) -> None:
        shape = (count, *self._shape[1:])
        if not isinstance(values, torch.Tensor) or values.shape != shape or values.dtype != self._dtype:
            raise BadValueError(
                f"For {count} keys this cache needs a tensor of shape {shape} and dtype {self._dtype}, "
                f"but got {describe(values)}."
            )
        if values.requires_grad:
            raise BadValueError("These rows require a gradient, which a cache would cut off. Read them without one.")

    @staticmethod
    def _check_reader(reader_fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if not callable(reader_fn):
            raise BadTypeError(f"reader_fn must be a function from keys to rows, but is {describe(reader_fn)}.")


class CachedFeature(Feature):
    """Reads by ID go through ``cache``, under the keys ``offset + id``; everything else goes to the fallback.

    Change the values through this object's `update`, so that the cache drops its old rows.
    """

    _cache_type: ClassVar[Any]

    def __init__(self, fallback_feature: Feature, cache: Any, offset: int = 0) -> None:
        if not isinstance(cache, self._cache_type):
            raise BadTypeError(f"cache must be a {self._cache_type.__name__}, but is {describe(cache)}.")
        self._fallback_feature = checked_feature(fallback_feature)
        self._use(cache, check_int("offset", offset, 0))
        self._warn_if_trained()

    def _warn_if_trained(self) -> None:
        if requires_grad(self):
            gb_warning(
                f"{self._fallback_feature!r} requires gradients, and a cache keeps serving the rows from before an "
                "optimiser step. Use it without a cache, or cache table.detach() if it is not being trained."
            )

    def _use(self, cache: Any, offset: int) -> None:
        self._feature, self._offset = cache, offset
        # An ID beyond this would find the rows of the next feature in a shared cache.
        self._num_keys = count_or(self._fallback_feature, MOST_KEYS - offset)

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at ``ids``, on their device. The whole table is read past the cache."""
        if ids is None:
            return self._fallback_feature.read()
        rows: torch.Tensor = self._feature.query_and_replace(self._keys(ids), self._fallback_feature.read, self._offset)
        return rows

    def preload(self, ids: torch.Tensor) -> None:
        """Put the rows at ``ids`` in the cache, such as those from `hot_nodes`. If not all fit, the first do.

        This counts in no miss rate. The rows can leave again, by the cache's policy.
        """
        ids = self._keys(ids)[: self._feature._shape[0]]
        for part in reversed(ids.tensor_split(_PRELOAD_PARTS)):  # so that the first are the most recently used
            if len(part):
                self._feature.replace(part, self._fallback_feature.read(part), offset=self._offset)

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Update the fallback, and drop the cached copies. A table of another size gets a cache of its own."""
        cache, fallback = self._feature, self._fallback_feature
        if ids is not None:
            keys = self._keys(ids).clone()  # they may be a view of the table
            fallback.update(value, keys)
            cache._forget(keys, self._offset)
            return
        fallback.update(value)
        self._warn_if_trained()
        cache._forget_range(self._offset, self._offset + self._num_keys)
        row = sample_row(fallback)
        same_rows = (row.shape[1:], row.dtype) == (cache._shape[1:], cache._dtype)
        count = count_or(fallback, self._num_keys)
        if not same_rows or count != self._num_keys:
            self._use(cache._like(fitting_shape(cache.max_size_in_bytes, row, count), row.dtype), 0)

    def _keys(self, ids: torch.Tensor) -> torch.Tensor:
        ids = as_id_vector("ids", ids)
        gather_backend(ids).check_ids(ids, self._num_keys, ROW_ID)
        return ids

    def size(self) -> torch.Size:
        """The shape of one row."""
        return self._fallback_feature.size()

    def count(self) -> int:
        """The number of rows."""
        return self._fallback_feature.count()

    def metadata(self) -> dict[str, Any]:
        """The fallback's metadata."""
        return self._fallback_feature.metadata()

    @property
    def miss_rate(self) -> float:
        """The share of the IDs read so far that missed the cache, over all the features that share it."""
        return float(self._feature.miss_rate)

    @property
    def cache_size_in_bytes(self) -> int:
        """The bytes that the cache's rows take when it is full."""
        return int(self._feature.max_size_in_bytes)

    @property
    def _thread_safe(self) -> bool:
        return is_built_in(self) and is_built_in(self._feature) and self._fallback_feature._thread_safe

    @property
    def _requires_grad(self) -> bool:
        return requires_grad(self._fallback_feature)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._fallback_feature!r}, cache_size_in_bytes={self.cache_size_in_bytes})"


def bytes_to_number_of_items(cache_capacity_in_bytes: int, single_item: torch.Tensor) -> int:
    """How many tensors like ``single_item`` fill that many bytes, rounded up.

    >>> bytes_to_number_of_items(100, torch.zeros(1, 10))
    3
    """
    if not hasattr(single_item, "nbytes"):
        raise BadTypeError(f"single_item must be a tensor, but is {describe(single_item)}.")
    if not single_item.nbytes:
        raise BadValueError(f"Items to cache must take some memory, but one is {describe(single_item)}.")
    return -(-check_int("The cache's size in bytes", cache_capacity_in_bytes, 0) // single_item.nbytes)


def wrap_with_cached_feature(
    cached_feature_type: Any, fallback_features: Any, max_cache_size_in_bytes: int, *args: Any, **kwargs: Any
) -> Any:
    """Put a feature, or each of a dict of features, behind one new cache.

    Args:
        cached_feature_type: `CPUCachedFeature` or `GPUCachedFeature`.
        fallback_features: A feature, or a dict of features whose rows have one shape and dtype.
        max_cache_size_in_bytes: The room for rows, which is rounded up to a whole row.
        *args: Further arguments of the cache, such as its policy.
        **kwargs: Likewise.
    """
    if not hasattr(cached_feature_type, "_cache_type"):
        raise BadTypeError(
            f"cached_feature_type must be CPUCachedFeature or GPUCachedFeature, but is {describe(cached_feature_type)}."
        )
    several = isinstance(fallback_features, Mapping)
    features = fallback_features if several else {None: fallback_features}
    rows = {key: sample_row(checked_feature(feature)) for key, feature in features.items()}
    if len({(row.shape, row.dtype) for row in rows.values()}) != 1:
        found = {key: (tuple(row.shape[1:]), row.dtype) for key, row in rows.items()}
        raise BadValueError(
            f"A cache needs one or more features whose rows have one shape and dtype, but got {found}. "
            "Give each kind a cache of its own."
        )
    row = next(iter(rows.values()))
    shape = fitting_shape(max_cache_size_in_bytes, row, sum(count_or(f, MOST_KEYS) for f in features.values()))
    cache = cached_feature_type._cache_type(shape, row.dtype, *args, **kwargs)
    wrapped, offset = {}, 0
    for key, feature in features.items():
        wrapped[key] = cached_feature_type(feature, cache, offset)
        offset += feature.count() if len(features) > 1 else 0
    return wrapped if several else wrapped[None]


def checked_feature(feature: Any) -> Feature:
    """Return ``feature`` if it can be cached."""
    if not isinstance(feature, Feature):
        raise BadTypeError(
            f"Only a gb.Feature can be cached, but got {describe(feature)}. Wrap a tensor in TorchBasedFeature."
        )
    if getattr(feature, "_collective", False):
        raise BadValueError(
            f"Every rank must take part in each read of {describe(feature)}, so a cache, which would skip some, "
            "cannot go before it. Cache the features that it is made from."
        )
    return feature


def count_or(feature: Feature, default: int) -> int:
    """The number of rows, if the feature can say."""
    try:
        return feature.count()
    except NotImplementedError:  # GraphBolt's old dialect has no count()
        return default


def sample_row(feature: Feature) -> torch.Tensor:
    """A tensor with the shape and dtype of one row, also for a feature that has none."""
    rows = feature.read(torch.zeros(min(count_or(feature, 1), 1), dtype=torch.int64, device="cpu"))
    return torch.empty((1, *rows.shape[1:]), dtype=rows.dtype, device="meta")


def fitting_shape(num_bytes: int, row: torch.Tensor, count: int) -> tuple[int, ...]:
    """The shape of a cache of about ``num_bytes`` for rows like ``row``.

    It is capped for a table of ``count`` rows, since the index of unused room could take far more than the rows.
    """
    return (min(bytes_to_number_of_items(num_bytes, row), max(count, _FEW_ROWS)), *row.shape[1:])


def table_behind(store: Any, key: Any) -> torch.Tensor | None:
    """The tensor that a feature's rows come from, through any caches, if there is one."""
    feature = store._features.get(key) if isinstance(store, BasicFeatureStore) else None
    while isinstance(feature, CachedFeature):
        feature = feature._fallback_feature
    return feature._tensor if isinstance(feature, TorchBasedFeature) else None
