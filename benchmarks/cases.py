"""The sampling workloads, and each library's loader for them. This runs in the peers' environments too."""

import dataclasses
import functools

import numpy as np
import relational
import torch
from graphs import LATEST, destinations

EDGE_TYPES = ("a:aa:a", "a:ab:b", "b:ba:a", "b:bb:b")


@dataclasses.dataclass(frozen=True)
class Case:
    inputs: tuple = ("products",)
    scale: float = 1.0
    seeds: int = 1024
    fanouts: tuple = (10, 10, 10)
    labor: bool = False
    link: bool = False
    weighted: bool = False
    temporal: bool = False
    last: bool = False
    disjoint: bool = False
    strict: bool = False
    padded: bool = False
    on_edges: bool = False
    against_edges: bool = False

    def runs_on(self, library):
        if library == "gbpipes":
            return True
        if "sales" in self.inputs or library == "kumo":
            return "sales" in self.inputs and (library == "pyg" or (library == "kumo" and self.last))
        return not self.labor if library == "pyg" else not (self.last or self.disjoint)


_SHALLOW = {"inputs": ("attributed",), "scale": 0.25, "fanouts": (10, 10)}
CASES = {
    "neighbor": Case(),
    "labor": Case(labor=True),
    "link": Case(seeds=512, fanouts=(10, 10), link=True),
    "link, strict": Case(seeds=512, fanouts=(10, 10), link=True, strict=True),
    "small": Case(seeds=32, fanouts=(10, 10)),
    "disjoint": Case(fanouts=(10, 10), disjoint=True),
    "fetch": Case(("products", "features")),
    "fetch, padded": Case(("products", "features"), padded=True),
    "typed": Case(("typed",), 0.25, fanouts=(5, 5, 5)),
    "weighted": Case(**_SHALLOW, weighted=True),
    "temporal": Case(**_SHALLOW, temporal=True),
    "last k": Case(**_SHALLOW, temporal=True, last=True),
    "relational": Case(("sales",)),
    "relational, last k": Case(("sales",), last=True),
    "relational, against times on edges": Case(("sales",), against_edges=True),
    "slashdot": Case(("slashdot",)),
}


