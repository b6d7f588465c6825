"""A small batch of two layers, with empty columns and parallel edges."""

import torch

import gbpipes as gb

EDGE_TYPES = ("item:liked:user", "item:near:item", "user:likes:item")


def sampled(typed=False, padded=False):
    edges = torch.randint(40, (3, 2, 100), generator=torch.Generator().manual_seed(0)).int()
    graph = (
        gb.from_edges(dict(zip(EDGE_TYPES, edges)), {"user": 40, "item": 40}) if typed else gb.from_edges(edges[0], 40)
    )
    seeds = gb.ItemSet(torch.arange(8).int(), names="seeds")
    pipe = gb.ItemSampler(gb.HeteroItemSet({"item": seeds}) if typed else seeds, 8, seed=0).sample_neighbor(
        graph, [3, 3]
    )
    return next(iter(pipe.pad_to_fixed_size() if padded else pipe))
