"""Turning lists of PyG graphs into PyG batches."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    SizeOverflowError,
    check_flag,
    check_int,
    describe,
    gb_warning,
)
from gbpipes.core.types import etype_str_to_tuple
from gbpipes.kernels import streams
from gbpipes.kernels.cpu.jit import Array
from gbpipes.packing.collate import Selection, select_all
from gbpipes.packing.graph_batch import GraphBatch
from gbpipes.packing.graph_columns import EDGE, GRAPHS, NODE, Axis, Columns, end_axes
from gbpipes.packing.graph_levels import (
    RawGraph,
    SetLayout,
    UnbatchableError,
    check_indexable,
    check_known,
    check_levels,
    gather,
    infer_layout,
)
from gbpipes.packing.graph_padding import Padding
from gbpipes.packing.options import FixedSizeOptions, check_options
from gbpipes.packing.overflow import StatsDelta, count_batch, count_trimmed
from gbpipes.packing.pyg_graphs import check_keys, pyg_data, raw_graphs, store_key, to_pyg_batch
from gbpipes.packing.trim_graphs import trim
from gbpipes.padding.stats import PaddingStats, add_counts
from gbpipes.pyg.flatten import check_graph

_MASKS = ("nodes_mask", "edges_mask", "graphs_mask")


class Chosen(NamedTuple):
    """A batch's graphs, already in columns. ``model`` is a PyG original, if any, whose class the batch gets."""

    graphs: Selection
    model: Any


def make_exclude_keys(include_keys: Iterable[str], data: Any) -> tuple[str, ...]:
    """The names of the attributes of ``data`` that are not in ``include_keys``. A string is one name."""
    include_keys = [include_keys] if isinstance(include_keys, str) else include_keys
    return tuple(sorted(set(check_graph(data).keys()) - set(check_keys("include_keys", include_keys))))


class Collater:
    """Joins a list of graphs into a PyG ``Batch``, as PyG does.

    Args:
        follow_batch: Attributes that get a ``<name>_batch`` vector, with the graph of each row, and a ``<name>_ptr``.
        exclude_keys: Attributes to leave out. Names that do not exist are ignored.
    """

    _stays_on_host = False
    """Whether batches of graphs that are on a GPU are left on the host, where they are made."""

    def __init__(self, follow_batch: Iterable[str] | None = None, exclude_keys: Iterable[str] | None = None) -> None:
        self.follow_batch = check_keys("follow_batch", follow_batch)
        self.exclude_keys = check_keys("exclude_keys", exclude_keys)

    def __call__(self, graphs: Any) -> Any:
        if not isinstance(graphs, Chosen):
            try:
                graphs = self._in_columns(graphs)
            except UnbatchableError:  # such attributes cannot be padded, but PyG can join them
                self._warn_of_dropped(graphs)
                return pyg_data().Batch.from_data_list(graphs, [*self.follow_batch], [*self.exclude_keys])
        return self._to_pyg(graphs.graphs.collate(), graphs.model)

    def _warn_of_dropped(self, graphs: list[Any]) -> None:
        """PyG joins only the attributes that the first graph has."""
        first, *others = ({(store_key(store), name) for store in data.stores for name in store} for data in graphs)
        dropped = {name for own in others for _, name in own - first} - {*self.exclude_keys, "num_nodes"}
        if dropped:
            gb_warning(
                f"The attributes {sorted(dropped)} are left out of this batch, as in PyG, because its first graph "
                "lacks them. Give them to every graph, or list them in exclude_keys."
            )

    def _in_columns(self, graphs: Any) -> Chosen:
        if not isinstance(graphs, list):
            raise BadTypeError(f"{type(self).__name__} takes a list of graphs, but got {describe(graphs)}.")
        raw = list(raw_graphs(graphs, self.exclude_keys))
        return Chosen(select_all(gather(raw, self._infer_layout(raw))), graphs[0])

    def _infer_layout(self, graphs: Iterable[RawGraph]) -> SetLayout:
        return infer_layout(graphs, {}, any_level=True)  # levels differ only in padding

    def _to_pyg(self, batch: GraphBatch, model: Any, omit: Sequence[str] = ()) -> Any:
        joined = to_pyg_batch(batch, model, {"graph_ids", *self.exclude_keys, *omit}, self.follow_batch)
        if model is not None and streams.is_in_use() and not self._stays_on_host and get_worker_info() is None:
            _place_like(joined, model)
        return joined


