"""No row or edge later than its seed's time reaches a batch, by any route, and nothing earlier is lost."""

import collections
import random

import numpy as np
import pytest
import torch

import gbpipes as gb
from gbpipes.core.types import reverse_type, unreverse_type
from gbpipes.sampling import time_search
from tests.sampling.frequencies import only, source
from tests.sampling.plain_reference import lists

pytestmark = pytest.mark.filterwarnings("ignore::gbpipes.GBWarning")

COUNTS = {"a": 7, "b": 5, "c": 6}
TYPES = "a:r:b", "b:r:a", "c:r:a", "a:s:a", "a:r:c"
LINKS = "a:r:b"


class World:
    """A random graph with times on a random part of its types, a sampler's options, and what they allow."""

    def __init__(self, seed):
        rng, choose = np.random.default_rng(seed), random.Random(seed).choice
        self.edges = {name: np.stack([rng.integers(COUNTS[end], size=25) for end in name[::4]]) for name in TYPES}
        self.node_times = {name: rng.integers(-5, 9, size) for name, size in COUNTS.items() if choose([0, 1])}
        self.edge_times = {name: rng.integers(-5, 9, 25) for name in TYPES if choose([0, 1]) or not self.node_times}
        weights = {name: rng.random(25, np.float32) + 0.1 for name in TYPES[:2]}
        self.graph = gb.from_edges(
            self.edges,
            COUNTS,
            node_attributes={"t": self.node_times} if self.node_times else None,
            edge_attributes={"w": weights} | ({"t": self.edge_times} if self.edge_times else {}),
            sort_by=choose([None, "t", "t"]),
        )
        self.options = {
            "node_timestamp_attr_name": "t" if self.node_times else None,
            "edge_timestamp_attr_name": "t" if self.edge_times else None,
            "window": choose([None, 6]),
            "inclusive": choose([False, True]),
            "direction": choose(["in", "in", "out"]),
            "ages": True,
            "node_attributes": ["t"] if self.node_times else None,
            "edge_attributes": [gb.ORIGINAL_EDGE_ID, *(["t"] if self.edge_times else [])],
        }
        self.options |= choose([{}, {"disjoint": True}, {"disjoint": True, "induced": True}])
        self.options |= choose([{}, {}, {"replace": True}, {"strategy": "last"}, {"prob_name": "w"}])
        self.labor = "strategy" not in self.options and choose([False, False, True])
        self.fanout = choose([2, [2, 1, 3, 2, 1]])
        self.links, self.times = choose([False, True]), rng.integers(-2, 10, 4)
        self.seeds = self.edges[LINKS][:, :4].T if self.links else rng.integers(7, size=4)
        self.exclusion = choose([None, "option", "stage"]) if self.links else None
        self.options["share_sources"] = choose([False, True])
        self.dialect = choose(["seeds", "node_pairs" if self.links else "seed_nodes"])
        names = {name: value for name, value in self.options.items() if name.endswith("attr_name")}
        kind = choose([{"strict": True}, {"weights": "degree"}, {"historical": 0.5, "fixed_seed": 0}])
        self.negatives = {"past_only": True, "on_no_candidate": "mask", **names, **kind}

    def pipe(self, fanout):
        key = LINKS if self.links else "a"
        pipe = source({key: self.seeds}, self.dialect, timestamp={key: self.times})
        if self.links:
            pipe = pipe.sample_uniform_negative(self.graph, 2, **self.negatives)
        form = pipe.temporal_sample_layer_neighbor if self.labor else pipe.temporal_sample_neighbor
        pipe = form(self.graph, [fanout] * 2, **self.options, exclude_seed_edges=self.exclusion == "option")
        return pipe.exclude_seed_edges() if self.exclusion == "stage" else pipe

    def edge(self, name, edge_id):
        """The ends of an edge as a layer has them, and its times."""
        outward = self.options["direction"] == "out"
        own = unreverse_type(name) if outward else name
        ends = self.edges[own][:, edge_id].tolist()[:: -1 if outward else 1]
        times = [self.edge_times[own][edge_id]] if own in self.edge_times else []
        return *ends, times + ([self.node_times[name[0]][ends[0]]] if name[0] in self.node_times else [])

    def allows(self, times, now):
        window = self.options["window"] or 99
        return all(now - window < time < now + self.options["inclusive"] for time in times)

    def times_by_row(self, batch):
        """The time of each row's seed, followed along the edges."""
        if not self.links:
            now = {("a", row): time for row, time in enumerate(self.times)}
        else:
            links = zip(batch.compacted_seeds[LINKS].tolist(), batch.indexes[LINKS].tolist())
            now = {end: self.times[i] for link, i in links for end in zip("ab", link)}
        for layer in reversed(batch.sampled_subgraphs):
            for _, name, row, column in 3 * listed(layer):  # induced layers are more than one hop deep
                if (name[-1], column) in now:
                    assert now.setdefault((name[0], row), now[name[-1], column]) == now[name[-1], column]
        return now


