"""Small pipes whose batches and states must never change. Add cases and change none; `pin.py` stores their values."""

import json
import warnings
from functools import cache, partial
from itertools import product

import torch

import gbpipes as gb
from tests.compat import pinned_data as data
from tests.compat.pinned_data import BUYS, FOLLOWS, REVERSES, SOLD
from tests.compat.pinned_digests import describe, digest

CORRECTED = {
    name: fault
    for fault, names in {
        "Temporal LABOR reached only the oldest of repeated edges": (
            "temporal_labor-timed_nodes temporal_labor-timed_nodes-typed"
        ),
        "A link was excluded from the subgraphs of the batch's other links too": (
            "exclude_late_disjoint-links exclude_early_disjoint-links "
            "exclude_late_temporal-timed_links exclude_early_temporal-timed_links"
        ),
        "A layer's own attribute kept the rows of excluded edges": "attributes_exclude-links",
        "The flat form repeated a temporal seed's edges for each layer": "flat_temporal-timed_nodes",
        "A buffer hid an edge fetch from the sampler, so it raised": "no_edge_ids_buffer_fetch-old_nodes",
        "A packed epoch could be longer than the first": "packed_one_length-graphs",
    }.items()
    for name in names.split()
}
"""The cases in which the first release was wrong, and how. Their pins come from the code that corrected them."""

PIPES = {}
"""For each name, a function that returns the pipe's stages, from the source on."""

graph = cache(data.graph)
BOTH = (False, True)


class Setting:
    """The data of one case, and stages that are spelt differently on a typed graph."""

    def __init__(self, kind, typed, edge_ids):
        self.kind, self.typed, self.graph = kind, typed, graph(typed, edge_ids)

    def source(self):
        if self.kind == "graphs":
            return gb.ItemSampler(data.graph_set(self.typed), 5, shuffle=True, seed=1)
        return gb.ItemSampler(data.items(self.kind, self.typed), 5, shuffle=True, seed=1)


def add(name, kinds, *stages, typed=BOTH, edge_ids=True, source=Setting.source):
    """Add a case for each kind of seeds, typed and not. A stage is a function of the pipe so far and the setting."""

    def build(kind, is_typed):
        setting = Setting(kind, is_typed, edge_ids)
        chain = [source(setting)]
        for stage in stages:
            chain.append(stage(chain[-1], setting))
        return chain

    for kind, is_typed in product(kinds.split(), typed):
        key = f"{name}-{kind}" + "-typed" * is_typed
        assert key not in PIPES, key
        PIPES[key] = partial(build, kind, is_typed)


untyped, typed = partial(add, typed=[False]), partial(add, typed=[True])


def call(verb, *args, **options):
    return lambda pipe, _: getattr(pipe, verb)(*args, **options)


def on_graph(verb, *args, **options):
    return lambda pipe, setting: getattr(pipe, verb)(setting.graph, *args, **options)


def sampler(verb, fanouts=(2, 3), **options):
    return on_graph(verb, list(fanouts), **options)


neighbor, labor = partial(sampler, "sample_neighbor"), partial(sampler, "sample_layer_neighbor")
temporal = partial(sampler, "temporal_sample_neighbor", edge_timestamp_attr_name="time")
temporal_labor = partial(sampler, "temporal_sample_layer_neighbor", edge_timestamp_attr_name="time")
visits, walk = partial(sampler, "sample_random_walk_neighbor"), partial(on_graph, "sample_random_walk", 3, 2)
negative, pad = partial(on_graph, "sample_uniform_negative", 2), partial(call, "pad_to_fixed_size")


def reverses(setting):
    return {"include_reverse_edges": True, "reverse_etypes_mapping": REVERSES if setting.typed else None}


def exclude(pipe, setting):
    return pipe.exclude_seed_edges(**reverses(setting))


def exclude_by_transform(pipe, setting):
    return pipe.transform(partial(gb.exclude_seed_edges, **reverses(setting)))


def early(make, **options):
    return lambda pipe, setting: make(exclude_seed_edges=True, **reverses(setting), **options)(pipe, setting)


def fetch(pipe, setting, edges=True):
    node_keys, edge_keys = ["x", "age"], ["w"]
    if setting.typed:
        node_keys, edge_keys = {"user": ["x", "age"], "item": ["x"]}, {SOLD: ["w"], BUYS: ["w"]}
    return pipe.fetch_feature(data.store(setting.typed), node_keys, edge_keys if edges else None)


fetch_nodes = partial(fetch, edges=False)


