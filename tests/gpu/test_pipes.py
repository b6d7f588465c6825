"""Whole pipes on the GPU, against the same pipes on the CPU."""

import dataclasses
import functools
import io
import itertools
import threading

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.core.record import tensors_in
from gbpipes.kernels import streams
from gbpipes.padding.sizes import FixedSizes
from gbpipes.pipes.chain import upstream_pipes
from gbpipes.steps import replay, rewrites
from tests.gpu.support import assert_same_as_cpu, moved
from tests.padding.pipelines import KINDS, World
from tests.support import assert_same, random_graph, random_typed_graph, small_graph

pytestmark = pytest.mark.filterwarnings("error:This pipe cannot be replayed", "ignore:Unknown item name")

NODES, EDGES = 60, 300
REVERSES = {"u:b:i": "i:r:u"}


def graph_of(typed=False):
    if typed:
        return random_typed_graph(30, 20, 60)
    weights = torch.from_numpy(np.random.default_rng(1).integers(4, size=EDGES)).float()
    return random_graph(NODES, EDGES, edge_attributes={"w": weights, "t": torch.arange(EDGES)})


def store_of(typed=False):
    nodes, edges = ("u", "u:b:i") if typed else (None, None)
    tables = {("node", nodes, "x"): torch.arange(NODES * 3.0).view(-1, 3), ("edge", edges, "e"): torch.arange(EDGES)}
    return gb.BasicFeatureStore(tables)


def nodes(count=14, name="seeds"):
    ids = torch.arange(count) * 7 % 11  # some repeat
    return gb.ItemSet((ids, ids % 3, ids / 2), names=(name, "labels", "own"))


def links(graph, count=14, name="seeds"):
    return gb.ItemSet(torch.stack([graph.indices.long(), gb.expand_indptr(graph.csc_indptr).long()], 1)[:count], name)


def build(items, stages, device, typed=False, place=None):
    place = place or device
    source = gb.ItemSampler(items, 4, shuffle=not typed, seed=3)
    return stages(source.copy_to(device), graph_of(typed).to(place), store_of(typed).to(place))


def pair(items, stages, typed=False, place=None):
    """A pipe on the CPU and its twin on the GPU. Sizes are calibrated on the CPU, as the interpreter is slow."""
    expected, actual = build(items, stages, "cpu", typed), build(items, stages, "cuda", typed, place)
    if padder_of(expected) is not None:
        padder_of(actual).sizes = padder_of(expected).sizes
    return expected, actual


def padder_of(pipe):
    return next((part for part in upstream_pipes(pipe) if isinstance(part, gb.FixedSizePadder)), None)


