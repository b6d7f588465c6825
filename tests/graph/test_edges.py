import numpy as np
import pytest
import torch

import gbpipes as gb


def listed(graph, name="w"):
    """Each edge as (destination, type, source, ID, attribute), in fused IDs and stored order."""
    columns = gb.expand_indptr(graph.csc_indptr)
    types = torch.zeros_like(columns) if graph.type_per_edge is None else graph.type_per_edge
    parts = columns, types, graph.indices, graph.edge_attribute(gb.ORIGINAL_EDGE_ID), graph.edge_attribute(name)
    return list(zip(*(part.tolist() for part in parts)))


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_untyped_graphs_equal_a_stable_sort(seed, undirected):
    edges = np.random.default_rng(seed).integers(9, size=(2, 15 * seed))
    weights = np.arange(15 * seed) + 100
    graph = gb.from_edges(edges, 11, undirected=undirected, edge_attributes={"w": weights})
    rows = [(d, 0, s, i, 100 + i) for i, (s, d) in enumerate(edges.T.tolist())]
    rows += [(s, 0, d, i, w) for d, _, s, i, w in rows if undirected and s != d]
    assert listed(graph) == sorted(rows, key=lambda row: (row[0], row[3]))
    assert (graph.num_nodes, graph.indices.dtype, graph.csc_indptr.dtype) == (11, torch.int32, torch.int32)


@pytest.mark.parametrize("undirected", [False, True])
def test_typed_graphs_equal_a_stable_sort(undirected):
    rng, counts, first = np.random.default_rng(0), {"u": 4, "i": 6, "lone": 2}, {"i": 0, "lone": 6, "u": 8}
    edges = {name: [rng.integers(counts[end], size=20) for end in name.split(":")[::2]] for name in ("u:f:u", "u:b:i")}
    weights = {"u:b:i": np.arange(200, 220), ("u", "f", "u"): np.arange(100, 120)}
    ages = {name: np.arange(count) + first[name] for name, count in counts.items()}
    graph = gb.from_edges(
        edges, counts, undirected=undirected, node_attributes={"age": ages}, edge_attributes={"w": weights}
    )
    names = ["i:rev_b:u"] * undirected + ["u:b:i", "u:f:u"]
    assert graph.node_type_to_id == {"i": 0, "lone": 1, "u": 2} and graph.num_nodes == counts
    assert graph.edge_type_to_id == {name: i for i, name in enumerate(names)}
    assert graph.node_attribute("age").tolist() == list(range(12))

    rows, reverses = [], []
    for name, reverse, base in [("u:f:u", "u:f:u", 100), ("u:b:i", "i:rev_b:u", 200)]:
        for i, (s, d) in enumerate(zip(*edges[name])):
            s, d = s + first[name[0]], d + first[name[-1]]
            rows.append((d, names.index(name), s, i, base + i))
            if undirected and s != d:
                reverses.append((s, names.index(reverse), d, i, base + i))
    assert listed(graph) == sorted(rows + reverses, key=lambda row: (*row[:2], row[3]))


def test_edges_in_time_order_give_columns_in_time_order_when_undirected():
    edges = np.random.default_rng(0).integers(9, size=(2, 60))
    graph = gb.from_edges((edges[0].astype(np.int32), edges[1]), undirected=True, edge_attributes={"t": np.arange(60)})
    for times in graph.edge_attribute("t").split(graph.csc_indptr.diff().tolist()):
        assert len(times) > 1 and (times.diff() > 0).all()


@pytest.mark.parametrize(
    "edges",
    [
        ([2, 0, 1], [0, 1, 0]),
        [[2, 0, 1], [0, 1, 0]],
        torch.tensor([[2, 0], [0, 1], [1, 0]]).T,
        np.array([[2, 0, 1], [0, 1, 0]], np.uint64),
        np.array([[1, 0, 2], [0, 1, 0]], ">i2")[:, ::-1],
    ],
)
def test_edges_may_be_spelled_in_any_way(edges):
    graph = gb.from_edges(edges)
    assert (graph.csc_indptr.tolist(), graph.indices.tolist()) == ([0, 2, 3, 3], [2, 1, 0])


def test_no_edges():
    assert gb.from_edges(([], [])).num_nodes == 0
    assert gb.from_edges({"a:r:b": ([], [])}, {"a": 2}).num_nodes == {"a": 2, "b": 0}