def tight(policy):
    """Sizes that some batches pass."""

    def stage(pipe, setting):
        nodes, edges = ([30, 18, 14], [30, 16]) if setting.kind == "nodes" else ([41, 26, 11], [50, 28])
        if setting.typed:
            nodes, edges = ((18, 12, 6), (14, 10)) if setting.kind == "nodes" else ((23, 14, 11), (22, 18))
            nodes = [dict.fromkeys(data.COUNTS, count) for count in nodes]
            edges = [dict.fromkeys(data.TYPED_EDGES, count) for count in edges]
        seeds = None if "nodes" in setting.kind else dict.fromkeys((BUYS, FOLLOWS), 6) if setting.typed else 6
        return pipe.pad_to_fixed_size(gb.FixedSizes(nodes, edges, seeds), on_overflow=policy)

    return stage


# Users' code


def each(function, value):
    return {key: function(part) for key, part in value.items()} if isinstance(value, dict) else function(value)


def annotate(batch):
    batch.score = each(lambda ids: ids.float() / 2, batch.seeds)
    batch.nested = {"of_nodes": [each(lambda ids: ids + 1, batch.input_nodes)], "note": "text"}
    batch.prior = torch.arange(97)
    for layer in batch.sampled_subgraphs:
        layer.strength = each(lambda csc: csc.indices.float(), layer.sampled_csc)
    return batch


def draw(batch):
    batch.noise = torch.randint(1000, (97,), generator=gb.batch_generator())
    return batch


def rebuild(batch):
    return gb.MiniBatch(seeds=batch.seeds)


class OwnBatch(gb.MiniBatch):
    pass


class Draw(gb.MiniBatchTransformer):
    def __init__(self, datapipe):
        super().__init__(datapipe, draw, thread_safe=True)


class Twice(gb.Pipe):
    def __init__(self, datapipe):
        self.datapipe = datapipe

    def __iter__(self):
        for batch in self.datapipe:
            yield from (rebuild(batch), rebuild(batch))


class Foreign(torch.utils.data.IterDataPipe):
    def __init__(self, datapipe):
        self.datapipe = datapipe

    def __iter__(self):
        yield from self.datapipe


class OneHop(gb.SubgraphSampler):
    def __init__(self, datapipe, graph):
        super().__init__(datapipe)
        self.graph = graph

    def sample_subgraphs(self, seeds):
        layer = self.graph.sample_neighbors(seeds, torch.tensor([2]))
        rows, csc = gb.unique_and_compact_csc_formats(layer.sampled_csc, seeds)[:2]
        return rows, [gb.SampledSubgraphImpl(csc, seeds, rows, layer.original_edge_ids)]


class Staged(gb.SubgraphSampler):
    def sampling_stages(self, datapipe, graph):
        for fanout in 3, 2:
            datapipe = datapipe.sample_per_layer(graph.sample_neighbors, torch.tensor([fanout])).compact_per_layer(True)
        return datapipe


class InnerLayer(gb.NeighborSampler):
    def sample_subgraphs(self, seeds, seeds_timestamp=None):
        _, layers = super().sample_subgraphs(seeds, seeds_timestamp)
        return layers[-1].original_row_node_ids, layers[-1:]


class Plain(gb.NeighborSampler):
    pass


class LowIds(gb.NegativeSampler):
    def _sample_with_etype(self, seeds, etype=None):
        count = len(seeds[0] if isinstance(seeds, tuple) else seeds)
        return None, torch.randint(20, (count, self.negative_ratio), generator=gb.batch_generator())


def per_layer(method, deduplicate):
    def stage(pipe, setting):
        return pipe.sample_per_layer(getattr(setting.graph, method), torch.tensor([2])).compact_per_layer(deduplicate)

    return stage


# Sources

NODES, LINKS = "nodes old_nodes", "links pairs"
EVERY = f"{NODES} {LINKS} repeats old_repeats labelled_links hyperlinks pairs_dsts pairs_both"
add("source", "nodes pairs_both")
for name, options in {
    "ordered": {},
    "drop_last": {"shuffle": True, "drop_last": True},
    "shuffle_buffer": {"shuffle": True, "buffer_size": 10},
}.items():
    add(
        name,
        "nodes",
        neighbor(),
        source=lambda s, o=options: gb.ItemSampler(data.items(s.kind, s.typed), 5, seed=2, **o),
    )


def distributed(rank, setting, **options):
    items = data.graph_set() if setting.kind == "graphs" else data.items(setting.kind, setting.typed)
    return gb.DistributedItemSampler(items, 3, shuffle=True, seed=3, rank=rank, world_size=2, **options)


