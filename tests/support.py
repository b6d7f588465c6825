"""Small graphs and comparisons that many tests share."""

import warnings

import numpy as np
import torch

import gbpipes as gb
from gbpipes.core.record import Record


def small_graph(**attributes):
    """In-neighbours: 0 <- 3, 1; 1 <- 4; 2 <- 0, 4; 3 <- none; 4 <- 2."""
    return gb.fused_csc_sampling_graph(torch.tensor([0, 2, 3, 5, 5, 6]), torch.tensor([3, 1, 4, 0, 4, 2]), **attributes)


def small_typed_graph(**attributes):
    """Two users and three items."""
    return gb.fused_csc_sampling_graph(
        torch.tensor([0, 2, 3, 5, 6, 6]),
        torch.tensor([1, 3, 2, 0, 1, 1]),
        torch.tensor([0, 2, 5]),
        torch.tensor([0, 2, 2, 1, 1, 1]),
        {"u": 0, "i": 1},
        {"u:f:u": 0, "u:b:i": 1, "i:r:u": 2},
        **attributes,
    )


def random_graph(num_nodes=200, num_edges=1500, seed=0, **options):
    return gb.from_edges(np.random.default_rng(seed).integers(num_nodes, size=(2, num_edges)), num_nodes, **options)


def random_typed_graph(users=120, items=80, edges_per_type=600, seed=0, **options):
    """The types of `small_typed_graph`, with random edges."""
    rng, counts = np.random.default_rng(seed), {"u": users, "i": items}
    edges = {
        name: tuple(rng.integers(counts[end], size=edges_per_type) for end in name.split(":")[::2])
        for name in ("u:f:u", "u:b:i", "i:r:u")
    }
    return gb.from_edges(edges, counts, **options)


def plain(value):
    """Nested records and tensors as dicts and lists, for comparing with literals."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, Record):
        return {name: plain(item) for name, item in vars(value).items() if item is not None}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def assert_same(actual, expected, path="batch"):
    """Equal in structure, dtypes, shapes and every value, NaNs included."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{path}: {m}")
    elif isinstance(expected, Record):
        assert type(actual) is type(expected), path
        assert_same(*({k: v for k, v in vars(r).items() if v is not None} for r in (actual, expected)), path)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), path
        for i, (left, right) in enumerate(zip(actual, expected)):
            assert_same(left, right, f"{path}[{i}]")
    else:
        assert actual == expected, path


def without_warnings(pipe):
    """The batches of one pass, in which a warning of gbpipes is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", gb.GBWarning)
        warnings.filterwarnings("ignore", "Unknown item name")
        return list(pipe)
