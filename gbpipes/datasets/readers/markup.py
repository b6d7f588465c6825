"""GraphML, GEXF, GML and Pajek files, which NetworkX parses, and NetworkX's graphs as columns."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gbpipes.core.errors import import_extra
from gbpipes.datasets.notes import Notes
from gbpipes.datasets.readers.cells import Cells
from gbpipes.datasets.readers.options import TextOptions
from gbpipes.datasets.readers.streams import unpacked, whole_text
from gbpipes.datasets.readers.tables import ArrayTable
from gbpipes.storage.folder import BadFileError


class MissingExtraError(ImportError, BadFileError):  # type: ignore[misc]
    """A file's format needs a package that is not installed."""


def _gml(networkx: Any, text: str) -> Any:
    try:
        graph = networkx.parse_gml(text, label=None)
    except networkx.NetworkXError as error:
        if "is duplicated" not in str(error) or "edge" not in str(error):
            raise
        graph = networkx.parse_gml(re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1), label=None)
    labels = networkx.get_node_attributes(graph, "label")
    if len(set(map(str, labels.values()))) < len(graph):
        return graph
    for _, attributes in graph.nodes(data=True):
        del attributes["label"]
    return networkx.relabel_nodes(graph, labels)


def _pajek(networkx: Any, text: str) -> Any:
    """NetworkX wants a line for every vertex and one section of edges, so the file is given that form."""
    sections = re.split(r"(?m)^\s*\*(\w+)(.*)$", re.sub(r"(?m)^\s*%.*$", "", text))[1:]
    vertices: dict[str, str] = {}
    links: dict[str, list[list[str]]] = {"arcs": [], "edges": []}
    for name, rest, body in zip(sections[::3], sections[1::3], sections[2::3]):
        name, lines = name.lower(), [line for line in body.splitlines() if line.strip()]
        if name == "vertices":
            if int(rest.split()[0]) > 100 * len(text) + (1 << 20):
                raise ValueError(f"it states {rest.split()[0]} vertices, far more than it uses")
            vertices = {str(i): f"{i} {i}" for i in range(1, int(rest.split()[0]) + 1)}
            vertices |= {line.split()[0]: line for line in lines if len(line.split()) > 1}
        elif name in links:
            links[name] += [line.split()[:3] for line in lines]
        elif name in ("arcslist", "edgeslist"):
            links[name[:-4]] += [[head, other] for head, *others in map(str.split, lines) for other in others]
        elif name == "matrix":
            links["arcs"] += [
                [str(i), str(j), x] for i, row in enumerate(lines, 1) for j, x in enumerate(row.split(), 1) if float(x)
            ]
        elif name != "network":
            break  # the partitions and vectors of a project file
    for link in itertools.chain(*links.values()):
        if len(link) < 2 or not vertices.keys() >= set(link[:2]):
            raise ValueError(f"{' '.join(link)!r} does not join two of its {len(vertices):,} vertices")
    if links["arcs"]:
        links["arcs"] += links["edges"] + [[v, u, *more] for u, v, *more in links["edges"] if u != v]
    kind = "arcs" if links["arcs"] else "edges"
    lines = [f"*vertices {len(vertices)}", *vertices.values(), f"*{kind}", *map(" ".join, links[kind])]
    graph = networkx.parse_pajek(lines)
    if len(graph) < len(vertices):
        raise ValueError("two vertices have one label, which would make them one node")
    for _, attributes in graph.nodes(data=True):
        attributes.pop("id", None)
    return graph


def _gexf(networkx: Any, data: bytes) -> Any:
    graph = networkx.read_gexf(io.BytesIO(data))
    for _, attributes in graph.nodes(data=True):
        attributes["caption"] = attributes.pop("label", None)
    return graph


PARSERS: dict[str, Callable[[Any, Any], Any]] = {
    "GraphML": lambda networkx, data: networkx.read_graphml(io.BytesIO(data)),
    "GEXF": _gexf,
    "GML": _gml,
    "Pajek": _pajek,
}


def _load(path: Path, kind: str, options: TextOptions, notes: Notes) -> Any:
    try:
        networkx = import_extra("networkx", "networkx")
    except ImportError as error:
        raise MissingExtraError(f"{path} is a {kind} file. {error}") from error
    if kind in ("GML", "Pajek"):
        contents: Any = re.sub(r"\r\n?", "\n", whole_text(path, options.encoding, notes))
    else:
        with unpacked(path) as (stream, _):
            contents = stream.read()
    try:
        return PARSERS[kind](networkx, contents)
    except MemoryError:
        raise
    except Exception as error:  # the parsers raise nearly anything for a damaged file
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]
        raise BadFileError(f"{path} cannot be read as {kind}: {cause}. Mend it, or export it again.") from None


def edge_table(path: Path, kind: str, options: TextOptions, notes: Notes) -> ArrayTable:
    """The file's edges in NetworkX's order, with a column for each attribute. A missing weight is 1."""
    graph = _load(path, kind, options, notes)
    edges = list(graph.edges(data=True))
    columns = _columns([data for *_, data in edges], {"weight": 1}, ("id", "source", "target"))
    ends = [np.array([str(edge[end]) for edge in edges], object) for end in (0, 1)]
    table = ArrayTable(path, ["source", "target", *columns], [*ends, *columns.values()], options)
    table.nodes = [Cells(pa.array(map(str, graph), pa.string()), "'id'", f"{path}, node", range(len(graph)))]
    table.symmetric = not graph.is_directed()
    if "value" in columns and "weight" not in columns:
        notes.fact(f"The edges of {path} have a 'value'. To read it as their weight, pass weight='value'.")
    return table


def node_table(path: Path, kind: str, options: TextOptions, notes: Notes) -> ArrayTable:
    """The file's nodes under ``id``, with a column for each attribute."""
    graph = _load(path, kind, options, notes)
    columns = _columns([data for _, data in graph.nodes(data=True)], graph.graph.get("node_default", {}), ("id",))
    return ArrayTable(path, ["id", *columns], [np.array([*map(str, graph)], object), *columns.values()], options)


def _columns(records: list[dict[str, Any]], defaults: dict[str, Any], left_out: tuple[str, ...]) -> dict[str, Any]:
    """A column of text for each key, in which a list of numbers is written in brackets."""

    def text(value: Any) -> str:
        return "" if value is None else str(int(value) if isinstance(value, bool) else value)

    kinds = (str, Real, list, tuple)
    keys = dict.fromkeys(key for record in records for key, value in record.items() if isinstance(value, kinds))
    return {
        str(key): np.array([text(record.get(key, defaults.get(key))) for record in records], object)
        for key in keys
        if key not in left_out
    }