for rank in 0, 1:
    add(f"rank{rank}", "nodes", neighbor(), source=partial(distributed, rank))
    untyped(f"rank{rank}_even", "links graphs", source=partial(distributed, rank, even_steps=True))
    untyped(f"rank{rank}_drop", "nodes", labor(), pad(), source=partial(distributed, rank, drop_uneven_inputs=True))
untyped("iterable", "nodes", neighbor(), source=lambda s: gb.pipe(list(s.source()), seed=4))

# Samplers

add("neighbor", EVERY, neighbor())
add("labor", f"nodes {LINKS} old_repeats", labor())
add("no_edge_ids", f"{NODES} pairs", neighbor(), edge_ids=False)
untyped("no_edge_ids_fetch", NODES, neighbor(), fetch, edge_ids=False)
untyped("no_edge_ids_buffer_fetch", NODES, neighbor(), call("buffer"), fetch, edge_ids=False)
for name, options in {
    "all": {"fanouts": [0, -1]},
    "replace": {"replace": True},
    "weights": {"prob_name": "weight"},
    "weights_replace": {"prob_name": "weight", "replace": True},
    "mask": {"prob_name": "mask"},
    "copies": {"deduplicate": False},
    "disjoint": {"disjoint": True},
    "induced": {"induced": True},
    "induced_disjoint": {"induced": True, "disjoint": True},
    "out": {"direction": "out"},
}.items():
    add(f"neighbor_{name}", "nodes", neighbor(**options))
    untyped(f"labor_{name}", "nodes", labor(**options))
    if name in ("copies", "disjoint", "induced", "out"):
        add(f"neighbor_{name}", LINKS, neighbor(**options), fetch_nodes)
typed("fanout_by_type", "nodes", neighbor([torch.tensor([1, 2, 0, 3]), dict(zip(data.TYPED_EDGES, (2, 1, -1, 1)))]))
add("labor_layer_dependency", "nodes", labor(layer_dependency=True))
for count in 0, 3:
    untyped(f"labor_batch_dependency{count}", "nodes", labor(batch_dependency=count))
add("temporal", "timed_nodes timed_links old_timed_nodes", temporal())
add("temporal_labor", "timed_nodes", temporal_labor())
for name, options in {
    "window": {"window": 40},
    "last": {"strategy": "last"},
    "node_times": {"node_timestamp_attr_name": "born"},
    "weights": {"prob_name": "weight"},
    "disjoint": {"disjoint": True},
}.items():
    add(f"temporal_{name}", "timed_nodes", temporal(**options))
add("in_subgraph", f"{NODES} links", on_graph("sample_in_subgraph"))
WALKS = {"out": {}, "in": {"direction": "in"}, "weights": {"prob_name": "weight"}, "stop": {"stop_prob": 0.25}}
for name, options in WALKS.items():
    untyped(f"walk_{name}", "nodes", walk(**options))
    untyped(f"visits_{name}", "nodes", visits(**options))
PATHS = [[BUYS, SOLD], [SOLD, BUYS]]
typed("walk", "nodes", walk(metapath=PATHS))
typed("visits", "nodes", visits(metapath=PATHS))
untyped("visits", "links old_nodes", visits())
add("per_layer", f"{NODES} links", per_layer("sample_neighbors", True), per_layer("sample_layer_neighbors", False))
add("uncompacted", "nodes", lambda p, s: p.sample_per_layer(s.graph.sample_neighbors, torch.tensor([2])))
add("own_sample_subgraphs", f"nodes {LINKS}", lambda p, s: OneHop(p, s.graph))
add("own_sampling_stages", "nodes pairs", lambda p, s: Staged(p, s.graph), fetch)
add("own_neighbor", "nodes links", lambda p, s: InnerLayer(p, s.graph, [2, 2]))
untyped("own_plain", "links", lambda p, s: Plain(p, s.graph, [2, 2]), exclude, fetch, pad())
add("own_negative", LINKS, lambda p, s: LowIds(p, 2), neighbor())

# Negatives and exclusion

add("negative_before", LINKS, negative(), neighbor())
add("negative_after", LINKS, neighbor(), negative())
for name, options in {
    "source": {"corrupt": "source"},
    "either": {"corrupt": "either"},
    "both": {"corrupt": "both"},
    "strict": {"strict": True, "exclude_self_loops": True},
    "degree": {"weights": "degree", "power": 2.0},
}.items():
    add(f"negative_{name}", "links", negative(**options))
    untyped(f"negative_{name}", "pairs", negative(**options))
    untyped(f"negative_after_{name}", "links", neighbor(), negative(**options))
