"""Names of node and edge types, and the conversion between typed and untyped values.

Inside the library every per-type value is a dict, and an untyped value is a dict whose one key is ``None``.
`to_typed` converts at the entrance and `from_typed` at the exit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from gbpipes.core.errors import BadTypeError, BadValueError, check_int, describe

CANONICAL_ETYPE_DELIMITER = ":"
ORIGINAL_EDGE_ID = "_ORIGINAL_EDGE_ID"

TypeName: TypeAlias = str | None
Tensors: TypeAlias = dict[TypeName, torch.Tensor]

ID_DTYPES = (torch.int32, torch.int64)

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # public since torch 2.3


def to_typed(value: Any) -> dict[TypeName, Any]:
    """The typed form of ``value``. ``None`` has no entries."""
    if isinstance(value, dict):
        return value
    return {} if value is None else {None: value}


def from_typed(values: Mapping[TypeName, Any]) -> Any:
    """The inverse of `to_typed`: the bare value if it is untyped, or else the dict."""
    return values.get(None, values)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply ``function`` to the tensors in nested dicts, lists and tuples."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to whatever nested dicts, lists and tuples hold, keeping the nesting."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def etype_tuple_to_str(c_etype: tuple[str, str, str]) -> str:
    """Join an edge type's three parts.

    >>> etype_tuple_to_str(("user", "likes", "item"))
    'user:likes:item'
    """
    if not (isinstance(c_etype, tuple) and len(c_etype) == 3 and all(isinstance(p, str) for p in c_etype)):
        raise BadValueError(f"An edge type must be (source, relation, destination), but is {c_etype!r}.")
    return CANONICAL_ETYPE_DELIMITER.join(c_etype)


def etype_str_to_tuple(c_etype: str | tuple[str, str, str]) -> tuple[str, str, str]:
    """Split an edge type into its three parts. A tuple passes through.

    >>> etype_str_to_tuple("user:likes:item")
    ('user', 'likes', 'item')
    """
    parts = c_etype.split(CANONICAL_ETYPE_DELIMITER) if isinstance(c_etype, str) else c_etype
    if not isinstance(parts, (list, tuple)) or len(parts) != 3:
        raise BadValueError(f"An edge type must look like 'source:relation:destination', but is {c_etype!r}.")
    return parts[0], parts[1], parts[2]


def seed_type_str_to_ntypes(seed_type: str, seed_size: int) -> list[str]:
    """The node type of each of the ``seed_size`` columns of a link or hyperlink.

    >>> seed_type_str_to_ntypes("user:likes:item", 2), seed_type_str_to_ntypes("user:item:item", 3)
    (['user', 'item'], ['user', 'item', 'item'])
    """
    if not isinstance(seed_type, str):
        raise BadTypeError(f"A seed type must be a string, but is {describe(seed_type)}.")
    seed_size = check_int("seed_size", seed_size, 1)
    parts = seed_type.split(CANONICAL_ETYPE_DELIMITER)
    types = parts if len(parts) == seed_size else parts[::2]
    if len(types) != seed_size:
        raise BadValueError(
            f"Seeds of type {seed_type!r} have {seed_size} columns, so the type must name {seed_size} node "
            "types, as in 'source:relation:destination' for two."
        )
    return types


def type_name(key: Any) -> Any:
    """The string form of a type, which may be given as an edge type's tuple."""
    return etype_tuple_to_str(key) if isinstance(key, tuple) else key


def ends_of(edge_type: TypeName) -> tuple[TypeName, TypeName]:
    """The source and destination types of an edge type."""
    if edge_type is None:
        return None, None
    source, _, destination = etype_str_to_tuple(edge_type)
    return source, destination


def reverse_type(edge_type: TypeName) -> TypeName:
    """``b:rev_r:a`` for ``a:r:b``: the type of its edges once they are reversed."""
    if edge_type is None:
        return None
    source, relation, destination = etype_str_to_tuple(edge_type)
    return f"{destination}:rev_{relation}:{source}"


