"""What the samplers promise, in plain Python on lists of edges.

A check takes from a batch only which edges or nodes were drawn. It tests that they were allowed, and works out
everything else for itself. Untyped graphs have the one type ``None``.
"""

import itertools
from typing import NamedTuple

import torch

import gbpipes as gb


class Edge(NamedTuple):
    id: int
    source: int
    destination: int
    weight: float
    time: int


def ends(name):
    return (None, None) if name is None else tuple(name.split(":")[::2])


def turned(name):
    return None if name is None else "{2}:rev_{1}:{0}".format(*name.split(":"))


def typed(value):
    return value if isinstance(value, dict) else {None: value}


def lists(value):
    return {key: ids.tolist() for key, ids in typed(value).items()}


class PlainGraph:
    """``counts`` and ``node_times`` by node type, and ``edges`` by edge type, each in the order of the types' IDs."""

    def __init__(self, counts, edges, node_times):
        self.counts, self.edges, self.node_times = counts, edges, node_times
        self.into = {}
        for name, listed in edges.items():
            for edge in listed:
                self.into.setdefault((name, edge.destination), []).append(edge)

    def reversed(self):
        edges = {
            turned(name): [
                edge._replace(source=edge.destination, destination=edge.source)
                for edge in sorted(listed, key=lambda edge: edge.destination)
            ]
            for name, listed in self.edges.items()
        }
        return PlainGraph(self.counts, edges, self.node_times)

    def pairs(self, name):
        return {(edge.source, edge.destination) for edge in self.edges.get(name, ())}

    def build(self, weight_dtype=torch.float32):
        """The library's graph, with the attributes ``weight``, ``time`` and ``born``."""

        def column(field, dtype=torch.int64):
            values = {name: [getattr(edge, field) for edge in listed] for name, listed in self.edges.items()}
            return {name: torch.tensor(listed, dtype=dtype) for name, listed in values.items()}

        def spelled(values):
            return values.get(None, values)

        sources, destinations = column("source"), column("destination")
        born = {name: torch.tensor(times, dtype=torch.int64) for name, times in self.node_times.items()}
        return gb.from_edges(
            spelled({name: (sources[name], destinations[name]) for name in self.edges}),
            spelled(self.counts),
            node_attributes={"born": spelled(born)},
            edge_attributes={"weight": spelled(column("weight", weight_dtype)), "time": spelled(column("time"))},
        )


def random_plain_graph(rng, is_typed, most_nodes=9, most_edges=30):
    """Has loops, parallel edges, isolated nodes, empty types, zero weights and tied times."""
    names = ["a", "b", "c"][: rng.randint(1, 3)] if is_typed else [None]
    counts = {name: rng.randint(name in ("a", None), most_nodes) for name in names}
    relations = {f"{rng.choice(names)}:{rng.choice('rs')}:{rng.choice(names)}" for _ in range(rng.randint(1, 4))}
    edges, in_time_order = {}, rng.random() < 0.5
    for name in sorted(relations) if is_typed else [None]:
        sources, destinations = (counts[end] for end in ends(name))
        count = rng.choice([0, rng.randint(1, 5), *rng.sample(range(most_edges), 4)]) * (sources * destinations > 0)
        times = [rng.randint(-3, 9) for _ in range(count)]
        edges[name] = [
            Edge(i, rng.randrange(sources), rng.randrange(destinations), rng.choice([0, 0.5, 1, 3]), time)
            for i, time in enumerate(sorted(times) if in_time_order else times)
        ]
    return PlainGraph(counts, edges, {name: [rng.randint(-5, 7) for _ in range(counts[name])] for name in names})


