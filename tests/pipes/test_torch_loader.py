"""Pipes inside torch's and torchdata's loaders."""

import itertools
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper, Mapper

import gbpipes as gb
from tests.pipes.loading import PACK, Passing, draw, items, our_threads, seeds_of, small_graphs
from tests.support import plain, random_graph

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")


class Subclass(gb.ItemSampler):
    pass


class OwnIter(gb.ItemSampler):
    def __iter__(self):
        yield from super().__iter__()


class Wrapping(IterableDataset):
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        return iter(self.pipe)


class ShardsItself(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(7) if worker is None else range(worker.id, 7, worker.num_workers))


def as_batch(number):
    return gb.MiniBatch(seeds=torch.tensor([number]))


def pack_as_batch(pack):
    return gb.MiniBatch(seeds=pack.graph_ids)


def finish(pipe):
    """Plain lists travel between processes faster than tensors."""
    return pipe.transform(draw).map(plain)


def source(kind=gb.ItemSampler, **options):
    return kind(gb.ItemSet(13, "seeds"), 2, shuffle=True, seed=0, **options)


def all_kinds():
    """One pipe after another, so that one set of workers tries them all."""
    kinds = [
        source(),
        source(Subclass),
        source(OwnIter),
        source(use_indexing=False),
        gb.DistributedItemSampler(
            gb.ItemSet(25, "seeds"), 2, shuffle=True, seed=0, even_steps=True, rank=1, world_size=2
        ),
        gb.DataLoader(source().buffer().transform(), 2),
        Passing(source()),
        gb.PackedSampler(small_graphs(), PACK, shuffle=True, seed=0).map(pack_as_batch),
        gb.ItemSampler(small_graphs(), 5, shuffle=True, seed=0).pack(PACK).map(pack_as_batch),
        gb.pipe(Mapper(source(), draw)),
        source().sharding_filter(),
        source().zip(IterableWrapper(range(7))).map(weigh),
        gb.pipe(range(7), seed=0).map(as_batch),
        gb.pipe(IterableWrapper(range(7)).shuffle(), seed=0).map(as_batch),
        gb.pipe(IterableWrapper(range(7)).sharding_filter(), seed=0).map(as_batch),
        gb.pipe(ShardsItself(), seed=0).map(as_batch),
    ]
    return InTurn([finish(pipe) for pipe in kinds])


def weigh(pair):
    return gb.MiniBatch(seeds=pair[0].seeds + 100 * pair[1])


class InTurn(torch.utils.data.IterDataPipe):
    def __init__(self, pipes):
        self.pipes = pipes

    def __iter__(self):
        for i, pipe in enumerate(self.pipes):
            yield from ((i, batch) for batch in pipe)


def by_kind(pairs):
    return sorted(repr((i, sorted(batch.items()))) for i, batch in pairs)


@pytest.mark.parametrize(
    ("context", "persistent"),
    [("fork", False), ("fork", True), ("spawn", False), pytest.param("spawn", True, marks=pytest.mark.slow)],
)
def test_workers_yield_each_batch_once_and_each_pass_is_a_new_epoch(context, persistent):
    expected = all_kinds()
    workers = 3 if context == "fork" else 1  # an interpreter is costly to start
    loader = DataLoader(
        all_kinds(), None, num_workers=workers, multiprocessing_context=context, persistent_workers=persistent
    )
    assert by_kind(loader.dataset) == by_kind(expected)  # which also compiles the kernels before any fork
    for _ in range(3 if context == "fork" or persistent else 1):
        assert by_kind(loader) == by_kind(expected)


@pytest.mark.slow
def test_spawned_workers_share_several_epochs():
    expected, loader = all_kinds(), DataLoader(all_kinds(), None, num_workers=2, multiprocessing_context="spawn")
    for _ in range(2):
        assert by_kind(loader) == by_kind(expected)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_the_order_and_count_of_epochs_are_those_of_the_pipe_alone(workers, persistent):
    expected, pipe = finish(source()), finish(source())
    loader = DataLoader(pipe, batch_size=None, num_workers=workers, persistent_workers=persistent)
    assert next(iter(loader)) == next(iter(expected))
    assert list(loader) == list(expected)
    assert list(pipe) == list(expected)


def test_a_state_loaded_beforehand_serves_one_pass():
    expected, pipe = finish(source()), finish(source())
    rest = iter(expected)
    list(itertools.islice(rest, 3))
    pipe.load_state_dict(expected.state_dict())
    loader = DataLoader(pipe, batch_size=None, num_workers=2)
    assert sorted(map(repr, loader)) == sorted(map(repr, rest))
    assert list(loader) == list(expected)


def test_minibatches_come_through_as_they_are():
    assert seeds_of(DataLoader(source(), batch_size=None, num_workers=2)) == seeds_of(source())


def test_a_pipe_inside_another_dataset_is_sharded_and_reshuffled():
    loader = DataLoader(Wrapping(finish(source())), batch_size=None, num_workers=2)
    epochs = [[item for batch in loader for item in batch["seeds"]] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(13)) and epochs[0] != epochs[1]


def test_a_pipe_that_a_worker_uses_on_the_side_is_not_sharded():
    side = source()

    class Counting(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return len(list(side))

    for dataset in (Counting(), items(4).map(lambda _: len(list(side)))):
        assert list(DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")) == [7, 7]


def check_resuming(build, places):
    """Save at ``places`` in the second epoch, where ``None`` is after the loop, and go on to the end of the third."""
    reference = seeded(0)
    epochs = [list(reference) for _ in range(3)]
    loader, states = build(0), {}
    assert list(loader) == epochs[0]
    for done, _ in enumerate(loader, 1):
        states[done] = pickle.dumps(loader.state_dict())
    states[None] = pickle.dumps(loader.state_dict())
    for done in places:
        resumed = build(99)
        resumed.load_state_dict(pickle.loads(states[done]))
        expected = epochs[1][done or 7 :] + epochs[2]
        found = list(resumed)
        assert (found if len(found) == len(expected) else found + list(resumed)) == expected


def seeded(seed):
    return finish(items(13, seed=seed).sample_neighbor(random_graph(), [2]).pad_to_fixed_size())


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_stateful_dataloader_resumes_exactly(workers, persistent, caplog):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    check_resuming(
        lambda seed: stateful(seeded(seed), batch_size=None, num_workers=workers, persistent_workers=persistent),
        [3, 7, None],
    )
    assert "naively" not in caplog.text


@pytest.mark.parametrize("wrap", [lambda pipe: pipe, lambda pipe: gb.DataLoader(pipe, 2)])
def test_a_pipe_is_a_source_for_torchdata_nodes(wrap):
    nodes = pytest.importorskip("torchdata.nodes")
    check_resuming(lambda seed: nodes.Loader(nodes.IterableWrapper(wrap(seeded(seed)))), [1, 3, 7, None])
    assert not our_threads()
