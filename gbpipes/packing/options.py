"""The fixed sizes of a batch of small graphs, and what to do with graphs that exceed them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from gbpipes.core.errors import BadTypeError, BadValueError, check_flag, check_int, describe
from gbpipes.core.types import attribute_key, etype_str_to_tuple, type_name
from gbpipes.packing.graph_batch import spelled
from gbpipes.packing.graph_columns import EDGE, GRAPHS, LEVELS, NODE, Axis
from gbpipes.packing.graph_levels import check_iterable

_VERSION = 1


class FixedSizeStrategy(enum.Enum):
    """How `gbpipes.pyg.FixedSizeDataLoader` fills a batch."""

    PadToMax = 0
    """With ``batch_size - 1`` graphs, whatever their size."""
    StreamPack = 1
    """With graphs in order, until the next does not fit."""


class OverSizeStrategy(enum.Enum):
    """What to do when graphs exceed the fixed sizes. Whatever is trimmed or skipped is counted."""

    Error = 0
    Skip = 1
    TrimNodes = 2
    TrimEdges = 3
    TrimNodesAndEdges = 4


class _Default(float):
    """A pad value that the user left at its default, so that labels can have another."""


def is_given(pad_value: Any) -> bool:
    """Whether the user chose this pad value."""
    return not isinstance(pad_value, _Default)


@dataclasses.dataclass(init=False)
class FixedSizeOptions:
    """The sizes of a padded batch, which holds up to N - 1 real nodes, E - 1 real edges and G - 1 real graphs.

    Args:
        num_nodes: N. For typed graphs an int applies to each type, and a dict sets each type's own.
        num_edges: E, likewise. Without it, the stage derives a limit from its graphs.
        num_graphs: G.
        node_pad_value, edge_pad_value, graph_pad_value: What fills the padding rows of each level: 0, except
            that labels (``y``) get -100 if signed integers and NaN if floats, unless a value is given.
        pad_graph_defaults: By name, what padding graphs hold of a graph attribute: an object, a number, or an array
            of one graph's shape, such as ``torch.eye(3)`` for a cell.
        pad_values: Values for single attributes, by name or ``(type, name)``.

    >>> FixedSizeOptions({"atom": 64, "ring": 8}, 128, num_graphs=5).total_num_nodes
    72
    """

    num_nodes: Any
    num_edges: Any
    num_graphs: int
    node_pad_value: float
    edge_pad_value: float
    graph_pad_value: float
    pad_graph_defaults: dict[str, Any]
    pad_values: dict[Any, float]

    def __init__(
        self,
        num_nodes: int | Mapping[str, int],
        num_edges: int | Mapping[Any, int] | None = None,
        num_graphs: int = 2,
        node_pad_value: float | None = None,
        edge_pad_value: float | None = None,
        graph_pad_value: float | None = None,
        pad_graph_defaults: Mapping[str, Any] | None = None,
        *,
        pad_values: Mapping[Any, float] | None = None,
    ) -> None:
        self.num_nodes = _limits("num_nodes", num_nodes)
        self.num_edges = None if num_edges is None else _limits("num_edges", num_edges, 0) or None
        self.num_graphs = check_int("num_graphs, which counts a padding graph,", num_graphs, 2)
        self.node_pad_value = _pad_value("node_pad_value", node_pad_value)
        self.edge_pad_value = _pad_value("edge_pad_value", edge_pad_value)
        self.graph_pad_value = _pad_value("graph_pad_value", graph_pad_value)
        self.pad_graph_defaults = _by_name("pad_graph_defaults", pad_graph_defaults)
        self.pad_values = {
            attribute_key(key): _pad_value(f"pad_values[{key!r}]", value)
            for key, value in _by_name("pad_values", pad_values).items()
        }

    def is_hetero(self) -> bool:
        """Whether both sizes are dicts."""
        return isinstance(self.num_nodes, dict) and isinstance(self.num_edges, dict)

    def to_hetero(self, node_types: Iterable[str], edge_types: Iterable[Any]) -> FixedSizeOptions:
        """Give each type the whole of a size that is an int, in place, and return these options."""
        if isinstance(self.num_nodes, int):
            self.num_nodes = dict.fromkeys(check_iterable("node_types", node_types), self.num_nodes)
        if isinstance(self.num_edges, int):
            self.num_edges = dict.fromkeys(check_iterable("edge_types", edge_types), self.num_edges)
        return self

    @property
    def total_num_nodes(self) -> int:
        """N, summed over a dict's types."""
        return sum(self.num_nodes.values()) if isinstance(self.num_nodes, dict) else self.num_nodes

    @property
    def total_num_edges(self) -> int | None:
        """E, summed over a dict's types."""
        return sum(self.num_edges.values()) if isinstance(self.num_edges, dict) else self.num_edges

    @staticmethod
    def from_dataset(
        dataset: Any, batch_size: int, sample_limit: int | None = None, progress_bar: bool | None = None
    ) -> FixedSizeOptions:
        """Sizes that hold ``batch_size - 1`` copies of the largest graph of a `GraphSet` or a PyG dataset.

        ``sample_limit`` has no effect, since only a look at every graph makes the sizes safe.
        """
        from gbpipes.packing.sizing import measure, worst_case_options

        graphs = check_int("batch_size, which counts a padding graph,", batch_size, 2)
        progress = progress_bar is not None and check_flag("progress_bar", progress_bar)
        return worst_case_options(*measure(dataset, progress), graphs)

    @staticmethod
    def from_loader(loader: Iterable[Any], sample_limit: int = 1000) -> FixedSizeOptions:
        """Sizes that hold each of ``sample_limit`` batches of a loader, started again as needed.

        This is an estimate: a later batch can be larger.
        """
        from gbpipes.packing.sizing import largest_of_loader

        return largest_of_loader(loader, check_int("sample_limit", sample_limit, 1))

    @staticmethod
    def suggest(dataset: Any, graphs_per_pack: float | None = None) -> FixedSizeOptions:
        """The sizes at which `PackedSampler` wastes the fewest node and edge slots. Every graph fits them.

        Args:
            dataset: A `GraphSet` or a PyG dataset.
            graphs_per_pack: About how many graphs a pack should hold on average. By default, packs are up to four
                times the size of the largest graph.
        """
        from gbpipes.packing.sizing import least_wasteful, measure

        if graphs_per_pack is not None and not _pad_value("graphs_per_pack", graphs_per_pack) >= 1:
            raise BadValueError(f"graphs_per_pack must be at least 1, but is {graphs_per_pack}.")
        return least_wasteful(*measure(dataset), graphs_per_pack)

    def to_dict(self) -> dict[str, Any]:
        """The options as JSON data, if ``pad_graph_defaults`` are."""
        data = {name: copy.deepcopy(value) for name, value in vars(self).items() if is_given(value)}
        if isinstance(self.num_edges, dict):
            data["num_edges"] = {type_name(key): limit for key, limit in self.num_edges.items()}
        data["pad_values"] = [[[*key] if isinstance(key, tuple) else key, v] for key, v in self.pad_values.items()]
        return {"version": _VERSION, **data}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> FixedSizeOptions:
        """The inverse of `to_dict`."""
        arguments = _by_name("data", data)
        if arguments.pop("version", None) != _VERSION or "num_graphs" not in arguments:
            raise BadValueError(f"Expected version {_VERSION} of FixedSizeOptions.to_dict(), but got {arguments}.")
        if isinstance(arguments.get("num_edges"), dict):
            arguments["num_edges"] = {etype_str_to_tuple(key): limit for key, limit in arguments["num_edges"].items()}
        pairs = arguments.pop("pad_values", ())
        return FixedSizeOptions(**arguments, pad_values={(*k,) if isinstance(k, list) else k: v for k, v in pairs})