def links_of(batch, prefix=""):
    """By type, the positives and then the negatives as tuples, and how many are positives."""
    if batch.node_pairs is None:
        rows = lists(getattr(batch, f"{prefix}seeds"))
        labels = {} if batch.indexes is None else lists(batch.labels)
        return {key: ([*map(tuple, rows[key])], int(sum(labels.get(key, [1] * len(rows[key]))))) for key in rows}
    found = {}
    for key, pair in typed(getattr(batch, f"{prefix}node_pairs")).items():
        positives = list(zip(*(ids.tolist() for ids in pair)))
        sides = [typed(getattr(batch, f"{prefix}negative_{side}")).get(key) for side in ("srcs", "dsts")]
        ratio = max((side.shape[1] for side in sides if side is not None), default=0)
        sides = [None if side is None else side.tolist() for side in sides]
        negatives = [
            tuple(positive[end] if sides[end] is None else sides[end][i][j] for end in (0, 1))
            for i, positive in enumerate(positives)
            for j in range(ratio)
        ]
        found[key] = positives + negatives, len(positives)
    return found


def is_node_batch(batch):
    return batch.node_pairs is None and all(ids.ndim == 1 for ids in typed(batch.seeds).values())


def _scan(batch):
    """The seeds' (key, row, column, node type, ID), in the order in which they become rows."""
    if is_node_batch(batch):
        return [(key, i, 0, key, node) for key, ids in lists(batch.seeds).items() for i, node in enumerate(ids)]
    links, cells = links_of(batch), []
    if batch.node_pairs is not None:
        cells += [(key, i, end) for key, (_, count) in links.items() for end in (0, 1) for i in range(count)]
        for end, side in enumerate((batch.negative_srcs, batch.negative_dsts)):
            if all(ids is not None for ids in typed(side).values()):
                cells += [(key, i, end) for key, (rows, count) in links.items() for i in range(count, len(rows))]
    else:
        for key, (rows, _) in links.items():
            grid = [(key, i, j) for i, row in enumerate(rows) for j in range(len(row))]
            cells += grid if key is None else sorted(grid, key=lambda cell: cell[2])

    def node_type(key, row, column):
        return None if key is None else ends(key)[column] if len(row) == 2 else key.split(":")[column]

    return [(key, i, j, node_type(key, links[key][0][i], j), links[key][0][i][j]) for key, i, j in cells]


def check_seeds(graph, given, batch, disjoint):
    """Check the compacted seeds. Returns the last layer's columns by type, as (ID, owner), and the owners' times."""
    cells, stamps = _scan(given), vars(given).get("timestamp")
    owners = {}
    for key in typed(given.seeds):
        owners.update({(key, i): len(owners) + i for i in range(len(typed(given.seeds)[key]))})
    times = {}
    for key, stamp in () if stamps is None else lists(stamps).items():
        ratio = len(typed(given.seeds)[key]) // max(len(stamp), 1) - 1
        for i, time in enumerate(stamp + [time for time in stamp for _ in range(ratio)]):
            times[owners[key, i]] = time

    of_nodes = is_node_batch(given)
    merges = not of_nodes and (disjoint or stamps is None)
    compacted = {} if of_nodes else links_of(batch, "compacted_")
    columns = {name: [] for name in graph.counts}
    for key, i, j, node_type, node in cells:
        entry = node, owners[key, i] if disjoint or stamps is not None else None
        if not merges or entry not in columns[node_type]:
            columns[node_type].append(entry)
        if not of_nodes:
            row = columns[node_type].index(entry) if merges else len(columns[node_type]) - 1
            assert compacted[key][0][i][j] == row
    return columns, times


def banned_pairs(batch, options, borrowed=False, per_seed=False):
    """By edge type, the (source, destination, owner) that excluding seed edges removes. ``None`` is every owner."""
    given, owners = {}, itertools.count()
    for key, (rows, count) in links_of(batch).items():
        if per_seed and batch.node_pairs is not None:
            rows = [rows[i] for i in lists(batch.indexes).get(key)] if len(rows) > count else rows
        elif borrowed or batch.node_pairs is not None:
            rows = rows[:count]
        given[key] = {(*pair, next(owners) if per_seed else None) for pair in rows}
    banned = {key: set(pairs) for key, pairs in given.items()}
    if options.get("include_reverse_edges"):
        for name, reverse in (options.get("reverse_etypes_mapping") or {None: None}).items():
            banned.setdefault(reverse, set()).update(map(_flipped, given.get(name, ())))
    return banned


