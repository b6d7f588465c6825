import io
import os
import pickle

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.features import disk

VALUES = np.arange(24).reshape(4, 3, 2)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    return tmp_path / "x.npy"


def store_of(path, **fields):
    fields = {"domain": "node", "name": "x", "format": "numpy", "path": str(path), **fields}
    return gb.TorchBasedFeatureStore([gb.OnDiskFeatureData(**fields)])


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "f4", "c8", "u2", "u8", ">f4", ">i8"])
@pytest.mark.parametrize("shape", [(50,), (50, 3, 2), (50, 0), (50, 1500)])
def test_rows_are_those_of_the_file(dtype, shape, tmp_path):
    rng = np.random.default_rng(0)
    values, ids = rng.integers(200, size=shape).astype(dtype), rng.integers(50, size=70)
    np.save(tmp_path / "x.npy", values)
    feature = gb.DiskBasedFeature(tmp_path / "x.npy", {"a": 1}, num_threads=2)
    assert feature.read(torch.from_numpy(ids)).tolist() == values[ids].tolist()
    assert feature.read(torch.arange(0)).shape == (0, *shape[1:])
    assert feature.read().tolist() == values.tolist()
    assert (feature.count(), feature.size(), feature.metadata()) == (50, shape[1:], {"a": 1})


@pytest.mark.parametrize("save", [np.save, gb.numpy_save_aligned])
@pytest.mark.parametrize("dtype", ["f8", "u2", "u8", ">f4", ">i2"])
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_a_file_of_no_data_has_the_dtype_of_one_with_some(save, dtype, shape, tmp_path):
    save(tmp_path / "empty.npy", np.zeros(shape, dtype))
    save(tmp_path / "full.npy", np.zeros((2, 3), dtype))
    empty, full = (gb.DiskBasedFeature(tmp_path / name) for name in ("empty.npy", "full.npy"))
    for rows in (empty.read(), empty.read(torch.arange(shape[0]))):
        assert (rows.shape, rows.dtype) == (shape, full.read().dtype)


def test_paths_may_start_at_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    gb.numpy_save_aligned("~/x", VALUES)
    torch.save(torch.from_numpy(VALUES), tmp_path / "x.pt")
    stores = store_of("~/x.npy"), store_of("~/x.npy", in_memory=False), store_of("~/x.pt", format="torch")
    for feature in (gb.DiskBasedFeature("~/x.npy"), *(store["node", None, "x"] for store in stores)):
        assert feature.read().tolist() == VALUES.tolist()
    graph = gb.from_edges(([0], [1]))
    graph.save("~")
    assert gb.load_dataset("~").dataset_name == tmp_path.name
    assert gb.layerwise_inference(graph, torch.ones(2), [lambda _, x: x], spill_to="~").tolist() == [1, 1]


def test_a_disk_feature_is_read_only_and_stays_where_it_is(path):
    feature = gb.DiskBasedFeature(path, {"a": 1})
    with pytest.raises(NotImplementedError, match="read_into_memory"):
        feature.update(torch.zeros(4, 3, 2))
    for move in (lambda: feature.to("cuda"), feature.pin_memory_):
        with pytest.warns(gb.GBWarning, match="stays on disk"):
            assert move() is feature
    loaded = feature.read_into_memory()
    loaded.read().zero_()
    assert (type(loaded), loaded.metadata()) == (gb.TorchBasedFeature, {"a": 1})
    assert feature.read().tolist() == np.load(path).tolist() == VALUES.tolist()


def test_bad_ids_and_files_are_refused(path):
    feature = gb.DiskBasedFeature(path)
    for bad in (4, -1):
        with pytest.raises(IndexError, match=f"{bad} is out of range"):
            feature.read(torch.tensor([bad]))
    os.truncate(path, 140)
    with pytest.raises(OSError, match="x.npy has been cut short"):
        feature.read(torch.tensor([3]))
    with pytest.raises(ValueError, match="x.npy is not a whole .npy file"):
        gb.DiskBasedFeature(path)
    for values, message in ((np.asfortranarray(VALUES), "Fortran"), (["a"], "numbers"), ([{}], "numbers")):
        np.save(path, values)
        with pytest.raises(AssertionError, match=message):
            gb.DiskBasedFeature(path)


@pytest.mark.skipif(os.name != "posix", reason="needs madvise")
def test_rows_are_requested_ahead_only_while_reads_reach_the_disk(path, monkeypatch):
    requests, counts = [], iter([0, 5, 5, 5, 5, 9, 9, 9])
    monkeypatch.setattr(disk, "request_rows", lambda table, ids: requests.append(int(ids)))
    monkeypatch.setattr(disk, "disk_reads", lambda: next(counts))
    feature = gb.DiskBasedFeature(path)
    for row in range(4):
        feature.read(torch.tensor([row]))
    assert requests == [0, 1, 3]


