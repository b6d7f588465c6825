"""The benchmarks' inputs, as NumPy arrays, so that every library's environment can read the same ones."""

import gzip
from pathlib import Path

import numpy as np

PRODUCTS_NODES = 2_449_029
COMMUNITY = 5_000
FEATURES = 100
SALES = 5_000_000
LATEST = 1_000_000


def products_like(scale=1.0):
    """CSC offsets and sources with the size of ogbn-products, times ``scale``.

    In-degrees are log-normal (median 26, mean 50.6). Sources are drawn in proportion to degree, 90% of them from
    the destination's community of 5,000, and node IDs say nothing of community.
    """
    rng = np.random.default_rng(0)
    count = int(PRODUCTS_NODES * scale)
    degrees = np.rint(rng.lognormal(np.log(26), np.sqrt(2 * np.log(50.6 / 26)), count)).astype(np.int64)
    indptr = np.concatenate([[0], degrees.cumsum()])
    by_community = rng.permutation(count).astype(np.int32)
    community = np.empty(count, np.int64)
    community[by_community] = np.arange(count) // COMMUNITY
    stubs = np.repeat(by_community, degrees[by_community])  # each node once for each unit of degree
    bounds = np.concatenate([[0], np.bincount(community, degrees).cumsum()]).astype(np.int64)
    indices = np.empty(indptr[-1], np.int32)
    for first in range(0, count, 100_000):
        last = min(first + 100_000, count)
        home = np.repeat(community[first:last], degrees[first:last])
        inside = rng.random(len(home)) < 0.9
        low, high = np.where(inside, bounds[home], 0), np.where(inside, bounds[home + 1], len(stubs))
        indices[indptr[first] : indptr[last]] = stubs[low + (rng.random(len(home)) * (high - low)).astype(np.int64)]
    return indptr.astype(np.int32), indices


def destinations(indptr):
    """The column of each edge."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def _products(scale):
    return dict(zip(("indptr", "indices"), products_like(scale)))


def _features(scale):
    return {"features": np.random.default_rng(1).random((int(PRODUCTS_NODES * scale), FEATURES), np.float32)}


def _typed(scale):
    """Nodes in two types by halves of the IDs, and an edge type for each pair of those."""
    indptr, indices = products_like(scale)
    columns, half = destinations(indptr).astype(np.int64), (len(indptr) - 1) // 2
    indices = indices[np.argsort(2 * columns + (indices >= half), kind="stable")]
    return {"indptr": indptr, "indices": indices, "types": (2 * (indices >= half) + (columns >= half)).astype(np.uint8)}


def _attributed(scale):
    """With uniform weights, and uniform times that rise within each column."""
    indptr, indices = products_like(scale)
    rng = np.random.default_rng(2)
    times = np.sort(destinations(indptr) * np.int64(LATEST) + rng.integers(LATEST, size=len(indices))) % LATEST
    return {"indptr": indptr, "indices": indices, "weights": 1 - rng.random(len(indices), np.float32), "times": times}


def _sales(scale):
    """A table of sales in no order, each with a customer, a product and a time. A few products have most of them."""
    rng, count = np.random.default_rng(4), int(SALES * scale)
    products = rng.permutation(count // 200)[((count // 200) ** rng.random(count)).astype(np.int64) - 1]
    columns = {"customer": rng.integers(count // 20, size=count), "product": products}
    return {name: ids.astype(np.int32) for name, ids in columns.items()} | {"time": rng.integers(LATEST, size=count)}


def _slashdot(data):
    with gzip.open(Path(data) / "soc-Slashdot0902" / "soc-Slashdot0902.txt.gz") as file:
        sources, targets = np.loadtxt(file, np.int32).T
    indptr = np.concatenate([[0], np.bincount(targets, minlength=sources.max() + 1).cumsum()]).astype(np.int32)
    return {"indptr": indptr, "indices": sources[np.argsort(targets, kind="stable")]}


_MAKERS = {"products": _products, "features": _features, "typed": _typed, "attributed": _attributed, "sales": _sales}


def prepare(cache, name, scale, data=None):
    """The folder that holds an input's arrays, made if need be."""
    folder = Path(cache) / (name if name == "slashdot" else f"{name}-{scale:g}")
    if not folder.is_dir():
        partial = folder.with_name(folder.name + ".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for key, array in (_slashdot(data) if name == "slashdot" else _MAKERS[name](scale)).items():
            np.save(partial / f"{key}.npy", array)
        partial.rename(folder)
    return folder


def load(*folders):
    """The arrays of prepared inputs, read into memory."""
    return {path.stem: np.load(path) for folder in folders for path in Path(folder).glob("*.npy")}
