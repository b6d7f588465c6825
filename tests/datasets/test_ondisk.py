"""What a dataset holds once it is loaded."""

import pickle

import numpy as np
import pydantic
import pytest
import torch

import gbpipes as gb
from gbpipes.graph.fused import csc_of
from tests.datasets import ondisk_samples as samples
from tests.datasets.ondisk_samples import array, write
from tests.support import plain


def load(folder, **options):
    return gb.OnDiskDataset(folder, **options).load()


@pytest.mark.parametrize("path", ["e.csv", "e.npy"])
def test_an_untyped_dataset(path, tmp_path):
    data = samples.untyped(tmp_path)
    data["graph"]["edges"] = [samples.edge_file(tmp_path, path, samples.EDGES)]
    write(tmp_path, data)
    dataset = load(tmp_path, include_original_edge_id=True)
    graph, (classify, link) = dataset.graph, dataset.tasks
    assert plain([graph.csc_indptr, graph.indices]) == [[0, 1, 3, 4], [1, 2, 0, 0]]
    assert plain(graph.edge_attributes) == {gb.ORIGINAL_EDGE_ID: [2, 0, 3, 1]}
    assert (plain(graph.node_attributes), graph.node_type_to_id) == ({"born": [5, 6, 7]}, None)
    assert (dataset.dataset_name, classify.metadata) == ("three", {"name": "classify", "num_classes": 2})
    assert (classify.train_set.names, plain(classify.train_set[:])) == (("seeds", "labels"), [[2, 0], [0, 0]])
    assert (classify.validation_set, plain(link.train_set[:])) == (None, plain(samples.EDGES))
    assert dataset.feature.read("node", None, "age").tolist() == [[30], [31], [32]]
    assert dataset.feature.metadata("node", None, "x") == {"unit": "m"}
    assert isinstance(dataset.feature["node", None, "x"], gb.DiskBasedFeature)
    assert isinstance(dataset, gb.Dataset) and isinstance(link, gb.Task)


@pytest.mark.parametrize(
    "text", ["\ufeff2,1\r\n0,2\r\n\r\n1,0\r\n0,1", "src,dst\n2,1\n0,2\n1,0\n0,1\n", "2.0e+00, 1\n0, 2\n1, 0\n00, 1\n"]
)
def test_an_edge_file_reads_however_it_was_saved(text, tmp_path):
    samples.untyped(tmp_path)
    (tmp_path / "edges/all.csv").write_bytes(text.encode())
    assert load(tmp_path).graph.indices.tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize("bad", ["3", "-1", "1.5", "x", "4294967296"])
def test_an_edge_to_no_node_is_found_by_its_line(bad, tmp_path):
    samples.untyped(tmp_path)
    samples.edge_file(tmp_path, "edges/all.csv", [(0, 1), (1, 2), (2, bad)])
    with pytest.raises(ValueError, match=f"all.csv, line 3.*{bad}.* one of the 3 nodes"):
        load(tmp_path)


@pytest.mark.parametrize("path", ["e.csv", "e.npy"])
@pytest.mark.parametrize("pairs", [[], [(2, 1)]])
def test_the_smallest_graphs(path, pairs, tmp_path):
    write(tmp_path, {"graph": {"nodes": [{"num": 3}], "edges": [samples.edge_file(tmp_path, path, pairs)]}})
    graph = load(tmp_path).graph
    assert (graph.num_nodes, graph.num_edges, graph.node_attributes, graph.edge_attributes) == (
        3,
        len(pairs),
        None,
        None,
    )


