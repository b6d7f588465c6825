"""Times sampling in gbpipes beside whichever peers are given, taking turns on the same input.

python benchmarks/run.py --peer gb21=ENV/bin/python --peer gb23=ENV/bin/python --peer pyg=ENV/bin/python

The case "relational, last k" also takes --peer kumo=ENV/bin/python, an environment with kumo-engine.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import graphs
from cases import CASES

HERE = Path(__file__).resolve().parent
PEERS = {"gb21": "GraphBolt 2.1", "gb23": "GraphBolt 2.3", "pyg": "PyG", "kumo": "Kumo"}
TINY = 0.004
TURNS = 9
ENVIRONMENT = {**os.environ, "DGLBACKEND": "pytorch", "PYTHONPATH": str(HERE.parent)}


def common_arguments(description):
    """The options that the sampling benchmarks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache", default=Path(tempfile.gettempdir()) / "gbpipes-benchmarks", help="for the inputs")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    return parser


def add_peers(parser):
    def peer(text):
        name, _, python = text.partition("=")
        if name not in PEERS or not python:
            raise argparse.ArgumentTypeError(f"expected NAME=PYTHON, with NAME one of {', '.join(PEERS)}")
        return name, python

    parser.add_argument("--peer", type=peer, action="append", default=[], metavar="NAME=PYTHON")


def run_json(python, script, *arguments, **environment):
    """Run one of the scripts here in a new process, and read its last line."""
    command = [python, HERE / script, *map(str, arguments)]
    done = subprocess.run(command, env=ENVIRONMENT | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} {' '.join(map(str, arguments))} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def rounds_in_turn(libraries, name, inputs, seconds, script="measure.py"):
    """Each library's rounds of one case. They take turns, since a machine's speed drifts within seconds."""
    rounds, processes = {library: [] for library in libraries}, {}
    with contextlib.ExitStack() as stack:
        for _ in range(TURNS):
            for library, python in libraries.items():
                if library not in processes:  # only now, so that it does not start up during another's round
                    command = [python, HERE / script, library, name, *inputs, "--turns", f"--seconds={seconds}"]
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                    processes[library] = stack.enter_context(subprocess.Popen(command, env=ENVIRONMENT, **pipes))
                print(file=processes[library].stdin, flush=True)
                line = next((line for line in processes[library].stdout if line.startswith("{")), None)
                if line is None:
                    sys.exit(f"{library} failed on {name}.")
                rounds[library].append(json.loads(line))
    return rounds


def compare(libraries, name, inputs, seconds):
    """Each library's median round, the ratio to the fastest peer, and that ratio with its range over the turns."""
    rounds = rounds_in_turn(libraries, name, inputs, seconds / TURNS)
    results = {
        library: {key: statistics.median(each[key] for each in found) for key in found[0]}
        for library, found in rounds.items()
    }
    peer = min(results.keys() & PEERS, key=lambda library: results[library]["ms"], default=None)
    if peer is None:
        return results, None, ""
    ratio = results[peer]["ms"] / results["gbpipes"]["ms"]
    turns = [theirs["ms"] / ours["ms"] for ours, theirs in zip(rounds["gbpipes"], rounds[peer])]
    return results, ratio, f"{ratio:.1f}× ({min(turns):.1f} to {max(turns):.1f})"


def inputs_of(case, args, times=1):
    scale = case.scale * times * (TINY if args.tiny else 1)
    return [graphs.prepare(args.cache, name, scale, getattr(args, "data", None)) for name in case.inputs]


def cell(result):
    if result is None:
        return ""
    return f"{result['ms']:.4g} ({result['nodes'] / 1000:.3g}k, {result['edges'] / 1000:.4g}k)"


def draw(ratios, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 0.8 + 0.32 * len(ratios)), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#3b6ea5"), fmt="%.1f×", padding=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("gbpipes' batches a second, as a multiple of the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = common_arguments(__doc__)
    add_peers(parser)
    parser.add_argument("--case", action="append", choices=CASES, help="only these cases")
    parser.add_argument("--data", help="the folder with soc-Slashdot0902/")
    parser.add_argument("--chart", help="draw the ratios in this image file")
    parser.add_argument("--seconds", type=float, default=4, help="for each measurement")
    args = parser.parse_args()
    libraries = {"gbpipes": sys.executable, **dict(args.peer)}
    seconds = 0.01 if args.tiny else args.seconds

    print("Milliseconds a batch (nodes, edges a batch)\n")
    print("| Case | " + " | ".join(PEERS.get(name, name) for name in libraries) + " | Ratio |")
    print("|---" * (len(libraries) + 2) + "|")
    ratios = {}
    for name in args.case or CASES:
        case = CASES[name]
        if "slashdot" in case.inputs and not args.data:
            continue
        inputs = inputs_of(case, args)
        if case.padded or case.strict or case.against_edges:
            ours = run_json(sys.executable, "measure.py", "gbpipes", name, *inputs, "--seconds", seconds)
            base = "times on edges" if case.against_edges else "the plain case"
            results, note = {"gbpipes": ours}, f"{ours['slowdown'] - 1:+.0%} on {base}"
            note += f"; {ours['waste']:.1%} of slots are padding" if case.padded else ""
        else:
            able = {library: python for library, python in libraries.items() if case.runs_on(library)}
            results, ratio, note = compare(able, name, inputs, seconds)
            ratios |= {name: ratio} if ratio else {}
        print(
            f"| {name} | " + " | ".join(cell(results.get(library)) for library in libraries) + f" | {note} |",
            flush=True,
        )
    if args.chart and ratios:
        draw(ratios, args.chart)


if __name__ == "__main__":
    main()
