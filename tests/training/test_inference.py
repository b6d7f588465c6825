"""Layer-wise inference equals a forward pass over the whole graph."""

import functools
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gbpipes as gb
from tests.padding.pipelines import WIDTH, World, ends, typed


class Layer(torch.nn.Module):
    """A weighted sum over each relation's edges, with dropout, which inference must turn off."""

    def __init__(self, world):
        super().__init__()
        self.world = world
        self.linear = torch.nn.ModuleDict({str(key): torch.nn.Linear(WIDTH, WIDTH) for key in world.edges})
        self.dropout = torch.nn.Dropout()

    def combine(self, own, x, edges):
        out = {key: rows.clone() for key, rows in own.items()}
        for key, (sources, destinations, ids) in edges.items():
            messages = self.linear[str(key)](x[ends(key)[0]][sources]) * self.world.w[key][ids, :1]
            out[ends(key)[1]].index_add_(0, destinations.long(), messages)
        return {key: self.dropout(rows.tanh()) for key, rows in out.items()}

    def forward(self, layer, x):
        own = {key: typed(x)[key][: len(ids)] for key, ids in typed(layer.original_column_node_ids).items()}
        edges = {
            key: (csc.indices, gb.expand_indptr(csc.indptr), typed(layer.original_edge_ids)[key])
            for key, csc in typed(layer.sampled_csc).items()
        }
        return self.world.spelled(self.combine(own, typed(x), edges))

    def whole(self, x):
        edges = {key: (*pairs.T, torch.arange(len(pairs))) for key, pairs in self.world.edges.items()}
        return self.eval().combine(x, x, edges)


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize("options", [{}, {"batch_size": 7}, {"max_edges": 3}, {"batch_size": 50, "spill_to": True}])
def test_it_equals_a_full_pass(is_typed, options, tmp_path):
    torch.manual_seed(0)
    world = World(is_typed)
    layers = [Layer(world) for _ in range(3)]
    options = {**options, "spill_to": tmp_path} if "spill_to" in options else options
    actual = gb.layerwise_inference(world.graph, world.spelled(world.x), layers, **options)
    assert all(layer.dropout.training for layer in layers) and not list(tmp_path.iterdir())
    assert not any(rows.requires_grad for rows in typed(actual).values())
    torch.testing.assert_close(typed(actual), functools.reduce(lambda x, layer: layer.whole(x), layers, world.x))


def test_it_equals_pygs_full_pass():
    nn = pytest.importorskip("torch_geometric.nn")
    torch.manual_seed(0)
    world, convs = World(typed=False), [nn.SAGEConv(WIDTH, 8), nn.GATConv(8, 4, add_self_loops=False)]

    def apply(conv, layer, x):
        pair, edge_index, size = layer.to_pyg(x)
        return conv(pair, edge_index, size=size)

    layers = [functools.partial(apply, conv) for conv in convs]
    actual = gb.layerwise_inference(world.graph, world.store["node", None, "x"], layers, batch_size=30)
    torch.testing.assert_close(actual, convs[1](convs[0](world.x[None], world.edges[None].T), world.edges[None].T))


def test_batches_are_bounded_and_cover_each_node_once():
    degrees = torch.tensor([3, 3, 0, 40, 1, 0, 0, 0, 0, 0, 0, 9, 1])
    graph = gb.from_edges((torch.zeros(57, dtype=torch.int64), torch.arange(13).repeat_interleave(degrees)))
    seen = []

    def count(layer, x):
        seen.append(layer.original_column_node_ids.tolist())
        return layer.sampled_csc.indptr.diff()

    assert gb.layerwise_inference(graph, degrees, [count], batch_size=4, max_edges=10).tolist() == degrees.tolist()
    assert seen == [[0, 1, 2], [3], [4, 5, 6, 7], [8, 9, 10, 11], [12]]


