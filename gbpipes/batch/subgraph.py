"""One sampled layer."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    UnknownNameError,
    check_fits_memory,
    check_flag,
    check_int,
    describe,
)
from gbpipes.core.finished import as_requested
from gbpipes.core.lightning import visible_to_lightning
from gbpipes.core.record import Record, storable
from gbpipes.core.types import (
    TypeName,
    as_ids,
    as_tensor,
    ends_of,
    etype_str_to_tuple,
    etype_tuple_to_str,
    to_typed,
)
from gbpipes.kernels import cpu


@dataclasses.dataclass(repr=False)
class CSCFormatBase(Record):
    """Edges by destination: column ``c`` has the sources ``indices[indptr[c]:indptr[c + 1]]``."""

    indptr: torch.Tensor = None  # type: ignore[assignment]
    indices: torch.Tensor = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.indptr is None or self.indices is None or not getattr(self.indptr, "is_cpu", True):
            return  # reading a GPU's tensor would stall it
        if len(self.indptr) == 0 or self.indptr[-1] != len(self.indices):
            end = f"ends at {int(self.indptr[-1])}" if len(self.indptr) else "is empty"
            raise BadValueError(f"indptr must end at len(indices), which is {len(self.indices)}, but {end}.")

    def __getstate__(self) -> dict[str, Any]:
        return storable(self)


class PyGLayerData(NamedTuple):
    """A layer as PyG's bipartite convolutions take it: ``conv(x, edge_index, size=size)``."""

    x: Any
    edge_index: Any
    size: Any


