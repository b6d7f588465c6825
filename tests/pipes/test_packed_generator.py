import itertools

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.packing.small_graphs import TYPED, as_set, random_graphs
from tests.support import assert_same

DATA = gb.GeneratedGraphData(2048, 24, 50)
SHAPES = {"node_feat": (249, 9), "edge_feat": (512, 3), "node_graph_idx": (249,), "edge_graph_idx": (512,)}


def spec(shapes):
    common = {"input_dtype": torch.int32, "model_dtype": torch.int32, "pad_value": 0}
    return {name: {"shape": shape, "input_name": name, **common} for name, shape in shapes.items()}


def founding(**options):
    return gb.PackedBatchGenerator(54, 3, 248, 512, DATA, 10, False, input_spec=spec(SHAPES), **options)


def varied(count=30):
    batch = as_set([graph for graph in random_graphs(count) if len(graph["x"][None])]).batch()
    return gb.GraphSet.from_arrays(
        batch.ptr.diff(),
        batch.batch[batch.edge_index[0]].bincount(minlength=batch.num_graphs),
        batch.edge_index,
        local_ids=False,
        node_feat=batch.x.long(),
        edge_feat=batch.edge_attr[:, None],
        y=batch.graph_ids - 1.0,  # so that one true label is -1
    )


def test_generated_graphs_are_connected_symmetric_and_split_whole():
    assert [len(fold) for fold in DATA.values()] == [1638, 205, 205]
    assert torch.equal(torch.cat([*DATA.get_idx_split().values()]), torch.arange(2048))
    graph = DATA["test"][7]
    edges = {*map(tuple, graph.edge_index.T.tolist())}
    assert {(i, i + 1) for i in range(23)} <= edges == {(b, a) for a, b in edges if a != b}
    whole = DATA.graphs.batch()
    assert (whole.node_feat.dtype, whole.y.dtype, graph.edge_feat.shape) == (torch.int32, torch.float32, (50, 3))
    assert (whole.node_feat.amax(0) + 1).tolist() == [*DATA.vocabularies["node_feat"]]
    assert 0 <= whole.y.min() < 0.1 < 1.9 < whole.y.max() < 2
    with pytest.raises(AssertionError, match="even"):
        gb.GeneratedGraphData(10, 24, 51)


def test_ten_repeats_are_a_finite_torch_iterable():
    generator = founding()
    dataset = generator.get_dataset(repeat_num=10)
    assert isinstance(dataset, torch.utils.data.IterableDataset)
    assert (generator.packs_per_epoch, generator.batches_per_epoch, generator.n_graphs_per_epoch) == (546, 11, 1638)
    assert sum(1 for _ in dataset) == 10 * 546 // 54


def test_the_spec_sets_the_shapes_and_dtypes():
    inputs, _ = next(iter(founding()))
    assert {name: inputs[name].shape[1:] for name in SHAPES} == SHAPES
    assert {(len(tensor), tensor.dtype) for tensor in inputs.values()} == {(54, torch.int32)}


def test_labels_have_a_dummy_in_slot_0():
    _, (labels,) = next(iter(founding()))
    assert labels.shape == (54, 4, 1) and (labels[:, 0] == -1).all()
    assert torch.equal(labels[:, 1:].flatten(), DATA["train"][:162].batch().y)


def test_the_ground_truth_matches_an_epoch_with_its_remainder():
    truth, masks = founding().get_ground_truth_and_masks()
    assert truth.shape == masks.shape == (546, 4) and (truth[:, 0] == -1).all() and not masks[:, 0].any()
    generator = gb.PackedBatchGenerator(4, 3, 20, 30, varied(), randomize=False, pad_remainder=True)
    truth, masks = generator.get_ground_truth_and_masks()
    assert len(truth) == 4 * len(generator) == generator.packs_per_epoch_with_padding > generator.packs_per_epoch
    assert np.array_equal(torch.cat([labels[..., 0] for _, (labels,) in generator]), truth)
    assert truth[masks].tolist() == [*range(-1, len(varied()) - 1)]
    with pytest.raises(AssertionError, match="randomize=False"):
        gb.PackedBatchGenerator(4, 3, 20, 30, varied()).get_ground_truth_and_masks()


