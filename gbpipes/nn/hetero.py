"""Modules with a part for each node or edge type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gbpipes.batch.light_block import Block
from gbpipes.batch.subgraph import SampledSubgraph
from gbpipes.core.errors import BadTypeError, UnknownNameError, check_choice, check_flag, describe
from gbpipes.nn.checks import check_size, is_pair


class HeteroGraphConv(nn.Module):
    """Applies a layer to each edge type, and combines the results for each destination type.

    An edge type is passed over if the inputs lack either of its node types. One without edges is not.

    Args:
        mods: A layer for each edge type, by relation name, triple or ``"source:relation:destination"``. Each is called
            with the type's block and the pair of its rows' and columns' features, and may get columns with no edges.
        aggregate: ``"sum"``, ``"mean"``, ``"max"``, ``"min"``, ``"stack"`` (along dimension 1), or a function of the
            list of results and the node type. The list is in the order of the sorted triples.
    """

    def __init__(self, mods: Mapping[Any, nn.Module], aggregate: Any = "sum") -> None:
        super().__init__()
        for key, module in _items("mods", mods):
            if not isinstance(module, nn.Module):
                raise BadTypeError(f"mods[{key!r}] must be a module, but is {describe(module)}.")
        self.mods = nn.ModuleDict({str(key): module for key, module in mods.items()})
        choices = "sum", "mean", "max", "min", "stack"
        self._aggregate = aggregate if callable(aggregate) else check_choice("aggregate", aggregate, choices)
        for module in self.mods.values():
            if (allow := getattr(module, "set_allow_zero_in_degree", None)) is not None:
                allow(True)

    def forward(self, g: Any, inputs: Any, mod_args: Any = None, mod_kwargs: Any = None) -> dict[str, torch.Tensor]:
        """The columns' features by node type.

        Args:
            g: A typed layer or block.
            inputs: The rows' features by node type, or a pair of dicts: the rows' and the columns'.
            mod_args, mod_kwargs: Further arguments for the layers, with keys as in ``mods``.
        """
        block = Block(g) if isinstance(g, SampledSubgraph) else g
        if not hasattr(block, "canonical_etypes"):
            raise BadTypeError(f"g must be one of batch.sampled_subgraphs or batch.blocks, but is {describe(g)}.")
        rows, columns = _rows_and_columns(block, inputs)
        self._check_extras("mod_args", mod_args, (tuple, list), block)
        self._check_extras("mod_kwargs", mod_kwargs, (Mapping,), block)
        results: dict[str, list[torch.Tensor]] = {}
        for etype in block.canonical_etypes:
            source, _, destination = etype
            if source not in rows or destination not in columns:
                continue
            key = next(iter([str(key) for key in _spellings(etype) if str(key) in self.mods]), None)
            if key is None:
                raise UnknownNameError(f"mods has no layer for the edge type {etype}. It has {list(self.mods)}.")
            pair, options = (rows[source], columns[destination]), _entry(mod_kwargs, etype, {})
            result = self.mods[key](block[etype], pair, *_entry(mod_args, etype, ()), **options)
            results.setdefault(destination, []).append(result)
        return {name: self._combine(results[name], name) for name in block.dsttypes if name in results}

    def _check_extras(self, name: str, given: Any, kinds: tuple[type, ...], block: Any) -> None:
        """Refuse further arguments that no layer would get, or that would be unpacked into something else."""
        if given is None:
            return
        known = [key for etype in block.canonical_etypes for key in _spellings(etype)]
        entries = _items(name, given)
        if entries and not any(key in known or str(key) in self.mods for key, _ in entries):
            raise UnknownNameError(f"{name} must be a dict by edge type, from {list(self.mods)}, but has {[*given]}.")
        for key, value in entries:
            if not isinstance(value, kinds):
                wanted = "a tuple of arguments" if tuple in kinds else "a dict of arguments by name"
                raise BadTypeError(f"{name}[{key!r}] must be {wanted}, but is {describe(value)}.")

    def _combine(self, parts: list[torch.Tensor], node_type: str) -> Any:
        if callable(self._aggregate):
            return self._aggregate(parts, node_type)
        if self._aggregate == "stack":
            return torch.stack(parts, 1)
        if self._aggregate in ("max", "min"):
            return getattr(torch.stack(parts), self._aggregate)(0).values
        total = sum(parts[1:], parts[0])
        return total / len(parts) if self._aggregate == "mean" else total


class HeteroEmbedding(nn.Module):
    """A ``torch.nn.Embedding`` for each type.

    Args:
        num_embeddings: The number of rows by type.
        embedding_dim: The width of all of them.
    """

    def __init__(self, num_embeddings: Mapping[Any, int], embedding_dim: int) -> None:
        super().__init__()
        width, counts = check_size("embedding_dim", embedding_dim), _items("num_embeddings", num_embeddings)
        self._types = [key for key, _ in counts]
        self.embeds = nn.ModuleDict(
            {str(key): nn.Embedding(check_size(f"num_embeddings[{key!r}]", count), width) for key, count in counts}
        )

    @property
    def weight(self) -> dict[Any, Any]:
        """The tables by type."""
        return {key: self.embeds[str(key)].weight for key in self._types}

    def reset_parameters(self) -> None:
        """Draw Glorot's uniform weights. A new module has torch's normal ones, as in DGL."""
        for table in self.weight.values():
            nn.init.xavier_uniform_(table)

    def forward(self, input_ids: Mapping[Any, torch.Tensor]) -> dict[Any, torch.Tensor]:
        """The rows at the IDs, by type."""
        return {key: _part(self.embeds, key)(ids) for key, ids in _tensors("input_ids", input_ids)}


class HeteroLinear(nn.Module):
    """A ``torch.nn.Linear`` for each type.

    Args:
        in_size: The width of the input by type.
        out_size: The width of every output.
        bias: Add a learned bias.
    """

    def __init__(self, in_size: Mapping[Any, int], out_size: int, bias: bool = True) -> None:
        super().__init__()
        width, bias = check_size("out_size", out_size), check_flag("bias", bias)
        sizes = {str(key): check_size(f"in_size[{key!r}]", size) for key, size in _items("in_size", in_size)}
        self.linears = nn.ModuleDict({key: nn.Linear(size, width, bias) for key, size in sizes.items()})

    def forward(self, feat: Mapping[Any, torch.Tensor]) -> dict[Any, torch.Tensor]:
        """The mapped features, by type."""
        return {key: _part(self.linears, key)(x) for key, x in _tensors("feat", feat)}


def _items(name: str, value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(value, (Mapping, nn.ModuleDict)):
        raise BadTypeError(f"{name} must be a dict by type, but is {describe(value)}.")
    return list(value.items())


def _tensors(name: str, value: Any) -> list[tuple[Any, torch.Tensor]]:
    entries = _items(name, value)
    for key, tensor in entries:
        if not isinstance(tensor, torch.Tensor):
            raise BadTypeError(f"{name}[{key!r}] must be a tensor, but is {describe(tensor)}.")
    return entries


def _part(modules: nn.ModuleDict, key: Any) -> nn.Module:
    if str(key) not in modules:
        raise UnknownNameError(f"This module has no type {key!r}. It has {list(modules)}.")
    return modules[str(key)]


def _spellings(etype: tuple[str, str, str]) -> list[Any]:
    return [etype, ":".join(etype), etype[1]]


def _entry(given: Any, etype: tuple[str, str, str], default: Any) -> Any:
    return next(iter([given[key] for key in _spellings(etype) if given is not None and key in given]), default)


def _rows_and_columns(block: Any, inputs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    rows = dict(_items("inputs", inputs[0] if is_pair(inputs) else inputs))
    if rows and not any(name in block.srctypes or name in block.dsttypes for name in rows):
        raise UnknownNameError(
            f"inputs must be a dict by node type, from {block.srctypes}, but has {list(rows)}. From a batch, take "
            "{node_type: x for (node_type, name), x in batch.node_features.items()}."
        )
    if is_pair(inputs):
        return rows, dict(_items("inputs", inputs[1]))
    return rows, {name: x[: block.num_dst_nodes(name)] for name, x in rows.items() if name in block.dsttypes}
