"""Random relational databases, and in plain Python the graph that `gb.from_tables` must make of them."""

import csv
import datetime
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch

import gbpipes as gb
from tests.sampling.plain_reference import Edge, PlainGraph
from tests.stress.choices import Choices

SPELLINGS = {  # of a time in seconds since 1970
    "seconds": lambda time: time,
    "a fraction later": lambda time: time + 0.75,
    "UTC": lambda time: datetime.datetime.fromtimestamp(time + 0.25, datetime.timezone.utc).replace(tzinfo=None),
    "a zone": lambda time: datetime.datetime.fromtimestamp(time, datetime.timezone(datetime.timedelta(hours=-5))),
}


class Database(Choices):
    """Has empty tables, links to a table itself, lists of keys, empty and dangling keys, and tied and empty times."""

    TIME_ZERO = 1_700_000_000

    def __init__(self, number):
        super().__init__(f"tables {number}")
        names = ["a", "b", "c"][: self.rng.randint(1, 3)]
        self.counts = {name: self.rng.randint(name == "a", self.pick(4, 9, 20)) for name in names}
        self.forms = {name: self.pick("dict", "arrow", "parquet", "csv") for name in names}
        self.keys = {name: self.choose_keys(name) for name in names}
        self.cells = {name: {"id": self.keys[name], "row": list(range(self.counts[name]))} for name in names}
        self.links, self.pairs, self.times = {}, {}, {}
        for column in "rst"[: self.rng.randint(1, 3)]:
            self.add_link(self.pick(*names), column, self.pick(*names))
        self.missing = self.pick("future", "past", "warn")
        for name in names:
            if name == "a" or self.chance(0.6):
                self.add_times(name)

    def choose_keys(self, name):
        count = self.counts[name]
        numbers = self.pick(list(range(count)), self.rng.sample(range(-30, 30), count))
        spell = self.pick(int, int, lambda number: 2**60 + number, "key {}".format)
        return [*map(spell, numbers)]

    def add_link(self, table, column, target):
        keys = self.keys[target]
        dangling = "no key" if keys and isinstance(keys[0], str) else 999
        is_list = self.forms[table] != "csv" and self.chance(0.3)
        cells = [
            [
                self.pick(*keys, *keys, *keys[:1] * 4, dangling)
                for _ in range(self.pick(0, 1, 1, 1, 3 if is_list else 1))
            ]
            for _ in range(self.counts[table])
        ]
        self.cells[table][column] = cells if is_list else [cell[0] if cell else None for cell in cells]
        self.links[f"{table}.{column}"] = target
        pairs = [(row, keys.index(key)) for row, cell in enumerate(cells) for key in cell if key in keys]
        self.pairs[f"{table}:{column}:{target}"] = pairs
        self.pairs[f"{target}:rev_{column}:{table}"] = [pair[::-1] for pair in pairs]

    def add_times(self, name):
        times = [self.TIME_ZERO + self.rng.randint(-5, 9) for _ in range(self.counts[name])]
        times = sorted(times) if self.chance(0.3) else times
        self.times[name] = [None if row and self.chance(0.1) else time for row, time in enumerate(times)]
        spell = self.pick(*SPELLINGS.values())
        self.cells[name]["at"] = [None if time is None else spell(time) for time in self.times[name]]

    def table(self, name, folder):
        cells, form, path = self.cells[name], self.forms[name], Path(folder, f"{name}.{self.forms[name]}")
        if form in ("dict", "arrow"):
            return cells if form == "dict" else pa.table(cells)
        if form == "parquet":
            pa.parquet.write_table(pa.table(cells), path, row_group_size=3)
        else:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([cells, *zip(*cells.values())])
        return path

    def plain_graph(self, order):
        """Each type's edges are in the order of their sources' times, as they are stored."""
        known = [time for times in self.times.values() for time in times if time is not None]
        fill = min(known) - 1 if self.missing == "past" else 2**63 - 1
        times = {name: [fill if time is None else time for time in own] for name, own in self.times.items()}
        edges = {}
        for name in order:
            born = times.get(name[0], [0] * self.counts[name[0]])
            listed = [Edge(i, *pair, self.pick(0, 0.5, 1, 3), 0) for i, pair in enumerate(self.pairs[name])]
            edges[name] = sorted(listed, key=lambda edge: born[edge.source])
        return PlainGraph(self.counts, edges, times)

    def build(self):
        """The library's graph, to which the edge attribute ``weight`` is added, and the plain one."""
        with tempfile.TemporaryDirectory() as folder:
            dataset = gb.from_tables(
                {name: self.table(name, folder) for name in self.counts},
                keys=dict.fromkeys(self.counts, "id"),
                links=self.links,
                times=dict.fromkeys(self.times, "at"),
                missing_times=self.missing,
            )
        graph = dataset.graph
        order = sorted(graph.edge_type_to_id, key=graph.edge_type_to_id.get)
        assert graph.num_nodes == self.counts and set(order) == set(self.pairs)
        for name, count in self.counts.items():
            if count:
                assert dataset.feature.read("node", name, "row").tolist() == list(range(count))
                assert np.array_equal(dataset.node_names[name].ids(self.keys[name]), range(count))
        plain = self.plain_graph(order)
        weights = {(i, edge.id): edge.weight for i, name in enumerate(order) for edge in plain.edges[name]}
        stored = zip(graph.type_per_edge.tolist(), graph.edge_attribute(gb.ORIGINAL_EDGE_ID).tolist())
        graph.add_edge_attribute("weight", torch.tensor([weights[key] for key in stored], dtype=torch.float32))
        return graph, plain