def test_a_pickle_holds_the_path_and_not_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(100_000))
    pickled = pickle.dumps(gb.DiskBasedFeature("x.npy"))
    monkeypatch.chdir(tmp_path.parent)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).read(torch.tensor([77_777])).tolist() == [77_777]


@pytest.mark.parametrize("file_format", ["numpy", "torch"])
def test_a_store_loads_records_and_makes_metadata_of_their_extra_fields(path, file_format):
    if file_format == "torch":
        torch.save(torch.from_numpy(VALUES), path)
    store = store_of(path, format=file_format, domain="edge", type="a:r:b", unit="m")
    path.unlink()
    assert store.keys() == [("edge", "a:r:b", "x")]
    assert store.read("edge", "a:r:b", "x").tolist() == VALUES.tolist()
    assert store.metadata("edge", "a:r:b", "x") == {"unit": "m"}


def test_a_mapped_feature_has_the_methods_of_both_dialects(path):  # C18
    feature = store_of(path, in_memory=False)["node", None, "x"]
    assert isinstance(feature, gb.DiskBasedFeature)
    feature.update(torch.zeros(1, 3, 2).long(), torch.tensor([2]))
    assert not np.load(path)[2].any() and not feature.read(torch.tensor([2])).any()
    assert feature.read_into_memory().read().tolist() == np.load(path).tolist()

    before = path.read_bytes()
    feature.update(torch.ones(9, 1))
    feature.update(torch.zeros(1, 1), torch.tensor([8]))
    assert pickle.loads(pickle.dumps(feature)).read(torch.tensor([0, 8])).tolist() == [[1], [0]]
    assert path.read_bytes() == before


@pytest.mark.parametrize("in_store", [True, False])
def test_update_from_another_map_of_the_file(path, in_store):
    writable = gb.TorchBasedFeature(np.load(path, mmap_mode="r+"))
    feature = store_of(path, in_memory=False)["node", None, "x"] if in_store else writable
    feature.update(np.load(path, mmap_mode="c")[:3], torch.tensor([1, 2, 3]))
    assert np.array_equal(np.load(path), VALUES[[0, 0, 1, 2]])


def test_an_update_never_goes_to_another_file_of_the_same_name(path):
    feature = store_of(path, in_memory=False)["node", None, "x"]
    path.unlink()
    np.save(path, VALUES)
    with pytest.raises(OSError, match="has been replaced"):
        feature.update(torch.zeros(1, 3, 2).long(), torch.tensor([2]))


def test_mapping_never_opens_the_file_for_writing(path, monkeypatch):  # T26
    modes, real_open = [], open
    monkeypatch.setattr("builtins.open", lambda file, mode="r": modes.append(mode) or real_open(file, mode))
    store_of(path, in_memory=False)
    monkeypatch.undo()
    assert set(modes) == {"rb"}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_store_refuses_bad_records_and_runs_no_pickle(path, tmp_path):  # T27
    with pytest.raises(AssertionError, match="in_memory"):
        store_of(path, format="torch", in_memory=False)
    with pytest.raises(ValueError, match="x.npy is not a whole torch file"):
        store_of(path, format="torch")
    with pytest.raises(ValueError, match="listed twice"):
        gb.TorchBasedFeatureStore([gb.OnDiskFeatureData(domain="node", name="x", format="numpy", path=path)] * 2)
    with pytest.raises(TypeError, match="BasicFeatureStore"):
        gb.TorchBasedFeatureStore({("node", None, "x"): torch.zeros(1)})
    torch.save(Trap(tmp_path / "ran"), path)
    with pytest.raises(ValueError, match="only a tensor"):
        store_of(path, format="torch")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("values", [VALUES, VALUES.T, VALUES[:, 1], np.float32(3), [True], np.zeros(2, "i4, f8")])
def test_numpy_save_aligned(values, tmp_path):
    gb.numpy_save_aligned(tmp_path / "x", values)
    gb.numpy_save_aligned(buffer := io.BytesIO(), arr=values)
    loaded = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert (loaded.offset, loaded.dtype, loaded.flags.c_contiguous) == (4096, np.asarray(values).dtype, True)
    assert np.array_equal(loaded, values)
    assert buffer.getvalue() == (tmp_path / "x.npy").read_bytes()


def test_a_wide_dtype_that_torch_lacks_is_named(tmp_path):
    np.save(tmp_path / "x.npy", VALUES.astype(np.dtype("c16").newbyteorder()))
    with pytest.raises(TypeError, match=r"x\.npy has dtype .c16"):
        gb.DiskBasedFeature(tmp_path / "x.npy")
