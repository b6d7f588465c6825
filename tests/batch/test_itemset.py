import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.support import plain


class Unsized:
    def __iter__(self):
        return iter([4, 5, 6])


def two_types(**options):
    return gb.HeteroItemSet(
        {"a": gb.ItemSet(torch.tensor([10, 11, 12]), **options), "b": gb.ItemSet(torch.tensor([20, 21]), **options)}
    )


@pytest.mark.parametrize(("count", "dtype"), [(5, torch.int64), (torch.tensor(5, dtype=torch.int32), torch.int32)])
def test_a_count_stands_for_its_range(count, dtype):
    items = gb.ItemSet(count, names="seeds")
    assert (len(items), items.num_items, items.names) == (5, 5, ("seeds",))
    assert items[3] == 3 and items[-1] == 4
    for value, expected in [(items[3], 3), (items[1:4], [1, 2, 3]), (items[torch.tensor([4, 0])], [4, 0])]:
        assert (value.tolist(), value.dtype) == (expected, dtype)
    assert [(item.ndim, item.dtype, int(item)) for item in items] == [(0, dtype, i) for i in range(5)]


@pytest.mark.parametrize("column", [5, torch.arange(5), np.arange(5), list(range(5)), range(5)])
def test_indexing_follows_a_list(column):
    items, expected = gb.ItemSet(column), list(range(5))
    for index in [0, 4, -1, -5, slice(None), slice(1, 3), slice(4, 1), slice(None, None, 2), slice(None, None, -1)]:
        assert plain(items[index]) == expected[index]
    assert plain(items[[3, -1, 3]]) == [3, 4, 3]
    for index in (5, -6, torch.tensor([0, 5])):
        with pytest.raises(IndexError):
            items[index]
    with pytest.raises(TypeError):
        items[1.5]


def test_only_a_tuple_is_several_columns():
    pairs, labels = torch.arange(6).view(3, 2), torch.tensor([7, 8, 9])
    items = gb.ItemSet((pairs, labels), names=("seeds", "labels"))
    assert isinstance(items[1], tuple) and plain(items[1]) == [[2, 3], 8]
    assert plain(list(items)) == [[[0, 1], 7], [[2, 3], 8], [[4, 5], 9]]
    assert gb.ItemSet((labels,))[1] == 8 and gb.ItemSet((labels,)).names is None
    assert len(gb.ItemSet([pairs, labels])) == 2


def test_names_and_lengths_must_agree():
    column = torch.arange(3)
    for names in ("seeds", ("seeds", "seeds"), ("a", "b", "c")):
        with pytest.raises(AssertionError, match="2 columns"):
            gb.ItemSet((column, column), names=names)
    with pytest.raises(ValueError, match=r"\[3, 2\]"):
        gb.ItemSet((column, column[:2]))
    with pytest.raises(AssertionError, match="same names"):
        gb.HeteroItemSet({"a": gb.ItemSet(2, names="seeds"), "b": gb.ItemSet(2)})
    with pytest.raises(TypeError, match="HeteroItemSet"):
        gb.ItemSet({"a": column})
    assert gb.ItemSet((column,) * 3, names=("seeds", None, None)).names == ("seeds", None, None)


def test_an_iterable_without_a_length_can_only_be_iterated():
    items = gb.ItemSet(Unsized())
    typed = gb.HeteroItemSet({"a": items})
    assert list(items) == [4, 5, 6] and list(typed) == [{"a": 4}, {"a": 5}, {"a": 6}]
    for call in (lambda: len(items), lambda: items[0], lambda: len(typed), lambda: typed[0]):
        with pytest.raises(TypeError, match="no length"):
            call()


def test_a_typed_set_is_its_members_in_dict_order():
    items = gb.HeteroItemSet({"b": gb.ItemSet(2, names="seeds"), ("a", "r", "b"): gb.ItemSet(1, names="seeds")})
    expected = [{"b": 0}, {"b": 1}, {"a:r:b": 0}]
    assert plain(list(items)) == plain([items[i] for i in range(3)]) == plain([items[i] for i in (-3, -2, -1)])
    assert plain(list(items)) == expected
    assert (len(items), items.names) == (3, ("seeds",))
    with pytest.raises(IndexError):
        items[3]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (slice(1, 4), {"a": [11, 12], "b": [20]}),
        (slice(0, 3), {"a": [10, 11, 12]}),
        (slice(3, 5), {"a": [], "b": [20, 21]}),
        (slice(None, None, 2), {"a": [10, 12], "b": [21]}),
        (torch.tensor([4, 0, 3]), {"a": [10], "b": [21, 20]}),
        ([4], {"b": [21]}),
    ],
)
def test_selections_of_a_typed_set(index, expected):
    assert list(plain(two_types()[index]).items()) == list(expected.items())


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_subclass_is_sampled_through_its_own_indexing(shuffle):
    class Tenfold(gb.ItemSet):
        def __getitem__(self, index):
            return super().__getitem__(index) * 10

    items = Tenfold(torch.arange(4), names="seeds")
    (batch,) = gb.ItemSampler(items, 4, shuffle=shuffle)
    (typed,) = gb.ItemSampler(gb.HeteroItemSet({"a": items}), 4, shuffle=shuffle)
    (iterated,) = gb.ItemSampler(items, 4, shuffle=shuffle, use_indexing=False)
    for seeds in (batch.seeds, typed.seeds["a"], iterated.seeds):
        assert sorted(seeds.tolist()) == [0, 10, 20, 30]


class Halved(gb.HeteroItemSet):
    def __getitem__(self, index):
        return {key: ids / 2 for key, ids in super().__getitem__(index).items()}


def halved():
    return Halved({"a": gb.ItemSet(torch.tensor([2, 4]), "seeds"), "b": gb.ItemSet(torch.tensor([6]), "seeds")})


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"use_indexing": False}])
def test_a_typed_subclass_is_sampled_through_its_own_indexing(options):
    (batch,) = gb.ItemSampler(halved(), 4, **options)
    assert {key: sorted(ids.tolist()) for key, ids in batch.seeds.items()} == {"a": [1, 2], "b": [3]}


def test_an_empty_batch_has_the_dtypes_of_a_subclass_own_indexing():
    (batch,) = gb.DistributedItemSampler(halved(), 4, seed=0, even_steps=True, rank=1, world_size=2)
    assert [(len(ids), ids.dtype) for ids in batch.seeds.values()] == [(0, torch.float32)] * 2


@pytest.mark.parametrize("keys", [[("a", "r", "b"), "a:r:b"], [None, "a"]])
def test_each_set_needs_a_type_of_its_own(keys):
    with pytest.raises(ValueError, match="a type of its own"):
        gb.HeteroItemSet(dict.fromkeys(keys, gb.ItemSet(2)))


def test_an_empty_slice_of_a_typed_set_is_refused():
    with pytest.raises(AssertionError, match="selects none"):
        two_types()[3:2]


@pytest.mark.filterwarnings("error")
def test_the_old_class_name_warns_only_in_the_final_dialect():
    gb.ItemSetDict({"a": gb.ItemSet(2, names="seed_nodes")})
    with pytest.warns(DeprecationWarning, match="HeteroItemSet"):
        gb.ItemSetDict({"a": gb.ItemSet(2, names="seeds")})
