"""``gbpipes profile``: time each stage of a sampling pipe, and suggest sizes to pad to."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import gbpipes as gb
from gbpipes.cli import arguments
from gbpipes.cli.output import check_output, printable
from gbpipes.cli.sources import input_features, open_source
from gbpipes.cli.tables import in_bytes, table
from gbpipes.core.axes import lengths_of
from gbpipes.core.errors import BadValueError, as_path, import_extra
from gbpipes.core.record import tensors_in
from gbpipes.core.types import from_typed
from gbpipes.engine.step import RunOptions
from gbpipes.pipes.chain import steps_of
from gbpipes.steps.pad import PadSample
from gbpipes.steps.plan import plan

SUMMARY = "print a pipe's plan, time each stage on a dataset, and suggest fixed sizes"
EXAMPLES = """examples:
  gbpipes profile data --batch-size 1024 --fanouts 10,10,10
  gbpipes profile data --labor --plot profile.png --save-sizes sizes.json"""

_WARM_UP = 3  # batches, which compile the kernels and fill the buffers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("data", help="a dataset folder, a saved graph, or a file of edges")
    arguments.add_batch_arguments(parser, batch_size=1024)
    parser.add_argument("--labor", action="store_true", help="use sample_layer_neighbor")
    parser.add_argument("--batches", type=arguments.positive, default=50, metavar="N", help="default: 50")
    parser.add_argument("--save-sizes", metavar="FILE", help="write the sizes, for FixedSizes.load")
    parser.add_argument(
        "--plot", nargs="?", const="profile.png", metavar="FILE", help="draw the report (default: profile.png)"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Sample the training nodes, or else all nodes, through the stages one by one and then through a loader."""
    _check_outputs(args)
    dataset = open_source(args.data)
    items = next((task.train_set for task in dataset.tasks if task.train_set), None) or dataset.all_nodes_set
    if not len(items):
        raise BadValueError(f"{args.data} has no nodes to sample.")
    batch_size = min(args.batch_size, len(items))
    source = gb.ItemSampler(items, batch_size, shuffle=True, drop_last=True, seed=args.seed)
    sampler = "sample_layer_neighbor" if args.labor else "sample_neighbor"
    stages = {sampler: getattr(source, sampler)(dataset.graph, args.fanouts)}
    if features := input_features(dataset):
        stages["fetch_feature"] = stages[sampler].fetch_feature(dataset.feature, from_typed(features))
    padder = stages["pad_to_fixed_size"] = [*stages.values()][-1].pad_to_fixed_size()
    sizes = padder.sizes

    options = RunOptions()
    steps = plan(steps_of(padder, options), options)
    seconds, counts, size = _step_through(steps, ["ItemSampler", *stages], args.batches)
    report = {
        "name": dataset.dataset_name,
        "batch_size": batch_size,
        "fanouts": args.fanouts,
        "batches": args.batches,
        "plan": [str(step) for step in steps],
        "stage_ms": {name: 1000 * statistics.median(times) for name, times in seconds.items()},
        "loader_batches_per_second": _rate(gb.DataLoader(padder), args.batches),
        "batch_bytes": size,
        "layers": [
            {"layer": layer, **{what: _axis(f"{what}:{layer}", counts, sizes) for what in ("nodes", "edges")}}
            for layer in range(len(args.fanouts))
        ],
        "fixed_sizes": sizes.to_dict(),
        "padding_waste": padder.stats.waste,
        "overflows": padder.stats.overflows,
    }
    if args.save_sizes:
        sizes.save(args.save_sizes)
    if args.plot:
        _plot(report, args.plot)
    return report