@visible_to_lightning
class SampledSubgraph(Record):
    """The edges that one hop sampled, from its *rows* (sources) to its *columns* (the hop's seeds).

    Each attribute is a tensor, or on a typed graph a dict by node or edge type.

    Attributes:
        sampled_csc: The edges. In a batch's layers ``indices`` are compacted IDs, which are positions in the rows;
            from a graph's own methods they are graph IDs.
        original_column_node_ids: (columns,) graph IDs.
        original_row_node_ids: (rows,) graph IDs. The real columns come first.
        original_edge_ids: (edges,) edge IDs.
        edges_mask, rows_mask, columns_mask: After padding, ``True`` where the entry is real.
    """

    __slots__ = ("_block",)  # the block is no attribute: it is not copied, moved or pickled with the layer
    _block: Any

    sampled_csc: Any = None
    original_column_node_ids: Any = None
    original_row_node_ids: Any = None
    original_edge_ids: Any = None
    edges_mask: Any = None
    rows_mask: Any = None
    columns_mask: Any = None

    _static = ("_ids_are_positions", "_out_edges", "_by_walks")  # `Layer`'s flags, where they are true

    def __getstate__(self) -> dict[str, Any]:
        return storable(self)

    def exclude_edges(self, edges: Any, assume_num_node_within_int32: bool = True, async_op: bool = False) -> Any:
        """A copy without every edge whose (source, destination), in graph IDs, is listed in ``edges``.

        The other edges keep their order, and rows and columns stay as they are.

        Args:
            edges: (N, 2) pairs or ``(sources, destinations)``, or a dict of those by edge type.
            assume_num_node_within_int32: Has no effect: IDs of any size are compared in full.
            async_op: Return an object whose ``wait()`` gives the result.
        """
        from gbpipes.batch.exclusion import exclude_edges

        result = exclude_edges(self, edges)
        return as_requested(result, async_op)

    def to_pyg(self, x: Any) -> PyGLayerData:
        """The layer as ``((x, x[:columns]), edge_index, (len(x), columns))``, with dicts if ``x`` is a dict.

        ``edge_index`` is int64 and in CSC order. No shape depends on a tensor's values, so this compiles.
        For ``HeteroConv``, use `to_pyg_hetero`.
        """
        if not isinstance(x, dict if isinstance(self.sampled_csc, dict) else torch.Tensor):
            wanted = "a dict by node type" if isinstance(self.sampled_csc, dict) else "a tensor"
            raise BadTypeError(f"x must be {wanted} for this layer, but is {describe(x)}.")
        if not isinstance(x, dict):
            columns = self.sampled_csc.indptr.shape[0] - 1
            return PyGLayerData((x, x[:columns]), edge_index_of(self.sampled_csc), (x.shape[0], columns))
        if any(isinstance(key, tuple) for key in x) and not any(isinstance(key, str) for key in x):
            raise UnknownNameError(
                f"x must be a dict by node type, but has the keys {list(x)}. Give node_features to to_pyg_hetero."
            )
        targets, edge_index, sizes = {}, {}, {}
        for edge_type, csc in self.sampled_csc.items():
            source, _, destination = etype_str_to_tuple(edge_type)
            if source not in x or destination not in x:
                raise UnknownNameError(f"x needs both node types of {edge_type!r}, but has {list(x)}.")
            columns = csc.indptr.shape[0] - 1
            targets[destination] = x[destination][:columns]
            edge_index[edge_type], sizes[edge_type] = edge_index_of(csc), (x[source].shape[0], columns)
        return PyGLayerData((x, targets), edge_index, sizes)

    def to_pyg_hetero(
        self, x: Any, *, name: str | None = None, edge_types: Any = None, sparse: bool = False
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """A typed layer as the arguments of PyG's ``HeteroConv``: ``x = conv(*layer.to_pyg_hetero(x))``.

        Both dicts are keyed by ``(source, relation, destination)``. The first has the features of each edge type's
        rows and columns, and the second its ``edge_index``.

        Args:
            x: ``batch.node_features``, or a dict by node type such as the result of the layer before.
            name: The feature to take from ``node_features``, if a type has several.
            edge_types: The edge types to give, if not all. Each needs features for both of its ends.
            sparse: Give the matrices of `to_sparse` in place of ``edge_index``.
        """
        if not isinstance(self.sampled_csc, dict):
            raise BadTypeError("to_pyg_hetero needs a typed layer, but this one has no types. Use to_pyg.")
        features, pairs, edges = _by_node_type(x, name), {}, {}
        if isinstance(edge_types, str) or not isinstance(edge_types, (Iterable, type(None))):
            raise BadTypeError(f"edge_types must be a list of edge types, but is {describe(edge_types)}.")
        sparse = check_flag("sparse", sparse)
        for given in self.sampled_csc if edge_types is None else edge_types:
            source, _, destination = triple = etype_str_to_tuple(given)
            csc = self.sampled_csc.get(etype_tuple_to_str(triple))
            if csc is None:
                raise UnknownNameError(f"edge_types has {given!r}, but the layer has only {list(self.sampled_csc)}.")
            if source not in features or destination not in features:
                raise UnknownNameError(
                    f"x needs both node types of {given!r}, but has {list(features)}. Add them, or leave that edge "
                    "type out with edge_types."
                )
            pairs[triple] = features[source], features[destination][: csc.indptr.shape[0] - 1]
            rows, dtype = features[source].shape[0], features[source].dtype
            edges[triple] = _matrix(csc, rows, dtype) if sparse else edge_index_of(csc)
        return pairs, edges

    def to_sparse(self, *, dtype: torch.dtype = torch.float32) -> Any:
        """The layer as a (columns, rows) CSR matrix of ones, which PyG's layers take in place of ``edge_index``.

        ``conv((x, x[: len(matrix)]), matrix)`` then makes no tensor with a row for each edge, in layers that have a
        fused path, such as ``SAGEConv``. Entries are in the edges' order, and parallel edges are separate entries.
        A typed layer gives a dict by ``(source, relation, destination)``.

        Args:
            dtype: That of the ones, which must be that of the features.
        """
        if self.original_row_node_ids is None:
            raise BadValueError(
                "to_sparse needs the layer's rows, but it has no original_row_node_ids. Compact it first, as "
                "compact_per_layer does."
            )
        if not isinstance(dtype, torch.dtype):
            raise BadTypeError(f"dtype must be a torch dtype, but is {describe(dtype)}.")
        rows, _ = node_counts(self)
        matrices = {key: _matrix(csc, rows[ends_of(key)[0]], dtype) for key, csc in to_typed(self.sampled_csc).items()}
        return matrices[None] if None in matrices else {etype_str_to_tuple(str(key)): m for key, m in matrices.items()}


@visible_to_lightning
@dataclasses.dataclass(repr=False)
class SampledSubgraphImpl(SampledSubgraph):
    """The `SampledSubgraph` that samplers make."""

    sampled_csc: Any = None
    original_column_node_ids: Any = None
    original_row_node_ids: Any = None
    original_edge_ids: Any = None

    def __post_init__(self) -> None:
        for edge_type in self.sampled_csc if isinstance(self.sampled_csc, dict) else ():
            if not isinstance(edge_type, str):
                raise BadTypeError(f"The keys of sampled_csc must be strings, but one is {edge_type!r}.")
            etype_str_to_tuple(edge_type)


def node_counts(layer: SampledSubgraph) -> tuple[dict[TypeName, int], dict[TypeName, int]]:
    """The numbers of rows and of columns of a compacted layer, by node type."""
    rows = {key: ids.shape[0] for key, ids in to_typed(layer.original_row_node_ids).items()}
    columns = {key: ids.shape[0] for key, ids in to_typed(layer.original_column_node_ids).items()}
    for name, csc in to_typed(layer.sampled_csc).items():
        source, destination = ends_of(name)
        rows.setdefault(source, 0)
        columns.setdefault(destination, csc.indptr.shape[0] - 1)
    return rows, columns


def _by_node_type(x: Any, name: str | None) -> dict[str, torch.Tensor]:
    """One tensor for each node type, from a dict by type or by ``(type, name)``."""
    if not isinstance(x, Mapping):
        raise BadTypeError(f"x must be node_features or a dict by node type, but is {describe(x)}.")
    if not isinstance(name, (str, type(None))):
        raise BadTypeError(f"name must be the name of a feature, but is {describe(name)}.")
    features = {}
    for key, value in x.items():
        kind, own = key if isinstance(key, tuple) and len(key) == 2 else (key, name)
        if name is not None and own != name:
            continue
        if kind in features:
            raise BadValueError(f"x has several features of the type {kind!r}: {list(x)}. Choose one with name.")
        if not isinstance(value, torch.Tensor):
            raise BadTypeError(f"x[{key!r}] must be a tensor, but is {describe(value)}.")
        features[kind] = value
    return features


def _matrix(csc: CSCFormatBase, num_rows: int, dtype: torch.dtype) -> torch.Tensor:
    indptr, indices = csc.indptr.long().contiguous(), csc.indices.long().contiguous()
    if indices.is_cpu:  # torch's own check refuses parallel edges, and reading a GPU's tensor would stall it
        cpu.check_ids(indices, num_rows, "Row")
        if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
            raise BadValueError(f"indptr must rise from 0 to len(indices), which is {len(indices)}, but is {indptr}.")
    _use_up_beta_warning()
    ones = torch.ones(indices.shape[0], dtype=dtype, device=indices.device)
    return torch.sparse_csr_tensor(indptr, indices, ones, (indptr.shape[0] - 1, num_rows), check_invariants=False)


@functools.cache
def _use_up_beta_warning() -> None:
    """torch warns that CSR tensors are in beta, once in a process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def edge_index_of(csc: CSCFormatBase) -> torch.Tensor:
    """(2, edges) int64 sources and columns."""
    columns = torch.repeat_interleave(csc.indptr.diff().long(), output_size=csc.indices.shape[0])
    return torch.stack([csc.indices.long(), columns])


def expand_indptr(
    indptr: torch.Tensor,
    dtype: torch.dtype | None = None,
    node_ids: torch.Tensor | None = None,
    output_size: int | None = None,
) -> torch.Tensor:
    """The column of each edge, or that column's entry in ``node_ids``.

    ``dtype`` defaults to that of ``node_ids``, or else of ``indptr``. Giving the number of edges as
    ``output_size`` spares a GPU from reporting it.

    >>> expand_indptr(torch.tensor([0, 2, 2, 3]), node_ids=torch.tensor([7, 8, 9])).tolist()
    [7, 7, 9]
    """
    indptr = as_ids("indptr", indptr)
    node_ids = None if node_ids is None else as_tensor("node_ids", node_ids)
    if indptr.ndim != 1 or len(indptr) == 0 or (node_ids is not None and node_ids.shape[:1] != (len(indptr) - 1,)):
        raise BadValueError(
            f"indptr must be a vector with one entry more than there are columns or node_ids, but is "
            f"{describe(indptr)} and node_ids is {describe(node_ids)}."
        )
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise BadTypeError(f"dtype must be a torch dtype, but is {describe(dtype)}.")
    output_size = None if output_size is None else check_int("output_size", output_size, 0)
    if indptr.is_cpu:  # reading a GPU's tensor would stall it
        if indptr[0] < 0 or (indptr[1:] < indptr[:-1]).any():
            raise BadValueError(f"indptr must not be negative or decrease, but is {indptr}.")
        count = int(indptr[-1]) - int(indptr[0])
        if output_size not in (None, count):
            raise BadValueError(f"output_size is {output_size}, but indptr spans {count} edges.")
        check_fits_memory(count * indptr.element_size(), f"The columns of {count:,} edges", "Check indptr.")
    columns = torch.repeat_interleave(indptr.diff(), output_size=output_size)
    values = columns if node_ids is None else node_ids[columns]
    return values if dtype is None else values.to(dtype)
