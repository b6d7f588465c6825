"""The matrix products of a linear layer with many rows, for processors on which torch's leave a third unused.

torch multiplies with MKL, which uses 256-bit vectors on AMD's processors even where they have 512.
"""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gbpipes.kernels.cpu import buffers
from gbpipes.kernels.cpu.intrinsics import prefetch
from gbpipes.kernels.cpu.jit import Array, kernel
from gbpipes.kernels.cpu.parallel import claim, run_in_parallel
from gbpipes.kernels.cpu.rows import Row, add_row, repeated

TILE_WIDTH = 64
"""A result's width must be a multiple of this."""
_TILE_HEIGHT, _LANES = 6, 16  # a tile's sums take 24 of the 32 vector registers
_DEPTH = 96  # rows that are read while they are cached
_MOST_PARTS = 64


@functools.cache
def faster_than_torch() -> bool:
    """Whether this is an AMD processor with AVX-512."""
    amd = llvmlite.binding.get_host_cpu_name().startswith("znver")
    return bool(amd and torch.backends.cpu.get_cpu_capability() == "AVX512")


@intrinsic
def _tile(_: Any, out: Any, first: Any, left: Any, right: Any, height: Any, depth: Any) -> Any:
    """``out = first + left @ right`` on one tile, of up to `_TILE_HEIGHT` rows.

    Each matrix is an array, the flat index of its corner, and its strides. Only ``left`` has a second one.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row(number: int, *steps: Any) -> Row:
            array, at, *strides = cgutils.unpack_tuple(builder, args[number])
            for step, stride in zip(steps, strides):
                at = builder.add(at, builder.mul(step, stride))
            return Row(context, builder, signature.args[number][0], array, at)

        number, last = args[4].type, builder.sub(args[4], args[4].type(1))
        rows = [builder.select(builder.icmp_signed("<", last, number(i)), last, number(i)) for i in range(_TILE_HEIGHT)]
        offsets, vector = [number(j) for j in range(0, TILE_WIDTH, _LANES)], ir.VectorType(ir.FloatType(), _LANES)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{_LANES}f32"
        )
        sums = [[cgutils.alloca_once_value(builder, row(1, i).load(j, _LANES)) for j in offsets] for i in rows]
        with cgutils.for_range(builder, args[5]) as loop:
            factors = [row(3, loop.index).load(j, _LANES) for j in offsets]
            for i, totals in zip(rows, sums):
                value = builder.extract_element(row(2, i, loop.index).load(number(0), 1), number(0))
                for total, factor in zip(totals, factors):
                    operands = [repeated(builder, value, _LANES), factor, builder.load(total)]
                    builder.store(builder.call(multiply_add, operands), total)
        for i, totals in zip(rows, sums):
            for j, total in zip(offsets, totals):
                row(0, i).store(j, builder.load(total))

    matrices = (types.Tuple([given[0], *[types.int64] * (len(given) - 1)]) for given in (out, first, left, right))
    return types.void(*matrices, types.int64, types.int64), generate


@kernel
def _product(cursor: Array, x: Array, panels: Array, bias: Array, out: Array) -> None:
    depth, width = x.shape[1], out.shape[1]
    while cursor[0] < len(x):
        rows = claim(cursor, len(x), _DEPTH)
        for i in range(rows.start, rows.stop, _TILE_HEIGHT):
            for ahead in range((i + _TILE_HEIGHT) * depth, (i + 2 * _TILE_HEIGHT) * depth, _LANES):
                prefetch(x, ahead)
            for j in range(0, width, TILE_WIDTH):
                left, right = (x, i * depth, depth, 1), (panels, j * depth, TILE_WIDTH)
                _tile((out, i * width + j, width), (bias, j, 0), left, right, rows.stop - i, depth)


@kernel
def _transposed_product(cursor: Array, x: Array, grad: Array, span: int, parts: Array) -> None:
    """Each of ``parts`` gets ``x.T @ grad`` over ``span`` rows, and as its last row the sum of those of ``grad``."""
    height, width = x.shape[1], grad.shape[1]
    tiles = -(-height // _TILE_HEIGHT) * (width // TILE_WIDTH)
    while cursor[0] < len(x):
        rows = claim(cursor, len(x), span)
        for k in range(rows.start, rows.stop, _DEPTH):
            part, depth, done = parts[k // span], min(_DEPTH, rows.stop - k), (k + _DEPTH) * tiles
            if k == rows.start:
                part[:] = 0
            for j in range(0, width, TILE_WIDTH):
                for i in range(0, height, _TILE_HEIGHT):
                    for table in (x, grad):  # each tile asks for its share of the next rows
                        size = table.shape[1]
                        for ahead in range(done * size // tiles, (done + _DEPTH) * size // tiles, _LANES):
                            prefetch(table, ahead)
                    done, tile = done + _DEPTH, (part, i * width + j, width)
                    _tile(tile, tile, (x, k * height + i, 1, height), (grad, k * width + j, width), height - i, depth)
            for row in range(k, k + depth):
                add_row(part, height * width, grad, row * width, width, 1)


def product(x: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """``x @ right + bias``, in float32."""
    depth, width = right.shape
    panels = right.reshape(depth, width // TILE_WIDTH, TILE_WIDTH).transpose(0, 1)
    out = buffers.empty((x.shape[0], width), torch.float32)
    arrays = map(_array, (x, panels, x.new_zeros(width) if bias is None else bias, out))
    run_in_parallel(_product, out.numel() * depth // _LANES, *arrays)
    return out


def transposed_product(x: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """``grad.T @ x`` and ``grad.sum(0)``, in float32: the gradients of a linear layer's weight and bias."""
    span = max(4 * _DEPTH, -(-x.shape[0] // _MOST_PARTS))  # not by the number of threads, which would change the sums
    parts = buffers.empty((-(-x.shape[0] // span), x.shape[1] + 1, grad.shape[1]), torch.float32)
    work = x.numel() * grad.shape[1] // _LANES
    run_in_parallel(_transposed_product, work, _array(x), _array(grad), span, parts.numpy())
    total = parts.sum(0)
    return total[:-1].T, total[-1]


def _array(tensor: torch.Tensor) -> Any:
    return tensor.detach().resolve_neg().contiguous().numpy()
