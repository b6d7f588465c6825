"""The flat and dense forms, against counting edges one by one."""

import collections

import pytest
import torch

import gbpipes as gb
from gbpipes.batch import union
from gbpipes.batch.flat import to_flat
from gbpipes.core.record import replace
from tests.padding.pipelines import KINDS, ends, pipeline, signature, typed
from tests.support import assert_same


def name_of(key):
    return key and ":".join(key)


def listed(layer, key):
    """(source, column, ID) for each edge of an unpadded layer."""
    csc = typed(layer.sampled_csc)[key]
    ids = typed(layer.original_edge_ids).get(key)
    ids = [None] * len(csc.indices) if ids is None else ids.tolist()
    return list(zip(csc.indices.tolist(), gb.expand_indptr(csc.indptr).tolist(), ids))


def check_union(batch, flat):
    for key, edges in typed(flat.edge_index).items():
        nodes, expected = typed(batch.input_nodes)[ends(key)[0]].tolist(), {}
        for layer in batch.sampled_subgraphs:  # the k-th copy of an edge starts at its row in the innermost layer
            copies = collections.Counter()
            for row, column, edge in listed(layer, name_of(key)):
                copies[nodes[row], column, edge] += 1
                expected[nodes[row], column, edge, copies[nodes[row], column, edge]] = row, column, edge
        ids = [None] * edges.shape[1] if flat.edge_ids is None else typed(flat.edge_ids)[key].tolist()
        assert collections.Counter(zip(*edges.tolist(), ids)) == collections.Counter(expected.values())
        assert edges.dtype == torch.int64 and edges[1].diff().ge(0).all()


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"disjoint": True}, {"fanouts": (-1, -1, -1)}])
@pytest.mark.parametrize("deduplicate", [True, False])
@pytest.mark.parametrize("typing", ["untyped", "typed"])
@pytest.mark.parametrize("with_ids", [True, False])
def test_an_edge_appears_as_often_as_in_the_layer_that_has_it_most(typing, options, deduplicate, with_ids, monkeypatch):
    _, build = pipeline(typing, deduplicate=deduplicate, **options)
    for batch in build():
        for layer in () if with_ids else batch.sampled_subgraphs:
            layer.original_edge_ids = None
        flat = batch.to_flat()
        check_union(batch, flat)
        with monkeypatch.context() as patch:  # the path of GPUs and of the compiler
            patch.setattr(union, "is_compiling", lambda: True)
            assert_same(batch.to_flat(), flat)


@pytest.mark.parametrize(("typing", "task", "dialect"), KINDS)
def test_the_padded_form_is_the_unpadded_one_and_then_padding_alone(typing, task, dialect, monkeypatch):
    world, build = pipeline(typing, task, dialect)
    shapes = []
    for batch, padded in zip(world.fetched(build()), world.fetched(build().pad_to_fixed_size(pad_values={"w": -1}))):
        plain, flat = batch.to_flat(), padded.to_flat()
        shapes.append(signature(flat))
        real_nodes = {key: int(mask.sum()) for key, mask in typed(flat.nodes_mask).items()}
        for key, edges in typed(flat.edge_index).items():
            mask, count = typed(flat.edges_mask)[key], typed(plain.edge_index)[key].shape[1]
            assert torch.equal(mask, torch.arange(len(mask)) < count)
            assert torch.equal(edges[:, :count], typed(plain.edge_index)[key])
            for row, end in zip(edges[:, count:], ends(key)):
                assert real_nodes[end] <= row.min() and row.max() < len(typed(flat.x)[end])
            weights = world.w[name_of(key)][typed(flat.edge_ids)[key]]
            assert torch.equal(typed(flat.edge_attr)[key], torch.where(mask[:, None], weights, -1))
            assert torch.equal(typed(plain.edge_attr)[key], weights[:count])
        for key, rows in typed(flat.compacted_seeds).items():
            mask, seeds = typed(flat.seeds_mask)[key], typed(padded.seeds)[key]
            for i, end in enumerate([key] if task == "nodes" else ends(key)):
                column, ids = rows.view(len(rows), -1)[:, i], seeds.view(len(seeds), -1)[:, i]
                assert torch.equal(typed(flat.node_ids)[end][column][mask].long(), ids[mask].long())
                assert (column[~mask] >= real_nodes[end]).all()
        with monkeypatch.context() as patch:
            patch.setattr(union, "is_compiling", lambda: True)
            assert_same(padded.to_flat(), flat)
    assert all(shape == shapes[0] for shape in shapes)


