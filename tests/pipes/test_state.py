import copy
import itertools
import json
import signal
from pathlib import Path

import pytest
import torch

import gbpipes as gb
from tests.pipes.loading import PACK, Passing, draw, items, run_python, seeds_of, small_graphs
from tests.sampling.frequencies import source
from tests.support import assert_same, random_graph, random_typed_graph

GRAPH = random_graph()


class Numbers:
    def __iter__(self):
        return iter(range(10))


def links(seed):
    pairs = torch.arange(20).view(10, 2)
    return gb.ItemSampler(gb.HeteroItemSet({"u:b:i": gb.ItemSet(pairs, "seeds")}), 2, shuffle=True, seed=seed)


def typed_links(seed):
    graph = random_typed_graph()
    return links(seed).sample_uniform_negative(graph, 2).sample_layer_neighbor(graph, [2], batch_dependency=3)


PIPES = {
    "items": lambda seed: items(seed=seed),
    "sampled": lambda seed: items(seed=seed).sample_neighbor(GRAPH, [2, 2]).transform(draw),
    "padded": lambda seed: items(seed=seed).sample_neighbor(GRAPH, [4, 4]).pad_to_fixed_size(),
    "typed links": typed_links,
    "planned packs": lambda seed: gb.PackedSampler(small_graphs(), PACK, shuffle=True, seed=seed).map(draw),
    "packs in order": lambda seed: gb.ItemSampler(small_graphs(), 5, shuffle=True, seed=seed).pack(PACK).map(draw),
    "packed subgraphs": lambda seed: items(20, 3, seed=seed).sample_neighbor(GRAPH, [3], disjoint=True).pack(PACK),
    "filtered": lambda seed: items(20, seed=seed).filter(lambda batch: batch.seeds[0] % 2).transform(draw),
    "buffered": lambda seed: items(seed=seed).transform(draw).buffer(2).transform(draw).prefetch(3),
    "iterated items": lambda seed: gb.ItemSampler(gb.ItemSet(Numbers(), "seeds"), 2, shuffle=True, seed=seed),
    "foreign source": lambda seed: gb.pipe(list(items(seed=5)), seed=seed).transform(draw),
    "own __iter__": lambda seed: Passing(items(seed=seed).transform(draw)).transform(draw),
    "torch's shuffle": lambda seed: items(seed=seed).transform(draw).shuffle(buffer_size=3),
    "two sources": lambda seed: items(seed=seed).zip(items(seed=seed + 1).transform(draw)),
}


def through_json(state):
    text = json.dumps(state, allow_nan=False)
    assert len(text) < 4000
    return json.loads(text)


@pytest.mark.parametrize(("saving", "loading"), [(3, 0), (0, 2)])
@pytest.mark.parametrize("name", PIPES)
def test_resuming_twice_from_any_batch_matches_an_unbroken_run(name, saving, loading):
    unbroken = PIPES[name](0)
    _, second, third = (list(unbroken) for _ in range(3))

    def resumed(state):
        loader = gb.DataLoader(PIPES[name](77), loading)
        loader.load_state_dict(through_json(state))
        assert loader.state_dict() == state
        return loader

    loader = gb.DataLoader(PIPES[name](0), saving)
    list(loader)
    states = [loader.state_dict(), *(loader.state_dict() for _ in loader)]
    for done, state in enumerate(states):
        again = resumed(state)
        if done < len(second):
            assert_same(next(iter(again)), second[done])
            again, done = resumed(again.state_dict()), done + 1
        assert_same(list(again), second[done:])
        assert_same(list(again), third)
    assert_same(list(resumed(loader.state_dict())), third)


@pytest.mark.filterwarnings("ignore:To choose fixed sizes")
def test_no_earlier_batch_is_sampled_again():
    def build(seen):
        pipe = items(20).transform(lambda batch: seen.append(batch) or batch)
        return gb.DataLoader(pipe.sample_neighbor(GRAPH, [3]).buffer().pad_to_fixed_size(), 2)

    loader, seen = build([]), []
    state = [loader.state_dict() for _ in loader][6]
    resumed = build(seen)
    resumed.load_state_dict(state)
    assert len(list(resumed)) == 3 and seeds_of(seen) == seeds_of(items(20))[7:]


