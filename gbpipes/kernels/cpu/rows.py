"""Arithmetic on rows of floats, written as vectors so that short rows are fast and sums have one order everywhere.

Numba has no 16-bit floats, so bfloat16 arrives as int16 and float16 as uint16. Both are read as float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_LANES = (16, 4, 1)


class Row:
    """The code that reads and writes a contiguous array from its flat index ``start`` on."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any, start: Any) -> None:
        self._builder, self._dtype = builder, kind.dtype
        self._element = context.get_data_type(kind.dtype)
        self._first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])

    def _pointer(self, offset: Any, lanes: int) -> Any:
        vector = ir.VectorType(self._element, lanes)
        return self._builder.bitcast(self._builder.gep(self._first, [offset]), vector.as_pointer())

    def load(self, offset: Any, lanes: int) -> Any:
        builder = self._builder
        values = builder.load(self._pointer(offset, lanes), align=1)
        if self._dtype.bitwidth > 16:
            return values
        words, floats = ir.VectorType(_I32, lanes), ir.VectorType(_F32, lanes)
        bits = builder.shl(builder.zext(values, words), words([16] * lanes))
        if self._dtype == types.int16:
            return builder.bitcast(bits, floats)
        # By hand, because LLVM's conversion calls a library on processors without one of their own.
        size = builder.lshr(builder.and_(bits, words([0x7FFF0000] * lanes)), words([3] * lanes))
        normal = builder.add(size, words([112 << 23] * lanes))
        tiny = builder.fmul(builder.sitofp(size, floats), floats([2.0**-37] * lanes))
        is_tiny = builder.icmp_unsigned("<", size, words([1 << 23] * lanes))
        is_infinite = builder.icmp_unsigned(">=", size, words([31 << 23] * lanes))
        finite = builder.select(is_tiny, builder.bitcast(tiny, words), normal)
        size = builder.select(is_infinite, builder.or_(size, words([255 << 23] * lanes)), finite)
        return builder.bitcast(builder.or_(size, builder.and_(bits, words([-(1 << 31)] * lanes))), floats)

    def store(self, offset: Any, values: Any) -> None:
        self._builder.store(values, self._pointer(offset, values.type.count), align=1)


def _along(builder: Any, width: Any, step: Callable[[Any, int], None]) -> None:
    """Emit ``step(offset, lanes)`` over ``range(width)``, with the widest vectors first."""
    start = _I64(0)
    for lanes in _LANES:
        stop = builder.and_(width, _I64(-lanes))
        with cgutils.for_range_slice(builder, start, stop, _I64(lanes)) as (offset, _):
            step(offset, lanes)
        start = stop


def repeated(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with ``value`` in every lane."""
    one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, lanes)(None))


def _scaled_row(adds: bool) -> Any:
    @intrinsic
    def operation(_: Any, target: Any, at: Any, source: Any, start: Any, width: Any, factor: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            written, read = Row(context, builder, target, *args[:2]), Row(context, builder, source, *args[2:4])

            def step(offset: Any, lanes: int) -> None:
                values = builder.fmul(read.load(offset, lanes), repeated(builder, args[5], lanes))
                written.store(offset, builder.fadd(written.load(offset, lanes), values) if adds else values)

            _along(builder, args[4], step)

        return types.void(target, types.int64, source, types.int64, types.int64, target.dtype), generate

    return operation


add_row = _scaled_row(adds=True)
"""``add_row(target, at, source, start, width, factor)``: ``target[at:][:width] += factor * source[start:][:width]``."""
set_row = _scaled_row(adds=False)
"""`add_row`, with ``=`` for ``+=``."""


@intrinsic
def dot_rows(_: Any, left: Any, at: Any, right: Any, start: Any, width: Any) -> Any:
    """``left[at:][:width] @ right[start:][:width]``, in the dtype of ``left``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = Row(context, builder, left, *args[:2]), Row(context, builder, right, *args[2:4])
        number = context.get_data_type(left.dtype)
        sums = {lanes: cgutils.alloca_once_value(builder, ir.VectorType(number, lanes)(None)) for lanes in _LANES}

        def step(offset: Any, lanes: int) -> None:
            product = builder.fmul(*(row.load(offset, lanes) for row in rows))
            builder.store(builder.fadd(builder.load(sums[lanes]), product), sums[lanes])

        _along(builder, args[4], step)
        total = builder.load(sums[_LANES[0]])
        for lanes in _LANES[1:]:
            folded = builder.load(sums[lanes])
            for first in range(0, total.type.count, lanes):
                part = ir.VectorType(_I32, lanes)(list(range(first, first + lanes)))
                folded = builder.fadd(folded, builder.shuffle_vector(total, total, part))
            total = folded
        return builder.extract_element(total, _I32(0))

    return left.dtype(left, types.int64, right, types.int64, types.int64), generate


@intrinsic
def keep_larger(
    _: Any, best: Any, winners: Any, at: Any, source: Any, start: Any, width: Any, factor: Any, edge: Any
) -> Any:
    """As `set_row`, only where the new value is larger or the first NaN. There ``winners`` gets ``edge``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kept, edges = Row(context, builder, best, args[0], args[2]), Row(context, builder, winners, *args[1:3])
        read = Row(context, builder, source, *args[3:5])

        def step(offset: Any, lanes: int) -> None:
            old = kept.load(offset, lanes)
            new = builder.fmul(read.load(offset, lanes), repeated(builder, args[6], lanes))
            wins = builder.and_(builder.fcmp_unordered(">", new, old), builder.fcmp_ordered("==", old, old))
            kept.store(offset, builder.select(wins, new, old))
            edges.store(offset, builder.select(wins, repeated(builder, args[7], lanes), edges.load(offset, lanes)))

        _along(builder, args[5], step)

    integers = types.int64, source, types.int64, types.int64
    return types.void(best, winners, *integers, best.dtype, winners.dtype), generate
