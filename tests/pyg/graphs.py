"""Random PyG graphs, a slow reference for sampling all neighbours, and batches as plain data."""

import itertools

import torch
from torch_geometric.data import Data, HeteroData

COUNTS = {"user": 14, "item": 9, "tag": 4, "lone": 3}
RATES, RATED, FOLLOWS = ("user", "rates", "item"), ("item", "rev_rates", "user"), ("user", "follows", "user")
EDGES = {RATES: 30, FOLLOWS: 20, ("tag", "on", "item"): 8, ("tag", "unused", "user"): 0}


def random_graph(seed=0, nodes=30, edges=90):
    """It has loops and parallel edges. All times differ, since PyG leaves the order of ties open."""
    random = torch.Generator().manual_seed(seed)
    data = Data(x=torch.rand(nodes, 3, generator=random), edge_index=torch.randint(nodes, (2, edges), generator=random))
    data.y, data.time = torch.arange(nodes) % 3, torch.randperm(nodes, generator=random)
    data.edge_attr, data.edge_time = torch.rand(edges, 2, generator=random), torch.randperm(edges, generator=random)
    return data


def random_typed_graph(seed=0):
    """Only some types have times."""
    random, data = torch.Generator().manual_seed(seed), HeteroData(title="ratings")
    for name, count in COUNTS.items():
        data[name].x = torch.rand(count, 3, generator=random)
    for key, count in EDGES.items():
        data[key].edge_index = torch.stack([torch.randint(COUNTS[end], (count,), generator=random) for end in key[::2]])
        data[key].edge_attr = torch.rand(count, 2, generator=random)
    data[RATED].edge_index = data[RATES].edge_index.flip(0)
    data["user"].time = torch.randperm(COUNTS["user"], generator=random)
    data[RATES].edge_time = data[RATED].edge_time = torch.randperm(EDGES[RATES], generator=random)
    return data


def stores_of(data):
    """The node stores and the edge stores, by type."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    return {None: data}, {None: data}


def plain(batch):
    """A batch as nested lists, with each tensor's dtype. NaN becomes a string, which equals itself."""

    def value_of(value):
        return [str(value.dtype), repr(value.tolist())] if torch.is_tensor(value) else value

    keys = [None, *batch.node_types, *batch.edge_types] if isinstance(batch, HeteroData) else [None]
    stores = {str(key): batch.stores[0] if key is None else batch[key] for key in keys}
    return {key: {name: value_of(value) for name, value in store.items()} for key, store in stores.items()}


def reference(data, seeds, hops, disjoint=False, time_attr=None, times=None, last=None):
    """By type, the (owner, node) rows and the (source row, destination row, ID) edges, and their counts by hop."""
    node_stores, edge_stores = stores_of(data)
    numbers = itertools.count()
    rows = {name: [] for name in node_stores}
    for name, nodes in seeds.items():
        rows[name] = [(next(numbers) * disjoint, node) for node in nodes]
    edges, done = {key: [] for key in edge_stores}, dict.fromkeys(rows, 0)
    node_counts, edge_counts = {name: [len(own)] for name, own in rows.items()}, {key: [] for key in edges}
    for _ in range(hops):
        known = {name: len(own) for name, own in rows.items()}
        for key, store in edge_stores.items():
            source, destination = (None, None) if key is None else key[::2]
            before, (sources, destinations) = len(edges[key]), store.edge_index.tolist()
            time_of = None
            if time_attr == "edge_time" and time_attr in store:
                time_of = store.edge_time.tolist()
            elif time_attr == "time" and time_attr in node_stores[source]:
                time_of = node_stores[source].time[sources].tolist()
            for column in range(done[destination], known[destination]):
                owner, node = rows[destination][column]
                found = [e for e, end in enumerate(destinations) if end == node]
                if time_of is not None:
                    found = sorted((e for e in found if time_of[e] <= times[owner]), key=time_of.__getitem__)
                    found = found[-last:] if last else found
                for e in found:
                    if (owner, sources[e]) not in rows[source]:
                        rows[source].append((owner, sources[e]))
                    edges[key].append((rows[source].index((owner, sources[e])), column, e))
            edge_counts[key].append(len(edges[key]) - before)
        for name, own in rows.items():
            node_counts[name].append(len(own) - known[name])
        done = known
    return rows, edges, node_counts, edge_counts


def check_padded(padded, batch):
    (nodes, edges), (real_nodes, real_edges) = stores_of(padded), stores_of(batch)
    rows = {name: store.nodes_mask.cumsum(0) - 1 for name, store in nodes.items()}
    seeds = next(store.seeds_mask for store in padded.stores if "seeds_mask" in store)
    for name, store in nodes.items():
        mask, real = store.nodes_mask, real_nodes[name]
        assert all(torch.equal(store[k][mask], real[k]) for k in ("x", "y", "n_id", "batch") if k in real)
        assert not store.x[~mask].any() and ("y" not in store or (store.y[~mask] == -100).all())
        for field in {"src_index", "dst_pos_index", "dst_neg_index"} & set(store.keys()):
            assert torch.equal(rows[name][store[field][seeds]], real[field]) and not mask[store[field][~seeds]].any()
        assert "seed_time" not in real or torch.equal(store.seed_time[seeds], real.seed_time)
    for key, store in edges.items():
        real = real_edges[key]
        for field, mask in (("edge_index", store.edges_mask), ("edge_label_index", seeds)):
            for end, name in enumerate(key[::2] if key else (None, None)) if field in real else ():
                assert torch.equal(rows[name][store[field][end, mask]], real[field][end])
                assert not nodes[name].nodes_mask[store[field][end, ~mask]].any()
        assert all(torch.equal(store[k][store.edges_mask], real[k]) for k in ("e_id", "edge_attr") if k in real)
        if "edge_label" in real:
            assert torch.equal(store.edge_label[seeds], real.edge_label) and store.edge_label[~seeds].isnan().all()
