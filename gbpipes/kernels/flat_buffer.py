"""Several tensors as views of one buffer of bytes, so that one copy moves them all."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from gbpipes.kernels import streams

_ALIGNMENT = 16  # Triton and torch.compile make other code for a pointer that is not a multiple of this


class FlatLayout:
    """Where tensors of given shapes and dtypes lie in one buffer.

    Args:
        like: Tensors with those shapes and dtypes.
        offsets: The first byte of each, if that is not for the layout to choose. They must not overlap.

    Attributes:
        nbytes: The length of the buffer.
    """

    def __init__(self, like: Sequence[torch.Tensor], offsets: Sequence[int] | None = None) -> None:
        if offsets is None:
            offsets = [0, *itertools.accumulate(_aligned(tensor.nbytes) for tensor in like[:-1])]
        self.nbytes = _aligned(max(offset + tensor.nbytes for offset, tensor in zip(offsets, like)))
        # Splitting the buffer once for each dtype is several times quicker than a call of torch for each tensor.
        self._splits: list[tuple[torch.dtype, list[int]]] = []
        self._pieces: list[tuple[int, torch.Size | None]] = [(0, None)] * len(like)
        for dtype in dict.fromkeys(tensor.dtype for tensor in like):
            earlier, lengths, end = sum(len(own) for _, own in self._splits), [], 0
            for offset, length, i in sorted((offsets[i], t.numel(), i) for i, t in enumerate(like) if t.dtype == dtype):
                if gap := offset // dtype.itemsize - end:
                    lengths.append(gap)
                self._pieces[i] = earlier + len(lengths), None if like[i].ndim == 1 else like[i].shape
                lengths.append(length)
                end += gap + length
            self._splits.append((dtype, [*lengths, self.nbytes // dtype.itemsize - end]))

    def empty(self, device: torch.device) -> torch.Tensor:
        """An uninitialised buffer."""
        return torch.empty(self.nbytes, dtype=torch.uint8, device=device)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """The tensors in ``buffer``. To autograd they are separate, so one may change while it holds another."""
        pieces: list[torch.Tensor] = []
        for dtype, lengths in self._splits:
            pieces += buffer.view(dtype).unsafe_split_with_sizes(lengths)
        return [pieces[i] if shape is None else pieces[i].view(shape) for i, shape in self._pieces]

    def packed(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A new buffer with copies of ``tensors``, which are on one GPU, in one launch."""
        buffer = self.empty(tensors[0].device)
        pairs = [(own, given) for own, given in zip(self.views(buffer), tensors) if own.numel()]
        streams.copy_all([_bytes(own) for own, _ in pairs], [_bytes(given) for _, given in pairs])
        return buffer


class Copies:
    """Copies of tensors, to be filled again from others like them. Those that lie in one buffer take one copy.

    Attributes:
        tensors: The copies.
    """

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        by_storage: dict[int, list[int]] = {}
        for i, tensor in enumerate(given):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel():
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(i)
        views: dict[int, torch.Tensor] = {}
        self._buffers: list[tuple[list[int], list[int], torch.Tensor]] = []
        for places in by_storage.values():
            places.sort(key=lambda i: given[i].data_ptr())
            if _lie_side_by_side(members := [given[i] for i in places]):
                offsets = _offsets(members)
                layout = FlatLayout(members, offsets)
                views.update(zip(places, layout.views(buffer := layout.empty(members[0].device))))
                self._buffers.append((places, offsets, buffer[: offsets[-1] + members[-1].nbytes]))
        self._single = [i for i, tensor in enumerate(given) if i not in views and tensor.numel()]
        self.tensors = [views[i] if i in views else torch.empty_like(tensor) for i, tensor in enumerate(given)]
        self.fill(given)

    def fill(self, given: Sequence[torch.Tensor]) -> None:
        """Copy tensors that have the shapes and dtypes of the first ones, and may lie anywhere."""
        single = self._single
        for places, offsets, buffer in self._buffers:
            members = [given[i] for i in places]
            storages = members[0].untyped_storage(), members[-1].untyped_storage()
            in_one = storages[0].data_ptr() == storages[1].data_ptr() and all(map(torch.Tensor.is_contiguous, members))
            if in_one and _offsets(members) == offsets:
                buffer.copy_(_bytes(members[0]).as_strided(buffer.shape, (1,)))
            else:
                single = single + places
        streams.copy_all([self.tensors[i] for i in single], [given[i] for i in single])


def _lie_side_by_side(tensors: list[torch.Tensor]) -> bool:
    """Whether tensors of one storage, in the order of their addresses, are worth copying with their gaps."""
    if len(tensors) < 2 or not all(tensor.is_contiguous() and not tensor.is_complex() for tensor in tensors):
        return False
    starts = _offsets(tensors)
    ends = [start + tensor.nbytes for start, tensor in zip(starts, tensors)]
    is_dense = ends[-1] <= 2 * sum(_aligned(tensor.nbytes) for tensor in tensors)
    return is_dense and all(end <= start and start % _ALIGNMENT == 0 for end, start in zip(ends, starts[1:]))


def _offsets(tensors: list[torch.Tensor]) -> list[int]:
    first = tensors[0].data_ptr()
    return [address - first for address in map(torch.Tensor.data_ptr, tensors)]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
