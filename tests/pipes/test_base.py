import copy
import pickle

import pytest
import torch
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper, Mapper

import gbpipes as gb
from tests.pipes.loading import Passing, draw, items, our_threads, seeds_of
from tests.support import assert_same


class Twice(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for batch in self.source:
            yield batch
            yield gb.MiniBatch(seeds=batch.seeds)


class Overriding(gb.MiniBatchTransformer):
    def __iter__(self):
        yield from super().__iter__()


class OwnSampler(gb.ItemSampler):
    def __iter__(self):
        yield from super().__iter__()


BYSTANDERS = {
    "map": lambda pipe: pipe.map(lambda batch: batch),
    "rebuilt": lambda pipe: pipe.transform(lambda batch: gb.MiniBatch(seeds=batch.seeds)),
    "filter": lambda pipe: pipe.filter(lambda batch: True),
    "copy_to": lambda pipe: pipe.copy_to("cpu"),
    "own __iter__": Passing,
    "overridden __iter__": Overriding,
    "torch's class": lambda pipe: gb.pipe(Mapper(pipe, copy.copy)),
    "torch's form": lambda pipe: pipe.sharding_filter(),
    "buffer": lambda pipe: pipe.buffer(3),
    "prefetch": lambda pipe: pipe.prefetch(2),
    "markers": lambda pipe: pipe.mark_feature_fetcher_start().mark_end(),
    "loader": lambda pipe: gb.DataLoader(pipe, 2),
}


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("name", BYSTANDERS)
def test_keys_survive_stages_that_draw_nothing(name, workers):
    expected, loader = items().transform(draw), gb.DataLoader(BYSTANDERS[name](items()).transform(draw), workers)
    for _ in range(2):
        assert_same(list(loader), list(expected))
    assert not our_threads()


def test_a_subclass_of_the_source_keeps_its_keys():
    pipe = OwnSampler(gb.ItemSet(10, "seeds"), 2, shuffle=True, seed=0).transform(draw)
    assert_same(list(pipe), list(items().transform(draw)))


def test_draws_differ_by_batch_epoch_stage_and_copy():
    def again(batch):
        first = batch.drawn
        batch.drawn = torch.cat([first, draw(batch).drawn])
        return batch

    pipe = gb.pipe(Twice(Twice(items()))).transform(draw).transform(again)
    values = torch.cat([batch.drawn for _ in range(2) for batch in pipe]).tolist()
    assert len(values) == len(set(values)) == 2 * 20 * 4


def test_the_batch_generator_serves_foreign_stages_and_nothing_outside():
    assert_same(list(gb.pipe(Mapper(items(), draw))), list(items().map(draw)))
    with pytest.raises(RuntimeError, match="inside a callable"):
        gb.batch_generator()


def test_a_pipe_used_inside_a_stage_is_no_part_of_the_pass():
    side = items(4, 4, shuffle=False)

    def count(batch):
        assert seeds_of(side) == [[0, 1, 2, 3]]
        return draw(batch)

    assert_same(list(gb.DataLoader(Passing(items().transform(count)), 2)), list(items().transform(draw)))


def test_torch_forms_return_pipes_with_our_forms():
    pipe = items(shuffle=False)
    assert [len(group) for group in pipe.batch(2).map(list).buffer()] == [2, 2, 1]
    assert seeds_of(pipe.concat(items(2, shuffle=False)).transform())[-2:] == [[8, 9], [0, 1]]
    assert list(pipe.zip(gb.pipe("abcde")).map(lambda pair: pair[1])) == list("abcde")
    assert all(seeds_of(branch.transform()) == seeds_of(pipe) for branch in pipe.fork(2))
    assert list(gb.pipe([(1, 2)]).map(str, input_col=1).mark_end()) == [(1, "2")]
    assert list(gb.pipe([(1, 0), (2, 1)]).filter(bool, input_col=1)) == [(2, 1)]
    with pytest.raises(AttributeError, match="no_such_form"):
        pipe.no_such_form()


def test_torch_shuffle_follows_the_seed():
    first, second = (items(40, shuffle=False).shuffle() for _ in range(2))
    epochs = [seeds_of(first) for _ in range(2)]
    assert epochs == [seeds_of(second) for _ in range(2)] and epochs[0] != epochs[1] != sorted(epochs[1])


def test_len_is_known_unless_batches_may_be_dropped():
    assert len(items().map(id).buffer().prefetch().mark_end()) == len(gb.pipe(range(5))) == 5
    for pipe in (items().filter(bool), gb.pipe(iter([]))):
        with pytest.raises(TypeError):
            len(pipe)
        assert pipe


def test_functional_datapipe_adds_a_method_to_our_pipes_only():
    @gb.functional_datapipe("add_to_seeds")
    class Adder(gb.MiniBatchTransformer):
        def __init__(self, datapipe, amount):
            super().__init__(datapipe, lambda batch: gb.MiniBatch(seeds=batch.seeds + amount))

    gb.functional_datapipe("twice")(Twice)
    try:
        assert seeds_of(items(2, shuffle=False).twice().add_to_seeds(amount=5)) == [[5, 6], [5, 6]]
        assert not {"add_to_seeds", "twice"} & IterDataPipe.functions.keys()
        # GraphBolt, if it has been imported, registers forms that have the names of ours.
        assert not [name for name, form in IterDataPipe.functions.items() if "'gbpipes." in repr(form)]
        gb.functional_datapipe("twice")(Twice)
        for taken in ("twice", "transform"):
            with pytest.raises(ValueError, match=taken):
                gb.functional_datapipe(taken)(Adder)
    finally:
        del gb.Pipe.add_to_seeds, gb.Pipe.twice
    with pytest.raises(TypeError, match="name"):
        gb.functional_datapipe(Twice)


def test_transform_wants_a_minibatch_back_and_takes_anything():
    assert seeds_of(gb.MiniBatchTransformer([3], lambda n: gb.MiniBatch(seeds=torch.arange(n)))) == [[0, 1, 2]]
    with pytest.raises(AssertionError, match="must return a MiniBatch"):
        list(items().transform(lambda batch: None))


def test_a_list_of_batches_is_not_changed_by_a_pass():
    batches = list(items())
    list(gb.pipe(batches).transform(draw))
    assert not any(hasattr(batch, "drawn") for batch in batches)


def test_a_foreign_source_has_a_seed_and_epochs():
    def build(seed):
        return gb.pipe(IterableWrapper(range(3)), seed=seed).map(lambda _: gb.batch_generator().initial_seed())

    pipe = build(1)
    assert list(pipe) == list(build(1)) != list(build(2)) and list(pipe) != list(build(1))
    with pytest.raises(ValueError, match="Pass seed= there"):
        gb.pipe(Passing(items()), seed=1)
    for bad in (3, gb.ItemSet(3)):
        with pytest.raises(TypeError, match="ItemSampler"):
            gb.DataLoader(bad)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_made_in_mid_pass_starts_the_next_epoch(clone):
    loader = gb.DataLoader(Passing(items()).transform(draw), 2)
    iterator = iter(loader)
    next(iterator)
    assert_same(list(clone(loader)), list(loader))
    iterator.close()


def test_torch_walks_a_pipe_without_pickling_its_data():
    class Unpicklable(list):
        def __reduce_ex__(self, protocol):
            raise AssertionError("pickled")

    source = gb.ItemSampler(gb.ItemSet(Unpicklable([1, 2]), "seeds"), 2)
    graph = torch.utils.data.graph.traverse_dps(Passing(source).map(lambda batch: batch))
    assert any(pipe is source for pipe in torch.utils.data.graph_settings.get_all_graph_pipes(graph))


@pytest.mark.parametrize("name", BYSTANDERS)
def test_a_pass_takes_its_epoch_when_it_is_made_and_not_when_it_is_read(name):
    expected, pipe = items(), gb.DataLoader(Passing(BYSTANDERS[name](items())).transform(), 0)
    epochs = [seeds_of(expected) for _ in range(3)]
    first, second = iter(pipe), iter(pipe)
    assert [seeds_of(second), seeds_of(first), seeds_of(pipe)] == [epochs[1], epochs[0], epochs[2]]