def test_a_typed_dataset_has_its_types_in_alphabetical_order(tmp_path):
    samples.typed(tmp_path)
    dataset = load(tmp_path)
    graph = dataset.graph
    assert graph.node_type_to_id == {"item": 0, "user": 1}
    assert graph.edge_type_to_id == {"item:sold_to:user": 0, "user:knows:user": 1, "user:likes:item": 2}
    assert plain(list(csc_of(graph).parts[:4])) == [
        [0, 2, 2, 3, 4, 6],
        [3, 4, 4, 0, 2, 3],
        [0, 3, 5],
        [2, 2, 2, 0, 0, 1],
    ]
    assert (plain(graph.node_attributes), graph.edge_attributes) == ({"x": [30, 31, 32, 20, 21]}, None)
    assert plain(dataset.tasks[0].train_set[:]) == {"user": [1, 0], "item": [2, 1, 0]}
    assert plain(dataset.all_nodes_set[:]) == {"item": [0, 1, 2], "user": [0, 1]}
    assert dataset.dataset_name is None


def test_edge_attributes_follow_their_edges(tmp_path):  # T2
    samples.untyped(tmp_path / "a", edge_attributes=True)
    samples.typed(tmp_path / "b", edge_attributes=True)
    assert plain(load(tmp_path / "a").graph.edge_attributes) == {"weight": [12, 10, 13, 11]}
    assert plain(load(tmp_path / "b").graph.edge_attributes) == {"e": [1, 2, 0, 101, 100, 200]}


def test_edge_features_keep_the_edge_ids_with_a_warning(tmp_path):  # T9
    samples.untyped(tmp_path, edge_features=True)
    with pytest.warns(gb.GBWarning, match="include_original_edge_id"):
        dataset = load(tmp_path)
    ids = dataset.graph.edge_attributes[gb.ORIGINAL_EDGE_ID]
    assert dataset.feature.read("edge", None, "e", ids).tolist() == [[102], [100], [103], [101]]


@pytest.mark.parametrize("seeds", ["seeds", "seed_nodes"])
@pytest.mark.parametrize(("auto_cast", "dtype"), [(True, torch.int32), (False, torch.int64)])
def test_ids_are_cast_with_the_graph_and_all_nodes_has_the_sets_dialect(seeds, auto_cast, dtype, tmp_path):  # T19, C17
    samples.untyped(tmp_path / "a", seeds)
    samples.typed(tmp_path / "b", seeds)
    options = {"include_original_edge_id": True, "auto_cast_to_optimal_dtype": auto_cast}
    untyped, typed = load(tmp_path / "a", **options), load(tmp_path / "b", **options)
    ids, labels = untyped.tasks[0].train_set[:]
    graph = typed.graph
    cast = [ids, untyped.tasks[1].train_set[:], untyped.all_nodes_set[:], typed.all_nodes_set[:]["user"]]
    cast += [graph.csc_indptr, graph.indices, graph.node_type_offset, graph.edge_attributes[gb.ORIGINAL_EDGE_ID]]
    assert {tensor.dtype for tensor in cast} == {dtype}
    assert (labels.dtype, graph.type_per_edge.dtype) == (torch.int64, torch.uint8 if auto_cast else torch.int64)
    assert untyped.all_nodes_set.names == typed.all_nodes_set.names == (seeds,)
    assert isinstance(typed.tasks[0].train_set, gb.HeteroItemSet if seeds == "seeds" else gb.ItemSetDict)


def test_a_seed_too_large_for_int32_is_not_wrapped_round(tmp_path):
    samples.untyped(tmp_path)
    np.save(tmp_path / "set/test-seeds.npy", [2**32 + 1])
    assert load(tmp_path).tasks[0].test_set[0][0] == 2**32 + 1


