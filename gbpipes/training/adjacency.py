"""The edges of whatever message passing is given: a layer, a block, a graph or a CSC."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import torch

from gbpipes.batch.light_block import Block
from gbpipes.batch.subgraph import CSCFormatBase, SampledSubgraph
from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.types import ID_DTYPES, TypeName, ends_of, to_typed, unwrapped
from gbpipes.graph.fused import FusedCSCSamplingGraph

whole_out_degrees: contextvars.ContextVar[Callable[[torch.Tensor], torch.Tensor | None] | None]
whole_out_degrees = contextvars.ContextVar("whole_out_degrees", default=None)
"""During layer-wise inference: from a batch's ``indices``, the out-degree of each edge's source over all batches."""


class Adjacency:
    """The edges of one type, from rows (sources) to columns (destinations).

    Attributes:
        indptr, indices: The CSC.
        num_rows: The number of rows, where the layer says.
        columns_come_first: Whether column ``c`` is known to be the node of row ``c``.
        edge_numbers: The caller's number for each of the CSC's edges, if that is not its position.
        columns_mask: After padding, ``True`` for real columns.
    """

    def __init__(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        num_rows: int | None = None,
        columns_come_first: bool = False,
        edge_numbers: torch.Tensor | None = None,
        columns_mask: torch.Tensor | None = None,
    ) -> None:
        self.indptr, self.indices, self.num_rows, self.num_columns = indptr, indices, num_rows, indptr.shape[0] - 1
        self.columns_come_first, self.edge_numbers, self.columns_mask = columns_come_first, edge_numbers, columns_mask

    def at_rows(self, name: str, value: Any) -> torch.Tensor:
        """``value``, if it is a float tensor with an entry for each row."""
        tensor = self._tensor(name, value)
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise BadTypeError(f"{name} must hold floats of 16 bits or more, but is {describe(tensor)}.")
        if self.num_rows is not None and tensor.shape[0] != self.num_rows:
            raise BadValueError(
                f"{name} must have an entry for each of the layer's {self.num_rows} rows, but is {describe(tensor)}. "
                "A batch's features go to its first layer, and each layer's output to the next."
            )
        return tensor

    def at_edges(self, name: str, value: Any) -> torch.Tensor:
        """``value``, which has an entry for each edge, in the CSC's order."""
        tensor, count = self._tensor(name, value), self.indices.shape[0]
        if tensor.shape[0] != count or tensor.is_complex():
            raise BadValueError(f"{name} must have real numbers for each of {count} edges, but is {describe(tensor)}.")
        return tensor if self.edge_numbers is None else tensor.index_select(0, self.edge_numbers)

    def in_callers_order(self, values: torch.Tensor) -> torch.Tensor:
        """Undo `at_edges`."""
        if self.edge_numbers is None:
            return values
        return torch.empty_like(values).index_copy(0, self.edge_numbers.long(), values)

    def _tensor(self, name: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.ndim == 0:
            raise BadTypeError(f"{name} must be a dense tensor with at least one dimension, but is {describe(value)}.")
        if value.device != self.indptr.device:
            raise BadValueError(f"{name} is on {value.device}, but the layer is on {self.indptr.device}.")
        return value


def adjacencies_of(layer: Any) -> dict[TypeName, Adjacency]:
    """Each edge type's `Adjacency`. The key of an untyped layer's is ``None``."""
    layer = layer.layer if isinstance(layer, Block) else layer
    if isinstance(layer, SampledSubgraph):
        return {name: _of_layer(layer, name, csc) for name, csc in to_typed(layer.sampled_csc).items()}
    if isinstance(layer, dict):
        return {name: _of_csc(csc) for name, csc in layer.items()}
    if isinstance(layer, FusedCSCSamplingGraph) and not isinstance(layer.num_nodes, dict):
        return {None: Adjacency(layer.csc_indptr, layer.indices, layer.total_num_nodes, True)}
    if hasattr(layer, "adj_tensors"):  # DGL's, recognised without importing it
        return {
            None if etype[1] == "_E" else ":".join(etype): _of_dgl(layer, etype) for etype in layer.canonical_etypes
        }
    return {None: _of_csc(layer)}


def adjacency_of(layer: Any) -> Adjacency:
    """The `Adjacency` of a layer that has one edge type."""
    found = adjacencies_of(layer)
    if len(found) != 1:
        raise BadValueError(
            f"This takes a layer with one edge type, but got {list(found)}. Use HeteroGraphConv, or pass "
            "layer.sampled_csc[edge_type]."
        )
    return next(iter(found.values()))


def _of_layer(layer: SampledSubgraph, name: TypeName, csc: Any) -> Adjacency:
    source, destination = ends_of(name)
    rows, mask = to_typed(layer.original_row_node_ids).get(source), to_typed(layer.columns_mask).get(destination)
    edges = _of_csc(csc)
    if rows is None:  # not compacted, so the indices are graph IDs
        return edges
    return Adjacency(edges.indptr, edges.indices, rows.shape[0], source == destination, None, mask)


def _of_dgl(graph: Any, etype: tuple[str, str, str]) -> Adjacency:
    indptr, indices, numbers = graph.adj_tensors("csc", etype)
    same = etype[0] == etype[2]
    numbers, mask = numbers if len(numbers) else None, getattr(graph, "columns_mask", None)
    return Adjacency(indptr, indices, graph.num_src_nodes(etype[0]), same, numbers, mask)


def _of_csc(csc: Any) -> Adjacency:
    if not isinstance(csc, CSCFormatBase):
        raise BadTypeError(
            "layer must be one of batch.sampled_subgraphs or batch.blocks, a CSCFormatBase or an untyped graph, but is "
            f"{describe(csc)}."
        )
    indptr, indices = csc.indptr, csc.indices
    for name, ids in (("indptr", indptr), ("indices", indices)):
        if not isinstance(ids, torch.Tensor) or ids.dtype not in ID_DTYPES or ids.ndim != 1:
            raise BadTypeError(f"A layer's {name} must be an int32 or int64 vector, but is {describe(ids)}.")
    if indptr.shape[0] == 0 or indptr.device != indices.device:
        raise BadValueError(f"indptr must start with 0 and be on the device of indices, but is {indptr}.")
    return Adjacency(unwrapped("indptr", indptr), unwrapped("indices", indices))
