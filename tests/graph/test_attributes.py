import datetime
import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import gbpipes as gb

EDGES = {"a:r:b": ([0, 1], [0, 0]), "b:s:b": ([0], [1])}
DAY = 86400


def partial_graph():
    days = np.array([1, 2], "datetime64[D]")
    weights = {"a:r:b": torch.tensor([0.25, 0.5])}
    return gb.from_edges(EDGES, undirected=True, node_attributes={"t": {"b": days}}, edge_attributes={"w": weights})


def facts(graph):
    return graph.attribute_types("node", "t"), graph.time_unit("node", "t"), graph.attribute_types("edge", "w")


FACTS = ["b"], "s", ["a:r:b", "b:rev_r:a"]


def test_types_without_an_attribute_hold_a_filler():
    graph = partial_graph()
    assert facts(graph) == FACTS
    assert graph.node_attribute("t").tolist() == [0, 0, DAY, 2 * DAY]
    assert graph.edge_attribute("w").tolist() == [0.25, 0.5, 0.25, 0.5, 1, 1]


def test_every_copy_knows_the_types_and_the_unit(tmp_path):
    graph = partial_graph()
    graph.save(tmp_path / "graph")
    torch.save(graph, tmp_path / "graph.pt")
    copies = [gb.load_graph(tmp_path / "graph"), pickle.loads(pickle.dumps(graph)), graph.to("cpu")]
    copies.append(torch.load(tmp_path / "graph.pt", weights_only=False))
    if os.name == "posix":
        copies.append(graph.copy_to_shared_memory(f"attributes-{os.getpid()}"))
    assert [facts(copy) for copy in copies] == [FACTS] * len(copies)


def test_only_absent_types_need_version_2(tmp_path):
    dated = gb.from_edges(([0], [1]), edge_attributes={"t": np.array([5], "datetime64[ms]")})
    for version, graph in ((2, partial_graph()), (1, dated)):
        graph.save(tmp_path)
        assert json.loads((tmp_path / "gbpipes.json").read_text())["version"] == version
        assert graph.__getstate__()["version"] == version
    assert gb.load_graph(tmp_path).time_unit("edge", "t") == "ms"


def test_a_replaced_attribute_is_on_every_type():
    added, written = partial_graph(), partial_graph()
    added.add_node_attribute("other", np.arange(4).astype("datetime64[us]"))
    assert facts(added) == FACTS and added.time_unit("node", "other") == "us"
    added.add_node_attribute("t", torch.arange(4))
    written.node_attributes["t"] = torch.arange(4)
    for graph in (added, written, pickle.loads(pickle.dumps(written))):
        assert facts(graph) == (["a", "b"], None, FACTS[2])


@pytest.mark.parametrize(
    ("dates", "unit", "ticks"),
    [
        (np.array(["1970-01-02T00:00"], "datetime64[m]"), "s", DAY),
        (np.array([2**62 + 1], "datetime64[ns]"), "ns", 2**62 + 1),
        ([datetime.date(1970, 1, 2)], "s", DAY),
        ([datetime.datetime.fromisoformat("1970-01-02T01:00+01:00")], "us", DAY * 10**6),
        (pa.array([7], pa.timestamp("ms", "Asia/Tokyo")), "ms", 7),
        (pa.chunked_array([[1]], pa.date32()), "s", DAY),
    ],
)
def test_dates_become_counts_since_1970(dates, unit, ticks):
    graph = gb.from_edges(([0], [1]), edge_attributes={"t": dates})
    assert (graph.time_unit("edge", "t"), graph.edge_attribute("t").tolist()) == (unit, [ticks])


def test_a_list_of_unix_times_keeps_its_fractions():
    graph = gb.from_edges(([0], [1]), edge_attributes={"t": [1.7e9 + 0.5], "w": [0.1]})
    assert (graph.edge_attribute("t").tolist(), graph.edge_attribute("w").dtype) == ([1.7e9 + 0.5], torch.float32)


def test_types_share_the_finest_unit_and_the_widest_dtype():
    dates = {"a": np.array([1, 2], "datetime64[s]"), "b": np.array([3, 4], "datetime64[ms]")}
    numbers = {"a": np.array([1, 2], np.int32), "b": np.array([3, 2**40])}
    graph = gb.from_edges(EDGES, node_attributes={"t": dates, "n": numbers})
    assert (graph.time_unit("node", "t"), graph.node_attribute("t").tolist()) == ("ms", [1000, 2000, 3, 4])
    assert graph.node_attribute("n").tolist() == [1, 2, 3, 2**40]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"a": np.array([1, "NaT"], "datetime64[s]")}, "NaT.* row 1"),
        ({"a": [datetime.date(2000, 1, 1), None]}, "NaT.* row 1"),
        ({"a": np.array([1, 2], "datetime64[s]"), "b": [1, 2]}, "all dates"),
        ({"a": np.array([1, 2**40], "datetime64[s]"), "b": np.array([1, 2], "datetime64[ns]")}, "64 bits"),
        ({}, "one or more"),
    ],
)
def test_bad_dates_are_refused(times, message):
    with pytest.raises(ValueError, match=message):
        gb.from_edges(EDGES, node_attributes={"t": times})