def _flipped(entry):
    return entry[1], entry[0], entry[2]


def _is_banned(banned, name, source, destination, owner):
    return not (banned or {}).get(name, set()).isdisjoint([(source, destination, None), (source, destination, owner)])


def as_read(graph, banned, outward):
    if not outward:
        return graph, banned
    return graph.reversed(), {turned(name): set(map(_flipped, pairs)) for name, pairs in banned.items()}


def _times_of(graph, name, edge, options):
    times = [edge.time] if options.get("edge_timestamp_attr_name") else []
    born = graph.node_times.get(ends(name)[0]) if options.get("node_timestamp_attr_name") else None
    return times + ([] if born is None else [born[edge.source]])


def eligible_edges(graph, name, node, options, banned=None, now=None, owner=None):
    window, inclusive = options.get("window"), options.get("inclusive", False)
    return [
        edge
        for edge in graph.into.get((name, node), ())
        if (edge.weight > 0 or not options.get("prob_name"))
        and not _is_banned(banned, name, edge.source, node, owner)
        and all(
            t < now + inclusive and (window is None or t > now - window) for t in _times_of(graph, name, edge, options)
        )
    ]


def _check_draw(graph, drawn, eligible, fanout, options):
    """Both are lists of (edge type, edge), and ``eligible`` is in stored order."""
    replace = options.get("replace") and fanout > 0
    assert len(drawn) == (
        len(eligible) if fanout < 0 else fanout * bool(eligible) if replace else min(fanout, len(eligible))
    )
    places = [eligible.index(item) for item in drawn]
    assert places == sorted(places if replace else set(places))
    if options.get("strategy") == "last":
        times = {i: own[0] for i, item in enumerate(eligible) if (own := _times_of(graph, *item, options))}
        latest = sorted(times, key=times.get)[::-1][: len(drawn)]  # types without times fill up the rest
        assert [place for place in places if place in times] == sorted(latest)


def columns_of(csc, values):
    offsets, values = csc.indptr.tolist(), values.tolist()
    assert offsets[0] == 0 and offsets[-1] == len(values) and offsets == sorted(offsets)
    return [values[start:end] for start, end in itertools.pairwise(offsets)]


def ids_of(entries):
    return {name: [node for node, _ in listed] for name, listed in entries.items()}


class Rows:
    """A layer's rows: its columns, and then new nodes in order of first appearance."""

    def __init__(self, columns, merges, owned, last_copy):
        self.entries = {name: list(listed) for name, listed in columns.items()}
        self.merges, self.owned, self.places = merges, owned, {}
        for name, listed in columns.items():
            for i, (node, owner) in enumerate(listed):
                if last_copy or self._key(name, node, owner) not in self.places:
                    self.places[self._key(name, node, owner)] = i

    def _key(self, name, node, owner):
        return name, node, owner if self.owned else None

    def find(self, name, node, owner):
        return self.places.get(self._key(name, node, owner))

    def add(self, name, node, owner):
        if not self.merges or self.find(name, node, owner) is None:
            self.places[self._key(name, node, owner)] = len(self.entries[name])
            self.entries[name].append((node, owner))
        return self.find(name, node, owner)


