"""The plan of a pipe: which rewrites apply, and that none changes a bit."""

import dataclasses
import functools
import sys

import pytest
import torch

import gbpipes as gb
from gbpipes.core.options import only
from gbpipes.engine.step import RunOptions
from gbpipes.pipes.chain import steps_of
from gbpipes.sampling.layers import SamplingOptions
from gbpipes.steps import rewrites
from gbpipes.steps.plan import plan
from tests.compat.pinned_pipes import PIPES, run
from tests.sampling.frequencies import source
from tests.support import assert_same, random_graph

pytestmark = pytest.mark.filterwarnings("ignore::gbpipes.GBWarning")
GRAPH = random_graph()
STORE = gb.BasicFeatureStore({("node", None, "x"): torch.ones(200, 4)})
FOR_A_GPU = (
    rewrites.replay_on_gpu,
    rewrites.check_late_on_gpu,
    rewrites.fetch_into_pinned,
    rewrites.sample_on_load_stream,
)
IN_A_LOADER = rewrites.sample_in_chunks  # see test_chunks.py
ON_THE_CPU = pytest.mark.parametrize("rewrite", [r for r in rewrites.REWRITES if r not in (*FOR_A_GPU, IN_A_LOADER)])


def printed(pipe):
    return [str(step) for step in plan(steps_of(pipe, RunOptions()), RunOptions())]


def links(batch_size=16, graph=GRAPH):
    pipe = source(torch.randint(200, (64, 2)), batch_size=batch_size).sample_uniform_negative(graph, 1)
    excluded = pipe.sample_neighbor(graph, [3, 3]).transform(functools.partial(gb.exclude_seed_edges))
    return excluded.fetch_feature(STORE, ["x"]).pad_to_fixed_size()


def test_a_chain_of_built_in_stages_converts_once():
    assert printed(links()) == [
        "ItemSampler",
        "DrawNegatives",
        "SampleLayers(Uniform, fanouts=[3, 3])",
        "ExcludeSeedEdges(in place)",
        "FetchFeatures(x, with room for padding)",
        "PadSample(features and layers in place)",
        "ToMiniBatch",
    ]


def test_a_users_code_gets_minibatches_and_ends_the_work_in_place():
    pipe = source([[0, 1]]).sample_neighbor(GRAPH, [3]).map(lambda batch: batch).exclude_seed_edges()
    assert printed(pipe.fetch_feature(STORE, ["x"]).buffer().pad_to_fixed_size())[2:] == [
        *["ToMiniBatch", "Call(Mapper)", "ToSample", "ExcludeSeedEdges", "FetchFeatures(x)"],
        *["ToMiniBatch", "Bufferer(1)", "ToSample", "PadSample", "ToMiniBatch"],
    ]


def test_small_graphs_are_copied_once():
    sampler = gb.ItemSampler(gb.GraphSet.from_arrays([2, 3]), 2)
    assert printed(sampler) == ["ItemSampler", "Collate"]
    assert printed(sampler.pad_to_fixed_size()) == ["ItemSampler", "PadGraphs"]
    assert printed(sampler.pack(gb.FixedSizeOptions(8))) == ["ItemSampler", "PackGraphs"]


def test_planning_changes_no_stage_and_no_step():
    pipe = links()
    steps = steps_of(pipe, RunOptions())
    before = [dataclasses.replace(step) for step in steps], dict(vars(pipe.datapipe))
    assert plan(steps, RunOptions()) == plan(steps, RunOptions())
    assert (steps, vars(pipe.datapipe)) == before


def test_what_is_assigned_to_a_stage_holds_from_the_next_pass():
    sampler = source([0]).sample_neighbor(GRAPH, [1])
    assert len(next(iter(sampler)).sampled_subgraphs) == 1
    sampler.fanouts = [2, 2]
    assert len(next(iter(sampler)).sampled_subgraphs) == 2


def test_a_new_option_turns_a_shortcut_off():
    @dataclasses.dataclass(frozen=True)
    class WithAnother(SamplingOptions):
        another: bool = False

    assert WithAnother(((3,),)).fits_one_call and not WithAnother(((3,),), another=True).fits_one_call
    assert only(WithAnother(another=True), "another")


@ON_THE_CPU
def test_a_rewrite_changes_no_bit_of_any_pinned_pipe_that_it_applies_to(monkeypatch, rewrite):
    changed = []

    def noting(steps):
        result = rewrite(steps)
        changed.append([*map(str, result)] != [*map(str, steps)])
        return result

    others, compared = [other for other in rewrites.REWRITES if other is not rewrite], 0
    for name in PIPES:
        monkeypatch.setattr(rewrites, "REWRITES", [*others, noting])
        changed.clear()
        on = run(name)
        if any(changed):
            monkeypatch.setattr(rewrites, "REWRITES", others)
            assert run(name) == on, name
            compared += 1
    assert compared >= 3


def test_padding_in_place_changes_no_bit_of_batches_large_enough_for_it(monkeypatch):
    graph, store = random_graph(30_000, 400_000), gb.BasicFeatureStore({("node", None, "x"): torch.rand(30_000, 8)})

    def batches():
        pipe = source(torch.arange(8192), batch_size=4096).sample_neighbor(graph, [10, 10])
        return list(pipe.fetch_feature(store, ["x"]).pad_to_fixed_size("worst_case"))

    on = batches()
    monkeypatch.setattr(rewrites, "REWRITES", ())
    assert_same(on, batches())


def test_a_padded_link_batch_makes_under_300_python_calls():
    batches, calls = iter(links()), []
    next(batches), next(batches)
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        next(batches)
    finally:
        sys.setprofile(None)
    assert 0 < calls.count("call") < 300
