"""Every kind of pipeline that padding must serve, small and seeded."""

import itertools

import numpy as np
import torch

import gbpipes as gb
from tests.support import assert_same

COUNTS = {"u": 120, "i": 80}
EDGE_TYPES = ("u:f:u", "u:b:i", "i:r:u")
WIDTH = 5


class World:
    """A random multigraph, typed or not, whose features are never 0."""

    def __init__(self, typed, seed=0, edges_per_type=500):
        self.typed, self.rng = typed, np.random.default_rng(seed)
        self.counts = COUNTS if typed else {None: 200}
        self.edges = {key: self.pairs(key, edges_per_type) for key in (EDGE_TYPES if typed else [None])}
        for pairs in self.edges.values():
            pairs[-50:] = pairs[:50]  # parallel edges
        edges = self.spelled({key: pairs.T for key, pairs in self.edges.items()})
        self.graph = gb.from_edges(edges, self.spelled(self.counts))
        self.x = {key: self.floats(count, WIDTH) for key, count in self.counts.items()}
        self.w = {key: self.floats(edges_per_type, 2) for key in self.edges}
        tables = {("node", key, "x"): x for key, x in self.x.items()} | {("edge", k, "w"): w for k, w in self.w.items()}
        self.store = gb.BasicFeatureStore({key: gb.TorchBasedFeature(table) for key, table in tables.items()})

    def floats(self, *shape):
        return torch.from_numpy(self.rng.random(shape) + 0.1).float()

    def pairs(self, key, count):
        ends = key.split(":")[::2] if key else [None, None]
        return torch.from_numpy(np.stack([self.rng.integers(self.counts[end], size=count) for end in ends], 1))

    def spelled(self, values):
        return values if self.typed else values[None]

    def items(self, task, old=False, count=23):
        """``count`` labelled nodes, or links, of each of up to two types."""
        sets = {}
        for key in self.counts if task == "nodes" else list(self.edges)[:2]:
            if task == "nodes":
                ids = torch.from_numpy(self.rng.permutation(self.counts[key])[:count])
                sets[key] = gb.ItemSet((ids, ids % 3), names=("seed_nodes" if old else "seeds", "labels"))
            else:
                sets[key] = gb.ItemSet(self.edges[key][:count], names="node_pairs" if old else "seeds")
        return gb.HeteroItemSet(sets) if self.typed else sets[None]

    def sampled(self, items, task, batch_size=10, shuffle=False, **options):
        return self.sampling(gb.ItemSampler(items, batch_size, shuffle=shuffle, seed=1), task, **options)

    def sampling(self, pipe, task, fanouts=(3, 2), **options):
        """The stages for one of `TASKS`."""
        if task == "negatives before":
            pipe = pipe.sample_uniform_negative(self.graph, 2)
        pipe = pipe.sample_neighbor(self.graph, list(fanouts), **options)
        if task == "negatives after":
            pipe = pipe.sample_uniform_negative(self.graph, 2)
        return pipe if task == "nodes" else pipe.exclude_seed_edges()

    def fetched(self, pipe):
        keys = (self.spelled({key: [name] for key in table}) for name, table in (("x", self.x), ("w", self.w)))
        return pipe.fetch_feature(self.store, *keys)


TASKS = ("nodes", "links", "negatives before", "negatives after")
KINDS = [*itertools.product(("untyped", "typed"), TASKS, ("final", "old"))]


def pipeline(typing="untyped", task="nodes", dialect="final", seed=0, count=23, **options):
    """A world, and a function that builds the same sampling pipe on it each time."""
    world = World(typing == "typed", seed)
    items = world.items(task, dialect == "old", count)
    return world, lambda: world.sampled(items, task, **options)


def typed(value):
    return value if isinstance(value, dict) else {None: value}


def ends(edge_type):
    return (None, None) if edge_type is None else gb.etype_str_to_tuple(edge_type)[::2]


def signature(batch):
    """All that a compiler specialises on."""
    leaves, structure = torch.utils._pytree.tree_flatten(batch)
    return structure, [(leaf.shape, leaf.dtype, leaf.stride()) if torch.is_tensor(leaf) else leaf for leaf in leaves]


