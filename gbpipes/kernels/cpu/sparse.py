"""Making rows of a CSR matrix dense."""

from __future__ import annotations

import torch

from gbpipes.core.errors import BadValueError
from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.intrinsics import prefetch
from gbpipes.kernels.cpu.jit import Array, kernel, u64
from gbpipes.kernels.rules import bad_id

_AHEAD = 8
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # one compilation for each element size


@kernel
def _densify(indptr: Array, indices: Array, values: Array, ids: Array, width: int, out: Array) -> int:
    last, count = len(ids) - 1, len(indptr) - 1
    for i in range(len(ids)):
        if u64(ids[i]) >= u64(count):
            return i
        prefetch(indptr, ids[u64(min(i + 2 * _AHEAD, last))])
        coming = indptr[min(u64(ids[u64(min(i + _AHEAD, last))]), u64(count))]
        prefetch(indices, coming)
        prefetch(values, coming)
        start, end = indptr[u64(ids[i])], indptr[u64(ids[i] + 1)]
        if start < 0 or end > len(indices):
            return i
        row = u64(i * width)
        for column in range(width):
            out[row + u64(column)] = 0
        for entry in range(start, end):
            column = indices[u64(entry)]
            if u64(column) >= u64(width):
                return i
            out[row + u64(column)] = values[u64(entry)]
    return -1


def dense_rows(
    indptr: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, width: int, ids: torch.Tensor, what: str
) -> torch.Tensor:
    """The rows at ``ids`` of a CSR matrix with no repeated entry. Offsets and columns are checked as they are read."""
    out = buffers.empty((len(ids), width), values.dtype)
    bits = _BITS[values.element_size()]
    flat = out.view(-1).view(bits).numpy()
    bad = _densify(indptr.numpy(), indices.numpy(), values.view(bits).numpy(), ids.long().numpy(), width, flat)
    if bad >= 0:
        row, count = int(ids[bad]), len(indptr) - 1
        if not 0 <= row < count:
            raise bad_id(what, row, count)
        raise BadValueError(f"Row {row} of a sparse feature has an offset or column out of range: its arrays changed.")
    return out