def listed(layer):
    return [
        (i, name, row, column)
        for name, csc in layer.sampled_csc.items()
        for i, (row, column) in enumerate(zip(csc.indices.tolist(), gb.expand_indptr(csc.indptr).tolist()))
    ]


@pytest.mark.parametrize("seed", range(80))
def test_nothing_from_the_future_reaches_a_batch(seed):
    world = World(seed)
    batch = only(world.pipe(world.fanout))
    nodes, now = lists(batch.input_nodes), world.times_by_row(batch)
    for layer in batch.sampled_subgraphs:
        for i, name, row, column in listed(layer):
            edge_id = layer.original_edge_ids[name][i]
            *ends, times = world.edge(name, edge_id)
            assert ends == [nodes[name[0]][row], nodes[name[-1]][column]]
            assert layer.edge_attributes[gb.ORIGINAL_EDGE_ID][name][i] == edge_id
            if (name[-1], column) in now:  # a late exclusion can cut a column off
                assert world.allows(times, now[name[-1], column])
                ages = layer.edge_ages.get(name)
                assert ages[i] == now[name[-1], column] - times[0] if times else ages is None
    if world.links and "b" in world.node_times:
        drawn = batch.seeds_mask[LINKS] & (torch.arange(12) >= 4)
        assert (
            world.node_times["b"][batch.seeds[LINKS][drawn, 1].numpy()]
            < world.times[batch.indexes[LINKS][drawn].numpy()]
        ).all()
    assert getattr(batch, "node_ages", {}).keys() == world.node_times.keys()
    for (name, row), time in now.items():
        if name in world.node_times:
            assert batch.node_attributes["t"][name][row] == world.node_times[name][nodes[name][row]]
            assert batch.node_ages[name][row] == time - world.node_times[name][nodes[name][row]]


@pytest.mark.parametrize("seed", range(30))
def test_all_of_the_past_can_be_sampled(seed):
    world = World(seed)
    world.exclusion, world.options["induced"] = None, False
    batch = only(world.pipe(-1))
    nodes, now, layer = lists(batch.input_nodes), world.times_by_row(batch), batch.sampled_subgraphs[0]
    found = collections.Counter(
        (name, column, int(layer.original_edge_ids[name][i])) for i, name, _, column in listed(layer)
    )
    wanted = collections.Counter(
        (name, column, edge_id)
        for name in (map(reverse_type, TYPES) if world.options["direction"] == "out" else TYPES)
        for edge_id in range(25)
        for _, destination, times in [world.edge(name, edge_id)]
        for column in range(len(layer.original_column_node_ids[name[-1]]))
        if nodes[name[-1]][column] == destination and world.allows(times, now[name[-1], column])
    )
    assert found == wanted


@pytest.mark.parametrize("seed", range(80))
def test_searching_gives_what_reading_every_time_gives(seed, monkeypatch):
    world = World(seed)
    searched = only(world.pipe(world.fanout))
    monkeypatch.setattr(time_search, "_is_sorted", lambda *_: False)
    read = only(world.pipe(world.fanout))
    assert [lists(searched.edge_ids(i)) for i in (0, 1)] == [lists(read.edge_ids(i)) for i in (0, 1)]


@pytest.mark.parametrize("seed", range(16))
def test_padding_and_the_flat_form_keep_times_and_ages_with_their_rows(seed):
    world = World(seed)
    world.exclusion = None
    pipe = world.pipe(world.fanout)
    padded = only(world.pipe(world.fanout).transform(lambda batch: batch).pad_to_fixed_size())
    batch = only(pipe)
    now = world.times_by_row(batch)
    for flat in (batch.to_flat(), padded.to_flat(), padded.unpad().to_flat()):
        for triple, (rows, columns) in flat.edge_index.items():
            real = len(batch.to_flat().edge_ids[triple])
            ids = flat.edge_attributes[gb.ORIGINAL_EDGE_ID][triple]
            assert torch.equal(ids[:real], flat.edge_ids[triple][:real]) and len(ids) == len(rows)
            for i in range(real):
                *_, times = world.edge(":".join(triple), ids[i])
                assert world.allows(times, now[triple[2], int(columns[i])])
                assert not times or flat.edge_ages[triple][i] == now[triple[2], int(columns[i])] - times[0]
        for name in world.node_times:
            assert len(flat.node_ages[name]) == len(flat.node_attributes["t"][name]) == len(flat.node_ids[name])
            assert torch.equal(flat.node_ages[name][: len(batch.node_ages[name])], batch.node_ages[name])
