"""Small inputs with known results, among them those that have broken other loaders."""

import random

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.sampling import plain_reference as reference
from tests.sampling.frequencies import only, source
from tests.support import assert_same, plain, random_graph, small_graph, small_typed_graph

FORMS = pytest.mark.parametrize("form", ["sample_neighbor", "sample_layer_neighbor"])
TEMPORAL_FORMS = pytest.mark.parametrize("form", ["temporal_sample_neighbor", "temporal_sample_layer_neighbor"])
NODE_NAMES = pytest.mark.parametrize("name", ["seeds", "seed_nodes"])
LINK_NAMES = pytest.mark.parametrize("name", ["seeds", "node_pairs"])


def sample(form, pipe, *arguments, **options):
    return only(getattr(pipe, form)(*arguments, **options))


def sources_by_column(batch, layer=0, key=None):
    rows, csc = batch.sampled_subgraphs[layer].original_row_node_ids, batch.sampled_subgraphs[layer].sampled_csc
    rows, csc = (rows, csc) if key is None else (rows[reference.ends(key)[0]], csc[key])
    return plain(rows[csc.indices].split(csc.indptr.diff().tolist()))


def star(**attributes):
    """Edge i runs from node i + 1 to node 0."""
    count = len(next(iter(attributes.values())))
    values = {name: torch.as_tensor(listed) for name, listed in attributes.items()}
    return gb.from_edges((torch.arange(1, count + 1), torch.zeros(count, dtype=torch.int64)), edge_attributes=values)


@FORMS
def test_two_full_layers(form):
    outer, inner = plain(sample(form, source([2, 0]), small_graph(), [-1, -1]).sampled_subgraphs)
    assert inner["sampled_csc"] == {"indptr": [0, 2, 4], "indices": [1, 2, 3, 4]}
    assert outer["sampled_csc"] == {"indptr": [0, 2, 4, 5, 5, 6], "indices": [1, 2, 3, 4, 0, 2]}
    assert inner["original_row_node_ids"] == outer["original_row_node_ids"] == [2, 0, 4, 3, 1]


def test_the_last_fanout_applies_to_the_seeds():
    batch = only(source([2, 0]).sample_neighbor(small_graph(), torch.tensor([0, 1])))
    assert [len(batch.edge_ids(i)) for i in (0, 1)] == [0, 2]


@pytest.mark.parametrize(("name", "copy"), [("seeds", 0), ("seed_nodes", 1)])
def test_an_edge_from_a_repeated_seed_points_at_one_copy(name, copy):
    batch = only(source([2, 2, 4], name).sample_neighbor(small_graph(), [-1]))
    assert batch.input_nodes.tolist() == [2, 2, 4, 0] and batch.sampled_subgraphs[0].sampled_csc.indices[-1] == copy


def test_hyperlinks_take_their_types_from_their_key():
    batch = only(source({"u:i:i": [[1, 2, 0]]}).sample_neighbor(small_typed_graph(), [0]))
    assert plain(batch.compacted_seeds) == {"u:i:i": [[0, 0, 1]]} and plain(batch.input_nodes) == {
        "u": [1],
        "i": [2, 0],
    }


@FORMS
@NODE_NAMES
def test_edge_ids_are_rows_of_the_input(form, name):
    batch = sample(form, source([0], name), gb.from_edges(([2, 0, 1], [0, 1, 0])), [-1])
    assert sources_by_column(batch) == [[2, 1]] and batch.edge_ids(0).tolist() == [0, 2]


@FORMS
def test_a_type_without_in_edges_gets_one_warning_and_a_valid_batch(form):
    graph = gb.from_edges({"author:writes:paper": ([0, 1], [0, 0])})
    with pytest.warns(gb.GBWarning, match="'author' has no in-edges") as caught:
        batches = list(gb.DataLoader(getattr(source({"author": [0, 1]}, batch_size=1), form)(graph, [2, 2])))
    assert len(caught) == 1 and plain(batches[1].input_nodes) == {"author": [1], "paper": []}
    assert plain(batches[1].sampled_subgraphs[0].sampled_csc) == {"author:writes:paper": {"indptr": [0], "indices": []}}


