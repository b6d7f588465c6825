"""OGB's folders, and objects with the layouts that its three dataset classes return."""

import gzip

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.datasets.files import parts_of
from tests.support import assert_same, plain

PLAIN = {
    "raw/edge": "0,1\n2,1\n",
    "raw/num-node-list": "4\n",
    "raw/num-edge-list": "2\n",
    "raw/node-feat": "0.5,1\n2,3\n4,5\n6,7\n",
    "raw/edge-feat": "0.5\n1.5\n",
    "raw/node_year": "2001\n2002\n2003\n2004\n",
    "raw/node-label": "1\n0\n2\n0\n",
    "split/time/train": "2\n0\n",
    "split/time/valid": "1\n",
    "split/time/test": "3\n",
}
TYPED = {
    "raw/num-node-dict": "author,paper\n3,2\n",
    "raw/triplet-type-list": "author,writes,paper\n",
    "raw/relations/author___writes___paper/edge": "0,1\n1,1\n",
    "raw/relations/author___writes___paper/num-edge-list": "2\n",
    "raw/relations/author___writes___paper/edge_reltype": "0\n0\n",
    "raw/node-feat/paper/node-feat": "0.5\n1.5\n",
    "raw/node-label/paper/node-label": "1\n0\n",
    "raw/nodetype-has-label": "author,paper\nFalse,True\n",
    "split/time/nodetype-has-split": "author,paper\nFalse,True\n",
    **{f"split/time/paper/{part}": "1\n" for part in ("train", "valid", "test")},
}


def unpack(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.csv.gz").write_bytes(gzip.compress(text.encode()))
    return folder


def contents(dataset):
    features = {tuple(key): plain(dataset.feature.read(*key)) for key in dataset.feature.keys()}  # noqa: SIM118
    task = dataset.tasks[0]
    return features, [plain(items[:]) for items in (task.train_set, task.validation_set, task.test_set)], task.metadata


def test_a_folder(tmp_path):
    dataset = gb.from_ogb(unpack(tmp_path / "ogbn_arxiv", PLAIN))
    assert_same(parts_of(dataset.graph), parts_of(gb.from_edges(([0, 2], [1, 1]), 4)))
    features, splits, metadata = contents(dataset)
    assert features == {
        ("node", None, "feat"): [[0.5, 1], [2, 3], [4, 5], [6, 7]],
        ("node", None, "year"): [[2001], [2002], [2003], [2004]],
        ("node", None, "label"): [1, 0, 2, 0],
        ("edge", None, "feat"): [[0.5], [1.5]],
    }
    assert splits == [[[2, 0], [2, 1]], [[1], [0]], [[3], [0]]] and metadata["num_classes"] == 3


def with_split(name):
    return {path.replace("time", name): text for path, text in PLAIN.items()}


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
@pytest.mark.parametrize(("split", "edges"), [("sales_ranking", 4), ("species", 4), ("time", 2)])
@pytest.mark.parametrize("name", ["data", "my_products"])
def test_the_split_and_not_the_name_says_whether_edges_are_stored_one_way(tmp_path, name, split, edges):
    folder = unpack(tmp_path / name, with_split(split))
    counts = [gb.from_ogb(folder, undirected=choice).graph.num_edges for choice in (None, False, True)]
    assert counts == [edges, 2, 4]


@pytest.mark.parametrize(
    ("name", "split", "edges"),
    [("ogbn_products", "time", 4), ("ogbn-proteins", "mine", 4), ("ogbn-products-v1", "time", 2), ("data", "mine", 2)],
)
def test_a_folder_that_does_not_show_it_is_warned_of(tmp_path, name, split, edges):
    with pytest.warns(gb.GBWarning, match="undirected=True"):
        assert gb.from_ogb(unpack(tmp_path / name, with_split(split))).graph.num_edges == edges


def test_the_species_of_proteins_are_a_feature(tmp_path):
    dataset = gb.from_ogb(unpack(tmp_path, {**with_split("species"), "raw/species": "9606\n9606\n4932\n511145\n"}))
    assert contents(dataset)[0]["node", None, "species"] == [[9606], [9606], [4932], [511145]]


def test_a_binary_folder_with_unlabelled_nodes(tmp_path):
    unpack(tmp_path, {name: text for name, text in PLAIN.items() if name.startswith("split")})
    (tmp_path / "raw").mkdir()
    np.savez(tmp_path / "raw/data.npz", edge_index=[[0], [1]], num_nodes_list=[5], node_feat=np.ones((5, 2), "f4"))
    np.savez(tmp_path / "raw/node-label.npz", node_label=[[1], [0], [2], [0], [np.nan]])
    assert contents(gb.from_ogb(tmp_path))[0]["node", None, "label"] == [1, 0, 2, 0, -1]


def test_a_typed_folder_survives_saving(tmp_path):
    dataset = gb.from_ogb(unpack(tmp_path / "mag", TYPED), undirected=True)
    assert dataset.graph.num_nodes == {"author": 3, "paper": 2} and dataset.graph.total_num_edges == 4
    assert contents(dataset)[1][0] == {"paper": [[1], [0]]}
    dataset.save(tmp_path / "out")
    assert contents(gb.load_dataset(tmp_path / "out")) == contents(dataset)


class OneGraph(list):
    def get_idx_split(self):
        return {"train": np.array([2, 0]), "valid": np.array([1]), "test": np.array([3])}


@pytest.mark.parametrize("form", ["numpy", "torch_geometric", "dgl"])
def test_an_object_equals_its_folder(tmp_path, form):
    expected, library = gb.from_ogb(unpack(tmp_path, PLAIN)), pytest.importorskip(form)
    x, year, y = (expected.feature.read("node", None, name) for name in ("feat", "year", "label"))
    edges, edge_x, y = torch.tensor([[0, 2], [1, 1]]), expected.feature.read("edge", None, "feat"), y[:, None]
    if form == "numpy":
        arrays = {"edge_index": edges, "edge_feat": edge_x, "node_feat": x, "node_year": year}
        item = {"num_nodes": 4, **{key: value.numpy() for key, value in arrays.items()}}, y.numpy()
    elif form == "dgl":
        item = library.graph(tuple(edges), num_nodes=4), y
        item[0].ndata.update(feat=x, year=year)
        item[0].edata.update(feat=edge_x)
    else:
        item = library.data.Data(x, edges, edge_x, y, node_year=year, num_nodes=4)
    dataset = gb.from_ogb(OneGraph([item]))
    assert contents(dataset) == contents(expected)
    assert_same(parts_of(dataset.graph), parts_of(expected.graph))


def test_what_is_not_a_node_dataset_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="raw and split"):
        gb.from_ogb(tmp_path)
    with pytest.raises(ValueError, match=r"one of \['time'\]"):
        gb.from_ogb(unpack(tmp_path, PLAIN), split="random")
    with pytest.raises(TypeError, match="node tasks"):
        gb.from_ogb(OneGraph([1, 2]))


