"""Building a graph's CSC arrays on disk, in memory that does not grow with the number of edges.

Edges are counted by destination, distributed to buckets of consecutive destinations in a scratch file, and sorted
one bucket at a time. That takes three passes for any number of edges, and gives exactly what `from_edges` would.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import torch

from gbpipes.core.errors import check_fits_memory
from gbpipes.core.progress import Progress
from gbpipes.core.types import ORIGINAL_EDGE_ID, ends_of
from gbpipes.graph.edges import origins_of, sorted_by_name
from gbpipes.graph.folder import describe_graph
from gbpipes.kernels.cpu.build import EdgeRun, _count, build_csc
from gbpipes.kernels.cpu.jit import Array
from gbpipes.storage.folder import FolderWriter

if TYPE_CHECKING:
    from gbpipes.datasets.readers.scan import Scan

BUCKET_EDGES = 1 << 21

Columns = dict[str, Array]
"""A chunk of edges: vectors named like a stored graph's arrays, and destinations numbered over all node types."""

_DESTINATIONS = "destinations"
_EDGE_IDS = f"edge_attributes/{ORIGINAL_EDGE_ID}"


def write_graph(writer: FolderWriter, scan: Scan, show: bool) -> None:
    """Write the scanned edges to a folder as a CSC graph. The scan's temporary files are deleted on the way."""
    num_nodes = sum(scan.counts.values())
    check_fits_memory(
        20 * num_nodes, f"Sorting a graph of {num_nodes:,} nodes", "If IDs are sparse, pass relabel=True."
    )
    edges = _Edges(scan)
    indptr = np.zeros(num_nodes + 1, np.int64)
    for columns in edges.chunks(everything=False):
        _count(columns[_DESTINATIONS], columns[_DESTINATIONS], False, indptr[1:])
    num_edges = int(np.cumsum(indptr, out=indptr)[-1])
    dtypes = edges.dtypes(num_edges)
    bounds = _bucket_bounds(indptr)

    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress("Sorting edges", 2 * num_edges, " edges", show))
        scratch = {
            name: stack.enter_context(open(writer.scratch / f"dealt-{i}", "w+b")) for i, name in enumerate(dtypes)
        }
        _deal(edges.chunks(everything=True), bounds, indptr[bounds], dtypes, scratch, progress)
        for relation in scan.relations.values():
            for spool in (*relation.ends, *relation.attributes.values()):
                spool.discard()
        outputs = {
            name: stack.enter_context(writer.stream(name, _torch_dtype(dtype)))
            for name, dtype in dtypes.items()
            if name != _DESTINATIONS
        }
        for file in scratch.values():
            file.seek(0)
        for first, end in itertools.pairwise(bounds.tolist()):
            # Only a bucket with a single destination can be too large, and its edges are in order already.
            for start in range(indptr[first], indptr[end], BUCKET_EDGES):
                count = min(BUCKET_EDGES, int(indptr[end]) - start)
                columns = {name: np.fromfile(scratch[name], dtype, count) for name, dtype in dtypes.items()}
                _, order = _counting_sort(columns.pop(_DESTINATIONS) - first, end - first)
                for name, values in columns.items():
                    outputs[name].append(values.take(order))
                progress.add(count)

    with writer.stream("csc_indptr", _torch_dtype(dtypes[_EDGE_IDS])) as array:
        array.append(indptr)
    if scan.typed:
        writer.add("node_type_offset", np.array([*edges.first.values(), num_nodes], dtypes["indices"]))
    parts = {
        "node_type_to_id": {name: i for i, name in enumerate(scan.counts)} if scan.typed else None,
        "edge_type_to_id": {name: i for i, name in enumerate(edges.origins)} if scan.typed else None,
        "node_attributes": [],
        "edge_attributes": [ORIGINAL_EDGE_ID, *scan.attribute_dtypes],
        "edge_order_lost": False,
        "attribute_info": scan.attribute_info(),
    }
    describe_graph(writer, parts)


