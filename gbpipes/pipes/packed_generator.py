"""Graphcore's packed batch generator, in which a dummy graph comes first, as a layer on our packs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    SizeOverflowError,
    UnknownNameError,
    check_choice,
    check_flag,
    check_int,
    check_probability,
    describe,
)
from gbpipes.core.keys import derive_key, seed_or_fresh
from gbpipes.kernels.cpu.jit import Array
from gbpipes.kernels.cpu.packing import next_fit
from gbpipes.kernels.cpu.random import permutation
from gbpipes.packing.graph_batch import stack
from gbpipes.packing.graph_columns import EDGE, GRAPH, GRAPHS, NODE, NODES
from gbpipes.packing.graph_padding import Padding
from gbpipes.packing.graph_set import (
    GraphSet,
    check_graph_set,
    graph_axes,
    graph_sizes,
    select_graphs,
    stored_columns,
    stored_positions,
)
from gbpipes.packing.options import FixedSizeOptions
from gbpipes.pipes.lightning import start_of_pass
from gbpipes.pipes.noise import corrupted, with_padding

_FEATURES = {"node_feat": NODE, "edge_feat": EDGE}
_REQUIRED = (*_FEATURES, "node_graph_idx", "edge_graph_idx")
_INDICES = {"node_graph_idx": NODE, "edge_graph_idx": EDGE, "senders": EDGE, "receivers": EDGE}

Batch = tuple[dict[str, torch.Tensor], tuple[torch.Tensor, ...]]


class PackedBatchGenerator(IterableDataset[Batch]):
    """Yields ``(inputs, labels)`` for B packs at a time, on a leading axis. Iterating it is one epoch.

    The limits count real content only. Node 0, edge 0 and graph slot 0 are dummies, to which all padding belongs,
    and padding edges loop on node 0. Graphs are packed once, in order; `PackedSampler` packs tighter, and afresh
    in each epoch.

    ``inputs`` has the fields of ``input_spec``, with int32 ``node_mask`` and ``edge_mask``, which lack the leading
    axis if B is 1. ``labels`` starts with the (B, graphs + 1, tasks) labels, which are -1 in padding slots.

    Args:
        n_packs_per_batch: B.
        n_graphs_per_pack, n_nodes_per_pack, n_edges_per_pack: The limits.
        dataset: A `GraphSet` with ``node_feat``, ``edge_feat`` and ``y``; or such sets by fold, in a dict or a
            `GeneratedGraphData`.
        n_epochs: Has no effect: see `get_dataset`.
        randomize: Shuffle the graphs before packing, and the packs in each epoch.
        noisy_nodes, noisy_edges: Append the clean features to ``labels``, with -1 in padding rows. If ``fold`` is
            ``"train"`` and ``randomize`` is on, also corrupt the inputs as `FeatureCorrupter` does.
        noisy_nodes_noise_prob, noisy_edges_noise_prob: The probability that an entry is redrawn.
        normalize_labels: Standardise real labels, by the mean and deviation of the training fold if there is one.
        ogbBL_norm, distance_norm, input_masking_groups, input_masking_weights: Not supported.
        prop_to_use: Keep this leading share of the fold.
        fold: The key of the graphs in ``dataset``.
        packing_strategy: ``"streaming"``, or ``"pad_to_max"`` for one graph in each pack, with the fold's largest
            sizes as limits.
        pad_remainder: Complete each epoch's last batch with all-padding packs. Otherwise batches straddle epochs,
            and the packs left over at the very end are dropped.
        input_spec: By name, a dict of ``shape`` (of one pack) and optionally ``input_name``, ``input_dtype`` and
            ``pad_value``. The names are ``node_feat``, ``edge_feat``, ``node_graph_idx`` and ``edge_graph_idx``, and
            optionally ``senders``, ``receivers`` and the set's other node and edge attributes. By default it has
            the first six, with one row more than the limits.
        seed: Seeds the shuffles and the noise.

    Attributes:
        packed_dataset: For each pack, its graphs' indices in the fold.
        n_graphs_per_epoch, packs_per_epoch, packs_per_epoch_with_padding, batches_per_epoch: Counts.
        stats: For ``"graphs"``, ``"nodes"`` and ``"edges"``: the ``mean``, ``max`` and ``std`` in a pack, the
            ``efficiency``, and how many packs that limit ``closed``.
    """

    def __init__(
        self,
        n_packs_per_batch: int,
        n_graphs_per_pack: int,
        n_nodes_per_pack: int,
        n_edges_per_pack: int,
        dataset: Any,
        n_epochs: int = 100,
        randomize: bool = True,
        noisy_nodes: bool = False,
        noisy_edges: bool = False,
        noisy_nodes_noise_prob: float = 0.05,
        noisy_edges_noise_prob: float = 0.05,
        normalize_labels: bool = False,
        ogbBL_norm: None = None,
        distance_norm: None = None,
        prop_to_use: float = 1.0,
        fold: str = "train",
        packing_strategy: str = "streaming",
        input_masking_groups: None = None,
        input_masking_weights: None = None,
        pad_remainder: bool = False,
        input_spec: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        if any(value is not None for value in (ogbBL_norm, distance_norm, input_masking_groups, input_masking_weights)):
            raise NotImplementedError("GPS++'s molecular features and input masking are not supported. Pass None.")
        if not check_probability("prop_to_use", prop_to_use):
            raise BadValueError("prop_to_use must be above 0, but is 0.")
        self.n_packs_per_batch = check_int("n_packs_per_batch", n_packs_per_batch, 1)
        self.n_graphs_per_pack = check_int("n_graphs_per_pack", n_graphs_per_pack, 1)
        self.n_nodes_per_pack = check_int("n_nodes_per_pack", n_nodes_per_pack, 1)
        self.n_edges_per_pack = check_int("n_edges_per_pack", n_edges_per_pack, 0)
        self.n_epochs, self.fold, self.seed = n_epochs, fold, seed_or_fresh(seed)
        self.randomize = check_flag("randomize", randomize)
        self.pad_remainder = check_flag("pad_remainder", pad_remainder)
        whole = _fold(dataset, fold)
        self._graphs = whole[: max(int(len(whole) * prop_to_use), 1)]
        sizes = graph_sizes(self._graphs)
        if check_choice("packing_strategy", packing_strategy, ("streaming", "pad_to_max")) == "pad_to_max":
            self.n_nodes_per_pack, self.n_edges_per_pack, self.n_graphs_per_pack = sizes.max(0, initial=1).tolist()
        self._levels = {**_INDICES, **{name: level for name, level in whole.levels.items() if level != GRAPH}}
        self.input_spec = self._checked({} if input_spec is None else input_spec)
        rows = {self._levels[name]: entry["shape"][0] for name, entry in self.input_spec.items()}
        options = FixedSizeOptions(rows[NODE], rows[EDGE], self.n_graphs_per_pack + 1)
        self._padding = Padding(options, graph_axes(whole), sizes)
        self._padding.check_memory(self.n_packs_per_batch)
        self._pack(sizes)
        self._check_dtypes()

        noise = {
            "node_feat": check_flag("noisy_nodes", noisy_nodes) and ("noisy_nodes_noise_prob", noisy_nodes_noise_prob),
            "edge_feat": check_flag("noisy_edges", noisy_edges) and ("noisy_edges_noise_prob", noisy_edges_noise_prob),
        }
        self._noise = {name: check_probability(*given) for name, given in noise.items() if given}
        self._vocabularies = {name: _vocabulary(dataset, whole, name) for name in self._noise}
        self._label_scale = _label_scale(dataset, whole) if check_flag("normalize_labels", normalize_labels) else None
        self._next_epoch = 0

    def __len__(self) -> int:
        return self.packs_per_epoch_with_padding // self.n_packs_per_batch

    def __iter__(self) -> Iterator[Batch]:
        start = start_of_pass(self, lambda: graph_sizes(self._graphs).sum(0), "Give each rank its own graphs.")
        if start is None:
            return iter(self.get_dataset(1))
        self._next_epoch = start.epoch
        return start.rest(iter(self.get_dataset(1)), self)

    def get_dataset(self, repeat_num: int | None = None) -> IterableDataset[Batch]:
        """A torch iterable over ``repeat_num`` epochs, or for ever. Each pass over it goes on to new epochs."""
        return _Repeated(self, None if repeat_num is None else check_int("repeat_num", repeat_num, 0))

    def get_ground_truth_and_masks(self) -> tuple[Array, Array]:
        """The labels as given, and whether each is real: (packs, graphs + 1), in the order of an epoch."""
        if self.randomize:
            raise BadValueError("The order of the packs is known only with randomize=False.")
        given = _labels(self._graphs).numpy()
        masks = np.zeros((self.packs_per_epoch_with_padding, self.n_graphs_per_pack + 1), np.bool_)
        counts = np.array([len(pack) for pack in self.packed_dataset], np.int64)
        masks[: len(counts), 1:] = np.arange(self.n_graphs_per_pack, dtype=np.int64) < counts[:, None]
        truth = np.full((*masks.shape, given.shape[1]), -1.0)
        truth[masks] = given
        return truth[..., 0] if given.shape[1] == 1 else truth, masks

    def _default_spec(self) -> dict[str, dict[str, Any]]:
        rows = {NODE: self.n_nodes_per_pack + 1, EDGE: self.n_edges_per_pack + 1}
        return {name: {"shape": (rows[self._levels[name]], *self._row_shape(name))} for name in (*_FEATURES, *_INDICES)}

    def _row_shape(self, name: str) -> tuple[int, ...]:
        return () if name in _INDICES else tuple(_column(self._graphs, name).shape[1:])

    def _checked(self, spec: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        if not isinstance(spec, Mapping) or not all(isinstance(entry, Mapping) for entry in spec.values()):
            raise BadTypeError(f"input_spec must be a dict with a dict for each field, but is {describe(spec)}.")
        spec = spec or self._default_spec()
        for name in spec.keys() - self._levels.keys():
            raise NotImplementedError(f"input_spec names {name!r}, but the fields on offer are {[*self._levels]}.")
        for name in _REQUIRED:
            if name not in spec:
                raise UnknownNameError(f"input_spec must name {list(_REQUIRED)}, but lacks {name!r}.")
        checked = {}
        rows: dict[str, int] = {}
        for name, entry in spec.items():
            level, shape = self._levels[name], tuple(entry.get("shape", ()))
            least = getattr(self, f"n_{level}s_per_pack")
            if not shape or shape != (rows.setdefault(level, shape[0]), *self._row_shape(name)) or shape[0] < least:
                raise BadValueError(
                    f"input_spec[{name!r}] has shape {shape}, but needs rows of shape {self._row_shape(name)}, as "
                    f"many as the other {level} fields and at least n_{level}s_per_pack, which is {least}."
                )
            dtype = entry.get("input_dtype")
            if not isinstance(dtype, (torch.dtype, type(None))):
                dtype = torch.from_numpy(np.empty(0, dtype)).dtype
            checked[name] = {"input_name": name, "pad_value": 0, **entry, "shape": shape, "input_dtype": dtype}
        return checked

    def _check_dtypes(self) -> None:
        """Raise if a field's values would wrap round or be rounded in its ``input_dtype``."""
        nodes, graphs = self.stats["nodes"]["max"], self.stats["graphs"]["max"]
        largest = {"senders": nodes, "receivers": nodes, "node_graph_idx": graphs, "edge_graph_idx": graphs}
        for name, entry in self.input_spec.items():
            dtype = entry["input_dtype"]
            if dtype is None or (name not in largest and (dtype.is_floating_point or dtype == torch.bool)):
                continue
            low, high = (0, largest[name]) if name in largest else _extremes(_column(self._graphs, name))
            if name not in largest and not _holds(dtype, low, high):  # the culprit may be in another fold
                low, high = _extremes(getattr(self._graphs.batch(), name))
            if not _holds(dtype, low, high):
                raise BadValueError(
                    f"input_spec[{name!r}] has input_dtype {dtype}, which cannot hold its values, from {low} to "
                    f"{high}. Choose a wider dtype."
                )

    def _pack(self, sizes: Array) -> None:
        # A spec without a row for the dummy leaves one row less for real content.
        room = np.minimum(self._padding.room, [self.n_nodes_per_pack, self.n_edges_per_pack, self.n_graphs_per_pack])
        for graph in np.flatnonzero((sizes > room).any(1))[:1]:
            raise SizeOverflowError(
                f"Graph {graph} has {sizes[graph, 0]} nodes and {sizes[graph, 1]} edges, but a pack holds {room[0]} "
                f"and {room[1]}. Raise n_nodes_per_pack or n_edges_per_pack, and the shapes in input_spec."
            )
        order = self._order(len(sizes), "graphs")
        bounds = next_fit(sizes[order], room)
        self.packed_dataset = [order[first:end] for first, end in itertools.pairwise(bounds)]
        self.n_graphs_per_epoch, self.packs_per_epoch = len(order), len(self.packed_dataset)
        self.batches_per_epoch = -(-self.packs_per_epoch // self.n_packs_per_batch)
        whole_batches = self.batches_per_epoch * self.n_packs_per_batch
        self.packs_per_epoch_with_padding = whole_batches if self.pad_remainder else self.packs_per_epoch
        contents = np.add.reduceat(sizes[order], bounds[:-1])
        closed = (contents[:-1] + sizes[order[bounds[1:-1]]] > room).sum(0)
        self.stats = {
            name: {
                "mean": float(column.mean()),
                "max": int(column.max()),
                "std": float(column.std()),
                "efficiency": float(column.mean() / max(most, 1)),
                "closed": int(times),
            }
            for name, column, most, times in zip(("nodes", "edges", "graphs"), contents.T, room, closed)
        }

    def _order(self, count: int, *key: int | str) -> Array:
        if not self.randomize:
            return np.arange(count, dtype=np.int64)
        return permutation(derive_key(self.seed, *key), count).numpy()

    def _batches(self, repeats: int | None) -> Iterator[Batch]:
        worker = get_worker_info()
        # Workers get copies that are thrown away, so a pass is told apart by the seed that torch gives them.
        series = 0 if worker is None else worker.seed - worker.id

        def packs() -> Iterator[tuple[Any, Array]]:
            for _ in itertools.count() if repeats is None else range(repeats):
                epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
                order = self._order(self.packs_per_epoch, "packs", series, epoch)
                for place in range(self.packs_per_epoch_with_padding):
                    yield (series, epoch, place), self.packed_dataset[order[place]] if place < len(order) else order[:0]

        groups = zip(*[packs()] * self.n_packs_per_batch)
        for group in groups if worker is None else itertools.islice(groups, worker.id, None, worker.num_workers):
            stacked = stack([select_graphs(self._graphs, graphs).collate(self._padding) for _, graphs in group])
            yield self._dummy_first(stacked, derive_key(self.seed, *group[0][0]))

    def _dummy_first(self, packs: Any, key: int) -> Batch:
        """Every axis ends in padding, so rolling it by one puts a dummy in front."""
        real = {NODE: packs.nodes_mask, EDGE: packs.edges_mask}
        senders, receivers = packs.edge_index.unbind(1)
        indices = {"node_graph_idx": packs.batch, "edge_graph_idx": packs.batch.gather(1, senders)}
        indices.update(senders=senders, receivers=receivers)
        inputs = {}
        for name, entry in self.input_spec.items():
            mask = real[self._levels[name]]
            values = indices[name] + 1 if name in indices else getattr(packs, name)
            if name in self._noise and self.randomize and self.fold == "train":
                values = corrupted(
                    name, values, mask, self._vocabularies[name], self._noise[name], derive_key(key, name)
                )
            values = values.to(entry["input_dtype"] or values.dtype)
            inputs[entry["input_name"]] = with_padding(values, mask, entry["pad_value"]).roll(1, 1)
        for level, mask in real.items():
            inputs[f"{level}_mask"] = mask.roll(1, 1).int().squeeze(0)
        labels = packs.y.reshape(*packs.graphs_mask.shape, -1)
        if self._label_scale is not None:
            labels = (labels - self._label_scale[0]) / self._label_scale[1]
        targets = [
            (labels, packs.graphs_mask),
            *((getattr(packs, name), real[_FEATURES[name]]) for name in self._noise),
        ]
        signed = [(values if values.dtype.is_signed else values.long(), mask) for values, mask in targets]
        return inputs, tuple(with_padding(values, mask, -1).roll(1, 1) for values, mask in signed)


class _Repeated(IterableDataset[Batch]):
    def __init__(self, generator: PackedBatchGenerator, repeats: int | None) -> None:
        self._generator, self._repeats, self.randomize = generator, repeats, generator.randomize

    def __iter__(self) -> Iterator[Batch]:
        return self._generator._batches(self._repeats)


def _fold(dataset: Any, fold: str) -> GraphSet:
    if isinstance(dataset, Mapping) and not (isinstance(fold, Hashable) and fold in dataset):
        raise UnknownNameError(f"fold must be one of {[*dataset]}, but is {fold!r}.")
    graphs = check_graph_set(dataset[fold] if isinstance(dataset, Mapping) else dataset)
    needed = {**_FEATURES, "y": GRAPH}
    if graph_axes(graphs) != (NODES, (EDGE, None), GRAPHS) or not needed.items() <= graphs.levels.items():
        raise UnknownNameError(f"The graphs must be untyped and have {needed}, but have {graphs.levels}.")
    if not len(graphs):
        raise BadValueError(f"The fold {fold!r} has no graphs.")
    return graphs


def _column(graphs: GraphSet, name: str) -> torch.Tensor:
    """An attribute of all stored graphs, of which ``graphs`` may be a part."""
    return next(column for field, column in stored_columns(graphs).values.items() if field.name == name)


def _extremes(values: torch.Tensor) -> tuple[float, float]:
    return (values.min().item(), values.max().item()) if values.numel() else (0, 0)


def _holds(dtype: torch.dtype, low: float, high: float) -> bool:
    """Whether a dtype has every integer in this range."""
    if dtype == torch.bool:
        return high <= 1
    if dtype.is_floating_point or dtype.is_complex:
        return high <= 2 / torch.finfo(dtype).eps
    return not (low < torch.iinfo(dtype).min or high > torch.iinfo(dtype).max)


def _labels(graphs: GraphSet) -> torch.Tensor:
    return (
        _column(graphs, "y")[stored_positions(graphs, np.arange(len(graphs), dtype=np.int64))]
        .reshape(len(graphs), -1)
        .double()
    )


def _vocabulary(dataset: Any, graphs: GraphSet, name: str) -> list[int]:
    """The number of categories in each column: as the dataset states, or else up to the largest in use."""
    if name in getattr(dataset, "vocabularies", ()):
        return list(dataset.vocabularies[name])
    column = _column(graphs, name)
    return (column.reshape(len(column), -1).amax(0).long() + 1).tolist() if len(column) else [1]


def _label_scale(dataset: Any, graphs: GraphSet) -> tuple[torch.Tensor, torch.Tensor]:
    graphs = _fold(dataset, "train") if isinstance(dataset, Mapping) and "train" in dataset else graphs
    labels = _labels(graphs)
    mean = labels.nanmean(0)
    spread = (labels - mean).square().nanmean(0).sqrt()
    return mean.float(), spread.masked_fill(spread == 0, 1).float()
