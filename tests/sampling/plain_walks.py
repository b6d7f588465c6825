"""What random walks and PageRank promise, on the graphs of `plain_reference`."""

import itertools

import numpy as np

from tests.sampling.plain_reference import (
    Rows,
    as_read,
    banned_pairs,
    check_seeds,
    columns_of,
    eligible_edges,
    ends,
    ids_of,
    lists,
    turned,
    typed,
)


def _metapaths(options, outward):
    """By the type that it starts from, each metapath in the names of the graph as it is read."""
    paths = [[turned(name) if outward else name for name in path] for path in options.get("metapath", [[None]])]
    return {ends(path[0])[1]: path for path in paths}


def _likely(graph, before, node_type, onward, options):
    """The nodes of ``onward`` that node2vec's ``p`` and ``q`` leave any real chance, coming from ``before``."""
    names = [name for name in graph.edges if ends(name) == (node_type, before[0])]
    near = {edge.source for name in names for edge in graph.into.get((name, before[1]), ())}
    p, q = options.get("p", 1), options.get("q", 1)
    bias = {node: 1 / p if (node_type, node) == before else 1 if node in near else 1 / q for node in onward}
    return {node for node in onward if bias[node] > 1e-20 * max(bias.values())}


def check_walks(graph, given, batch, length, num_walks, **options):
    outward = options.get("direction", "out") == "out"
    graph, paths = as_read(graph, {}, outward)[0], _metapaths(options, outward)
    assert list(typed(batch.walks)) == list(typed(given.seeds))
    for key, seeds in lists(given.seeds).items():
        assert typed(batch.walks)[key].shape == (len(seeds), num_walks, 1 + length)
        for seed, walks in zip(seeds, lists(batch.walks)[key]):
            for walk in walks:
                assert walk[0] == seed
                for step, (node, following) in enumerate(itertools.pairwise(walk)):
                    name = paths[key][step % len(paths[key])]
                    onward = {edge.source for edge in eligible_edges(graph, name, node, options)}
                    if step and onward:
                        before = ends(paths[key][(step - 1) % len(paths[key])])[1], walk[step - 1]
                        onward = _likely(graph, before, ends(name)[0], onward, options)
                    may_end = not onward or (step > 0 and options.get("stop_prob"))
                    assert following in onward or (following == -1 and may_end)


def check_walk_neighbors(graph, given, batch, fanouts, num_walks, num_traversals, **options):
    columns, _ = check_seeds(graph, given, batch, False)
    outward = options.get("direction", "out") == "out"
    banned = banned_pairs(given, options) if options.get("exclude_seed_edges") else {}
    (graph, banned), paths = as_read(graph, banned, outward), _metapaths(options, outward)
    for layer, fanout in zip(reversed(batch.sampled_subgraphs), reversed(fanouts), strict=True):
        rows = Rows(columns, True, False, given.node_pairs is not None or given.seed_nodes is not None)
        nodes = lists(layer.original_row_node_ids)
        for node_type, path in paths.items():
            name = node_type and f"{node_type}:visits:{node_type}"
            csc = typed(layer.sampled_csc)[name]
            parts = columns_of(csc, csc.indices), columns_of(csc, typed(layer.visit_counts)[name])
            for (node, _), places, counts in zip(columns[node_type], *parts, strict=True):
                reached, here = set(), {node}
                for _ in range(num_traversals):
                    for step in path:
                        here = {e.source for at in here for e in eligible_edges(graph, step, at, options, banned)}
                    reached |= here
                found = [nodes[node_type][place] for place in places]
                assert len(set(found)) == len(found) and set(found) <= reached - {node}
                assert fanout < 0 or len(found) <= fanout
                assert counts == sorted(counts, reverse=True) and sum(counts) <= num_walks * num_traversals
                assert all(counts) and places == [rows.add(node_type, neighbor, None) for neighbor in found]
        assert lists(layer.original_column_node_ids) == ids_of(columns) and nodes == ids_of(rows.entries)
        columns = rows.entries
    assert lists(batch.input_nodes) == ids_of(columns)


def _exact_pagerank(graph, alpha, options, banned):
    """By (type, ID) of a start, the probability that a walk stops at each other node."""
    nodes = [(name, node) for name, count in graph.counts.items() for node in range(count)]
    steps = np.zeros((len(nodes), len(nodes)))
    for name in graph.edges:
        source, destination = ends(name)
        for node in range(graph.counts[destination]):
            for edge in eligible_edges(graph, name, node, options, banned):
                place = nodes.index((destination, node)), nodes.index((source, edge.source))
                steps[place] += edge.weight if options.get("prob_name") else 1
    steps /= np.maximum(steps.sum(1, keepdims=True), 1e-300)
    scores = alpha * np.linalg.inv(np.eye(len(nodes)) - (1 - alpha) * steps)
    return {start: {end: p for end, p in zip(nodes, row) if end != start} for start, row in zip(nodes, scores)}


def check_ppr_neighbors(graph, given, batch, fanouts, alpha, eps, **options):
    """No score is too high. In all, they lack at most what the pushes may leave: ``eps`` for each edge and node."""
    columns, _ = check_seeds(graph, given, batch, False)
    banned = banned_pairs(given, options) if options.get("exclude_seed_edges") else {}
    graph, banned = as_read(graph, banned, options.get("direction", "out") == "out")
    exact = _exact_pagerank(graph, alpha, options, banned)
    slack = 1e-6 + eps * (sum(map(len, graph.edges.values())) + sum(graph.counts.values()))
    for layer, fanout in zip(reversed(batch.sampled_subgraphs), reversed(fanouts), strict=True):
        rows = Rows(columns, True, False, given.node_pairs is not None or given.seed_nodes is not None)
        nodes, found = lists(layer.original_row_node_ids), {}
        for name, csc in typed(layer.sampled_csc).items():
            source, destination = ends(name)
            parts = columns_of(csc, csc.indices), columns_of(csc, typed(layer.scores)[name])
            for c, (_, places, scores) in enumerate(zip(columns[destination], *parts, strict=True)):
                assert places == [rows.add(source, nodes[source][place], None) for place in places]
                assert scores == sorted(scores, reverse=True)
                found.setdefault((destination, c), []).extend(zip([(source, nodes[source][i]) for i in places], scores))
        for node_type, entries in columns.items():
            for c, (node, _) in enumerate(entries):
                listed, wanted = found.get((node_type, c), []), exact[node_type, node]
                kept = dict(listed)
                assert len(kept) == len(listed) and (fanout < 0 or len(kept) <= fanout)
                assert all(score > 0 and -1e-6 < wanted[end] - score < slack for end, score in listed)
                least = min(kept.values(), default=1) if len(kept) == fanout else 0
                assert all(score < least + slack for end, score in wanted.items() if end not in kept)
        assert lists(layer.original_column_node_ids) == ids_of(columns) and nodes == ids_of(rows.entries)
        columns = rows.entries
    assert lists(batch.input_nodes) == ids_of(columns)
