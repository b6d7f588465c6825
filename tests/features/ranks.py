"""What each process of a job runs. All traffic stays on the loopback interface.

As a script under ``torchrun``, it trains on Cora.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gbpipes as gb
from tests.collective.job import gathered, join_job
from tests.support import assert_same, random_graph, random_typed_graph


class Sage(torch.nn.Module):
    def __init__(self, widths, dropout=0.0):
        super().__init__()
        self.own = torch.nn.ModuleList(map(torch.nn.Linear, widths, widths[1:]))
        self.near = torch.nn.ModuleList(map(torch.nn.Linear, widths, widths[1:]))
        self.between = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout(dropout))

    def forward(self, batch):
        x = batch.node_features["x"]
        for i, layer in enumerate(batch.sampled_subgraphs):
            (x, own), (sources, targets), _ = layer.to_pyg(self.between(x) if i else x)
            messages = self.near[i](x)[sources]
            total = messages.new_zeros(len(own), messages.shape[1]).index_add(0, targets, messages)
            x = self.own[i](own) + total / layer.sampled_csc.indptr.diff().clamp(min=1)[:, None]
        return x


def store_of(feature):
    return gb.BasicFeatureStore({("node", None, "x"): feature})


def check_reads(rank, world_size, folder):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(101, 3, 2, generator=generator)
    for whole in (table, table.bfloat16(), table[:, 0, 0] > 0, table[:1].double().numpy()):
        feature, whole = gb.ShardedFeature.split(whole, {"unit": "m"}), torch.as_tensor(whole)
        assert (feature.count(), feature.size(), feature.metadata()) == (len(whole), whole.shape[1:], {"unit": "m"})
        ids = torch.randint(len(whole), (world_size, 40), generator=generator)[rank]
        for wanted in (ids, ids.int(), ids[: 5 * rank], ids[:0]):
            assert_same(feature.read(wanted), whole[wanted.long()])
        assert_same(feature.read(), whole)

    np.save(folder / f"{rank}.npy", table.numpy())
    for feature in (gb.ShardedFeature.split(table), gb.ShardedFeature.split(folder / f"{rank}.npy")):
        assert [row for rows in gathered(feature.local_rows) for row in rows] == list(range(101))
        assert (
            feature._share.read().untyped_storage().nbytes()
            == len(feature.local_rows) * 24
            <= -(-101 // world_size) * 24
        )
        assert_same(next(feature.read_async(torch.tensor([100, 0]))).wait(), table[[100, 0]])

    feature = gb.ShardedFeature(torch.zeros(3 * rank, dtype=torch.int64))  # rank 0 holds nothing
    feature.update(torch.tensor([10 + rank, 20 + rank]), torch.tensor([rank, feature.count() - 1]))
    assert feature.read(torch.tensor([0, 1, feature.count() - 1])).tolist() == [10, 11, 19 + world_size]

    feature.update(torch.arange(40_000) + rank, torch.full((40_000,), 2))
    assert feature.read(torch.tensor([2])).tolist() == [39_998 + world_size]

    with pytest.raises(RuntimeError if rank else IndexError, match="Rank 0" if rank else "-1"):
        feature.read(torch.tensor([0 if rank else -1]))
    with pytest.raises(RuntimeError if rank else ValueError, match="Rank 0" if rank else "shape"):
        feature.update(torch.zeros(1 if rank else 2, dtype=torch.int64), torch.tensor([0]))
    assert feature.read(torch.tensor([1])).tolist() == [11]
    with pytest.raises(ValueError, match="one shape and dtype"):
        gb.ShardedFeature(torch.zeros(2, 1 + rank))


def check_copies(rank, world_size):
    """Replicated rows are read without the network, and follow every update."""
    generator = torch.Generator().manual_seed(0)
    table, kept = torch.randn(300, 3, generator=generator), torch.randint(300, (90,), generator=generator)
    feature = gb.ShardedFeature.split(table, replicate=kept.flip(0).int() if rank else kept)
    for _ in range(4):
        ids = torch.randint(300, (world_size, 60), generator=generator)
        values = torch.randn(world_size, 60, 3, generator=generator)
        assert_same(feature.read(ids[rank]), table[ids[rank]])
        feature.update(values[rank], ids[rank])
        for row, value in zip(ids.flatten(), values.flatten(0, 1)):
            table[row] = value
        assert_same(feature.read(), table)
    feature.update(table[:0], kept[:0])

    with mock.patch.object(feature._share, "read", wraps=feature._share.read) as served:
        assert_same(feature.read(kept), table[kept])
    assert [len(call.args[0]) for call in served.call_args_list] == [0]
    assert_same(gb.ShardedFeature.split(table[:, 0] > 0, replicate=range(300)).read(kept), table[kept, 0] > 0)

    with pytest.raises(ValueError, match="same rows on every rank"):
        gb.ShardedFeature.split(table, replicate=[rank])
    with pytest.raises(IndexError, match="replicate's row 300"):
        gb.ShardedFeature.split(table, replicate=[5, 300])
    with pytest.raises(RuntimeError if rank else TypeError, match="Rank 0" if rank else "replicate must hold integers"):
        gb.ShardedFeature.split(table, replicate=[0] if rank else [0.5])


def check_bad_tables(rank, world_size, folder):
    """A mistake on one rank is an error on all, and leaves none waiting."""
    with pytest.raises(ValueError, match=r"same whole table.*\[6, 7"):
        gb.ShardedFeature.split(torch.zeros(6 + rank))
    (folder / f"{rank}.csv").write_text("1,2\n")
    make, split, good = gb.ShardedFeature, gb.ShardedFeature.split, torch.zeros(6)
    for build, bad, error, message in [
        (make, None, TypeError, "tensor or an array"),
        (make, torch.tensor(1), ValueError, "a row for each ID"),
        (make, torch.zeros(6, requires_grad=True), TypeError, "detach"),
        (split, [1, 2], TypeError, "table must be"),
        (split, torch.eye(6).to_sparse(), TypeError, "to_dense"),
        (split, np.array(list("abcdef")), TypeError, "tensor or an array"),
        (split, folder / "absent.npy", FileNotFoundError, "absent.npy"),
        (split, folder / f"{rank}.csv", ValueError, "csv is not a whole .npy file"),
    ]:
        with pytest.raises(RuntimeError if rank else error, match="Rank 0" if rank else message):
            build(good if rank else bad)
    assert split(good).count() == 6


def check_release():
    def held():
        gc.collect()
        dist.barrier()
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task") if sys.platform == "linux"]

    table = torch.arange(100_000.0)
    gb.ShardedFeature.split(table).read()
    before, closed = held(), [gb.ShardedFeature(table) for _ in range(3)]
    for feature in closed:
        assert_same(gb.ShardedFeature.split(table).read(), table)
        feature.close()
        feature.close()
    assert all(now <= then for now, then in zip(held(), before))
    with pytest.raises(RuntimeError, match="closed"):
        closed[0].read()


def check_late_rank(rank, world_size, folder):
    """The last rank never builds the feature."""
    join_job(rank, world_size, folder)
    outliving = gb.ShardedFeature(torch.zeros(4))
    for build in (gb.ShardedFeature, gb.ShardedFeature.split) if rank < world_size - 1 else ():
        with pytest.raises(RuntimeError, match="could not build .* within 0.2 s"):
            build(torch.zeros(4), timeout=0.2)
    dist.barrier()
    dist.destroy_process_group()
    outliving.close()


def check_dealing(rank, world_size):
    torch.manual_seed(rank)
    pipe = gb.DistributedItemSampler(gb.ItemSet(23, "seeds"), 4, shuffle=True)
    assert (pipe.rank, pipe.world_size, len(set(gathered(pipe.seed)))) == (rank, world_size, 1)
    assert pipe._ranks_on_host == world_size
    shares = gathered([item for batch in gb.DataLoader(pipe) for item in batch.seeds.tolist()])
    assert sorted(item for share in shares for item in share) == list(range(23))
    with pytest.raises(ValueError, match="whole set"):
        gb.DistributedItemSampler(gb.ItemSet(5 + rank, "seeds"), 4)


def check_typed_pipe(rank):
    """Ranks differ in their types, threads and stages after the fetch, and still make the same collective calls."""
    tables = {"u": torch.arange(120), "i": torch.arange(80) + 1000}
    store = gb.BasicFeatureStore({("node", kind, "x"): gb.ShardedFeature.split(t) for kind, t in tables.items()})
    item_set = gb.HeteroItemSet({"u": gb.ItemSet(13, "seeds"), "i": gb.ItemSet(12, "seeds")})
    pipe = gb.DistributedItemSampler(item_set, 4, even_steps=True).sample_neighbor(random_typed_graph(), [2])
    pipe = pipe.fetch_feature(store, {"u": ["x"], "i": ["x"]}).prefetch(1).pad_to_fixed_size()
    for batch in gb.DataLoader(pipe, 3 * rank):
        dist.barrier()
        for kind, real in batch.input_nodes_mask.items():
            assert_same(batch.node_features[kind, "x"][real], tables[kind][batch.input_nodes[kind][real].long()])
    assert len({json.dumps(sizes) for sizes in gathered(pipe.sizes.to_dict())}) == 1


def check_gradients(rank, world_size):
    """Rank 1's sizes are too small, so its batches grow. In the last step only rank 0 has seeds."""
    graph, table = random_graph(), torch.randn(200, 5, generator=torch.Generator().manual_seed(0)).double()
    count = 2 * 8 * world_size + 3
    item_set = gb.ItemSet((torch.arange(count), torch.arange(count) % 3), ("seeds", "labels"))
    torch.manual_seed(0)
    model = Sage([5, 4, 3]).double()
    parallel = DistributedDataParallel(model)
    alone = Sage([5, 4, 3]).double()
    alone.load_state_dict(model.state_dict())

    source = gb.DistributedItemSampler(item_set, 8, shuffle=True, seed=0, even_steps=True)
    small = gb.ItemSampler(item_set, 8, seed=0).sample_neighbor(graph, [1, 1]).pad_to_fixed_size().sizes
    padder = source.sample_neighbor(graph, [4, 4]).pad_to_fixed_size(small if rank == 1 else "auto")
    loader = gb.DataLoader(padder.fetch_feature(store_of(gb.ShardedFeature.split(table)), ["x"]), 2)
    single = gb.ItemSampler(item_set, 8, shuffle=True, seed=0).sample_neighbor(graph, [4, 4])
    batches = list(single.fetch_feature(store_of(table), ["x"]))
    real = []
    for step, batch in enumerate(loader):
        model.zero_grad()
        alone.zero_grad()
        gb.masked_cross_entropy(parallel(batch), batch.labels, across_ranks=True).backward()
        together = batches[step * world_size : (step + 1) * world_size]
        scores, labels = torch.cat([*map(alone, together)]), torch.cat([part.labels for part in together])
        torch.nn.functional.cross_entropy(scores, labels).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, alone)), rtol=1e-10, atol=1e-12)
        real.append(int(batch.seeds_mask.sum()))
    assert real == [8, 8, 0 if rank else 3] and padder.stats.overflows == (2 if rank == 1 else 0)