def check_neighbors(graph, given, batch, fanouts, **options):
    """``batch`` is what a neighbour sampler with these arguments may make of ``given``. Returns the rows."""
    timed = options.get("edge_timestamp_attr_name") or options.get("node_timestamp_attr_name")
    disjoint, old = options.get("disjoint", False), given.node_pairs is not None or given.seed_nodes is not None
    merges = disjoint if timed else options.get("deduplicate", True)
    columns, times = check_seeds(graph, given, batch, disjoint)
    by_name = [
        [fanout[name] for name in graph.edges]
        if isinstance(fanout, dict)
        else torch.as_tensor(fanout).view(-1).tolist()
        for fanout in fanouts
    ]
    banned = banned_pairs(given, options, per_seed=timed or disjoint) if options.get("exclude_seed_edges") else {}
    graph, banned = as_read(graph, banned, options.get("direction") == "out")
    assert len(batch.sampled_subgraphs) == len(fanouts)

    for layer, budgets in zip(reversed(batch.sampled_subgraphs), reversed(by_name)):
        edges, ids = typed(layer.sampled_csc), typed(layer.original_edge_ids)
        assert list(edges) == list(graph.edges)
        by_id = {name: {edge.id: edge for edge in listed} for name, listed in graph.edges.items()}
        drawn = {name: [[by_id[name][i] for i in own] for own in columns_of(edges[name], ids[name])] for name in edges}
        for node_type, entries in columns.items():
            into = [name for name in edges if ends(name)[1] == node_type]
            assert all(len(drawn[name]) == len(entries) for name in into)
            groups = (
                [(into, budgets[0])] if len(budgets) == 1 else [([n], k) for n, k in zip(edges, budgets) if n in into]
            )
            for c, (node, owner) in enumerate(entries):
                for names, fanout in groups:
                    now = times.get(owner)
                    eligible = [
                        (n, e) for n in names for e in eligible_edges(graph, n, node, options, banned, now, owner)
                    ]
                    _check_draw(graph, [(n, e) for n in names for e in drawn[n][c]], eligible, fanout, options)
        rows = Rows(columns, merges, disjoint, old)
        for name in edges:
            source, destination = ends(name)
            pairs = zip(columns[destination], drawn[name])
            expected = [rows.add(source, edge.source, owner) for (_, owner), own in pairs for edge in own]
            assert edges[name].indices.tolist() == expected
        assert lists(layer.original_column_node_ids) == ids_of(columns)
        assert lists(layer.original_row_node_ids) == ids_of(rows.entries)
        columns = rows.entries

    assert lists(batch.input_nodes) == ids_of(columns)
    if disjoint:
        assert lists(batch.owners) == {name: [owner for _, owner in listed] for name, listed in columns.items()}
    return columns


def check_induced(graph, given, sampled, batch, fanouts, **options):
    """``batch`` has the nodes of ``sampled``, which the same sampler made without ``induced``, and all their edges."""
    nodes = check_neighbors(graph, given, sampled, fanouts, **options)
    seeds, times = check_seeds(graph, given, batch, options.get("disjoint", False))
    banned = banned_pairs(given, options, per_seed=options.get("disjoint")) if options.get("exclude_seed_edges") else {}
    graph, banned = as_read(graph, banned, options.get("direction") == "out")
    rows = Rows(nodes, True, options.get("disjoint"), given.node_pairs is not None or given.seed_nodes is not None)
    assert lists(batch.input_nodes) == ids_of(nodes) and len(batch.sampled_subgraphs) == len(fanouts)
    for layer in batch.sampled_subgraphs:
        columns = seeds if layer is batch.sampled_subgraphs[-1] else nodes
        assert lists(layer.original_row_node_ids) == ids_of(nodes)
        assert lists(layer.original_column_node_ids) == ids_of(columns)
        for name in graph.edges:
            source, destination = ends(name)
            csc, expected = typed(layer.sampled_csc)[name], []
            for node, owner in columns[destination]:
                own = eligible_edges(graph, name, node, options, banned, times.get(owner), owner)
                found = [(rows.find(source, edge.source, owner), edge.id) for edge in own]
                expected.append([item for item in found if item[0] is not None])
            sources, ids = columns_of(csc, csc.indices), columns_of(csc, typed(layer.original_edge_ids)[name])
            assert [list(zip(*column)) for column in zip(sources, ids)] == expected
    return nodes


def edges_by_column(layer):
    """By type, each column's edges as (source, destination, edge ID) in node IDs."""
    rows, columns, found = lists(layer.original_row_node_ids), lists(layer.original_column_node_ids), {}
    for name, csc in typed(layer.sampled_csc).items():
        source, destination = ends(name)
        parts = columns_of(csc, csc.indices), columns_of(csc, typed(layer.original_edge_ids)[name])
        found[name] = [
            [(rows[source][row], node, i) for row, i in zip(*column)]
            for node, *column in zip(columns[destination], *parts)
        ]
    return found