class _Edges:
    """The graph's edges in the order that they have within one destination: by edge type, then by row in the file."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self.origins = sorted_by_name(origins_of(scan.relations, scan.undirected))
        self.first = dict(zip(scan.counts, itertools.accumulate(scan.counts.values(), initial=0)))
        self._node_dtype = np.int32 if sum(scan.counts.values()) < 2**31 else np.int64

    def dtypes(self, num_edges: int) -> dict[str, Any]:
        dtypes: dict[str, Any] = dict.fromkeys((_DESTINATIONS, "indices"), self._node_dtype)
        if self._scan.typed:
            dtypes["type_per_edge"] = np.uint8 if len(self.origins) <= 256 else np.int32
        dtypes[_EDGE_IDS] = np.int32 if num_edges < 2**31 else np.int64
        return dtypes | {f"edge_attributes/{name}": dtype for name, dtype in self._scan.attribute_dtypes.items()}

    def chunks(self, everything: bool) -> Iterator[Columns]:
        for type_id, (name, origin) in enumerate(self.origins.items()):
            source, destination = ends_of(name)
            mirrored = self._scan.undirected and source == destination
            attributes, row = self._scan.relations[origin].attributes if everything else {}, 0
            for ends, *values in zip(self._scan.ends(origin), *attributes.values()):
                sources, destinations = ends if origin == name else ends[::-1]
                columns, end = {}, row + len(sources)
                if everything:
                    columns[_EDGE_IDS] = np.arange(row, end, dtype=np.int32 if end < 2**31 else np.int64)
                    columns.update({f"edge_attributes/{key}": value for key, value in zip(attributes, values)})
                row = end
                if mirrored:
                    sources, destinations, columns = _with_reverses(sources, destinations, columns)
                columns[_DESTINATIONS] = np.add(destinations, self.first[destination], dtype=self._node_dtype)
                if everything:
                    columns["indices"] = np.add(sources, self.first[source], dtype=self._node_dtype)
                    if self._scan.typed:
                        columns["type_per_edge"] = np.full(len(sources), type_id, np.int32)
                yield columns


def _with_reverses(sources: Array, destinations: Array, columns: Columns) -> tuple[Array, Array, Columns]:
    """Each edge but a loop, followed by its reverse."""
    pairs, kept = np.stack([sources, destinations], 1).ravel(), np.ones(2 * len(sources), bool)
    kept[1::2] = sources != destinations
    places = np.flatnonzero(kept)
    return pairs.take(places), pairs.take(places ^ 1), {key: value.take(places >> 1) for key, value in columns.items()}


def _bucket_bounds(indptr: Array) -> Array:
    """Each bucket's first destination, then the node count. A bucket has one node or at most `BUCKET_EDGES` edges."""
    bounds = [0]
    while bounds[-1] < len(indptr) - 1:
        end = int(np.searchsorted(indptr, indptr[bounds[-1]] + BUCKET_EDGES, side="right")) - 1
        bounds.append(max(end, bounds[-1] + 1))
    return np.array(bounds, np.int64)


def _deal(
    chunks: Iterator[Columns],
    bounds: Array,
    starts: Array,
    dtypes: dict[str, Any],
    scratch: Mapping[str, BinaryIO],
    progress: Progress,
) -> None:
    """Write each edge to its bucket's range in the scratch files, keeping their order."""
    num_buckets, cursors = len(bounds) - 1, starts[:-1].copy()
    bucket_of = np.repeat(np.arange(num_buckets, dtype=np.min_scalar_type(num_buckets)), np.diff(bounds))
    for columns in chunks:
        offsets, order = _counting_sort(bucket_of.take(columns[_DESTINATIONS]).astype(np.int32), num_buckets)
        sizes = np.diff(offsets)
        for name, values in columns.items():
            dealt = values.take(order).astype(dtypes[name], copy=False)
            for bucket in np.flatnonzero(sizes):
                scratch[name].seek(int(cursors[bucket]) * dealt.itemsize)
                scratch[name].write(dealt[offsets[bucket] : offsets[bucket + 1]].data)
        cursors += sizes
        progress.add(len(order))


def _counting_sort(keys: Array, count: int) -> tuple[Array, Array]:
    """Stably sort keys in ``range(count)``. Returns the (count + 1,) offsets of each key's run, and the argsort."""
    tensor = torch.from_numpy(keys)
    offsets, _, order, _ = build_csc([EdgeRun(tensor, tensor, 0, 0, 0)], count, 0, wide=False)
    return offsets.numpy(), order.numpy()


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype
