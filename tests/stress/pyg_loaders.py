"""Generated calls of PyG's neighbour loaders, checked hop by hop in plain Python.

As in `plain_reference`, a check takes from a batch only what was drawn. A *row* is (node, owner), where the owner is
the number of the seed whose subgraph it is in, or ``None`` if subgraphs are not disjoint.
"""

import itertools
import json
import math

import torch
from torch_geometric.data import Data, HeteroData

from gbpipes.pyg import LinkNeighborLoader, NeighborLoader
from tests.pyg.graphs import check_padded, plain, stores_of
from tests.sampling.plain_reference import Rows, ends, random_plain_graph
from tests.stress.choices import Choices


def triple(name):
    return name and tuple(name.split(":"))


class LoaderCase(Choices):
    """One loader, a function of its number. ``every_dtype`` costs minutes of compiling."""

    def __init__(self, number, every_dtype=False):
        super().__init__(number)
        self.is_typed, self.every_dtype = self.chance(0.6), every_dtype
        self.graph = random_plain_graph(self.rng, self.is_typed, most_edges=self.pick(30, 30, 30, 200))
        self.time_attr = self.pick(None, None, None, "time", "edge_time")
        holders = [*(self.graph.counts if self.time_attr == "time" else self.graph.edges)]
        self.timed = self.rng.sample(holders, self.rng.randint(1, len(holders))) if self.time_attr else []
        self.data = self.choose_data()
        self.fanouts = {name: [self.pick(-1, 0, 1, 2, 2, 3, 5) for _ in range(3)] for name in self.graph.edges}
        self.options = self.choose_sampling()
        self.is_link = self.chance(0.6)
        self.options |= self.choose_links() if self.is_link else self.choose_nodes()
        self.disjoint = bool(self.time_attr or self.options.get("disjoint"))
        self.kind = LinkNeighborLoader if self.is_link else NeighborLoader
        self.story.append((self.kind.__name__, (), self.options))

    def dtype(self, usual, *others):
        return self.pick(usual, *others) if self.every_dtype else usual

    def choose_data(self):
        """Features say which node or edge they belong to."""
        data, times = HeteroData() if self.is_typed else Data(), self.dtype(torch.int64, torch.int32, torch.float64)
        for name, count in self.graph.counts.items():
            store = data[name] if self.is_typed else data
            store.x = torch.arange(1.0, count + 1)[:, None]
            if self.time_attr == "time" and name in self.timed:
                store.time = torch.tensor(self.graph.node_times[name], dtype=times)
        for name, edges in self.graph.edges.items():
            store = data[triple(name)] if self.is_typed else data
            if self.chance(0.3):  # sorted edges are used in place
                edges.sort(key=lambda edge: edge.destination)
                edges[:] = [edge._replace(id=i) for i, edge in enumerate(edges)]
            ids = torch.tensor([edge[1:3] for edge in edges], dtype=self.dtype(torch.int64, torch.int32)).view(-1, 2).T
            store.edge_index = ids.contiguous() if self.chance(0.7) else ids
            store.edge_attr = torch.arange(1.0, len(edges) + 1)[:, None]
            store.edge_weight = torch.tensor([e.weight for e in edges], dtype=self.dtype(torch.float32, torch.float64))
            if self.time_attr == "edge_time" and name in self.timed:
                store.edge_time = torch.tensor([edge.time for edge in edges], dtype=times)
        return data

    def choose_sampling(self):
        self.hops, first = self.pick(0, 1, 1, 2, 2, 2, 3), next(iter(self.fanouts.values()))
        by_type = self.is_typed and self.chance(0.5)
        self.fanouts = {name: (own if by_type else first)[: self.hops] for name, own in self.fanouts.items()}
        return {
            "num_neighbors": {triple(k): own for k, own in self.fanouts.items()} if by_type else first[: self.hops],
            "batch_size": self.pick(1, 2, 3, 8),
            "shuffle": self.chance(0.5),
            "seed": self.number,
            "time_attr": self.time_attr,
            **self.sometimes(0.25, replace=True),
            **self.sometimes(0.25, disjoint=True),
            **self.sometimes(0.25, weight_attr="edge_weight"),
            **self.sometimes(0.3, is_sorted=True),
            **self.sometimes(0.4 * bool(self.time_attr), temporal_strategy="last"),
        }

    def choose_times(self, count):
        self.times = [self.rng.randint(-4, 10) for _ in range(count)]
        return torch.tensor(self.times, dtype=self.pick(torch.int64, torch.int32, torch.float32))

    def choose_nodes(self):
        self.key = self.pick(*[name for name, count in self.graph.counts.items() if count])
        count = self.graph.counts[self.key]
        self.inputs = [self.rng.randrange(count) for _ in range(self.rng.randint(1, 6))]
        given = torch.tensor(self.inputs, dtype=self.pick(torch.int64, torch.int32))
        options = {"input_nodes": (self.key, given) if self.is_typed else given}
        if self.time_attr == "time" and self.key in self.timed and self.chance(0.5):
            self.times = [self.graph.node_times[self.key][node] for node in self.inputs]
        elif self.time_attr:
            options["input_time"] = self.choose_times(len(self.inputs))
        return options

    def choose_links(self):
        counts = self.graph.counts
        names = [name for name in self.graph.edges if all(counts[end] for end in ends(name))]
        if not names:
            self.is_link = False
            return self.choose_nodes()
        self.key = self.pick(*names)
        known = [edge[1:3] for edge in self.graph.edges[self.key]]
        others = [tuple(self.rng.randrange(counts[end]) for end in ends(self.key)) for _ in range(6)]
        self.inputs = self.rng.choices(known if known and self.chance(0.7) else others, k=self.rng.randint(1, 6))
        given = torch.tensor(self.inputs).T
        options = {"edge_label_index": (triple(self.key), given) if self.is_typed else given}
        options |= {"edge_label_time": self.choose_times(len(self.inputs))} if self.time_attr else {}
        self.mode, self.amount, self.weights = self.pick(None, "binary", "binary", "triplet"), 0, [None, None]
        if self.mode:
            self.amount = self.pick(1, 2, 3, *[0.3, 1.5] * (self.mode == "binary"))
            options["neg_sampling"] = {"mode": self.mode, "amount": self.amount}
            for end in (0, 1) if self.mode == "binary" else (1,):
                weights = [self.pick(0.0, 1e-9, 1.0, 50.0) for _ in range(counts[ends(self.key)[end]])]
                if any(weights) and self.chance(0.3):
                    self.weights[end] = weights
                    options["neg_sampling"]["dst_weight" if end else "src_weight"] = torch.tensor(weights)
            options |= self.sometimes(0.3, strict_negatives=True)
        if self.mode != "triplet" and self.chance(0.5):
            options["edge_label"] = torch.arange(1.0, len(self.inputs) + 1)
        against = [name for name in self.graph.edges if ends(name) == ends(self.key)[::-1]]
        self.reverses = [name for name in against if name is None or triple(name)[1] == triple(self.key)[1]]
        if self.chance(0.4):
            options["exclude_seed_edges"] = True
            if self.is_typed and self.chance(0.4):
                self.reverses = self.rng.sample(against, self.rng.randint(0, len(against)))
                options["rev_edge_types"] = [*map(triple, self.reverses)]
        return options

    def loader(self, **changes):
        return self.kind(self.data, **{"num_workers": 0, **self.options, **changes})

    def allowed_negatives(self, i):
        """The pairs that may be negatives of input ``i``. If no node is early enough, the earliest stands in."""
        pools, strict = [], self.options.get("strict_negatives")
        for name, weights in zip(ends(self.key), self.weights):
            pool = [node for node in range(self.graph.counts[name]) if weights is None or weights[node]]
            if self.time_attr == "time" and name in self.timed:
                born = self.graph.node_times[name]
                earliest = [] if strict else [node for node, time in enumerate(born) if time == min(born)]
                pool = [node for node in pool if born[node] <= self.times[i]] or earliest
            pools.append(pool)
        pairs = set(itertools.product(pools[0] if self.mode == "binary" else self.inputs[i][:1], pools[1]))
        if strict:
            pairs -= self.graph.pairs(self.key) | set(self.inputs)
            pairs -= {pair for pair in pairs if pair[0] == pair[1] and len(set(ends(self.key))) == 1}
        return pairs

    def check_links(self, batch, index):
        """Returns the seed rows by type, each owner's place in the batch, and the banned (type, ends, place)."""
        nodes, edges = stores_of(batch)
        store, (left, right), count = edges[triple(self.key)], (nodes[name] for name in ends(self.key)), len(index)
        if self.mode == "triplet":
            assert right.dst_neg_index.shape == ((count,) if self.amount == 1 else (count, self.amount))
            negatives = right.dst_neg_index.view(count, -1).T.flatten()
            places = left.src_index.tolist(), [*right.dst_pos_index.tolist(), *negatives.tolist()]
        else:
            places = store.edge_label_index.tolist()
        sides = [own.n_id[rows].tolist() for own, rows in zip((left, right), places)]
        pairs = list(zip(itertools.cycle(sides[0]), sides[1]))
        assert pairs[:count] == [self.inputs[i] for i in index] and len(pairs) == count + math.ceil(count * self.amount)
        assert all(pair in self.allowed_negatives(index[j % count]) for j, pair in enumerate(pairs[count:]))
        if "edge_label" in self.options or self.mode == "binary":
            labels = [i + 1 if "edge_label" in self.options else 1 for i in index]
            assert store.edge_label.tolist() == labels + [0] * (len(pairs) - count)
        if self.time_attr:
            times = left.seed_time if self.mode == "triplet" else store.edge_label_time
            assert times.tolist() == [self.times[index[j % count]] for j in range(len(sides[0]))]

        seeds, links = {name: [] for name in self.graph.counts}, []
        for name, side, rows in zip(ends(self.key), sides, places):
            if self.disjoint:
                assert rows == list(range(len(seeds[name]), len(seeds[name]) + len(side)))
                seeds[name] += [(node, len(links) + j) for j, node in enumerate(side)]
                links += [j % count for j in range(len(side))]
            else:
                seeds[name] = sorted({*seeds[name], *((node, None) for node in side)}, key=lambda row: row[0])
        banned = set()
        for j, pair in enumerate(pairs) if self.options.get("exclude_seed_edges") else ():
            place = j % count if self.disjoint else None
            banned |= {(self.key, *pair, place), *((name, *pair[::-1], place) for name in self.reverses)}
        return seeds, dict(enumerate(links)), banned

    def check_nodes(self, batch, index):
        """As `check_links`."""
        store, seeds = stores_of(batch)[0][self.key], {name: [] for name in self.graph.counts}
        seeds[self.key] = [(self.inputs[i], j if self.disjoint else None) for j, i in enumerate(index)]
        assert store.batch_size == len(index)
        assert "input_time" not in self.options or store.seed_time.tolist() == [self.times[i] for i in index]
        return seeds, dict(enumerate(range(len(index)))), set()

    def time_of(self, name, edge):
        if self.time_attr == "time":
            return self.graph.node_times[ends(name)[0]][edge.source] if ends(name)[0] in self.timed else None
        return edge.time if name in self.timed else None

    def eligible(self, name, node, place, index, banned):
        """The edges into a node of the subgraph of the input at ``place``, by time and then in input order."""
        found = [e for e in self.graph.edges[name] if e.destination == node and (name, *e[1:3], place) not in banned]
        if found and self.time_of(name, found[0]) is not None:
            found = [edge for edge in found if self.time_of(name, edge) <= self.times[index[place]]]
            found.sort(key=lambda edge: self.time_of(name, edge))
        return found

    def check_draw(self, name, drawn, eligible, fanout):
        if fanout < 0 or not eligible:
            assert drawn == eligible
            return
        if self.options.get("temporal_strategy") == "last" and self.time_of(name, eligible[0]) is not None:
            eligible = eligible[-fanout:]
        replace, places = self.options.get("replace"), [eligible.index(edge) for edge in drawn]
        assert len(drawn) == (fanout if replace else min(fanout, len(eligible)))
        assert places == sorted(places if replace else set(places))
        heavy = {edge for edge in eligible if edge.weight}
        if "weight_attr" in self.options and not heavy.issuperset(drawn):  # weight 0 only fills up a fanout
            assert not heavy if replace else heavy.issubset(drawn)

    def listed_edges(self, batch, name):
        """(source row, destination row, edge) for each edge of a type."""
        store, edges = stores_of(batch)[1][triple(name)], self.graph.edges[name]
        assert store.edge_attr[:, 0].tolist() == (store.e_id + 1).tolist()
        return list(zip(*store.edge_index.tolist(), [edges[i] for i in store.e_id.tolist()], strict=True))

    def check(self, batch, induced):
        """``induced`` is ``None``, or the same batch with ``subgraph_type="induced"``. Returns its inputs."""
        nodes, edges = stores_of(batch)
        index = (edges[triple(self.key)] if self.is_link else nodes[self.key]).input_id.tolist()
        seeds, places, banned = (self.check_links if self.is_link else self.check_nodes)(batch, index)
        rows, sizes = Rows(seeds, True, self.disjoint, False), {name: [0, len(own)] for name, own in seeds.items()}
        left = {name: self.listed_edges(batch, name) for name in self.graph.edges}
        for hop in range(self.hops):
            for name in self.graph.edges:
                (source, destination), count = ends(name), edges[triple(name)].num_sampled_edges[hop]
                found, expected, left[name] = left[name][:count], [], left[name][count:]
                for column in range(*sizes[destination][hop : hop + 2]):
                    node, owner = rows.entries[destination][column]
                    drawn = [edge for _, own, edge in found if own == column]
                    eligible = self.eligible(name, node, places.get(owner), index, banned)
                    self.check_draw(name, drawn, eligible, self.fanouts[name][hop])
                    expected += [(rows.add(source, edge.source, owner), column, edge) for edge in drawn]
                assert found == expected
            for name, own in rows.entries.items():
                sizes[name].append(len(own))
        assert not any(left.values())
        for name, own in rows.entries.items():
            store = nodes[name]
            assert store.n_id.tolist() == [node for node, _ in own] == (store.x[:, 0] - 1).tolist()
            assert store.num_sampled_nodes == [end - start for start, end in itertools.pairwise(sizes[name])]
            assert store.batch.tolist() == [o % len(index) for _, o in own] if self.disjoint else "batch" not in store
            assert induced is None or torch.equal(stores_of(induced)[0][name].n_id, store.n_id)
        for name in () if induced is None else self.graph.edges:
            source, destination = ends(name)
            assert self.listed_edges(induced, name) == [
                (row, column, edge)
                for column, (node, owner) in enumerate(rows.entries[destination])
                for edge in self.eligible(name, node, places.get(owner), index, banned)
                if (row := rows.find(source, edge.source, owner)) is not None
            ]
        return index

    def run(self):
        """Returns the number of batches that were checked."""
        try:
            return self.check_all()
        except ValueError as error:  # with a fractional amount, it may be only calibration that meets such a link
            if "has no strict negative" not in str(error):
                raise
            assert not all(map(self.allowed_negatives, range(len(self.inputs))))
            return 0

    def check_all(self):
        batches = list(self.loader())
        induced = self.loader(subgraph_type="induced") if self.chance(0.3) else [None] * len(batches)
        seen = [i for pair in zip(batches, induced, strict=True) for i in self.check(*pair)]
        assert (sorted(seen) if self.options["shuffle"] else seen) == list(range(len(self.inputs)))
        twin = self.pick(self.padded, self.threaded, self.resumed, self.on_ranks, None)
        if twin is not None:
            twin(batches)
        return len(batches)

    def padded(self, batches):
        for padded, batch in zip(self.loader(sizes="auto"), batches, strict=True):
            check_padded(padded, batch)

    def threaded(self, batches):
        assert [*map(plain, self.loader(num_workers=self.pick(None, 2)))] == [*map(plain, batches)]

    def resumed(self, batches):
        first, second, count = self.loader(), self.loader(seed=0), self.rng.randint(1, len(batches))
        found = list(itertools.islice(first, count))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert [*map(plain, [*found, *second])] == [*map(plain, batches)]

    def on_ranks(self, batches):
        steps = zip(*(self.loader(rank=rank, world_size=2) for rank in range(2)), strict=True)
        found = list(itertools.chain(*steps))
        assert [*map(plain, found[: len(batches)])] == [*map(plain, batches)] and len(found) <= len(batches) + 1
        assert all(not len(store.n_id) for batch in found[len(batches) :] for store in stores_of(batch)[0].values())