@FORMS
@NODE_NAMES
def test_a_type_that_is_never_a_source_stays_in_every_layer(form, name):
    batch = sample(form, source({"paper": [0]}, name), gb.from_edges({"author:writes:paper": ([0, 1], [0, 0])}), [2, 2])
    assert plain(batch.input_nodes) == {"author": [0, 1], "paper": [0]}
    assert sources_by_column(batch, 0, "author:writes:paper") == [[0, 1]]


@FORMS
@pytest.mark.parametrize("bad", [9, -1, 2**32, 2**32 + 5])
def test_a_bad_seed_is_named_with_the_range(form, bad):
    with pytest.raises(IndexError, match=f"{bad} is out of range: valid IDs are 0 to 7"):
        sample(form, source([0, 5, bad]), random_graph(8, 20), [2])


@pytest.mark.parametrize(("seeds", "message"), [({"u": [2]}, "'u' node 2 is out"), ({"x": [0]}, "no node type 'x'")])
def test_typed_seeds_are_checked_within_their_type(seeds, message):
    with pytest.raises(ValueError, match=message):
        only(source(seeds).sample_neighbor(small_typed_graph(), [1]))


def test_seeds_need_not_be_contiguous():
    grid = torch.tensor([[0, 1], [2, 3]])
    batch = only(gb.pipe([gb.MiniBatch(seeds=grid[:, 0])]).sample_neighbor(small_graph(), [-1]))
    assert sources_by_column(batch) == [[3, 1], [0, 4]]
    batch = only(gb.pipe([gb.MiniBatch(seeds=grid.t())]).sample_neighbor(small_graph(), [0]))
    assert batch.input_nodes.tolist() == [0, 2, 1, 3]


def test_edge_types_out_of_order_in_a_column_are_refused():
    arrays = [torch.tensor(values) for values in ([0, 3], [0, 0, 0], [0, 1], [1, 0, 1])]
    with pytest.raises(ValueError, match="sorted by type"):
        gb.fused_csc_sampling_graph(*arrays, {"a": 0}, {"a:r:a": 0, "a:s:a": 1})


def test_fanouts_go_by_type_id_whatever_the_order_of_the_dicts():
    graph = small_typed_graph()
    graph.edge_type_to_id, graph.node_type_to_id = {"i:r:u": 2, "u:b:i": 1, "u:f:u": 0}, {"i": 1, "u": 0}
    batch = only(source({"u": [0, 1]}).sample_neighbor(graph, [torch.tensor([0, 0, -1])]))
    assert sources_by_column(batch, 0, "i:r:u") == [[1], [0]] and sources_by_column(batch, 0, "u:f:u") == [[], []]


@FORMS
@pytest.mark.parametrize("fanout", [3, -1])
def test_edges_of_weight_zero_are_never_taken(form, fanout):
    graph = star(w=[0.0, 1, 0, 3], nothing=[0.0] * 4)
    assert sample(form, source([0]), graph, [fanout], prob_name="w").edge_ids(0).tolist() == [1, 3]
    assert sample(form, source([0]), graph, [fanout], replace=True, prob_name="nothing").edge_ids(0).tolist() == []


@FORMS
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("bad", [-1.0, float("nan"), float("inf")])
def test_weights_that_are_no_probability_are_refused(form, replace, bad):
    with pytest.raises(ValueError, match=f"Edge 1 has sampling weight {bad}"):
        sample(form, source([0]), star(w=[1.0, bad, 1]), [1], replace=replace, prob_name="w")


@FORMS
@LINK_NAMES
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize("key", [None, "a:r:b"])
def test_the_target_edge_and_its_reverse_are_in_no_layer(form, name, early, direction, key):
    edges = [1, 2, 3, 4], [0, 0, 0, 0]
    graph = gb.from_edges({key: edges} if key else edges, undirected=True)
    options = {"include_reverse_edges": True, "reverse_etypes_mapping": key and {key: "b:rev_r:a"}}
    stage = getattr(source({key: [[1, 0]]} if key else [[1, 0]], name), form)
    if early:
        pipe = stage(graph, [-1, -1], direction=direction, exclude_seed_edges=True, **options)
    else:
        pipe = stage(graph, [-1, -1], direction=direction).exclude_seed_edges(**options)
    batch = only(pipe)
    for i, expected in enumerate([[1, 1, 2, 2, 3, 3], [1, 2, 3]]):
        assert sorted(torch.cat(list(reference.typed(batch.edge_ids(i)).values())).tolist()) == expected


