"""Counts of launches, read-backs and instructions, which stand in for times where there is no GPU."""

import concurrent.futures
import threading

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.kernels import cpu, gpu_kernels
from gbpipes.kernels.rules import DrawOptions, Filters
from tests.gpu.support import INTERPRETING, assert_same_as_cpu, moved

NODES, EDGES, KEY = 400, 2000, 0x7EDC_BA98_7654_3210
FANOUTS = [2, 2, 2]

pytestmark = pytest.mark.filterwarnings("error:This pipe cannot be replayed")


def build(stages, device, links=False, batches=2):
    """The graph has edge IDs to look up, and narrower IDs than the seeds, both of which cost launches."""
    edges = torch.from_numpy(np.random.default_rng(0).integers(NODES, size=(2, EDGES)))
    graph = gb.from_edges(edges, NODES).to(device)
    store = gb.BasicFeatureStore({("node", None, "x"): torch.arange(NODES * 2.0).view(-1, 2)}).to(device)
    ids = torch.arange(4 * batches)
    items = gb.ItemSet(edges.T[ids], "seeds") if links else gb.ItemSet((ids, ids % 3), ("seeds", "labels"))
    return stages(gb.ItemSampler(items, 4, seed=0).copy_to(device), graph, store)


def last_batch(simulator, stages, **options):
    """The simulator's counts and kernels for a pipe's last batch, which must be the CPU's."""
    *_, expected = build(stages, "cpu", **options)
    for batch in build(stages, "cuda", **options):
        last, counts, kernels = batch, simulator.counts.copy(), simulator.kernels.copy()
        simulator.clear_counts()
    assert_same_as_cpu(last, expected)
    return counts, kernels


@pytest.mark.parametrize("fetches", [0, 1])
def test_kernels_of_a_padded_neighbour_batch(simulator, fetches):
    def stages(pipe, graph, store):
        padded = pipe.sample_neighbor(graph, FANOUTS).pad_to_fixed_size(gb.FixedSizes([109, 37, 13, 5], [70, 24, 8]))
        return padded.fetch_feature(store, ["x"]) if fetches else padded

    counts, kernels = last_batch(simulator, stages, batches=3)
    assert simulator.replays == 2
    assert counts["kernels"] <= 45 + fetches, kernels
    assert kernels["_pad_layer"] == len(FANOUTS)


def with_negatives(pipe, graph, **options):
    return pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, FANOUTS, **options)


@pytest.mark.parametrize(
    "stages, links, budget",
    [
        pytest.param(lambda p, g, s: p.sample_neighbor(g, FANOUTS), False, 3, id="neighbours"),
        pytest.param(lambda p, g, s: p.sample_layer_neighbor(g, FANOUTS), False, 3, id="labor"),
        pytest.param(lambda p, g, s: p.sample_neighbor(g, FANOUTS).fetch_feature(s, ["x"]), False, 4, id="fetch"),
        pytest.param(lambda p, g, s: with_negatives(p, g), True, 4, id="links"),
        pytest.param(lambda p, g, s: with_negatives(p, g).exclude_seed_edges(), True, 7, id="links, then exclusion"),
        pytest.param(lambda p, g, s: with_negatives(p, g, exclude_seed_edges=True), True, 11, id="banned links"),
    ],
)
def test_read_backs_of_an_unpadded_batch(simulator, stages, links, budget):
    counts, _ = last_batch(simulator, stages, links=links)
    assert 0 < counts["read_backs"] <= budget