def test_nothing_can_be_read_before_load_and_edits_take_effect_at_it(tmp_path, monkeypatch):
    samples.untyped(tmp_path / "set")
    monkeypatch.chdir(tmp_path)
    dataset = gb.OnDiskDataset("set")
    for part in ("graph", "feature", "tasks", "dataset_name", "all_nodes_set"):
        with pytest.raises(AssertionError, match=rf"load\(\) before reading {part}"):
            getattr(dataset, part)
    assert dataset.load() is dataset
    monkeypatch.chdir(tmp_path / "set")
    dataset.yaml_data["feature_data"][0].update(name="renamed", in_memory=True)
    dataset.yaml_data["tasks"][0]["test_set"][0]["data"][0]["in_memory"] = False
    assert type(dataset.load().feature["node", None, "renamed"]) is gb.TorchBasedFeature  # T26: a second load
    dataset.tasks[0].test_set[:][0].zero_()
    assert dataset.load().tasks[0].test_set[0][0] == 1

    dataset.yaml_data["feature_data"][0]["path"] = "nowhere.npy"
    with pytest.raises(FileNotFoundError, match="nowhere.npy"):
        dataset.load()
    dataset.yaml_data["graph_topology"]["type"] = "Other"
    with pytest.raises(ValueError, match="graph_topology.type must be one of 'FusedCSCSamplingGraph'"):
        dataset.load()


def test_tasks_are_chosen_by_name(tmp_path):
    samples.untyped(tmp_path)
    dataset = gb.OnDiskDataset(tmp_path)

    def names(tasks):
        return [task.metadata["name"] for task in dataset.load(tasks=tasks).tasks]

    assert (names("link"), names(["link", "classify"]), names([])) == (["link"], ["classify", "link"], [])
    with pytest.warns(gb.GBWarning, match=r"no tasks named \['other'\]"):
        assert names(["other", "link"]) == ["link"]
    with pytest.raises(TypeError, match="name or a list"):
        names(2)


def test_a_folder_may_hold_only_preprocessed_with_no_graph(tmp_path):
    columns = [array(tmp_path, tmp_path / "a.pt", [4, 5], name="seeds"), array(tmp_path, "b.npy", [6, 7])]
    write(tmp_path, {"tasks": [{"train_set": [{"data": columns}]}]}, "preprocessed/metadata.yaml")
    dataset = load(tmp_path)
    assert (dataset.graph, dataset.all_nodes_set, len(dataset.feature)) == (None, None, 0)
    assert (dataset.tasks[0].train_set.names, plain(dataset.tasks[0].train_set[1])) == (("seeds", None), [5, 7])
    write(tmp_path, {"tasks": [{"train_set": [{"data": columns}] * 2}]}, "preprocessed/metadata.yaml")
    with pytest.raises(AssertionError, match="one untyped entry"):
        load(tmp_path)


def test_what_is_no_dataset_is_a_runtime_error(tmp_path):
    with pytest.raises(RuntimeError, match="no dataset at"):
        gb.OnDiskDataset(tmp_path / "missing")
    with pytest.raises(RuntimeError, match="no .*metadata.yaml"):
        gb.OnDiskDataset(tmp_path)
    write(tmp_path, {"dataset_name": "x"})
    with pytest.raises(RuntimeError, match="is a file"):
        gb.OnDiskDataset(tmp_path / "metadata.yaml")
    with pytest.raises(RuntimeError, match="needs the key 'graph'"):
        gb.OnDiskDataset(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data["graph"]["edges"][0].update(format="json"), r"graph.edges\[0\].format must be one of"),
        (lambda data: data["graph"]["edges"][0].update(path="data/user.npy"), r"user.npy must hold .* \(2, E\)"),
        (lambda data: data["graph"]["edges"][0].update(type="user:likes:shop"), "'user:likes:shop'"),
        (lambda data: data["graph"]["edges"][0].update(type="user:knows:user"), "2 times"),
        (lambda data: data["graph"]["nodes"][0].pop("type"), "give every entry a type"),
        (lambda data: data["graph"]["nodes"][1].update(num=2), "0.npy has the destination 2.*the 2 nodes"),
        (lambda data: data["graph"]["nodes"][1].update(num="many"), "whole number"),
        (lambda data: data["graph"]["feature_data"].pop(), "for each of the types"),
        (lambda data: data["feature_data"][1].update(domain="nodes"), r"feature_data\[1\].domain must be one of"),
        (lambda data: data["feature_data"][0].pop("name"), r"feature_data\[0\] needs the key 'name'"),
        (lambda data: data.update(tasks={"name": "x"}), "tasks must be a list"),
    ],
)
def test_mistakes_in_the_metadata_are_named(spoil, message, tmp_path):
    data = samples.typed(tmp_path)
    spoil(data)
    write(tmp_path, data)
    files = samples.snapshot(tmp_path)
    with pytest.raises(AssertionError, match=message) as caught:
        gb.OnDiskDataset(tmp_path)
    assert isinstance(caught.value, ValueError)
    assert samples.snapshot(tmp_path) == files