def check_failures(rank, world_size):
    """The last rank leaves its loop for another, then leaves it for good, and then dies."""
    last = rank == world_size - 1

    def loader(timeout):
        feature = gb.ShardedFeature.split(torch.zeros(200), timeout=timeout)
        pipe = gb.DistributedItemSampler(gb.ItemSet(60, "seeds"), 4, even_steps=True)
        return gb.DataLoader(pipe.sample_neighbor(random_graph(), [2]).fetch_feature(store_of(feature), ["x"]))

    restarted = loader(300)
    if last:
        next(iter(restarted))
    with pytest.raises(RuntimeError, match="out of step.* batch 0 of epoch 1"):
        list(restarted)

    abandoned, doomed = loader(300), loader(300)
    abandoned.datapipe.feature_store["node", None, "x"] = gb.ShardedFeature.split(torch.zeros(200), timeout=3)
    dist.barrier()
    if not last:
        with pytest.raises(RuntimeError, match="within 3 s"):
            list(abandoned)
        with pytest.raises(RuntimeError, match="lost touch"):
            list(abandoned)
    dist.barrier()

    with pytest.raises(RuntimeError, match="has died"):
        for _ in doomed:
            if last:
                time.sleep(0.2)  # let the others finish this step
                os._exit(0)


def check_everything(rank, world_size, folder):
    join_job(rank, world_size, folder)
    check_reads(rank, world_size, folder)
    check_copies(rank, world_size)
    check_bad_tables(rank, world_size, folder)
    check_release()
    check_dealing(rank, world_size)
    check_typed_pipe(rank)
    check_gradients(rank, world_size)
    check_failures(rank, world_size)


