import datetime
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import gbpipes as gb

pytestmark = pytest.mark.filterwarnings("error::gbpipes.GBWarning")

RATES, RATED = "user:rates:film", "film:rev_rates:user"


def ids_by_type(graph):
    ids = graph.edge_attributes[gb.ORIGINAL_EDGE_ID]
    if graph.type_per_edge is None:
        return sorted(ids.tolist())
    return {name: sorted(ids[graph.type_per_edge == i].tolist()) for name, i in graph.edge_type_to_id.items()}


def events(seed, count=60):
    rng = np.random.default_rng(seed)
    return rng.integers(25, size=count), rng.integers(8, size=count), rng.integers(15, size=count)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sees", [False, True])
def test_a_typed_split_by_time_agrees_with_a_filter(seed, sees):
    users, films, times = events(seed)
    follows, since = (users[:20], users[20:40]), times[40:]
    graph = gb.from_edges(
        {RATES: (users, films), "user:follows:user": follows, "genre:tags:film": ([0], [3])},
        undirected=True,
        edge_attributes={"t": {RATES: times, "user:follows:user": since}},
    )
    split = gb.split_edges(graph, (0.6, 0.2, 0.2), edge_type=RATES, time="t", test_sees_validation=sees)
    split = pickle.loads(pickle.dumps(split))
    bounds = [-1, *split.cutoffs, 99]
    for part, pairs in enumerate((split.train, split.validation, split.test)):
        rows = sorted((i for i in range(60) if bounds[part] <= times[i] < bounds[part + 1]), key=times.__getitem__)
        assert split.edge_ids[part].tolist() == rows and split.times[part].tolist() == times[rows].tolist()
        assert pairs.tolist() == [[users[i], films[i]] for i in rows]
        seen = times < bounds[2 if sees and part == 2 else 1]
        new = [[users[i] not in users[seen], films[i] not in films[seen]] for i in rows]
        assert split.new_ends[part].tolist() == new and split.num_new[part] == sum(map(any, new))
    assert abs(len(split.train) - 36) == min(abs((times < t).sum() - 36) for t in range(16))
    for own, end in ((split.graph, bounds[1]), (split.test_graph, bounds[1 + sees])):
        ids = ids_by_type(own)
        assert ids[RATES] == ids[RATED] == np.flatnonzero(times < end).tolist() and ids["genre:tags:film"] == [0]
        assert set(ids["user:follows:user"]) == set(np.flatnonzero(since < end))
        assert own.attribute_types("edge", "t") == graph.attribute_types("edge", "t")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stored", ["undirected", "both ways", "directed"])
def test_an_edge_and_its_reverse_at_one_time_count_once_unless_directed(seed, stored):
    a, b, times = (values % 5 for values in events(seed))
    if stored == "both ways":
        a, b, times = a[a != b], b[a != b], times[a != b]
        graph = gb.from_edges((np.r_[a, b], np.r_[b, a]), edge_attributes={"t": np.r_[times, times]})
    else:
        graph = gb.from_edges((a, b), undirected=stored == "undirected", edge_attributes={"t": times})
    split = gb.split_edges(graph, time="t", at=(2, 4), directed=stored == "directed")
    order = tuple if stored == "directed" else lambda pair: tuple(sorted(pair))
    found = zip(map(order, torch.cat(split[1:4]).tolist()), torch.cat(split.times).tolist())
    assert Counter(found) == Counter(zip(map(order, zip(a.tolist(), b.tolist())), times.tolist()))
    assert split.graph.edge_attributes["t"].max() == 1


def test_a_random_split_can_keep_direction():
    a, b = np.nonzero(1 - np.eye(5))
    graph = gb.from_edges({"n:to:n": (a, b), "n:rev_to:n": (b, a)})
    split = gb.split_edges(graph, (0.5, 0.25, 0.25), edge_type="n:to:n", directed=True, test_sees_validation=True)
    assert [len(part) for part in split[1:4]] == [10, 5, 5] and split.times is None
    for pairs, ids in zip(split[1:4], split.edge_ids):
        assert pairs.tolist() == [[a[i], b[i]] for i in ids]
    for own, ids in ((split.graph, split.edge_ids.train), (split.test_graph, torch.cat(split.edge_ids[:2]))):
        assert ids_by_type(own) == dict.fromkeys(["n:to:n", "n:rev_to:n"], sorted(ids.tolist()))
    with pytest.raises(ValueError, match="both ways under one ID"):
        gb.split_edges(gb.from_edges((a, b), undirected=True), directed=True)


def test_a_reverse_type_without_times_gives_no_link_away():
    users, films, times = [0, 0, 1, 1], [0, 0, 0, 1], [1, 5, 2, 6]
    for reverses, kept in (((films, users), [0, 2]), (([0, 0, 1, 1], [1, 0, 1, 0]), [0, 3])):
        graph = gb.from_edges({RATES: (users, films), RATED: reverses}, edge_attributes={"t": {RATES: times}})
        assert ids_by_type(gb.split_edges(graph, edge_type=RATES, time="t", at=(5, 6)).graph)[RATED] == kept


