"""Giving PyG's batches one shape. Each hop's nodes and edges are padded apart, so ``trim_to_layer`` still works.

A *segment* is the nodes that one hop adds, or the seeds, or one hop's edges. Padding edges and padded links point
at the padding nodes of the first hop's segment, which no trimming removes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gbpipes.core.errors import BadValueError, SizeOverflowError
from gbpipes.core.types import from_typed, of_type, to_typed, type_name
from gbpipes.kernels.cpu.buffers import empty_array
from gbpipes.kernels.cpu.jit import Array
from gbpipes.padding.calibrate import safe_size
from gbpipes.padding.rows import label_padding
from gbpipes.padding.sizes import GROWTH, FixedSizes
from gbpipes.pyg.graph_input import Key, node_types_of
from gbpipes.pyg.neighbor_sampler import Subgraph

Lengths = dict[Key, list[int]]
"""By node or edge type, the length of each segment."""


class Masks(NamedTuple):
    """``True`` for the real entries of a padded `Subgraph`."""

    nodes: dict[Key, torch.Tensor]
    edges: dict[Key, torch.Tensor]
    seeds: torch.Tensor


class Segments(NamedTuple):
    """The lengths of a batch, or the slots that it is padded to."""

    nodes: Lengths
    edges: Lengths
    inputs: int


def segments_of(subgraph: Subgraph, seed_type: Key) -> Segments:
    """A batch's lengths. Without counts by hop, it has one hop, which holds all but the seed nodes."""
    inputs = len(subgraph.metadata[0])
    nodes, edges = subgraph.num_sampled_nodes, subgraph.num_sampled_edges
    if nodes is None or edges is None or min(map(len, nodes.values())) < 2:
        seeds = {seed_type: inputs} if len(subgraph.metadata) == 2 else {}
        nodes = {key: [seeds.get(key, 0), len(ids) - seeds.get(key, 0)] for key, ids in subgraph.node.items()}
        edges = {key: [ends.shape[1]] for key, ends in subgraph.edge_index.items()}
    return Segments(nodes, edges, inputs)