def assert_same_batches(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        assert all(tensor.is_cuda for tensor in tensors_in(ours))
        assert_same(moved(ours, "cpu"), moved(theirs, "cpu"))


def graphs_of(pipe):
    return [graph for cache in replay.caches.get(padder_of(pipe)._shapes, {}).values() for graph in cache.graphs]


UNPADDED = {
    "fetch": (nodes(4), lambda p, g, s: p.sample_neighbor(g, [2, 3]).fetch_feature(s, ["x"], ["e"])),
    "no_merging": (nodes(4), lambda p, g, s: p.sample_neighbor(g, [2, 2], deduplicate=False)),
    "disjoint": (nodes(4), lambda p, g, s: p.sample_layer_neighbor(g, [2, 2], disjoint=True)),
    "induced": (nodes(4), lambda p, g, s: p.sample_neighbor(g, [2], induced=True, direction="out")),
    "banned": (links(graph_of(), 4), lambda p, g, s: p.sample_neighbor(g, [3], exclude_seed_edges=True)),
    "strict": (
        links(graph_of(), 4),
        lambda p, g, s: p.sample_uniform_negative(g, 2, strict=True).sample_neighbor(g, [3]).exclude_seed_edges(),
    ),
    "borrowed": (
        links(graph_of(), 4),
        lambda p, g, s: p.sample_neighbor(g, [2]).sample_uniform_negative(g, 2).pad_to_fixed_size(),
    ),
    "temporal": (
        gb.ItemSet((torch.arange(4), torch.arange(4) * 60 + 90), names=("seeds", "timestamp")),
        lambda p, g, s: p.temporal_sample_neighbor(g, [2, 2], edge_timestamp_attr_name="t", window=150),
    ),
    "temporal_links": (
        gb.ItemSet((links(graph_of(), 4)[:], torch.arange(4) * 60 + 200), names=("seeds", "timestamp")),
        lambda p, g, s: p.temporal_sample_layer_neighbor(g, [2, 3], edge_timestamp_attr_name="t").exclude_seed_edges(),
    ),
    "own_links": (
        links(graph_of(), 4),
        lambda p, g, s: p.sample_neighbor(g, [2, 3], disjoint=True, exclude_seed_edges=True),
    ),
}


@pytest.mark.parametrize("case", UNPADDED)
def test_stage_by_stage(cuda, case):
    expected, actual = pair(*UNPADDED[case])
    assert_same_batches(list(actual), list(expected))


def test_a_graphs_own_methods(cuda):
    graph, seeds = graph_of(typed=True), {"u": torch.tensor([3, 1]), "i": torch.tensor([2])}
    assert_same_as_cpu(graph.to("cuda").in_subgraph(moved(seeds, "cuda")), graph.in_subgraph(seeds))


def excluding(batch_pipe):
    return batch_pipe.transform(functools.partial(gb.exclude_seed_edges, include_reverse_edges=True))


PADDED = {
    "fetch_first": (
        nodes(),
        lambda p, g, s: (
            p.sample_neighbor(g, [2, 3])
            .fetch_feature(s, ["x"], ["e"])
            .pad_to_fixed_size(pad_values={"x": 0.5, "own": 9})
        ),
    ),
    "labor": (nodes(), lambda p, g, s: p.sample_layer_neighbor(g, [2, 3]).pad_to_fixed_size().fetch_feature(s, ["x"])),
    "weights": (nodes(8), lambda p, g, s: p.sample_neighbor(g, [2], prob_name="w").pad_to_fixed_size()),
    "replace": (nodes(8, "seed_nodes"), lambda p, g, s: p.sample_neighbor(g, [-1, 0, 2], True).pad_to_fixed_size()),
    "links": (
        links(graph_of(), 10),
        lambda p, g, s: (
            excluding(p.sample_uniform_negative(g, 2).sample_neighbor(g, [4]).fetch_feature(s, ["x"], ["e"]))
        ).pad_to_fixed_size(),
    ),
    "old_links": (
        links(graph_of(), 10, "node_pairs"),
        lambda p, g, s: p.sample_uniform_negative(g, 2).sample_neighbor(g, [2]).pad_to_fixed_size(),
    ),
    "typed": (
        gb.HeteroItemSet({"i": gb.ItemSet(torch.arange(8), "seeds"), "u": gb.ItemSet(torch.arange(2), "seeds")}),
        lambda p, g, s: p.sample_neighbor(g, [3]).pad_to_fixed_size().fetch_feature(s, {"u": ["x"]}, {"u:b:i": ["e"]}),
    ),
    "typed_links": (
        gb.HeteroItemSet({"u:b:i": gb.ItemSet(torch.arange(16).view(8, 2), "seeds")}),
        lambda p, g, s: (
            p.sample_uniform_negative(g, 1).sample_neighbor(g, [[1, 3, 2]]).exclude_seed_edges(True, REVERSES)
        ).pad_to_fixed_size(),
    ),
}


@pytest.mark.parametrize("case", PADDED)
def test_replayed(cuda, case):
    """All batches are held until the end, so none may have been overwritten."""
    expected, actual = pair(*PADDED[case], typed="typed" in case)
    assert_same_batches(list(gb.DataLoader(actual, 1)), list(expected))
    assert [graph.checked for graph in graphs_of(actual)] == [True]
    assert padder_of(actual).stats == padder_of(expected).stats


@pytest.mark.slow
@pytest.mark.parametrize("typing, task, dialect", KINDS)
def test_every_kind_of_batch(cuda, typing, task, dialect):
    pipes = []
    for device in ("cpu", "cuda"):
        world = World(typing == "typed")
        world.graph, world.store = world.graph.to(device), world.store.to(device)
        source = gb.ItemSampler(world.items(task, dialect == "old", 7), 3, seed=1).copy_to(device)
        sampled = world.fetched(world.sampling(source, task, [2]))
        pipes.append(sampled.pad_to_fixed_size(pipes[0].sizes if pipes else "auto"))
    assert_same_batches(list(gb.DataLoader(pipes[1], 1)), list(pipes[0]))
    assert bool(graphs_of(pipes[1])) == (task != "negatives after")


def test_batches_without_seeds_on_a_graph_without_edge_ids(cuda):
    batches = [gb.MiniBatch(seeds=torch.tensor(seeds, dtype=torch.int32)) for seeds in ([], [], [3], [3], [0, 2])]
    expected, actual = (
        gb.pipe(batches, seed=0)
        .copy_to(device)
        .sample_neighbor(small_graph().to(device), [1])
        .pad_to_fixed_size(FixedSizes([6, 3], [4]))
        for device in ("cpu", "cuda")
    )
    assert_same_batches(list(actual), list(expected))
    assert len(graphs_of(actual)) == 2


def test_padding_of_every_width_and_of_many_layers(cuda):
    """Only the last of four layers has edges, so the padding of all edge IDs comes from it."""
    dtypes = torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.complex64, torch.complex128
    columns = {f"own{i}": torch.arange(24).view(8, 3).to(dtype) for i, dtype in enumerate(dtypes)}
    items = gb.ItemSet((torch.arange(8) + 5, *columns.values()), names=("seeds", *columns))
    expected, actual = pair(
        items,
        lambda p, g, s: p.sample_neighbor(g, [0, 0, 0, 2]).pad_to_fixed_size(pad_values=dict.fromkeys(columns, 1)),
    )
    assert_same_batches(list(actual), list(expected))
    assert graphs_of(actual)


def small(pipe, graph, store, **options):
    return pipe.sample_neighbor(graph, [3]).pad_to_fixed_size(**options).fetch_feature(store, ["x"])


def test_pinned_graph_and_features(cuda):
    expected, actual = pair(nodes(8), small, place="pinned")
    assert_same_batches(list(actual), list(expected))
    assert graphs_of(actual)


def test_replaying_changes_no_bit(cuda, monkeypatch):
    replayed, plain = (pair(nodes(), small)[1] for _ in range(2))
    batches = list(replayed)
    monkeypatch.setattr(rewrites, "REWRITES", rewrites.REWRITES[1:])
    assert_same_batches(batches, list(plain))
    assert graphs_of(replayed) and not graphs_of(plain)


def test_calibration_on_the_gpu(cuda, monkeypatch):
    monkeypatch.setattr("gbpipes.pipes.item_sampler.CALIBRATION_BATCHES", 3)
    assert padder_of(build(nodes(), small, "cuda")).sizes == padder_of(build(nodes(), small, "cpu")).sizes


def test_no_synchronisation_in_steady_state(cuda):
    """That includes the short last batch, and the start of a pass."""
    expected, actual = pair(nodes(), small)
    loader = gb.DataLoader(actual, 1)
    batches = list(loader)
    cuda.set_sync_debug_mode("error")
    batches += loader
    cuda.set_sync_debug_mode("default")
    assert_same_batches(batches, [*expected, *expected])


def test_replayed_batches_are_kept_for_the_consumers_stream(simulator):
    from tests.gpu.simulator import memory

    for batch in gb.DataLoader(pair(nodes(16), small)[1], 1):
        assert all(memory(tensor).kept_for == {simulator.default} for tensor in tensors_in(batch))
    assert simulator.replays == 3


def test_keeping_the_labels_of_an_epoch_does_not_keep_its_layers(cuda, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_SHARED", 2)
    expected, actual = pair(nodes(24), small)
    labels = [batch.labels for batch in gb.DataLoader(actual, 1)]
    assert_same_as_cpu(labels, [batch.labels for batch in expected])
    assert sum(own.untyped_storage().nbytes() > own.nbytes for own in labels) == 2


def test_the_tensors_of_a_replayed_batch_are_as_good_as_separate(cuda):
    """One may change while autograd holds another, and ``torch.save`` takes them all."""
    expected, actual = (list(pipe)[-1] for pipe in pair(nodes(12), small))
    saved = io.BytesIO()
    torch.save(actual, saved)
    assert_same(moved(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), "cpu"), expected)
    versions = [tensor._version for tensor in tensors_in(actual) if tensor is not actual.labels]
    actual.labels.zero_()
    assert versions == [tensor._version for tensor in tensors_in(actual) if tensor is not actual.labels]


def test_items_that_are_on_the_gpu(cuda):
    ids = torch.arange(12)
    batches = [gb.MiniBatch(seeds=own.cuda(), labels=own % 3) for own in ids.split(4)]
    sizes, graph, store = FixedSizes([24, 8], [16]), graph_of(), store_of()
    for stages in (functools.partial(small, sizes=sizes), unpadded):
        actual = stages(gb.pipe(batches, seed=0).copy_to("cuda"), graph.to("cuda"), store.to("cuda"))
        on_cpu = stages(gb.pipe(moved(batches, "cpu"), seed=0), graph, store)
        assert_same_batches(list(gb.DataLoader(actual, 1)), list(on_cpu))


def unpadded(pipe, graph, store):
    return pipe.sample_neighbor(graph, [2]).fetch_feature(store, ["x"])


def test_an_unpadded_pipe_sees_what_the_training_stream_wrote(cuda):
    """Also in the middle of a pass. The simulated GPU fails on a missing wait."""
    store = gb.BasicFeatureStore({("node", None, "x"): (table := torch.zeros(NODES, 3).cuda())})
    pipe = unpadded(gb.ItemSampler(nodes(16), 4).copy_to("cuda"), graph_of().to("cuda"), store)
    seen = []
    for batch in pipe.buffer(1):
        seen.append(batch.node_features["x"].max().item())
        table += 1
    assert seen == [0, 0, 1, 2]


def test_an_unpadded_pipe_sees_weights_that_the_training_stream_wrote(cuda):
    graph, seen = graph_of().to("cuda"), []
    for batch in gb.ItemSampler(nodes(16), 4).copy_to("cuda").sample_neighbor(graph, [2], prob_name="w").buffer(1):
        seen.append(len(batch.sampled_subgraphs[0].sampled_csc.indices) > 0)
        graph.edge_attributes["w"].zero_()
    assert seen == [True, True, False, False]


@pytest.mark.parametrize("stages", [small, unpadded, None], ids=["replayed", "unpadded", "copied"])
def test_a_rank_opens_no_other_gpu(simulator, stages):
    simulator.card = torch.device("cuda", 3)
    simulator.set_device(3)
    pipe = pair(nodes(8), stages)[1] if stages else gb.ItemSampler(nodes(8), 4).copy_to("cuda")
    assert [batch.seeds.device.index for batch in gb.DataLoader(pipe, 2).prefetch(1)] == [3, 3]
    assert simulator.opened == {3}


def test_a_gpu_that_is_named_but_not_current_opens_no_other(simulator):
    simulator.card = torch.device("cuda", 3)
    assert len(list(gb.ItemSampler(nodes(8), 4).copy_to("cuda:3"))) == 2
    assert simulator.opened == {3}


class PassedOn(gb.Pipe):
    def __init__(self, datapipe):
        self.datapipe = datapipe

    def __iter__(self):
        yield from self.datapipe


@pytest.mark.parametrize("between", [lambda pipe: pipe, gb.DataLoader, PassedOn], ids=["nothing", "loader", "own"])
def test_graphs_are_recorded_on_the_consumers_thread(simulator, between):
    expected, actual = pair(nodes(8), small)
    assert_same_batches(list(between(actual).prefetch(2)), list(expected))
    assert simulator.recording_threads == [threading.current_thread()]


def failing(monkeypatch, owner, name, error, calls):
    """Make a function raise in some of its calls, counted from 0."""
    function, count = getattr(owner, name), itertools.count()

    def sometimes(*args, **kwargs):
        if next(count) in calls:
            raise error
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, sometimes)


