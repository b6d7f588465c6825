"""What is particular to one tool's files. To support another tool, add a function to `EDGE_TOOLS` or `NODE_TOOLS`.

Each function looks at a table's comments, header and first rows. It returns `Hints` if it knows them, or else None.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gbpipes.datasets.notes import listed
from gbpipes.datasets.readers import headings
from gbpipes.datasets.readers.cells import Cells, as_text, looks_like_value, matches
from gbpipes.datasets.readers.tables import DerivedTable, Table, TextTable


class Watch(NamedTuple):
    """Cells of a file of edges that call for a warning, unless the option ``settled_by`` is given."""

    column: int
    pattern: str
    settled_by: str
    message: str
    """What follows "<file> has <n> rows"."""


@dataclasses.dataclass
class Hints:
    """What a tool's conventions say about a table."""

    columns: dict[str, int] = dataclasses.field(default_factory=dict)
    """The default column for options such as ``source``, ``weight`` and ``id``."""
    table: Table | None = None
    """A table to read instead, which has further columns."""
    doubt: str | None = None
    """A warning, unless the columns or ``attributes`` are given."""
    watch: Watch | None = None
    undirected: bool = False
    bipartite: bool = False
    """Whether the ends are two kinds of node, so that a file without a type gets one."""
    two_kinds: bool = False
    """Whether the header says that they are, which calls for a warning where they share a name."""
    from_one: bool = False
    """Whether IDs count from 1."""
    num_nodes: int | None = None
    num_edges: int | None = None
    captions: Sequence[int] = ()
    """Columns of a table of nodes that are called ``label``, but usually hold display names."""
    ignored: Sequence[int] = ()


def konect(table: Table) -> Hints | None:
    """``% sym unweighted`` and ``% edges nodes nodes``, above sources, targets, weights and times."""
    banner = re.match(r"%\s*(sym|asym|bip)\b\s*(\w*)", table.lines[0]) if isinstance(table, TextTable) else None
    if banner is None:
        return None
    columns = {role: at for at, role in enumerate(("source", "target", "weight", "time")) if at in table.columns}
    if table.names and headings.named_ends(dict(enumerate(table.names))):
        columns = {role: at for role, at in columns.items() if at > 1}
    hints = Hints(columns, undirected=banner[1] == "sym", bipartite=banner[1] == "bip", from_one=True)
    if sizes := re.search(r"^%\s*(\d{1,18})(?:[ \t]+(\d{1,18}))?[ \t\d]*$", _comments(table), re.MULTILINE):
        hints.num_edges, hints.num_nodes = int(sizes[1]), int(sizes[2]) if sizes[2] and not hints.bipartite else None
    if "weight" in columns and not re.fullmatch("(multi)?(signed|weighted)", banner[2]):
        message = (
            "with -1, which in KONECT's format remove an edge. They were read as edges of weight -1, so the graph is "
            "a log of changes. Pass weight=2 to confirm that, or drop those rows and the edges that they remove."
        )
        hints.watch = Watch(2, r"^-1(\.0*)?$", "weight", message)
    return hints


def snap(table: Table) -> Hints | None:
    """Comments such as ``# Undirected graph`` and ``# Nodes: 5 Edges: 7``, which others write too."""
    comments = _comments(table).casefold()

    def stated(nouns: str) -> int | None:
        number = r"(\d{1,3}(?:,\d{3}){1,5}|\d{1,18})"
        found = re.search(
            rf"(?:^\W*(?:number of |num_)?|\d[ \t,;]+)(?:{nouns})[ \t]*[:=][ \t]*{number}", comments, re.M
        )
        found = found or re.search(rf"(?<![\w.,]){number} (?:{nouns})\b", comments)
        return int(found[1].replace(",", "")) if found else None

    denied = r"\b(not|non|no)[ -](an )?undirected|undirected\W{1,3}(false|no|0)\b|^\W*directed (graph|network)"
    undirected = bool(re.search(r"\bundirected\b", comments)) and not re.search(denied, comments, re.M)
    hints = Hints(undirected=undirected, num_nodes=stated("nodes|vertices"), num_edges=stated("edges|links|arcs"))
    return hints if hints != Hints() else None


def neo4j(table: Table) -> Hints | None:
    """The headers of ``neo4j-admin import``: ``:START_ID(Actor)``, ``personId:ID``, ``weight:float``, ``:IGNORE``."""
    columns: Any = [column for column, name in enumerate(table.names or ()) if ":" in name]
    fields = {c: re.fullmatch(r"(.*?):([\w\[\]]+)(\(.*\))?(\{.*\})?", table.name(c)) for c in columns}
    typed = {column: field for column, field in fields.items() if field}
    roles = {"START_ID": "source", "END_ID": "target", "ID": "id"}
    columns = {roles[f[2].upper()]: c for c, f in reversed(typed.items()) if f[2].upper() in roles}
    if not columns:
        return None
    for role, phrases in ("weight", headings.WEIGHT), ("time", headings.TIME), ("label", headings.LABEL):
        named = [c for c, f in typed.items() if headings.is_one_of(f[1], phrases) and c not in columns.values()]
        columns |= dict(zip([role], named))
    spaces = {typed[columns[role]][3] for role in ("source", "target") if role in columns}
    return Hints(columns, two_kinds=len(spaces) > 1, ignored=[c for c, f in typed.items() if f[2].upper() == "IGNORE"])