@pytest.mark.parametrize("form", ["layers", "padded", "disjoint", "graph batch"])
def test_messages_over_unmerged_nodes_count_each_path_once(form):
    edges = torch.randint(12, (2, 50))
    graph = gb.from_edges(edges, 12, edge_attributes={"t": torch.arange(50)})
    pipe = gb.ItemSampler(gb.ItemSet((torch.arange(4), torch.full((4,), 40)), ("seeds", "timestamp")), 4)
    if form == "graph batch":
        pipe = gb.ItemSampler(gb.ItemSet(4, "seeds"), 4)
        (batch,) = pipe.sample_neighbor(gb.from_edges(edges[:, :40], 12), [-1] * 3, deduplicate=False, disjoint=True)
        flat = batch.to_graph_batch()
        rows, adjacency = flat.seed_rows, torch.zeros(flat.num_nodes, flat.num_nodes)
        adjacency.index_put_(tuple(flat.edge_index.flip(0)), torch.ones(()), accumulate=True)
    else:
        pipe = pipe.temporal_sample_neighbor(graph, [-1] * 3, edge_timestamp_attr_name="t", disjoint=form == "disjoint")
        (batch,) = pipe.pad_to_fixed_size() if form == "padded" else pipe
        flat = batch.to_flat()
        rows, adjacency = flat.compacted_seeds[:4], gb.dense_adjacency(flat)
    whole = torch.zeros(12, 12).index_put_(tuple(edges[:, :40].flip(0)), torch.ones(()), accumulate=True)
    found, expected = flat.node_ids.float() + 1, torch.arange(12.0) + 1
    for _ in range(3):
        found, expected = adjacency @ found, whole @ expected
        assert torch.equal(found[rows], expected[:4])


def test_merging_by_pair_sorts_by_source():
    def by_pair(edges):
        return union.without_parallel_edges(union.sorted_by_source(edges))

    _, build = pipeline()
    for padded in build().pad_to_fixed_size():
        batch = padded.unpad()
        expected = sorted({edge[:2] for layer in batch.sampled_subgraphs for edge in listed(layer, None)})
        flat = to_flat(padded, by_pair)
        for edges in to_flat(batch, by_pair).edge_index, flat.edge_index[:, flat.edges_mask]:
            assert list(zip(*edges.tolist())) == expected


def test_the_loader_can_flatten_and_move_batches():
    world, build = pipeline("typed")
    pipe = world.fetched(build()).pad_to_fixed_size().map(gb.MiniBatch.to_flat).copy_to("meta")
    flats = list(gb.DataLoader(pipe))
    assert len(flats) == 5 and all(flat.x["u"].is_meta and flat.edge_index["u", "b", "i"].is_meta for flat in flats)


def test_isolated_seeds_have_no_edges():
    graph = gb.from_edges(([0], [1]), 5)
    pipe = gb.ItemSampler(gb.ItemSet(torch.tensor([3, 4]), names="seeds"), 2).sample_neighbor(graph, [2, 2])
    assert next(iter(pipe)).to_flat().edge_index.shape == (2, 0)
    for sizes in "auto", gb.FixedSizes([3, 3, 3], [0, 0]):
        flat = next(iter(pipe.pad_to_fixed_size(sizes))).to_flat()
        assert not flat.edges_mask.any() and (flat.edge_index >= 2).all()


def test_bad_input():
    with pytest.raises(ValueError, match="sample_neighbor"):
        gb.MiniBatch(seeds=torch.arange(3)).to_flat()
    batch = next(iter(pipeline()[1]()))
    with pytest.raises(ValueError, match="exactly one node feature"):
        _ = batch.to_flat().x
    with pytest.raises(TypeError, match="to_flat"):
        gb.dense_adjacency(batch)
    with pytest.raises(ValueError, match="vector over"):
        gb.dense_adjacency(batch.to_flat(), torch.ones(1))
    short = replace(batch.sampled_subgraphs[0], original_edge_ids=torch.arange(2))
    with pytest.raises(ValueError, match="an ID for each edge"):
        replace(batch, sampled_subgraphs=[short]).to_flat()
    batch.sampled_subgraphs[0].sampled_csc.indices[0] = 10**6
    with pytest.raises(ValueError, match="out of range"):
        batch.to_flat()


@pytest.mark.parametrize("typing", ["untyped", "typed"])
def test_dense_matrices_hold_the_real_edges_alone(typing):
    world, build = pipeline(typing)
    for padded in world.fetched(build()).pad_to_fixed_size(pad_values={"w": float("nan")}):
        batch = padded.unpad()
        for i, layer in enumerate(padded.sampled_subgraphs):
            weights = {key: padded.edge_features[i]["w" if key is None else (key, "w")][:, 0] for key in world.w}
            counts, sums = gb.dense_adjacency(layer), gb.dense_adjacency(layer, world.spelled(weights), torch.float64)
            for key in world.w:
                source, destination = ends(key)
                shape = len(typed(layer.columns_mask)[destination]), len(typed(layer.rows_mask)[source])
                expected_counts, expected_sums = torch.zeros(shape), torch.zeros(shape, dtype=torch.float64)
                for row, column, edge in listed(batch.sampled_subgraphs[i], key):
                    expected_counts[column, row] += 1
                    expected_sums[column, row] += world.w[key][edge, 0]
                torch.testing.assert_close((typed(counts)[key], typed(sums)[key]), (expected_counts, expected_sums))
        plain = batch.to_flat()
        for key, matrix in typed(gb.dense_adjacency(padded.to_flat())).items():
            expected = torch.zeros_like(matrix)
            for row, column in typed(plain.edge_index)[key].T.tolist():
                expected[column, row] += 1
            assert torch.equal(matrix, expected)