def test_loading_restores_the_fixed_sizes():
    given = items().sample_neighbor(GRAPH, [9, 9]).pad_to_fixed_size().sizes
    first, second = items().sample_neighbor(GRAPH, [4, 4]).pad_to_fixed_size(given), PIPES["padded"](77)
    assert second.sizes != given
    second.load_state_dict(through_json(first.state_dict()))
    assert second.sizes == given
    assert_same(list(second), list(first))


def test_a_break_is_mid_epoch_for_the_state_but_ends_the_epoch_for_the_loader():
    expected = items()
    epochs = [seeds_of(expected) for _ in range(2)]
    loader = gb.DataLoader(items().transform(), 2)
    for _ in loader:
        break
    state = loader.state_dict()
    assert seeds_of(loader) == epochs[1]
    loader.load_state_dict(state)
    list(gb.DataLoader(loader.datapipe))  # another loader uses the source meanwhile
    assert [seeds_of(loader), seeds_of(loader)] == [epochs[0][1:], epochs[1]]


def test_a_state_is_a_copy_and_survives_torch_save(tmp_path):
    loader = gb.DataLoader(PIPES["padded"](0))
    next(iter(loader))
    state = loader.state_dict()
    torch.save(state, tmp_path / "state.pt")
    state["saved"][0]["epoch"], state["stages"][0]["batch_size"] = 9, 9
    assert loader.state_dict() == torch.load(tmp_path / "state.pt", weights_only=True)


def test_buffers_markers_and_devices_may_differ():
    first = gb.DataLoader(items().copy_to("cpu"))
    next(iter(first))
    second = items().prefetch().mark_end()
    second.load_state_dict(first.state_dict())
    assert seeds_of(second) == seeds_of(items())[1:]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: items(batch_size=3).sample_neighbor(GRAPH, [2]), "batch_size = 2, but this one has 3"),
        (lambda: items(11).sample_neighbor(GRAPH, [2]), "items"),
        (lambda: items(shuffle=False).sample_neighbor(GRAPH, [2]), "shuffle"),
        (lambda: items(drop_last=True).sample_neighbor(GRAPH, [2]), "drop_last"),
        (
            lambda: gb.ItemSampler(gb.ItemSet(torch.arange(5, 15), "seeds"), 2, shuffle=True).sample_neighbor(
                GRAPH, [2]
            ),
            "digest",
        ),
        (lambda: items().sample_neighbor(GRAPH, [3]), "fanouts"),
        (lambda: items().sample_neighbor(GRAPH, [2], replace=True), "replace"),
        (lambda: items().sample_neighbor(random_graph(num_edges=9), [2]), "1500 edges"),
        (lambda: items().sample_layer_neighbor(GRAPH, [2]), "LayerNeighborSampler"),
        (lambda: items().sample_neighbor(GRAPH, [2]).transform(), "MiniBatchTransformer"),
        (items, "ItemSampler -> NeighborSampler"),
    ],
)
def test_another_pipeline_is_refused_and_left_as_it_was(other, words):
    state = gb.DataLoader(items(seed=4).sample_neighbor(GRAPH, [2])).state_dict()
    loader = gb.DataLoader(other())
    before = loader.state_dict()
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"version": 2}, "version 2"),
        ({"format": None}, "not a loader's state"),
        ({"cursor": -1}, "cursor"),
        ({"cursor": "3"}, "cursor"),
        ({"saved": []}, "missing"),
        ({"saved": [{"seed": 1.5, "epoch": 0}]}, "integer"),
        ({"stages": None}, "stages"),
    ],
)
def test_a_damaged_state_is_refused(damage, words):
    with pytest.raises(ValueError, match=words):
        items().load_state_dict({**items().state_dict(), **damage})
    with pytest.raises(TypeError, match="dict"):
        items().load_state_dict(json.dumps(items().state_dict()))


def test_another_set_of_as_many_graphs_is_refused():
    state = gb.ItemSampler(small_graphs(), 5, use_indexing=False).state_dict()
    with pytest.raises(ValueError, match="digest"):
        gb.ItemSampler(gb.GraphSet.from_arrays(num_nodes=[2] * 24), 5).load_state_dict(state)


