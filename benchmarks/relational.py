"""Each library's loader for a database of customers, products and sales, in which only the sales have times.

A seed is a customer at a time. Its three hops reach its sales, their products, and those products' sales.
"""

import json
from pathlib import Path

import numpy as np
import torch
from graphs import LATEST

LINKED = ("customer", "product")


def counts_of(arrays):
    return {"sale": len(arrays["time"]), **{name: int(arrays[name].max()) + 1 for name in LINKED}}


def make_seeds(arrays):
    rng, count = np.random.default_rng(3), counts_of(arrays)["customer"]
    size = max(count, 4096)  # a tiny input must still fill a batch
    return np.arange(size) % count, rng.integers(LATEST // 2, LATEST, size=size)


def gbpipes_pipe(gb, case, arrays):
    """With ``case.on_edges``, each sale's time is on its edges instead."""
    edges = {f"sale:of:{name}": (np.arange(len(arrays["time"])), arrays[name]) for name in LINKED}
    kind, types = ("edge", edges) if case.on_edges else ("node", ["sale"])
    times = {f"{kind}_attributes": {"time": dict.fromkeys(types, arrays["time"])}}
    graph = gb.from_edges(edges, counts_of(arrays), undirected=True, sort_by="time", **times)
    items = gb.HeteroItemSet({"customer": gb.ItemSet(make_seeds(arrays), names=("seeds", "timestamp"))})
    options = {f"{kind}_timestamp_attr_name": "time", "strategy": "last" if case.last else "uniform"}
    fanouts = [dict.fromkeys(graph.edge_type_to_id, fanout) for fanout in case.fanouts]
    pipe = gb.ItemSampler(items, case.seeds, shuffle=True, drop_last=True)
    return pipe.temporal_sample_neighbor(graph, fanouts, **options)


def pyg_loader(case, arrays):
    from torch_geometric.data import HeteroData
    from torch_geometric.loader import NeighborLoader

    data = HeteroData()
    for name, count in counts_of(arrays).items():
        data[name].num_nodes = count
    data["sale"].time = torch.from_numpy(arrays["time"])
    for name in LINKED:
        edge_index = torch.from_numpy(np.stack([np.arange(len(arrays["time"])), arrays[name]]))
        data["sale", "of", name].edge_index, data[name, "rev_of", "sale"].edge_index = edge_index, edge_index.flip(0)
    seeds, times = map(torch.from_numpy, make_seeds(arrays))
    options = {"time_attr": "time", "input_time": times, "temporal_strategy": "last" if case.last else "uniform"}
    options |= {"batch_size": case.seeds, "shuffle": True, "drop_last": True}
    return NeighborLoader(data, list(case.fanouts), input_nodes=("customer", seeds), **options)


class KumoLoader:
    """The sampler of kumo-engine 1.0, without features. It takes the latest sales: its uniform mode ignores time."""

    def __init__(self, case, arrays, folder):
        import diskgraph
        import pyarrow as pa
        import pyarrow.parquet as pq
        from kumo.engine import Edge, FileConnector, Graph, Table, configure

        root, tables = Path(folder, "kumo", "tables"), []  # kept with the input, since its index takes minutes to build
        root.mkdir(parents=True, exist_ok=True)
        configure(scratch_dir=str(root.with_name("scratch")))
        sales = {name: arrays[name].astype(np.int64) for name in LINKED} | {"time": arrays["time"].astype("M8[s]")}
        for name, count in counts_of(arrays).items():
            columns, path = sales if name == "sale" else {}, root / f"{name}.parquet"
            if not path.exists():
                pq.write_table(pa.table({"id": np.arange(count), **columns}), path)
            source = FileConnector(root_dir=str(root))[name]
            tables.append(Table.from_source_table(source, primary_key="id", time_column="time" if columns else None))
        snapshot = Graph(tables=tables, edges=[Edge("sale", name, name) for name in LINKED]).snapshot()
        self.engine, self.unit = diskgraph.SamplerEngine(str(snapshot.index_path)), diskgraph.TimeUnit.Seconds
        relations = [relation["name"] for relation in json.loads(self.engine.get_type_mapping())["edge_relations"]]
        way = {"mode": "temporal_most_recent", "absent_key_policy": "uniform_fallback"}
        layers = [{"fanouts": {name: {"fanout": fanout, **way} for name in relations}} for fanout in case.fanouts]
        self.plan, self.size, (self.seeds, self.times) = json.dumps({"layers": layers}), case.seeds, make_seeds(arrays)

    def __iter__(self):
        order = np.random.default_rng().permutation(len(self.seeds))
        for rows in order[: len(order) // self.size * self.size].reshape(-1, self.size):
            seeds, times = {"customer": self.seeds[rows]}, {"customer": self.times[rows]}
            yield list(self.engine.sample(seeds, self.plan, False, times, None, self.unit))


def kumo_size(batch):
    """A batch's nodes and edges."""
    stats = json.loads(next(part["stats"] for part in batch if part["type"] == "stats"))
    return stats["total_nodes"], stats["total_edges"]