class ElementCount(TorchDispatchMode):
    """Counts the elements that torch's operations write."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.total += result.numel()
        return result


def test_a_batch_size_that_is_never_reached_adds_no_work():
    graph, work = gb.from_edges((torch.arange(5000), torch.arange(5000))), []
    for batch_size in (100, 2**62):
        with ElementCount() as count:
            gb.layerwise_inference(graph, torch.zeros(5000), [lambda _, x: x], batch_size=batch_size, max_edges=100)
        work.append(count.total)
    assert work[0] == work[1]


def test_limits_beyond_the_range_of_the_offsets():
    graph, x = gb.from_edges(([0, 1], [1, 0])), torch.arange(2)
    assert gb.layerwise_inference(graph, x, [lambda _, x: x.flip(0)], max_edges=2**63 - 1).tolist() == [1, 0]


def test_types_may_lack_features_outputs_or_nodes():
    graph = gb.from_edges({"a:r:b": ([0, 1, 1], [0, 0, 1])}, {"a": 2, "b": 2, "none": 0})

    def layer(subgraph, x):
        assert x.keys() == {"a"}
        return {"b": gb.dense_adjacency(subgraph)["a:r:b"] @ x["a"], "none": torch.empty(0, 3)}

    result = gb.layerwise_inference(graph, {"a": torch.tensor([[1.0], [10.0]])}, [layer])
    torch.testing.assert_close(result, {"b": torch.tensor([[11.0], [10.0]]), "none": torch.empty(0, 3)})


@pytest.mark.parametrize("progress", [False, True])
def test_progress(progress, monkeypatch, capsys):
    clock = itertools.count(step=10.0)
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    world = World(typed=False)
    gb.layerwise_inference(world.graph, world.x[None], [Layer(world)] * 2, batch_size=100, progress=progress)
    shown = capsys.readouterr().err
    assert ("Layer 2 of 2: 100%" in shown) if progress else not shown


def own_rows(layer, x):
    return x[: len(layer.original_column_node_ids)]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.ones(5)}, ValueError, "5 rows, but there are 200"),
        ({"x": {"u": torch.ones(200)}}, ValueError, "one table"),
        ({"layers": own_rows}, TypeError, "list of one or more"),
        ({"layers": [own_rows, lambda layer, x: x]}, ValueError, r"layers\[1\] must return a row for each of its 64"),
        ({"layers": [lambda layer, x: None]}, TypeError, "must return a tensor"),
        ({"layers": [lambda layer, x: own_rows(layer, x).outer(x)]}, ValueError, "one shape and dtype"),
        ({"layers": [lambda layer, x: own_rows(layer, x)[:, None].expand(-1, 10**11)]}, MemoryError, "spill_to"),
        ({"spill_to": "no such folder"}, NotADirectoryError, "no such folder"),
        ({"spill_to": 3}, TypeError, "name of a folder"),
        ({"max_edges": 0}, ValueError, "max_edges"),
    ],
)
def test_bad_input(change, error, words):
    arguments = {"x": torch.ones(200), "layers": [own_rows], "batch_size": 64, **change}
    with pytest.raises(error, match=words):
        gb.layerwise_inference(World(typed=False).graph, **arguments)


def add_aged_neighbours(subgraph, x):
    out = {key: x[key][: len(ids)].clone() for key, ids in subgraph.original_column_node_ids.items()}
    for key, csc in subgraph.sampled_csc.items():
        ages = subgraph.edge_ages[key] + 1 if key in subgraph.edge_ages else 1
        out[key[-1]].index_add_(0, gb.expand_indptr(csc.indptr).long(), x[key[0]][csc.indices] * ages)
    return out


def timed_graph():
    generator = torch.Generator().manual_seed(0)
    edges = {name: torch.randint(9, (2, 50), generator=generator) for name in ("a:r:b", "b:r:a", "a:r:a")}
    of_edges, of_nodes = (torch.randint(10, (size,), generator=generator) for size in (50, 9))
    attributes = {"node_attributes": {"t": {"b": of_nodes}}, "edge_attributes": {"t": {"a:r:b": of_edges}}}
    return gb.from_edges(edges, {"a": 9, "b": 9}, sort_by="t", **attributes)


TIMES = {"node_timestamp_attr_name": "t", "edge_timestamp_attr_name": "t", "ages": True}


@pytest.mark.parametrize(
    ("fanouts", "options"),
    [(None, {}), (None, {"window": 3, "inclusive": True}), ([[-1, 1, 3], [-1, 2, 1]], {"strategy": "last"})],
)
def test_at_a_cut_off_it_equals_the_temporal_sampler(fanouts, options):
    graph, x = timed_graph(), {"a": torch.arange(9), "b": torch.arange(9) * 7}
    layers = [add_aged_neighbours] * 2
    actual = gb.layerwise_inference(graph, x, layers, batch_size=4, fanouts=fanouts, timestamp=6, **TIMES, **options)
    items = gb.ItemSet((torch.arange(9), torch.full((9,), 6)), ("seeds", "timestamp"))
    pipe = gb.ItemSampler(gb.HeteroItemSet({"a": items, "b": items}), 18)
    (batch,) = pipe.temporal_sample_neighbor(graph, fanouts or [-1, -1], **TIMES, **options)
    rows = {key: x[key][ids] for key, ids in batch.input_nodes.items()}
    for subgraph in batch.sampled_subgraphs:
        rows = add_aged_neighbours(subgraph, rows)
    assert all(torch.equal(actual[key], rows[key]) for key in "ab")


def test_fanouts_draw_by_the_seed():
    graph = gb.from_edges((torch.arange(600) % 20, torch.arange(600) // 20))

    def neighbours(seed):
        layers = [lambda subgraph, x: gb.dense_adjacency(subgraph) @ x]
        return gb.layerwise_inference(graph, torch.eye(30), layers, batch_size=10, fanouts=[3], seed=seed)

    drawn = neighbours(0)
    assert drawn.sum(1).tolist() == [3] * 30 and not torch.equal(drawn[:10], drawn[10:20])
    assert torch.equal(drawn, neighbours(0)) and not torch.equal(drawn, neighbours(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timestamp": 5}, "needs both"),
        (TIMES, "needs both"),
        ({"window": 5}, "need a cut-off"),
        ({"fanouts": [1, 1]}, "1 layers but 2 fanouts"),
        ({"timestamp": 5, "strategy": "last", **TIMES}, "Pass fanouts"),
        ({"timestamp": torch.arange(9), **TIMES}, "one time for all"),
    ],
)
def test_sampling_options_that_cannot_be_heeded_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gb.layerwise_inference(timed_graph(), {}, [add_aged_neighbours], **options)