@pytest.mark.parametrize(
    "build",
    [
        lambda part: gb.ItemSampler(gb.GraphSet.from_arrays([3] * 8, y=torch.arange(8))[part], 2),
        lambda part: gb.PackedSampler(gb.GraphSet.from_arrays([3] * 8, name=[*"abcdefgh"])[part], PACK),
        lambda part: gb.PackedSampler(gb.GraphSet.from_arrays([1, 2, 3, 4, 4, 3, 2, 1])[part], PACK),
        lambda part: gb.ItemSampler(gb.ItemSet([*range(8)][part], "seeds"), 2),
    ],
)
def test_another_split_of_the_same_size_is_refused(build):
    state = through_json(build(slice(4)).state_dict())
    build(slice(4)).load_state_dict(state)
    with pytest.raises(ValueError, match="digest"):
        build(slice(4, 8)).load_state_dict(state)


def test_another_kind_of_trimming_is_refused():
    nodes, edges = (
        gb.ItemSampler(gb.GraphSet.from_arrays([3, 4]), 1).pad_to_fixed_size(PACK, on_overflow=strategy)
        for strategy in (gb.OverSizeStrategy.TrimNodes, gb.OverSizeStrategy.TrimEdges)
    )
    with pytest.raises(ValueError, match="trims"):
        edges.load_state_dict(nodes.state_dict())


def test_what_cannot_be_resumed_says_so():
    inner = items()
    outer = gb.DataLoader(inner)
    state = next(outer.state_dict() for _ in outer)
    with pytest.raises(RuntimeError, match="the one that you iterate"):
        inner.state_dict()
    inner.load_state_dict(state)
    with pytest.raises(RuntimeError, match="the one that you iterate"):
        iter(outer)
    with pytest.raises(TypeError, match="Wrap it in DataLoader"):
        Passing(items()).state_dict()

    hidden = items()

    class Hiding:
        def __iter__(self):
            return iter(hidden)

    loader = gb.DataLoader(Hiding())
    with pytest.raises(TypeError, match="not one of its attributes"):
        next(loader.state_dict() for _ in loader)


def test_a_source_that_cannot_seek_is_replayed_or_refused():
    first = gb.pipe(iter(range(5)))
    state = [first.state_dict() for _ in zip(range(3), first)][-1]
    fresh, short = gb.pipe(iter(range(5))), gb.pipe(iter(range(2)))
    for pipe in (first, fresh, short):
        pipe.load_state_dict(state)
    assert list(fresh) == [3, 4]
    with pytest.raises(ValueError, match="only 2"):
        list(short)
    with pytest.raises(RuntimeError, match="earlier pass"):
        list(first)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda shuffle: torch.utils.data.DataLoader(range(20), 4, shuffle),
        lambda shuffle: gb.PackedBatchGenerator(1, 2, 80, 160, gb.GeneratedGraphData(10, 8, 14), randomize=shuffle),
    ],
)
def test_a_source_that_shuffles_for_itself_resumes_only_between_epochs(make, shuffle):
    source = make(shuffle)
    loader = gb.DataLoader(source)
    states = [loader.state_dict() for _ in loader]
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == len(source)
    loader.load_state_dict(states[0])
    if shuffle:
        with pytest.raises(ValueError, match="shuffles for itself"):
            iter(loader)
    else:
        assert_same(list(loader), list(source)[1:])


def test_a_stored_state_of_version_1_still_loads():
    """It was saved after 3 batches of the second epoch, with seed 0."""
    state = json.loads(Path(__file__).with_name("state_v1.json").read_text())
    untouched = copy.deepcopy(state)
    loader = gb.DataLoader(PIPES["padded"](77))
    loader.load_state_dict(state)
    found = [batch.unpad() for batch in loader]
    expected = items().sample_neighbor(GRAPH, [4, 4])
    assert_same(found, [list(expected) for _ in range(2)][1][3:])
    assert seeds_of(found) == [[0, 7], [8, 4]] and state == untouched


