"""Trains GraphSAGE on real graphs, through padded batches, and prints what it reaches on their test sets.

    python benchmarks/accuracy.py --data FOLDER

FOLDER holds cora/cora.npz and acm/. Every model is mean GraphSAGE with two layers of width 64, fanouts of 10, Adam
and dropout 0.5. It is evaluated with all neighbours, and tested at the epoch that validates best. Cora's features
are row-normalised.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gbpipes as gb

WIDTH, FANOUT = 64, 10


class Case(NamedTuple):
    task: str
    target: float
    seeds: int
    epochs: int
    batch_size: int
    rate: float
    decay: float


CASES = {
    "cora nodes": Case("cora", 0.79, 5, 100, 64, 0.01, 5e-4),
    "acm nodes": Case("acm", 0.84, 3, 50, 64, 0.005, 5e-4),
    "cora links, negatives before the sampler": Case("before", 0.88, 3, 30, 512, 0.003, 0),
    "cora links, negatives after the sampler": Case("after", 0.88, 3, 30, 512, 0.003, 0),
}


class Data(NamedTuple):
    graph: gb.FusedCSCSamplingGraph
    x: torch.Tensor
    labels: torch.Tensor
    splits: list
    node_type: str | None = None
    """The type that has the features and labels."""

    def spelled(self, value):
        return value if self.node_type is None else {self.node_type: value}


def typed(value):
    return value if isinstance(value, dict) else {None: value}


def dense(arrays, prefix):
    indptr, indices, values, shape = (arrays[f"{prefix}_{part}"] for part in ("indptr", "indices", "data", "shape"))
    x = np.zeros(shape, np.float32)
    x[np.repeat(np.arange(shape[0]), np.diff(indptr)), indices] = values
    return torch.from_numpy(x)


def read(folder, task):
    if task == "acm":
        arrays = np.load(folder / "acm" / "nodes.npz")
        files = {"paper:by:author": "pa.txt", "paper:on:subject": "ps.txt"}
        edges = {name: np.loadtxt(folder / "acm" / file, np.int64).T for name, file in files.items()}
        graph, x, suffix = gb.from_edges(edges, undirected=True), dense(arrays, "paper_feat"), "_60"
    else:
        arrays = np.load(folder / "cora" / "cora.npz")
        graph, x, suffix = gb.from_edges(arrays["edge_index"]), F.normalize(dense(arrays, "feat"), p=1), ""
    splits = [torch.from_numpy(arrays[f"{part}_idx{suffix}"]).long() for part in ("train", "val", "test")]
    return Data(graph, x, torch.from_numpy(arrays["labels"]).long(), splits, "paper" if task == "acm" else None)


def generate(task):
    """A stand-in that only shows that the script runs."""
    ids = torch.arange(90)
    edges = {"paper:by:author": (ids, ids % 9)} if task == "acm" else (ids, (ids + 3) % 90)
    x, splits = F.one_hot(ids % 3).float(), list(ids.split(30))
    return Data(gb.from_edges(edges, undirected=True), x, ids % 3, splits, "paper" if task == "acm" else None)


class Layer(nn.Module):
    """The sum of a `SAGEConv` for each relation. A node type without features starts from one-hot IDs."""

    def __init__(self, graph, widths, outputs, last):
        super().__init__()
        self.last, self.one_hot = last, {name: n for name, n in typed(graph.num_nodes).items() if name not in widths}
        widths = widths | self.one_hot
        ends = {key: gb.etype_str_to_tuple(key)[::2] if key else (None, None) for key in typed(graph.num_edges)}
        convs = {key: gb.nn.SAGEConv((widths[a], widths[b]), outputs, "mean") for key, (a, b) in ends.items()}
        self.conv = convs[None] if None in convs else gb.nn.HeteroGraphConv(convs)

    def forward(self, layer, x):
        for name, count in self.one_hot.items():
            ids = layer.original_row_node_ids[name].long()
            x = x | {name: torch.zeros(len(ids), count).scatter_(1, ids[:, None], 1)}
        out = typed(self.conv(layer, x))
        out = {key: h if self.last else F.dropout(h.relu(), 0.5, self.training) for key, h in out.items()}
        return out.get(None, out)


def fit(data, case, pipe, outputs, loss_of, score):
    """The test score at the epoch that validates best, and the padder's counts."""
    store = gb.BasicFeatureStore({("node", data.node_type, "x"): data.x})
    padder = pipe.pad_to_fixed_size()
    loader = gb.DataLoader(padder.fetch_feature(store, data.spelled(["x"])))
    layers = nn.ModuleList(
        [
            Layer(data.graph, {data.node_type: data.x.shape[1]}, WIDTH, last=False),
            Layer(data.graph, dict.fromkeys(typed(data.graph.num_nodes), WIDTH), outputs, last=True),
        ]
    )
    optimizer = torch.optim.Adam(layers.parameters(), case.rate, weight_decay=case.decay)
    scores = []
    for _ in range(case.epochs):
        for batch in loader:
            (x,) = batch.node_features.values()
            x = data.spelled(x)
            for layer, subgraph in zip(layers, batch.sampled_subgraphs):
                x = layer(subgraph, x)
            optimizer.zero_grad()
            loss_of(x, batch).backward()
            optimizer.step()
        out = typed(gb.layerwise_inference(data.graph, data.spelled(data.x), layers, progress=False))[data.node_type]
        scores.append((score(out, 1), score(out, 2)))
    return max(scores, key=lambda pair: pair[0])[1], padder.stats