@FORMS
def test_excluding_before_sampling_keeps_the_full_fanout(form):
    pipe = getattr(source([[1, 0]] * 50, batch_size=1), form)(star(w=[1.0] * 4), [3], exclude_seed_edges=True)
    assert all(batch.edge_ids(0).tolist() == [1, 2, 3] for batch in pipe)


def test_a_pair_that_is_no_edge_is_accepted():
    pipe = source([[0, 2]]).sample_neighbor(gb.from_edges(([0, 1], [1, 2])), [-1], exclude_seed_edges=True)
    assert sources_by_column(only(pipe.exclude_seed_edges())) == [[], [1]]


def test_exclusion_compares_whole_ids():
    (layer,) = only(source([0]).sample_neighbor(small_graph(), [-1])).sampled_subgraphs
    assert layer.exclude_edges(torch.tensor([[0, 2**32], [1, 2**32], [2**32 + 1, 0]])).original_edge_ids.tolist() == [
        0,
        1,
    ]


@TEMPORAL_FORMS
@NODE_NAMES
def test_only_the_seed_after_an_edge_gets_it(form, name):
    batch = sample(form, source([0] * 3, name, timestamp=[1, 2, 3]), star(t=[2]), [5], edge_timestamp_attr_name="t")
    assert sources_by_column(batch) == [[], [], [1]]


@pytest.mark.parametrize("times", [[1, 5, 8, 12], [8, 12, 1, 5]])
@pytest.mark.parametrize(
    ("fanout", "options", "expected"), [(-1, {"window": 6}, [5, 8]), (1, {"strategy": "last"}, [8])]
)
def test_recent_edges(times, fanout, options, expected):
    pipe = source([0], timestamp=[10])
    batch = only(pipe.temporal_sample_neighbor(star(t=times), [fanout], edge_timestamp_attr_name="t", **options))
    assert sorted(times[i] for i in batch.edge_ids(0)) == expected


@pytest.mark.parametrize("strategy", ["uniform", "last"])
@pytest.mark.parametrize("order", [1, -1])
def test_times_at_the_ends_of_int64(strategy, order):
    times = [-(2**63) + 1, -5, 2**63 - 2, 2**63 - 1][::order]
    pipe = source([0] * 3, timestamp=[-(2**63), -(2**63) + 2, 2**63 - 1])
    options = {"edge_timestamp_attr_name": "t", "window": 2**62, "strategy": strategy}
    batch = only(pipe.temporal_sample_neighbor(star(t=times), [2], **options))
    assert [[times[node - 1] for node in own] for own in sources_by_column(batch)] == [[], [-(2**63) + 1], [2**63 - 2]]


@LINK_NAMES
def test_both_ends_of_a_pair_take_its_time(name):
    graph = gb.from_edges(([1] * 4, [3, 0, 4, 2]), edge_attributes={"t": torch.full((4,), 15)})
    pipe = source([[3, 0], [4, 2]], name, timestamp=[10, 20])
    batch = only(pipe.temporal_sample_neighbor(graph, [-1], edge_timestamp_attr_name="t"))
    assert dict(zip(batch.input_nodes.tolist(), sources_by_column(batch))) == {3: [], 0: [], 4: [1], 2: [1]}


@TEMPORAL_FORMS
def test_temporal_sampling_takes_all_of_a_long_column(form):
    batch = sample(form, source([0], timestamp=[1500]), star(t=torch.arange(2000)), [-1], edge_timestamp_attr_name="t")
    assert batch.edge_ids(0).tolist() == list(range(1500))


def test_times_that_change_unnoticed_do_not_leak_the_future():
    graph = star(t=torch.arange(100))
    pipe = source([0], timestamp=[50]).temporal_sample_neighbor(graph, [-1], edge_timestamp_attr_name="t")
    only(pipe)
    graph.edge_attribute("t").numpy()[7] = 99
    assert only(pipe).edge_ids(0).tolist() == [i for i in range(50) if i != 7]


