"""What each rank of a job checks of a sharded graph. Starting ranks is costly, so one job checks many things."""

import copy
import ctypes
import functools
import gc
import itertools
import mmap
import os
import pickle
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gbpipes as gb
from gbpipes.graph.sharded import arrays_of
from tests.collective.job import gathered, join_job
from tests.features.ranks import Sage, store_of
from tests.stress import arguments
from tests.stress.pipelines import run_case
from tests.support import assert_same, random_graph, random_typed_graph


def nodes(count=200, batch_size=8, **options):
    items = gb.ItemSet((torch.arange(count), torch.arange(count) % 3), ("seeds", "labels"))
    return gb.DistributedItemSampler(items, batch_size, shuffle=True, seed=0, **{"even_steps": True} | options)


def assert_same_batches(whole, sharded, build, workers=2):
    assert_same(list(gb.DataLoader(build(sharded), workers)), expected := list(build(whole)))
    assert expected


def check_shares(rank, world_size, folder):
    """Nine tenths of the edges lead to a tenth of the nodes."""
    rng = np.random.default_rng(0)
    edges = rng.integers(500, size=6000), np.concatenate([rng.integers(50, size=5400), rng.integers(500, size=600)])
    whole = gb.from_edges(edges, 500, edge_attributes={"w": rng.random(6000, np.float32)})
    if rank == 0:
        whole.save(folder / "graph")
    dist.barrier()
    for given in (whole, folder / "graph", str(folder / "graph")):
        graph = gb.ShardedGraph.split(given)
        assert (graph.num_nodes, graph.num_edges, graph.total_num_nodes, graph.total_num_edges) == (500, 6000) * 2
        assert [node for own in gathered(graph.local_nodes) for node in own] == list(range(500))
        share = arrays_of(graph)
        assert abs(len(share.indices) - 6000 / world_size) <= int(whole.csc_indptr.diff().max())
        for values in (share.indptr, share.indices, *share.parts.edge_attributes.values()):
            assert values.untyped_storage().nbytes() == values.nbytes
    assert sys.platform != "linux" or str(folder / "graph") not in Path("/proc/self/maps").read_text()
    for fanouts, options in [([3, 40], {}), ([40, 3], {"replace": True}), ([5, 5], {"prob_name": "w"})]:
        assert_same_batches(whole, graph, lambda own: nodes(500, 100).sample_neighbor(own, fanouts, **options))  # noqa: B023
    assert_same_batches(whole, graph, lambda own: nodes(500, 300).sample_in_subgraph(own))
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="only in the process that made it"):
            duplicate(graph)

    bare = gb.fused_csc_sampling_graph(whole.csc_indptr.long(), whole.indices.long())  # positions are its edge IDs
    mixed = gb.fused_csc_sampling_graph(whole.csc_indptr.long(), whole.indices)  # as with over 2**31 edges
    empty = gb.from_edges(([], []), 500)
    for own in (bare, mixed, empty):
        assert_same_batches(own, gb.ShardedGraph.split(own), lambda own: nodes(40).sample_neighbor(own, [2, 2]))
    typed = random_typed_graph()
    assert (gb.ShardedGraph.split(typed).num_nodes, gb.ShardedGraph.split(typed).num_edges) == (
        typed.num_nodes,
        typed.num_edges,
    )


def check_reading(rank, folder):
    """Touching a page that holds only other ranks' edges would kill this process."""
    whole = random_graph(2000, 60_000, edge_attributes={"w": np.ones(60_000, np.float32)})
    own = gb.ShardedGraph.split(whole).local_nodes
    first, end = whole.csc_indptr[[own.start, own.stop]].tolist()
    whole.save(folder / str(rank))
    mapped, page, hidden = gb.load_graph(folder / str(rank)), mmap.PAGESIZE, 0
    for array in (mapped.indices, *mapped.edge_attributes.values()):
        for others in (array[:first], array[end:]):
            start, stop = -(-others.data_ptr() // page) * page, (others.data_ptr() + others.nbytes) // page * page
            if start < stop:
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), 0) == 0
                hidden += stop - start
    assert hidden
    with mock.patch("gbpipes.graph.sharded.load_graph", return_value=mapped):
        graph = gb.ShardedGraph.split(folder / str(rank))
    assert_same_batches(whole, graph, lambda own: nodes(2000, 500).sample_neighbor(own, [2, 2], prob_name="w"))


