"""Every kind of pipeline that padding must serve, small and seeded."""

import itertools

import numpy as np
import torch

import gbpipes as gb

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

    def sampled(self, items, task, batch_size=10, fanouts=(3, 2), shuffle=False, **options):
        """The task is "nodes", "links", "negatives before" or "negatives after"."""
        pipe = gb.ItemSampler(items, batch_size, shuffle=shuffle, seed=1)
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
