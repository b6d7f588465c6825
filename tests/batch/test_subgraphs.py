import pytest
import torch

import gbpipes as gb
from gbpipes.core.types import ends_of, to_typed
from tests.packing.small_graphs import check_valid, shapes_of
from tests.support import assert_same, plain, random_graph, random_typed_graph

STORE = gb.BasicFeatureStore(
    {("node", None, "feat"): torch.arange(200.0)[:, None], ("edge", None, "feat"): -torch.arange(1500.0)}
)


def sampled(seeds, graph=None, fanouts=(3, 2)):
    def items(ids):
        return gb.ItemSet((ids, ids.view(len(ids), -1)[:, 0] % 5), names=("seeds", "labels"))

    typed = isinstance(seeds, dict)
    item_set = gb.HeteroItemSet({key: items(ids) for key, ids in seeds.items()}) if typed else items(seeds)
    pipe = gb.ItemSampler(item_set, 6, seed=0).sample_neighbor(graph or random_graph(), fanouts, disjoint=True)
    return pipe if typed else pipe.fetch_feature(STORE, ["feat"], ["feat"])


def reference(batch, owner):
    """One owner's nodes and distinct edges, in IDs of the whole graph."""
    ids, owners = to_typed(batch.input_nodes), to_typed(batch.owners)
    edges = {name: set() for name in to_typed(batch.sampled_subgraphs[0].sampled_csc)}
    for layer in batch.sampled_subgraphs:
        for name, csc in to_typed(layer.sampled_csc).items():
            source, target = ends_of(name)
            for row, column, edge in zip(
                csc.indices, gb.expand_indptr(csc.indptr), to_typed(layer.original_edge_ids)[name]
            ):
                if owners[target][column] == owner:
                    edges[name].add((int(ids[source][row]), int(ids[target][column]), int(edge)))
    return {name: ids[name][owners[name] == owner].tolist() for name in ids}, {k: sorted(v) for k, v in edges.items()}


def contents(graph):
    ids = to_typed(graph.node_ids)
    edges = {
        name: sorted(
            zip(*plain([*(ids[end][at] for end, at in zip(ends_of(name), ends)), to_typed(graph.edge_ids)[name]]))
        )
        for name, ends in to_typed(graph.edge_index).items()
    }
    return plain(ids), edges


PAIRS = torch.tensor([[i, 7 * i % 20] for i in range(20)])  # the first is a loop


@pytest.mark.parametrize(
    "seeds",
    [
        torch.arange(20) // 2,
        PAIRS,
        {"u": torch.arange(8), "i": torch.arange(9)},
        {"u:b:i": PAIRS[:8], "u:f:u": PAIRS[:9]},
    ],
)
def test_each_seed_gets_its_subgraph_and_packs_keep_them(seeds):
    graph = random_typed_graph() if isinstance(seeds, dict) else None
    batches = list(sampled(seeds, graph))
    expected = [reference(batch, owner) for batch in batches for owner in range(batch.to_graph_batch().num_graphs)]
    assert [contents(one) for batch in batches for one in batch.to_graph_batch().unbatch()] == expected

    packs = list(sampled(seeds, graph).pack(gb.FixedSizeOptions(60, None, 5)))
    assert all(shapes_of(pack) == shapes_of(packs[0]) for pack in packs)
    for pack in packs:
        check_valid(pack)
    singles = [one for pack in packs for one in pack.unbatch()]
    assert [*map(contents, singles)] == expected
    rows = [(key, row) for key, ids in to_typed(seeds).items() for row in ids.view(len(ids), -1).tolist()]
    for one, (key, row) in zip(singles, rows, strict=True):
        assert one.y.tolist() == [row[0] % 5] and (key is None or one.seed_type == [key])
        for end, name in enumerate(ends_of(key) if len(row) == 2 else [key]):
            marks = to_typed(one.is_seed)[name]
            assert to_typed(one.node_ids)[name][marks.view(len(marks), -1)[:, end]].tolist() == [row[end]]


@pytest.mark.parametrize("seeds", [torch.arange(20), PAIRS])
@pytest.mark.parametrize("nodes", [60, 5])
def test_features_follow_and_seed_rows_stay_right_even_when_trimmed(seeds, nodes):
    found = []
    for pack in sampled(seeds).pack(gb.FixedSizeOptions(nodes, 80, 5), on_overflow="trim"):
        assert torch.equal(pack.feat[:, 0], pack.node_ids.float()) and torch.equal(
            pack.edge_feat, -pack.edge_ids.float()
        )
        assert not pack.nodes_mask[pack.seed_rows[~pack.graphs_mask]].any()
        found.append(pack.node_ids[pack.seed_rows][pack.graphs_mask])
    assert torch.equal(torch.cat(found), seeds)


def test_a_shared_neighbour_is_in_both_subgraphs():
    graph = gb.from_edges([[2, 2], [0, 1]])
    (batch,) = gb.ItemSampler(gb.ItemSet(2, "seeds"), 2).sample_neighbor(graph, [-1, -1], disjoint=True)
    graphs = batch.to_graph_batch()
    assert plain([graphs.node_ids, graphs.edge_index, graphs.seed_rows]) == [[0, 2, 1, 2], [[1, 3], [0, 2]], [0, 2]]


def test_a_padded_batch_gives_the_same_graphs():
    padded = sampled(PAIRS).pad_to_fixed_size()
    assert_same([batch.to_graph_batch() for batch in padded], [batch.to_graph_batch() for batch in sampled(PAIRS)])


def test_a_merged_sample_is_refused():
    pipe = gb.ItemSampler(gb.ItemSet(4, "seeds"), 2).sample_neighbor(random_graph(), [2])
    with pytest.raises(ValueError, match="disjoint=True"):
        list(pipe.pack(gb.FixedSizeOptions(50, 50, 5)))
