"""``gbpipes convert``: turn files of edges and nodes into a dataset folder."""

from __future__ import annotations

import argparse
import os
import re
from typing import Any

from gbpipes.cli import arguments, info
from gbpipes.cli.output import check_output
from gbpipes.core.errors import BadValueError, as_path
from gbpipes.datasets.array_dataset import load_dataset
from gbpipes.datasets.convert import convert_files
from gbpipes.datasets.node_table import POLICIES
from gbpipes.interop.ogb import from_ogb, is_ogb_folder

SUMMARY = "turn files of edges and nodes into a dataset folder, in bounded memory"
EXAMPLES = """examples:
  gbpipes convert edges.csv -o data
  gbpipes convert edges.csv --undirected --nodes pages.csv --label topic -o data
  gbpipes convert user:rates:movie=ratings.dat --weight 2 --time 3 --relabel -o data
  gbpipes convert ogbn_arxiv -o data      (a folder of OGB's raw files)

A column is a name or a position from 0; where a number could be either, write name:2020 or position:3.
Column and text options apply to the file that they follow. Before any --nodes they apply to all files of edges."""

_EDGE_OPTIONS = ("source", "target", "relation", "layout", "weight", "time", "time_unit", "attributes")
_NODE_OPTIONS = ("id", "features", "label", "no_label", "fill")
_DATASET_OPTIONS = ("relabel", "num_nodes", "split", "seed", "on_missing", "on_unknown", "name")