def train(folder, last_step=None):
    """Train, saving after every step, from the checkpoint if there is one. Die without warning after ``last_step``."""
    features = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    labelled = gb.ItemSet((torch.arange(60), (features[:60, 0] > 0).long()), ("seeds", "labels"))
    store = gb.BasicFeatureStore({("node", None, "x"): features})
    pipe = gb.ItemSampler(labelled, 16, shuffle=True).sample_neighbor(GRAPH, [3]).fetch_feature(store, ["x"])
    loader = gb.DataLoader(pipe.pad_to_fixed_size(), 2)
    model = torch.nn.Linear(16, 2)
    parts = {"loader": loader, "model": model}
    path, first, step = Path(folder, "checkpoint.pt"), 0, 0
    if path.exists():
        saved = torch.load(path, weights_only=True)
        first, step = saved["epoch"], saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for epoch in range(first, 3):
        for batch in loader:
            (x, own), (sources, targets), _ = batch.sampled_subgraphs[0].to_pyg(batch.node_features["x"])
            scores = model(torch.cat([own, torch.zeros_like(own).index_add(0, targets, x[sources])], 1))
            model.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch.labels).backward()
            for parameter in model.parameters():  # torch's optimisers take seconds to import
                parameter.data -= 0.1 * parameter.grad
            step += 1
            torch.save({"epoch": epoch, "step": step, **{name: p.state_dict() for name, p in parts.items()}}, path)
            if step == last_step:
                signal.raise_signal(signal.SIGKILL)
    return step, dict(model.state_dict())


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_run_killed_in_mid_epoch_ends_with_the_weights_of_an_unbroken_one(tmp_path_factory):
    torch.manual_seed(0)
    unbroken = train(tmp_path_factory.mktemp("unbroken"))
    folder = tmp_path_factory.mktemp("killed")
    script = "import sys, torch; from tests.pipes.test_state import train; torch.manual_seed(0); train(sys.argv[1], 6)"
    killed = run_python(script, folder)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    torch.manual_seed(1)
    assert_same(train(folder), unbroken)
    assert unbroken[0] == 12


def shuffled_loader():
    return gb.DataLoader(gb.ItemSampler(gb.ItemSet(100, "seeds"), 10, shuffle=True, seed=0))


@pytest.mark.parametrize("save_at", [1, 4])
@pytest.mark.parametrize(
    "look", [lambda p: next(iter(p)), iter, lambda p: next(iter(p.datapipe)), lambda p: next(iter(p.map(len_of)))]
)
def test_a_look_in_mid_epoch_does_not_move_the_checkpoint(look, save_at):
    loader, resumed, rest = shuffled_loader(), shuffled_loader(), []
    for step, batch in enumerate(loader):
        if step == 1:
            look(loader)
        if step == save_at:
            resumed.load_state_dict(loader.state_dict())
        rest += [batch] * (step > save_at)
    assert_same(list(resumed), rest)
    assert_same(list(resumed), list(loader))  # the look used up an epoch in both


def len_of(batch):
    return len(batch.seeds)


def test_a_state_taken_between_two_open_loops_is_warned_of():
    loader = shuffled_loader()
    outer = iter(loader)
    assert len(list(itertools.islice(outer, 5))) == 5 and len(list(itertools.islice(loader, 2))) == 2
    with pytest.warns(gb.GBWarning, match="Two loops"):
        assert loader.state_dict()["cursor"] == 2
    next(outer)
    assert loader.state_dict()["cursor"] == 6


class Counting(gb.NeighborSampler):
    def __init__(self, *arguments, calls=0):
        super().__init__(*arguments)
        self.calls = calls


def test_a_state_of_another_sampler_or_of_a_subclass_with_other_options_is_refused():
    graph, items = random_graph(), source(range(8))
    labor, plain = graph.sample_layer_neighbors, graph.sample_neighbors
    for saver, loader in [
        (items.sample_neighbor(graph, [3], sampler=labor), items.sample_neighbor(graph, [3])),
        (items.sample_per_layer(labor, 3), items.sample_per_layer(plain, 3)),
        (Counting(items, graph, [3]), Counting(items, graph, [4])),
    ]:
        with pytest.raises(ValueError, match="another pipeline"):
            loader.load_state_dict(saver.state_dict())
    Counting(items, graph, [3]).load_state_dict(Counting(items, graph, [3], calls=5).state_dict())