@pytest.mark.parametrize(
    ("edges", "options", "error", "message"),
    [
        (np.zeros((3, 2), int), {}, ValueError, "Transpose"),
        (([0, 1], [1]), {}, ValueError, "2 sources but 1"),
        (([0.5], [1.0]), {}, TypeError, "integers"),
        (([0], [-1]), {}, ValueError, "-1"),
        (([0], [7]), {"num_nodes": 7}, ValueError, "7"),
        (([0], [2**50]), {}, MemoryError, "relabel"),
        (([0], [1]), {"num_nodes": {"a": 2}}, TypeError, "an int"),
        (([0], [1]), {"edge_attributes": {"w": [1, 2]}}, ValueError, "1 edges"),
        (([0], [1]), {"undirected": "no"}, TypeError, "True or False"),
        ({"a:b": ([0], [1])}, {}, ValueError, "source:relation:destination"),
        ({"a:r:b": ([0], [1])}, {"num_nodes": 2}, TypeError, "a dict"),
        ({"a:r:b": ([0], [1])}, {"node_attributes": {"t": {"c": [1]}}}, ValueError, "one or more of"),
        ({"a:r:b": ([0], [0])}, {"node_attributes": {"t": {"a": [1], "b": [1.0]}}}, ValueError, "one dtype"),
        ({"a:r:b": ([0], [0]), "b:rev_r:a": ([0], [0])}, {"undirected": True}, ValueError, "already there"),
        ({"a:r:b": ([0], [0]), ("a", "r", "b"): ([1], [1])}, {}, ValueError, "twice"),
    ],
)
def test_bad_input_is_refused(edges, options, error, message):
    with pytest.raises(error, match=message):
        gb.from_edges(edges, **options)


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_sort_by_orders_each_type_by_its_own_times_or_its_sources(undirected, dtype):
    rng, counts = np.random.default_rng(0), {"a": 3, "b": 40}
    names = "a:timed:a", "b:by_source:a", "a:untimed:b"
    edges = {name: [rng.integers(counts[end], size=300) for end in name.split(":")[::2]] for name in names}
    times = {"a:timed:a": rng.integers(-20, 20, 300).astype(dtype)}, {"b": rng.integers(9, size=40).astype(dtype)}
    options = {"undirected": undirected, "edge_attributes": {"t": times[0]}, "node_attributes": {"t": times[1]}}
    plain, graph = gb.from_edges(edges, counts, **options), gb.from_edges(edges, counts, sort_by="t", **options)
    timed, of_nodes = graph.edge_type_to_id["a:timed:a"], graph.node_attribute("t").tolist()
    wanted = sorted(listed(plain, "t"), key=lambda row: (*row[:2], row[4] if row[1] == timed else of_nodes[row[2]]))
    assert listed(graph, "t") == wanted != listed(plain, "t")


@pytest.mark.parametrize(
    ("values", "name", "message"),
    [
        ([1, 2], "x", "neither"),
        ([[1, 2], [3, 4]], "t", "one real number"),
        ([1, np.nan], "t", "NaN"),
        ([1, 2], 0, "name"),
    ],
)
def test_what_cannot_be_sorted_by_is_refused(values, name, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gb.from_edges(([0, 1], [1, 1]), edge_attributes={"t": values}, sort_by=name)


@pytest.mark.parametrize("sort_by", [None, "t"])
def test_edges_come_back_in_input_order(sort_by):
    rng = np.random.default_rng(0)
    edges, times = {name: rng.integers(6, size=(2, 40)) for name in ("a:r:b", "b:s:a")}, rng.integers(9, size=40)
    graph = gb.from_edges(edges, undirected=True, edge_attributes={"t": {"a:r:b": times}}, sort_by=sort_by)
    for name, ends in {**edges, ("b", "rev_r", "a"): edges["a:r:b"][::-1]}.items():
        *found, attributes = graph.edges(name)
        assert [ids.tolist() for ids in found] == ends.tolist()
        wanted = {gb.ORIGINAL_EDGE_ID: list(range(40))} | ({} if name == "b:s:a" else {"t": times.tolist()})
        assert {key: values.tolist() for key, values in attributes.items()} == wanted
    with pytest.raises(ValueError, match="Name one"):
        graph.edges()
