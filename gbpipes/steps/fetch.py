"""The step that reads features at a sample's nodes and edges."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gbpipes.collective.group import Group
from gbpipes.core.errors import BadTypeError, BadValueError
from gbpipes.core.keys import BatchContext
from gbpipes.core.sample import EDGE_FEATURES, FEATURES, INPUT_NODES, NODE_FEATURES, Attribute, Axes, Axis, Path, Sample
from gbpipes.core.types import TypeName, reverse_type, type_name
from gbpipes.engine.step import Placement
from gbpipes.features.base import FeatureKey, FeatureStore
from gbpipes.features.cached import table_behind
from gbpipes.features.memory import plain_table
from gbpipes.kernels import gpu_kernels, has_gpu_kernels, streams
from gbpipes.kernels.cpu.buffers import pinned_for, room_to_extend
from gbpipes.kernels.rules import UVA_THREADS, uva_threads
from gbpipes.padding.rows import count_real, pad_rows, pad_value
from gbpipes.steps.base import SampleStep, Warnings


class Wanted(NamedTuple):
    """One tensor of features to read for a sample."""

    key: FeatureKey
    path: Path
    axis: Axis
    kind: TypeName
    """Its type in the sample. Layers of out-edges call an edge type by its reversed name."""
    ids: torch.Tensor | None
    """The nodes' graph IDs, or edge IDs. ``None`` if the sample lacks the type."""

    @property
    def pad_key(self) -> Any:
        """Its key in ``pad_values``."""
        return self.key.name if self.kind is None else (self.kind, self.key.name)


@dataclasses.dataclass(frozen=True)
class FetchFeatures(SampleStep):
    """Replaces a sample's features with rows of a store. In a padded sample, only the real rows are read."""

    store: FeatureStore
    keys: tuple[FeatureKey, ...]
    collective: frozenset[FeatureKey] = frozenset()
    """Those that all ranks must read together."""
    runs_user_code: bool = False
    placement: Placement = Placement.ANYWHERE
    room: Axes | None = None
    """The padded lengths of a later padder. Rows are read into memory that it can extend to those."""
    groups: Sequence[Group] = ()
    warnings: Warnings = dataclasses.field(default_factory=Warnings, compare=False)
    destination: torch.device | None = None
    """The GPU that a later step copies the rows to. They are then read into pinned memory."""
    max_uva_threads: int | None = UVA_THREADS
    """The most GPU threads that read a table in pinned memory."""

    def __call__(self, value: Sample, context: BatchContext) -> Sample:
        token = uva_threads.set(self.max_uva_threads)
        try:
            if self.destination is None:
                return self._fetch(value, context)
            with pinned_for(self.destination):
                return self._fetch(value, context)
        finally:
            uva_threads.reset(token)

    def _fetch(self, value: Sample, context: BatchContext) -> Sample:
        features = {}
        for wanted in self.wanted(value):
            key, _, axis, kind, ids = wanted
            if key.type is not None and (ids is None or not ids.shape[0]) and self._is_unknown(key, context):
                continue
            if ids is None or (context.calibrating and key in self.collective):
                continue
            if value.padding is None or kind not in value.masks.get(axis, ()):
                slots = self.room.get(axis, {}).get(kind, 0) if self.room else 0
                rows = self._read(key, ids, slots) if slots else self.store.read(*key, ids)
                features[wanted.path] = Attribute({kind: rows}, axis)
            else:
                rows = self._read(key, ids[: count_real(value.masks[axis][kind])], ids.shape[0])
                fill = pad_value(value.padding.values, wanted.pad_key, rows.dtype)
                features[wanted.path] = Attribute({kind: pad_rows(rows, len(ids), fill, not self.runs_user_code)}, axis)
                context.padded_features += (wanted.pad_key,)
        return with_features(value, features)

    def _is_unknown(self, key: FeatureKey, context: BatchContext) -> bool:
        """Whether the store lacks a feature that this batch has no use for. It may be misspelt, so that warns."""
        if type(self.store).read is FeatureStore.read:
            try:
                self.store[key]
            except KeyError as error:
                self.warnings.once(context, f"{error} It is passed over, since the batch has none of that type either.")
                return True
        return False

    def _read(self, key: FeatureKey, ids: torch.Tensor, slots: int) -> torch.Tensor:
        """The rows at ``ids``, in memory that can be extended to ``slots`` rows."""
        token = room_to_extend.set((ids.shape[0], slots))
        try:
            return self.store.read(*key, ids)
        finally:
            room_to_extend.reset(token)

    def __str__(self) -> str:
        names = ", ".join(key.name if key.type is None else f"{key.type}.{key.name}" for key in self.keys)
        notes = ", with room for padding" * bool(self.room) + ", into pinned memory" * bool(self.destination)
        return f"FetchFeatures({names}{notes})"

    def wanted(self, sample: Sample) -> Iterator[Wanted]:
        """What to read for a sample: node features first, and then each layer's edge features."""
        holders: list[tuple[str, Path, Axis, Any, bool]] = [
            ("node", (NODE_FEATURES,), INPUT_NODES, sample.input_nodes or {}, False)
        ]
        for i, layer in enumerate(sample.layers or () if self.reads_edge_ids else ()):
            if layer.edge_ids is None or layer.ids_are_positions:
                raise BadValueError(
                    "Edge features are read by edge ID, but the graph does not record which edge is which. Build it "
                    "with from_edges, or with include_original_edge_id=True, or give it an ORIGINAL_EDGE_ID edge "
                    "attribute."
                )
            ids = {type_name(name): own for name, own in layer.edge_ids.items()}
            holders.append(("edge", (EDGE_FEATURES, i), f"edges:{i}", ids, layer.outward))
        for domain, path, axis, ids, outward in holders:
            for key in self.keys:
                if key.domain != domain:
                    continue
                if ids and (key.type is None) != (None in ids):
                    form = (
                        "a list of names, as the batch has no types" if None in ids else f"a dict by type: {list(ids)}"
                    )
                    raise BadTypeError(f"{domain}_feature_keys must be {form}.")
                kind = reverse_type(key.type) if outward else key.type
                yield Wanted(key, (*path, kind, key.name), axis, kind, ids.get(kind))

    @functools.cached_property
    def reads_edge_ids(self) -> bool:  # type: ignore[override]
        return any(key.domain == "edge" for key in self.keys)

    def runs_under_bounds(self, device: torch.device) -> bool:
        return has_gpu_kernels() and self.tables(device) is not None

    def tensors_read(self) -> list[torch.Tensor]:
        return [table for key in self.keys if (table := table_behind(self.store, key)) is not None]

    def tables(self, device: torch.device) -> dict[FeatureKey, torch.Tensor] | None:
        """Each feature's table, if all are plain tensors that kernels on this GPU can read."""
        tables = {}
        for key in self.keys:
            table = None if self.runs_user_code else plain_table(self.store, key)
            if table is None or not (streams.is_readable(table, device) and gpu_kernels().gather.is_plain(table)):
                return None
            tables[key] = table
        return tables


def with_features(sample: Sample, features: dict[Path, Attribute]) -> Sample:
    """``sample`` with these features in place of all that it had."""
    others = sample.attributes
    if sample.feature_fields:
        others = {path: attribute for path, attribute in others.items() if path[0] not in FEATURES}
    return sample._replace(attributes={**others, **features}, feature_fields=FEATURES)
