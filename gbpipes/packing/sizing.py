"""Choosing fixed sizes from the sizes of graphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gbpipes.core.errors import BadValueError, check_fits_memory
from gbpipes.core.types import to_typed
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.packing import best_fit
from gbpipes.kernels.cpu.random import permutation
from gbpipes.packing.graph_batch import GraphBatch
from gbpipes.packing.graph_columns import EDGE, GRAPHS, NODE, Axis
from gbpipes.packing.graph_levels import check_iterable
from gbpipes.packing.graph_set import GraphSet, graph_axes, graph_sizes, without_subset
from gbpipes.packing.options import FixedSizeOptions, options_for
from gbpipes.padding.calibrate import SIGMAS

_TRIAL_GRAPHS = 20_000
_TRIAL_PACKS = 400  # enough that the last, partly filled pack does not decide
_EDGE_SLACKS = (0.98, 1.0, 1.01, 1.02, 1.04, 1.08)


def measure(dataset: Any, progress: bool = False) -> tuple[tuple[Axis, ...], Array]:
    """The axes of a `GraphSet` or a PyG dataset, and each graph's rows along them."""
    dataset = without_subset(dataset)
    if not isinstance(dataset, GraphSet):
        check_iterable("dataset", dataset)
        if progress:
            from tqdm.auto import tqdm

            dataset = tqdm(dataset, desc="Measuring graphs", unit="graph")
        return _table(map(_totals, dataset))
    if not len(dataset):
        raise BadValueError("The set has no graphs from which to take sizes.")
    return graph_axes(dataset), graph_sizes(dataset)


def worst_case_options(axes: Sequence[Axis], sizes: Array, slots: int) -> FixedSizeOptions:
    """Sizes for the largest graph in every slot but the padding graph's."""
    return options_for(dict(zip(axes, sizes.max(0) * (slots - 1) + 1)))


def largest_of_loader(loader: Iterable[Any], count: int) -> FixedSizeOptions:
    """Sizes for the largest of ``count`` batches."""
    check_iterable("loader", loader)
    check_fits_memory(256 * count, f"The sizes of {count} batches", "Lower sample_limit.")

    def batches() -> Iterator[dict[Axis, int]]:
        empty = False
        while not empty:
            empty = True
            for batch in loader:
                empty = False
                yield _totals(batch)

    axes, totals = _table(itertools.islice(batches(), count))
    return options_for(dict(zip(axes, totals.max(0) + 1)))


def worst_case(sizes: Array, batch_size: int) -> Array:
    """The most rows that ``batch_size`` different graphs have along each axis."""
    skipped = len(sizes) - batch_size
    return (np.partition(sizes, skipped, 0)[skipped:] if skipped > 0 else sizes).sum(0)


def likely_case(sizes: Array, batch_size: int) -> Array:
    """For each axis, a number of rows that a random batch of these graphs hardly ever exceeds.

    The tail of graph sizes is long, so beside mean + 6σ there is room for the largest graph among usual ones.
    """
    mean, spread = sizes.mean(0), sizes.std(0)
    normal = batch_size * mean + SIGMAS * spread * math.sqrt(batch_size)
    with_largest = sizes.max(0) + (batch_size - 1) * mean + 3 * spread * math.sqrt(batch_size - 1)
    return np.ceil(np.maximum(normal, with_largest)).astype(np.int64)


def least_wasteful(axes: Sequence[Axis], sizes: Array, graphs_per_pack: float | None) -> FixedSizeOptions:
    """Plan a sample of the graphs under a grid of limits, and return those that fill best."""
    mean, largest = sizes.mean(0), sizes.max(0)
    levels = [np.array([axis[0] == level for axis in axes]) for level in (NODE, EDGE)]
    if graphs_per_pack is None:
        # The usual graphs that the largest is worth. By a type or level that most graphs lack, it would be nearly all.
        by_level = [sizes[:, level].sum(1) for level in levels]
        least = max((float(rows.max() / rows.mean()) for rows in by_level if np.median(rows)), default=1.0)
        scales = least * np.linspace(0.9, 4, 32)
    else:
        scales = min(graphs_per_pack, len(sizes)) * np.linspace(0.9, 1.1, 9)
    sample = permutation(0, len(sizes)).numpy()[: max(_TRIAL_GRAPHS, int(_TRIAL_PACKS * scales[-1]))]
    totals = sizes[sample].sum(0)
    rooms = {
        (*np.maximum(largest, np.ceil(mean * scale * np.where(levels[1], slack, 1)))[:-1].astype(np.int64), len(sample))
        for scale in scales
        for slack in _EDGE_SLACKS
    }

    def trial(room: tuple[int, ...]) -> tuple[float, Array]:
        graphs = np.diff(best_fit(sizes, np.array(room, np.int64), sample).bounds)
        slots = (np.array(room, np.int64) + 1) * len(graphs)
        fill = sum(totals[level].sum() / slots[level].sum() for level in levels if level.any())
        return fill, np.array([*room[:-1], graphs.max()], np.int64)

    _, room = max(map(trial, sorted(rooms)), key=lambda result: result[0])
    return options_for(dict(zip(axes, room + 1)))


def _totals(graph: Any) -> dict[Axis, int]:
    """The rows of a graph or a batch, ours or PyG's."""
    if isinstance(graph, GraphBatch):
        batch = graph.unstack()[0]
        nodes = {name: len(numbers) for name, numbers in to_typed(batch.batch).items()}
        edges = to_typed(batch.edge_index)
    else:
        from gbpipes.packing.pyg_graphs import structure_of

        nodes, edges = structure_of(graph)
    return {
        **{(NODE, name): count for name, count in nodes.items()},
        **{(EDGE, name): ends.shape[1] for name, ends in edges.items()},
        GRAPHS: getattr(graph, "num_graphs", 1),
    }


def _table(rows: Iterable[dict[Axis, int]]) -> tuple[tuple[Axis, ...], Array]:
    found = list(rows)
    if not found:
        raise BadValueError("There are no graphs from which to take sizes.")
    axes = sorted(dict.fromkeys(itertools.chain(*found)), key=lambda axis: (axis == GRAPHS, axis[0] == EDGE))
    return tuple(axes), np.array([[row.get(axis, 0) for axis in axes] for row in found], np.int64)
