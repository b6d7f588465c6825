import itertools

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.pipes.minibatcher import PlainColumns
from tests.pipes.loading import items, seeds_of
from tests.support import assert_same, plain


class Unsized:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def typed_set(a=3, b=2):
    sets = {"a": gb.ItemSet(torch.arange(a) + 10, "seeds"), "b": gb.ItemSet(torch.arange(b) + 20, "seeds")}
    return gb.HeteroItemSet(sets)


@pytest.mark.parametrize("column", [int, torch.arange, np.arange, range, lambda n: list(range(n)), Unsized])
def test_every_item_comes_once_in_full_batches(column):
    for count, size, shuffle, drop_last, use_indexing in itertools.product([0, 1, 8, 11], [1, 4], *[[False, True]] * 3):
        item_set = gb.ItemSet(column(count), "seeds")
        pipe = gb.ItemSampler(item_set, size, drop_last=drop_last, shuffle=shuffle, use_indexing=use_indexing)
        batches = seeds_of(pipe)
        short = [count % size] if count % size and not drop_last else []
        assert list(map(len, batches)) == [size] * (count // size) + short
        found = list(itertools.chain(*batches))
        assert len(set(found)) == len(found) and set(found) <= set(range(count))
        assert shuffle or found == list(range(len(found)))
        if column is not Unsized:
            assert len(pipe) == len(gb.DataLoader(pipe.transform())) == len(batches)


def test_columns_stay_together_and_keep_their_dtypes():
    columns = torch.arange(9, dtype=torch.int32), torch.arange(18.0, dtype=torch.float16).view(9, 2)
    for use_indexing in (True, False):
        for batch in gb.ItemSampler(
            gb.ItemSet(columns, ("seeds", "labels")), 4, shuffle=True, use_indexing=use_indexing
        ):
            assert (batch.seeds.dtype, batch.labels.dtype) == (torch.int32, torch.float16)
            assert torch.equal(batch.labels, columns[1][batch.seeds.long()])


@pytest.mark.parametrize("use_indexing", [True, False])
def test_a_typed_set_is_batched_as_one_sequence(use_indexing):
    found = [plain(batch.seeds) for batch in gb.ItemSampler(typed_set(), 2, use_indexing=use_indexing)]
    assert found == [{"a": [10, 11]}, {"a": [12], "b": [20]}, {"b": [21]}]


def test_orders_are_uniform():
    pipe = items(3, 3)
    orders = [tuple(seeds_of(pipe)[0]) for _ in range(1200)]
    assert all(140 < orders.count(order) < 260 for order in itertools.permutations(range(3)))


def test_buffer_size_shuffles_within_whole_batches():
    for column in (24, Unsized(24)):
        pipe = gb.ItemSampler(gb.ItemSet(column, "seeds"), 4, shuffle=True, seed=0, buffer_size=7)
        order = list(itertools.chain(*seeds_of(pipe)))
        assert order != sorted(order) and [item // 8 for item in order] == [i // 8 for i in range(24)]


def test_a_set_with_a_length_is_shuffled_whole_although_it_cannot_be_indexed():
    column = dict.fromkeys(range(100)).keys()
    iterated, indexed = (gb.ItemSampler(gb.ItemSet(c, "seeds"), 2, shuffle=True, seed=0) for c in (column, 100))
    assert seeds_of(iterated) == seeds_of(indexed)


def test_a_list_of_ints_and_floats_gives_one_dtype_in_every_batch():
    batches = gb.ItemSampler(gb.ItemSet((4, [1, 0, 0.5, 1]), ("seeds", "labels")), 2)
    assert [batch.labels.dtype for batch in batches] == [torch.float32] * 2


def test_each_pass_is_a_new_epoch_even_after_an_abandoned_one():
    expected = items(40, 4)
    epochs = [seeds_of(expected) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    pipe = items(40, 4)
    next(iter(pipe))
    first, second = iter(pipe), iter(pipe)
    assert (seeds_of(second), seeds_of(first)) == (epochs[2], epochs[1])


def test_seeds_do_not_share_epochs():
    pipe = items(40, 40, seed=0)
    assert seeds_of(items(40, 40, seed=1)) not in [seeds_of(pipe) for _ in range(3)]


def test_one_seed_rules_and_global_generators_are_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    list(gb.DataLoader(items(seed=3).shuffle(), 2))
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()

    def orders(set_seed, value):
        set_seed(value)
        return [seeds_of(items(40, seed=None)) for _ in range(2)]

    try:
        for set_seed in (torch.manual_seed, gb.seed):
            first = orders(set_seed, 1)
            assert first == orders(set_seed, 1) != orders(set_seed, 2) and first[0] != first[1]
    finally:
        gb.seed(None)


def test_changing_a_batch_leaves_the_set_alone():
    ids = torch.arange(6)
    for batch in gb.ItemSampler(gb.ItemSet(ids, "seeds"), 3):
        batch.seeds.zero_()
    assert ids.tolist() == list(range(6))


@pytest.mark.parametrize("workers", [0, 2])
def test_minibatchers_get_names_by_position_or_keyword(workers):
    item_set = gb.ItemSet((torch.arange(3), torch.arange(3) + 5), ("x", "y"))
    expected = [{"x": [0, 1], "y": [5, 6]}, {"x": [2], "y": [7]}]
    for minibatcher in (lambda data, keys: dict(zip(keys, data)), lambda data, *, names: dict(zip(names, data))):
        assert plain(list(gb.DataLoader(gb.ItemSampler(item_set, 2, minibatcher), workers))) == expected


def test_a_minibatcher_has_the_batch_generator():
    def build():
        return items(minibatcher=lambda batch, names: torch.rand((), generator=gb.batch_generator()).item())

    values = list(build())
    assert list(gb.DataLoader(build(), 3)) == values and len(set(values)) == 5


def test_unknown_names_and_no_names_warn():
    with pytest.warns(UserWarning, match="colour"):
        assert next(iter(gb.ItemSampler(gb.ItemSet(2, "colour"), 2))).colour.tolist() == [0, 1]
    with pytest.warns(UserWarning, match="no names"):
        assert next(iter(gb.ItemSampler(gb.ItemSet(2), 2))).tolist() == [0, 1]


def test_old_pairs_become_a_tuple():
    item_set = gb.ItemSet((torch.tensor([[0, 1], [2, 3]]), torch.tensor([[4], [5]])), ("node_pairs", "negative_dsts"))
    (batch,) = gb.ItemSampler(item_set, 2)
    assert isinstance(batch.node_pairs, tuple)
    assert plain(batch) == {"node_pairs": [[0, 2], [1, 3]], "negative_dsts": [[4], [5]]}


def test_a_bool_in_sixth_place_is_use_indexing():
    class OnlyIterate(list):
        def __getitem__(self, index):
            raise AssertionError("indexed")

    pipe = gb.ItemSampler(gb.ItemSet(OnlyIterate([4, 5]), "seeds"), 2, gb.minibatcher_default, False, False, False)
    assert seeds_of(pipe) == [[4, 5]]
    positional = gb.ItemSampler(gb.ItemSet(10, "seeds"), 2, gb.minibatcher_default, False, True, 7)
    assert seeds_of(positional) == seeds_of(items(seed=7))


@pytest.mark.filterwarnings("ignore:The ItemSet has no names")
def test_dgl_graphs_are_batched_into_one():
    dgl = pytest.importorskip("dgl")
    graphs = [dgl.graph(([0], [i + 1])) for i in range(5)]
    batches = list(gb.ItemSampler(gb.ItemSet((graphs, torch.arange(5))), 2, shuffle=True, seed=0))
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == list(range(5))
    assert all(torch.equal(graph.batch_num_nodes(), labels + 2) for graph, labels in batches)


def test_a_used_up_generator_is_an_error_and_not_an_empty_epoch():
    for pipe in (gb.ItemSampler(gb.ItemSet((i for i in range(4)), "seeds"), 2), gb.pipe(iter([1, 2]))):
        assert len(list(pipe)) == 2
        with pytest.raises(RuntimeError, match="earlier pass"):
            list(pipe)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((torch.arange(3), 2), TypeError, "ItemSet"),
        ((gb.ItemSet(3), 0), ValueError, "batch_size"),
        ((gb.ItemSet(3), 2.0), TypeError, "batch_size"),
        ((gb.ItemSet(3), 2, True), TypeError, "by keyword"),
        ((gb.ItemSet(3), 2, None, "yes"), TypeError, "drop_last"),
        ((gb.ItemSet(3), 2, None, False, True, 1.5), TypeError, "seed"),
        ((gb.ItemSet(3), 2, None, False, True, 1, 0), ValueError, "buffer_size"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        gb.ItemSampler(*arguments)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("typed", [False, True])
def test_the_quick_reader_agrees_with_the_minibatcher(typed, shuffle):
    def item_set(count):
        rows = torch.arange(2 * count).view(count, 2)
        return gb.ItemSet((torch.tensor(count).int(), rows.half(), rows[:, 0] > 4), ("seeds", "labels", "indexes"))

    chosen = gb.HeteroItemSet({"a": item_set(7), "b": item_set(0), "c": item_set(4)}) if typed else item_set(11)
    assert PlainColumns.of(chosen) is not None
    quick, general = (
        gb.ItemSampler(chosen, 3, minibatcher, shuffle=shuffle, seed=0)
        for minibatcher in (None, lambda batch, names: gb.minibatcher_default(batch, names))
    )
    assert_same(list(quick), list(general))


def test_columns_that_numpy_cannot_read_come_through():
    columns = torch.arange(4).bfloat16(), torch.ones(4, requires_grad=True), torch.arange(8).view(2, 4).T
    for column in columns:
        assert_same([batch.labels for batch in gb.ItemSampler(gb.ItemSet(column, "labels"), 2)], column.split(2))


def test_a_graph_set_is_always_indexed():
    (batch,) = gb.ItemSampler(gb.GraphSet.from_arrays(num_nodes=[2, 3]), 2, use_indexing=False)
    assert batch.graph_ids.tolist() == [0, 1]


@pytest.mark.parametrize("names", ["seeds", -7, ("seeds", "labels")])
def test_names_must_match_the_columns(names):
    with pytest.raises(TypeError, match="a name for each"):
        gb.minibatcher_default(torch.arange(2), names)


def test_an_unnamed_column_is_left_out():
    with pytest.warns(UserWarning, match="Column 1"):
        assert plain(list(gb.ItemSampler(gb.ItemSet((2, 2), ("seeds", None)), 2))) == [{"seeds": [0, 1]}]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("rank", [None, 2])
def test_buffer_size_bounds_the_memory_of_a_shuffle(typed, rank):
    ids = gb.ItemSet(3 * 2**40, "seeds")
    ids, options = gb.HeteroItemSet({"a": ids}) if typed else ids, {"shuffle": True, "seed": 0, "buffer_size": 64}
    if rank is None:
        pipe = gb.ItemSampler(ids, 8, **options)
    else:
        pipe = gb.DistributedItemSampler(ids, 8, **options, rank=rank, world_size=3)
    window = torch.cat([batch.seeds["a"] if typed else batch.seeds for batch in itertools.islice(pipe, 8)])
    assert sorted((window - (rank or 0) * 2**40).tolist()) == list(range(64))


@pytest.mark.parametrize("count", [45, 48, 51, 54])
@pytest.mark.parametrize("column", [int, range])
def test_ranks_share_the_windows_of_one_process(count, column):
    ids, options = gb.ItemSet(column(count), "seeds"), {"shuffle": True, "seed": 0, "buffer_size": 8}
    ranks = [gb.DistributedItemSampler(ids, 4, **options, rank=rank, world_size=3) for rank in range(3)]
    iterated = gb.ItemSampler(ids, 4, **options, use_indexing=False)
    assert [item for pipe in ranks for batch in seeds_of(pipe) for item in batch] == [
        *itertools.chain(*seeds_of(iterated))
    ]


@pytest.mark.parametrize("name", ["seeds", "node_pairs"])
@pytest.mark.parametrize("key", [None, "a:r:b"])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist, list])
def test_links_in_pygs_layout_get_a_warning(name, key, form):
    links = gb.ItemSet((torch.zeros(2), form(torch.zeros((2, 5), dtype=torch.int64))), ("labels", name))
    with pytest.warns(gb.GBWarning, match=r"shape \(2, 5\).*edge_index\.T"):
        gb.ItemSampler(links if key is None else gb.HeteroItemSet({key: links}), 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("key", "shape"), [(None, (2,)), (None, (2, 2)), (None, (3, 5)), ("a:b:b", (2, 3)), ("a:b:c:d", (2, 4))]
)
def test_nodes_links_and_hyperlinks_get_no_warning(key, shape):
    seeds = gb.ItemSet((torch.zeros(shape, dtype=torch.int64), torch.zeros(shape[0], 9)), ("seeds", "labels"))
    gb.ItemSampler(seeds if key is None else gb.HeteroItemSet({key: seeds}), 4)
