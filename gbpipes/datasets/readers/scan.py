"""Reading all files of edges in one pass, into columns of node IDs and attributes, in memory or on disk."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gbpipes.core.csc import AttributeInfo
from gbpipes.core.errors import BadTypeError, BadValueError, as_path, check_flag, check_int, describe
from gbpipes.core.progress import Progress
from gbpipes.core.types import TypeName, ends_of, of_type, type_name
from gbpipes.datasets.notes import Notes, counted
from gbpipes.datasets.readers.cells import plain_integers
from gbpipes.datasets.readers.edge_files import TIMESTAMP, WEIGHT, EdgeFile, End
from gbpipes.datasets.readers.node_files import node_keys
from gbpipes.datasets.readers.numbering import FoundNames, Numbering
from gbpipes.datasets.readers.options import as_list
from gbpipes.datasets.spool import Spool
from gbpipes.graph.edges import origins_of, sorted_by_name
from gbpipes.kernels.cpu.jit import Array

BIPARTITE_TYPE = "left:to:right"


class Relation:
    """The edges of one type, as columns with the same chunks."""

    def __init__(self, attributes: list[str], spool: Iterator[Spool]) -> None:
        self.ends = next(spool), next(spool)
        self.attributes = {name: next(spool) for name in attributes}

    def __len__(self) -> int:
        return self.ends[0].rows


class Scan:
    """The edge lists in some files, by type. Arguments are those of `read_edges`; ``scratch`` keeps them on disk."""

    def __init__(
        self,
        paths: Any,
        options: Mapping[str, Any],
        notes: Notes,
        *,
        undirected: bool,
        relabel: Any,
        num_nodes: Any,
        nodes: Any,
        progress: bool,
        scratch: Path | None = None,
    ) -> None:
        self.undirected, self._notes, self._scratch = check_flag("undirected", undirected), notes, scratch
        self._files = _open_files(paths, options, notes)
        self.typed = None not in self._files
        types = sorted({end for name in self._files for end in ends_of(name)}, key=str)
        stated = self.by_node_type("num_nodes", num_nodes, None)
        self._nodes = self.by_node_type("nodes", nodes, types)
        types = sorted({*types, *stated}, key=str)
        relabels = self.by_node_type("relabel", relabel, types) if isinstance(relabel, Mapping) else {}
        flags = {name: relabels.get(name) if isinstance(relabel, Mapping) else relabel for name in types}
        self._numberings = {
            name: Numbering(name, None if flag is None else check_flag("relabel", flag), notes)
            for name, flag in flags.items()
        }
        self._attribute_names = list(
            dict.fromkeys(name for files in self._files.values() for file in files for name in file.attribute_names)
        )
        _check_time_unit(options, itertools.chain(*self._files.values()))
        self.relations: dict[TypeName, Relation] = {}
        while not self.relations:
            with contextlib.suppress(FoundNames):
                self.relations = self._read(progress)
        self.counts = {name: self._count(name, stated.get(name)) for name in types}
        self.num_added = {name: self._numberings[name].count - count for name, count in self._counts_in_edges.items()}
        """How many nodes only ``nodes`` brought in."""
        if self.attribute_dtypes.get(TIMESTAMP) == np.float64:
            notes.doubt(
                "Some times have fractions, so all are float64. Temporal sampling needs time_unit='ms' or 'us'."
            )
        self.names = {name: numbering.names for name, numbering in self._numberings.items()}

    def by_node_type(self, option: str, value: Any, known: list[TypeName] | None) -> dict[TypeName, Any]:
        """An option as a dict by node type. It is given as one value for an untyped graph, and else as such a dict."""
        if value is None:
            return {}
        if not self.typed:
            return {None: value}
        if not isinstance(value, Mapping) or "path" in value:
            raise BadTypeError(
                f"{option} must be a dict by node type, as the edges are typed, but is {describe(value)}."
            )
        for name in value:
            if known is not None and name not in known:
                raise BadValueError(f"{option} names the node type {name!r}, but the edges have only {known}.")
        return dict(value)

    def _read(self, show: bool) -> dict[TypeName, Relation]:
        for numbering in self._numberings.values():
            numbering.restart()
        spools = (Spool(self._scratch and self._scratch / f"column-{i}") for i in itertools.count())
        relations = {name: Relation(self._attribute_names, spools) for name in self._files}
        total = sum(file.path.stat().st_size for files in self._files.values() for file in files)
        with Progress("Reading edges", total, "B", show) as progress:
            for name, files in self._files.items():
                for file in files:
                    self._read_file(name, file, relations[name], progress)
        self._listed = {name: next(spools) for name in self._nodes}
        self._counts_in_edges = {}
        for name, source in self._nodes.items():
            self._numberings[name].flush()
            self._counts_in_edges[name] = self._numberings[name].count
            for cells in node_keys(source, self._notes):
                if len(cells):
                    self._numberings[name].add([End(cells, plain_integers(cells))], [self._listed[name].append])
        for numbering in self._numberings.values():
            numbering.finish()
        return relations

    def _read_file(self, name: TypeName, file: EdgeFile, relation: Relation, progress: Progress) -> None:
        source, target = (self._numberings[end] for end in ends_of(name))
        if file.bipartite and source is target:
            raise BadValueError(f"{file.path} joins two kinds of node, so its type needs two, unlike {name!r}.")
        if name is None and (kinds := file.kinds_sharing_numbers()):
            self._notes.doubt(
                f"The columns {kinds[0]!r} and {kinds[1]!r} of {file.path} seem to number two kinds of node, but equal "
                "numbers were read as one node. To keep them apart, give the file a type such as 'user:rates:item'."
            )
        sinks = [spool.append for spool in relation.ends]
        lacking = {key: int(key == WEIGHT) for key in relation.attributes if key not in file.attribute_names}
        for key, fill in lacking.items():
            self._notes.doubt(f"{file.path} has no {key} as other files do, so that of its edges is {fill}.")
        chunks = file.chunks(self.undirected and source is target, progress.part(file.path.stat().st_size))
        with contextlib.closing(chunks):  # type: ignore[type-var]
            for ends, attributes in chunks:
                if source is target:
                    source.add(ends, sinks)
                else:
                    source.add(ends[:1], sinks[:1])
                    target.add(ends[1:], sinks[1:])
                for key, spool in relation.attributes.items():
                    filled = np.full(len(ends[0].cells), lacking[key], np.int8) if key in lacking else attributes[key]
                    spool.append(filled)

    def _count(self, node_type: TypeName, stated: Any) -> int:
        numbering = self._numberings[node_type]
        sides = [(name, i) for name in self._files for i, end in enumerate(ends_of(name)) if end == node_type]
        if stated is not None:
            count = check_int(f"num_nodes{of_type(node_type)}", stated, 0)
            if count < numbering.count or (numbering.renumbers and count != numbering.count):
                found = f"name {numbering.count:,}" if numbering.renumbers else f"have the ID {numbering.count - 1:,}"
                raise BadValueError(f"num_nodes{of_type(node_type)} is {count:,}, but the files {found}. Leave it out.")
            return count
        declared = max((file.sizes[i] for name, i in sides for file in self._files[name]), default=0)
        count = numbering.count if numbering.renumbers else max(declared, numbering.count)
        for file in (file for name, _ in sides for file in self._files[name] if file.num_nodes not in (None, count)):
            self._notes.doubt(
                f"{file.path} says that num_nodes is {file.num_nodes:,}, but the graph has {counted(count, 'node')}"
                f"{of_type(node_type)}, as the IDs require."
            )
        if numbering.renumbers or declared < numbering.count:
            spools = [self.relations[name].ends[i] for name, i in sides] + as_list(self._listed.get(node_type))
            numbering.check_dense(itertools.chain(*spools))
        return count

    @property
    def attribute_dtypes(self) -> dict[str, Any]:
        """For each attribute, the dtype that holds the values of every file."""
        dtypes = {}
        for key in self._attribute_names:
            seen = [dtype for relation in self.relations.values() for dtype in relation.attributes[key].dtypes]
            dtypes[key] = np.dtype(np.float32) if key == WEIGHT else np.result_type(np.int64, *seen)
        return dtypes

    def attribute_info(self) -> dict[str, dict[str, Any]] | None:
        """The graph's `Parts.attribute_info`: the types whose files lack times or weights, and the unit of dates."""
        origins, entries = sorted_by_name(origins_of(self.relations, self.undirected)).values(), {}
        readers = [file.time_reader for files in self._files.values() for file in files if file.time_reader]
        units = {reader.unit for reader in readers}
        for key in (key for key in self._attribute_names if key in (WEIGHT, TIMESTAMP)):
            lacking = [name for name, files in self._files.items() if all(key not in f.attribute_names for f in files)]
            absent = [i for i, name in enumerate(origins) if name in lacking]
            unit = next(iter(units)) if key == TIMESTAMP and len(units) == 1 else None
            entries |= {f"edge/{key}": AttributeInfo(absent, unit)._asdict()} if absent or unit else {}
        return entries or None

    def ends(self, name: TypeName) -> Iterator[tuple[Array, Array]]:
        """The source and target IDs of a type's edges, chunk by chunk. IDs count from 0 within each node type."""
        source, target = (self._numberings[end] for end in ends_of(name))
        for sources, targets in zip(*self.relations[name].ends):
            yield source.ids(sources), target.ids(targets)


