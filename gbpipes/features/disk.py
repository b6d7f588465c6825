"""Features that stay in their files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, as_path, check_device, check_int, describe, gb_warning
from gbpipes.core.types import as_id_vector, as_tensor
from gbpipes.features.base import Feature, is_built_in, requires_grad
from gbpipes.features.memory import BasicFeatureStore, TorchBasedFeature
from gbpipes.kernels.cpu.paging import disk_reads, request_rows
from gbpipes.storage.mapping import torch_can_share
from gbpipes.storage.npy import map_npy, read_tensor

_Feature = TypeVar("_Feature", bound="DiskBasedFeature")


class DiskBasedFeature(Feature):
    """A read-only feature in a C-ordered ``.npy`` file, which may be far larger than memory.

    The file is mapped, so the system keeps as much of it as there is room for, and processes share that.
    While reads reach the disk, all of a batch's rows are requested at once. ``num_threads`` has no effect.
    """

    def __init__(
        self, path: str | os.PathLike[str], metadata: dict[str, Any] | None = None, num_threads: int | None = None
    ) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise BadTypeError(f"path must name a .npy file, but is {describe(path)}.")
        if num_threads is not None:
            check_int("num_threads", num_threads, 1)
        self._path, self._metadata = os.path.abspath(as_path("path", path)), metadata
        self._open()

    def _open(self) -> None:
        array = map_npy(self._path)
        if array.ndim == 0 or not array.flags.c_contiguous:
            raise BadValueError(
                f"{self._path} must hold rows in C order, but holds {describe(array)}"
                f"{' in Fortran order' if array.ndim else ''}. Write it again with numpy_save_aligned."
            )
        if array.itemsize > 8 and not torch_can_share(array.dtype):
            raise BadTypeError(f"{self._path} has dtype {array.dtype}, which torch lacks. Convert it with astype.")
        self._mapping: Any = array.base if isinstance(array, np.memmap) else None
        # What torch cannot hold is gathered as integers of the same width, and converted a batch at a time.
        self._foreign_dtype = None if self._mapping is None or torch_can_share(array.dtype) else array.dtype
        self._table = TorchBasedFeature(array if self._foreign_dtype is None else array.view(f"i{array.itemsize}"))
        self._file, self._cold = os.stat(self._path), True

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at ``ids``, on their device, or a copy of the whole table in memory."""
        if self._mapping is None:
            return self._table.read(ids)
        if self._mapping.size() < len(self._mapping):  # touching a lost page would kill the process
            raise OSError(f"{self._path} has been cut short since it was opened. Restore it, and open it again.")
        if ids is None:
            return self._converted(self._table.read())
        ids = as_id_vector("ids", ids)
        return self._converted(self._gather(ids.cpu())).to(ids.device)

    def _gather(self, ids: torch.Tensor) -> torch.Tensor:
        if os.name != "posix":
            return self._table.read(ids)
        # A request costs a system call a row, so requests stop once a read has needed no disk.
        before = disk_reads()
        if self._cold:
            request_rows(self._table._tensor, ids)
        rows = self._table.read(ids)
        self._cold = disk_reads() != before
        return rows

    def _converted(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self._foreign_dtype is None else as_tensor(self._path, rows.numpy().view(self._foreign_dtype))

    def size(self) -> torch.Size:
        """The shape of one row."""
        return self._table.size()

    def count(self) -> int:
        """The number of rows."""
        return self._table.count()

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Raise ``NotImplementedError``: the file is never written."""
        raise NotImplementedError("A DiskBasedFeature is read-only. Update the result of read_into_memory().")

    def metadata(self) -> dict[str, Any]:
        """The metadata given at construction."""
        return {} if self._metadata is None else self._metadata

    def read_into_memory(self) -> TorchBasedFeature:
        """The same feature, held in a tensor."""
        return TorchBasedFeature(self.read(), self._metadata)

    def to(self: _Feature, device: torch.device | str) -> _Feature:
        """Warn and return this feature, which stays on disk. It answers IDs on any device."""
        if device != "pinned":
            check_device(device)
        gb_warning(f"{self._path} stays on disk. To move it to {device}, call read_into_memory() first.")
        return self

    def pin_memory_(self: _Feature) -> _Feature:
        """Warn and return this feature, which stays on disk."""
        return self.to("pinned")

    def is_pinned(self) -> bool:
        """False: a file cannot be pinned."""
        return False

    @property
    def _thread_safe(self) -> bool:
        return is_built_in(self)

    @property
    def _requires_grad(self) -> bool:
        return requires_grad(self._table)

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the file for itself."""
        mapped = () if self._mapping is None else ("_mapping", "_table")
        return {name: value for name, value in vars(self).items() if name not in mapped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_table" not in state:
            self._open()

    def __repr__(self) -> str:
        shape = (self.count(), *self.size())
        return f"{type(self).__name__}({self._path!r}, shape={shape}, metadata={self.metadata()})"


class MappedFeature(DiskBasedFeature):
    """What ``in_memory: false`` gives: a `DiskBasedFeature` that can be updated too."""

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Overwrite the rows at ``ids`` in the file. Without IDs, hold ``value`` in memory and leave the file."""
        if ids is None:
            self._table, self._mapping = TorchBasedFeature(value), None
        elif self._mapping is None:
            self._table.update(value, ids)
        elif self._foreign_dtype is not None:
            raise BadTypeError(f"{self._path} has dtype {self._foreign_dtype}, which torch cannot write.")
        elif not os.path.samestat(self._file, os.stat(self._path)):
            raise OSError(f"{self._path} has been replaced since it was opened. Load the dataset again.")
        else:
            rows = as_tensor("value", value).detach().clone()  # it may be another map of this file
            TorchBasedFeature(torch.from_numpy(map_npy(self._path, "r+"))).update(rows, ids)


class TorchBasedFeatureStore(BasicFeatureStore):
    """A store of the files that `OnDiskFeatureData` records describe. Their extra fields become metadata.

    A NumPy file with ``in_memory=False`` is mapped: it is a `DiskBasedFeature` whose updates by ID reach the file.
    """

    def __init__(self, feat_data: Iterable[Any]) -> None:
        features: dict[Any, Feature] = {}
        for record in feat_data if isinstance(feat_data, Iterable) else [feat_data]:
            if not hasattr(record, "extra_fields"):
                raise BadTypeError(
                    f"feat_data must be a list of OnDiskFeatureData, but holds {describe(record)}. "
                    "For a dict of tensors, use BasicFeatureStore."
                )
            key = (str(record.domain.value), record.type, record.name)
            if key in features:
                raise BadValueError(f"The feature {key} is listed twice. Rename or remove one.")
            if record.in_memory:
                features[key] = TorchBasedFeature(read_tensor(record.path, record.format), record.extra_fields)
            elif record.format == "numpy":
                features[key] = MappedFeature(record.path, record.extra_fields)
            else:
                raise BadValueError(f"{record.path} is a torch file, which cannot be mapped. Set in_memory to true.")
        super().__init__(features)
