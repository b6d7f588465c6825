"""GraphBolt's small functions on tensors."""

from __future__ import annotations

import torch

from gbpipes.batch.subgraph import expand_indptr
from gbpipes.core.errors import BadValueError, describe
from gbpipes.core.types import as_id_vector, as_tensor
from gbpipes.features.memory import TorchBasedFeature
from gbpipes.kernels import cpu
from gbpipes.kernels.cpu.buffers import keep_for


def isin(elements: torch.Tensor, test_elements: torch.Tensor) -> torch.Tensor:
    """Whether each entry of one vector is in another.

    >>> isin(torch.tensor([2, 3, 5]), torch.tensor([5, 2])).tolist()
    [True, False, True]
    """
    elements, test_elements = as_tensor("elements", elements), as_tensor("test_elements", test_elements)
    if elements.ndim != 1 or test_elements.ndim != 1:
        raise BadValueError(f"isin needs two vectors, but got {describe(elements)} and {describe(test_elements)}.")
    return torch.isin(elements, test_elements)


def index_select(tensor: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The rows of ``tensor`` at a vector of IDs, on the device of the IDs. A GPU reads a pinned tensor directly.

    >>> index_select(torch.tensor([[1, 2], [3, 4]]), torch.tensor([1, 1])).tolist()
    [[3, 4], [3, 4]]
    """
    tensor, index = as_tensor("tensor", tensor), as_id_vector("index", index)
    if tensor.is_cpu and index.is_cpu and tensor.ndim:
        return keep_for(tensor, cpu.take_rows(tensor, index))
    return TorchBasedFeature(tensor).read(index)


def indptr_edge_ids(
    indptr: torch.Tensor,
    dtype: torch.dtype | None = None,
    offset: torch.Tensor | None = None,
    output_size: int | None = None,
) -> torch.Tensor:
    """Each edge's place within its column, plus that column's entry in ``offset``.

    ``dtype`` defaults to that of ``offset``, or else of ``indptr``. ``output_size`` is as in `expand_indptr`.

    >>> indptr_edge_ids(torch.tensor([0, 2, 5]), offset=torch.tensor([0, 100])).tolist()
    [0, 1, 100, 101, 102]
    """
    indptr = as_id_vector("indptr", indptr)
    shifts = indptr[:1].long() - indptr[:-1]
    if offset is not None:
        offset = as_id_vector("offset", offset)
        if offset.shape != shifts.shape:
            raise BadValueError(f"offset needs an entry for each of the {len(shifts)} columns, but has {len(offset)}.")
        shifts = shifts + offset
    default = indptr.dtype if offset is None else offset.dtype
    ids = expand_indptr(indptr, default if dtype is None else dtype, shifts, output_size)
    return ids + torch.arange(len(ids), dtype=ids.dtype, device=ids.device)