@pytest.mark.parametrize("strategy", ["streaming", "pad_to_max"])
def test_tight_packs_hold_every_graph_behind_the_dummy(strategy):
    graphs, seen = varied(), []
    generator = gb.PackedBatchGenerator(2, 4, 15, 20, graphs, pad_remainder=True, packing_strategy=strategy, seed=0)
    for inputs, (labels,) in generator:
        for number in range(2):
            pack = {name: tensor[number] for name, tensor in inputs.items()}
            for level in ("node", "edge"):
                assert torch.equal(pack[f"{level}_mask"].bool(), pack[f"{level}_graph_idx"] > 0)
                assert not pack[f"{level}_mask"][0] and not pack[f"{level}_feat"][pack[f"{level}_mask"] == 0].any()
            ends = torch.stack([pack["senders"], pack["receivers"]])
            assert not ends[:, pack["edge_mask"] == 0].any()
            for slot in range(1, pack["node_graph_idx"].max() + 1):
                seen.append(int(labels[number, slot]) + 1)
                nodes, edges = (pack["node_graph_idx"] == slot).nonzero()[:, 0], pack["edge_graph_idx"] == slot
                graph = graphs[seen[-1]]
                found = [pack["node_feat"][nodes], pack["edge_feat"][edges], ends[:, edges] - nodes[0]]
                assert_same(found, [graph.node_feat, graph.edge_feat, graph.edge_index])
    assert sorted(seen) == list(range(len(graphs))) != seen
    if strategy == "streaming":
        assert generator.stats["nodes"]["closed"] and generator.stats["edges"]["closed"]
        assert generator.stats["nodes"]["efficiency"] == pytest.approx(
            graphs.num_nodes.sum() / 15 / generator.packs_per_epoch
        )


def test_a_spec_without_a_spare_edge_row_holds_one_edge_less():
    shapes = {"node_feat": (49, 9), "edge_feat": (100, 3), "node_graph_idx": (49,), "edge_graph_idx": (100,)}
    generator = gb.PackedBatchGenerator(1, 2, 48, 100, DATA["test"], input_spec=spec(shapes))
    assert generator.packs_per_epoch == 205 and next(iter(generator))[0]["edge_mask"].shape == (100,)


def test_noise_needs_its_flag_and_a_random_training_fold():
    def first(**options):
        probabilities = {"noisy_nodes_noise_prob": 0.2, "noisy_edges_noise_prob": 0.5}
        return next(iter(gb.PackedBatchGenerator(54, 3, 80, 160, DATA, seed=0, **probabilities, **options)))

    (clean, labels), (noisy, (_, nodes, edges)) = first(), first(noisy_nodes=True, noisy_edges=True)
    assert len(labels) == 1
    for name, target, probability in (("node", nodes, 0.2), ("edge", edges, 0.5)):
        real, sizes = clean[f"{name}_mask"].bool(), torch.tensor(DATA.vocabularies[f"{name}_feat"])
        assert torch.equal(target[real], clean[f"{name}_feat"][real]) and (target[~real] == -1).all()
        found = noisy[f"{name}_feat"]
        changed = (found != target)[real].double().mean(0)
        assert (changed - probability * (1 - 1 / sizes)).abs().max() < 0.03
        assert not found[~real].any() and (found < sizes).all()
    for options in ({"fold": "valid"}, {"randomize": False}):
        assert_same(first(noisy_nodes=True, **options)[0], first(**options)[0])