def check_layout(batch, plain):
    """``batch`` is ``plain``, padded as the manual says."""
    assert_same(batch.unpad(), plain)
    first = {key: int(ids[0]) if len(ids) else 0 for key, ids in typed(plain.input_nodes).items() if ids is not None}
    _check_seeds(batch, plain, first)
    outer = batch.input_nodes_mask
    for i, (layer, real) in enumerate(zip(batch.sampled_subgraphs or (), plain.sampled_subgraphs or ())):
        assert_same(layer.rows_mask, outer)
        outer = layer.columns_mask
        for name, masks in ("original_row_node_ids", layer.rows_mask), ("original_column_node_ids", outer):
            for key, ids in typed(getattr(layer, name)).items():
                _check_prefix(ids, typed(getattr(real, name))[key], typed(masks)[key], first[key])
                assert not typed(masks)[key][-1]
        for key, csc in typed(layer.sampled_csc).items():
            _check_edges(csc, typed(real.sampled_csc)[key], layer, key)
        for key, rows in batch.edge_features[i].items() if batch.edge_features else ():
            _check_prefix(rows, plain.edge_features[i][key], typed(layer.edges_mask)[_type_of(key)], 0)
    for key, ids in typed(batch.input_nodes).items() if first else ():
        _check_prefix(ids, typed(plain.input_nodes)[key], typed(batch.input_nodes_mask)[key], first[key])
    for key, rows in (batch.node_features or {}).items():
        _check_prefix(rows, plain.node_features[key], typed(batch.input_nodes_mask)[_type_of(key)], 0)


def _type_of(feature_key):
    return feature_key[0] if isinstance(feature_key, tuple) else None


def _check_prefix(padded, real, mask, fill):
    assert torch.equal(mask, torch.arange(len(padded)) < len(real))
    assert torch.equal(padded[: len(real)], real) and (padded[len(real) :] == fill).all()


def _check_edges(csc, real, layer, key):
    rows, columns = typed(layer.rows_mask)[ends(key)[0]], typed(layer.columns_mask)[ends(key)[1]]
    mask, degrees = typed(layer.edges_mask)[key], csc.indptr.diff()
    assert csc.indptr[0] == 0 and csc.indptr[-1] == len(csc.indices) and (degrees >= 0).all()
    assert len(degrees) == len(columns) and (csc.indices >= 0).all()
    assert torch.equal(mask, torch.arange(len(csc.indices)) < len(real.indices))
    assert torch.equal(rows[csc.indices], mask) and torch.equal(columns[gb.expand_indptr(csc.indptr)], mask)
    for loads in degrees[~columns], csc.indices.bincount(minlength=len(rows))[~rows]:
        assert loads.max() - loads.min() <= 1


def _check_seeds(batch, plain, first):
    last = batch.sampled_subgraphs[-1] if batch.sampled_subgraphs else None
    for key, seeds in typed(batch.seeds).items():
        mask, real = typed(batch.seeds_mask)[key], typed(plain.seeds).get(key, seeds[:0])
        given = typed(plain.seeds_mask).get(key)
        assert torch.equal(seeds[mask], real if given is None else real[given])
        if seeds.ndim == 1:
            assert last is None or torch.equal(mask, typed(last.columns_mask)[key])
            assert not first or (seeds[~mask] == first[key]).all()
        elif last is not None:
            rows = typed(batch.compacted_seeds)[key]
            for i, end in enumerate(gb.seed_type_str_to_ntypes(key, seeds.shape[1]) if key else [None, None]):
                assert torch.equal(typed(last.original_column_node_ids)[end][rows[:, i]].long(), seeds[:, i].long())
                assert typed(last.columns_mask)[end][rows[:, i]].sum() == len(real)
        if batch.labels is not None:
            labels = typed(batch.labels)[key][len(real) :]
            assert (labels.isnan() if labels.is_floating_point() else labels == -100).all()
        if batch.indexes is not None:
            assert mask[typed(batch.indexes)[key]].sum() == len(real)