def unreverse_type(edge_type: TypeName) -> TypeName:
    """The inverse of `reverse_type`, or ``None`` for a type whose relation does not start with ``rev_``."""
    destination, relation, source = ("", "", "") if edge_type is None else etype_str_to_tuple(edge_type)
    return f"{source}:{relation.removeprefix('rev_')}:{destination}" if relation.startswith("rev_") else None


def column_types(seed_type: TypeName, width: int) -> list[TypeName]:
    """`seed_type_str_to_ntypes`, for untyped seeds too."""
    return [None] * width if seed_type is None else [*seed_type_str_to_ntypes(seed_type, width)]


def attribute_key(key: Any) -> Any:
    """A user's key for an attribute, which is a name or ``(type, name)``, with the type as a string."""
    return (type_name(key[0]), key[1]) if isinstance(key, tuple) and len(key) == 2 else key


def of_type(name: TypeName) -> str:
    """The words that name a type in a message, if there is one."""
    return "" if name is None else f" of type {name!r}"


def unwrapped(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """``tensor``, or its values as a plain tensor if it is a wrapper subclass such as PyG's ``EdgeIndex``.

    A wrapper has no storage of its own, so a kernel that read from its address would kill the interpreter. One that
    requires gradients, or that a compiler is tracing, is left as it is: only torch's operations read those.
    """
    kind = type(tensor)
    if kind is torch.Tensor or kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return tensor
    if tensor.requires_grad or is_compiling():
        return tensor
    values, cause = tensor, None
    try:
        if hasattr(tensor, "as_tensor"):  # PyG's wrappers give their values without a copy
            values = tensor.as_tensor()
        else:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    except Exception as error:  # the subclass's own, of any type
        cause = error
    if type(values) is not torch.Tensor:
        raise BadTypeError(
            f"{name} is a {kind.__name__}, which has no storage of its own and whose values cannot be read. "
            "Pass a plain tensor that holds them."
        ) from cause
    return values


def as_tensor(name: str, value: Any, *, sparse: bool = False) -> torch.Tensor:
    """``value`` as a dense tensor (or a ``sparse`` one), sharing a NumPy array's memory where torch can."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            raise BadTypeError(f"{name} is a nested tensor, but must be a dense one. Convert with .to_padded_tensor().")
        if value.layout is not torch.strided and not sparse:
            raise BadTypeError(f"{name} has layout {value.layout}, but must be dense. Convert with .to_dense().")
        return value if type(value) is torch.Tensor else unwrapped(name, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        shareable = value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
        if not shareable:
            value = np.array(value, dtype=value.dtype.newbyteorder("="))
        if value.dtype.kind == "u" and value.itemsize > 1:  # torch can do little with these
            if value.size and value.max() >= 2**63:
                raise BadValueError(f"{name} holds {value.max()}, which does not fit a 64-bit signed integer.")
            value = value.astype(np.int64)
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise BadTypeError(f"{name} must be a tensor or an array, but is {describe(value)}.") from error


def as_ids(name: str, value: Any) -> torch.Tensor:
    """``value`` as a contiguous int32 or int64 tensor. Other integers are widened; nothing is narrowed."""
    ids = as_tensor(name, value)
    if ids.dtype not in ID_DTYPES:
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            remedy = "Turn a mask into IDs with .nonzero()[:, 0]" if ids.dtype == torch.bool else "Convert with .long()"
            raise BadTypeError(f"{name} must hold integers, but has dtype {ids.dtype}. {remedy}.")
        ids = ids.detach().long()
    return ids.contiguous()


def as_id_vector(name: str, value: Any) -> torch.Tensor:
    """`as_ids`, for a value that must have one dimension."""
    ids = as_ids(name, value)
    if ids.ndim != 1:
        raise BadValueError(f"{name} must have one dimension, but has shape {tuple(ids.shape)}.")
    return ids


def id_dtype(count: int) -> torch.dtype:
    """The narrower ID dtype that holds every number up to ``count``."""
    return torch.int32 if count < 2**31 else torch.int64