def _open_files(paths: Any, options: Mapping[str, Any], notes: Notes) -> dict[TypeName, list[EdgeFile]]:
    typed = isinstance(paths, Mapping)
    if typed and not paths:
        raise BadValueError("The dict of files by edge type is empty.")
    files: dict[TypeName, list[EdgeFile]] = {}
    for key, entries in (paths if typed else {None: paths}).items():
        name = type_name(key)
        ends_of(name if not typed else str(name))
        files[name] = []
        for entry in as_list(entries):
            own = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
            path = as_path(f"The file of edges{of_type(name)}", own.pop("path", None))
            parts = [EdgeFile(part, {**options, **own}, notes) for part in _parts(path)]
            _check_time_unit(own, parts)
            files[name] += parts
        if not files[name]:
            raise BadValueError(f"There is no file of edges{of_type(name)} in {entries!r}.")
    if not typed and any(file.bipartite for file in files[None]):
        notes.fact(f"The edges join two kinds of node, so their type is {BIPARTITE_TYPE!r}.")
        return {BIPARTITE_TYPE: files[None]}
    return files


def _check_time_unit(options: Mapping[str, Any], files: Iterable[EdgeFile]) -> None:
    if options.get("time_unit") is not None and not any(TIMESTAMP in file.attribute_names for file in files):
        raise BadValueError("time_unit has no effect, as no column of times was found. Name one with time=.")


def _parts(path: Path) -> list[Path]:
    """A file, or the parts of one table that Spark and its like write into a folder."""
    if not path.is_dir():
        return [path]
    parts = sorted(part for part in path.iterdir() if not part.name.startswith((".", "_")))
    if not all(part.name.startswith("part") or part.suffix == ".parquet" for part in parts):
        raise IsADirectoryError(f"{path} is a folder, and not one of Parquet or part-* files. Name the files in it.")
    return parts
