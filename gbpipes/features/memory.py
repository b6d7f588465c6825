"""Features held in tensors, and the store that is a dict of features."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_choice, check_device, describe
from gbpipes.core.types import as_id_vector, as_tensor, type_name
from gbpipes.features.base import Feature, FeatureKey, FeatureStore, is_built_in, unknown_feature
from gbpipes.kernels import cpu, gather_backend, streams
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.cache import exchange_rows
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.pinning import pin
from gbpipes.storage.mapping import is_mapped, keep_mapped, mapped_copy, torch_can_share, view_of_array, view_of_map

_Feature = TypeVar("_Feature", bound="TorchBasedFeature")
_Store = TypeVar("_Store", bound="BasicFeatureStore")

ROW_ID = "Feature row"


class TorchBasedFeature(Feature):
    """A feature held in a tensor or NumPy array, whose memory it shares if that is contiguous.

    Some rows or columns of a mapped file stay mapped.

    >>> feature = TorchBasedFeature(torch.arange(6).view(3, 2))
    >>> feature.read(torch.tensor([2, 0])).tolist(), feature.count(), feature.size()
    ([[4, 5], [0, 1]], 3, torch.Size([2]))
    """

    def __init__(self, torch_feature: Any, metadata: dict[str, Any] | None = None) -> None:
        self._hold(torch_feature)
        self._metadata = metadata

    def _hold(self, table: Any) -> None:
        mapped = _share_read_only(table)
        tensor = as_tensor("A feature", keep_mapped(table), sparse=True) if mapped is None else mapped
        if tensor.ndim == 0 or tensor.layout != torch.strided:
            raise BadValueError(
                f"A feature must be a dense table with a row for each ID, but is {describe(table)} "
                f"with layout {tensor.layout}."
            )
        self._tensor = _with_contiguous_rows(tensor)
        self._read_only = mapped is not None

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at ``ids``, on their device. Without IDs, the tensor itself (a copy, if read-only or strided)."""
        table = self._tensor
        if ids is None:
            return buffers.allocate(table.clone) if self._read_only else table.contiguous()
        ids = as_id_vector("ids", ids)
        if table.is_cpu and ids.is_cpu:
            return buffers.keep_for(self, cpu.take_rows(table, ids, ROW_ID))
        here = ids if ids.is_cuda and streams.is_readable(table, ids.device) else ids.to(table.device)
        return buffers.keep_for(self, gather_backend(here).take_rows(table, here, ROW_ID)).to(ids.device)

    def size(self) -> torch.Size:
        """The shape of one row."""
        return self._tensor.shape[1:]

    def count(self) -> int:
        """The number of rows."""
        return self._tensor.shape[0]

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Overwrite the rows at ``ids`` in place. Without IDs, hold ``value`` instead, whatever its shape.

        A repeated ID gets its last row, and ``value`` may be a view of the table.
        """
        if ids is None:
            self._hold(value)
            return
        table, value, ids = self._tensor, as_tensor("value", value), as_id_vector("ids", ids)
        if self._read_only:
            raise BadValueError("This feature's array is read-only. Make the feature from a writable copy.")
        if value.shape != (ids.shape[0], *table.shape[1:]):
            raise BadValueError(
                f"To update {len(ids)} rows of shape {tuple(table.shape[1:])}, value must have shape "
                f"{(len(ids), *table.shape[1:])}, but has {tuple(value.shape)}."
            )
        if value.dtype != table.dtype:
            raise BadTypeError(f"value has dtype {value.dtype}, but the feature has {table.dtype}. Convert with .to().")
        ids = ids.cpu()
        cpu.check_ids(ids, table.shape[0], ROW_ID)
        places = ids.numpy().astype(np.int64)  # a copy, since the IDs too may be a view of the table
        with streams.writing(table):
            _write_rows(table, places, value.clone() if _may_overlap(table, value) else value)

    def metadata(self) -> dict[str, Any]:
        """The metadata given at construction."""
        return {} if self._metadata is None else self._metadata

    def to(self: _Feature, device: torch.device | str) -> _Feature:
        """A copy of this feature on ``device``, or in pinned memory for ``"pinned"``."""
        table = self._tensor
        return copy.copy(self)._moved(pin(table) if device == "pinned" else table.to(check_device(device)))

    def pin_memory_(self: _Feature) -> _Feature:
        """Pin the table's memory, from which a GPU then reads rows directly. A read-only table is copied first."""
        return self._moved(pin(self._tensor, in_place=not self._read_only))

    def is_pinned(self) -> bool:
        """Whether the table is in pinned memory."""
        return self._tensor.is_pinned()

    def _moved(self: _Feature, table: torch.Tensor) -> _Feature:
        if table is not self._tensor:
            self._tensor, self._read_only = table, False
        return self

    @property
    def _thread_safe(self) -> bool:
        return is_built_in(self)

    @property
    def _requires_grad(self) -> bool:
        return self._tensor.requires_grad

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self._tensor)}, metadata={self.metadata()})"


def _may_overlap(table: torch.Tensor, value: torch.Tensor) -> bool:
    """Views made through NumPy have storages of their own, and two maps of one file have different addresses."""
    ours, theirs = table.untyped_storage(), value.untyped_storage()
    if -theirs.nbytes() < theirs.data_ptr() - ours.data_ptr() < ours.nbytes():
        return True
    return not theirs.resizable() and is_mapped(table)  # resizable memory is torch's own, and no map


