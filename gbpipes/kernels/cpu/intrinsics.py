"""Machine instructions that Numba does not offer, through LLVM and so on any processor."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTE_POINTER = ir.IntType(8).as_pointer()
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _emit_prefetch(builder: Any, pointer: Any, locality: int = 3) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _I32, _I32, _I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], signature)
    builder.call(function, [pointer, _I32(0), _I32(locality), _I32(1)])  # for reading, and of data


def _array_prefetch(locality: int) -> Any:
    @intrinsic
    def start_loading(_: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            data = context.make_array(array)(context, builder, args[0]).data
            pointer = builder.gep(data, [context.cast(builder, args[1], index, types.int64)])
            _emit_prefetch(builder, builder.bitcast(pointer, _BYTE_POINTER), locality)

        return types.void(array, index), generate

    return start_loading


prefetch = _array_prefetch(3)
"""Start loading ``array[index]``. Any index is safe, since a prefetch never faults."""
prefetch_once = _array_prefetch(0)
"""`prefetch`, for data that will not be read again and so should not push other data out of the caches."""


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Start loading the cache line at ``address``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit_prefetch(builder, builder.inttoptr(args[0], _BYTE_POINTER))

    return types.void(types.int64), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """``memcpy`` between two addresses. A constant size becomes a plain load and store."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTE_POINTER) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def stream_16_bytes(_: Any, target: Any, source: Any) -> Any:
    """Copy to an aligned ``target`` past the caches, without reading it first. Follow with `fence`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = ir.VectorType(_I64, 2).as_pointer()
        value = builder.load(builder.inttoptr(args[1], pointer), align=1)
        store = builder.store(value, builder.inttoptr(args[0], pointer), align=16)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, types.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    """Make streamed stores visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def add_atomically(_: Any, counter: Any, amount: Any) -> Any:
    """Add to ``counter[0]``, an int64 that threads share, and return its value before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(
            "add", context.make_array(counter)(context, builder, args[0]).data, args[1], "monotonic"
        )

    return types.int64(counter, types.int64), generate


@intrinsic
def multiply_high(_: Any, left: Any, right: Any) -> Any:
    """The upper half of the 128-bit product of two unsigned numbers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), _I64)

    return types.int64(types.uint64, types.uint64), generate


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that has one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.uint64(types.uint64), generate


@intrinsic
def choose(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """``if_true if condition else if_false``, marked so that it does not become a branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = builder.select(*args)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """The number of set bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    """The bits of a float64, which order non-negative floats as their values do."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], _I64)

    return types.uint64(types.float64), generate


def _load_vector(context: Any, builder: Any, array: Any, value: Any, start: Any, lanes: int) -> Any:
    pointer = builder.gep(context.make_array(array)(context, builder, value).data, [start])
    vector = ir.VectorType(ir.IntType(array.dtype.bitwidth), lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def _broadcast(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, lanes)(None))


@intrinsic
def mask_up_to_64(_: Any, array: Any, start: Any, limit: Any) -> Any:
    """Bit i tells whether ``array[start + i] <= limit``, unsigned. The integer array must reach ``start + 64``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _load_vector(context, builder, array, args[0], args[1], 64)
        return builder.bitcast(builder.icmp_unsigned("<=", values, _broadcast(builder, args[2], 64)), _I64)

    return types.uint64(array, types.int64, array.dtype), generate


@intrinsic
def mask_smallest_32(_: Any, array: Any, n: Any, k: Any) -> Any:
    """Bit i tells whether fewer than k of ``array[:n]`` are below ``array[i]``. The uint32 array must reach 32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, sign = ir.VectorType(_I32, 32), _I32(-(2**31))  # AVX2 compares only signed numbers
        values = builder.xor(_load_vector(context, builder, array, args[0], _I64(0), 32), _broadcast(builder, sign, 32))
        data = context.make_array(array)(context, builder, args[0]).data
        counts = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, args[1]) as loop:
            other = _broadcast(builder, builder.xor(builder.load(builder.gep(data, [loop.index])), sign), 32)
            is_below = builder.sext(builder.icmp_signed("<", other, values), vector)
            builder.store(builder.sub(builder.load(counts), is_below), counts)
        bits = builder.icmp_signed("<", builder.load(counts), _broadcast(builder, builder.trunc(args[2], _I32), 32))
        return builder.zext(builder.bitcast(bits, _I32), _I64)

    return types.uint64(array, types.int64, types.int64), generate