def test_epochs_differ_repeat_for_ever_and_are_shared_out_to_workers():
    def labels_of(batches):
        return torch.cat([labels[0].flatten() for _, labels in batches])

    generator = gb.PackedBatchGenerator(2, 2, 48, 100, DATA, prop_to_use=0.02, normalize_labels=True, seed=0)
    assert generator.n_graphs_per_epoch == 32
    first, second = labels_of(itertools.islice(generator.get_dataset(), 16)).chunk(2)
    shared = labels_of(torch.utils.data.DataLoader(generator, None, num_workers=2))
    assert (
        not torch.equal(first, second)
        and first.sort()[0].equal(second.sort()[0])
        and shared.sort()[0].equal(first.sort()[0])
    )
    train = DATA["train"].batch().y
    torch.testing.assert_close(first[first != -1].sort()[0], ((train - train.mean()) / train.std(False))[:32].sort()[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_nodes_per_pack": 23}, RuntimeError, "Graph 0 has 24 nodes and 50 edges"),
        ({"prop_to_use": 0}, ValueError, "prop_to_use"),
        ({"prop_to_use": 1.5}, ValueError, "prop_to_use"),
        ({"packing_strategy": "tuple"}, AssertionError, "streaming"),
        ({"input_spec": ["node_feat"]}, TypeError, "a dict for each field"),
        ({"n_packs_per_batch": 2**62}, MemoryError, "GiB"),
        ({"fold": "dev"}, KeyError, "valid"),
        ({"input_masking_groups": [["a"]]}, NotImplementedError, "input masking"),
        ({"input_spec": spec({**SHAPES, "lap_eig_vecs": (249, 7)})}, NotImplementedError, "lap_eig_vecs"),
        ({"input_spec": spec({"node_feat": (249, 9)})}, KeyError, "lacks 'edge_feat'"),
        ({"input_spec": spec({**SHAPES, "node_feat": (249, 8)})}, ValueError, r"rows of shape \(9,\)"),
        ({"dataset": as_set(random_graphs(2))}, KeyError, "node_feat"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    limits = {"n_packs_per_batch": 2, "n_graphs_per_pack": 3, "n_nodes_per_pack": 248, "n_edges_per_pack": 512}
    with pytest.raises(error, match=message):
        gb.PackedBatchGenerator(**{**limits, "dataset": DATA, **options})


def test_the_noise_stage_draws_the_same_before_and_after_padding():
    def source():
        return gb.ItemSampler(DATA["test"], 64, seed=0)

    options, noise = gb.FixedSizeOptions(2000, 4000, 65), ({"node_feat": DATA.vocabularies["node_feat"]}, 0.3)
    before = list(gb.DataLoader(source().corrupt_features(*noise).pad_to_fixed_size(options), 2))
    assert_same(list(source().pad_to_fixed_size(options).corrupt_features(*noise)), before)
    batch = before[0]
    assert torch.equal(batch.unpad().clean_node_feat, DATA["test"][:64].batch().node_feat.long())
    assert (batch.clean_node_feat[~batch.nodes_mask] == -100).all() and not batch.node_feat[~batch.nodes_mask].any()
    assert 0.26 < (batch.node_feat != batch.clean_node_feat)[batch.nodes_mask, 0].double().mean() < 0.34


def test_the_noise_stage_takes_typed_stacks_and_refuses_what_is_not_categorical():
    packs = gb.PackedSampler(as_set(random_graphs(9, types=TYPED)), gb.FixedSizeOptions(20, 30, 4), packs_per_step=2)
    for noisy, clean in zip(packs.corrupt_features({("a:r:b", "edge_attr"): 1}, 1), packs, strict=True):
        assert not noisy.edge_attr["a:r:b"].any() and noisy.edge_attr["b:s:b"].equal(clean.edge_attr["b:s:b"])
        assert noisy.unpad().clean_edge_attr["a:r:b"].equal(clean.unpad().edge_attr["a:r:b"])
    for vocabularies, message in (({"x": 3}, "Only categories"), ({"z": 3}, "names 'z'"), ({"y": [2, 2]}, "1 columns")):
        with pytest.raises((TypeError, ValueError), match=message):
            list(packs.corrupt_features(vocabularies))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("senders", np.uint8), ("receivers", torch.int8), ("senders", torch.bfloat16), ("node_feat", torch.uint8)],
)
def test_a_dtype_too_narrow_for_a_field_is_refused(name, dtype):
    features = {"node_feat": np.arange(301)[:, None], "edge_feat": np.zeros((2, 1), np.int64)}
    graphs = gb.GraphSet.from_arrays([1, 300], [1, 1], [[0, 299], [0, 299]], graph_attributes={"y": [0, 1]}, **features)
    shapes = {"node_feat": (301, 1), "edge_feat": (2, 1), "node_graph_idx": (301,), "edge_graph_idx": (2,)}
    fields = spec({**shapes, "senders": (2,), "receivers": (2,)})
    fields[name]["input_dtype"] = dtype
    with pytest.raises(ValueError, match=f"'{name}'.*cannot hold its values, from 0 to 300"):
        gb.PackedBatchGenerator(1, 1, 300, 1, graphs, input_spec=fields)
    inputs, _ = next(iter(gb.PackedBatchGenerator(1, 1, 300, 1, graphs[:1], input_spec=fields)))
    assert inputs["senders"].tolist() == [[0, 1]]
