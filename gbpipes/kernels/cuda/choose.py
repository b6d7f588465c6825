"""Launching the kernels that choose edges straight from the graph."""

from __future__ import annotations

import torch
import triton.language as tl

from gbpipes.kernels.bounds import PAD_ID, check_fanout, current_bounds, fault_word, first_fault
from gbpipes.kernels.cuda.columns import load_columns, load_weights
from gbpipes.kernels.cuda.drawn import pick_drawn
from gbpipes.kernels.cuda.jit import Pointer, kernel, launch, note_fault, power_of_two
from gbpipes.kernels.cuda.random import key_on
from gbpipes.kernels.cuda.ranked import pick_ranked
from gbpipes.kernels.rules import DrawOptions, bad_source, bad_weight

Picked = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

WHOLE_COLUMNS = {"BLOCK": 1, "LANES": 64, "num_warps": 1}
"""Kernels that read whole columns give each a warp, so that a long one holds up no other."""
_DRAWS_A_PROGRAM = 256


@kernel
def _count(
    size: tl.int64,
    ranges: Pointer,
    weights: Pointer,
    fanout: tl.int64,
    counts: Pointer,
    fault: Pointer,
    REPLACE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """How many edges each column takes, after a leading 0."""
    column, start, degree = load_columns(size, ranges, BLOCK)
    eligible = degree
    if weights is not None:
        longest = tl.max(degree)
        eligible, done = tl.zeros_like(degree), longest * 0
        while done < longest:
            j = done + tl.arange(0, LANES)[None, :]
            weight = load_weights(weights, start[:, None] + j, j < degree[:, None])
            infinite = weight.to(tl.int64, bitcast=True) >= 0x7FF0000000000000
            note_fault(fault, start[:, None] + j, infinite | ~(weight >= 0))
            eligible += tl.sum((weight > 0).to(tl.int32), 1)
            done += LANES
    if REPLACE:
        eligible = tl.where(eligible > 0, fanout, 0)
    tl.store(counts + column + 1, tl.where(fanout < 0, eligible, tl.minimum(eligible, fanout)), column < size)
    tl.store(counts + column, tl.zeros_like(column), column == 0)


def choose(
    ranges: torch.Tensor,
    indices: torch.Tensor,
    draw: DrawOptions,
    weights: torch.Tensor | None,
    source_range: tuple[int, int],
    dtype: torch.dtype,
    ranks: torch.Tensor | None = None,
) -> Picked:
    """`pick_edges` for a draw with no filter but ``weights``. ``ranks`` by edge, below 2**32, replace the hashes."""
    device, columns = ranges.device, ranges.shape[1]
    if weights is not None and weights.dtype == torch.bool:
        weights = weights.view(torch.uint8)
    indptr, room = _offsets(ranges, draw, weights, dtype)
    positions = torch.full((room,), PAD_ID, dtype=indptr.dtype, device=device)
    sources = torch.full((room,), PAD_ID, dtype=indices.dtype, device=device)
    if not room:
        return indptr, positions, sources
    fault = fault_word(device)
    common = ranges, indptr, key_on(device, draw.key), draw.stream, weights, indices, *source_range
    if draw.replace or (draw.fanout > 0 and not draw.labor and weights is None and ranks is None):
        tile = _tile_of_draws(draw.fanout, weights is not None)
        launch(pick_drawn, device, columns, *common, positions, sources, fault, REPLACE=draw.replace, **tile)
    else:
        by_source = draw.labor or draw.fanout < 0
        outputs = positions, sources, fault
        launch(pick_ranked, device, columns, *common, *outputs, ranks, BY_SOURCE=by_source, **WHOLE_COLUMNS)
    if (bad := first_fault(fault)) is not None:
        raise bad_source(bad, int(indices[bad]), *source_range)
    return indptr, positions, sources


def _offsets(
    ranges: torch.Tensor, draw: DrawOptions, weights: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, int]:
    """Where each column's edges go, and the room that all need."""
    device, columns, bounds = ranges.device, ranges.shape[1], current_bounds.get()
    if not columns:
        return torch.zeros(1, dtype=dtype, device=device), 0
    most = columns * draw.fanout if draw.fanout >= 0 else 2**63
    counts = torch.empty(columns + 1, dtype=dtype if most < 2**31 else torch.int64, device=device)
    fault, tile = fault_word(device), {"LANES": 1} if weights is None else WHOLE_COLUMNS
    launch(_count, device, columns, ranges, weights, draw.fanout, counts, fault, REPLACE=draw.replace, **tile)
    if weights is not None and (bad := first_fault(fault)) is not None:
        raise bad_weight(bad, float(weights[bad]))
    indptr = counts.cumsum(0, dtype=counts.dtype)
    room = int(indptr[-1]) if bounds is None else min(most, bounds.edges)
    if bounds is not None and room < most:
        bounds.fault.masked_fill_(indptr[-1] > room, 0)
        indptr.clamp_(max=room)
    return indptr.to(dtype if room < 2**31 else torch.int64), room


def _tile_of_draws(fanout: int, weighted: bool) -> dict[str, int]:
    check_fanout(fanout)
    lanes = power_of_two(fanout)
    if weighted:
        return {
            **WHOLE_COLUMNS,
            "LANES": lanes,
            "SCAN": max(min(32, 1024 // lanes), 1),
            "num_warps": 1 + 3 * (lanes > 64),
        }
    return {"BLOCK": max(_DRAWS_A_PROGRAM // lanes, 1), "LANES": lanes, "SCAN": 1}