def check_partly_sorted_times():
    """The first rank can search its columns by time, which the whole graph and the last rank cannot."""
    times = np.arange(6000) % 60
    times[-60:] = times[-60:][::-1]
    whole = gb.from_edges((np.arange(6000) * 7 % 100, np.arange(6000) // 60), 100, edge_attributes={"t": times})
    sharded, items = gb.ShardedGraph.split(whole), gb.ItemSet((torch.arange(100),) * 2, ("seeds", "timestamp"))

    def build(graph, form, options):
        source = gb.DistributedItemSampler(items, 20, shuffle=True, seed=0, even_steps=True)
        return getattr(source, form)(graph, [2, 35], edge_timestamp_attr_name="t", **options)

    for form, options in [
        ("temporal_sample_neighbor", {}),
        ("temporal_sample_neighbor", {"replace": True, "window": 40}),
        ("temporal_sample_neighbor", {"strategy": "last"}),
        ("temporal_sample_layer_neighbor", {}),
    ]:
        assert_same_batches(whole, sharded, functools.partial(build, form=form, options=options))


def check_carried():
    rng = np.random.default_rng(0)
    times = {name: rng.integers(50, size=600) for name in ("u:f:u", "u:b:i")}
    vectors = {name: rng.random((600, 2), np.float32) for name in ("u:b:i", "i:r:u")}
    attributes = {"edge_attributes": {"t": times, "v": vectors}, "node_attributes": {"born": {"i": np.arange(80) % 40}}}
    whole = random_typed_graph(**attributes)
    items = gb.HeteroItemSet({"u": gb.ItemSet((torch.arange(30), torch.arange(30) + 15), ("seeds", "timestamp"))})

    def build(graph, **options):
        source = gb.DistributedItemSampler(items, 4, seed=0, even_steps=True)
        names = {"edge_attributes": ["v"], "node_attributes": ["born"], "ages": True}
        return source.temporal_sample_neighbor(graph, [2, 3], False, None, "born", "t", **names, **options)

    sharded = gb.ShardedGraph.split(whole)
    for options in ({}, {"disjoint": True, "induced": True}):
        assert_same_batches(whole, sharded, functools.partial(build, **options))


def check_loops(rank, world_size):
    """Sizes, resuming, loops that are left, and loops within loops, with a sharded feature that is read ahead."""
    whole, table = random_graph(), torch.arange(1000.0).view(200, 5)
    hot = gb.hot_nodes(nodes().sample_neighbor(whole, [3, 3]), 0.2)
    sharded = gb.ShardedGraph.split(whole)
    assert_same(gathered(gb.hot_nodes(nodes().sample_neighbor(sharded, [3, 3]), 0.2)), [hot] * world_size)
    feature = gb.ShardedFeature.split(table, replicate=hot)

    def loader(graph, sizes="auto", workers=1 + 2 * rank):
        pipe = (
            nodes(190)
            .sample_neighbor(graph, [3, 3])
            .fetch_feature(store_of(feature if graph is sharded else table), ["x"])
        )
        return gb.DataLoader(pipe.pad_to_fixed_size(sizes), workers)

    def program(graph):
        train, seen = loader(graph), []
        valid = gb.DataLoader(nodes(40).sample_layer_neighbor(graph, [2]).prefetch(2).map(lambda batch: batch))
        for step, batch in enumerate(train):
            seen += [batch, *(valid if step == 1 else ())]
            time.sleep(0.002 * rank)
            assert_same(feature.read(torch.tensor([step])), table[[step]])
            if step == 3:
                break
        resumed = loader(graph, workers=0)
        resumed.load_state_dict(state := train.state_dict())
        return [*seen, state, *resumed, *itertools.islice(train, 2), *zip(train, valid), *loader(graph, "worst_case")]

    assert_same(program(sharded), program(whole))

    arrived = threading.Semaphore(0)
    pipe = nodes().sample_neighbor(sharded, [3]).fetch_feature(store_of(feature), ["x"])
    for _ in gb.DataLoader(pipe.map(lambda batch: arrived.release() or batch), 1):
        assert all(arrived.acquire(timeout=200) for _ in range(3))  # two more batches come while the loop works
        break


def check_updates(world_size):
    """A read in the loader misses the loop's last two updates, on every rank. A read after the loader misses none."""
    graph = gb.ShardedGraph.split(random_graph())

    def updates_seen(build):
        feature, seen = gb.ShardedFeature.split(torch.zeros(200, dtype=torch.int64), replicate=range(0, 200, 2)), []
        for step, batch in enumerate(build(nodes(8 * 5 * world_size).sample_neighbor(graph, [3]), store_of(feature))):
            seen += batch.node_features["x"].unique().tolist()
            feature.update(torch.full((200,), step + 1))
        return seen

    assert updates_seen(lambda pipe, store: gb.DataLoader(pipe.fetch_feature(store, ["x"]), 2)) == [0, 0, 0, 1, 2]
    assert updates_seen(lambda pipe, store: gb.DataLoader(pipe, 2).fetch_feature(store, ["x"])) == [0, 1, 2, 3, 4]


def check_training(world_size):
    """The model's collective calls, which run beside the loader's, change nothing."""
    whole, table = random_graph(), torch.randn(200, 5, generator=torch.Generator().manual_seed(0))

    def weights(graph, feature):
        torch.manual_seed(0)
        model = DistributedDataParallel(Sage([5, 4, 3]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        pipe = nodes(8 * world_size * 5 + 3).sample_neighbor(graph, [3, 3]).fetch_feature(store_of(feature), ["x"])
        for batch in gb.DataLoader(pipe.pad_to_fixed_size()):
            optimizer.zero_grad()
            gb.masked_cross_entropy(model(batch), batch.labels, across_ranks=True).backward()
            optimizer.step()
        return list(model.parameters())

    assert_same(weights(gb.ShardedGraph.split(whole), gb.ShardedFeature.split(table)), weights(whole, table))


def check_inference(rank, world_size, folder):
    torch.manual_seed(0)
    whole = random_graph(60, 300, edge_attributes={"t": np.arange(300) % 7})
    sharded, x = gb.ShardedGraph.split(whole), torch.randn(60, 4)
    layers = [gb.nn.SAGEConv(4, 3, "mean"), gb.nn.GraphConv(3, 2, allow_zero_in_degree=True)]
    infer = functools.partial(gb.layerwise_inference, layers=layers, progress=False)
    for options in [
        {},
        {"batch_size": 7, "fanouts": [2, 3], "spill_to": folder},
        {"max_edges": 6, "fanouts": [2, 3], "timestamp": 5, "edge_timestamp_attr_name": "t"},
    ]:
        assert_same(infer(sharded, x, **options), infer(whole, x, **options))
    result = infer(sharded, gb.ShardedFeature.split(x), max_edges=20)
    assert 0 < len(result.local_rows) < 60
    assert_same(result.read(), infer(whole, x, max_edges=20))

    def items_only(layer, x):
        return {"i": gb.aggregate(layer.sampled_csc["u:b:i"], x["u"])}

    typed, rows = random_typed_graph(12, 8, 30), {"u": torch.randn(12, 2)}
    for options in ({}, {"batch_size": 3, "fanouts": [2]}):
        infer_items = functools.partial(infer, x=rows, layers=[items_only], **options)
        assert_same(infer_items(gb.ShardedGraph.split(typed)), infer_items(typed))

    with pytest.raises(RuntimeError if rank else ZeroDivisionError, match="Rank 0" if rank else "zero"):
        infer(sharded, x, layers=[lambda layer, x: layers[0](layer, x) * (1 // rank)], batch_size=5)
    assert_same(infer(sharded, x), infer(whole, x))


def check_subgroups(rank, world_size):
    """The first rank has the graph to itself, and the others share a second copy."""
    groups = dist.new_group([0]), dist.new_group(list(range(1, world_size)))
    own, whole, table = groups[rank > 0], random_graph(), torch.arange(200)
    for _ in range(1 + (rank > 0)):
        graph, feature = gb.ShardedGraph.split(whole, group=own), gb.ShardedFeature.split(table, group=own)
    assert sum(map(len, gathered(graph.local_nodes))) == sum(map(len, gathered(feature.local_rows))) == 400
    assert_same_batches(
        whole,
        graph,
        lambda given: (
            nodes(50)
            .sample_neighbor(given, [2, 2])
            .fetch_feature(store_of(feature if given is graph else table), ["x"])
        ),
    )
    with pytest.raises(TypeError, match="process group that this rank is in"):
        gb.ShardedGraph.split(whole, group=groups[rank == 0])


def check_refusals(rank, world_size, folder):
    graph = gb.ShardedGraph.split(random_graph(edge_attributes={"t": np.arange(1500)}))
    links = gb.ItemSampler(gb.ItemSet(torch.tensor([[0, 1]]), "seeds"), 1)

    class Own(gb.NeighborSampler):
        def sample_subgraphs(self, seeds):
            raise AssertionError

    for name, build in {
        "sample_ppr_neighbor": lambda: links.sample_ppr_neighbor(graph, [2], direction="in"),
        "historical": lambda: links.sample_uniform_negative(graph, 1, historical=0.5, edge_timestamp_attr_name="t"),
        "An override of sample_subgraphs": lambda: Own(links, graph, [2]),
        "Sampling after copy_to a GPU": lambda: links.copy_to("cuda").sample_neighbor(graph, [2]),
        "sampler": lambda: links.sample_neighbor(graph, [2], sampler=print),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} needs the whole graph"):
            build()
    with pytest.raises(TypeError, match="needs a whole graph, but got a ShardedGraph"):
        gb.split_edges(graph)

    for other in (
        random_graph(seed=rank),
        random_graph(200 + rank),
        random_graph(edge_attributes={str(rank): np.ones(1500)}),
    ):
        with pytest.raises(ValueError, match="same whole graph on every rank"):
            gb.ShardedGraph.split(other)
    for bad, error in [(folder / "absent", FileNotFoundError), (graph, TypeError)]:
        with pytest.raises(RuntimeError if rank else error, match="Rank 0" if rank else "absent|folder_or_graph"):
            gb.ShardedGraph.split(random_graph() if rank else bad)


def check_mistakes(rank, world_size):
    """One rank's mistake is an error on all at the same batch, and the graph and feature then work as before."""
    whole, table = random_graph(edge_attributes={"w": np.ones(1500, np.float32)}), torch.arange(200)
    whole.edge_attribute("w")[-1] = -1
    graph, store = gb.ShardedGraph.split(whole), store_of(gb.ShardedFeature.split(table))
    last = rank == world_size - 1

    def delivered(pipe, workers, own_error, own_message):
        batches = []
        with pytest.raises(
            own_error if last else RuntimeError, match=own_message if last else f"Rank {world_size - 1} "
        ):
            for batch in gb.DataLoader(pipe.fetch_feature(store, ["x"]), workers):
                batches.append(batch)
        return len(batches)

    def source(seeds):
        return gb.ItemSampler(gb.ItemSet(torch.tensor(seeds), "seeds"), 1, seed=0)

    def failing(batch):
        return batch if batch.seeds[0] != 1 or not last else 1 / 0

    def beyond(batch):
        batch.input_nodes = batch.input_nodes + 1000 * (last and int(batch.seeds) == 1)
        return batch

    six = [0, 1, 2, 3, 4, 5]
    for workers in (0, 1, 3):
        assert (
            delivered(
                source([0, 1, 200 * last, 3, 4, 5, 6]).sample_neighbor(graph, [2, 2]), workers, IndexError, "Node 200"
            )
            == 2
        )
        assert delivered(source(six).map(failing).sample_neighbor(graph, [2]), workers, ZeroDivisionError, "zero") == 1
        assert delivered(source(six).sample_neighbor(graph, [2]).map(failing), workers, ZeroDivisionError, "zero") == 1
        assert delivered(source(six).sample_neighbor(graph, [2]).map(beyond), workers, IndexError, "row 1001") == 1
        weighted = source([0, 0 if rank else 199, 2]).sample_neighbor(graph, [2], prob_name="w")  # the last rank's edge
        assert delivered(weighted, workers, ValueError, "weight -1.*counts columns from") == 1
    assert_same_batches(whole, graph, lambda own: nodes(40).sample_neighbor(own, [2, 2]))

    with pytest.raises(RuntimeError, match="different options"):
        list(nodes().sample_neighbor(graph, [2 + last]))
    with pytest.raises(RuntimeError, match="batches but rank .*even_steps=True"):
        list(nodes(8 * world_size + 1, even_steps=False).sample_neighbor(graph, [2]))
    assert_same_batches(whole, graph, lambda own: nodes(40).sample_neighbor(own, [2, 2]))


def check_release():
    def held():
        gc.collect()
        dist.barrier()
        time.sleep(0.05)  # a thread is listed for a moment after it has been joined
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task") if sys.platform == "linux"]

    whole = random_graph()
    before, closed = held(), gb.ShardedGraph.split(whole)
    for graph in (gb.ShardedGraph.split(whole), closed):
        next(iter(gb.DataLoader(nodes().sample_neighbor(graph, [2]), 2)))
    closed.close()
    closed.close()
    assert all(now <= then for now, then in zip(held(), before))
    with pytest.raises(RuntimeError, match="closed"):
        list(nodes().sample_neighbor(closed, [2]))


def check_lost_ranks(rank, world_size):
    """The last rank leaves its loop for another, then leaves it for good, then hangs in a stage, and then dies."""
    last, wake = rank == world_size - 1, threading.Event()

    def loader(timeout=300, before=lambda batch: batch):
        store = store_of(gb.ShardedFeature.split(torch.zeros(200)))
        pipe = nodes().map(before).sample_neighbor(gb.ShardedGraph.split(random_graph(), timeout=timeout), [2, 2])
        return gb.DataLoader(pipe.fetch_feature(store, ["x"]), 2)

    restarted = loader()
    if last:
        next(iter(restarted))
    with pytest.raises(RuntimeError, match="out of step.* batch 0 of epoch 1"):
        list(restarted)

    abandoned = loader(2)
    if last:
        next(iter(abandoned))
    else:
        with pytest.raises(RuntimeError, match="within 2 s"):
            list(abandoned)
        with pytest.raises(RuntimeError, match="lost touch"):
            list(abandoned)
    dist.barrier()

    stuck = loader(2, lambda batch: (not last or wake.wait()) and batch)
    if last:
        threading.Thread(target=lambda: (dist.barrier(), wake.set())).start()
    with pytest.raises(RuntimeError, match="could not exchange"):
        list(stuck)
    if not last:
        dist.barrier()

    with pytest.raises(RuntimeError, match="has died"):
        for _ in loader():
            if last:
                os._exit(0)


def check_pipelines(rank, world_size, folder, numbers):
    join_job(rank, world_size, folder)
    batches = 0
    for number in numbers:
        try:
            batches += run_case(number)[1]
        except BaseException as error:
            command = (
                f"torchrun --nproc-per-node {world_size} -m tests.stress.pipelines 1 --few-dtypes --first {number}"
            )
            raise AssertionError(f"Repeat with: {command}") from error
    assert batches > len(numbers) / 3
    dist.barrier()


def check_everything(rank, world_size, folder):
    join_job(rank, world_size, folder)
    warnings.simplefilter("ignore", gb.GBWarning)
    check_shares(rank, world_size, folder)
    check_reading(rank, folder)
    check_partly_sorted_times()
    check_carried()
    check_loops(rank, world_size)
    check_updates(world_size)
    check_training(world_size)
    check_inference(rank, world_size, folder)
    check_subgroups(rank, world_size)
    check_refusals(rank, world_size, folder)
    check_mistakes(rank, world_size)
    check_release()
    check_lost_ranks(rank, world_size)


def check_alone(rank, world_size, folder):
    """A job of one rank, in which nonsense can leave no other waiting."""
    join_job(rank, world_size, folder)
    os.chdir(folder)
    whole = random_graph()
    assert_same_batches(whole, gb.ShardedGraph.split(whole), lambda own: nodes().sample_neighbor(own, [2, 2]))
    assert {name: found for name, find in arguments.IN_A_JOB.items() if (found := arguments.findings(name, find))} == {}


def check_over_slow_links(rank, world_size, folder):
    """Batches of some hundred kilobytes. Each rank frees its connections as soon as it has its last."""
    whole, table = random_graph(20_000, 200_000), torch.arange(20_000 * 64.0).view(-1, 64)
    graph = gb.ShardedGraph.split(whole)
    hot = gb.hot_nodes(nodes(1000, 100).sample_neighbor(whole, [5, 5]), 0.05)
    feature = gb.ShardedFeature.split(table, replicate=hot)

    def build(own, rows):
        return nodes(100 * (2 * world_size + 1), 100).sample_neighbor(own, [5, 5]).fetch_feature(store_of(rows), ["x"])

    batches = list(gb.DataLoader(build(graph, feature), 2))
    graph.close()
    feature.close()
    assert_same(batches, list(build(whole, table)))

    graph = gb.ShardedGraph.split(whole)
    (batch,) = nodes(10_000, 10_000).sample_neighbor(graph, [-1, -1])  # all ranks but the first only answer
    graph.close()
    assert_same([batch], list(nodes(10_000, 10_000).sample_neighbor(whole, [-1, -1])))

    loader = gb.DataLoader(nodes(20_000).sample_neighbor(gb.ShardedGraph.split(whole, timeout=5), [2]), 2)
    with pytest.raises(RuntimeError, match="could not exchange"):
        for step, _ in enumerate(loader):
            if step == 2 and rank == world_size - 1:
                (folder / "unplug").touch()


if __name__ == "__main__":
    rank, world_size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    join_job(rank, world_size, folder, sys.argv[4])
    check_over_slow_links(rank, world_size, folder)