def likely_sizes(batches: Sequence[Segments], batch_size: int, seed_type: Key, links: bool) -> FixedSizes:
    """Sizes that a batch overflows very rarely, if it has as many inputs as some of ``batches``."""
    groups = [[batch for batch in batches if batch.inputs == count] for count in {batch.inputs for batch in batches}]

    def slots(axis: int, key: Key) -> list[int]:
        sizes = [[*map(safe_size, zip(*(batch[axis][key] for batch in group)))] for group in groups]  # type: ignore[index]
        return [-(-max(own) // 8) * 8 for own in zip(*sizes)]

    nodes, edges = {key: slots(0, key) for key in batches[0].nodes}, {key: slots(1, key) for key in batches[0].edges}
    for key, own in nodes.items():
        own[0] = batch_size if key == seed_type and not links else max(own[0], 1)
        own[1] += 8 + min(sum(own) // 256 * 8, 56)  # several padding nodes keep the padding edges off one hot row
    hops = len(next(iter(nodes.values()))) - 1
    return FixedSizes(
        [from_typed({key: sum(own[: i + 1]) for key, own in nodes.items()}) for i in range(hops, -1, -1)],
        [from_typed({type_name(key): own[i] for key, own in edges.items()}) for i in range(hops - 1, -1, -1)],
        batch_size,
    )


def slots_of(sizes: FixedSizes, like: Segments, seed_type: Key, links: bool) -> Segments:
    """``sizes`` for batches with the types and hops of ``like``."""
    totals, edges = [*map(to_typed, sizes.nodes[::-1])], [*map(to_typed, sizes.edges[::-1])]
    hops = len(next(iter(like.nodes.values()))) - 1
    names = {key: type_name(key) for key in like.edges}
    if (
        len(edges) != hops
        or totals[0].keys() != like.nodes.keys()
        or any(set(own) != {*names.values()} for own in edges)
    ):
        raise BadValueError(
            f"The sizes must have {hops} layers, the node types {list(like.nodes)} and the edge types "
            f"{list(names.values())}, but are {sizes}. Pass sizes='auto', or another such loader's sizes."
        )
    nodes = {key: np.diff([0, *(total[key] for total in totals)]).tolist() for key in like.nodes}
    if links and not isinstance(sizes.seeds, int):
        raise BadValueError(
            f"The sizes of a link loader need seeds, the most links in a batch, but have {sizes.seeds}."
        )
    inputs = sizes.seeds if links else nodes[seed_type][0]
    return Segments(nodes, {key: [own[name] for own in edges] for key, name in names.items()}, inputs)


def fitted(slots: Segments, real: Segments, seed_type: Key, links: bool, may_grow: bool) -> Segments:
    """``slots`` if the batch fits, and otherwise all of them times the least power of 1.25 with which it does."""
    nodes = {key: [own[0], own[1] + 1, *own[2:]] for key, own in real.nodes.items()}
    ratio = 1.0
    for kind, needed, held in (("nodes", nodes, slots.nodes), ("edges", real.edges, slots.edges)):
        for key, own in needed.items():
            for hop, (count, most) in enumerate(zip(own, held[key])):
                if count > most and not may_grow:
                    raise SizeOverflowError(
                        f"A batch needs {count} slots for entry {hop} of num_sampled_{kind}{of_type(key)}, but the "
                        f"fixed sizes have {most}. Raise the sizes, or pass on_overflow='grow'."
                    )
                ratio = max(ratio, count / max(most, 0.5))
    if real.inputs > slots.inputs and not may_grow:
        raise SizeOverflowError(
            f"A batch has {real.inputs} links, but the fixed sizes have {slots.inputs}. Raise them."
        )
    if ratio == 1 and real.inputs <= slots.inputs:
        return slots
    factor = next(GROWTH**k for k in itertools.count(1) if GROWTH**k >= ratio)
    grown = [{key: [math.ceil(max(n, 0.5) * factor) for n in own] for key, own in held.items()} for held in slots[:2]]
    inputs = max(slots.inputs, real.inputs)
    if not links:
        grown[0][seed_type][0] = inputs
    return Segments(grown[0], grown[1], inputs)


def pad(subgraph: Subgraph, real: Segments, slots: Segments, seed_type: Key, amount: float) -> tuple[Subgraph, Masks]:
    """Pad a batch that fits. ``amount`` is the number of negatives for each link."""
    node_masks = {key: _mask(own, slots.nodes[key]) for key, own in real.nodes.items()}
    edge_masks = {key: _mask(own, slots.edges[key]) for key, own in real.edges.items()}
    places = {key: np.flatnonzero(mask) for key, mask in node_masks.items()}
    spare = {key: np.arange(own[0] + real.nodes[key][1], own[0] + own[1]) for key, own in slots.nodes.items()}

    edge_index = {}
    for key, ends in subgraph.edge_index.items():
        out = empty_array(2 * sum(slots.edges[key]), np.int64).reshape(2, -1)
        at = first = 0
        for count, length in zip(real.edges[key], slots.edges[key]):
            for row, given, name in zip(out, ends.numpy(), node_types_of(key)):
                places[name].take(given[first : first + count], out=row[at : at + count], mode="clip")
                row[at + count : at + length] = np.resize(spare[name], length - count)
            at, first = at + length, first + count
        edge_index[key] = torch.from_numpy(out)

    input_id, *fields, time = subgraph.metadata
    inputs = seeds = _mask([real.inputs], [slots.inputs])
    if len(fields) == 2:
        counts = [real.inputs, fields[0].shape[1] - real.inputs]
        seeds = _mask(counts, [slots.inputs, math.ceil(slots.inputs * amount)])
    if fields:
        source, destination = node_types_of(seed_type)

        def moved(ids: torch.Tensor, name: Key) -> Any:
            return _spread(torch.from_numpy(places[name][ids.numpy()]), seeds, int(spare[name][0]))

        if len(fields) == 2:
            index, label = torch.stack([moved(fields[0][0], source), moved(fields[0][1], destination)]), fields[1]
            fields = [index, None if label is None else _spread(label, seeds, label_padding(label.dtype))]
        else:
            fields = [*map(moved, fields, (source, destination, destination))]

    by_hop = subgraph.num_sampled_nodes is not None and subgraph.num_sampled_nodes == real.nodes
    padded = Subgraph(
        {key: _spread(ids, node_masks[key]) for key, ids in subgraph.node.items()},
        edge_index,
        {key: None if ids is None else _spread(ids, edge_masks[key]) for key, ids in subgraph.edge.items()},
        subgraph.batch and {key: _spread(own, node_masks[key], slots.inputs) for key, own in subgraph.batch.items()},
        {key: list(own) for key, own in slots.nodes.items()} if by_hop else None,
        {key: list(own) for key, own in slots.edges.items()} if by_hop else None,
        (_spread(input_id, inputs), *fields, None if time is None else _spread(time, seeds, 0)),
    )
    as_tensors = ({key: torch.from_numpy(mask) for key, mask in own.items()} for own in (node_masks, edge_masks))
    return padded, Masks(next(as_tensors), next(as_tensors), torch.from_numpy(seeds))


def _mask(counts: Sequence[int], slots: Sequence[int]) -> Array:
    runs = [length for count, total in zip(counts, slots) for length in (count, total - count)]
    return np.repeat(np.resize([True, False], len(runs)), runs)


def _spread(values: torch.Tensor, mask: Array, fill: Any = None) -> torch.Tensor:
    """``values`` in the rows where ``mask`` is true. The others hold ``fill``, or by default the first ID, or 0."""
    if fill is None:
        fill = int(values[0]) if len(values) else 0
    if values.dtype != torch.int64 or not values.is_cpu:
        return values.new_full((len(mask), *values.shape[1:]), fill).index_put_((torch.from_numpy(mask),), values)
    out = np.full((len(mask), *values.shape[1:]), fill, np.int64)
    out[mask] = values.numpy()
    return torch.from_numpy(out)
