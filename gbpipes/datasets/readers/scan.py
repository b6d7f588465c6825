"""Reading all files of edges in one pass, into columns of node IDs and attributes, in memory or on disk."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gbpipes.core.csc import AttributeInfo
from gbpipes.core.errors import BadTypeError, BadValueError, as_path, check_flag, check_int, describe
from gbpipes.core.progress import Progress
from gbpipes.core.types import TypeName, ends_of, of_type, type_name
from gbpipes.datasets.notes import Notes, counted
from gbpipes.datasets.readers.cells import Cells, as_text, plain_integers
from gbpipes.datasets.readers.edge_files import TIMESTAMP, WEIGHT, EdgeFile, End
from gbpipes.datasets.readers.folders import parts_of
from gbpipes.datasets.readers.node_files import node_keys
from gbpipes.datasets.readers.numbering import FoundNames, Numbering
from gbpipes.datasets.readers.options import as_list
from gbpipes.datasets.spool import Spool
from gbpipes.graph.edges import origins_of, sorted_by_name
from gbpipes.kernels.cpu.jit import Array

BIPARTITE_TYPE = "left:to:right"
ENTITY = "entity"
"""The node type of triples that are given no type."""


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
        self._has_entities = None in self._files and any(file.relation is not None for file in self._files[None])
        if self._has_entities:
            self._files = {f"{ENTITY}:to:{ENTITY}": self._files[None]}
        self.typed = None not in self._files
        types = sorted({end for name in self._files for end in ends_of(name)}, key=str)
        stated = self.by_node_type("num_nodes", num_nodes, None)
        self._nodes = self.by_node_type("nodes", nodes, types)
        types = sorted({*types, *stated}, key=str)
        relabels = self.by_node_type("relabel", relabel, types) if isinstance(relabel, Mapping) else {}
        flags = {name: relabels.get(name) if isinstance(relabel, Mapping) else relabel for name in types}
        for name, files in self._files.items():
            if any(file.has_sparse_ids for file in files):
                flags |= {end: True for end in ends_of(name) if flags[end] is None and end not in stated}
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
        for name, files in self._files.items():
            self._check_statements(name, files)
        self.num_added = {name: self._numberings[name].count - count for name, count in self._counts_in_edges.items()}
        """How many nodes only ``nodes`` brought in."""
        if self.attribute_dtypes.get(TIMESTAMP) == np.float64:
            notes.doubt("Some times have fractions, so all are float64. For integers, pass time_unit='ms' or 'us'.")
        self.names = {name: numbering.names for name, numbering in self._numberings.items()}

    def by_node_type(self, option: str, value: Any, known: list[TypeName] | None) -> dict[TypeName, Any]:
        """An option as a dict by node type. It is given as one value for an untyped graph, and else as such a dict."""
        if value is None:
            return {}
        if not self.typed:
            return {None: value}
        if self._has_entities and (not isinstance(value, Mapping) or "path" in value):
            return {ENTITY: value}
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
        relations: dict[TypeName, Relation] = collections.defaultdict(lambda: Relation(self._attribute_names, spools))
        for name, files in self._files.items():
            if any(file.relation is None for file in files):
                relations[name] = Relation(self._attribute_names, spools)
        total = sum(file.path.stat().st_size for files in self._files.values() for file in files)
        with Progress("Reading edges", total, "B", show) as progress:
            for name, files in self._files.items():
                for file in files:
                    self._read_file(name, file, relations, progress)
        if not relations:
            raise BadValueError("The files have no edges, and so no relations to make edge types of.")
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
        return dict(relations)

    def _read_file(
        self, name: TypeName, file: EdgeFile, relations: dict[TypeName, Relation], progress: Progress
    ) -> None:
        source, target = (self._numberings[end] for end in ends_of(name))
        if file.bipartite and source is target:
            raise BadValueError(f"{file.path} joins two kinds of node, so its type needs two, unlike {name!r}.")
        if name is None and (kinds := file.kinds_sharing_numbers()):
            self._notes.doubt(
                f"The columns {kinds[0]!r} and {kinds[1]!r} of {file.path} seem to number two kinds of node, but equal "
                "IDs were read as one node. To keep them apart, give the file a type such as 'user:rates:item'; one "
                "such as 'user:knows:user' confirms that they are one kind."
            )
        lacking = {key: int(key == WEIGHT) for key in self._attribute_names if key not in file.attribute_names}
        for key, fill in lacking.items():
            if key == TIMESTAMP and all(key not in other.attribute_names for other in self._files[name]):
                self._notes.fact(f"{file.path} has no times, so temporal samplers can always take its edges.")
            else:
                self._notes.doubt(f"{file.path} has no {key} as other files do, so that of its edges is {fill}.")
        chunks = file.chunks(self.undirected and source is target, progress.part(file.path.stat().st_size))
        with contextlib.closing(chunks):  # type: ignore[type-var]
            for ends, attributes, relation_names in chunks:
                groups = [(relations[own], rows) for own, rows in _rows_by_type(name, relation_names)]
                sinks = [functools.partial(_append, [(own.ends[i], rows) for own, rows in groups]) for i in (0, 1)]
                if source is target:
                    source.add(ends, sinks)
                else:
                    source.add(ends[:1], sinks[:1])
                    target.add(ends[1:], sinks[1:])
                for key in self._attribute_names:
                    filled = np.full(len(ends[0].cells), lacking[key], np.int8) if key in lacking else attributes[key]
                    _append([(own.attributes[key], rows) for own, rows in groups], filled)
        for cells in filter(len, file.nodes):
            if source is not target and cells.column == "'id'":
                raise BadValueError(f"{file.path} has one kind of node, so its type needs one, unlike {name!r}.")
            numbering = target if cells.column == "'target'" else source
            numbering.add([End(cells, plain_integers(cells))], [lambda _: None])

    def _check_statements(self, name: TypeName, files: list[EdgeFile]) -> None:
        """Warn where the edges are not what their files say: too few, or one direction of undirected ones."""
        count, stated = sum(file.num_rows for file in files), {file.hints.num_edges: file for file in files}
        stated.pop(None, None)
        if not count and not any(file.nodes for file in files):
            self._notes.doubt(f"{files[0].path} has no edges.")
        total, is_undirected = sum(stated), any(file.hints.undirected for file in files)  # type: ignore[arg-type]
        if count < total and not (is_undirected and 2 * count == total):
            self._notes.doubt(
                f"{next(iter(stated.values())).path} says that there are {total:,} edges, but {count:,} were read, so "
                "it may be cut short. Copy it again, or pass skip_rows= to go past that statement."
            )
        flagged = [f for f in files if f.num_flagged and f.hints.watch and f.hints.watch.settled_by == "undirected"]
        if (is_undirected or flagged) and not self.undirected and not self._is_symmetric(name):
            for file in flagged[:1]:
                file.report_flagged()
            for file in [file for file in files if file.hints.undirected][:1]:
                self._notes.doubt(
                    f"{file.path} lists each edge of an undirected graph once. Pass undirected=True for both."
                )

    def _is_symmetric(self, name: TypeName) -> bool:
        """Whether every edge's reverse is listed too, by a checksum that ignores their order."""
        if name not in self.relations or len(set(ends_of(name))) > 1:
            return False
        balance = 0
        for ends in self.ends(name):
            sources, targets = (ids.astype(np.uint64) for ids in ends)
            for sign, first, second in (1, sources, targets), (-1, targets, sources):
                mixed = (first * np.uint64(0x9E3779B97F4A7C15) + second) * np.uint64(0xBF58476D1CE4E5B9)
                balance += sign * int(((mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)).sum())
        return balance % 2**64 == 0

    def _count(self, node_type: TypeName, stated: Any) -> int:
        numbering = self._numberings[node_type]
        numbering.check_spellings()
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
        files = [file for name, _ in sides for file in self._files[name]]
        spools = [r.ends[i] for name, r in self.relations.items() for i in (0, 1) if ends_of(name)[i] == node_type]
        spools += as_list(self._listed.get(node_type))
        if numbering.renumbers or declared < numbering.count:
            numbering.check_dense(itertools.chain(*spools))
        from_one = any(file.hints.from_one or file.hints.num_nodes == count - 1 for file in files)
        if not declared and numbering.starts_at_one(itertools.chain(*spools), from_one):
            self._notes.doubt(
                f"The IDs{of_type(node_type)} in {files[0].path} count from 1, so the graph has a node 0 that is not "
                "in the data. Pass relabel=True to number the nodes from 0, or relabel=False to keep the IDs."
            )
        for file in files:
            if (file.hints.num_nodes or 0) > count and len(self._numberings) == 1:
                self._notes.doubt(
                    f"{file.path} says that there are {file.hints.num_nodes:,} nodes, but the graph has {count:,}. "
                    "If the others have no edges, pass num_nodes= or list them in a file of nodes."
                )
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
        origins = sorted_by_name(origins_of(self.relations, self.undirected)).values()
        entries: dict[str, dict[str, Any]] = {}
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
    by_type: Mapping[Any, Any] = paths if typed else {None: paths}
    for key, entries in by_type.items():
        name = type_name(key)
        ends_of(name if not typed else str(name))
        files[name] = []
        for entry in as_list(entries):
            own = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
            path = as_path(f"The file of edges{of_type(name)}", own.pop("path", None))
            parts = [
                EdgeFile(part, {**options, **own}, notes, constants is None, constants)
                for part, constants in (parts_of(path) if path.is_dir() else [(path, None)])
            ]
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


def _rows_by_type(name: TypeName, relations: Cells | None) -> list[tuple[TypeName, Any]]:
    """The edge types in a chunk, each with the index of its rows. A relation takes the middle place in ``name``."""
    if relations is None:
        return [(name, slice(None))]
    relations.refuse(relations.empty(), "names no relation. Fill it in, or remove the row.")
    encoded = pc.dictionary_encode(as_text(relations))
    codes, (source, target) = encoded.indices.to_numpy(), ends_of(name)
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    names = (relation.replace(":", "%3A") for relation in encoded.dictionary.to_pylist())
    return [(f"{source}:{relation}:{target}", own) for relation, own in zip(names, rows)]


def _append(groups: list[tuple[Spool, Any]], values: Array) -> None:
    for spool, rows in groups:
        spool.append(values[rows])