@pytest.mark.parametrize("where", ["replay", "record"])
def test_running_out_of_memory_once_does_not_end_replay(simulator, monkeypatch, where):
    expected, actual = pair(nodes(16), small)
    owner, name = (streams, "record") if where == "record" else (replay._CudaGraph, "run")
    failing(monkeypatch, owner, name, torch.cuda.OutOfMemoryError("CUDA out of memory"), {0})
    assert_same_batches(list(gb.DataLoader(actual, 1)), list(expected))
    assert simulator.replays == 2


def test_a_failure_that_lasts_ends_replay_with_a_warning(cuda, monkeypatch):
    expected, actual = pair(nodes(20), small)
    failing(monkeypatch, replay._CudaGraph, "run", torch.cuda.OutOfMemoryError("CUDA out of memory"), range(9))
    with pytest.warns(gb.GBWarning, match="out of memory.*stage by stage"):
        assert_same_batches(list(gb.DataLoader(actual, 1)), list(expected))


@pytest.mark.parametrize("seen_by_torch", [True, False])
def test_a_failed_recording_leaves_random_draws_working(simulator, monkeypatch, seen_by_torch):
    record = streams.record

    def reading_back(work, stream):
        return record(lambda: int(torch.ones(1, device="cuda")) if seen_by_torch else simulator.wait("CUDA"), stream)

    monkeypatch.setattr(streams, "record", reading_back)
    expected, actual = pair(nodes(8), small)
    with pytest.warns(gb.GBWarning, match="reads? .*back" if seen_by_torch else "during capture"):
        assert_same_batches(list(actual), list(expected))
    assert torch.rand(2, device="cuda").is_cuda