def _check_outputs(args: argparse.Namespace) -> None:
    given = {"--save-sizes": args.save_sizes, "--plot": args.plot}
    paths = {flag: check_output(flag, name).resolve() for flag, name in given.items() if name is not None}
    if len({*paths.values(), as_path("The data", args.data).resolve()}) <= len(paths):
        raise BadValueError(f"{' and '.join(paths)} would replace the data or each other. Give each a file of its own.")
    if "--plot" in paths:
        known = import_extra("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
        if (suffix := as_path("--plot", args.plot).suffix.lower()) and suffix[1:] not in known:
            raise BadValueError(f"--plot must end in one of {', '.join(known)}, but is {args.plot}.")


def _epochs(start: Any) -> Iterator[Any]:
    while True:
        yield from start()


def _step_through(steps: list[Any], names: list[str], batches: int) -> tuple[dict[str, list[float]], list[Any], int]:
    """Each stage's seconds on one thread, each batch's counts before padding, and a padded batch's bytes."""
    seconds: dict[str, list[float]] = {name: [] for name in names}
    counts, stream = [], _epochs(lambda: steps[0].open(RunOptions()))
    for _ in range(_WARM_UP + batches):
        times, start = [], time.perf_counter()
        context, batch = next(stream)
        times.append(time.perf_counter() - start)
        for step in steps[1:]:
            if isinstance(step, PadSample):
                counts.append(lengths_of(batch))
            start = time.perf_counter()
            batch = step(batch, context)
            times.append(time.perf_counter() - start + (times.pop() if step.is_conversion else 0))
        for name, own in zip(names, times, strict=True):
            seconds[name].append(own)
    size = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(batch)}.values())
    return {name: times[_WARM_UP:] for name, times in seconds.items()}, counts[_WARM_UP:], size


def _rate(loader: Any, batches: int) -> float:
    flow: Any = _epochs(lambda: loader)
    try:
        for _ in itertools.islice(flow, _WARM_UP):
            pass
        start = time.perf_counter()
        return sum(1 for _ in itertools.islice(flow, batches)) / (time.perf_counter() - start)
    finally:
        flow.close()


def _axis(axis: str, counts: list[Any], sizes: Any) -> dict[str, Any]:
    """Statistics of a layer's node or edge counts, summed over types, beside its padded size."""
    used, slots = [sum(batch[axis].values()) for batch in counts], sum(sizes.axes()[axis].values())
    mean = statistics.fmean(used)
    waste = max(0.0, 1 - mean / slots) if slots else 0.0
    return {"min": min(used), "mean": mean, "max": max(used), "fixed_size": slots, "waste": waste, "each": used}


def describe(report: dict[str, Any]) -> str:
    """The report as text."""
    total, sizes = sum(report["stage_ms"].values()), report["fixed_sizes"]
    rows = [
        (f"layer {layer['layer']} {what}", a["min"], a["mean"], a["max"], a["fixed_size"], f"{a['waste']:.1%}")
        for layer in report["layers"]
        for what, a in (("nodes", layer["nodes"]), ("edges", layer["edges"]))
    ]
    return "\n\n".join(
        [
            f"{report['name']}: {report['batches']} batches of {report['batch_size']:,} seeds, "
            f"fanouts {report['fanouts']}",
            "Plan: " + " -> ".join(report["plan"]),
            table(
                ("stage, on one thread", "ms a batch", "share"),
                [(name, ms, f"{ms / total:.0%}") for name, ms in report["stage_ms"].items()],
            ),
            f"DataLoader: {report['loader_batches_per_second']:,.1f} batches a second, "
            f"of {in_bytes(report['batch_bytes'])} each.",
            table(("outermost first", "min", "mean", "max", "fixed size", "padding"), rows),
            f"Suggested: gb.FixedSizes(nodes={sizes['nodes']}, edges={sizes['edges']}, seeds={sizes['seeds']})\n"
            f"Padding fills {report['padding_waste']:.1%} of the slots. Overflows: {report['overflows']}.",
        ]
    )


def _plot(report: dict[str, Any], path: str) -> None:
    layers = report["layers"]
    figure = import_extra("matplotlib.figure", "plot").Figure(
        figsize=(10, 2.4 * (1 + len(layers))), layout="constrained"
    )
    grid = figure.add_gridspec(1 + len(layers), 2)
    times = figure.add_subplot(grid[0, :])
    times.bar_label(times.barh(list(report["stage_ms"]), list(report["stage_ms"].values())), fmt=" %.2f")
    times.invert_yaxis()
    times.set_xlabel("ms a batch, on one thread")
    times.set_title(printable(f"{report['name']}, batches of {report['batch_size']:,}"), parse_math=False, usetex=False)
    for (row, layer), (column, what) in itertools.product(enumerate(layers, 1), enumerate(("nodes", "edges"))):
        axis, plot = layer[what], figure.add_subplot(grid[row, column])
        plot.hist(axis["each"], bins=20)
        plot.axvline(
            axis["fixed_size"], color="black", linestyle="--", label=f"fixed size: {axis['waste']:.0%} padding"
        )
        plot.set(xlabel=f"{what} in layer {layer['layer']}", ylabel="batches")
        plot.legend(loc="upper center")
    figure.savefig(as_path("--plot", path))
