import pytest
import torch

import gbpipes as gb
from tests.support import plain

dgl = pytest.importorskip("dgl")


class Legacy(list):
    name, num_classes = "old", 3

    def __init__(self, item, **attributes):
        super().__init__([item])
        vars(self).update(attributes)


def untyped():
    graph = dgl.graph(([2, 0, 1], [1, 2, 0]), num_nodes=4)
    graph.ndata.update(feat=torch.eye(4), label=torch.tensor([2, 0, 1, 1]))
    graph.edata["w"] = torch.tensor([10.0, 11, 12])
    return graph


def typed():
    graph = dgl.heterograph({("a", "writes", "p"): ([0, 1], [2, 0]), ("p", "cites", "p"): ([0], [1])})
    graph.nodes["p"].data["feat"] = torch.eye(3)
    graph.edges["writes"].data["w"] = torch.tensor([10.0, 11])
    return graph


def splits(dataset):
    (task,) = dataset.tasks
    assert task.metadata == {"num_classes": 3, "name": "node_classification"}
    assert task.train_set.names == ("seeds", "labels")
    return plain([items[:] for items in (task.train_set, task.validation_set, task.test_set)])


@pytest.mark.parametrize("style", ["masks", "indices", "ogb"])
def test_an_untyped_dataset_in_each_style(style):
    graph, ids = untyped(), [torch.tensor(each) for each in ([0, 3], [1], [2])]
    if style == "masks":
        for name, each in zip(("train", "val", "test"), ids):
            graph.ndata[f"{name}_mask"] = torch.isin(torch.arange(4), each)
        legacy = Legacy(graph)
    elif style == "indices":
        legacy = Legacy(graph, train_idx=ids[0], val_idx=ids[1], test_idx=ids[2])
    else:
        split = dict(zip(("train", "valid", "test"), ids))
        legacy = Legacy((graph, graph.ndata.pop("label").view(-1, 1)), get_idx_split=lambda: split)
    dataset = gb.LegacyDataset(legacy)
    assert splits(dataset) == [[[0, 3], [2, 1]], [[1], [0]], [[2], [1]]]
    assert (dataset.dataset_name, dataset.graph.num_nodes, plain(dataset.all_nodes_set[:])) == ("old", 4, [0, 1, 2, 3])
    assert torch.equal(dataset.feature.read("node", None, "feat"), torch.eye(4))
    attributes = dataset.graph.edge_attributes
    assert (dataset.graph.indices.tolist(), attributes["w"].tolist()) == ([1, 2, 0], [12, 10, 11])  # T2
    assert dataset.feature.read("edge", None, "w", attributes[gb.ORIGINAL_EDGE_ID]).tolist() == [[12], [10], [11]]  # T9


def test_a_typed_dataset_in_ogbs_style():
    split = {name: {"p": torch.tensor([i])} for i, name in enumerate(("train", "valid", "test"))}
    dataset = gb.LegacyDataset(Legacy((typed(), {"p": torch.tensor([[2], [1], [0]])}), get_idx_split=lambda: split))
    assert splits(dataset) == [{"p": [[0], [2]]}, {"p": [[1], [1]]}, {"p": [[2], [0]]}]
    assert dataset.graph.num_edges == {"a:writes:p": 2, "p:cites:p": 1}
    assert dataset.feature.keys() == [("node", "p", "feat"), ("edge", "a:writes:p", "w")]


def test_what_is_not_one_labelled_graph_with_splits_is_refused():
    with pytest.raises(AssertionError, match="one graph, but has 2"):
        gb.LegacyDataset([untyped(), untyped()])
    with pytest.raises(ValueError, match="DGLGraph"):
        gb.LegacyDataset([{}])
    with pytest.raises(ValueError, match="AsNodePredDataset"):
        gb.LegacyDataset(Legacy(untyped()))
    with pytest.raises(ValueError, match="no labels"):
        gb.LegacyDataset(Legacy(typed(), train_idx=torch.tensor([0]), target_ntype="p"))


@pytest.mark.parametrize("legacy", [None, 3, "c", {"graph": 1}, {1}, [(1, 2, 3)]], ids=str)
def test_what_is_no_dataset_is_refused(legacy):
    with pytest.raises(ValueError, match="legacy must"):
        gb.LegacyDataset(legacy)


def test_masks_with_several_splits_are_not_merged_into_one():
    graph = untyped()
    graph.ndata.update(train_mask=torch.eye(4, 2).bool(), val_mask=torch.eye(4, 2).bool().flip(1))
    with pytest.raises(ValueError, match=r"shape \(4, 2\), which hold several splits"):
        gb.LegacyDataset(Legacy(graph))


@pytest.mark.parametrize(
    ("labels", "attributes", "error", "message"),
    [
        (torch.arange(4), {"train_idx": [-1]}, IndexError, "split's node.*-1"),
        (torch.arange(4), {"train_idx": [4]}, IndexError, "split's node.*4"),
        (torch.arange(4), {"train_idx": [[0, 1]]}, ValueError, "one dimension"),
        (torch.arange(4), {"train_idx": [True, False]}, TypeError, "mask"),
        (torch.arange(4), {"get_idx_split": lambda: {"train": [0]}}, ValueError, r"has \['train'\]"),
        (torch.arange(3), {"train_idx": [0]}, ValueError, "a label for each node"),
    ],
)
def test_bad_splits_and_labels_are_refused(labels, attributes, error, message):
    with pytest.raises(error, match=message):
        gb.LegacyDataset(Legacy((untyped(), labels), **attributes))