def train_on_cora(path, seed, epochs=40):
    """Test accuracy at the best epoch on validation, with 66 seeds a step over all ranks together."""
    data, world_size = np.load(path), dist.get_world_size()
    rows = np.repeat(np.arange(2708), np.diff(data["feat_indptr"]))
    table = np.zeros(tuple(data["feat_shape"]), np.float32)
    table[rows, data["feat_indices"]] = data["feat_data"]
    store = store_of(gb.ShardedFeature.split(table / table.sum(1, keepdims=True)))
    graph = gb.from_edges(data["edge_index"], 2708)

    def loader(split, batch_size, fanouts):
        ids = data[f"{split}_idx"].astype(np.int64)
        item_set = gb.ItemSet((ids, data["labels"][ids].astype(np.int64)), ("seeds", "labels"))
        pipe = gb.DistributedItemSampler(item_set, batch_size, shuffle=True, seed=seed, even_steps=True)
        return gb.DataLoader(pipe.sample_neighbor(graph, fanouts).pad_to_fixed_size().fetch_feature(store, ["x"]))

    @torch.no_grad()
    def accuracy(batches, count):
        model.eval()
        totals = sum(torch.stack([(model(b).argmax(1) == b.labels).sum(), b.seeds_mask.sum()]) for b in batches)
        dist.all_reduce(totals)
        model.train()
        assert totals[1] == count
        return float(totals[0] / count)

    torch.manual_seed(seed)
    model = Sage([1433, 64, 7], 0.5)
    parallel, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    train = loader("train", 66 // world_size, [10, 10])  # 140 seeds: only rank 0 has any in the third step
    valid, test = loader("val", 500 // world_size + 1, [-1, -1]), loader("test", 400, [-1, -1])
    best, weights = -1, None
    for epoch in range(epochs):
        for batch in train:
            optimizer.zero_grad()
            gb.masked_cross_entropy(parallel(batch), batch.labels, across_ranks=True).backward()
            optimizer.step()
        if epoch % 2 and (score := accuracy(valid, 500)) > best:
            best, weights = score, {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(weights)
    return accuracy(test, 1000)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    scores = [train_on_cora(sys.argv[1], seed) for seed in range(3)]
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(scores))
    dist.destroy_process_group()