@FORMS
@NODE_NAMES
def test_disjoint_seeds_each_own_their_copy_of_a_neighbour(form, name):
    batch = sample(form, source([0, 1], name), gb.from_edges(([2, 2], [0, 1])), [-1], disjoint=True)
    assert batch.input_nodes.tolist() == [0, 1, 2, 2] and batch.owners.tolist() == [0, 1, 0, 1]


def test_out_edges_keep_their_ids_weights_and_features():
    graph = gb.from_edges({"a:r:b": ([1, 0, 0, 0], [0, 2, 1, 0])}, edge_attributes={"w": torch.tensor([1.0, 1, 0, 1])})
    store = gb.BasicFeatureStore({("edge", "a:r:b", "x"): gb.TorchBasedFeature(torch.arange(10, 14)[:, None])})
    pipe = source({"a": [0]}).sample_neighbor(graph, [{"a:r:b": -1}], prob_name="w", direction="out")
    batch = only(pipe.fetch_feature(store, None, {"a:r:b": ["x"]}))
    assert sources_by_column(batch, 0, "b:rev_r:a") == [[0, 2]]
    assert plain(batch.edge_features) == [{("b:rev_r:a", "x"): [[13], [11]]}]


def test_induced_layers_hold_the_edges_that_sampling_passed_over():
    graph = gb.from_edges(([1, 2, 1, 3, 0], [0, 0, 2, 1, 1]))
    batch = only(source([0]).sample_neighbor(graph, [0, -1], induced=True))
    assert sources_by_column(batch, 0) == [[1, 2], [0], [1]] and sources_by_column(batch, 1) == [[1, 2]]
    with pytest.raises(ValueError, match="merged"):
        source([0]).sample_neighbor(graph, [1], deduplicate=False, induced=True)


@FORMS
def test_any_number_of_threads_gives_the_same_tensors(form):
    graph = random_graph(2000, 40_000)
    pipes = [getattr(source(torch.arange(2000), batch_size=250), form)(graph, [5, 5]) for _ in range(3)]
    first, *others = (list(gb.DataLoader(pipe, num_workers=count)) for pipe, count in zip(pipes, (1, 2, 8)))
    assert_same(others, [first, first])


@pytest.mark.parametrize("num_nodes", [3000, 13_000_000], ids=["a table by node", "a hash table"])
def test_rows_of_a_large_batch_are_in_order_of_first_appearance(num_nodes):
    rng = np.random.default_rng(0)
    used = rng.choice(num_nodes, 3000, replace=False)
    graph = gb.from_edges(rng.choice(used, (2, 60_000)), num_nodes)
    for batch in source(used[:2000], batch_size=1000).sample_neighbor(graph, [10, 10]):
        for layer in batch.sampled_subgraphs:
            position = torch.argsort(graph.edge_attribute(gb.ORIGINAL_EDGE_ID))[layer.original_edge_ids]
            nodes, rows = graph.indices[position].tolist(), layer.original_row_node_ids
            assert rows.tolist() == list(dict.fromkeys(layer.original_column_node_ids.tolist() + nodes))
            assert rows[layer.sampled_csc.indices].tolist() == nodes


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("options", [{"strategy": "last"}, {"strategy": "last", "window": 4, "disjoint": True}, {}])
def test_long_timed_columns_agree_with_the_reference(seed, options):
    graph = reference.random_plain_graph(random.Random(seed), seed % 2, most_nodes=3, most_edges=400)
    key = "a" if seed % 2 else None
    seeds, times = [0] * 14, list(range(-3, 11))
    given = source({key: seeds} if key else seeds, timestamp={key: times} if key else times)
    options = {"edge_timestamp_attr_name": "time", **options}
    batch = only(given.temporal_sample_neighbor(graph.build(), [1, 40], **options))
    reference.check_neighbors(graph, only(given), batch, [1, 40], **options)


def test_a_temporal_sampler_says_how_to_merge_nodes():
    with pytest.raises(TypeError, match="only with disjoint=True"):
        gb.pipe([]).temporal_sample_neighbor(gb.from_edges(([0], [1])), [1], deduplicate=True)