class _AddNodes(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        args.nodes = [*args.nodes, {"path": value}]


class _SetOption(argparse.Action):
    """Gives an option to the latest file of nodes, or to the files of edges."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if self.dest in _NODE_OPTIONS and not args.nodes:
            parser.error(f"{flag} is about a file of nodes, so it must follow --nodes FILE")
        value = self.const if self.nargs == 0 else value
        if args.nodes and self.dest not in _EDGE_OPTIONS:
            args.nodes[-1][self.dest] = value
        else:
            args.edge_options = {**args.edge_options, self.dest: value}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.set_defaults(edge_options={}, nodes=[])
    parser.add_argument("edges", nargs="+", metavar="[TYPE=]FILE", help="edges; a TYPE is source:relation:destination")
    parser.add_argument("-o", "--out", required=True, metavar="FOLDER", help="the dataset to write or replace")
    parser.add_argument("--name", help="the dataset's name (default: the folder's)")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")

    def option(group: Any, flag: str, text: str, metavar: str = "COLUMN", read: Any = arguments.column) -> None:
        group.add_argument(flag, action=_SetOption, type=read, metavar=metavar, help=text)

    def switch(group: Any, flag: str, text: str) -> None:
        name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        group.add_argument(flag, action=_SetOption, nargs=0, dest=name, const=not flag.startswith("--no-"), help=text)

    edges = parser.add_argument_group("edges")
    option(edges, "--source", "default: by the header, or else the first column")
    option(edges, "--target", "default: by the header, or else the second column")
    option(edges, "--relation", "make an edge type of each relation in this column")
    option(edges, "--layout", "edges, lists (of neighbours) or matrix (default: by the first rows)", "KIND", str)
    option(edges, "--weight", "edge weights (default: a column of that name)")
    option(edges, "--time", "numbers or dates (default: a column of that name)")
    option(edges, "--time-unit", "round times in seconds to whole s, ms or us", "UNIT", str)
    option(edges, "--attributes", "further columns of numbers to keep", "A,B", arguments.columns)
    switch(edges, "--no-weight", "read no weights")
    switch(edges, "--no-time", "read no times")
    either = argparse.BooleanOptionalAction
    edges.add_argument("--undirected", action=either, help="add each edge's reverse")
    edges.add_argument("--relabel", action=either, help="number nodes from 0 (default: only if they are not integers)")
    edges.add_argument("--num-nodes", action="append", metavar="[TYPE=]N", help="default: the largest ID + 1")

    nodes = parser.add_argument_group("nodes")
    nodes.add_argument("--nodes", action=_AddNodes, metavar="[TYPE=]FILE", help="features or labels; may be repeated")
    option(nodes, "--id", "the nodes' names (default: a column called id, or the first)")
    option(nodes, "--features", "default: all other columns of numbers", "A,B", _columns_or_array)
    option(nodes, "--label", "default: a column of that name; 0 for an array of labels")
    nodes.add_argument(
        "--unlabelled",
        action=_SetOption,
        dest="no_label",
        type=lambda text: text.split(",") if text else [],
        metavar="A,B",
        help="the values that mean no label; '' for none",
    )
    option(nodes, "--fill", "what a missing feature value becomes (default: 0)", "X", float)
    switch(nodes, "--no-id", "row i is about node i")
    switch(nodes, "--no-features", "read no features")
    switch(nodes, "--no-label", "read no labels")
    nodes.add_argument("--on-missing", choices=POLICIES, help="for nodes without a row (default: warn)")
    nodes.add_argument("--on-unknown", choices=("add", *POLICIES), help="for nodes without an edge (default: add)")
    nodes.add_argument("--split", type=arguments.shares, metavar="A,B,C", help="default: 0.8,0.1,0.1")
    nodes.add_argument("--seed", type=int, help="decides the split (default: 0)")

    text = parser.add_argument_group("text (by default worked out from each file)")
    option(text, "--delimiter", "such as ';', '\\t', or ' ' for any spaces", "TEXT", lambda s: s.replace("\\t", "\t"))
    switch(text, "--header", "the first row names the columns")
    switch(text, "--no-header", "the first row is data")
    option(text, "--skip-rows", "lines to pass over at the top", "N", int)
    option(text, "--comment", "what starts a comment; '' for none", "TEXT", str)
    option(text, "--encoding", "such as cp1251", "NAME", str)
    option(text, "--decimal", "the decimal sign", "SIGN", str)
    switch(text, "--day-first", "01/02/2024 is in February")
    switch(text, "--no-day-first", "01/02/2024 is in January")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Convert, and report on the result."""
    check_output("--out", args.out, is_folder=True)
    options = {name: getattr(args, name) for name in _DATASET_OPTIONS if getattr(args, name) is not None}
    if len(args.edges) == 1 and is_ogb_folder(as_path("The file of edges", args.edges[0])):
        if options or args.nodes or args.edge_options:
            raise BadValueError("A folder of OGB's has its own columns and split. Pass only --out and --undirected.")
        from_ogb(args.edges[0], undirected=args.undirected).save(args.out)
        return info.summarise(load_dataset(args.out))

    if args.num_nodes:
        counts = dict(map(_typed, args.num_nodes))
        if not all(count.isdecimal() for count in counts.values()):
            raise BadValueError(f"--num-nodes must be N or TYPE=N, but is {' '.join(args.num_nodes)}.")
        options["num_nodes"] = _by_type("--num-nodes", {kind: int(count) for kind, count in counts.items()})
    edges: dict[str | None, list[Any]] = {}
    nodes: dict[str | None, list[Any]] = {}
    for kind, path in map(_typed, args.edges):
        edges.setdefault(kind, []).append(path)
    for file in args.nodes:
        kind, path = _typed(file["path"])
        nodes.setdefault(kind, []).append({**file, "path": path})
    if None in nodes and None not in edges:
        raise BadValueError("The edges have types, so say which nodes each file is about: --nodes TYPE=FILE.")
    dataset = convert_files(
        _by_type("The files of edges", edges),
        args.out,
        nodes=_by_type("The files of nodes", nodes) or None,
        undirected=bool(args.undirected),
        progress=not args.quiet,
        **options,
        **args.edge_options,
    )
    return info.summarise(dataset)


describe = info.describe


def _columns_or_array(text: str) -> Any:
    columns = arguments.columns(text)
    return columns if len(columns) > 1 else columns[0]


def _typed(text: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([^=/\\]+)=(.+)", text)
    return (None, text) if match is None or os.path.exists(text) else (match[1], match[2])


def _by_type(what: str, values: dict[str | None, Any]) -> Any:
    if None in values and len(values) > 1:
        raise BadValueError(f"{what} must all have a TYPE= before them, or none.")
    return values.get(None, values)
