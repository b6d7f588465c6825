"""Programs that run unchanged on gbpipes and on GraphBolt, and whose results involve no random draw.

Each takes the library, the dialect and a generator of inputs. Inputs steer clear of GraphBolt's defects: seeds are
contiguous and of the graph's dtype, and every node type is a source. Run as a script, this file writes the real
GraphBolt's results: ``python scenarios.py old|final OUT.json``.
"""

import functools
import itertools
import json
import sys
import traceback
import warnings

import numpy as np
import torch

ROUNDS = 24
EDGE_TYPES = ("u:f:u", "u:b:i", "i:r:u", "s:o:i", "i:a:s")
REVERSES = {"u:f:u": "u:f:u", "u:b:i": "i:r:u", "i:r:u": "u:b:i"}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class World:
    """A random multigraph with loops and isolated nodes. The round's number decides its kind."""

    def __init__(self, gb, old, number):
        self.gb, self.old, self.rng = gb, old, np.random.default_rng(number)
        self.typed, self.dtype = bool(number & 1), torch.int32 if number & 2 else torch.int64
        self.counts = {name: int(self.rng.integers(4, 25)) for name in ("uis" if self.typed else [None])}
        self.edge_types = EDGE_TYPES if self.typed else (None,)
        self.edges = {name: self.pairs(name, int(self.rng.integers(1, 70))) for name in self.edge_types}

    def coin(self):
        return bool(self.rng.integers(2))

    def ids(self, bound, *shape):
        return torch.tensor(self.rng.integers(bound, size=shape), dtype=self.dtype)

    def times(self, count):
        return self.ids(12, count).long()

    def ends(self, edge_type):
        return edge_type.split(":")[::2] if self.typed else [None, None]

    def pairs(self, edge_type, count):
        return torch.stack([self.ids(self.counts[end], count) for end in self.ends(edge_type)], 1)

    def some(self, names):
        """A random selection that is not empty, in random order."""
        names = list(names)
        return [names[i] for i in self.rng.permutation(len(names))[: self.rng.integers(1, len(names) + 1)]]

    def spelled(self, values):
        return values if self.typed else values[None]

    def nodes(self, distinct=False):
        nodes = {name: self.ids(self.counts[name], int(self.rng.integers(1, 9))) for name in self.some(self.counts)}
        return {name: ids.unique().flip(0) if distinct else ids for name, ids in nodes.items()}

    def links(self):
        """Some true edges and some random pairs."""
        return {name: torch.cat([self.edges[name][:4], self.pairs(name, 3)]) for name in self.some(self.edge_types)}

    def graph(self, edge_ids=True):
        offsets = [0, *itertools.accumulate(self.counts.values())]
        first, rows = dict(zip(self.counts, offsets)), []
        for kind, (name, pairs) in enumerate(self.edges.items()):
            source, destination = (first[end] for end in self.ends(name))
            rows += [(d + destination, kind, i, s + source) for i, (s, d) in enumerate(pairs.tolist())]
        columns, kinds, places, sources = torch.tensor(sorted(rows), dtype=self.dtype).T.contiguous()
        indptr = torch.searchsorted(columns.long(), torch.arange(offsets[-1] + 1)).to(self.dtype)
        mask = self.ids(3, len(rows)) > 0
        attributes = {"mask": mask, "weight": mask * (1.0 + self.ids(5, len(rows))), "when": self.times(len(rows))}
        if edge_ids:
            attributes[self.gb.ORIGINAL_EDGE_ID] = places
        types = ()
        if self.typed:
            numbered = [{name: i for i, name in enumerate(names)} for names in (self.counts, self.edge_types)]
            types = torch.tensor(offsets, dtype=self.dtype), kinds, *numbered
        return self.gb.fused_csc_sampling_graph(
            indptr, sources, *types, node_attributes={"born": self.times(offsets[-1])}, edge_attributes=attributes
        )

    def fanout(self):
        """All or nothing of each type, so that there is no choice to make."""
        if self.typed and self.coin():
            return torch.tensor(self.rng.choice([-1, -1, 0, 500], len(self.edge_types)))
        return self.everything(-1 if self.coin() else 500)

    def everything(self, fanout=-1):
        """Given one fanout for several edge types, 2.3 files edges under the wrong types."""
        return torch.tensor([fanout] * (1 if self.old else len(self.edge_types)))

    def fanouts(self):
        return [self.fanout() for _ in range(self.rng.integers(1, 4))]

    def weights(self):
        return [None, None, "mask", "weight"][self.rng.integers(4)]

    def timed(self):
        return [("born", None), (None, "when"), ("born", "when")][self.rng.integers(3)]

    def source(self, columns, names, batch_size=5):
        sets = {key: self.gb.ItemSet(tuple(values), names=names) for key, values in columns.items()}
        items = (self.gb.ItemSetDict if self.old else self.gb.HeteroItemSet)(sets) if self.typed else sets[None]
        return self.gb.ItemSampler(items, batch_size)

    def node_source(self, distinct=False):
        columns = {key: (ids, self.times(len(ids))) for key, ids in self.nodes(distinct).items()}
        return self.source(columns, ("seed_nodes" if self.old else "seeds", "labels"))

    def link_source(self, timed=False):
        columns = {key: [pairs] for key, pairs in self.links().items()}
        names = ["node_pairs" if self.old else "seeds"]
        for end, name in enumerate(("negative_srcs", "negative_dsts")):
            if self.old and self.coin():
                names.append(name)
                for key, values in columns.items():
                    values.append(self.ids(self.counts[self.ends(key)[end]], len(values[0]), 2))
        if timed:
            names.append("timestamp")
            for values in columns.values():
                values.append(self.times(len(values[0])))
        return self.source(columns, tuple(names))

    def sampled(self, source, graph):
        stage = self.gb.LayerNeighborSampler if self.coin() else self.gb.NeighborSampler
        return stage(source, graph, self.fanouts(), False, self.weights(), bool(self.rng.integers(3)))

    def fields(self, pipe, *more):
        old = ("seed_nodes", "node_pairs", "negative_srcs", "negative_dsts", "compacted_node_pairs")
        old += ("compacted_negative_srcs", "compacted_negative_dsts", "negative_node_pairs", "node_pairs_with_labels")
        names = (*(old if self.old else ("seeds", "indexes", "compacted_seeds")), "labels", "input_nodes")
        return [{name: getattr(batch, name) for name in (*names, "sampled_subgraphs", *more)} for batch in pipe]