def test_yaml_is_only_data(tmp_path):
    (tmp_path / "metadata.yaml").write_text(f"graph: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']")
    with pytest.raises(ValueError, match="not valid YAML"):
        gb.OnDiskDataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_schema_records_are_built_by_keyword_and_checked():
    column = gb.OnDiskTVTSetData(format="numpy", path="a.npy")
    assert (column.name, column.in_memory, column.format) == (None, True, gb.OnDiskFeatureDataFormat.NUMPY)
    task = gb.OnDiskTaskData(train_set=[{"data": [column]}], num_classes=3)
    assert (task.train_set, task.test_set) == ([gb.OnDiskTVTSet(data=[column])], [])
    assert task.extra_fields == {"num_classes": 3}
    with pytest.raises(ValueError, match="extra_fields"):
        gb.OnDiskMetaData(extra_fields=3)
    meta = gb.OnDiskMetaData(graph_topology={"type": "FusedCSCSamplingGraph", "path": "g.pt"}, tasks=[task])
    assert meta.graph_topology == gb.OnDiskGraphTopology(
        type=gb.OnDiskGraphTopologyType.FUSED_CSC_SAMPLING, path="g.pt"
    )
    assert list(gb.OnDiskFeatureDataDomain) == ["node", "edge", "graph"]
    with pytest.raises(ValueError, match="OnDiskFeatureData.in_memory must be true or false"):
        gb.OnDiskFeatureData(domain="node", name="x", format="torch", path="x.pt", in_memory="perhaps")


def test_schema_records_are_pydantic_models_that_pickle_as_their_attributes():
    with pytest.raises(pydantic.ValidationError, match=r"OnDiskTVTSet.data\[0\] needs the key 'path'") as caught:
        gb.OnDiskTVTSet(data=[{"format": "numpy"}])
    assert isinstance(caught.value, AssertionError) and caught.value.errors()[0]["loc"] == ("data", 0, "path")
    task = gb.OnDiskTaskData(train_set=[{"data": [{"format": "numpy", "path": "a"}]}], test_set=None, name="x")
    task.remark = 1
    assert isinstance(task, pydantic.BaseModel) and pickle.loads(pickle.dumps(task)) == task
    assert task.__getstate__().keys() == {"train_set", "validation_set", "test_set", "extra_fields", "remark"}


@pytest.mark.parametrize(("path", "words"), [("x", "'x' has 8 rows.* 3 nodes"), ("e", "'e' has 8 rows.* 4 edges")])
def test_a_feature_of_another_length_is_warned_of(path, words, tmp_path):
    samples.untyped(tmp_path, edge_features=True)
    np.save(tmp_path / f"data/{path}.npy", np.arange(8))
    with pytest.warns(UserWarning, match=words):
        load(tmp_path, include_original_edge_id=True)


@pytest.mark.filterwarnings("error::gbpipes.GBWarning")
def test_a_first_edge_is_an_edge_even_if_it_reads_like_the_sizes(tmp_path):
    samples.untyped(tmp_path)
    samples.edge_file(tmp_path, "edges/all.csv", [(1, 2), (0, 1), (1, 0)])
    assert gb.OnDiskDataset(tmp_path).load().graph.num_edges == 3