def _place_like(batch: Any, model: Any) -> None:
    """If the graph ``model`` is on a GPU, move the batch there, but for attributes that ``model`` has on the host."""
    given = {(store_key(store), name): value for store in model.stores for name, value in store.items()}
    gpu = next((value.device for value in given.values() if streams.is_on_gpu(value)), None)
    if gpu is None:
        return
    for store in batch.stores:
        for name, value in list(store.items()):
            original = given.get((store_key(store), name))
            device = original.device if torch.is_tensor(original) else gpu
            if torch.is_tensor(value) and streams.is_gpu(device):
                store[name] = streams.uploaded(value, device)


class FixedSizeCollater(Collater):
    """Joins a list of graphs, and adds padding graphs up to fixed sizes. The list is left as it is.

    Spare nodes and edges are split evenly over the padding graphs, and padding edges loop on their graph's first
    node. Labels pad with the ordinary pad values, so a loss needs the masks. Real graphs may use every node only
    if they also use every edge, since a padding edge needs a padding node.

    Args:
        fixed_size_options: The sizes and pad values. Without an edge limit, one is derived from the first list.
        add_masks_to_batch: Add ``nodes_mask``, ``edges_mask`` and ``graphs_mask``.
        trim_nodes, trim_edges: Remove what does not fit, at random from torch's global generator, instead of
            raising. Each graph keeps at least one.
        follow_batch, exclude_keys: As for `Collater`.
        levels: As in `GraphSet.from_pyg`. The types, attributes and levels of earlier lists hold for later ones.

    Attributes:
        stats: A `PaddingStats`, for the calls made in this process.
    """

    _earlier: SetLayout | None = None

    def __init__(
        self,
        fixed_size_options: FixedSizeOptions,
        add_masks_to_batch: bool = False,
        trim_nodes: bool = False,
        trim_edges: bool = False,
        follow_batch: Iterable[str] | None = None,
        exclude_keys: Iterable[str] | None = None,
        *,
        levels: Mapping[Any, str] | None = None,
    ) -> None:
        super().__init__(follow_batch, exclude_keys)
        self.fixed_size_options = check_options("fixed_size_options", fixed_size_options)
        self.add_masks_to_batch = check_flag("add_masks_to_batch", add_masks_to_batch)
        self.trim_nodes, self.trim_edges = check_flag("trim_nodes", trim_nodes), check_flag("trim_edges", trim_edges)
        self.stats = PaddingStats()
        self._levels = check_levels(levels)
        self._padding: Padding | None = None

    def __call__(self, graphs: Any) -> Any:
        batch, delta = self._padded(graphs)
        add_counts(self.stats, delta)
        return batch

    def _infer_layout(self, graphs: Iterable[RawGraph]) -> SetLayout:
        """The layout of these graphs, consistent with that of all earlier ones."""
        earlier = self._earlier or SetLayout({}, [], [], {})
        found = infer_layout(graphs, self._levels, earlier=earlier)
        fields = {(field.owner, field.name): field for field in (*earlier.fields, *found.fields)}
        axes = dict.fromkeys(found.counts, np.zeros(0, np.int64))
        self._earlier = SetLayout(axes, [*fields.values()], [], earlier.row_types | found.row_types)
        return found

    def _settle(self, axes: Sequence[Axis], sizes: Array) -> Padding:
        """Choose the padding for graphs of these (graphs, axes) sizes."""
        types = {level: [name for kind, name in axes if kind == level] for level in (NODE, EDGE)}
        if None not in types[NODE]:
            self.fixed_size_options.to_hetero(types[NODE], map(etype_str_to_tuple, types[EDGE]))  # type: ignore[arg-type]
        self._padding = Padding(self.fixed_size_options, axes, sizes, is_even=True)
        return self._padding

    def _padded(self, graphs: Any) -> tuple[Any, StatsDelta]:
        chosen, model = graphs if isinstance(graphs, Chosen) else self._in_columns(graphs)
        padding, delta = self._padding or self._settle_on_first(chosen.columns), StatsDelta()
        padding.check_axes(chosen.columns)
        if not self._fits(chosen):
            whole = chosen.copied()
            trimmed = self._trimmed(whole, padding)
            chosen, delta["overflows"] = select_all(trimmed), 1
            count_trimmed(whole, trimmed, delta)
        count_batch(chosen.totals, padding, delta)
        batch = chosen.collate(padding)
        return self._to_pyg(batch, model, () if self.add_masks_to_batch else _MASKS), delta

    def _fits(self, graphs: Selection) -> bool:
        padding = self._padding
        assert padding is not None
        return padding.holds(graphs.totals) or not _excess(dict(zip(padding.limits, graphs.totals)), padding)

    def _settle_on_first(self, columns: Columns) -> Padding:
        check_known("levels", self._levels, columns.layout)
        check_known("pad_values", self.fixed_size_options.pad_values, columns.layout)
        if self.fixed_size_options.num_edges is None and columns.edges and get_worker_info() is not None:
            raise BadValueError("Each worker would derive an edge limit of its own. Set num_edges in the options.")
        # Later graphs may be twice as dense as any of these, and large enough to fill a batch alone.
        sizes = np.maximum(columns.sizes(), 1) * [2 if level == EDGE else 1 for level, _ in columns.offsets]
        copies = -(-self.fixed_size_options.total_num_nodes // sizes[:, :1])
        return self._settle([*columns.offsets], sizes * copies)

    def _trimmed(self, columns: Columns, padding: Padding) -> Columns:
        totals = [*columns.rows.values()]
        while True:  # trimming one type can leave edges to pad, for which another must give up a node
            excess = _excess(columns.rows, padding)
            nodes = {axis: padding.limits[axis] - 1 for axis in excess if axis[0] == NODE and self.trim_nodes}
            edges = {axis: padding.limits[axis] for axis in excess if axis[0] == EDGE and self.trim_edges}
            if GRAPHS in excess or not nodes | edges:
                break
            columns = trim(columns, nodes or edges, at_random=True)
        if _excess(columns.rows, padding):
            raise SizeOverflowError(f"{padding.excess('This batch', totals)} Raise the sizes, or turn trimming on.")
        return columns


def _excess(rows: Mapping[Axis, int], padding: Padding) -> set[Axis]:
    """The axes along which graphs do not fit, or leave no room for the padding that another axis needs."""
    spare = {axis: limit - rows[axis] for axis, limit in padding.limits.items()}
    needed = {end for (level, name), left in spare.items() if level == EDGE and left > 0 for end in end_axes(name)}
    needed |= {GRAPHS} if any(spare.values()) else set()
    return {axis for axis, left in spare.items() if left < (axis in needed)}


class CombinedBatchingCollater:
    """Collates consecutive runs of a list, and joins the results' tensors along dimension 0.

    The result is K batches stored together, not one graph: block k of each tensor is mini-batch k, with its own
    indices, so ``edge_index`` is (2K, E). ``num_nodes``, ``num_edges`` and ``num_graphs`` are the first one's.

    Args:
        collater: Makes a batch of one run.
        mini_batch_size: The length of a run. ``None`` makes the list one run.
    """

    def __init__(self, collater: Callable[[Any], Any], mini_batch_size: int | None = None) -> None:
        if not callable(collater):
            raise BadTypeError(f"collater must be callable, such as Collater(), but is {describe(collater)}.")
        self.collater = collater
        self.mini_batch_size = None if mini_batch_size is None else check_int("mini_batch_size", mini_batch_size, 1)

    def __call__(self, graphs: Sequence[Any]) -> Any:
        check_indexable("graphs", graphs)
        size = self.mini_batch_size or len(graphs)
        if not len(graphs) or len(graphs) % size:
            raise BadValueError(f"Invalid batch size: {len(graphs)} graphs are not whole mini-batches of {size}.")
        return combine([self.collater(graphs[first : first + size]) for first in range(0, len(graphs), size)])


def combine(batches: Sequence[Any]) -> Any:
    """What `CombinedBatchingCollater` makes of these PyG batches."""
    first = batches[0]
    if len(batches) == 1:
        return first
    result = copy.copy(first)
    for name in ("_slice_dict", "_inc_dict"):  # they would split the first mini-batch alone
        if hasattr(result, name):
            delattr(result, name)
    for number, store in enumerate(result.stores):
        for name, value in list(store.items()):
            parts = [batch.stores[number][name] for batch in batches]
            if isinstance(value, torch.Tensor):
                shapes = {tuple(part.shape[1:]) for part in parts}
                if len(shapes) > 1:
                    raise SizeOverflowError(
                        f"Mini-batches are joined along dimension 0, but their {name!r} differ in the other "
                        f"dimensions: {sorted(shapes)}. Pad the graphs, or use FixedSizeDataLoader."
                    )
                store[name] = torch.cat(parts)
            elif isinstance(value, list):
                store[name] = [*itertools.chain(*parts)]
    for own, original in zip(result.node_stores, first.node_stores):
        own.num_nodes = original.num_nodes
    for own, original in zip(result.edge_stores, first.edge_stores):
        own.num_edges = original.num_edges
    return result