def check_exclusion(graph, given, batch, borrowed, outward, rows=None, **options):
    """``rows`` are `check_neighbors`' result, if each seed has a subgraph of its own."""
    banned = as_read(graph, banned_pairs(given, options, borrowed, rows is not None), outward)[1]
    for before, after in zip(given.sampled_subgraphs, batch.sampled_subgraphs, strict=True):
        assert edges_by_column(after) == {
            name: [
                [e for e in column if not _is_banned(banned, name, *e[:2], rows and rows[ends(name)[1]][c][1])]
                for c, column in enumerate(columns)
            ]
            for name, columns in edges_by_column(before).items()
        }
        assert lists(after.original_row_node_ids) == lists(before.original_row_node_ids)


def allowed_negatives(graph, given, **options):
    """By type, for each positive of ``given``, the set of pairs that may be its negatives."""
    borrowed, links = given.sampled_subgraphs is not None, links_of(given)
    seeds = {name: set() for name in graph.counts}
    for _, _, _, node_type, node in _scan(given):
        seeds[node_type].add(node)
    weights, allowed = options.get("weights"), {}
    for key, (positives, _) in links.items():
        excluded = set(positives) if borrowed or options.get("strict") else set()
        excluded |= graph.pairs(key) if options.get("strict") else set()
        excluded |= {tuple(pair) for pair in lists(options.get("known_positives", {})).get(key, ())}
        if (borrowed or options.get("exclude_self_loops")) and len(set(ends(key))) == 1:
            excluded |= {(node, node) for node in range(graph.counts[ends(key)[0]])}
        allowed[key] = []
        for i, (source, destination) in enumerate(positives):
            pools = []
            for end, node_type in enumerate(ends(key)):
                pool = seeds[node_type] if borrowed else set(range(graph.counts[node_type]))
                if isinstance(weights, str):
                    pool = pool & {pair[end] for pair in graph.pairs(key)}
                elif weights is not None:
                    pool = {node for node in pool if typed(weights)[node_type][node] > 0}
                if options.get("node_timestamp_attr_name") and node_type in graph.node_times:
                    now = int(typed(given.timestamp)[key][i])
                    pool = {node for node in pool if graph.node_times[node_type][node] < now}
                pools.append(pool)
            choices = {
                "source": {(node, destination) for node in pools[0]},
                "destination": {(source, node) for node in pools[1]},
                "both": {(left, right) for left in pools[0] for right in pools[1]},
            }
            choices["either"] = choices["source"] | choices["destination"]
            allowed[key].append(choices[options.get("corrupt", "destination")] - excluded)
    return allowed


def check_negatives(graph, given, batch, ratio, **options):
    """Returns the number of masked negatives."""
    allowed, before, after = allowed_negatives(graph, given, **options), links_of(given), links_of(batch)
    borrowed, masked = given.sampled_subgraphs is not None, 0
    assert list(after) == list(before) and (batch.seeds_mask is not None) == borrowed
    for key, (positives, count) in before.items():
        rows = after[key][0]
        assert rows[:count] == positives and len(rows) == count * (1 + ratio)
        assert lists(batch.indexes)[key] == [*range(count), *(i for i in range(count) for _ in range(ratio))]
        if given.node_pairs is None:
            assert lists(batch.labels)[key] == [1] * count + [0] * (count * ratio)
        mask = [True] * count + [bool(allowed[key][i]) for i in range(count) for _ in range(ratio)]
        assert all(mask) or borrowed
        assert all(rows[count + k] in allowed[key][k // ratio] for k in range(count * ratio) if mask[count + k])
        if borrowed:
            assert lists(batch.seeds_mask)[key] == mask
            masked += mask.count(False)
            layers = batch.sampled_subgraphs
            columns = lists(layers[-1].original_column_node_ids if layers else batch.input_nodes)
            places = links_of(batch, "compacted_")[key][0]
            assert [tuple(columns[end][row] for end, row in zip(ends(key), pair)) for pair in places] == rows
    return masked
