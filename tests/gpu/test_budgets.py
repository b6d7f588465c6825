"""What one batch may cost the host and the GPU, in counts that stand in for times."""

import itertools
import sys

import pytest
import torch

import gbpipes as gb
from gbpipes.engine import pool
from gbpipes.kernels import streams
from gbpipes.kernels.cpu import buffers
from gbpipes.steps import rewrites
from tests.gpu.support import assert_same_as_cpu
from tests.support import random_graph

pytestmark = pytest.mark.filterwarnings("error:This pipe cannot be replayed")

SIMULATION = "gpu/simulator.py", "torch/overrides.py", "torch/_compile.py", "_library/simple_registry.py"
"""The simulated GPU, and the parts of torch that hand operations to it."""
GRAPH = random_graph(60, 300)
SIZES = gb.FixedSizes([24, 16, 8, 4], [16, 8, 8])


def seeds(count):
    ids = torch.arange(2 * count)
    return gb.ItemSampler(gb.ItemSet((ids, ids % 3), ("seeds", "labels")), 2, seed=0)


def store(width=3):
    return gb.BasicFeatureStore({("node", None, "x"): torch.arange(60.0 * width).view(60, -1)})


def on_the_gpu(count, hops=3, padded=True, fetch=False):
    pipe = seeds(count).copy_to("cuda").sample_neighbor(GRAPH.to("cuda"), [1] * hops)
    pipe = pipe.fetch_feature(store().to("cuda"), ["x"]) if fetch else pipe
    return pipe.pad_to_fixed_size(gb.FixedSizes(SIZES.nodes[-hops - 1 :], SIZES.edges[-hops:])) if padded else pipe


def steady(pipe):
    """An iterator whose graph has been recorded and checked."""
    batches = iter(gb.DataLoader(pipe, 1))
    next(batches), next(batches), next(batches)
    return batches


def calls_in(work):
    """What ``cProfile`` would count, if CUDA's functions did nothing."""
    count, simulating = 0, []

    def note(frame, event, _):
        nonlocal count
        if simulating:
            if event == "return" and frame is simulating[0]:
                simulating.clear()
            return
        if event == "call" and frame.f_code.co_filename.endswith(SIMULATION):
            simulating.append(frame)
            count += frame.f_code.co_filename.endswith("simulator.py") and not frame.f_code.co_name.startswith("__")
        else:
            count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


LOOPS = {
    "replayed": lambda: gb.DataLoader(on_the_gpu(8, 1), 1),
    "replayed_and_prefetched": lambda: on_the_gpu(8, 1).prefetch(2),
    "replayed_and_cached": lambda: gb.DataLoader(
        on_the_gpu(8, 1).fetch_feature(
            gb.BasicFeatureStore({("node", None, "x"): gb.GPUCachedFeature(store().to("cuda")["node", None, "x"], 8)}),
            ["x"],
        ),
        1,
    ),
    "unpadded": lambda: gb.DataLoader(on_the_gpu(8, 1, padded=False, fetch=True), 2),
    "copied": lambda: gb.DataLoader(seeds(8).copy_to("cuda"), 2),
    "copied_without_a_loader": lambda: seeds(8).copy_to("cuda"),
}


@pytest.mark.parametrize("case", LOOPS)
def test_the_host_runs_three_steps_ahead_of_training(simulator, case):
    """More would fill the GPU with batches, and fewer means that loading waits for training."""
    training, lags = simulator.default, []
    for batch in LOOPS[case]():
        batch.seeds.sum()
        lags.append(training.clock[training] - simulator.host.clock.get(training, 0))
    assert lags[2:] == [3] * 6


def test_passes_of_one_batch_are_held_back_too(simulator):
    training, pipe = simulator.default, seeds(1).copy_to("cuda")
    for batch in itertools.chain(*[pipe] * 6):
        batch.seeds.sum()
    assert training.clock[training] - simulator.host.clock[training] == 3


