"""Calibration, and the record of sizes."""

import json
import warnings

import pytest
import torch

import gbpipes as gb
from tests.padding.pipelines import World, pipeline, signature
from tests.support import assert_same, random_graph

STORED = """{"format": "gbpipes.FixedSizes", "version": 1,
"nodes": [{"i": 40, "u": 64}, {"i": 16, "u": 16}], "edges": [{"i:r:u": 24, "u:b:i": 24, "u:f:u": 24}],
"seeds": {"u": 10, "i": 10}, "extras": {"weight": "seeds"}, "blanks": {"labels": {"u": ["int64"], "i": ["int64"]}}}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_read(tmp_path, encoding):
    (tmp_path / "sizes.json").write_text(STORED, encoding=encoding)
    sizes = gb.FixedSizes.load(tmp_path / "sizes.json")
    assert sizes.to_dict() == json.loads(STORED)
    for batch in pipeline("typed", fanouts=[2])[1]().pad_to_fixed_size(sizes, on_overflow="error"):
        assert batch.input_nodes["u"].shape == (64,) and batch.labels["i"].shape == (16,)


@pytest.mark.parametrize("typing", ["untyped", "typed"])
def test_saved_sizes_give_the_same_batches(tmp_path, typing):
    _, build = pipeline(typing, "negatives before")
    stage = build().pad_to_fixed_size()
    stage.sizes.save(tmp_path / "sizes.json")
    loaded = gb.FixedSizes.load(tmp_path / "sizes.json")
    assert loaded == stage.sizes and [path.name for path in tmp_path.iterdir()] == ["sizes.json"]
    assert_same(list(build().pad_to_fixed_size(loaded)), list(stage))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (STORED[:80], "Cannot read"),
        ("", "Cannot read"),
        ("[1]", "not saved FixedSizes"),
        (STORED.replace('"version": 1', '"version": 2'), "version 2"),
        (STORED.replace('"edges"', '"links"'), "damaged"),
        (STORED.replace("64", "6.5"), "must be an integer"),
        (STORED.replace('"int64"', '"save"'), "blanks"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    (tmp_path / "sizes.json").write_text(text)
    with pytest.raises(ValueError, match=words) as caught:
        gb.FixedSizes.load(tmp_path / "sizes.json")
    assert "sizes.json" in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((100, [10]), TypeError, "must be a list"),
        (([100], [10]), ValueError, "needs 2 entries"),
        (([10, 100], [10]), ValueError, "outermost layer comes first"),
        (([10, 0], [10]), ValueError, "at least 1"),
        (([10, 5], [{"a:r:a": 3}]), ValueError, "none for its ends"),
        (([10, 5], [3], None, {"x": "edges:1"}), ValueError, "axis of 'x'"),
        (([10, 5], [3], None, {"x": "seeds*1/0"}), ValueError, "axis of 'x'"),
        (([10, 5], [3], None, ["x"]), TypeError, "must be dicts"),
    ],
)
def test_bad_sizes(arguments, error, words):
    with pytest.raises(error, match=words):
        gb.FixedSizes(*arguments)


@pytest.mark.parametrize(
    ("kind", "sizes", "words"),
    [
        (("untyped", "nodes"), gb.FixedSizes([90, 20], [90]), "another pipe's"),
        (("untyped", "links"), gb.FixedSizes([90, 50, 30], [90, 90]), "need seeds"),
        (("typed", "nodes"), gb.FixedSizes([90, 50, 30], [90, 90]), "every type"),
        (("untyped", "nodes"), "best", "'auto', 'worst_case'"),
    ],
)
def test_sizes_of_another_pipe(kind, sizes, words):
    with pytest.raises(ValueError, match=words):
        list(pipeline(*kind)[1]().pad_to_fixed_size(sizes))


def test_sizes_beyond_memory_are_refused_with_an_estimate():
    world, build = pipeline()
    with pytest.raises(MemoryError, match=r"would take [\d,.]+ GiB"):
        build().pad_to_fixed_size(gb.FixedSizes([10**13, 50, 11], [90, 90]))
    wide = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(torch.zeros(1, 1).expand(200, 10**5))})
    sizes = gb.FixedSizes([10**7, 50, 11], [200, 90])
    with pytest.raises(MemoryError, match="GiB"):
        next(iter(build().fetch_feature(wide, ["x"]).pad_to_fixed_size(sizes)))
    with pytest.raises(MemoryError, match="GiB"):
        next(iter(build().pad_to_fixed_size(sizes).fetch_feature(wide, ["x"])))
    source = gb.ItemSampler(gb.ItemSet(1, names="seeds"), 10**9)
    with pytest.raises(MemoryError, match="GiB"):
        _ = source.sample_neighbor(world.graph, [9] * 4, deduplicate=False).pad_to_fixed_size("worst_case").sizes


def test_calibration_depends_on_data_and_seed_alone_and_uses_no_epoch():
    _, build = pipeline(shuffle=True)
    early, late, plain = build().pad_to_fixed_size(), build(), build()
    state = torch.get_rng_state()
    assert early.sizes is not None and torch.equal(torch.get_rng_state(), state)
    list(late)
    assert late.pad_to_fixed_size().sizes == early.sizes
    for _ in range(2):
        assert_same([batch.unpad() for batch in early], list(plain))


def test_auto_sizes_are_tight_and_hold():
    graph = random_graph(30_000, 300_000)
    source = gb.ItemSampler(gb.ItemSet(8192, names="seeds"), 512, shuffle=True, seed=0)
    stage = source.sample_neighbor(graph, [5, 5]).pad_to_fixed_size(on_overflow="error")
    for _ in range(5):
        list(stage)
    assert stage.stats.batches == 80 and stage.stats.waste < 0.1


def test_calibration_looks_beyond_the_first_items():
    hubs = torch.arange(9000, 10_000).repeat(20)
    graph = gb.from_edges((torch.arange(len(hubs)) % 9000, hubs))
    pipe = gb.ItemSampler(gb.ItemSet(10_000, names="seeds"), 50).sample_neighbor(graph, [20])
    assert len(list(pipe.pad_to_fixed_size(on_overflow="error"))) == 200


def test_a_rare_seed_type_has_slots():
    items = gb.HeteroItemSet({"u": gb.ItemSet(torch.arange(5000) % 120, "seeds"), "i": gb.ItemSet(1, "seeds")})
    stage = World(typed=True).sampled(items, "nodes", 8, shuffle=True).pad_to_fixed_size()
    assert stage.sizes.seeds == {"u": 8, "i": 8}


def test_users_code_is_run_again_only_with_a_warning():
    _, build = pipeline()
    calls = []

    def note(batch):
        calls.append(1)
        return batch

    with pytest.warns(gb.GBWarning, match="your own code"):
        sizes = build().transform(note).pad_to_fixed_size().sizes
    calls.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(build().transform(note).pad_to_fixed_size(sizes))
        list(build().pad_to_fixed_size().transform(note))
    assert len(calls) == 6


@pytest.mark.filterwarnings("ignore:To choose fixed sizes")
@pytest.mark.parametrize("count", [23, 403])
@pytest.mark.parametrize("of_batches", [False, True])
def test_a_source_that_can_be_read_only_once_loses_nothing(count, of_batches):
    seeds = torch.arange(count) % 200
    if of_batches:
        source = gb.pipe(gb.MiniBatch(seeds=part) for part in seeds.split(4))
    else:
        source = gb.ItemSampler(gb.ItemSet(iter(seeds.tolist()), names="seeds"), 4, seed=0)
    batches = list(source.sample_neighbor(random_graph(), [2, 2]).pad_to_fixed_size())
    assert torch.equal(torch.cat([batch.unpad().seeds for batch in batches]), seeds)
    assert all(signature(batch) == signature(batches[0]) for batch in batches)


@pytest.mark.filterwarnings("ignore:To choose fixed sizes")
def test_a_stream_whose_types_come_late_says_why_it_cannot_be_calibrated():
    stream = (gb.MiniBatch(seeds={"u" if i < 300 else "i": torch.arange(4)}) for i in range(301))
    with pytest.raises(ValueError, match="only the first batches"):
        list(gb.pipe(stream).pad_to_fixed_size())


def test_a_loaded_state_brings_its_sizes():
    _, build = pipeline(shuffle=True)
    loader = gb.DataLoader(build().pad_to_fixed_size())
    state = json.loads(json.dumps((next(iter(loader)), loader.state_dict())[1]))
    fresh = build().pad_to_fixed_size()
    fresh.sizes = gb.FixedSizes([4096] * len(loader.datapipe.sizes.nodes), loader.datapipe.sizes.edges)
    resumed = gb.DataLoader(fresh)
    resumed.load_state_dict(state)
    assert fresh.sizes == loader.datapipe.sizes
    assert_same(list(resumed), list(build().pad_to_fixed_size())[1:])


def test_a_failed_save_names_the_file_that_was_asked_for(tmp_path):
    path = tmp_path / "absent" / "sizes.json"
    with pytest.raises(FileNotFoundError) as caught:
        gb.FixedSizes([8, 4], [8]).save(path)
    assert caught.value.filename == str(path)