def shop():
    days = ["2024-01-03", "2024-01-01", None, "2024-01-02", "2024-01-01"]
    return gb.from_tables(
        {"person": {"id": [0, 1]}, "visit": {"who": [0, 1, 1, 0, 0], "at": days}},
        keys={"person": "id"},
        links={"visit.who": "person"},
        times={"visit": "at"},
        missing_times="future",
    ).graph


@pytest.mark.parametrize(
    "at",
    [
        ("2024-01-02", "2024-01-02T23:00:00-01:00"),
        (datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 0, 0, 0, 1)),
        np.array(["2024-01-02", "2024-01-03"], "datetime64[D]"),
        torch.tensor([1704153600, 1704240000]),
        (1704067200.5, 1704153600.5),
    ],
)
def test_the_times_of_nodes_split_nodes_and_edges(at):
    with pytest.warns(gb.GBWarning, match="1 of 5 links have no time"):
        links = gb.split_edges(shop(), edge_type="visit:who:person", time="timestamp", at=at)
    assert [part[:, 0].tolist() for part in links[1:4]] == [[1, 4], [3], [0]]
    assert list(ids_by_type(links.graph).values()) == [[1, 4], [1, 4]]
    assert links.graph.time_unit("node", "timestamp") == "s"
    with pytest.warns(gb.GBWarning, match="1 of 5 nodes have no time"):
        nodes = gb.split_nodes({"visit": 5}, time="timestamp", graph=shop(), at=at)
    assert [part["visit"].tolist() for part in nodes] == [[1, 4], [3], [0]] and nodes.cutoffs == links.cutoffs
    assert [part["visit"].tolist() for part in nodes.times] == [part.tolist() for part in links.times]


def test_node_types_are_cut_at_the_same_times_and_dates_come_back_as_dates():
    times = {"a": np.array([3, 0, 1], "datetime64[s]"), "b": np.array([2500, 500, 9000], "datetime64[ms]")}
    labels = {"a": [0, 0, 0], "b": [1, 1, -1]}
    split = gb.split_nodes({"a": 3, "b": [2, 1, 0]}, (0.6, 0.2, 0.2), time=times, labels=labels)
    assert [{name: ids.tolist() for name, ids in part.items()} for part in split] == [
        {"a": [1, 2], "b": [1]},
        {"a": [], "b": [0]},
        {"a": [0], "b": []},
    ]
    assert (split.times.train["a"] == times["a"][1:]).all() and split.cutoffs == (times["b"][0], times["a"][0])


@pytest.mark.parametrize(
    ("times", "shares", "sizes"),
    [
        ([1] * 8 + [2, 3], (0.4, 0.3, 0.3), [8, 1, 1]),
        ([1, 2] + [3] * 8, (0.8, 0.1, 0.1), [1, 1, 8]),
        ([1, 2, 3, 4], (0.5, 0, 0.5), [2, 0, 2]),
        ([1, 2, 3, 4], (0.5, 0.5, 0), [2, 2, 0]),
        ([1e9 + 0.1, 1e9 + 0.2], (1, 0, 0), [2, 0, 0]),
        ([1e9 + 0.1, 1e9 + 0.2], (0.5, 0, 0.5), [1, 0, 1]),
        ([2**62, 2**62 + 1], (0.5, 0, 0.5), [1, 0, 1]),
    ],
)
def test_ties_stay_together_and_leave_no_part_empty_needlessly(times, shares, sizes):
    assert [len(part) for part in gb.split_nodes(len(times), shares, time=times)] == sizes


def test_an_empty_part_gets_a_warning():
    with pytest.warns(gb.GBWarning, match="no validation and no test part.*equal times stay together"):
        gb.split_nodes(4, time=[1] * 4)
    with pytest.warns(gb.GBWarning, match="no training"):
        gb.split_nodes(2, time=[5, 6], at=(0, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": (1, 2)}, "Name the times"),
        ({"time": [1, 2], "at": (1, 2), "fractions": [0.8, 0.1, 0.1]}, "Leave out one"),
        ({"time": [1, 2], "at": (2, 1)}, "before that of test"),
        ({"time": [1, 2], "at": 2}, "two times"),
        ({"time": [1, 2], "at": ("2020-01-01", "2021-01-01")}, "plain numbers"),
        ({"time": [1, 2], "stratify": True}, "cannot be stratified"),
        ({"time": [1]}, "in time"),
        ({"time": "timestamp"}, "no graph"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gb.split_nodes(2, **options)


def test_a_type_without_times_cannot_be_split_by_them():
    with pytest.raises(ValueError, match="'person' do not have"):
        gb.split_nodes({"person": 2}, time="timestamp", graph=shop())
    with pytest.raises(ValueError, match="node attributes"):
        gb.split_edges(shop(), edge_type="visit:who:person", time="at")