@scenario
def one_hop(w):
    graph, seeds = w.graph(), w.spelled(w.nodes())
    methods = graph.sample_neighbors, graph.sample_layer_neighbors
    return [method(seeds, w.fanout(), False, w.weights()) for method in methods], graph.num_nodes, graph.num_edges


@scenario
def all_with_replacement(w):
    return w.graph().sample_neighbors(w.spelled(w.nodes()), w.everything(), True, w.weights())


@scenario
def counts_of_partial_fanouts(w):
    graph, seeds, fanouts = w.graph(), w.spelled(w.nodes()), w.ids(4, len(w.edge_types)).long()
    methods = graph.sample_neighbors, graph.sample_layer_neighbors
    layers = [method(seeds, fanouts, replace, w.weights()).sampled_csc for method in methods for replace in (0, 1)]
    return [{name: csc.indptr for name, csc in layer.items()} if w.typed else layer.indptr for layer in layers]


@scenario
def in_subgraph(w):
    graph = w.graph()
    return graph.in_subgraph(w.spelled(w.nodes(True))), w.fields(w.node_source(True).sample_in_subgraph(graph))


@scenario
def node_batches(w):
    # Without edge IDs 2.3 gives None, where later versions and gbpipes give positions.
    return w.fields(w.sampled(w.node_source(), w.graph(edge_ids=not w.old or w.coin())))


@scenario
def link_batches(w):
    return w.fields(w.sampled(w.link_source(), w.graph()))


@scenario
def hyperlink_batches(w):
    if w.old and w.typed:
        return None
    seeds = torch.stack([w.ids(w.counts[name], 7) for name in (["u", "i", "i"] if w.typed else [None] * 3)], 1)
    pipe = w.sampled(w.source({"u:i:i" if w.typed else None: [seeds]}, ("seeds",)), w.graph())
    return [(batch.compacted_seeds, batch.input_nodes, batch.sampled_subgraphs) for batch in pipe]