@pytest.mark.parametrize("sizes", [FixedSizes([13, 5], [20]), FixedSizes([30, 5], [11])], ids=["nodes", "edges"])
@pytest.mark.parametrize("policy", ["grow", "trim", "skip", "error"])
def test_overflow(cuda, policy, sizes):
    items = gb.ItemSet(torch.arange(20), names="seeds")
    expected, actual = pair(items, functools.partial(small, sizes=sizes, on_overflow=policy))
    (ours, error), (theirs, expected_error) = until_error(gb.DataLoader(actual, 1)), until_error(expected)
    assert_same_batches(ours, theirs)
    assert error == expected_error and bool(error) == (policy == "error")
    assert padder_of(actual).stats == padder_of(expected).stats
    assert error or 0 < padder_of(actual).stats.overflows < 5


def until_error(pipe):
    batches = []
    try:
        for batch in pipe:
            batches.append(batch)
    except Exception as error:
        return batches, repr(error)
    return batches, None


@pytest.mark.parametrize("bad", [-1, NODES, 2**32 + 1])
def test_a_bad_seed_is_a_python_error_in_its_turn(cuda, bad):
    batches = [gb.MiniBatch(seeds=torch.tensor([1, seed])) for seed in (2, 3, bad, 4)]
    pipes = [
        small(gb.pipe(batches, seed=0).copy_to(d), graph_of().to(d), store_of().to(d), sizes=FixedSizes([16, 3], [8]))
        for d in ("cpu", "cuda")
    ]
    (theirs, expected_error), (ours, error) = until_error(pipes[0]), until_error(gb.DataLoader(pipes[1], 1))
    assert_same_batches(ours, theirs)
    assert len(ours) == 2 and error == expected_error and str(bad) in error


