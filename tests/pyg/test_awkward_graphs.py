"""Whichever graph comes first or shares a batch, the result is PyG's, or an error that names the attribute."""

import itertools

import pytest
import torch

import gbpipes as gb
from gbpipes import pyg
from tests.pyg.fakes import assert_same_graph, geometric

Data, HeteroData, Batch = geometric.data.Data, geometric.data.HeteroData, geometric.data.Batch


class Lazy(list):
    """A dataset that the loaders read for each batch."""


class Bonded(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self.num_edges if key == "twin" else super().__inc__(key, value, *args, **kwargs)


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return torch.tensor([[self.num_nodes], [len(self.x_t)]]) if key == "edge_index" else 0


class SharedWords(HeteroData):
    def __inc__(self, key, value, *args, **kwargs):
        return torch.tensor([[self["doc"].num_nodes], [0]]) if key == "edge_index" else 0


def graph(nodes, edges, kind=Data, **attributes):
    return kind(x=torch.ones(nodes, 1), edge_index=torch.arange(2 * edges).view(2, edges) % max(nodes, 1), **attributes)


def typed(docs, words, kind=HeteroData):
    data = kind()
    data["doc"].x = torch.ones(docs, 1)
    if words is not None:
        data["word"].x = torch.ones(words, 2)
        data["doc", "has", "word"].edge_index = torch.zeros(2, min(docs, words), dtype=torch.int64)
    return data


def rows(count, dtype=torch.int64):
    return torch.zeros(count, dtype=dtype)


NAN = float("nan")
REFUSED = {
    "twin": [graph(n, e, Bonded, twin=torch.arange(e)) for n, e in [(1, 0), (3, 3), (3, 4)]],
    "edge_index": [graph(n, 1, Bipartite, x_t=torch.ones(t, 1)) for n, t in [(2, 2), (2, 3), (3, 1)]],
    "doc:has:word": [typed(docs, words, SharedWords) for docs, words in [(1, 0), (2, 3), (1, 1)]],
    "stamp": [graph(2, 3, stamp=stamp) for stamp in (1_700_000_001, 5, NAN)],
    "time": [graph(2, 3, time=torch.tensor([time])) for time in (1_700_000_001, 5, NAN)],
}
ACCEPTED = {
    "index": [graph(n, n + 1 if n else 0, parent_index=rows(n)) for n in (0, 2, 3)],
    "numbers": [graph(2, 3, y=y) for y in (True, 2, 2.5)],
    "lists": [graph(2, 3, words=words) for words in ([], ["a", "b"], ["c"])],
    "typed": [typed(docs, words) for docs, words in [(0, 0), (2, 0), (1, 3)]],
}


@pytest.mark.parametrize("dataset", [list, Lazy])
@pytest.mark.parametrize("name", [*REFUSED, *ACCEPTED])
def test_the_plain_loader_gives_pygs_batches(name, dataset):
    for graphs, size in itertools.product(itertools.permutations((REFUSED | ACCEPTED)[name]), (1, 2, 3)):
        loaders = (
            kind(dataset(graphs), size, follow_batch=["words"])
            for kind in (pyg.DataLoader, geometric.loader.DataLoader)
        )
        for ours, theirs in zip(*loaders, strict=True):
            if name in ("stamp", "time"):
                ours[name], theirs[name] = ours[name].nan_to_num(), theirs[name].nan_to_num()
            assert_same_graph(ours, theirs)


@pytest.mark.parametrize("name", REFUSED)
def test_what_columns_cannot_hold_is_named_in_any_order(name):
    for graphs in itertools.permutations(REFUSED[name]):
        with pytest.raises(ValueError, match=name):
            gb.GraphSet.from_pyg(graphs)
        for dataset in (list, Lazy):
            with pytest.raises(ValueError, match=name):
                list(pyg.FixedSizeDataLoader(dataset(graphs)))


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_set_holds_what_pyg_joins_in_any_order(name):
    for graphs in itertools.permutations(ACCEPTED[name]):
        batch = gb.GraphSet.from_pyg(graphs).batch().to_pyg()
        del batch["graph_ids"]
        assert_same_graph(batch, Batch.from_data_list(list(graphs)))


PADDED = {
    **ACCEPTED,
    "no width": [graph(1, 0, edge_attr=torch.tensor([])), graph(3, 4, edge_attr=rows((4, 7)))],
    "no attribute": [graph(1, 0), graph(3, 4, edge_attr=rows((4, 7)))],
    "no edge_index": [Data(x=torch.ones(1, 1)), graph(3, 4, edge_attr=rows(4))],
    "no type": [typed(2, None), typed(1, 3)],
}


@pytest.mark.parametrize("name", PADDED)
def test_fixed_batches_are_the_same_if_graphs_are_read_for_each(name):
    def layout(batch):
        return [(tensor.shape, tensor.dtype) for tensor in pyg.PyGArgsParser().yieldTensors(batch)]

    for graphs in itertools.permutations(PADDED[name]):
        copied, read = (list(pyg.FixedSizeDataLoader(dataset(graphs))) for dataset in (list, Lazy))
        for one, other in zip(copied, read, strict=True):
            assert layout(one) == layout(other) == layout(read[0])
            assert_same_graph(one, other)
