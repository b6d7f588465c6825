"""Times of every kind, on some types only, against exact arithmetic."""

import datetime
import itertools
import math
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import torch

import gbpipes as gb
from tests.sampling.frequencies import assert_follows, only, source
from tests.support import without_warnings


def taken(times, seeds, where="edge", sort=True, fanout=-1, **options):
    """For each seed's time, which of a node's in-edges with these times are sampled."""
    attributes = {f"{where}_attributes": {"t": times}}
    graph = gb.from_edges((range(len(times)), [0] * len(times)), sort_by="t" if sort else None, **attributes)
    items = gb.ItemSet((torch.zeros(len(seeds), dtype=torch.int64), seeds), ("seeds", "timestamp"))
    options[f"{where}_timestamp_attr_name"] = "t"
    (layer,) = only(gb.ItemSampler(items, 99).temporal_sample_neighbor(graph, [fanout], **options)).sampled_subgraphs
    return [sorted(ids.tolist()) for ids in layer.original_edge_ids.split(layer.sampled_csc.indptr.diff().tolist())]


def exact(values):
    if values.dtype.kind == "M":
        return [Fraction(tick, 10**9) for tick in values.astype("datetime64[ns]").astype(int).tolist()]
    return [value if math.isinf(value) else Fraction(value) for value in values.tolist()]