@scenario
def excluded_seed_edges(w):
    options = {"include_reverse_edges": True, "reverse_etypes_mapping": REVERSES if w.typed else None}
    exclude = functools.partial(w.gb.exclude_seed_edges, **(options if w.coin() else {}))
    return w.fields(w.sampled(w.link_source(), w.graph()).transform(exclude))


@scenario
def negative_layout(w):
    columns = {key: [pairs] for key, pairs in w.links().items()}
    pipe = w.source(columns, ("node_pairs" if w.old else "seeds",)).sample_uniform_negative(w.graph(), 3)

    def each(view, value):
        return {key: view(part) for key, part in value.items()} if w.typed else view(value)

    if w.old:
        return [(b.node_pairs, b.negative_srcs, b.labels, each(torch.zeros_like, b.negative_dsts)) for b in pipe]
    return [(b.labels, b.indexes, each(lambda seeds: seeds[:, 0], b.seeds)) for b in pipe]


@scenario
def fetched_features(w):
    sizes = {"node": w.counts, "edge": {name: len(pairs) for name, pairs in w.edges.items()}}
    tables = {(domain, key, "x"): w.ids(99, n, 2).float() for domain in sizes for key, n in sizes[domain].items()}
    store = w.gb.BasicFeatureStore({key: w.gb.TorchBasedFeature(table) for key, table in tables.items()})
    keys = [w.spelled({key: ["x"] for key in w.some(sizes[domain])}) if w.coin() else None for domain in sizes]
    pipe = w.sampled(w.node_source(), w.graph()).fetch_feature(store, *keys)
    return w.fields(w.gb.DataLoader(pipe.copy_to("cpu")), "node_features", "edge_features")


@scenario
def temporal_hop(w):
    graph, seeds, (node_times, edge_times) = w.graph(), w.nodes(), w.timed()
    times, windows = (w.spelled({key: w.times(len(ids)) for key, ids in seeds.items()}) for _ in range(2))
    window = () if w.old else (windows if w.coin() else None,)
    rest = *window, w.weights(), node_times, edge_times
    return graph.temporal_sample_neighbors(w.spelled(seeds), times, w.fanout(), False, *rest)


@scenario
def temporal_batches(w):
    if w.old and w.typed:
        w.dtype = torch.int64  # 2.1 widens the rows of a hop, and then refuses them as seeds
    if w.coin() and (w.old or w.typed):  # 2.3 gives untyped pairs the wrong times
        source = w.link_source(timed=True)
    else:
        columns = {key: (ids, w.times(len(ids))) for key, ids in w.nodes().items()}
        source = w.source(columns, ("seed_nodes" if w.old else "seeds", "timestamp"))
    return w.fields(source.temporal_sample_neighbor(w.graph(), w.fanouts(), False, w.weights(), *w.timed()))


@scenario
def users_sampler(w):
    graph, gb = w.graph(), w.gb

    class OneHop(gb.SubgraphSampler):
        def sample_subgraphs(self, seeds, seeds_timestamp):
            hop = graph.sample_neighbors(seeds, w.everything())
            rows, edges = gb.unique_and_compact_csc_formats(hop.sampled_csc, seeds)
            return rows, [gb.SampledSubgraphImpl(edges, seeds, rows, hop.original_edge_ids)]

    return w.fields(OneHop(w.link_source() if w.coin() else w.node_source(True)))


@scenario
def compaction(w):
    seeds = {key: w.ids(1, 0) for key in w.counts} | w.nodes(True)
    times = w.spelled({key: w.times(len(ids)) for key, ids in seeds.items()})
    lists = w.spelled({key: [w.ids(30, 9), w.ids(30, 0), w.ids(30, 14)] for key in w.counts})
    seeds = w.spelled(seeds)
    edges = w.graph().sample_neighbors(seeds, w.everything()).sampled_csc
    return [
        w.gb.unique_and_compact(lists),
        w.gb.unique_and_compact_csc_formats(edges, seeds),
        w.gb.compact_csc_format(edges, seeds),
        w.gb.compact_csc_format(edges, seeds, times),
    ]