def classify_nodes(data, case, seed):
    items = gb.ItemSet((data.splits[0], data.labels[data.splits[0]]), names=("seeds", "labels"))
    items = items if data.node_type is None else gb.HeteroItemSet(data.spelled(items))
    fanouts = [FANOUT if data.node_type is None else dict.fromkeys(data.graph.num_edges, FANOUT)] * 2
    pipe = gb.ItemSampler(items, case.batch_size, shuffle=True, seed=seed).sample_neighbor(data.graph, fanouts)

    def accuracy(out, part):
        return (out.argmax(1) == data.labels)[data.splits[part]].float().mean().item()

    def loss_of(out, batch):
        return gb.masked_cross_entropy(out, batch.labels, batch.seeds_mask)

    return fit(data, case, pipe, int(data.labels.max()) + 1, loss_of, accuracy)


def predict_links(data, case, seed):
    split = gb.split_edges(data.graph, (0.85, 0.05, 0.1), seed=seed)
    graph = split.graph  # without the validation and test links
    pipe = gb.ItemSampler(gb.ItemSet(split.train, names="seeds"), case.batch_size, shuffle=True, seed=seed)
    if case.task == "before":
        pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, [FANOUT] * 2)
    else:
        pipe = pipe.sample_neighbor(graph, [FANOUT] * 2).sample_uniform_negative(graph, 1)
    held_out = {
        part: next(iter(gb.ItemSampler(gb.ItemSet(pairs, "seeds"), 10**6, seed=part).sample_uniform_negative(graph, 1)))
        for part, pairs in [(1, split.validation), (2, split.test)]
    }

    def dot(out, pairs):
        return (out[pairs[:, 0]] * out[pairs[:, 1]]).sum(1)

    def auc(out, part):
        positives, negatives = dot(out, held_out[part].seeds).chunk(2)
        return ((positives[:, None] - negatives).sign().mean().item() + 1) / 2

    def loss_of(out, batch):
        scores = dot(out, batch.compacted_seeds)
        return gb.masked_binary_cross_entropy_with_logits(scores, batch.labels, batch.seeds_mask)

    pipe = pipe.exclude_seed_edges(include_reverse_edges=True)
    return fit(data._replace(graph=graph), case, pipe, WIDTH, loss_of, auc)


def measure(name, folder=None):
    """Run one case: in full on the data in ``folder``, or else briefly on a stand-in."""
    case = CASES[name] if folder else CASES[name]._replace(seeds=1, epochs=2, batch_size=16)
    data = read(Path(folder), case.task) if folder else generate(case.task)
    results = []
    for seed in range(case.seeds):
        torch.manual_seed(seed)
        results.append((classify_nodes if case.task in ("cora", "acm") else predict_links)(data, case, seed))
    scores, stats = zip(*results)
    return {
        "mean": statistics.fmean(scores),
        "deviation": statistics.pstdev(scores),
        "target": case.target,
        "scores": scores,
        "batches": sum(own.batches for own in stats),
        "overflows": sum(own.overflows for own in stats),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="FOLDER", help="the folder with cora/ and acm/")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    parser.add_argument("--case", action="append", choices=CASES, help="only these cases")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    args = parser.parse_args()
    if not args.tiny and args.data is None:
        parser.error("give --data FOLDER, or --tiny")
    if not args.json:
        print("| Task | Test accuracy or AUC | Seeds | Target | Batches that overflowed |\n|---|---|---|---|---|")
    for name in args.case or CASES:
        found = measure(name, None if args.tiny else args.data)
        score = f"{found['mean']:.3f} ± {found['deviation']:.3f}"
        row = name, score, len(found["scores"]), found["target"], f"{found['overflows']} of {found['batches']}"
        print(json.dumps({"case": name, **found}) if args.json else f"| {' | '.join(map(str, row))} |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