def networkx(table: Table) -> Hints | None:
    """``write_edgelist``'s default: two ends, and a Python dict of the edge's attributes."""
    dicts = _first(table, 2) if isinstance(table, TextTable) and not table.names and len(table.columns) == 3 else []
    if not dicts or not all(re.fullmatch(r"\{.*\}", cell) for cell in dicts):
        return None
    keys = dict.fromkeys(key for cell in dicts for key in re.findall(r"""[{,]\s*['"]([^'"]+)['"]\s*:""", cell))
    derived = {key: (2, functools.partial(_dict_values, key)) for key in sorted(keys, key=lambda key: key != "weight")}
    hints = Hints({"source": 0, "target": 1}, DerivedTable(table, 2, derived))
    if others := [key for key in keys if not headings.is_one_of(key, headings.WEIGHT | headings.TIME)]:
        hints.doubt = f"Not read: column 2's keys {listed(others)} in {table.path}. To keep some, pass attributes=."
    if "weight" not in keys:
        hints.table = DerivedTable(table, 2, {**derived, "": (2, lambda values: values)})
        message = "with a weight, which was not read since the first rows have none. Give the first row one."
        hints.watch = Watch(hints.table.width - 1, """['"]weight['"]""", "weight", message)
    return hints


def _dict_values(key: str, dicts: Any) -> Any:
    pattern = rf"""[{{,]\s*['"]\Q{key}\E['"]\s*:\s*(?:np\.\w+\()?['"]?(?P<value>[^,'"}})]*)"""
    return pc.extract_regex(dicts, pattern).flatten()[0].fill_null("1" if key == "weight" else "")


def gephi(table: Table) -> Hints | None:
    """A column ``Type`` that says ``Undirected``; and among nodes ``Id`` and ``Label``, which is a caption."""
    named = {table.name(column): column for column in table.columns[:100]}
    if "Label" in named and named.keys() & {"Id", "ID", "id"} and "Source" not in named:
        return Hints(captions=[named["Label"]])
    column = next((column for name, column in named.items() if name.casefold() == "type"), None)
    if column is None or not {cell.casefold() for cell in _first(table, column)} & {"directed", "undirected", "mutual"}:
        return None
    message = "whose type is undirected, but each was read in one direction. Pass undirected=True for both."
    return Hints(watch=Watch(column, "(?i)^(undirected|mutual)$", "undirected", message))


def jodie(table: Table) -> Hints | None:
    """``user_id,item_id,timestamp,state_label``, and then features under a single name."""
    is_jodie = (table.names or [])[:4] == ["user_id", "item_id", "timestamp", "state_label"]
    return Hints({"source": 0, "target": 1}) if is_jodie else None


def triples(table: Table) -> Hints | None:
    """A knowledge graph's heads, relations and tails, without a header that names the ends."""
    if len(table.columns) < 3 or headings.named_ends({c: table.name(c) for c in table.columns[:100]}):
        return None
    head, relation, tail = table.columns[:3]
    if not headings.is_one_of(table.name(relation), headings.RELATION) and (
        table.names or not _are_triples(*(_first(table, column) for column in (head, relation, tail)))
    ):
        return None
    doubt = (
        f"{table.path} was read as triples, with edges from column {table.label(head)} to column {table.label(tail)}. "
        f"Pass relation={relation} for an edge type for each relation, or choose the ends with source= and target=."
    )
    return Hints({"source": head, "target": tail}, doubt=doubt)


def _are_triples(heads: list[str], middles: list[str], tails: list[str]) -> bool:
    """Whether the middle column has words of its own, and the outer two hold things of one kind."""
    relations = set(middles)
    if not relations or any(looks_like_value(cell) or not re.search(r"\w", cell) for cell in relations):
        return False
    if 10 * len(relations & {*heads, *tails}) >= len(relations):
        return False
    if all(map(looks_like_value, tails)):  # weights, unless the heads are numbers too and the relations recur
        return all(cell.isdigit() for cell in (*heads, *tails)) and len(relations) < len(set(tails))
    if set(heads) & set(tails):
        return True
    outer = [{re.sub(r"\d\w*", "0", cell) for cell in cells if re.search(r"\d", cell)} for cells in (heads, tails)]
    like_predicates = all(re.search(r"[_/:#]\D|[a-z][A-Z]|^P\d+$", relation) for relation in relations)
    few = 2 * len(relations) <= min(len(set(heads)), len(set(tails))) and not any(" " in tail for tail in tails)
    return bool(outer[0] & outer[1]) or few or (like_predicates and len(relations) <= len(set(tails)))


EDGE_TOOLS = (konect, snap, neo4j, networkx, gephi, jodie, triples)
NODE_TOOLS = (neo4j, gephi)


def hints_for(table: Table, tools: Sequence[Callable[[Table], Hints | None]]) -> Hints:
    """The hints of all tools that know the table. Where two speak of one thing, the earlier wins."""
    found: dict[str, Any] = {}
    for hints in filter(None, (tool(table) for tool in tools)):
        if "columns" not in found or not hints.columns:
            found = {name: value for name, value in vars(hints).items() if value} | found
    return Hints(**found)


def flagged(watch: Watch, cells: Cells) -> int:
    """How many of the cells ``watch`` is about."""
    return int(matches(as_text(cells), watch.pattern).sum())


def _comments(table: Table) -> str:
    """The lines above the first row of a text file, but for its header and those that were skipped on request."""
    if not isinstance(table, TextTable):
        return ""
    lines = table.lines[table.options.skip_rows : table.rows[0].line - 1 if table.rows else None]
    return "\n".join(line[:1000] for line in lines if line != table.layout.header_line)


def _first(table: Table, column: int) -> list[str]:
    """A column's first few hundred cells, if they are text."""
    if isinstance(table, TextTable):
        return [row.cells[column] for row in table.rows]
    cells = table.first_cells([column]).get(column)
    return cells.values[:300].cast(pa.string()).fill_null("").to_pylist() if cells and cells.is_text else []
