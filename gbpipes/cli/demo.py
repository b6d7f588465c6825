"""``gbpipes demo``: train GraphSAGE on a generated graph or a dataset folder."""

from __future__ import annotations

import argparse
import copy
import math
import sys
import time
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import gbpipes as gb
from gbpipes.batch.itemset import sets_by_type
from gbpipes.cli import arguments
from gbpipes.cli.output import printable
from gbpipes.cli.sage import GraphSAGE
from gbpipes.cli.sources import input_features, open_source
from gbpipes.core.errors import BadValueError
from gbpipes.core.types import TypeName, from_typed, to_typed
from gbpipes.datasets.array_dataset import FEATURES, SPLITS, node_task

SUMMARY = "train GraphSAGE through the whole chain, on a generated graph or on your dataset"
EXAMPLES = """examples:
  gbpipes demo
  gbpipes demo --data data --epochs 10"""

_FEWEST_STEPS = 100  # a small dataset gets more epochs by default


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("--data", metavar="FOLDER", help="a dataset with classes, from `gbpipes convert`")
    parser.add_argument("--epochs", type=arguments.positive, metavar="N", help="default: 3, or more on a small dataset")
    arguments.add_batch_arguments(parser, batch_size=256)
    parser.add_argument("--device", default="cpu", help="where the model runs, such as cuda (default: cpu)")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def planted_communities(seed: int, num_nodes: int = 30_000, num_classes: int = 10) -> gb.ArrayDataset:
    """A graph in which most edges stay within a class, and features so noisy that only neighbours reveal it."""
    rng = np.random.default_rng(seed % 2**64)
    classes = np.arange(num_nodes, dtype=np.int64) % num_classes
    sources, destinations = rng.integers(num_nodes, size=(2, 8 * num_nodes))
    inside = rng.random(len(sources)) < 0.6
    destinations[inside] += classes[sources[inside]] - classes[destinations[inside]]
    graph = gb.from_edges((sources, destinations), num_nodes, undirected=True)
    features = 0.15 * rng.normal(size=(num_classes, 32))[classes] + rng.normal(size=(num_nodes, 32))
    split = gb.split_nodes(num_nodes, (0.6, 0.2, 0.2), seed=seed)
    task = node_task({None: torch.from_numpy(classes)}, {None: split}, num_classes=num_classes)
    store = {("node", None, FEATURES): features.astype(np.float32)}
    return gb.ArrayDataset(graph, store, [task], name="planted communities")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Train, keep the epoch that validates best, and test it."""

    def say(text: str) -> None:
        if not args.quiet:
            print(text, file=sys.stderr, flush=True)

    device = _device(args.device)
    dataset = planted_communities(args.seed) if args.data is None else open_source(args.data)
    graph, task = dataset.graph, _classification(dataset, args.data)
    seed_type: TypeName = next(iter(sets_by_type(task.train_set)))
    names = {kind: FEATURES if FEATURES in own else own[0] for kind, own in input_features(dataset).items()}
    say(
        f"{printable(str(dataset.dataset_name))}: {graph.total_num_nodes:,} nodes, {graph.total_num_edges:,} edges, "
        f"{task.metadata['num_classes']} classes\n"
        "ItemSampler -> sample_neighbor -> fetch_feature -> pad_to_fixed_size -> copy_to -> DataLoader\n"
        "The first run on a machine takes some seconds to compile the kernels."
    )

    def loader(items: Any, shuffle: bool) -> gb.DataLoader:
        pipe = (
            gb.ItemSampler(items, min(args.batch_size, len(items)), shuffle=shuffle, seed=args.seed)
            .sample_neighbor(graph, args.fanouts)
            .fetch_feature(dataset.feature, from_typed({kind: [name] for kind, name in names.items()}) or None)
            .pad_to_fixed_size()
            .copy_to(device)
        )
        return gb.DataLoader(pipe)

    train, validation, test = (loader(getattr(task, split), shuffle=split == SPLITS[0]) for split in SPLITS)
    widths = {kind: (name, math.prod(dataset.feature.size("node", kind, name))) for kind, name in names.items()}
    torch.manual_seed(args.seed % 2**64)
    model = GraphSAGE(graph, widths, task.metadata["num_classes"], len(args.fanouts)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    epochs = args.epochs or min(50, max(3, math.ceil(_FEWEST_STEPS / len(train))))

    history, best, best_state = [], -1.0, model.state_dict()
    for epoch in range(1, epochs + 1):
        loss, rate = _train(model, optimizer, train, seed_type, None if args.quiet else f"epoch {epoch}")
        accuracy = _accuracy(model, validation, seed_type)
        say(f"epoch {epoch:>2}: loss {loss:.3f}, validation accuracy {accuracy:.1%}, {rate:,.0f} batches a second")
        history.append({"loss": loss, "validation_accuracy": accuracy, "batches_per_second": rate})
        if accuracy > best:
            best, best_state = accuracy, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    start = time.perf_counter()
    loading = sum(1 for _ in train) / (time.perf_counter() - start)
    return {
        "name": dataset.dataset_name,
        "epochs": history,
        "validation_accuracy": best,
        "test_accuracy": _accuracy(model, test, seed_type),
        "training_batches_per_second": history[-1]["batches_per_second"],
        "loading_batches_per_second": loading,
    }


def describe(report: dict[str, Any]) -> str:
    """The report as text."""
    return (
        f"Test accuracy: {report['test_accuracy']:.1%}\n"
        f"Training ran at {report['training_batches_per_second']:,.0f} batches a second; "
        f"the loader alone gives {report['loading_batches_per_second']:,.0f}."
    )


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadValueError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error


def _classification(dataset: Any, folder: str) -> Any:
    task = next((task for task in dataset.tasks if task.metadata.get("num_classes")), None)
    if task is None:
        raise BadValueError(
            f"{folder} has no classes to learn. Convert it with a file of them: --nodes FILE --label COLUMN."
        )
    for split in SPLITS:
        if not getattr(task, split):
            raise BadValueError(f"The {split} of {folder} is empty. Convert it with more labels or another --split.")
    return task


def _train(
    model: GraphSAGE, optimizer: Any, loader: Any, seed_type: TypeName, title: str | None
) -> tuple[float, float]:
    """Train for one epoch. Returns the mean loss and the batches per second."""
    from tqdm import tqdm

    model.train()
    batches = iter(loader)  # the first pass chooses the fixed sizes here
    total, start = torch.zeros(()), time.perf_counter()
    for batch in tqdm(batches, title, len(loader), leave=False, unit=" batches", disable=None if title else True):
        loss = functional.cross_entropy(model(batch, seed_type), to_typed(batch.labels)[seed_type].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = total + loss.detach()
    return float(total) / len(loader), len(loader) / (time.perf_counter() - start)


@torch.no_grad()
def _accuracy(model: GraphSAGE, loader: Any, seed_type: TypeName) -> float:
    model.eval()
    correct = count = 0
    for batch in loader:
        real, labels = to_typed(batch.seeds_mask)[seed_type], to_typed(batch.labels)[seed_type]
        correct += int((model(batch, seed_type).argmax(1) == labels)[real].sum())
        count += int(real.sum())
    return correct / count