def make_items(case, arrays):
    """Seeds for every library alike: all nodes (of one type, if typed) with times, or a sample of the edges."""
    rng, count = np.random.default_rng(3), len(arrays["indptr"]) - 1
    if case.link:
        edges = rng.integers(len(arrays["indices"]), size=count // 4)
        targets = np.searchsorted(arrays["indptr"], edges, side="right") - 1
        return torch.from_numpy(np.stack([arrays["indices"][edges], targets], 1).astype(np.int32)), None
    seeds = torch.arange(count // 2 if "types" in arrays else count, dtype=torch.int32)
    return seeds, torch.from_numpy(rng.integers(LATEST // 2, LATEST, size=len(seeds)))


def graphbolt_pipe(gb, case, arrays, old=False):
    """The pipe for gbpipes or either GraphBolt: the same program, but for the dialect."""
    if "sales" in case.inputs:
        return relational.gbpipes_pipe(gb, case, arrays)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    parts = {"edge_attributes": {name: tensors[name] for name in ("weights", "times") if name in tensors} or None}
    seeds, times = make_items(case, arrays)
    name = "seeds" if not old else "node_pairs" if case.link else "seed_nodes"
    items = gb.ItemSet((seeds, times), names=(name, "timestamp")) if case.temporal else gb.ItemSet(seeds, names=name)
    fanouts = [torch.tensor([fanout]) for fanout in case.fanouts]
    if "types" in arrays:
        count = len(arrays["indptr"]) - 1
        parts["node_type_offset"] = torch.tensor([0, count // 2, count], dtype=torch.int32)
        parts["type_per_edge"], parts["node_type_to_id"] = tensors["types"], {"a": 0, "b": 1}
        parts["edge_type_to_id"] = {name: i for i, name in enumerate(EDGE_TYPES)}
        items = (gb.ItemSetDict if old else gb.HeteroItemSet)({"a": items})
        fanouts = [fanout.repeat(len(EDGE_TYPES)) for fanout in fanouts]
    graph = gb.fused_csc_sampling_graph(tensors["indptr"], tensors["indices"], **parts)

    pipe = gb.ItemSampler(items, case.seeds, shuffle=True, drop_last=True)
    if case.link:
        pipe = pipe.sample_uniform_negative(graph, 1, **({"strict": True} if case.strict else {}))
    if case.temporal:
        options = {"strategy": "last"} if case.last else {}
        pipe = pipe.temporal_sample_neighbor(graph, fanouts, edge_timestamp_attr_name="times", **options)
    else:
        sample = pipe.sample_layer_neighbor if case.labor else pipe.sample_neighbor
        options = {"disjoint": True} if case.disjoint else {}
        pipe = sample(graph, fanouts, prob_name="weights" if case.weighted else None, **options)
    if case.link:
        pipe = pipe.transform(functools.partial(gb.exclude_seed_edges, include_reverse_edges=True))
    if "features" in tensors:
        table, typed = tensors["features"], "types" in arrays
        tables = {"a": table[: count // 2], "b": table[count // 2 :]} if typed else {None: table}
        store = gb.BasicFeatureStore({("node", name, "x"): gb.TorchBasedFeature(rows) for name, rows in tables.items()})
        pipe = pipe.fetch_feature(store, node_feature_keys={name: ["x"] for name in tables} if typed else ["x"])
    return pipe.pad_to_fixed_size() if case.padded else pipe


def graphbolt_size(batch):
    """A batch's input nodes and edges."""

    def values(value):
        return value.values() if isinstance(value, dict) else [value]

    edges = sum(len(csc.indices) for layer in batch.sampled_subgraphs for csc in values(layer.sampled_csc))
    return sum(map(len, values(batch.input_nodes))), edges


def pyg_loader(case, arrays):
    """PyG's nearest equivalent. It expands only new nodes at each hop, and leaves seed links in."""
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

    if "sales" in case.inputs:
        return relational.pyg_loader(case, arrays)
    count = len(arrays["indptr"]) - 1
    edge_index = torch.from_numpy(np.stack([arrays["indices"], destinations(arrays["indptr"])])).long()
    seeds, times = make_items(case, arrays)
    options = {"batch_size": case.seeds, "shuffle": True, "drop_last": True, "is_sorted": True}
    if "types" in arrays:
        data, first = HeteroData(), {"a": 0, "b": count // 2}
        data["a"].num_nodes, data["b"].num_nodes = count // 2, count - count // 2
        for i, name in enumerate(EDGE_TYPES):
            key = tuple(name.split(":"))
            shift = torch.tensor([[first[key[0]]], [first[key[2]]]])
            data[key].edge_index = edge_index[:, torch.from_numpy(arrays["types"] == i)] - shift
        return NeighborLoader(data, list(case.fanouts), input_nodes=("a", seeds.long()), **options)
    data = Data(edge_index=edge_index, num_nodes=count)
    if "features" in arrays:
        data.x = torch.from_numpy(arrays["features"])
    if case.weighted:
        data.edge_weight, options["weight_attr"] = torch.from_numpy(arrays["weights"]), "edge_weight"
    if case.temporal:
        data.edge_time = torch.from_numpy(arrays["times"])
        options.update(time_attr="edge_time", input_time=times, temporal_strategy="last" if case.last else "uniform")
    if case.link:
        pairs = seeds.T.long().contiguous()
        return LinkNeighborLoader(data, list(case.fanouts), edge_label_index=pairs, neg_sampling="binary", **options)
    return NeighborLoader(data, list(case.fanouts), input_nodes=seeds.long(), disjoint=case.disjoint, **options)


def pyg_size(batch):
    """A batch's nodes and edges."""
    return batch.num_nodes, batch.num_edges