WHOLE = np.array([3, -2, 0, 3, 7, 1, -5, 2])
HALVES = np.array([-9, -2, -0.0, 0.5, 2.5, 3, 3.25, 40])
CASES = {
    "int32": (WHOLE.astype(np.int32), np.array([-2, 3, 2**40, -(2**40)]), [None, 3, 2.5]),
    "int32 seeds": (WHOLE, WHOLE.astype(np.int32), [None, 0]),
    "float seeds": (WHOLE, np.array([*HALVES, math.inf, -math.inf]), [None, 2, 1.5]),
    "floats": ((WHOLE / 2).astype(np.float32), HALVES, [None, 2, 1.5]),
    "int seeds": ((WHOLE / 2).astype(np.float32), WHOLE, [None, 1]),
    "close floats": (1.7e9 + WHOLE * 2.0**-22, 1.7e9 + WHOLE * 2.0**-22, [None]),
    "large": (2.0**60 + WHOLE * 256, 2**60 + np.array([-1, 0, 1, 255, 256, 257]), [None]),
    "finer seeds": (WHOLE.astype("datetime64[s]"), (HALVES * 1000).astype("datetime64[ms]"), [None, 2, 1.5]),
    "coarser seeds": ((HALVES * 1000).astype("datetime64[ms]"), WHOLE.astype("datetime64[s]"), [None, 2.5]),
    "nanoseconds": ((2**60 + WHOLE).astype("datetime64[ns]"), (2**60 + WHOLE).astype("datetime64[ns]"), [None]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("inclusive", [False, True])
def test_every_kind_of_time_keeps_its_order(case, inclusive):
    times, seeds, windows = CASES[case]
    for window, (where, sort) in itertools.product(windows, [("edge", False), ("node", True)]):
        wanted = [
            [
                i
                for i, time in enumerate(exact(times))
                if (time <= now if inclusive else time < now) and (window is None or time > now - Fraction(window))
            ]
            for now in exact(seeds)
        ]
        width = datetime.timedelta(seconds=window) if window and times.dtype.kind == "M" else window
        options = {"window": width, "inclusive": inclusive}
        assert taken(times, seeds, where, sort, **options) == wanted
        latest = [sorted(sorted(ids, key=exact(times).__getitem__)[-2:]) for ids in wanted]
        assert taken(times, seeds, where, sort, 2, strategy="last", **options) == latest


def test_the_graphs_own_methods_take_dates_and_inclusive():
    graph = gb.from_edges(([1, 2, 3], [0, 0, 0]), edge_attributes={"t": np.array([1, 2, 3], "datetime64[s]")})
    for method in (graph.temporal_sample_neighbors, graph.temporal_sample_layer_neighbors):
        arguments = torch.tensor([0]), np.array([2000], "datetime64[ms]"), -1
        assert method(*arguments, edge_timestamp_attr_name="t").original_edge_ids.tolist() == [0]
        assert method(*arguments, edge_timestamp_attr_name="t", inclusive=True).original_edge_ids.tolist() == [0, 1]


def test_dates_leave_the_sampler_as_numbers_that_can_be_padded():
    graph = gb.from_edges(([1], [0]), edge_attributes={"t": [datetime.date(1970, 1, 2)]})
    items = gb.ItemSet(([0], [datetime.datetime(1970, 1, 3)]), ("seeds", "timestamp"))
    pipe = gb.ItemSampler(items, 2).temporal_sample_neighbor(graph, [1], edge_timestamp_attr_name="t")
    assert only(pipe.pad_to_fixed_size()).unpad().timestamp.tolist() == [2 * 86400]


DATES = np.array(["2020-01-01", "2021-01-01"], "datetime64[s]")


@pytest.mark.parametrize(
    ("times", "seeds", "options", "message"),
    [
        (WHOLE, DATES, {}, "unit is not known"),
        (WHOLE, WHOLE, {"window": datetime.timedelta(1)}, "unit is not known"),
        (DATES, DATES.astype(int) * 1000, {}, "looks like a count of ms"),
        (DATES.astype("datetime64[ns]"), DATES.astype(int), {}, "looks like a count of s"),
        (DATES, DATES, {"window": np.timedelta64(1, "M")}, "fixed length"),
        (DATES, DATES, {"window": -datetime.timedelta(1)}, "at least 0"),
        (DATES, np.array(["NaT"], "datetime64[s]"), {}, "NaT"),
        (WHOLE, np.array([math.nan]), {}, "NaN"),
        (WHOLE.astype(np.float16), WHOLE, {}, "float16"),
    ],
)
def test_times_that_cannot_be_compared_are_refused(times, seeds, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        taken(times, seeds, **options)


def test_numbers_are_in_the_graphs_unit():
    assert taken(DATES, np.array([DATES.astype(int)[1], 0, 2**63 - 1])) == [[0], [], [0, 1]]
    assert taken(DATES, np.array([10**18])) == taken(DATES, np.array([2**40])) == [[0, 1]]


def test_seeds_times_may_come_from_arrow():
    assert taken(DATES, pa.array(DATES)) == [[], [0]]


def test_a_list_of_floats_keeps_its_precision():
    assert taken(np.array([1.7e9 + 70, 1.7e9 + 90]), [1.7e9 + 80.5, 1_700_000_065]) == [[0], []]


def test_large_float32_times_of_seeds_are_warned_of():
    with pytest.warns(gb.GBWarning, match="float32"):
        taken(WHOLE, np.array([1.7e9], np.float32))


def test_node_and_edge_times_must_count_alike():
    graph = gb.from_edges(([0], [1]), node_attributes={"t": DATES}, edge_attributes={"t": [5]})
    with pytest.raises(TypeError, match="count alike"):
        source([0], timestamp=[1]).temporal_sample_neighbor(graph, [1], False, None, "t", "t")


def test_an_edge_whose_time_is_nan_is_never_sampled_and_that_is_said():
    with pytest.warns(gb.GBWarning, match="1 edges have NaN"):
        assert taken(np.array([1, math.nan, 2], np.float32), np.array([9]), sort=False) == [[0, 2]]


def mixed_graph():
    edges = {"a:timed:c": ([0, 1, 2], [0] * 3), "b:plain:c": ([0, 1, 2], [0] * 3)}
    attributes = {"t": {"a:timed:c": [5, 50, 99]}, "w": {"a:timed:c": [0.0, 3.0, 1.0]}}
    return gb.from_edges(edges, edge_attributes=attributes)


def picks(fanout, **options):
    pipe = source({"c": [0] * 2000}, timestamp={"c": [60] * 2000})
    pipe = pipe.temporal_sample_neighbor(mixed_graph(), [fanout], edge_timestamp_attr_name="t", **options)
    (batch,) = without_warnings(pipe)
    return [(name[0], i) for name, ids in batch.edge_ids(0).items() for i in ids.tolist()]


def test_a_type_without_weights_or_times_is_drawn_uniformly():
    plain = {("b", i): 1 for i in range(3)}
    assert_follows(picks([0, 1], prob_name="w", window=1), plain)
    assert_follows(picks([0, 1], strategy="last"), plain)
    assert_follows(picks(1, prob_name="w"), {("a", 1): 3, **plain})
    assert_follows(picks(1, window=20), {("a", 1): 1, **plain})
    assert set(picks(3, strategy="last")) == {("a", 0), ("a", 1), ("b", 2)}


@pytest.mark.parametrize("fanout", [1, [1, 1]])
def test_node_times_that_are_overwritten_unnoticed_do_not_leak(fanout):
    edges = {"a:r:c": (range(9), [0] * 9), "b:r:c": ([], [])}
    graph = gb.from_edges(edges, node_attributes={"t": {"a": np.arange(9)}})
    pipe = source({"c": [0] * 50}, timestamp={"c": [8] * 50}).temporal_sample_neighbor(
        graph, [fanout], False, None, "t"
    )
    assert len(set(only(pipe).edge_ids(0)["a:r:c"].tolist())) == 8
    graph.node_attribute("t").numpy()[:2] = 99
    assert set(only(pipe).edge_ids(0)["a:r:c"].tolist()) == set(range(2, 8))


@pytest.mark.filterwarnings("ignore::gbpipes.GBWarning")
@pytest.mark.parametrize("converted", [False, True])
def test_files_of_dates_beside_a_file_without_times(tmp_path, converted):
    (tmp_path / "rates.csv").write_text("source,target,time\nann,up,2020-01-05\nbob,up,2020-01-01\n")
    (tmp_path / "tags.csv").write_text("source,target\ncomedy,up\n")
    files = {"user:rates:movie": tmp_path / "rates.csv", "genre:tags:movie": tmp_path / "tags.csv"}
    read = gb.convert_files(files, tmp_path / "out") if converted else gb.read_edges(files, sort_by="timestamp")
    items = gb.HeteroItemSet({"movie": gb.ItemSet(([0], [datetime.date(2020, 1, 6)]), ("seeds", "timestamp"))})
    options = {"edge_timestamp_attr_name": "timestamp", "window": datetime.timedelta(2)}
    ids = only(gb.ItemSampler(items, 1).temporal_sample_neighbor(read.graph, [-1], **options)).edge_ids(0)
    assert {name: own.tolist() for name, own in ids.items()} == {"genre:tags:movie": [0], "user:rates:movie": [0]}
