"""The tutorial's temporal link model, on the ratings of MovieTweetings."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import gbpipes as gb

TUTORIAL = Path(__file__).resolve().parents[2] / "tutorials" / "temporal_recommendation.py"


@pytest.fixture(scope="module")
def lesson(data_dir):
    pytest.importorskip("torch_geometric")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng([]):
        patch.setattr(sys, "argv", ["", "--data", str(data_dir / "movietweetings-100k" / "ratings.dat.gz")])
        return runpy.run_path(str(TUTORIAL))


def test_the_model_beats_all_time_popularity_and_matches_recent_popularity(lesson):
    assert lesson["graph"].num_nodes == {"film": 10_506, "user": 16_554}
    model, recent = lesson["results"].values()
    assert model > recent - 0.01 > lesson["popularity_mrr"](lesson["test"], 10**10) > 0.5


def test_the_benchmark_runs_on_made_up_ratings(monkeypatch, capsys):
    pytest.importorskip("torch_geometric")
    monkeypatch.setattr(sys, "argv", ["", "--tiny"])
    runpy.run_path(str(TUTORIAL.parents[1] / "benchmarks" / "recommendation.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == 4


@pytest.mark.parametrize("options", [{}, {"strategy": "last"}, {"window": 86_400, "disjoint": True}])
def test_no_negative_and_no_edge_of_any_hop_comes_from_the_future(lesson, options):
    graph, rates = lesson["graph"], lesson["RATES"]
    users, films, attributes = graph.edges(rates)
    ends, times = {"user": users, "film": films}, attributes["timestamp"]
    rows = (lesson["first_seen"][films] < times).nonzero()[::10, 0]
    pairs = gb.ItemSet((torch.stack(list(ends.values()), 1)[rows], times[rows]), names=("seeds", "timestamp"))
    pipe = gb.ItemSampler(gb.HeteroItemSet({rates: pairs}), 2048, shuffle=True, seed=0)
    pipe = pipe.sample_uniform_negative(graph, 2, strict=True, node_timestamp_attr_name="first_seen")
    edges = 0
    for batch in pipe.temporal_sample_neighbor(graph, [4, 4], edge_timestamp_attr_name="timestamp", **options):
        now = batch.timestamp[rates][batch.indexes[rates]]
        assert (lesson["first_seen"][batch.seeds[rates][:, 1]] < now).all()
        limits = {name: torch.zeros_like(ids, dtype=torch.int64) for name, ids in batch.input_nodes.items()}
        for name, places in zip(ends, batch.compacted_seeds[rates].t()):
            limits[name][places] = now
        for layer in reversed(batch.sampled_subgraphs):
            for name, csc in layer.sampled_csc.items():
                source, _, destination = gb.etype_str_to_tuple(name)
                ids, columns = layer.original_edge_ids[name], gb.expand_indptr(csc.indptr)
                ages = limits[destination][columns] - times[ids]
                assert (ages > 0).all() and (ages < options.get("window", 2**62)).all()
                assert (ends[source][ids] == layer.original_row_node_ids[source][csc.indices]).all()
                assert (ends[destination][ids] == layer.original_column_node_ids[destination][columns]).all()
                limits[source][csc.indices] = limits[destination][columns]
                edges += len(ids)
    assert edges > 50_000