@pytest.mark.parametrize(
    "place, padded, options, programs",
    [
        ("pinned", False, {}, 80),
        ("pinned", False, {"max_uva_threads": 300}, 2),
        ("pinned", True, {"max_uva_threads": 300}, 2),
        ("pinned", False, {"max_uva_threads": None}, 90),
        ("cuda", False, {"max_uva_threads": 300}, 90),
    ],
)
def test_a_gather_from_pinned_memory_leaves_the_gpu_to_training(simulator, place, padded, options, programs):
    table, grids, launch = torch.arange(179 * 512).view(-1, 512), [], simulator.launch

    def noting(function, grid, *args, **constants):
        if function.fn.__name__ == "_take":
            grids.append((grid, constants["num_warps"]))
        launch(function, grid, *args, **constants)

    simulator.launch = noting
    graph = gb.fused_csc_sampling_graph(torch.zeros(180, dtype=torch.int64), torch.arange(0)).to("cuda")
    store = gb.BasicFeatureStore({("node", None, "x"): table}).to(place)
    pipe = gb.ItemSampler(gb.ItemSet(179, "seeds"), 179).copy_to("cuda").sample_neighbor(graph, [0])
    pipe = pipe.pad_to_fixed_size(gb.FixedSizes([180, 180], [1])) if padded else pipe
    (batch,) = gb.DataLoader(pipe.fetch_feature(store, ["x"]), 1, **options)
    assert_same_as_cpu(batch.node_features["x"][:179], table)
    assert set(grids) == {(programs, 4)}


@pytest.fixture
def emulated(simulator):
    """Runs `pick_edges` as compiled PTX, compares it with the CPU's, and returns each launch's name and counts."""
    launch, launches = simulator.launch, []
    if INTERPRETING:
        pytest.skip("counts instructions in the PTX emulator")

    def noting(function, *args, **constants):
        launches.append((function.fn.__name__, launch(function, *args, **constants)))

    def pick(degrees, draw, weighted=False):
        ends, rng = torch.tensor([0, *degrees]).cumsum(0), np.random.default_rng(0)
        indices = torch.from_numpy(rng.integers(10**6, size=int(ends[-1]), dtype=np.int32))
        filters = Filters(torch.from_numpy(rng.random(len(indices), np.float32))) if weighted else None
        args = torch.stack([ends[:-1], ends[1:]]), indices, draw, filters, 0, 10**6, torch.int32
        assert_same_as_cpu(gpu_kernels().pick_edges(*moved(args, "cuda")), cpu.pick_edges(*args))
        assert not [name for _, counts in launches for name in counts if name.startswith(("RACE", "HAZARD"))]
        return launches

    simulator.launch = noting
    return pick


@pytest.mark.parametrize("replace", [False, True])
def test_instructions_for_a_column_of_fanout_10(emulated, replace):
    counts = dict(emulated([50] * 256, DrawOptions(10, replace, KEY, 0)))["pick_drawn"]
    assert 0 < counts["instructions"] / 256 <= 150


@pytest.mark.parametrize(
    "draw, weighted, budget",
    [
        pytest.param(DrawOptions(10, False, KEY, 0, labor=True), False, 8_000, id="labor"),
        pytest.param(DrawOptions(-1, False, KEY, 0), False, 8_000, id="all edges"),
        pytest.param(DrawOptions(10, False, KEY, 0), True, 40_000, id="weights"),
        pytest.param(DrawOptions(10, True, KEY, 0), True, 40_000, id="weights with replacement"),
    ],
)
def test_instructions_in_the_warps_of_a_hub(emulated, draw, weighted, budget):
    launches = emulated([30, 10_000, 5], draw, weighted)
    assert 0 < sum(counts["most_instructions_in_a_warp"] for _, counts in launches) <= budget


@pytest.mark.triton
@pytest.mark.skipif(INTERPRETING, reason="the interpreter compiles nothing")
def test_threads_compile_a_kernel_once(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton", minversion="3.6")
    from gbpipes.kernels.cuda import gather, jit
    from tests.gpu.compile_kernels import DRIVER

    compiled, barrier, function = [], threading.Barrier(8), jit.kernel(gather._find_outside.fn)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", DRIVER)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(1))
    run = function.run
    function.run = lambda *args, **options: run(*args, **options | {"warmup": True})  # stop before the launch

    def launch(_):
        barrier.wait()
        jit.run(function, 1, 4, torch.arange(4), 4, torch.arange(1), BLOCK=jit.BLOCK)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(launch, range(8)))
    assert len(compiled) == 1