@pytest.mark.parametrize("fetch, most_calls", [(False, 300), (True, 450)])
def test_a_replayed_batch(simulator, fetch, most_calls):
    batches = steady(on_the_gpu(7, fetch=fetch))
    simulator.clear_counts()
    calls = calls_in(batches.__next__)
    assert [simulator.counts[name] for name in ("uploads", "copies", "read_backs", "event_waits")] == [1, 1, 0, 2]
    assert 100 < calls <= most_calls


def test_a_captured_step_copies_in_the_batch_and_its_features(simulator):
    totals = torch.zeros(2, device="cuda")

    @gb.capture
    def step(batch):
        totals.add_(torch.stack([batch.node_features["x"].sum(), batch.sampled_subgraphs[0].sampled_csc.indices.sum()]))

    batches = list(gb.DataLoader(on_the_gpu(6, fetch=True), 1))
    for batch in batches[:-1]:
        step(batch)
    simulator.clear_counts()
    step(batches[-1])
    assert simulator.counts["copies"] == 2
    step(batches[0])  # whose tensors are separate
    parts = [(b.node_features["x"], b.sampled_subgraphs[0].sampled_csc.indices) for b in (*batches, batches[0])]
    assert totals.tolist() == [sum(own.sum().item() for own in column) for column in zip(*parts)]


def test_the_python_of_a_captured_step(simulator):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3))).to("cuda")
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = model(batch.node_features["x"]).sum()
        loss.backward()
        optimizer.step()
        return loss

    *_, batch = on_the_gpu(2, fetch=True)
    captured, replays = gb.capture(step, optimizers=[optimizer]), simulator.replays
    while simulator.replays == replays:
        captured(batch)
    assert 100 < calls_in(lambda: captured(batch)) <= 700


@pytest.fixture
def staged(monkeypatch):
    """The bytes of each tensor that is copied on the host, into pinned memory."""
    sizes, stage = [], streams.staged
    monkeypatch.setattr(streams, "staged", lambda source: sizes.append(source.nbytes) or stage(source))
    return sizes


def test_a_pinned_source_is_uploaded_as_it_is(cuda, staged):
    pinned = torch.arange(12).view(3, 4).pin_memory()
    assert_same_as_cpu(list(gb.pipe([pinned]).copy_to("cuda")), [pinned])
    assert staged == []
    others = [pinned.T, torch.rand(300, 200).T]
    assert_same_as_cpu(list(gb.pipe(others).copy_to("cuda")), others)
    assert len(staged) == 2


@pytest.mark.parametrize("order", ["fetch", "fetch pad", "pad fetch"])
def test_features_are_gathered_straight_into_pinned_memory(cuda, staged, monkeypatch, order):
    def pipe():
        pipe = seeds(3).sample_neighbor(GRAPH, [1] * 3)
        for stage in order.split():
            pipe = pipe.pad_to_fixed_size(SIZES) if stage == "pad" else pipe.fetch_feature(store(1 << 14), ["x"])
        return pipe

    assert_same_as_cpu(list(gb.DataLoader(pipe().copy_to("cuda"), 2)), list(pipe()))
    assert 0 < max(staged) < buffers.SMALLEST
    monkeypatch.setattr(rewrites, "REWRITES", ())
    assert_same_as_cpu(list(pipe().copy_to("cuda")), list(pipe()))
    assert max(staged) >= buffers.SMALLEST


@pytest.mark.parametrize("free, most", [(80 << 30, 10), (8 * 20_000, 5)])
def test_batches_on_the_gpu_count_against_its_memory(simulator, monkeypatch, free, most):
    monkeypatch.setattr(pool, "_BYTES_IN_FLIGHT", 1000)
    monkeypatch.setattr(pool, "free_host_memory", lambda: 0)
    monkeypatch.setattr(pool.Pace, "review", lambda pace: None)  # which would leave the threads idle
    monkeypatch.setattr(gb.DataLoader, "_cores", lambda loader: 8)
    simulator.free_bytes, read = free, []
    source = gb.pipe(read.append(i) or torch.zeros(1000) for i in range(16))
    assert max(len(read) - i for i, _ in enumerate(gb.DataLoader(source.copy_to("cuda")))) == most
