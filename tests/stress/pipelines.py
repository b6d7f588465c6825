"""Generated pipelines, checked stage by stage against the plain reference.

For a long run, with every combination of dtypes:

    NUMBA_BOUNDSCHECK=1 python -m tests.stress.pipelines 100000

``--kind tables`` runs them on graphs from `gb.from_tables`, and ``--kind pyg`` checks PyG's neighbour loaders.
Under ``torchrun``, the same pipelines run on a sharded graph, and are compared with those on the whole.
"""

import argparse
import collections
import functools
import os
import sys
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import gbpipes as gb
from gbpipes.core.record import replace
from tests.collective.job import gathered
from tests.sampling import plain_reference as reference
from tests.sampling import plain_walks
from tests.sampling.plain_reference import ends, lists, typed
from tests.stress.choices import Choices
from tests.stress.tables import Database
from tests.support import assert_same


def spelled(values):
    return values.get(None, values)


class Case(Choices):
    """One pipeline, a function of its number. ``every_dtype`` costs minutes of compiling."""

    node_time, edge_time = "born", "time"
    share_timed, time_zero = 0.3, 0

    def __init__(self, number, every_dtype=False):
        super().__init__(number)
        self.stages = []  # (add the stage to a pipe, check its output against its input)
        self.borrowed = self.outward = False
        self.graph = self.choose_graph(every_dtype)
        self.items = self.choose_items()
        self.batch_size, self.shuffle = self.pick(2, 3, 8, 8), self.chance(0.5)
        self.choose_stages()

    def choose_graph(self, every_dtype):
        self.is_typed = self.chance(0.6)
        self.plain = reference.random_plain_graph(self.rng, self.is_typed, most_edges=self.pick(30, 30, 30, 200))
        floats = torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64
        graph = self.plain.build(self.pick(*floats) if every_dtype else torch.float32)
        if every_dtype:
            graph.csc_indptr = graph.csc_indptr.to(self.pick(torch.int32, torch.int64))
            graph.indices = graph.indices.to(self.pick(torch.int32, torch.int64))
            if self.is_typed:
                graph.type_per_edge = graph.type_per_edge.to(self.pick(torch.uint8, torch.int64))
        if self.is_typed and self.chance(0.3):
            graph.edge_type_to_id = dict(reversed(graph.edge_type_to_id.items()))
            graph.node_type_to_id = dict(reversed(graph.node_type_to_id.items()))
        return graph

    def choose_items(self):
        counts = self.plain.counts
        filled = [name for name in counts if counts[name]]
        relations = [name for name in self.plain.edges if all(counts[end] for end in ends(name))]
        self.kind = self.pick("nodes", "nodes", *["links"] * 4 * bool(relations), "hyperlinks")
        self.timed, old = self.chance(self.share_timed), self.chance(0.35)
        if self.kind == "nodes":
            name, keys = "seed_nodes" if old else "seeds", {key: [key] for key in filled}
        elif self.kind == "links":
            name, keys = "node_pairs" if old else "seeds", {key: ends(key) for key in relations}
        else:
            columns = [self.pick(*filled) for _ in range(4)]
            name, keys = "seeds", {":".join(columns) if self.is_typed else None: columns}
        dtype, sets = self.pick(torch.int32, torch.int64, torch.int64, torch.int16), {}
        for key in self.rng.sample(list(keys), self.rng.randint(1, len(keys))):
            count = self.rng.randint(1, 4)
            rows = [[self.rng.randrange(counts[end]) for end in keys[key]] for _ in range(count)]
            if self.kind == "links" and self.plain.edges[key] and self.chance(0.7):
                rows = [self.pick(*self.plain.edges[key])[1:3] for _ in range(count)]
            columns = {name: torch.tensor(rows, dtype=dtype).squeeze(1)}
            if self.timed:
                columns["timestamp"] = torch.tensor([self.rng.randint(-3, 11) for _ in range(count)]) + self.time_zero
            sets[key] = gb.ItemSet(tuple(columns.values()), names=tuple(columns))
        self.seed_types = list(sets)
        return gb.HeteroItemSet(sets) if self.is_typed else sets[None]

    def add(self, form, check, *arguments, **options):
        self.story.append((form, arguments, options))
        self.stages.append((lambda pipe: getattr(pipe, form)(*arguments, **options), check))

    def choose_stages(self):
        links = self.kind == "links"
        negatives = self.pick(None, "before", "before", "after", "after") if links else None
        if self.kind == "nodes" and self.chance(0.2):
            self.add_walks()
        if negatives == "before":
            self.add_negatives()
        by_walks = self.chance(0.14) and self.pick(self.add_walk_neighbors, self.add_ppr_neighbors)()
        disjoint = not by_walks and self.add_neighbors()
        later = [self.add_fetch if by_walks else functools.partial(self.add_fetch, True)] * self.chance(0.4)
        later += [self.add_exclusion] * (links and not by_walks and self.chance(0.4))
        later += [functools.partial(self.add_negatives, True)] * (negatives == "after" and not (self.timed or disjoint))
        later += [lambda: self.add("copy_to", lambda given, batch: assert_same(batch, given), "cpu")] * self.chance(0.1)
        self.rng.shuffle(later)
        for choose in later:
            choose()
        if self.chance(0.12):
            bounded = not by_walks and not self.induced and self.chance(0.3)
            self.add("pad_to_fixed_size", check_padding, "worst_case" if bounded else "auto")
            if self.chance(0.4):
                self.add_fetch(not by_walks)

    def add_negatives(self, borrowed=False):
        counts, ratio, self.borrowed = self.plain.counts, self.pick(1, 1, 2, 5), borrowed
        weights = {
            name: torch.tensor([self.pick(0.0, 1e-9, 1.0, 50.0) for _ in range(n)]) for name, n in counts.items()
        }
        known = {
            key: torch.tensor([[self.rng.randrange(counts[end]) for end in ends(key)] for _ in range(12)])
            for key in self.seed_types[: self.pick(1, 4)]
        }
        options = {
            **self.sometimes(0.5, corrupt=self.pick("source", "either", "both")),
            **self.sometimes(0.4, strict=True),
            **self.sometimes(0.2, exclude_self_loops=True),
            **self.sometimes(0.2, known_positives=spelled(known)),
            **self.sometimes(0.3, weights=self.pick("degree", spelled(weights)), power=self.pick(1, 0.75, -1)),
            **self.sometimes(0.4 * self.timed, node_timestamp_attr_name=self.node_time),
        }
        self.negative_options = options
        check = functools.partial(reference.check_negatives, self.plain, ratio=ratio, **options)
        self.add("sample_uniform_negative", check, self.graph, ratio, **options)

    def exclusion_options(self):
        names = list(self.plain.edges)
        mapping = {name: other for name in names for other in names if ends(name) == ends(other)[::-1]}
        if not self.is_typed:
            return self.sometimes(0.6, include_reverse_edges=True)
        return self.sometimes(0.7 * bool(mapping), include_reverse_edges=True, reverse_etypes_mapping=mapping)

    def choose_fanout(self):
        each = [self.pick(-1, 0, 1, 2, 2, 3, 5) for _ in self.plain.edges]
        named = dict(sorted(zip(self.plain.edges, each), key=lambda _: self.rng.random()))
        return self.pick(each[0], each[0], torch.tensor(each), *[named] * self.is_typed)

    def add_neighbors(self):
        """Returns whether the subgraphs are disjoint."""
        labor, temporal = self.chance(0.4), self.timed and self.chance(0.85)
        options = {
            **self.sometimes(0.25, replace=True),
            **self.sometimes(0.3, prob_name="weight"),
            **self.sometimes(0.25, disjoint=True),
            **self.sometimes(0.2, direction="out"),
            **self.sometimes(0.4 * (self.kind == "links"), exclude_seed_edges=True, **self.exclusion_options()),
        }
        if temporal:
            times = {"edge_timestamp_attr_name": self.edge_time}, {"node_timestamp_attr_name": self.node_time}
            options |= self.pick(times[0], times[0], times[1], times[0] | times[1]) if self.edge_time else times[1]
            options |= self.sometimes(0.3, inclusive=True)
            options |= self.sometimes(0.4, window=self.pick(0, 2, 5, 9, 2**63 - 1))
            options |= self.sometimes(0.6 * (not labor and "replace" not in options), strategy="last")
        else:
            options |= self.sometimes(0.2, deduplicate=False)
            options |= self.sometimes(
                0.3 * labor, layer_dependency=self.chance(0.5), batch_dependency=self.pick(0, 1, 3)
            )
        merges = options.get("disjoint", False) if temporal else options.get("deduplicate", True)
        small = self.graph.total_num_edges < 40
        fanouts = [
            self.choose_fanout() for _ in range(self.pick(0, 1, 1, 1, *[2, 2, 2, 2 + merges] * (merges or small)))
        ]
        self.num_hops = len(fanouts)
        form = "temporal_" * temporal + ("sample_layer_neighbor" if labor else "sample_neighbor")
        self.outward, self.induced = "direction" in options, bool(merges and fanouts and self.chance(0.15))
        twin = iter(getattr(self.pipe(), form)(self.graph, fanouts, **options)) if self.induced else None

        def check(given, batch):
            if self.induced:
                rows = reference.check_induced(self.plain, given, next(twin), batch, fanouts, **options)
            else:
                rows = reference.check_neighbors(self.plain, given, batch, fanouts, **options)
            self.owned_rows = rows if temporal or "disjoint" in options else None

        self.add(form, check, self.graph, fanouts, **options, **{"induced": True} if self.induced else {})
        return "disjoint" in options

    def walk_options(self, starts):
        """``None`` unless each of ``starts`` has a closed metapath."""
        direction = self.pick("in", "out")
        options = {
            "direction": direction,
            **self.sometimes(0.4, prob_name="weight"),
            **self.sometimes(0.3, stop_prob=0.4),
        }
        if not self.is_typed:
            return options
        steps = {name: ends(name)[:: 1 if direction == "out" else -1] for name in self.plain.edges}
        closed = [[name] for name in steps if len(set(steps[name])) == 1]
        closed += [[first, second] for first in steps for second in steps if steps[first] == steps[second][::-1]]
        self.rng.shuffle(closed)
        paths = {steps[path[0]][0]: path for path in closed}
        return options | {"metapath": list(paths.values())} if paths and set(starts) <= set(paths) else None

    def add_walks(self):
        options, length, count = self.walk_options(self.seed_types), self.rng.randint(0, 5), self.pick(1, 3)
        if options is not None:
            biases = 1e-100, 1e-30, 0.25, 1, 4, 1e30, 1e100
            options |= self.sometimes(0.6, p=self.pick(*biases), q=self.pick(*biases))
            length, count = (length + 2, 8) if "p" in options else (length, count)  # they act from the second step
            check = functools.partial(plain_walks.check_walks, self.plain, length=length, num_walks=count, **options)
            self.add("sample_random_walk", check, self.graph, length, count, **options)

    def add_walk_neighbors(self):
        options = self.walk_options([])
        if options is None:
            return False
        options |= self.sometimes(0.5 * (self.kind == "links"), exclude_seed_edges=True, **self.exclusion_options())
        options |= {"num_walks": self.pick(1, 6), "num_traversals": self.pick(1, 2)}
        fanouts = [self.pick(-1, 0, 1, 3) for _ in range(self.pick(1, 2))]
        check = functools.partial(plain_walks.check_walk_neighbors, self.plain, fanouts=fanouts, **options)
        self.add("sample_random_walk_neighbor", check, self.graph, fanouts, **options)
        return True

    def add_ppr_neighbors(self):
        options = {
            "alpha": self.pick(0.15, 0.5, 0.99),
            "eps": self.pick(1e-9, 1e-9, 1e-4, 0.1),
            "direction": self.pick("in", "out"),
            **self.sometimes(0.4, prob_name="weight"),
            **self.sometimes(0.5 * (self.kind == "links"), exclude_seed_edges=True, **self.exclusion_options()),
        }
        fanouts = [self.pick(-1, 0, 1, 3) for _ in range(self.pick(1, 2))]
        check = functools.partial(plain_walks.check_ppr_neighbors, self.plain, fanouts=fanouts, **options)
        self.add("sample_ppr_neighbor", check, self.graph, fanouts, **options)
        return True

    def add_exclusion(self):
        options = self.exclusion_options()
        known = {"borrowed": self.borrowed, "outward": self.outward}

        def check(given, batch):
            reference.check_exclusion(self.plain, given, batch, **known, rows=self.owned_rows, **options)
            if batch.edge_features:
                self.check_features(given, batch)

        self.add("exclude_seed_edges", check, **options)

    def add_fetch(self, of_edges=False):
        sizes = {("node", name): count for name, count in self.plain.counts.items()}
        sizes |= {("edge", name): len(edges) for name, edges in self.plain.edges.items()} if of_edges else {}
        self.bases = {key: 1000 * (i + 1) for i, key in enumerate(sizes)}
        features = {(*key, "x"): torch.arange(count)[:, None] + self.bases[key] for key, count in sizes.items()}
        store = gb.BasicFeatureStore({key: gb.TorchBasedFeature(value) for key, value in features.items()})
        keys = [spelled({name: ["x"] for domain, name in sizes if domain == d}) or None for d in ("node", "edge")]
        self.add("fetch_feature", self.check_features, store, *keys)

    def check_features(self, given, batch):
        for domain, name in self.bases:
            held = reference.turned(name) if self.outward and domain == "edge" else name
            parts = [(batch.node_features, batch.input_nodes, batch.input_nodes_mask)]
            if domain == "edge":
                layers = zip(batch.edge_features, batch.sampled_subgraphs, strict=True)
                parts = [(features, layer.original_edge_ids, layer.edges_mask) for features, layer in layers]
            for features, ids, mask in parts:
                expected = (typed(ids)[held] + self.bases[domain, name]) * (1 if mask is None else typed(mask)[held])
                assert features["x" if name is None else (held, "x")][:, 0].tolist() == expected.tolist()

    def pipe(self, taps=None):
        """With ``taps``, each stage's latest output is kept there under its position."""

        def tapped(pipe, position):
            return pipe if taps is None else pipe.map(lambda batch: taps.update({position: replace(batch)}) or batch)

        pipe = tapped(gb.ItemSampler(self.items, self.batch_size, shuffle=self.shuffle, seed=self.number), 0)
        for position, (add, _) in enumerate(self.stages, 1):
            pipe = tapped(add(pipe), position)
        return pipe

    def on_ranks(self, graph):
        """This rank's pipe, with ``graph`` in place of the case's own."""
        pipe = gb.DistributedItemSampler(
            self.items, self.batch_size, shuffle=self.shuffle, seed=self.number, even_steps=True
        )
        for form, arguments, options in self.story:
            pipe = getattr(pipe, form)(*(graph if given is self.graph else given for given in arguments), **options)
        return pipe

    def needs_whole_graph(self):
        """The name of the first option that a sharded graph must refuse, if there is one."""
        for form, _, options in self.story:
            needs = {
                form: "walk" in form or "ppr" in form,
                "direction='out'": options.get("direction") == "out",
                "strict": "strict" in options,
                "weights='degree'": isinstance(options.get("weights"), str),
            }
            if any(needs.values()):
                return max(needs, key=needs.get)
        return None

    def run_sharded(self):
        """On every rank of a job. Returns the number of this rank's batches that were compared."""
        sharded = gb.ShardedGraph.split(self.graph)
        if (name := self.needs_whole_graph()) is not None:
            with pytest.raises(ValueError, match=f"^{name} needs the whole graph"):
                self.on_ranks(sharded)
            return 0
        expected = failure = None
        try:
            expected = list(self.on_ranks(self.graph))
        except ValueError as error:
            failure = str(error)
        loader = gb.DataLoader(self.on_ranks(sharded), self.pick(0, 1, 2))
        if any(gathered(failure) if self.num_hops else [failure]):
            with pytest.raises((ValueError, RuntimeError), match="can have no negative|Its own error"):
                list(loader)
            return 0
        assert_same(list(loader), expected)
        return len(expected)

    def run(self):
        """Returns the number of batches that were checked."""
        taps, batches = {}, []
        try:
            for batch in self.pipe(taps):
                for position, (_, check) in enumerate(self.stages):
                    check(taps[position], taps[position + 1])
                batches.append(batch)
        except ValueError as error:
            if "can have no negative" not in str(error):
                raise
            allowed = reference.allowed_negatives(self.plain, taps[0], **self.negative_options)
            assert not all(all(sets) for sets in allowed.values())
            return len(batches)
        assert len(batches) == -(-len(self.items) // self.batch_size)
        assert_same(list(self.pipe()), batches)  # with no taps between them, stages may run as one step
        if self.chance(0.05 if self.is_typed else 0.3):  # by default, small untyped batches are sampled in chunks
            assert_same(list(gb.DataLoader(self.pipe(), num_workers=self.pick(2, None, None))), batches)
        return len(batches)


class TableCase(Case):
    """A pipeline on the graph of random tables, whose edges and times the reference works out from the cells."""

    node_time, edge_time = "timestamp", None
    share_timed, time_zero = 0.9, Database.TIME_ZERO

    def choose_graph(self, every_dtype):
        database = Database(self.number)
        self.is_typed, (graph, self.plain) = True, database.build()
        return graph


def check_padding(given, batch):
    assert_same(batch.unpad(), given)
    for layer, real in zip(batch.sampled_subgraphs, given.sampled_subgraphs, strict=True):
        rows, columns = lists(layer.rows_mask), lists(layer.columns_mask)
        for masks, ids in ((rows, real.original_row_node_ids), (columns, real.original_column_node_ids)):
            for key, mask in masks.items():
                count = len(typed(ids)[key])
                assert mask == [True] * count + [False] * (len(mask) - count) and count < len(mask)
        for name, csc in typed(layer.sampled_csc).items():
            source, destination = ends(name)
            mask, targets = lists(layer.edges_mask)[name], gb.expand_indptr(csc.indptr).tolist()
            assert sum(mask) == len(typed(real.sampled_csc)[name].indices)
            assert [rows[source][i] for i in csc.indices.tolist()] == mask
            assert [columns[destination][i] for i in targets] == mask


def case_class(kind):
    if kind == "pyg":
        from tests.stress.pyg_loaders import LoaderCase  # PyG is an extra

        return LoaderCase
    return TableCase if kind == "tables" else Case


def run_case(number, every_dtype=False, kind="pipes"):
    """Build and check one pipeline. Returns it, and the number of its batches."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gb.GBWarning)
        case = case_class(kind)(number, every_dtype)
        return case, case.run_sharded() if dist.is_initialized() else case.run()


def main():
    parser = argparse.ArgumentParser(description="Check generated pipelines against the plain reference.")
    parser.add_argument("count", type=int)
    parser.add_argument("--kind", choices=["pipes", "tables", "pyg"], default="pipes")
    parser.add_argument("--first", type=int, default=0, help="the number of the first pipeline")
    parser.add_argument("--few-dtypes", action="store_true", help="compile only what the default tests do")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    failures, stages, batches = collections.Counter(), collections.Counter(), 0
    for done, number in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
        try:
            case, count = run_case(number, not arguments.few_dtypes, arguments.kind)
            stages.update(form for form, _, _ in case.story)
            batches += count
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            failures[kind := (type(error).__name__, place.name, place.lineno)] += 1
            if failures[kind] == 1:
                print(f"Pipeline {number} failed:\n{traceback.format_exc(-3)}", flush=True)
        if done % 5000 == 0 or done == arguments.count:
            seconds = time.process_time()
            print(
                f"{done} pipelines, {batches} batches, {failures.total()} failures, {seconds:.0f} s of CPU", flush=True
            )
    print(f"Stages: {dict(stages)}\nFailures: {dict(failures)}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