def _write_rows(table: torch.Tensor, ids: Array, rows: torch.Tensor) -> None:
    """``table[ids] = rows``, where the last of a repeated ID wins. Torch leaves that to a race between its threads."""
    if _is_plain_bytes(table) and _is_plain_bytes(rows) and not table.is_inference():
        exchange_rows(table, ids, rows, into_table=True)
        torch.autograd.graph.increment_version(table)
        return
    _, from_end = np.unique(ids[::-1], return_index=True)
    if len(from_end) < len(ids):
        last = len(ids) - 1 - from_end
        ids, rows = ids[last], rows[torch.from_numpy(last).to(rows.device)]
    table[torch.from_numpy(ids).to(table.device)] = rows.to(table.device)


def _is_plain_bytes(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous() and not special


def _with_contiguous_rows(table: torch.Tensor) -> torch.Tensor:
    """``table`` if it is contiguous, and else a copy, which maps the same file if that is as quick to read."""
    if table.is_contiguous():
        return table
    mapped = mapped_copy(table) if table[0].is_contiguous() else None
    return table.contiguous() if mapped is None else mapped


def _share_read_only(table: Any) -> torch.Tensor | None:
    """A tensor over a read-only array, which may be a mapped file too large to copy. Nothing may write to it."""
    if not isinstance(table, np.ndarray) or table.flags.writeable or not table.flags.c_contiguous:
        return None
    if not torch_can_share(table.dtype):
        return None
    mapped = view_of_map(table)
    return view_of_array(table) if mapped is None else mapped


class BasicFeatureStore(FeatureStore):
    """A store made from ``{(domain, type_name, feature_name): feature}``. Tensors and arrays count as features.

    >>> store = BasicFeatureStore({("node", None, "age"): torch.tensor([31, 47, 25])})
    >>> store.read("node", None, "age", torch.tensor([2, 2, 0]))
    tensor([25, 25, 31])
    """

    def __init__(self, features: Mapping[Any, Any]) -> None:
        if not isinstance(features, Mapping):
            raise BadTypeError(f"features must be a dict by (domain, type, name), but is {describe(features)}.")
        self._features: dict[Any, Feature] = {_as_key(key): _as_feature(value) for key, value in features.items()}

    def __getitem__(self, feature_key: tuple[str, str | None, str]) -> Feature:
        try:
            feature = self._features.get(feature_key)
        except TypeError:
            raise BadTypeError(f"A feature's key must be (domain, type, name), but is {feature_key!r}.") from None
        if feature is None:
            feature = self._features.get(_respell(feature_key))
        if feature is None:
            raise unknown_feature(feature_key, self.keys())
        return feature

    def __setitem__(self, feature_key: tuple[str, str | None, str], feature: Any) -> None:
        self._features[_as_key(feature_key)] = _as_feature(feature)

    def __contains__(self, feature_key: tuple[str, str | None, str]) -> bool:
        return _respell(feature_key) in self._features

    def __iter__(self) -> Iterator[Any]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def keys(self) -> list[Any]:
        """The ``(domain, type_name, feature_name)`` of every feature."""
        return list(self._features)

    def to(self: _Store, device: torch.device | str) -> _Store:
        """A copy of this store with its features on ``device``, or in pinned memory for ``"pinned"``."""
        if device != "pinned":
            check_device(device)
        moved = copy.copy(self)
        moved._features = {key: method(device) for key, method in self._methods("to").items()}
        return moved

    def pin_memory_(self: _Store) -> _Store:
        """Pin every feature's memory."""
        for method in self._methods("pin_memory_").values():
            method()
        return self

    def is_pinned(self) -> bool:
        """Whether every feature is in pinned memory."""
        return all(hasattr(feature, "is_pinned") and feature.is_pinned() for feature in self._features.values())

    def _methods(self, name: str) -> dict[Any, Any]:
        for key, feature in self._features.items():
            if not hasattr(feature, name):
                raise BadTypeError(f"Feature {tuple(key)} is {describe(feature)}, which has no {name}() to move it by.")
        return {key: getattr(feature, name) for key, feature in self._features.items()}

    def _thread_safe(self, feature_key: tuple[str, str | None, str]) -> bool:
        # A missing feature is the same error on every thread.
        return is_built_in(self) and (feature_key not in self or getattr(self[feature_key], "_thread_safe", False))

    def __repr__(self) -> str:
        lines = "".join(f"\n    {tuple(key)}: {feature!r}," for key, feature in self._features.items())
        return f"{type(self).__name__}({{{lines}\n}})"


def _respell(key: Any) -> Any:
    """``key`` with an edge type's tuple joined into its string."""
    return (key[0], type_name(key[1]), key[2]) if isinstance(key, tuple) and len(key) == 3 else key


def _as_key(key: Any) -> FeatureKey:
    if not isinstance(key, tuple) or len(key) != 3:
        raise BadValueError(f"A feature's key must be (domain, type, name), like ('node', None, 'x'), but is {key!r}.")
    check_choice("A feature's domain", key[0], ("node", "edge", "graph"))
    return FeatureKey(*_respell(key))


def _as_feature(value: Any) -> Feature:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return TorchBasedFeature(value)
    if not hasattr(value, "read"):
        raise BadTypeError(f"A feature must be a gb.Feature, a tensor or an array, but is {describe(value)}.")
    feature: Feature = value
    return feature


def plain_table(store: Any, key: FeatureKey) -> torch.Tensor | None:
    """The tensor behind a feature, if reading it is no more than taking that tensor's rows."""
    feature = store._features.get(key) if isinstance(store, BasicFeatureStore) else None
    return feature._tensor if type(feature) is TorchBasedFeature else None
