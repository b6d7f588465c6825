import gc
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.engine import pool
from tests.pipes.loading import Passing, draw, items, our_threads, run_python, seeds_of
from tests.support import assert_same, random_graph, random_typed_graph

WORKERS = [0, 1, 3, None]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not our_threads()


def node_pipe():
    return items(2000, 128).sample_neighbor(random_graph(2000, 30000), [4, 4], replace=True).transform(draw)


def link_pipe():
    graph, pairs = random_typed_graph(), torch.randint(80, (200, 2), generator=torch.Generator().manual_seed(0))
    source = gb.ItemSampler(gb.HeteroItemSet({"u:b:i": gb.ItemSet(pairs, "seeds")}), 16, shuffle=True, seed=1)
    return source.sample_uniform_negative(graph, 2).sample_layer_neighbor(graph, [3, 3], batch_dependency=4)


@pytest.mark.parametrize("build", [node_pipe, link_pipe])
def test_threads_change_no_bit(build):
    pipe = build()
    expected = [list(pipe) for _ in range(2)]
    for workers in (1, 2, 8, None):
        loader = gb.DataLoader(build(), workers)
        assert_same([list(loader) for _ in range(2)], expected)


def test_batches_with_one_seed_get_different_neighbours():
    star = gb.from_edges((torch.arange(1, 1001), torch.zeros(1000, dtype=torch.int64)))
    pipe = gb.ItemSampler(gb.ItemSet(torch.zeros(4, dtype=torch.int64), "seeds"), 1, seed=0).sample_neighbor(star, [5])
    loaders = [pipe, gb.DataLoader(pipe, 2), torch.utils.data.DataLoader(pipe, None, num_workers=2)]
    assert len({tuple(batch.input_nodes.tolist()) for loader in loaders for batch in loader}) == 12


def test_the_loader_leaves_the_pipe_as_it_was():
    source = items()
    pipe = source.transform(draw)
    list(gb.DataLoader(pipe, 2))
    assert pipe.datapipe is source and len(list(pipe)) == 5