GRAPH, LABELS = {"num_nodes": 4, "edge_index": np.array([[0], [1]])}, np.zeros((4, 1), int)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (None, {}, TypeError, "node tasks"),
        ("", {}, TypeError, "must be a path"),
        (OneGraph([1]), {}, TypeError, "node tasks"),
        (OneGraph([(GRAPH, LABELS, 0)]), {}, TypeError, "node tasks"),
        (OneGraph([GRAPH]), {}, ValueError, "no labels"),
        (OneGraph([({"num_nodes": 4}, LABELS)]), {}, ValueError, "no edge_index"),
        (OneGraph([(GRAPH, {"paper": LABELS})]), {}, ValueError, "the labels have .'paper'"),
        (OneGraph([(GRAPH, LABELS[:3])]), {}, ValueError, "4 nodes, but their 'label'"),
        (OneGraph([(GRAPH, LABELS)]), {"split": 1}, TypeError, "split must be"),
        (OneGraph([(GRAPH, LABELS)]), {"undirected": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_are_refused(dataset, options, error, message):
    with pytest.raises(error, match=message):
        gb.from_ogb(dataset, **options)


@pytest.mark.parametrize(
    ("name", "message"), [("edge", "2 edges, but has 1"), ("edge-feat", "2 edges, but"), ("node-feat", "4 nodes, but")]
)
def test_a_file_that_lacks_its_last_line_is_refused(tmp_path, name, message):
    cut = "".join(PLAIN[f"raw/{name}"].splitlines(keepends=True)[:-1])
    with pytest.raises(ValueError, match=message):
        gb.from_ogb(unpack(tmp_path, {**PLAIN, f"raw/{name}": cut}))


LINKS = {name: text for name, text in PLAIN.items() if name.startswith("raw") and "label" not in name}
PAIRS = {"edge": np.array([[0, 3]]), "edge_neg": np.array([[1, 2], [2, 3]])}


def link_folder(folder, name, train, held_out, files=LINKS):
    (unpack(folder, files) / "split" / name).mkdir(parents=True)
    for part, arrays in ("train", train), ("valid", held_out), ("test", held_out):
        torch.save(arrays, folder / "split" / name / f"{part}.pt", _use_new_zipfile_serialization=part == "test")
    return folder


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
@pytest.mark.parametrize(("split", "edges"), [("throughput", 4), ("time", 4), ("target", 4), ("spatial", 2)])
def test_links_with_shared_negatives(tmp_path, split, edges):
    dataset = gb.from_ogb(link_folder(tmp_path, split, {"edge": np.array([[0, 1], [2, 1]])}, PAIRS))
    held_out = [[[0, 3], [1, 2], [2, 3]], [1, 0, 0]]
    assert contents(dataset)[1:] == ([[[0, 1], [2, 1]], held_out, held_out], {"name": "link_prediction"})
    assert dataset.graph.num_edges == edges
    dataset.save(tmp_path / "out")
    assert contents(gb.load_dataset(tmp_path / "out")) == contents(dataset)


class OneLinkGraph(list):
    def get_edge_split(self):
        train = {"source_node": torch.tensor([0, 2]), "target_node": torch.tensor([1, 1])}
        held_out = {**train, "target_node_neg": torch.tensor([[2, 3], [0, 3]])}
        return {"train": train, "valid": held_out, "test": held_out}


def test_links_with_negatives_of_their_own(tmp_path):
    split = OneLinkGraph().get_edge_split()
    folder = link_folder(tmp_path, "time", split["train"], split["test"])
    for source in (folder, OneLinkGraph([{"num_nodes": 4, "edge_index": np.array([[0, 2], [1, 1]])}])):
        dataset = gb.from_ogb(source)
        (batch,) = gb.ItemSampler(dataset.tasks[0].test_set, 6).sample_neighbor(dataset.graph, [2])
        assert plain([batch.seeds, batch.labels, batch.indexes]) == [
            [[0, 1], [2, 1], [0, 2], [0, 3], [2, 0], [2, 3]],
            [1, 1, 0, 0, 0, 0],
            [0, 1, 0, 0, 1, 1],
        ]
        assert dataset.graph.num_edges == 2


def test_knowledge_graphs(tmp_path):
    train = {"head": np.array([0, 2]), "relation": np.array([5, 0]), "tail": np.array([1, 1])}
    held_out = {**train, "head_neg": np.array([[3], [1]]), "tail_neg": np.array([[2], [0]])}
    dataset = gb.from_ogb(link_folder(tmp_path / "a", "time", train, held_out, {**LINKS, "raw/edge_reltype": "5\n0\n"}))
    assert dataset.graph.num_edges == {"entity:0:entity": 1, "entity:5:entity": 1}
    features, splits, _ = contents(dataset)
    assert features["edge", "entity:0:entity", "feat"] == [[1.5]]
    assert splits[2]["entity:0:entity"] == [[[2, 1], [2, 1], [2, 0], [1, 1]], [1, 1, 0, 0], [1, 3, 1, 3]]

    typed = {name: text for name, text in TYPED.items() if name.startswith("raw") and "label" not in name}
    train = {"head_type": ["author"], "head": np.array([2]), "relation": np.array([0]), "tail": np.array([1])}
    dataset = gb.from_ogb(link_folder(tmp_path / "b", "random", train, train, typed))
    assert contents(dataset)[1][0] == {"author:writes:paper": [[2, 1]]}


def test_a_bad_split_of_links_is_refused(tmp_path):
    with pytest.raises(ValueError, match="train.pt.*was not run"):
        gb.from_ogb(link_folder(tmp_path / "a", "time", {"edge": tmp_path}, PAIRS))
    with pytest.raises(ValueError, match="A split's node"):
        gb.from_ogb(link_folder(tmp_path / "b", "time", {"edge": np.array([[0, 4]])}, PAIRS))
