"""``gbpipes warmup``: compile the common CPU kernels by running small pipes, so that Numba caches them."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from numba.core.caching import NullCache

import gbpipes as gb
from gbpipes.kernels.cpu.gather import read_sources
from gbpipes.kernels.cpu.parallel import may_borrow_threads

SUMMARY = "compile the common CPU kernels into Numba's cache, for example in a container image"
EXAMPLES = """examples:
  gbpipes warmup
  NUMBA_CACHE_DIR=/opt/numba-cache gbpipes warmup --ids int32,int64"""

_ID_DTYPES = {"int32": torch.int32, "int64": torch.int64}
_NODES = 1 << 18  # as many as it takes for every way of relabelling to be chosen for some batch size
_BATCH_SIZES = 8, 512, 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "--ids",
        choices=["int32", "int64", "int32,int64"],
        default="int32",
        metavar="DTYPES",
        help="the dtypes of your graphs' IDs: int32 (the default, which from_edges chooses if it can), int64, or both",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Take a batch from each of the pipes, and train on one."""
    cache = read_sources._cache
    if isinstance(cache, NullCache):
        raise OSError(
            "There is no folder in which Numba may cache kernels. Set NUMBA_CACHE_DIR to one that is writable."
        )
    start = time.perf_counter()
    for name in args.ids.split(","):
        for pipe in _pipes(_ID_DTYPES[name]):
            next(iter(pipe))
        _train(_ID_DTYPES[name])
    return {"folder": os.fspath(cache.cache_path), "seconds": time.perf_counter() - start}


def describe(report: dict[str, Any]) -> str:
    """The report as text."""
    return f"The kernels are cached in {report['folder']}. That took {report['seconds']:.0f} s."


def _graph(dtype: torch.dtype, typed: bool = False) -> gb.FusedCSCSamplingGraph:
    """Two types of edges or none, with weights, and times that ascend in each column."""
    edges = torch.randint(_NODES, (2, 4 * _NODES), generator=torch.Generator().manual_seed(0))
    if typed:
        graph = gb.from_edges({"a:one:a": edges, "a:two:a": edges}, {"a": _NODES})
    else:
        attributes = {"weight": torch.ones(edges.shape[1]), "time": torch.arange(edges.shape[1])}
        graph = gb.from_edges(edges, _NODES, edge_attributes=attributes)
    graph.csc_indptr, graph.indices = graph.csc_indptr.to(dtype), graph.indices.to(dtype)
    return graph


def _pipes(dtype: torch.dtype) -> Iterator[gb.Pipe]:
    graph, typed, ids = _graph(dtype), _graph(dtype, typed=True), torch.arange(2 * max(_BATCH_SIZES))
    store = gb.BasicFeatureStore({("node", None, "x"): torch.zeros(_NODES, 64)})
    for seeds in (ids, ids.int()):
        nodes, links = gb.ItemSet(seeds, names="seeds"), gb.ItemSet(seeds.view(-1, 2), names="seeds")
        for size in _BATCH_SIZES:
            source = gb.ItemSampler(nodes, size, shuffle=True, seed=0)
            yield source.sample_neighbor(graph, [3, 3]).fetch_feature(store, ["x"])
            yield gb.ItemSampler(gb.HeteroItemSet({"a": nodes}), size).sample_neighbor(typed, [[3, 3], 3])
        source = gb.ItemSampler(nodes, 64)
        yield source.sample_neighbor(graph, [3, 3]).fetch_feature(store, ["x"]).pad_to_fixed_size()
        yield source.sample_neighbor(graph, [-1, 3])
        yield source.sample_neighbor(graph, [3], disjoint=True)
        yield source.sample_neighbor(graph, [3], prob_name="weight")
        yield source.sample_layer_neighbor(graph, [3])
        timed = gb.ItemSampler(gb.ItemSet((seeds, torch.full_like(ids, _NODES)), names=("seeds", "timestamp")), 64)
        yield timed.temporal_sample_neighbor(graph, [3], edge_timestamp_attr_name="time")
        sampled = gb.ItemSampler(links, 64).sample_uniform_negative(graph, 1).sample_neighbor(graph, [3, 3])
        yield sampled.exclude_seed_edges(include_reverse_edges=True).fetch_feature(store, ["x"]).pad_to_fixed_size()


def _train(dtype: torch.dtype) -> None:
    """A forward and a backward pass through each layer, and a fetch as the loader makes it beside training."""
    store = gb.BasicFeatureStore({("node", None, "x"): torch.zeros(_NODES, 64)})
    pipe = gb.ItemSampler(gb.ItemSet(2048, names="seeds"), 2048).sample_neighbor(_graph(dtype), [3])
    token = may_borrow_threads.set(True)
    try:
        (batch,) = pipe.fetch_feature(store, ["x"])
    finally:
        may_borrow_threads.reset(token)
    layer, x = batch.sampled_subgraphs[0], batch.node_features["x"]
    with torch.random.fork_rng([]):
        convs = [
            gb.nn.SAGEConv(64, 64, "mean", activation=torch.relu),
            gb.nn.SAGEConv(64, 8, "mean"),
            gb.nn.GraphConv(64, 64, allow_zero_in_degree=True),
            gb.nn.GATConv(64, 8, 2, allow_zero_in_degree=True),
        ]
    for conv in convs:
        for rows in (x, x.detach().requires_grad_()):
            conv(layer, rows).sum().backward()
