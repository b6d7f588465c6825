"""The official splits of OGB's link datasets, as item sets of node pairs."""

from __future__ import annotations

import pickle
import types
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gbpipes.batch.itemset import HeteroItemSet, ItemSet
from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import TypeName, as_ids, ends_of, id_dtype, of_type
from gbpipes.datasets.base import OGB_SPLITS, OnDiskTask
from gbpipes.kernels import cpu
from gbpipes.storage.folder import BadFileError

_DATA_ONLY = {
    *((f"numpy.{core}.multiarray", name) for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *(("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode"), ("collections", "OrderedDict")),
    *(("torch._utils", "_rebuild_tensor_v2"), ("__builtin__", "bytes"), ("builtins", "bytes")),
}


class _Unpickler(pickle.Unpickler):
    """OGB's splits hold NumPy arrays, which ``weights_only=True`` refuses. This allows those and tensors alone."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _DATA_ONLY:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a split and was not run")
        return super().find_class(module, name)


def is_link_split(folder: Path) -> bool:
    """Whether a folder under ``split`` is that of a link dataset."""
    return any((folder / name).exists() for name in ("train.pt", "split_dict.pt")) and not any(
        folder.rglob("train.csv*")
    )


def read_split(folder: Path) -> Any:
    """What ``get_edge_split()`` returns for a folder under ``split``."""
    if (folder / "split_dict.pt").exists():
        return _load(folder / "split_dict.pt")
    return {part: _load(folder / f"{part}.pt") for part in OGB_SPLITS}


def _load(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Unpack the dataset again.")
    module = types.SimpleNamespace(
        __name__="pickle", Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")
        return torch.load(path, "cpu", module, weights_only=False)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadFileError(f"{path} is not one of OGB's splits ({error}). Unpack the dataset again.") from None


def link_task(split: Any, counts: dict[TypeName, int], relations: dict[int, TypeName]) -> OnDiskTask:
    """The task for the result of ``get_edge_split()``. ``relations`` has the edge type of each relation's number."""
    if not isinstance(split, Mapping) or not all(isinstance(split.get(part), Mapping) for part in OGB_SPLITS):
        raise BadValueError(f"A split of edges must have a dict under each of {OGB_SPLITS}, but is {describe(split)}.")
    sets: list[ItemSet | HeteroItemSet | None] = []
    for part in OGB_SPLITS:
        arrays = {key: as_ids(f"The split's {key!r}", split[part][key]) for key in _KEYS if key in split[part]}
        if "relation" not in arrays:
            sets.append(_pairs(arrays, None, counts))
            continue
        numbers, order = arrays.pop("relation").reshape(-1).sort(stable=True)
        numbers, sizes = numbers.unique_consecutive(return_counts=True)
        by_type = {}
        for number, rows in zip(numbers.tolist(), order.split(sizes.tolist())):
            if number not in relations:
                raise BadValueError(f"The {part} split has the relation {number}, which no edge of the graph has.")
            own = {key: cpu.take_rows(values, rows) for key, values in arrays.items()}
            by_type[relations[number]] = _pairs(own, relations[number], counts, rows, len(order))
        sets.append(HeteroItemSet(by_type) if by_type else None)
    return OnDiskTask({"name": "link_prediction"}, *sets)


_KEYS = "edge edge_neg source_node target_node target_node_neg head relation tail head_neg tail_neg".split()  # noqa: SIM905


def _pairs(
    arrays: dict[str, torch.Tensor], edge_type: TypeName, counts: dict[TypeName, int], rows: Any = None, total: int = 0
) -> ItemSet:
    """(N, 2) ``seeds``, with ``labels`` if there are negatives, and ``indexes`` if each positive has its own.

    ``rows`` are the positives' places among the ``total`` of their split.
    """
    if "edge" in arrays and arrays["edge"].shape[1:] == (2,):
        positives = arrays["edge"]
    else:
        ends = [arrays.get(a, arrays.get(b)) for a, b in (("source_node", "head"), ("target_node", "tail"))]
        if ends[0] is None or ends[1] is None or ends[0].ndim != 1 or ends[0].shape != ends[1].shape:
            shapes = {key: tuple(values.shape) for key, values in arrays.items()}
            raise BadValueError(f"A split needs 'edge' of shape (N, 2), or a vector for each end, but has {shapes}.")
        positives = torch.stack(ends, 1)  # type: ignore[arg-type]
    sizes = [counts[end] for end in ends_of(edge_type)]

    def checked(ids: torch.Tensor, side: int) -> torch.Tensor:
        cpu.check_ids(ids.reshape(-1), sizes[side], f"A split's node{of_type(ends_of(edge_type)[side])}")
        return ids.to(id_dtype(max(sizes)))

    def both(pairs: torch.Tensor) -> torch.Tensor:
        return torch.stack([checked(pairs[:, side].contiguous(), side) for side in (0, 1)], 1)

    positives, count = both(positives), len(positives)
    if "edge_neg" in arrays:
        if arrays["edge_neg"].shape[1:] != (2,):
            raise BadValueError(
                f"A split's 'edge_neg' must have the shape (N, 2), but is {describe(arrays['edge_neg'])}."
            )
        seeds = torch.cat([positives, both(arrays["edge_neg"])])
        return ItemSet((seeds, _ones_first(count, len(seeds))), ("seeds", "labels"))
    sides = {key: side for key, side in (("target_node_neg", 1), ("tail_neg", 1), ("head_neg", 0)) if key in arrays}
    if not sides:
        return ItemSet(positives, "seeds")
    places = torch.arange(count, device="cpu") if rows is None else rows
    pairs, indexes = [positives] * len(sides), [places + i * (total or count) for i in range(len(sides))]
    for (key, side), own in zip(sides.items(), indexes[:]):
        others = arrays[key]
        if others.ndim != 2 or len(others) != count:
            raise BadValueError(
                f"A split's {key!r} must have a row for each of {count} edges, but is {describe(others)}."
            )
        pairs.append(positives.repeat_interleave(others.shape[1], 0))
        pairs[-1][:, side] = checked(others, side).reshape(-1)
        indexes.append(own.repeat_interleave(others.shape[1]))
    seeds = torch.cat(pairs)
    return ItemSet(
        (seeds, _ones_first(count * len(sides), len(seeds)), torch.cat(indexes)), ("seeds", "labels", "indexes")
    )


def _ones_first(ones: int, length: int) -> torch.Tensor:
    return torch.from_numpy((np.arange(length) < ones).astype(np.float32))