untyped("negative_known", "links", negative(known_positives=data.ints(20, data.NODES, 900, 2)))
untyped("negative_weights", "links", negative(weights=data.floats(21, data.NODES)))
untyped("negative_times", "timed_links", negative(node_timestamp_attr_name="born"), temporal())
add("exclude_late", LINKS, negative(), neighbor(), exclude)
add("exclude_early", LINKS, negative(), early(neighbor))
add("exclude_fetched", "links", neighbor(), fetch, exclude)
add("exclude_borrowed", "links", neighbor(), negative(), exclude)
add("exclude_transform", "links", neighbor(), exclude_by_transform, fetch)
untyped("exclude_function", "links", neighbor(), call("transform", gb.exclude_seed_edges))
untyped("exclude_one_way", LINKS, neighbor(), call("exclude_seed_edges"))
untyped("exclude_no_edge_ids", LINKS, neighbor(), exclude, edge_ids=False)
for name, make, kind in [
    ("labor", labor, "links"),
    ("copies", partial(neighbor, deduplicate=False), "links"),
    ("disjoint", partial(neighbor, disjoint=True), "links"),
    ("induced", partial(neighbor, induced=True), "links"),
    ("out", partial(neighbor, direction="out"), "links"),
    ("temporal", temporal, "timed_links"),
]:
    untyped(f"exclude_late_{name}", kind, make(), exclude)
    untyped(f"exclude_early_{name}", kind, early(make))
untyped("exclude_early_visits", "links", early(visits))

# Padding

add("fetch", "nodes pairs", neighbor(), fetch)
add("fetch_pad", EVERY, neighbor(), fetch, pad())
add("pad_fetch", "nodes links", neighbor(), pad(), fetch)
add("pad_negatives", LINKS, negative(), neighbor(), exclude, fetch, pad())
add("pad_borrowed", LINKS, neighbor(), negative(), pad())
add("pad_worst_case", "nodes links", neighbor(), fetch, pad("worst_case"))
add("pad_values", "nodes", neighbor(), fetch, pad(pad_values={"x": -1, "w": 7, "labels": 0}))
add("pad_values_fetch", "nodes", neighbor(), pad(pad_values={"x": -1}), fetch)
add("pad_temporal", "timed_nodes", temporal(), pad())
add("pad_disjoint", "links", neighbor(disjoint=True), pad())
untyped("pad_no_edge_ids", NODES, neighbor(), pad(), edge_ids=False)
for name, stage in {"walk": walk(), "visits": visits(), "induced": neighbor(induced=True), "labor": labor()}.items():
    untyped(f"pad_{name}", "nodes", stage, pad())
for policy in "grow", "trim", "skip":
    add(f"pad_{policy}", "nodes links", neighbor(), fetch, tight(policy))
add("pad_error", "nodes", neighbor([1, 1]), tight("error"))
untyped("pad_error_raised", "nodes", neighbor([3, 3]), tight("error"))
untyped("pad_skip_rank1", "links", neighbor([4, 4]), tight("skip"), source=partial(distributed, 1))

# Users' attributes and stages

add("attributes", "nodes", neighbor(), call("transform", annotate), fetch)
add("attributes_pad", "nodes links", neighbor(), call("transform", annotate), pad())
untyped("attributes_unpad", "nodes", neighbor(), call("map", annotate), pad(), call("map", gb.MiniBatch.unpad))
untyped("attributes_exclude", "links", neighbor(), call("transform", annotate), exclude)
untyped("generator", "nodes", call("transform", draw), neighbor(), lambda p, s: Draw(p), pad())
untyped("generator_map", "nodes", call("map", draw), neighbor())
add("own_batch", "nodes", call("map", lambda batch: OwnBatch(seeds=batch.seeds)), neighbor(), fetch, pad())
for name, stage in {
    "buffer": call("buffer", 2),
    "prefetch": call("prefetch", 2),
    "map": call("map", rebuild),
    "filter": call("filter", lambda batch: len(batch.seeds) % 5 == 0),
    "mark_end": call("mark_end"),
    "copy_to": call("copy_to", "cpu"),
    "twice": lambda p, s: Twice(p),
    "foreign": lambda p, s: gb.pipe(Foreign(p)),
    "torch_shuffle": call("shuffle", buffer_size=2),
}.items():
    untyped(name, "links", negative(), stage, neighbor())