@pytest.mark.parametrize(
    "case, fault",
    [
        *itertools.product(["fetch", "no_merging", "temporal", "banned"], ["seed", "source"]),
        ("fetch", "offset"),
        ("weighted", "weight"),
        ("negatives", "seed"),
    ],
)
def test_an_unpadded_pipe_raises_the_cpus_error(cuda, case, fault):
    """Its kernels go on after a fault, until the host reads a size."""
    items, stages = {
        **UNPADDED,
        "weighted": (nodes(4), lambda p, g, s: p.sample_neighbor(g, [2, 2], prob_name="w")),
        "negatives": (links(graph_of(), 4), lambda p, g, s: p.sample_uniform_negative(g, 1).sample_neighbor(g, [2])),
    }[case]

    def error_on(device):
        graph, batch = graph_of().to(device), next(iter(gb.ItemSampler(items, 4)))
        pipe = stages(gb.pipe([batch], seed=0).copy_to(device), graph, store_of().to(device))
        batch.seeds = batch.seeds - 2**32 if fault == "seed" else batch.seeds
        tensors = {"source": graph.indices, "offset": graph.csc_indptr, "weight": graph.edge_attributes["w"]}
        if fault in tensors:
            tensors[fault].fill_(-1)
        return until_error(pipe)

    batches, error = error_on("cuda")
    assert not batches and error is not None and error == error_on("cpu")[1]


def test_a_feature_table_that_is_too_short(cuda):
    _, actual = pair(nodes(8), small)
    list(actual)
    actual.feature_store.update("node", None, "x", torch.ones(3, 3).cuda())
    with pytest.raises(IndexError, match="Feature row"):
        list(actual)


def test_changes_between_passes_take_effect(cuda):
    pipes, batches = pair(nodes(8), small), ([], [])
    for pipe, seen, device in zip(pipes, batches, ("cpu", "cuda")):
        loader, padder = gb.DataLoader(pipe, 1), padder_of(pipe)
        seen += loader
        pipe.feature_store.update("node", None, "x", torch.ones(NODES, 3).to(device), torch.arange(NODES))
        seen += loader
        padder.sizes = dataclasses.replace(padder.sizes, edges=[40])
        seen += loader
        padder.datapipe.graph.indices = padder.datapipe.graph.indices.flip(0)
        seen += loader
    assert_same_batches(batches[1], batches[0])


