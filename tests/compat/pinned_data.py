"""The inputs of the pinned pipes and pickles. Stored values depend on them, so add to them and change none."""

import numpy as np
import torch

import gbpipes as gb

NODES, EDGES = 60, 360
COUNTS = {"user": 30, "item": 24, "tag": 6}
BUYS, SOLD, FOLLOWS, MARKS = "user:buys:item", "item:sold:user", "user:follows:user", "tag:marks:item"
TYPED_EDGES = {BUYS: 120, SOLD: 120, FOLLOWS: 70, MARKS: 30}
REVERSES = {BUYS: SOLD, FOLLOWS: FOLLOWS}


def ints(seed, high, *shape):
    """Integers below ``high`` from SplitMix64, which no version of NumPy or torch can change."""
    x = (np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(seed * 100_003 + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(((x >> np.uint64(33)) % np.uint64(high)).astype(np.int64).reshape(shape))


def floats(seed, *shape):
    """Quarters, which float32 holds exactly."""
    return ints(seed, 16, *shape).float() / 4


def edges(edge_type=None):
    """(2, E) edges, with loops, parallel edges and reverses. Four untyped nodes have none."""
    if edge_type is None:
        some = ints(1, NODES - 4, 2, 240)
        return torch.cat([some, some[:, :120].flip(0)], 1)
    if edge_type == SOLD:
        return edges(BUYS).flip(0)
    source, _, destination = edge_type.split(":")
    count = TYPED_EDGES[edge_type]
    return torch.stack([ints(count, COUNTS[source], count), ints(count + 1, COUNTS[destination], count)])


def graph(typed=False, edge_ids=True):
    made = gb.from_edges({key: edges(key) for key in TYPED_EDGES}, COUNTS) if typed else gb.from_edges(edges(), NODES)
    count = made.total_num_edges
    attributes = {"weight": floats(2, count), "mask": ints(3, 4, count) > 0, "time": ints(4, 100, count)}
    if edge_ids:
        attributes[gb.ORIGINAL_EDGE_ID] = made.edge_attributes[gb.ORIGINAL_EDGE_ID]
    return gb.fused_csc_sampling_graph(
        made.csc_indptr,
        made.indices,
        made.node_type_offset,
        made.type_per_edge,
        made.node_type_to_id,
        made.edge_type_to_id,
        {"born": ints(5, 60, made.total_num_nodes)},
        attributes,
    )


def store(typed=False):
    tables = {}
    for key, count in (COUNTS if typed else {None: NODES}).items():
        tables["node", key, "x"], tables["node", key, "age"] = floats(count, count, 2), ints(count, 90, count)
    for key, count in (TYPED_EDGES if typed else {None: EDGES}).items():
        tables["edge", key, "w"] = floats(count + len(key or ""), count, 2)
    return gb.BasicFeatureStore(tables)


def columns(kind, key=None, count=14):
    """An item set's columns by name. ``key`` is a node type, an edge type or None."""
    ends = [COUNTS.get(part, NODES) for part in (key or "").split(":")]
    nodes, labels = (torch.arange(count) * 7 + 3) % ends[0], ints(6, 3, count)
    links = edges(key if key in TYPED_EDGES else None)[:, :count].T.contiguous()
    sources, destinations, times = ints(7, ends[0], count, 2), ints(8, ends[-1], count, 2), ints(9, 50, count) + 50
    return {
        "nodes": {"seeds": nodes, "labels": labels},
        "repeats": {"seeds": nodes % 4, "labels": labels.float()},
        "timed_nodes": {"seeds": nodes, "timestamp": times},
        "links": {"seeds": links},
        "labelled_links": {"seeds": links, "labels": labels % 2, "indexes": torch.arange(count) // 2},
        "timed_links": {"seeds": links, "timestamp": times},
        "hyperlinks": {"seeds": ints(10, min(ends), count, 3)},
        "old_nodes": {"seed_nodes": nodes, "labels": labels},
        "old_repeats": {"seed_nodes": nodes % 4},
        "old_timed_nodes": {"seed_nodes": nodes, "timestamp": times},
        "pairs": {"node_pairs": links},
        "pairs_dsts": {"node_pairs": links, "negative_dsts": destinations},
        "pairs_both": {"node_pairs": links, "negative_srcs": sources, "negative_dsts": destinations},
    }[kind]


def items(kind, typed=False):
    def of(key, count):
        named = columns(kind, key, count)
        return gb.ItemSet(tuple(named.values()), names=tuple(named))

    if not typed:
        return of(None, 14)
    if kind == "hyperlinks":
        return gb.HeteroItemSet({"user:item:user": of("user:item:user", 14)})
    first, second = (BUYS, FOLLOWS) if "links" in kind or "pairs" in kind else ("user", "item")
    return gb.HeteroItemSet({first: of(first, 8), second: of(second, 6)})


def graph_set(typed=False, count=14):
    nodes, links = ints(11, 6, count) + 2, ints(12, 9, count)
    index = ints(13, 1000, 2, int(links.sum())) % nodes.repeat_interleave(links)
    x, w, y = ints(14, 5, int(nodes.sum()), 2), floats(15, int(links.sum()), 2), ints(16, 3, count)
    if not typed:
        return gb.GraphSet.from_arrays(nodes, links, index, x=x, edge_attr=w, y=y)
    key, rings = "atom:in:ring", torch.full((count,), 2)
    index = {key: torch.stack([index[0], index[1] % 2])}
    return gb.GraphSet.from_arrays(
        {"atom": nodes, "ring": rings},
        {key: links},
        index,
        node_attributes={"x": {"atom": x}},
        edge_attributes={"edge_attr": {key: w}},
        graph_attributes={"y": y},
    )
