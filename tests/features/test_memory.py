import threading

import numpy as np
import pytest
import torch

import gbpipes as gb


def table():
    return torch.arange(12.0).view(4, 3)


@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 5), (9, 2, 3), (9, 0)])
@pytest.mark.parametrize("id_dtype", [torch.int16, torch.int32, torch.int64])
def test_read_equals_indexing(shape, id_dtype):
    values = torch.rand(shape)
    feature = gb.TorchBasedFeature(values)
    for ids in (torch.tensor([8, 0, 8, 3]), torch.tensor([], dtype=torch.int64), torch.arange(9)[::2]):
        assert torch.equal(feature.read(ids.to(id_dtype)), values[ids])
    assert feature.read() is values
    assert (feature.count(), feature.size(), feature.metadata()) == (9, shape[1:], {})


def test_contiguous_memory_is_shared_and_other_memory_is_copied():
    in_c_order, in_fortran_order = np.zeros((2, 3)), np.zeros((2, 3), order="F")
    shared, copied = gb.TorchBasedFeature(in_c_order), gb.TorchBasedFeature(torch.from_numpy(in_fortran_order))
    in_c_order[1, 1] = in_fortran_order[1, 1] = 7
    assert (shared.read()[1, 1], copied.read()[1, 1]) == (7, 0)
    assert copied.read().is_contiguous()


def test_a_read_only_map_is_shared_and_never_written(tmp_path):
    np.save(tmp_path / "x.npy", table().numpy())
    feature = gb.TorchBasedFeature(np.load(tmp_path / "x.npy", mmap_mode="r"))
    np.load(tmp_path / "x.npy", mmap_mode="r+")[0] = -1
    feature.read().zero_()
    assert feature.read(torch.tensor([0, 1])).tolist() == [[-1] * 3, [3, 4, 5]]
    with pytest.raises(ValueError, match="read-only"):
        feature.update(torch.zeros(1, 3), torch.tensor([0]))


def test_gradients_reach_a_learned_table():
    weights = torch.nn.Parameter(table())
    gb.TorchBasedFeature(weights).read(torch.tensor([1, 1, 3])).sum().backward()
    assert weights.grad[:, 0].tolist() == [0, 2, 0, 1]


@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_an_id_out_of_range_is_named_and_never_wraps_round(bad):
    feature, ids = gb.TorchBasedFeature(table()), torch.tensor([0, bad])
    with pytest.raises(IndexError, match=f"{bad} is out of range.*0 to 3"):
        feature.read(ids)
    with pytest.raises(IndexError, match=f"{bad} is out of range"):
        feature.update(torch.zeros(2, 3), ids)
    assert torch.equal(feature.read(), table())


def test_update_by_id_is_in_place_and_without_ids_replaces():
    values = table()
    feature = gb.TorchBasedFeature(values, {"unit": "m"})
    feature.update(torch.ones(1, 3), torch.tensor([2]))
    assert values[2].tolist() == [1, 1, 1]
    feature.update(torch.zeros(7, 2, 2))
    assert (feature.count(), feature.size(), feature.metadata()) == (7, (2, 2), {"unit": "m"})
    assert values[2].tolist() == [1, 1, 1]


WRAPPERS = [gb.TorchBasedFeature, lambda values: gb.cpu_cached_feature(gb.TorchBasedFeature(values), 999)]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("view", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("part", "ids"), [(np.s_[1:4], [2, 3, 4]), (np.s_[::2], [2, 4, 0]), (np.s_[3:], [5, 4, 3])])
def test_update_from_a_view_of_the_table(wrap, view, part, ids):
    values, expected = np.arange(12.0).reshape(6, 2), np.arange(12.0).reshape(6, 2)
    expected[ids] = expected[part].copy()
    wrap(values).update(view(values[part]), torch.tensor(ids))
    assert np.array_equal(values, expected)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_update_at_ids_that_are_a_view_of_the_table(wrap):
    values = torch.tensor([1, 2, 0])
    feature = wrap(values)
    feature.read(torch.arange(3))
    feature.update(torch.tensor([70, 80, 90]), values)
    assert feature.read(torch.arange(3)).tolist() == [90, 70, 80]


