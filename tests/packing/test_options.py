import json
import pickle

import numpy as np
import pytest

import gbpipes as gb
from tests.packing.small_graphs import TYPED, as_set, random_graphs, sized

Options = gb.FixedSizeOptions


def test_defaults_and_enums():
    options = Options(300, 0)
    assert (options.num_edges, options.num_graphs, options.pad_graph_defaults) == (None, 2, {})
    assert options.node_pad_value == options.edge_pad_value == options.graph_pad_value == 0.0
    assert [strategy.name for strategy in gb.FixedSizeStrategy] == ["PadToMax", "StreamPack"]
    assert [strategy.value for strategy in gb.OverSizeStrategy] == [0, 1, 2, 3, 4]


def test_an_int_goes_whole_to_each_type():
    options = Options({"a": 5, "b": 7}, 20)
    assert (options.is_hetero(), options.total_num_nodes, options.total_num_edges) == (False, 12, 20)
    assert options.to_hetero(["a", "b"], [("a", "r", "b"), ("b", "s", "b")]) is options
    assert (options.is_hetero(), options.total_num_nodes, options.total_num_edges) == (True, 12, 40)


@pytest.mark.parametrize(
    "arguments", [(9, 9, 1), (0,), (9, -1), (9.5,), ({"a": 0},), (9, 9, 2, "zero"), (9, 9, 2, 0, 0, 0, ["name"])]
)
def test_bad_options_are_refused(arguments):
    with pytest.raises((ValueError, TypeError), match="must be"):
        Options(*arguments)


def test_options_survive_json_and_pickle_with_their_unset_pad_values():
    typed = Options({"a": 5}, {("a", "r", "a"): 6}, 3, 1.5, pad_graph_defaults={"name": ""}, pad_values={("a", "x"): 2})
    assert Options.from_dict(json.loads(json.dumps(typed.to_dict()))) == typed
    for options in (Options.from_dict(Options(5).to_dict()), pickle.loads(pickle.dumps(Options(5)))):
        (pack,) = gb.PackedSampler(gb.GraphSet.from_arrays([3], y=[1]), options)
        assert pack.y.tolist() == [1, -100]
    with pytest.raises(ValueError, match="version 1"):
        Options.from_dict({**typed.to_dict(), "version": 2})


def test_from_dataset_holds_the_largest_graph_in_every_slot():
    assert Options.from_dataset(sized([3, 7, 5], [9, 2, 4]), 4, sample_limit=1) == Options(22, 28, 4)
    graphs = as_set(random_graphs(9, types=TYPED))
    options = Options.from_dataset(graphs, 3)
    assert options.num_nodes == {name: 2 * int(counts.max()) + 1 for name, counts in graphs.num_nodes.items()}
    assert options.num_edges["b", "t", "a"] == 2 * graphs.num_edges["b:t:a"].max() + 1
    with pytest.raises(ValueError, match="at least 2"):
        Options.from_dataset(graphs, 1)


def test_from_loader_restarts_the_loader_and_stops_at_its_limit():
    loader = gb.ItemSampler(sized([3, 1, 7, 5, 1], [1, 8, 2, 2, 0]), 2)
    assert Options.from_loader(loader, 1) == Options(5, 10, 3)
    assert Options.from_loader(loader, 10) == Options.from_loader(iter(loader)) == Options(13, 10, 3)
    with pytest.raises(ValueError, match="no graphs"):
        Options.from_loader([])


@pytest.mark.parametrize(("graphs_per_pack", "most_waste"), [(None, 0.05), (16, 0.02)])
def test_suggested_limits_waste_little_where_the_largest_graphs_waste_much(graphs_per_pack, most_waste):
    rng = np.random.default_rng(0)
    nodes = rng.integers(14, 21, 3000)
    graphs = sized(nodes, 2 * nodes + rng.integers(-2, 5, 3000))

    def stats(options):
        sampler = gb.PackedSampler(graphs, options, shuffle=True, seed=0)
        list(sampler)
        return sampler.stats

    suggested = stats(Options.suggest(graphs, graphs_per_pack))
    assert suggested.waste < most_waste < 0.15 < stats(Options.from_dataset(graphs, 2)).waste
    least, most = (1, 5) if graphs_per_pack is None else (14, 18)
    assert least <= suggested.real_graphs / suggested.batches <= most


def test_suggested_limits_fit_every_type():
    graphs = as_set(random_graphs(60, types=TYPED))
    options = Options.suggest(graphs, 1)
    assert options.is_hetero()
    assert sum(int(pack.graphs_mask.sum()) for pack in gb.PackedSampler(graphs, options)) == 60


def test_suggested_packs_stay_small_when_a_type_or_edges_are_rare():
    rare = (np.arange(2000) == 7).astype(np.int64)
    assert Options.suggest(gb.GraphSet.from_arrays({"atom": np.full(2000, 20), "metal": rare})).total_num_nodes <= 88
    assert Options.suggest(sized(np.full(2000, 20), rare)).total_num_nodes <= 81