def test_graphbolts_arguments_are_accepted():
    tuned = {"overlap_feature_fetch": False, "overlap_graph_fetch": True, "num_gpu_cached_edges": 9}
    assert seeds_of(gb.DataLoader(items(), 2, False, 6144, **tuned)) == seeds_of(items())
    for bad, error in ((-1, ValueError), (1.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="num_workers"):
            gb.DataLoader(items(), bad)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("place", ["stage", "thread-safe stage", "source", "before foreign", "minibatcher"])
def test_an_error_arrives_as_itself_after_the_batches_before_it(place, workers):
    error, later = KeyError("second", 2), []

    def fail(batch):
        if batch.seeds[0] == 2:
            raise error
        return batch

    source = items(8, shuffle=False)
    pipe = {
        "stage": lambda: source.transform(fail),
        "thread-safe stage": lambda: source.transform(fail, thread_safe=True),
        "source": lambda: gb.pipe(map(fail, list(source))),
        "before foreign": lambda: Passing(source.transform(fail)),
        "minibatcher": lambda: items(8, shuffle=False, minibatcher=lambda ids, names: fail(gb.MiniBatch(seeds=ids))),
    }[place]()
    iterator = iter(gb.DataLoader(pipe.map(lambda batch: later.append(batch) or batch), workers))
    assert next(iterator).seeds.tolist() == [0, 1]
    with pytest.raises(KeyError) as caught:
        next(iterator)
    assert caught.value is error and error.args == ("second", 2) and seeds_of(later) == [[0, 1]]
    assert not our_threads() and next(iterator, None) is None


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_in_a_stage_does_not_end_the_epoch_quietly(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(gb.DataLoader(items().map(lambda batch: next(iter([]))), workers))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("middle", [gb.EndMarker, Passing, gb.Pipe.prefetch, gb.Bufferer])
def test_leaving_early_ends_the_threads_and_the_epoch(middle, workers):
    expected = items(16, 4)
    epochs = [seeds_of(expected) for _ in range(3)]
    loader = gb.DataLoader(middle(items(16, 4).transform(draw)).transform(draw), workers)
    gc.disable()
    try:
        for _ in loader:
            break
        assert not our_threads()
        with pytest.raises(ZeroDivisionError):
            for _ in loader:
                raise ZeroDivisionError
        assert not our_threads()
    finally:
        gc.enable()
    assert seeds_of(loader) == epochs[2] != epochs[0]


def test_an_iterator_in_a_cycle_can_be_collected_on_its_own_thread():
    dropped, collected = threading.Event(), threading.Event()

    def collect(number):
        if number == 1:
            dropped.wait(60)
            gc.collect()
            collected.set()
        return number

    gc.disable()
    try:
        cycle = [iter(gb.DataLoader(gb.pipe(range(9)).map(collect), 2))]
        cycle.append(cycle)
        next(cycle[0])
        threads = our_threads()
        del cycle
        dropped.set()
        assert collected.wait(60)
    finally:
        gc.enable()
    for thread in threads:
        thread.join(60)


def test_users_callables_run_one_at_a_time_and_in_order():
    seen, inside, rng = {"first": [], "second": []}, threading.Lock(), np.random.default_rng(0)
    delays = rng.random(30) / 500

    def note(name, batch):
        assert inside.acquire(blocking=False)
        time.sleep(0.0002)
        seen[name].append(int(batch.seeds))
        inside.release()
        return batch

    pipe = items(30, 1, shuffle=False, minibatcher=lambda ids, names: note("first", gb.MiniBatch(seeds=ids)))
    pipe = pipe.transform(lambda batch: time.sleep(delays[int(batch.seeds)]) or batch, thread_safe=True)
    assert len(list(gb.DataLoader(pipe.transform(lambda batch: note("second", batch)), 4))) == 30
    assert seen["first"] == seen["second"] == list(range(30))


def test_thread_safe_callables_run_side_by_side():
    both = threading.Barrier(2)
    pipe = items(4).transform(lambda batch: (both.wait(60), batch)[1], thread_safe=True)
    assert seeds_of(gb.DataLoader(pipe, 2)) == seeds_of(items(4))


def test_no_workers_means_no_thread():
    assert set(gb.DataLoader(items().map(lambda _: threading.current_thread()), 0)) == {threading.current_thread()}


@pytest.mark.parametrize(
    ("budget", "free", "workers", "most"),
    [(1 << 30, 0, None, 10), (1000, 0, None, 3), (1000, 8 * 20_000, None, 5), (1000, 0, 8, 9)],
)
def test_work_in_flight_is_bounded_by_count_and_bytes(monkeypatch, budget, free, workers, most):
    monkeypatch.setattr(pool, "_BYTES_IN_FLIGHT", budget)
    monkeypatch.setattr(pool, "free_host_memory", lambda: free)
    monkeypatch.setattr(pool.Pace, "review", lambda pace: None)  # which would leave the threads idle
    monkeypatch.setattr(gb.DataLoader, "_cores", lambda loader: 8)
    read = []
    source = gb.pipe(read.append(i) for i in range(40))
    ahead = [len(read) - i for i, _ in enumerate(gb.DataLoader(source.map(lambda _: torch.zeros(1000)), workers))]
    assert max(ahead) == most


def test_stages_see_the_consumers_grad_mode():
    loader = gb.DataLoader(items().map(lambda _: torch.is_grad_enabled()), 2)
    with torch.no_grad():
        assert not any(loader)
    assert all(loader)


def test_two_loaders_at_once_and_two_passes_over_one():
    expected = node_pipe()
    epochs = [list(expected) for _ in range(2)]
    first, second = gb.DataLoader(node_pipe(), 2), gb.DataLoader(node_pipe(), 3)
    assert_same(list(zip(first, second, first)), list(zip(epochs[0], epochs[0], epochs[1])))


def test_features_match_their_nodes_however_long_they_are_kept():
    """Feature row i holds i. Batches are large enough for their memory to be recycled."""
    graph = random_graph(3000, 30000)
    store = gb.BasicFeatureStore({("node", None, "id"): torch.arange(3000.0)[:, None].repeat(1, 128)})

    class Slow:
        def to(self, device):
            time.sleep(0.001)
            return self

    def delay(batch):
        batch.slow = Slow()
        return batch

    pipe = items(3000, 100).sample_neighbor(graph, [5]).fetch_feature(store, ["id"]).transform(delay).copy_to("cpu")
    ways = [lambda x: x, lambda x: x[:, 3:5], lambda x: x.numpy()[:, ::2], lambda x: x.detach().numpy().T.T]
    kept = []
    for i, batch in enumerate(gb.DataLoader(pipe, 3)):
        assert batch.node_features["id"].nbytes > 1 << 17
        if i % 3:
            kept.append((batch.input_nodes.clone(), ways[i % 4](batch.node_features["id"])))
    list(gb.DataLoader(pipe, 3))
    assert all((torch.as_tensor(rows) == nodes[:, None]).all() for nodes, rows in kept)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_thousand_epochs_leak_nothing():
    loader = gb.DataLoader(items(100, 50).sample_neighbor(random_graph(100, 800), [3]), 2)

    def usage(epochs):
        for _ in range(epochs):
            list(loader)
        gc.collect()
        return len(gc.get_objects()), threading.active_count(), len(os.listdir("/proc/self/fd"))

    before, after = usage(20), usage(1000)
    assert after[0] < before[0] + 200 and after[1] <= before[1] and after[2] <= before[2]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("wrap", [lambda pipe: gb.DataLoader(pipe, 2), gb.Pipe.prefetch])
def test_ctrl_c_reaches_a_waiting_loop_which_can_resume(wrap):
    waiting, pressed = threading.Event(), []

    def press(batch):
        if batch.seeds[0] == 2 and not pressed:
            pressed.append(waiting.wait(60))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        return batch

    loader = wrap(items(8, shuffle=False).transform(press))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            for _ in loader:
                threading.Timer(0.02, waiting.set).start()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not our_threads()
    loader.load_state_dict(loader.state_dict())
    assert seeds_of(loader) == [[2, 3], [4, 5], [6, 7]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("wrap", [lambda pipe: gb.DataLoader(pipe, 2), gb.Pipe.prefetch])
def test_a_forked_child_starts_afresh_and_the_parent_goes_on(wrap):
    expected = node_pipe()
    epochs = [list(expected) for _ in range(2)]
    loader = wrap(node_pipe())
    iterator = iter(loader)
    next(iterator)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork beside threads
        child = os.fork()
    if not child:
        status = 1
        try:
            with pytest.raises(RuntimeError, match="parent process"):
                next(iterator)
            assert_same(list(loader), epochs[1])
            status = 0
        finally:
            os._exit(status)
    assert_same(list(iterator), epochs[0][1:])
    assert os.waitpid(child, 0)[1] == 0


def test_importing_changes_nothing_and_a_live_iterator_does_not_hold_up_the_exit():
    result = run_python(
        """
        import itertools, os, threading, warnings
        import numba, numpy, torch
        from numba.core import event

        def world():
            functions = dict(torch.utils.data.IterDataPipe.functions)
            generators = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
            threads = torch.get_num_threads(), threading.active_count()
            return dict(os.environ), threads, functions, warnings.formatwarning, generators

        before = world()
        with event.install_recorder("numba:compile") as compilations:
            import gbpipes as gb
        assert world() == before and not compilations.buffer

        endless = lambda: gb.pipe(itertools.count()).map(str)
        pipes = gb.DataLoader(endless(), 2), endless().prefetch(), gb.DataLoader(endless().prefetch(), 2)
        live = list(map(iter, pipes))
        print(*map(next, live))
        """
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 0 0\n", "")


def test_a_dataset_in_place_of_a_pipe_is_refused():
    """Or ``DataLoader(graphs, 32)`` would yield single graphs, on 32 threads."""
    for dataset in gb.GraphSet.from_arrays([2, 3]), torch.utils.data.TensorDataset(torch.arange(2)):
        with pytest.raises(TypeError, match="makes no batches"):
            gb.DataLoader(dataset, 32)
        assert len(list(gb.DataLoader(gb.pipe(dataset)))) == 2