def check_options(name: str, value: Any) -> FixedSizeOptions:
    """Return ``value`` if it is `FixedSizeOptions`."""
    if not isinstance(value, FixedSizeOptions):
        raise BadTypeError(
            f"{name} must be FixedSizeOptions(num_nodes, num_edges, num_graphs), but is {describe(value)}."
        )
    return value


def options_for(limits: Mapping[Axis, int], template: FixedSizeOptions | None = None) -> FixedSizeOptions:
    """Options with a limit along each axis, and the pad values of ``template``."""
    nodes = {name: int(limit) for (level, name), limit in limits.items() if level == NODE}
    edges: dict[Any, int] = {
        name and etype_str_to_tuple(name): int(limit) for (level, name), limit in limits.items() if level == EDGE
    }
    options = FixedSizeOptions(1) if template is None else copy.deepcopy(template)
    options.num_nodes, options.num_edges = spelled(nodes), spelled(edges) or None
    options.num_graphs = max(int(limits[GRAPHS]), 2)
    return options


def saved_limits(options: FixedSizeOptions) -> dict[str, Any]:
    """What a loader's state keeps: the limits alone, since pad values need not be JSON data."""
    return FixedSizeOptions(options.num_nodes, options.num_edges, options.num_graphs).to_dict()


def with_saved_limits(options: FixedSizeOptions, saved: Mapping[str, Any]) -> FixedSizeOptions:
    """A copy of ``options`` with the limits from `saved_limits`."""
    limits = FixedSizeOptions.from_dict(saved)
    return dataclasses.replace(options, **{f"num_{level}s": getattr(limits, f"num_{level}s") for level in LEVELS})


def _limits(name: str, value: Any, least: int = 1) -> Any:
    if isinstance(value, Mapping):
        return {key: check_int(f"{name}[{key!r}]", limit, 1) for key, limit in value.items()}
    return check_int(name, value, least)


def _pad_value(name: str, value: Any) -> Any:
    if value is None:
        return _Default(0)
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real):
        raise BadTypeError(f"{name} must be a number, but is {describe(value)}.")
    return number


def _by_name(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, (Mapping, type(None))):
        raise BadTypeError(f"{name} must be a dict by name, but is {describe(value)}.")
    return dict(value or {})