@scenario
def small_functions(w):
    indptr = w.graph().csc_indptr
    ids = w.ids(50, len(indptr) - 1)
    links = w.spelled({key: tuple(pairs.T) if w.old else pairs for key, pairs in w.links().items()})
    return [
        w.gb.add_reverse_edges(links, REVERSES if w.typed else None),
        w.gb.expand_indptr(indptr, torch.int64),
        w.gb.expand_indptr(indptr, node_ids=ids),
        w.gb.isin(ids, w.ids(50, 20)),
        w.gb.index_select(w.ids(9, 50, 3), ids),
    ]


@scenario
def item_sets(w):
    gb = w.gb
    sets = {key: gb.ItemSet((ids, ids * 2), names=("seeds", "labels")) for key, ids in w.nodes().items()}
    items = gb.ItemSetDict(sets) if w.typed else sets[None]
    count = len(items)
    indexes = [*range(-count, count), *(slice(a, b) for a in range(count) for b in range(a + 1, count + 2))]
    if not w.old:
        indexes += [slice(None, None, 2), w.ids(count, 6).long()]
    batches = [(b.seeds, b.labels) for b in gb.ItemSampler(items, 3, drop_last=w.coin())]
    return count, items.names, list(items), [items[index] for index in indexes], batches


@scenario
def dgl_graphs(w):
    import dgl

    edges = {tuple(name.split(":")) if name else ("_N", "_E", "_N"): tuple(p.T) for name, p in w.edges.items()}
    g = dgl.heterograph(edges, {name or "_N": count for name, count in w.counts.items()})
    for name in g.ntypes:
        g.nodes[name].data["born"] = w.times(g.num_nodes(name))
    graph = w.gb.from_dglgraph(g, w.coin(), w.coin())
    parts = ("csc_indptr", "indices", "node_type_offset", "type_per_edge", "node_type_to_id", "edge_type_to_id")
    return {name: getattr(graph, name) for name in (*parts, "node_attributes", "edge_attributes")}


@scenario
def dgl_blocks(w):
    def parts(block):
        nodes = [{name: (block.num_src_nodes(name), dict(block.srcnodes[name].data)) for name in block.srctypes}]
        nodes.append({name: (block.num_dst_nodes(name), dict(block.dstnodes[name].data)) for name in block.dsttypes})
        return nodes, {":".join(e): (block.edges(etype=e), dict(block.edges[e].data)) for e in block.canonical_etypes}

    return [[parts(block) for block in batch.blocks] for batch in w.sampled(w.node_source(), w.graph())]


def as_data(value, with_dtypes):
    """Tensors and records as JSON data."""
    if isinstance(value, torch.Tensor):
        return {"values": value.tolist(), "shape": list(value.shape), "dtype": with_dtypes and str(value.dtype)}
    if hasattr(value, "sampled_csc"):
        names = "sampled_csc", "original_row_node_ids", "original_column_node_ids", "original_edge_ids"
        value = {name: getattr(value, name) for name in names}
    elif hasattr(value, "indptr"):
        value = {"indptr": value.indptr, "indices": value.indices}
    if isinstance(value, dict):
        return {str(key): as_data(item, with_dtypes) for key, item in value.items()}
    return [as_data(item, with_dtypes) for item in value] if isinstance(value, (list, tuple)) else value


def run(gb, dialect, name, number):
    """One round of a scenario. GraphBolt widens int32 here and there, so dtypes count only on int64 graphs."""
    world = World(gb, dialect == "old", number)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return as_data(SCENARIOS[name](world), world.dtype == torch.int64)


def main(dialect, path):
    import dgl.graphbolt

    def attempt(name, number):
        try:
            return run(dgl.graphbolt, dialect, name, number)
        except Exception:
            return {"raised": traceback.format_exc()}

    torch.set_num_threads(1)  # the order in which 2.1 compacts depends on the timing of its threads
    results = {name: [attempt(name, number) for number in range(ROUNDS)] for name in SCENARIOS}
    with open(path, "w") as file:
        json.dump(results, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