untyped("two_samplers", "nodes", neighbor(), call("map", rebuild), neighbor())

# Views

add("unpad", "nodes links pairs_both", neighbor(), fetch, pad(), call("map", gb.MiniBatch.unpad))
add("flat", f"nodes {LINKS}", neighbor(), fetch, call("map", gb.MiniBatch.to_flat))
add("flat_padded", "nodes links", neighbor(), fetch, pad(), call("map", gb.MiniBatch.to_flat))
untyped("flat_temporal", "timed_nodes", temporal(), call("map", gb.MiniBatch.to_flat))
add("graph_batch", "nodes links", neighbor(disjoint=True), fetch, call("map", gb.MiniBatch.to_graph_batch))
add("pack_subgraphs", "nodes", neighbor(disjoint=True), fetch, call("pack", gb.FixedSizeOptions(40, 50, 5)))

# Small graphs

ROOMY, SNUG, TINY = gb.FixedSizeOptions(24, 30, 6), gb.FixedSizeOptions(24, 22, 6), gb.FixedSizeOptions(7, 8, 3)


def packed(setting, options=ROOMY, kind=gb.PackedSampler, **more):
    return kind(data.graph_set(setting.typed), options, **{"shuffle": True, "seed": 6, **more})


add("source", "graphs")
add("pad", "graphs", pad())
add("pad_worst_case", "graphs", pad("worst_case"))
for policy in "grow", "trim", "skip", "error":
    add(f"pad_{policy}", "graphs", pad(SNUG, on_overflow=policy))
for policy in "trim", "skip":
    untyped(f"pack_{policy}", "graphs", call("pack", TINY, on_overflow=policy))
    untyped(f"packed_{policy}", "graphs", source=partial(packed, options=TINY, on_overflow=policy))
untyped("pad_values", "graphs", pad(gb.FixedSizeOptions(40, 50, 7, 1, 2, 3, pad_values={"x": 9})))
add("unpad", "graphs", pad(), call("map", gb.GraphBatch.unpad))
add("pack", "graphs", call("pack", ROOMY))
untyped("pack_steps", "graphs", call("pack", ROOMY, packs_per_step=2))
untyped("pack_draw", "graphs", call("map", draw), call("map", lambda b: b.noise))
add("packed", "graphs", source=packed)
untyped("packed_ordered", "graphs", source=partial(packed, shuffle=False))
untyped("packed_steps", "graphs", source=partial(packed, packs_per_step=2))
untyped("packed_rank1", "graphs", source=partial(packed, kind=gb.DistributedPackedSampler, rank=1, world_size=2))
untyped(
    "packed_one_length",
    "graphs",
    source=lambda _: gb.PackedSampler(data.graph_set(count=40), gb.FixedSizeOptions(13, 14, 6), shuffle=True, seed=1),
)
corrupt = call("corrupt_features", {"x": [5, 5]}, 0.5)
untyped("corrupt_pad", "graphs", corrupt, pad())
untyped("corrupt_pack_corrupt", "graphs", call("pack", ROOMY), corrupt)


def epoch(loader, after_batch=lambda: None):
    """The descriptions of a pass's batches. An overflow ends it, and is described too."""
    batches = []
    try:
        for batch in loader:
            batches.append(describe(batch))
            after_batch()
    except ValueError as error:
        if type(error).__name__ != "SizeOverflowError":
            raise
        batches.append("overflow")
    return batches


def run(name, num_workers=0):
    """Two epochs, the stages' sizes and counts, and the state after the first batch of the second epoch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gb.GBWarning)
        chain, states = PIPES[name](), []
        loader = gb.DataLoader(chain[-1], num_workers=num_workers)
        epochs = [epoch(loader), epoch(loader, lambda: states or states.append(json.dumps(loader.state_dict())))]
    facts = {
        fact: describe(getattr(stage, fact))
        for stage in chain
        for fact in ("sizes", "stats", "num_masked")
        if hasattr(stage, fact)
    }
    return {"epochs": epochs, "facts": facts, "state": json.loads(states[0]) if states else None}


def digests(result):
    """A digest for each attribute over all batches, so that a failure says what changed."""
    epochs = [[batch if isinstance(batch, dict) else {"item": batch} for batch in part] for part in result["epochs"]]
    names = sorted({name for part in epochs for batch in part for name in batch})
    found = {name: digest([[batch.get(name) for batch in part] for part in epochs]) for name in names}
    return found | {f"stage.{name}": digest(fact) for name, fact in result["facts"].items()}
