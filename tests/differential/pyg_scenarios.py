"""Loaders whose batches are not random, for gbpipes and for PyG on pyg-lib. As a script, it saves PyG's batches."""

import copy
import json
import sys

import numpy as np
import torch

from tests.pyg.graphs import FOLLOWS, RATES, plain, random_graph, random_typed_graph, stores_of


def in_order(data, time_attr):
    """A copy with edges sorted by destination and time, since PyG's own sort leaves the order of ties open."""
    data = copy.copy(data)
    nodes, edges = stores_of(data)
    for key, store in edges.items():
        keys, source = [store.edge_index[1]], nodes[key and key[0]]
        if time_attr == "time" and time_attr in source:
            keys.insert(0, source.time[store.edge_index[0]])
        elif time_attr == "edge_time" and time_attr in store:
            keys.insert(0, store.edge_time)
        order = torch.from_numpy(np.lexsort([values.numpy() for values in keys]))
        for name in {"edge_attr", "edge_time"} & set(store.keys()):
            store[name] = store[name][order]
        store.edge_index = store.edge_index[:, order]
    return data


def scenarios(loaders, seed):
    """By name, each loader's batches. No seed repeats, because pyg-lib then gives wrong edges."""
    data, typed, all_of = random_graph(seed), random_typed_graph(seed), [-1, -1]
    random = torch.Generator().manual_seed(seed)
    times, links = torch.randint(30, (30,), generator=random), torch.randint(9, (2, 12), generator=random)
    timed, by_edge = {"time_attr": "time"}, {"time_attr": "edge_time"}
    node_cases = {
        "plain": (data, all_of, {}),
        "no hops": (data, [], {}),
        "mask": (data, all_of, {"input_nodes": data.y == 1}),
        "disjoint": (data, [-1] * 3, {"disjoint": True}),
        "node times": (data, all_of, timed),
        "input times": (data, all_of, {**timed, "input_time": times}),
        "edge times, last": (data, [2, 2], {**by_edge, "input_time": 3 * times, "temporal_strategy": "last"}),
        "typed": (typed, [-1] * 3, {"input_nodes": "item"}),
        "by type": (typed, {key: [-1, -(key != FOLLOWS)] for key in typed.edge_types}, {"input_nodes": "user"}),
        "typed node times": (typed, all_of, {**timed, "input_nodes": "user"}),
        "typed edge times": (typed, all_of, {**by_edge, "input_nodes": "item", "input_time": times[:9]}),
    }
    link_cases = {
        "links": (data, all_of, {}),
        "labels": (data, all_of, {"edge_label_index": links, "edge_label": times[:12]}),
        "disjoint links": (data, all_of, {"disjoint": True}),
        "link times": (data, all_of, {**timed, "edge_label_index": links, "edge_label_time": times[:12]}),
        "typed links": (typed, all_of, {"edge_label_index": RATES}),
        "links in one type": (typed, all_of, {"edge_label_index": (("user", "user"), links)}),
        "typed link times": (typed, all_of, {**by_edge, "edge_label_index": RATES, "edge_label_time": times}),
    }
    one = torch.eye(30)  # weights that leave one candidate
    for mode, amount in (("binary", 0.5), ("binary", 2), ("triplet", 1), ("triplet", 3)):
        for disjoint in (False, True):
            for graph, index, sizes in ((data, links, (30, 30)), (typed, (RATES, links), (14, 9))):
                weights = {"src_weight": one[2, : sizes[0]], "dst_weight": one[5, : sizes[1]]}
                options = {"neg_sampling": {"mode": mode, "amount": amount, **weights}, "disjoint": disjoint}
                link_cases[f"{mode} {amount} {disjoint} {sizes}"] = graph, [-1], {"edge_label_index": index, **options}
    return {
        name: [
            *map(
                plain, kind(in_order(graph, options.get("time_attr")), fanouts, is_sorted=True, batch_size=5, **options)
            )
        ]
        for kind, cases in ((loaders.NeighborLoader, node_cases), (loaders.LinkNeighborLoader, link_cases))
        for name, (graph, fanouts, options) in cases.items()
    }


if __name__ == "__main__":
    import torch_geometric.loader

    with open(sys.argv[1], "w") as file:
        json.dump([scenarios(torch_geometric.loader, seed) for seed in range(3)], file)