@pytest.mark.parametrize("kind", ["plain", "strided rows", "learned", "inference"])
def test_a_repeated_id_gets_its_last_row(kind):
    ids, rows = torch.arange(20_000) % 50, torch.arange(20_000.0)[:, None].expand(-1, 64)
    rows, threads = rows if kind == "strided rows" else rows.contiguous(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.inference_mode(kind == "inference"), torch.no_grad():
            for _ in range(20):
                values = torch.zeros(50, 64, requires_grad=kind == "learned")
                gb.TorchBasedFeature(values).update(rows, ids)
                assert torch.equal(values, rows[-50:])
    finally:
        torch.set_num_threads(threads)


def test_autograd_hears_of_an_update():
    values, weight = table(), torch.ones(1, requires_grad=True)
    loss = (values * weight).sum()
    gb.TorchBasedFeature(values).update(torch.zeros(1, 3), torch.tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_bad_input_is_refused():
    feature = gb.TorchBasedFeature(table())
    for value in (torch.zeros(2, 3), torch.zeros(1, 2), torch.zeros(3)):
        with pytest.raises(AssertionError, match=r"must have shape \(1, 3\)"):
            feature.update(value, torch.tensor([0]))
    with pytest.raises(TypeError, match="torch.int64"):
        feature.update(torch.zeros(1, 3).long(), torch.tensor([0]))
    with pytest.raises(AssertionError, match="one dimension"):
        feature.read(torch.zeros(1, 1).long())
    with pytest.raises(TypeError, match="integers"):
        feature.read(torch.tensor([True, False, True, True]))
    for value in (torch.tensor(1.0), table().to_sparse(), "x.npy", None):
        with pytest.raises(AssertionError, match="A feature must be"):
            gb.TorchBasedFeature(value)


def test_to_returns_a_copy():
    store = gb.BasicFeatureStore({("node", None, "x"): table()})
    moved = store.to("meta")
    assert moved.read("node", None, "x").is_meta and store.read("node", None, "x").is_cpu
    assert not store.is_pinned()


@pytest.mark.cuda
@pytest.mark.parametrize("home", ["cpu", "cuda", "pinned"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_rows_are_on_the_device_of_the_ids(home, device):
    feature, ids = gb.TorchBasedFeature(table()).to(home), torch.tensor([3, 1], device=device)
    assert feature.is_pinned() == (home == "pinned")
    assert torch.equal(feature.read(ids), table().to(device)[ids])
    feature.update(torch.zeros(2, 3, device=device), ids)
    assert not feature.read(ids).any()
    assert feature.pin_memory_() is feature and feature.is_pinned()


def test_a_store_passes_everything_on_to_its_features():
    node, edge = ("node", "user", "x"), ("edge", "user:likes:item", "w")
    store = gb.BasicFeatureStore({node: gb.TorchBasedFeature(table(), {"a": 1})})
    store[gb.FeatureKey("edge", ("user", "likes", "item"), "w")] = np.arange(5)
    assert (len(store), store.keys()) == (2, [node, edge])
    assert store.keys()[1].type == "user:likes:item"
    assert node in store and ("node", None, "x") not in store
    assert (store.size(*node), store.count(*node), store.metadata(*node)) == ((3,), 4, {"a": 1})
    store.update(*edge, torch.tensor([9]), torch.tensor([1]))
    assert store.read("edge", ("user", "likes", "item"), "w").tolist() == [0, 9, 2, 3, 4]
    assert store[edge].read(torch.tensor([1])).tolist() == [9]


def test_a_store_refuses_bad_keys_and_values():
    with pytest.raises(KeyError, match=r"no \('node', None, 'y'\).*\('node', None, 'x'\)"):
        gb.BasicFeatureStore({("node", None, "x"): table()}).read("node", None, "y")
    with pytest.raises(ValueError, match=r"\(domain, type, name\)"):
        gb.BasicFeatureStore({"x": table()})
    with pytest.raises(ValueError, match="'nodes'"):
        gb.BasicFeatureStore({("nodes", None, "x"): table()})
    with pytest.raises(TypeError, match="a list"):
        gb.BasicFeatureStore({("node", None, "x"): [1, 2]})


def test_the_base_classes_name_what_a_subclass_lacks():
    for call in (gb.Feature().read, gb.Feature().size, gb.Feature().count, gb.FeatureStore().keys):
        with pytest.raises(NotImplementedError, match=f"{call.__name__}"):
            call()
    assert gb.Feature().metadata() == {}


@pytest.mark.parametrize("kind", ["memory", "disk", "cached"])
def test_read_async_yields_its_stages_and_then_the_rows_or_the_error(kind, tmp_path):
    np.save(tmp_path / "x.npy", table().numpy())
    feature = gb.TorchBasedFeature(table()) if kind == "memory" else gb.DiskBasedFeature(tmp_path / "x.npy")
    feature = gb.cpu_cached_feature(feature, 24) if kind == "cached" else feature
    ids = torch.tensor([3, 0, 3])
    stages = list(feature.read_async(ids))
    ids.zero_()
    assert len(stages) == feature.read_async_num_stages(ids.device)
    assert torch.equal(stages[-1].wait(), table()[[3, 0, 3]])
    *_, failed = feature.read_async(torch.tensor([4]))
    with pytest.raises(IndexError, match="4 is out of range"):
        failed.wait()


def test_read_async_of_a_users_feature_stays_on_the_callers_thread():
    class Where(gb.TorchBasedFeature):
        def read(self, ids=None):
            return threading.get_ident()

    *_, last = Where(table()).read_async(torch.tensor([0]))
    assert last.wait() == threading.get_ident()


def test_a_store_iterates_over_its_keys():
    assert list(gb.BasicFeatureStore({("node", None, "x"): table()})) == [("node", None, "x")]


def test_rows_can_be_updated_from_the_table_itself():
    feature = gb.TorchBasedFeature(table())
    feature.update(feature.read()[:3], torch.tensor([1, 2, 3]))
    assert torch.equal(feature.read(), table()[[0, 0, 1, 2]])


@pytest.mark.parametrize("device", [torch.float16, "gpu", None])
def test_only_a_device_can_be_moved_to(tmp_path, device):
    gb.numpy_save_aligned(tmp_path / "x.npy", torch.eye(2).numpy())
    features = (
        gb.TorchBasedFeature(torch.eye(2)),
        gb.SparseFeature(torch.eye(2)),
        gb.DiskBasedFeature(tmp_path / "x.npy"),
    )
    for movable in (*features, gb.BasicFeatureStore({}), gb.from_edges(([0], [1]))):
        with pytest.raises((TypeError, ValueError), match="device must"):
            movable.to(device)