def test_users_stages_and_resuming(cuda):
    def with_draws(batch):
        batch.drawn = torch.rand(2, generator=gb.batch_generator()).to(batch.seeds.device)
        return batch

    def stages(pipe, graph, store):
        return small(pipe, graph, store, sizes=FixedSizes([24, 8], [16])).transform(with_draws)

    expected, actual = pair(nodes(), stages)
    loader, resumed = gb.DataLoader(actual, 1), gb.DataLoader(pair(nodes(), stages)[1], 1)
    first = list(itertools.islice(loader, 1))
    resumed.load_state_dict(loader.state_dict())
    assert padder_of(actual).stats.batches == 1
    assert_same_batches([*first, *resumed], list(expected))


def test_a_replay_that_differs_is_noticed_and_not_delivered(cuda, monkeypatch):
    expected, actual = pair(nodes(), small)
    run = replay._CudaGraph.run

    def with_other_seeds(*args):
        batch, memory = run(*args)
        batch.seeds += 1
        return batch, memory

    monkeypatch.setattr(replay._CudaGraph, "run", with_other_seeds)
    with pytest.warns(gb.GBWarning, match="differs.*stage by stage"):
        assert_same_batches(list(gb.DataLoader(actual, 1)), list(expected))


def test_a_fanout_with_no_kernel_is_refused_when_the_pipe_is_built(cuda):
    with pytest.raises(ValueError, match="at most 4,096"):
        build(nodes(), lambda p, g, s: p.sample_neighbor(g, [5000]), "cuda")


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_from_the_cpu_are_copied_without_stalling_training(cuda, workers):
    def make():
        return small(gb.ItemSampler(nodes(), 4, seed=0), graph_of(), store_of())

    loader = gb.DataLoader(make().copy_to("cuda"), workers)
    cuda.set_sync_debug_mode("error")
    batches = [(batch, batch.node_features["x"] + 1) for batch in loader]
    cuda.set_sync_debug_mode("default")
    assert_same_as_cpu(batches, [(batch, batch.node_features["x"] + 1) for batch in make()])


def test_copies_are_kept_for_the_consumers_stream(simulator):
    from tests.gpu.simulator import memory

    (batch,) = gb.ItemSampler(nodes(4), 4).copy_to("cuda")
    assert all(memory(tensor).kept_for == {simulator.default} for tensor in tensors_in(batch))
    assert simulator.default not in simulator.host.clock


def test_the_simulated_gpu_notices_a_missing_wait(simulator):
    stream = simulator.Stream()
    with simulator.stream(stream):
        ones = torch.ones(3, device="cuda")
    with pytest.raises(AssertionError, match="no wait"):
        ones.sum()
    simulator.current_stream().wait_stream(stream)
    assert ones.sum().item() == 3


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("options", [{"strategy": "last", "window": 7.5}, {"disjoint": True, "inclusive": True}])
def test_times_on_some_types(cuda, dtype, options):
    rng, names = np.random.default_rng(0), ("a:r:a", "b:r:a", "c:r:a")
    of_nodes, of_edges = (torch.from_numpy(rng.integers(-4, 9, size)).to(dtype) for size in (5, 15))
    graph = gb.from_edges(
        {name: rng.integers(5, size=(2, 15)) for name in names},
        dict.fromkeys("abc", 5),
        node_attributes={"t": {"b": of_nodes}},
        edge_attributes={"t": {"a:r:a": of_edges}},
        sort_by="t",
    )
    items = gb.ItemSet((torch.tensor([[0, 1], [2, 3]]), torch.tensor([4, 7])), ("seeds", "timestamp"))
    timed = {"node_timestamp_attr_name": "t", "edge_timestamp_attr_name": "t"}
    carried = {"ages": True, "node_attributes": ["t"], "edge_attributes": ["t"], "share_sources": True}

    def batches(device):
        placed, pipe = graph.to(device), gb.ItemSampler(gb.HeteroItemSet({"a:r:a": items}), 2, seed=0).copy_to(device)
        pipe = pipe.sample_uniform_negative(placed, 2, historical=0.5, fixed_seed=0, on_no_candidate="mask", **timed)
        return list(pipe.temporal_sample_neighbor(placed, [4], **timed, **carried, **options))

    assert_same_batches(batches("cuda"), batches("cpu"))
